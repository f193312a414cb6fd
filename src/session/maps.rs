//! Evaluates the `[variable]` tables, which do the work of nginx's `map`, `geo` and
//! `split_clients`. A map is evaluated when a session first reads its variable.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    rc::Rc,
    sync::Arc,
};

use foldhash::HashMap;
use ipnet::IpNet;

use super::{MarkedBytes, Session, condition::as_ip};
use crate::config::{self, Config, HostTable, Percent, Template, VariableName};

/// The compiled maps of one config, by the name of the variable that each defines.
#[derive(Default)]
pub struct Maps(HashMap<VariableName, Arc<Map>>);

struct Map {
    /// The settings that need no index. The other tables are left empty here.
    config: config::Map,
    /// The exact keys, in lower case.
    values: HashMap<Vec<u8>, Template>,
    hosts: HostTable<Template>,
    networks: HashMap<IpNet, Template>,
    /// The prefix lengths that occur in `networks`, longest first.
    prefix_lengths: BTreeSet<Reverse<u8>>,
    /// The user-defined variables that this map reads.
    inputs: Vec<VariableName>,
    /// Whether it matters when the map is evaluated: it reads a variable that changes, such as
    /// `$status`, or it sets a named group.
    depends_on_evaluation_order: bool,
}

impl Maps {
    /// Compiles the maps of `config`. `self` was compiled from `previous`, and its unchanged maps
    /// are reused.
    pub fn reloaded(&self, previous: &Config, config: &Config) -> Self {
        let maps = config.variables.iter().map(|(name, definition)| {
            let map = match self.0.get(name) {
                Some(map) if previous.variables.get(name) == Some(definition) => map.clone(),
                _ => Arc::new(Map::new(
                    &definition.map,
                    &definition.uses.custom,
                    definition.depends_on_evaluation_order,
                )),
            };
            (name.clone(), map)
        });
        Self(maps.collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the map for `name` from `other`, if it has one.
    pub(super) fn share(&mut self, other: &Self, name: &VariableName) {
        self.0.extend(other.0.get(name).map(|map| (name.clone(), map.clone())));
    }

    /// Returns the user-defined variables that the map for `name` reads.
    pub(super) fn inputs(&self, name: &VariableName) -> &[VariableName] {
        self.0.get(name).map_or(&[], |map| &map.inputs)
    }

    /// Returns whether `name` could have another value at the end of a session than at its start.
    pub(super) fn may_change(&self, name: &VariableName) -> bool {
        let mut seen = HashSet::new();
        let mut pending = vec![name];
        while let Some(name) = pending.pop() {
            if self.0.get(name).is_some_and(|map| map.depends_on_evaluation_order) {
                return true;
            }
            pending.extend(self.inputs(name).iter().filter(|&input| seen.insert(input)));
        }
        false
    }
}

impl Map {
    fn new(
        config: &config::Map,
        inputs: &HashSet<VariableName>,
        depends_on_evaluation_order: bool,
    ) -> Self {
        let mut hosts = HostTable::default();
        for (pattern, value) in config.hosts.iter() {
            hosts.entry(pattern, || value.clone());
        }
        // Of two keys that differ only in case, the first wins, so it is inserted last.
        let values = config.values.iter().rev();
        let values = values.map(|(key, value)| (key.to_ascii_lowercase().into(), value.clone()));
        let networks =
            config.networks.iter().map(|(network, value)| (network.0.trunc(), value.clone()));
        let prefix_lengths =
            config.networks.iter().map(|(network, _)| Reverse(network.0.prefix_len()));
        Self {
            values: values.collect(),
            hosts,
            inputs: inputs.iter().cloned().collect(),
            depends_on_evaluation_order,
            networks: networks.collect(),
            prefix_lengths: prefix_lengths.collect(),
            config: config::Map {
                cases: config.cases.clone(),
                from: config.from.clone(),
                real_ip: config.real_ip.clone(),
                patterns: config.patterns.clone(),
                shares: config.shares.clone(),
                default: config.default.clone(),
                cache: config.cache,
                ..config::Map::default()
            },
        }
    }

    /// Returns the value for `key`. Tries exact keys, hosts, networks, regexes and percentages, in
    /// that order.
    fn find(&self, key: &MarkedBytes, session: &Session) -> Option<&Template> {
        let by_host =
            || self.hosts.find(&key.bytes, |regex, host| session.text_matches(regex, host), Some);
        let by_network = || {
            let mut ip = as_ip(&key.bytes)?;
            if let Some(rule) = &self.config.real_ip
                && let Some(client) = session.client_behind(ip, rule)
            {
                ip = client.ip().to_canonical();
            }
            self.prefix_lengths
                .iter()
                .find_map(|length| self.networks.get(&IpNet::new(ip, length.0).ok()?.trunc()))
        };
        let by_regex = || {
            let (_, value) =
                self.config.patterns.iter().find(|(regex, _)| session.matches(regex, key))?;
            Some(value)
        };
        let exact = self.values.get(&key.bytes.to_ascii_lowercase());
        exact
            .or_else(by_host)
            .or_else(by_network)
            .or_else(by_regex)
            .or_else(|| self.share_of(&key.bytes))
    }

    /// Picks a percentage share by the hash of `key`, exactly as nginx's `split_clients` does.
    fn share_of(&self, key: &[u8]) -> Option<&Template> {
        let hash = u64::from(murmur2::murmur2(key, 0));
        let mut upper_bound = 0;
        let mut total_percent = 0;
        for share in &self.config.shares {
            upper_bound +=
                u64::from(share.percent.0) * u64::from(u32::MAX) / u64::from(Percent::ALL);
            total_percent += share.percent.0;
            // The bounds are rounded down, so the share that reaches 100% takes the remainder.
            if hash < upper_bound || total_percent == Percent::ALL {
                return Some(&share.value);
            }
        }
        None
    }
}

impl Session {
    /// Evaluates the map for `name`, and stores the result unless the map has `cache = false`.
    /// Returns `None` if there is no such map.
    ///
    /// The groups of the map's regexes are visible only to its own values: `$1` to `$9` are
    /// restored afterwards.
    pub(super) fn look_up(&self, name: &VariableName) -> Option<Rc<MarkedBytes>> {
        let map = self.listener_context.maps.0.get(name)?;
        let captures = self.captures.borrow().clone();
        let case = map.config.cases.iter().find(|case| self.holds(&case.r#if));
        let by_key = || map.find(&self.evaluate(map.config.from.as_ref()?), self);
        let found = case.map(|case| &case.value).or_else(by_key);
        let value = self.evaluate(found.unwrap_or(&map.config.default));
        self.captures.replace(captures);
        if map.config.cache == Some(false) {
            return Some(Rc::new(value));
        }
        Some(self.set_variable(name, value))
    }
}
