//! The Linux capabilities that the workers keep, and whether those are enough for a config.

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::{
    config::{Config, KeyPath, Problem},
    net::transparent,
};

/// Which capabilities of the process the workers keep. It is decided once, at startup.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capabilities {
    All,
    /// The config sets `user`, and has a pool with `transparent`.
    NetRaw,
    /// The config sets `user`.
    None,
}

impl Capabilities {
    pub fn for_config(config: &Config) -> Self {
        if config.user.is_none() {
            Self::All
        } else if config.transparent_pool().is_some() && has_net_raw() {
            Self::NetRaw
        } else {
            Self::None
        }
    }

    /// Drops the other capabilities of the calling thread.
    pub fn drop_others(self) -> rustix::io::Result<()> {
        let kept = match self {
            Self::All => return Ok(()),
            Self::NetRaw => CapabilitySet::NET_RAW,
            Self::None => CapabilitySet::empty(),
        };
        let inheritable = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })
    }

    /// Fails if `config` has a pool with `transparent` that the workers could not honour.
    pub fn check(self, config: &Config) -> Result<(), Problem> {
        let Some(pool) = config.transparent_pool() else { return Ok(()) };
        let path = KeyPath::of("pool").key(pool.as_str()).key("transparent");
        if self == Self::None {
            return Err(path.problem(
                "`transparent` needs the capability CAP_NET_RAW, which the workers lack; with \
                 `user`, they keep it only if the process starts with that capability and with \
                 `transparent` in its config",
            ));
        }
        transparent::check_permission().map_err(|error| {
            path.problem(format!(
                "`transparent` needs the capability CAP_NET_RAW: {error}; start the process with it"
            ))
        })
    }
}

fn has_net_raw() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW))
}
