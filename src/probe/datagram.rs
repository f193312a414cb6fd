//! One datagram out and one back, for the checks that run over UDP.

use tokio::net::UdpSocket;

use super::Probe;
use crate::net::dial::{self, DialError};

impl Probe {
    /// Each exchange has a new socket, so a late reply is never taken for the next one's.
    pub async fn exchange(&self, request: &[u8]) -> Result<Vec<u8>, DialError> {
        let socket = UdpSocket::from_std(dial::udp(self.address)?.into())?;
        socket.send(&[self.preamble(), request].concat()).await?;
        let mut reply = vec![0; usize::from(u16::MAX)];
        let length = socket.recv(&mut reply).await?;
        reply.truncate(length);
        Ok(reply)
    }
}
