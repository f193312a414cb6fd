//! Opens connections to upstreams, for traffic and for health checks: first the socket, then the
//! PROXY protocol header, then the TLS handshake.

use std::net::SocketAddr;

use tokio::io::AsyncWriteExt;

use crate::{
    config::{Endpoint, HostName, HttpVersion, ProxyProtocol},
    net::{
        channel::Channel,
        dial::{self, DialError},
    },
    tls::Connector,
    wire::proxy_protocol::{self, AddressPair, SocketType},
};

/// A pool's settings for new upstream connections.
#[derive(Clone, Default, PartialEq, Hash)]
pub struct Dialler {
    pub options: dial::Options,
    /// Whether a client's traffic leaves from that client's address.
    pub transparent: bool,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: Option<Connector>,
}

impl Dialler {
    /// Connects to `endpoint`, which was resolved from `host`. The caller must apply a timeout.
    ///
    /// `addresses` holds the client's addresses for the PROXY header and for `transparent`. It is
    /// `None` for a health check.
    pub async fn connect(
        &self,
        endpoint: &Endpoint,
        host: Option<&HostName>,
        addresses: Option<&AddressPair>,
        alpn: Option<HttpVersion>,
        first_bytes: dial::FirstBytes,
    ) -> Result<Channel, DialError> {
        let client = addresses.map(|addresses| addresses.client);
        let options = dial::Options { first_bytes, ..self.options_for(client) };
        let mut stream = options.stream(endpoint).await?;
        let mut header = Vec::new();
        self.write_proxy_header(&mut header, SocketType::Stream, addresses.copied());
        stream.write_all(&header).await?;
        match &self.tls {
            // The handshake is boxed so that it does not enlarge the future of a cleartext connect.
            Some(tls) => {
                Box::pin(tls.connect(stream, endpoint, host, alpn)).await.map_err(DialError::Tls)
            }
            None => Ok(Channel::cleartext(stream)),
        }
    }

    /// Returns the options for a socket that carries the traffic of `client` alone, or of no single
    /// client.
    pub fn options_for(&self, client: Option<SocketAddr>) -> dial::Options {
        match client {
            Some(client) if self.transparent => {
                let source = dial::Source::Client(client.ip().to_canonical());
                dial::Options { source: Some(source), ..self.options }
            }
            _ => self.options,
        }
    }

    /// Appends the PROXY protocol header, if the upstreams expect one. Without `addresses` it names
    /// no client: such upstreams would refuse even a health check that had no header.
    pub fn write_proxy_header(
        &self,
        into: &mut Vec<u8>,
        socket_type: SocketType,
        addresses: Option<AddressPair>,
    ) {
        match (self.proxy_protocol, addresses) {
            (None, _) => {}
            (Some(ProxyProtocol::V1), Some(addresses)) => proxy_protocol::write_v1(into, addresses),
            (Some(ProxyProtocol::V1), None) => into.extend(proxy_protocol::LOCAL_V1),
            (Some(ProxyProtocol::V2), Some(addresses)) => {
                proxy_protocol::write_v2(into, socket_type, addresses)
            }
            (Some(ProxyProtocol::V2), None) => into.extend(proxy_protocol::LOCAL_V2),
        }
    }
}
