//! The top of a config, and what follows from the relations between its parts.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde::Deserialize;

use super::{
    ListenAddress, Listener, Name, Pool, Protocol, Resolver, SocketKey, Transport,
    units::{Bounded, Delay},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub version: Version,
    /// By default, the CPUs that the process may use.
    pub workers: Option<Bounded<1, 1024>>,
    pub admin: Option<Admin>,
    pub shutdown: Shutdown,
    pub resolver: Resolver,
    #[serde(rename = "pool")]
    pub pools: BTreeMap<Name, Pool>,
    #[serde(rename = "listener")]
    pub listeners: Vec<Listener>,
}

impl Config {
    /// Each listener with its name, given or generated.
    pub fn named_listeners(&self) -> impl Iterator<Item = (Name, &Listener)> {
        let short = |listener: &Listener| match &listener.listen.first {
            ListenAddress::Unix(_) => format!("{}-unix", listener.protocol),
            address => format!("{}-{}", listener.protocol, address.port()),
        };
        let mut uses = HashMap::<String, usize>::new();
        for listener in &self.listeners {
            let name = listener.name.as_ref().map_or_else(|| short(listener), Name::to_string);
            *uses.entry(name).or_default() += 1;
        }
        self.listeners.iter().map(move |listener| {
            let name = listener.name.clone().unwrap_or_else(|| {
                let short = short(listener);
                if uses[&short] == 1 {
                    return Name::generated(&short);
                }
                Name::generated(&format!("{}-{}", listener.protocol, listener.listen.in_full()))
            });
            (name, listener)
        })
    }

    /// Every pool, the unnamed ones included, with the protocol that its defaults come from.
    pub fn all_pools(&self) -> BTreeMap<Name, (Cow<'_, Pool>, Option<Protocol>)> {
        let mut pools: BTreeMap<_, _> = self
            .pools
            .iter()
            .map(|(name, pool)| (name.clone(), (Cow::Borrowed(pool), None)))
            .collect();
        for (name, listener) in self.named_listeners() {
            if let Some(upstreams) = &listener.upstreams {
                let pool = Pool { upstreams: upstreams.clone(), ..Pool::default() };
                pools.insert(name, (Cow::Owned(pool), Some(listener.protocol)));
            }
            for name in listener.named_pools() {
                if let Some((_, protocol)) = pools.get_mut(name) {
                    *protocol = Some(listener.protocol);
                }
            }
        }
        pools
    }
}

/// The version of the file format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Version;

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim() {
            "1" => Ok(Self),
            _ => Err("expected 1, the only format version that this release reads"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    pub listen: ListenAddress,
}

impl Admin {
    pub fn socket(&self) -> SocketKey {
        SocketKey { transport: Transport::Tcp, address: self.listen.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    /// How long readiness fails while traffic is still accepted.
    pub delay: Delay,
    /// How long work in flight gets after that.
    pub timeout: Delay,
}

impl Default for Shutdown {
    fn default() -> Self {
        // Kubernetes kills a pod 30 s after it sends TERM.
        Self { delay: Delay(Duration::ZERO), timeout: Delay(Duration::from_secs(25)) }
    }
}
