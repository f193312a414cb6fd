//! Active health checks. They run on the control thread, and report to each upstream's state.

mod http;
mod schedule;

use std::net::SocketAddr;

use ::http::uri::PathAndQuery;
pub use schedule::Probes;

use crate::{
    config::{Check, UpstreamAddress},
    net::dial::{self, DialError},
    upstream::{Member, Pool},
};

/// One upstream's check, with all that it needs to run.
#[derive(Clone, Debug, PartialEq)]
enum Probe {
    Tcp,
    Http { host: UpstreamAddress, path: PathAndQuery },
}

#[derive(Debug, thiserror::Error)]
enum ProbeError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{0}")]
    Unhealthy(String),
}

impl Probe {
    fn of(pool: &Pool, member: &Member) -> Option<Self> {
        match pool.health.check(pool.protocol) {
            Check::None => None,
            Check::Tcp => Some(Self::Tcp),
            Check::Http => {
                Some(Self::Http { host: member.config.address.clone(), path: pool.health.path() })
            }
        }
    }

    /// The caller bounds the time that this takes.
    async fn run(&self, address: SocketAddr) -> Result<(), ProbeError> {
        match self {
            Self::Tcp => Ok(dial::tcp(address).await.map(drop)?),
            Self::Http { host, path } => http::check(dial::tcp(address).await?, host, path).await,
        }
    }
}
