//! `map`, `geo` and `split_clients`.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Subnets};

use super::{
    lowering::Lowering,
    output::{Keys, Value, is, table},
    regex::{self, Case},
    syntax::Directive,
    variables::{Setting, plain},
};
use crate::config::{HostPattern, Percent};

type Entries = Vec<(String, Option<Value>)>;

impl Lowering {
    pub fn maps(&self, setting: Setting<'_>) {
        for directive in setting.scope.block.inside() {
            let lower = match directive.name.as_str() {
                "map" => Self::map,
                "geo" => Self::geo,
                "split_clients" => Self::split_clients,
                _ => continue,
            };
            let target = directive.args.last().filter(|name| name.starts_with('$'));
            let name = target.and_then(|name| self.names.borrow().own(setting.side, name));
            if let Some(name) =
                self.require(name, directive, "a variable of your own as its last argument")
            {
                self.define("variable", &name, directive.origin, || {
                    lower(self, directive, setting)
                });
            }
        }
    }

    fn map(&self, map: &Directive, setting: Setting<'_>) -> Keys {
        let (mut keys, origin) = (Keys::default(), map.origin);
        keys.set("from", self.template(map, map.arg(0), setting), origin);
        let has_flag =
            |flag| map.inside().iter().any(|entry| entry.name == flag && entry.args.is_empty());
        let has_hostnames = has_flag("hostnames");
        let (mut values, mut hosts, mut patterns) =
            (Entries::new(), Entries::new(), Entries::new());
        for entry in map.inside() {
            let [value] = &entry.args[..] else {
                if !entry.args.is_empty()
                    || !["hostnames", "volatile"].contains(&entry.name.as_str())
                {
                    self.refuse_at(entry.origin, "an entry of `map` is a key and one value");
                }
                continue;
            };
            let (key, value) = (
                entry.name.strip_prefix('\\').unwrap_or(&entry.name),
                is(self.template(entry, value, setting)),
            );
            let names = if let Some(domain) = key.strip_prefix('.') {
                vec![domain.to_owned(), format!("*{key}")]
            } else {
                vec![key.to_owned()]
            };
            if entry.name == "default" {
                keys.set_if("default", value, entry.origin);
            } else if let Some(regex) = Case::split(&entry.name) {
                patterns.push((self.regex(entry, setting.side, regex), value));
            } else if has_hostnames
                && !key.starts_with('~')
                && names.iter().all(|name| HostPattern::try_from(name.clone()).is_ok())
            {
                hosts.extend(names.into_iter().map(|name| (name, value.clone())));
            } else if key == key.trim() {
                values.push((key.to_owned(), value));
            } else {
                patterns.insert(0, (format!("(?i)^{}$", regex::literal(key)), value));
            }
        }
        for (name, mut entries) in [("values", values), ("hosts", hosts), ("patterns", patterns)] {
            let mut seen = std::collections::HashSet::new();
            entries.retain(|(key, _)| seen.insert(key.clone()));
            keys.set_if(name, (!entries.is_empty()).then(|| table(entries)), origin);
        }
        keys.set_if("cache", has_flag("volatile").then_some(false), origin);
        keys
    }

    fn geo(&self, geo: &Directive, setting: Setting<'_>) -> Keys {
        let (mut keys, mut networks) = (Keys::default(), toml::Table::new());
        keys.set(
            "from",
            if geo.args.len() == 2 {
                self.template(geo, geo.arg(0), setting)
            } else {
                "$client_ip".to_owned()
            },
            geo.origin,
        );
        for entry in geo.inside() {
            match (entry.name.as_str(), &entry.args[..], subnets(&entry.name)) {
                ("ranges", [], _) => {}
                ("default", [value], _) => keys.set("default", plain(value), entry.origin),
                ("proxy" | "proxy_recursive", ..) => self.refuse(
                    entry,
                    "is not supported in `geo`; use `set_real_ip_from` and `real_ip_header`",
                ),
                ("delete", [network], _) if !network.contains('-') => {
                    for network in subnets(network).unwrap_or_default() {
                        networks.remove(&network.to_string());
                    }
                }
                (_, [value], Some(subnets)) => networks.extend(
                    subnets.iter().map(|network| (network.to_string(), plain(value).into())),
                ),
                _ => self.refuse_at(
                    entry.origin,
                    "an entry of `geo` is a network or a range, and one value",
                ),
            }
        }
        keys.set_if("networks", (!networks.is_empty()).then_some(networks), geo.origin);
        keys
    }

    fn split_clients(&self, split: &Directive, setting: Setting<'_>) -> Keys {
        let (mut keys, mut shares) = (Keys::default(), Vec::new());
        keys.set("from", self.template(split, split.arg(0), setting), split.origin);
        for entry in split.inside() {
            match (entry.name.as_str(), &entry.args[..]) {
                ("*", [value]) => keys.set("default", plain(value), entry.origin),
                (percent, [value])
                    if percent.ends_with('%') && Percent::try_from(percent.to_owned()).is_ok() =>
                {
                    shares.push(table([("percent", is(percent)), ("value", is(plain(value)))]));
                }
                _ => self.refuse_at(
                    entry.origin,
                    "an entry of `split_clients` is a percentage or `*`, and one value",
                ),
            }
        }
        keys.set("shares", shares, split.origin);
        keys
    }
}

/// An address, a network, or a range of IPv4 addresses.
pub fn subnets(text: &str) -> Option<Vec<IpNet>> {
    if let Some((first, last)) = text.split_once('-') {
        let (first, last) = first.parse::<Ipv4Addr>().ok().zip(last.parse::<Ipv4Addr>().ok())?;
        return Some(Ipv4Subnets::new(first, last, 0).map(IpNet::V4).collect());
    }
    Some(vec![
        text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc(),
    ])
}
