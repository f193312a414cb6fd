//! The key under which connections to upstreams are kept.

use std::hash::{Hash, Hasher};

use super::login::Identity;
use crate::{config::UpstreamProtocol, upstream::PoolId};

/// Everything that makes one connection as good as another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub pool: PoolId,
    /// Identifies the upstream, and the settings that it is dialled with.
    pub fingerprint: u128,
    /// The port that `same_port` puts in place of the upstream's own.
    pub port: Option<u16>,
    pub protocol: UpstreamProtocol,
    pub identity: Identity,
}

/// The fingerprint is a hash already, and the other fields rarely tell two destinations apart.
impl Hash for Destination {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.fingerprint ^ u128::from(self.port.unwrap_or(0)));
    }
}
