//! One datagram out and one back, for the checks that run over UDP.

use std::io;

use tokio::net::UdpSocket;

use super::Probe;
use crate::{net::dial::DialError, wire::proxy_protocol::Carrier};

impl Probe {
    /// Each exchange has a new socket, so a late reply is never taken for the next one's.
    pub async fn exchange(&self, request: &[u8]) -> Result<Vec<u8>, DialError> {
        let address = self.address.ip().ok_or(io::Error::from(io::ErrorKind::Unsupported))?;
        let socket = UdpSocket::from_std(self.dialler.options.udp(address)?.into())?;
        let mut datagram = Vec::new();
        self.dialler.announce(&mut datagram, Carrier::Datagram, None);
        datagram.extend(request);
        socket.send(&datagram).await?;
        let mut reply = vec![0; usize::from(u16::MAX)];
        let length = socket.recv(&mut reply).await?;
        reply.truncate(length);
        Ok(reply)
    }
}
