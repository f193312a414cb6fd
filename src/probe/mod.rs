//! Active health checks. They run on the control thread, and report to each upstream's state.

mod datagram;
mod dns;
mod http;
mod ntp;
mod schedule;
mod udp;

use std::net::SocketAddr;

pub use schedule::Probes;
use tokio::io::AsyncWriteExt;

use crate::{
    config::{self, Check, ProxyProtocol, UpstreamAddress},
    net::{
        dial::{self, DialError},
        stream::Stream,
    },
    upstream::Reading,
    wire::proxy_protocol,
};

/// One upstream's check, with all that it needs to run.
#[derive(Clone, PartialEq)]
struct Probe {
    check: Check,
    settings: std::sync::Arc<config::Health>,
    address: SocketAddr,
    /// The address as it was written.
    host: UpstreamAddress,
    proxy_protocol: Option<ProxyProtocol>,
}

#[derive(Debug, thiserror::Error)]
enum ProbeError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{0}")]
    Unhealthy(String),
    #[error("the server sent the kiss code {0}")]
    Kissed(String),
    #[error("{0}")]
    WrongTime(String),
}

impl Probe {
    /// The caller bounds the time that this takes. An NTP check also gives what it read.
    async fn run(&self) -> Result<Option<Reading>, ProbeError> {
        match self.check {
            Check::None => {}
            Check::Tcp => drop(self.connect().await?),
            Check::Http => {
                http::check(self.connect().await?, &self.host, &self.settings.path()).await?
            }
            Check::Udp => udp::check(self).await?,
            Check::Dns => dns::check(self).await?,
            Check::Ntp => return ntp::check(self).await.map(Some),
        }
        Ok(None)
    }

    async fn connect(&self) -> Result<Stream, DialError> {
        let mut stream = dial::tcp(self.address).await?;
        stream.write_all(self.preamble()).await?;
        Ok(stream)
    }

    /// An upstream that expects a PROXY header refuses a check without one.
    fn preamble(&self) -> &'static [u8] {
        match self.proxy_protocol {
            Some(ProxyProtocol::V2) => proxy_protocol::LOCAL,
            None => &[],
        }
    }
}

fn unhealthy(cause: impl std::fmt::Display) -> ProbeError {
    ProbeError::Unhealthy(cause.to_string())
}
