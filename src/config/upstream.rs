//! One entry of a pool's `upstreams`, which is written as an address or as a table.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    Name, UpstreamAddress,
    forms::{TextOrTable, is_default},
    units::{Bounded, NonZeroDuration},
};

/// One entry of `upstreams`, whether it was written as an address or as a table. [`UpstreamTable`]
/// documents the fields.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Upstream {
    pub address: UpstreamAddress,
    pub weight: Weight,
    pub backup: bool,
    pub max_conns: Option<Bounded<1, 1_000_000>>,
    pub drain: bool,
    pub repeat: bool,
    pub failures: Option<Bounded<0, 1000>>,
    pub eject_for: Option<NonZeroDuration>,
    pub hash_as: Option<Name>,
    pub route: Option<Name>,
    pub sticky: Option<bool>,
}

type Weight = Bounded<1, 65_535>;

impl From<UpstreamAddress> for Upstream {
    fn from(address: UpstreamAddress) -> Self {
        Self {
            address,
            weight: Bounded::of::<1>(),
            backup: false,
            max_conns: None,
            drain: false,
            repeat: false,
            failures: None,
            eject_for: None,
            hash_as: None,
            route: None,
            sticky: None,
        }
    }
}

/// An entry of `upstreams` that is written as a table.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UpstreamTable {
    /// The upstream's address.
    address: UpstreamAddress,
    /// The upstream's relative share of the traffic, from 1 to 65,535.
    ///
    /// Default: `1`.
    #[serde(default = "Weight::of::<1>", skip_serializing_if = "is_default_weight")]
    weight: Weight,
    /// Whether this is a backup upstream. A backup gets new clients only when every other upstream
    /// is down, full or unreachable.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    backup: bool,
    /// The maximum number of connections, requests, flows and queries that the upstream has at
    /// once, across all workers.
    ///
    /// Default: no limit.
    max_conns: Option<Bounded<1, 1_000_000>>,
    /// Whether the upstream is draining: it gets no new traffic, and finishes what it has.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    drain: bool,
    /// Whether this entry may repeat an earlier address, so that the address is tried again. Status
    /// and metrics show only the first entry.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    repeat: bool,
    /// Overrides `passive.failures` for this upstream.
    ///
    /// Default: the pool's.
    failures: Option<Bounded<0, 1000>>,
    /// Overrides `passive.eject_for` for this upstream. The time then does not grow with repeated
    /// ejections.
    ///
    /// Default: the pool's.
    eject_for: Option<NonZeroDuration>,
    /// The text that `"nginx-consistent"` hashes to place the upstream on its ring.
    ///
    /// Default: its address.
    hash_as: Option<Name>,
    /// The name that identifies the upstream for [session
    /// affinity](pools.md#the-applications-own-sessions), such as Tomcat's `jvmRoute`.
    ///
    /// Default: a hash of its address.
    route: Option<Name>,
    /// With `false`, session affinity never chooses this upstream.
    ///
    /// Default: `true`.
    sticky: Option<bool>,
}

impl<'de> Deserialize<'de> for Upstream {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Text(text) => {
                UpstreamAddress::try_from(text).map(Self::from).map_err(de::Error::custom)
            }
            TextOrTable::Table(UpstreamTable {
                address,
                weight,
                backup,
                max_conns,
                drain,
                repeat,
                failures,
                eject_for,
                hash_as,
                route,
                sticky,
            }) => Ok(Self {
                address,
                weight,
                backup,
                max_conns,
                drain,
                repeat,
                failures,
                eject_for,
                hash_as,
                route,
                sticky,
            }),
        }
    }
}

impl Serialize for Upstream {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if *self == Self::from(self.address.clone()) {
            return self.address.serialize(serializer);
        }
        let Self {
            address,
            weight,
            backup,
            max_conns,
            drain,
            repeat,
            failures,
            eject_for,
            hash_as,
            route,
            sticky,
        } = self.clone();
        let table = UpstreamTable {
            address,
            weight,
            backup,
            max_conns,
            drain,
            repeat,
            failures,
            eject_for,
            hash_as,
            route,
            sticky,
        };
        table.serialize(serializer)
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn is_default_weight(weight: &Weight) -> bool {
    weight.get() == 1
}
