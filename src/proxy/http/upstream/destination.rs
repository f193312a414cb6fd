//! The key under which connections to upstreams are kept.

use super::login::Identity;
use crate::{config::UpstreamProtocol, upstream::PoolId};

/// Everything that makes one connection as good as another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Destination {
    pub pool: PoolId,
    /// Identifies the upstream, and the settings that it is dialled with.
    pub fingerprint: u128,
    /// The port that `same_port` puts in place of the upstream's own.
    pub port: Option<u16>,
    pub protocol: UpstreamProtocol,
    pub identity: Identity,
}
