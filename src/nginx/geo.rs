//! Translates `geo`, which looks up a variable's value by an IP address.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::IpNet;

use super::{
    diagnostic::quote,
    geo_ranges::{Ranges, parse_range},
    maps::has_flag,
    networks::{ALL_NETWORKS, is_ipv4_mapped, network_list, parse_network},
    scope::Subsystem,
    syntax::Directive,
    template::TemplateContext,
    translator::Translator,
};
use crate::config::{Builtin, Map, Network, OrderedMap, RealIp, Template};

/// The value for each network. The longest matching prefix wins.
type Networks<'a> = BTreeMap<IpNet, &'a str>;

impl Translator {
    /// Returns the map for a `geo` block.
    pub(super) fn geo(&self, geo: &Directive, context: TemplateContext<'_>) -> Map {
        let mut networks = Networks::new();
        let has_ranges = has_flag(geo, "ranges");
        let mut ranges = Ranges::default();
        let mut default_of_ranges = "";
        let mut proxies = Vec::new();
        for entry in geo.children() {
            match (entry.name.as_str(), &entry.args[..]) {
                ("ranges" | "proxy_recursive" | "volatile", []) => {}
                ("default", [value]) if has_ranges => default_of_ranges = value,
                ("default", [value]) => networks.extend(ALL_NETWORKS.map(|all| (all, &**value))),
                ("proxy", [text]) if context.subsystem == Subsystem::Http => {
                    proxies.extend(self.parse_arg(entry, text, parse_network, "a network"));
                }
                ("delete", [text]) if let Some(range) = parse_range(text) => {
                    if !ranges.delete(range) {
                        self.warn(entry, format!("has {}, which is not a range of this block", quote(text)));
                    }
                }
                ("delete", [text]) => {
                    let expected = "a network or a range";
                    if let Some(network) = self.parse_arg(entry, text, parse_network, expected) {
                        networks.remove(&network);
                    }
                }
                (key, [value]) if let Some(range) = parse_range(key) => ranges.insert(range, value),
(_, [value]) => self.add_geo_network(entry, value, &mut networks),
                _ => self.error_at(
                    entry.span,
                    "invalid number of the geo parameters, an entry is a network or a range, and one value",
                ),
            }
        }

        networks.extend(ranges.networks());
        // The map's `default` also applies to a value that is not an address. For such a value
        // nginx looks up 255.255.255.255, unless the block has `ranges`.
        let default = if has_ranges {
            default_of_ranges
        } else {
            let broadcast = IpNet::V4(Ipv4Addr::BROADCAST.into());
            let mut supernets = std::iter::successors(Some(broadcast), IpNet::supernet);
            supernets.find_map(|network| networks.get(&network).copied()).unwrap_or_default()
        };
        // A catch-all network is listed only if its value differs from that default.
        for all in ALL_NETWORKS {
            let value = *networks.entry(all).or_insert(default_of_ranges);
            if value == default {
                networks.remove(&all);
            }
        }

        let from = match &geo.args[..] {
            [address, _] => self.template(geo, address, context),
            _ => Builtin::ClientIp.into(),
        };
        let real_ip = (!proxies.is_empty()).then(|| RealIp {
            from: network_list(&proxies),
            header: None,
            recursive: Some(has_flag(geo, "proxy_recursive")),
            first_line: false,
        });
        let entries = networks
            .into_iter()
            .map(|(network, value)| (Network(network), Template::literal(value)));
        Map {
            from: Some(from),
            networks: OrderedMap(entries.collect()),
            default: Template::literal(default),
            real_ip,
            cache: has_flag(geo, "volatile").then_some(false),
            ..Map::default()
        }
    }

    /// Adds an entry whose first word is a network.
    fn add_geo_network<'a>(&self, entry: &Directive, value: &'a str, networks: &mut Networks<'a>) {
        let key = entry.name.as_str();
        if let Some(network) = parse_network(key) {
            if is_ipv4_mapped(network) {
                let message = format!(
                    "the IPv4-mapped network {} matches no address in `geo`, as in nginx; write it as IPv4",
                    quote(key)
                );
                self.warn_at(entry.span, message);
            } else {
                networks.insert(network, value);
            }
        } else {
            let message = format!(
                "invalid network {} in `geo`, it must be an address, a CIDR network, or a range from a lower IPv4 address to a higher one",
                quote(key)
            );
            self.error_at(entry.span, message);
        }
    }
}
