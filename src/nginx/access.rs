//! `allow`, `deny`, `set_real_ip_from` and the limits, which `http` and `stream` have in common.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{
    listen::Port,
    lowering::{Lowering, Side},
    maps::subnets,
    output::{Keys, Value, is, table},
    scope::{ACCESS, Scope},
    syntax::Directive,
    variables::Setting,
};

/// What a list of rules, in which the first that fits counts, says of each address.
#[derive(Default)]
pub struct Verdicts {
    pub allowed: BTreeSet<IpNet>,
    pub denied: BTreeSet<IpNet>,
    /// For all that is in neither, if a rule says.
    pub is_rest_allowed: Option<bool>,
}

impl Verdicts {
    pub fn all_but_denied(&self) -> BTreeSet<IpNet> {
        let mut rest = BTreeSet::new();
        for family in [IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())] {
            subtract(family, &self.denied, &mut rest);
        }
        rest
    }

    /// Our `allow` and `deny`.
    pub fn lists(&self) -> (Value, Value) {
        if self.is_rest_allowed == Some(false) {
            (networks(&self.allowed), networks(&[]))
        } else {
            (everyone(), networks(&self.denied))
        }
    }
}

pub fn everyone() -> Value {
    vec!["0.0.0.0/0", "::/0"].into()
}

pub fn networks<'a>(list: impl IntoIterator<Item = &'a IpNet>) -> Value {
    let show = |network: IpNet| {
        if network.prefix_len() == network.max_prefix_len() {
            network.addr().to_string()
        } else {
            network.to_string()
        }
    };
    IpNet::aggregate(&list.into_iter().copied().collect())
        .into_iter()
        .map(show)
        .collect::<Vec<_>>()
        .into()
}

impl Lowering {
    pub fn verdicts(&self, scope: &Scope<'_>, port: &Port<'_>) -> Verdicts {
        let mut verdicts = Verdicts::default();
        for rule in scope.all(ACCESS) {
            let (allows, given) = (rule.name == "allow", self.networks_of(rule, "all"));
            if verdicts.is_rest_allowed.is_some() {
                continue;
            }
            if rule.arg(0) == "all" || (rule.arg(0) == "unix:" && port.is_unix()) {
                verdicts.is_rest_allowed = Some(allows);
            }
            let (own, other) = if allows {
                (&mut verdicts.allowed, &verdicts.denied)
            } else {
                (&mut verdicts.denied, &verdicts.allowed)
            };
            for network in given.into_iter().filter(|_| !port.is_unix()) {
                subtract(network, other, own);
            }
        }
        verdicts
    }

    /// The proxies whose word for the client's address is taken.
    pub fn trusted_proxies(&self, scope: &Scope<'_>, port: &Port<'_>) -> Option<Value> {
        let rules = scope.all("set_real_ip_from");
        let mut trusted: Vec<_> =
            rules.iter().flat_map(|rule| self.networks_of(rule, "unix:")).collect();
        if port.is_unix() {
            // A Unix socket's client counts as loopback.
            rules.iter().find(|rule| rule.arg(0) == "unix:")?;
            trusted.extend(subnets("127.0.0.1")?);
        }
        (!trusted.is_empty()).then(|| networks(&trusted))
    }

    fn networks_of(&self, rule: &Directive, also: &str) -> Vec<IpNet> {
        if [also, "unix:"].contains(&rule.arg(0)) {
            return Vec::new();
        }
        if rule.name == "set_real_ip_from" && rule.arg(0) == "localhost" {
            return ["127.0.0.1", "::1"].into_iter().filter_map(subnets).flatten().collect();
        }
        self.require(
            subnets(rule.arg(0)).filter(|_| !rule.arg(0).contains('-')),
            rule,
            "an IP address or a network",
        )
        .unwrap_or_default()
    }

    pub fn zones(&self, setting: Setting<'_>) {
        for zone in
            [setting.scope.own("limit_req_zone"), setting.scope.own("limit_conn_zone")].concat()
        {
            let (mut keys, mut name) = (Keys::default(), None);
            let key =
                if zone.arg(0) == "$binary_remote_addr" { "$remote_addr" } else { zone.arg(0) };
            keys.set("key", self.template(zone, key, setting), zone.origin);
            for parameter in zone.args.iter().skip(1) {
                match parameter.split_once('=') {
                    Some(("zone", value)) => name = value.split(':').next(),
                    Some(("rate", value)) if zone.name == "limit_req_zone" => {
                        keys.set(
                            "rate",
                            if value.contains("r/") {
                                value.replace("r/", "/")
                            } else {
                                format!("{value}/s")
                            },
                            zone.origin,
                        );
                    }
                    _ => self.refuse_parameter(zone, parameter),
                }
            }
            if let Some(name) = self.require(name, zone, "`zone=NAME:SIZE`") {
                self.define("limit", name, zone.origin, || keys);
            }
        }
    }

    pub fn limits(&self, setting: Setting<'_>) -> Value {
        let scope = setting.scope;
        let common = |kind: &str| {
            let status = (setting.side == Side::Http)
                .then(|| self.number(scope, &format!("{kind}_status")).unwrap_or(503));
            [
                ("status", status.map(Value::from)),
                ("dry_run", scope.is_on(&format!("{kind}_dry_run")).then_some(true.into())),
            ]
        };
        let rates = scope.all("limit_req").iter().map(|limit| {
            let (mut name, mut burst, mut delay) = (None, 0, Some(0));
            for parameter in &limit.args {
                match parameter
                    .split_once('=')
                    .map_or((parameter.as_str(), "", None), |(key, value)| {
                        (key, value, value.parse::<u32>().ok())
                    }) {
                    ("zone", value, _) => name = Some(value),
                    ("burst", _, Some(number)) => burst = number,
                    ("delay", _, Some(number)) => delay = Some(number),
                    ("nodelay", "", _) => delay = None,
                    _ => self.refuse_parameter(limit, parameter),
                }
            }
            // nginx counts those beyond the first.
            let [delay, burst] = [delay.filter(|&delay| delay < burst), Some(burst)]
                .map(|count| count.map(|count| count.saturating_add(1).into()));
            let name = self.require(name, limit, "`zone=NAME`").map(Value::from);
            table(
                [("name", name), ("burst", burst), ("delay_after", delay)]
                    .into_iter()
                    .chain(common("limit_req")),
            )
        });
        let counts = scope.all("limit_conn").iter().map(|limit| {
            let most = self.require(limit.arg(1).parse::<u32>().ok(), limit, "a zone and a number");
            table(
                [("name", is(limit.arg(0))), ("concurrent", most.map(Value::from))]
                    .into_iter()
                    .chain(common("limit_conn")),
            )
        });
        rates.chain(counts).collect::<Vec<_>>().into()
    }
}

/// Adds to `into` what is left of `network` without `holes`.
fn subtract(network: IpNet, holes: &BTreeSet<IpNet>, into: &mut BTreeSet<IpNet>) {
    let mut wider = std::iter::successors(Some(network), IpNet::supernet);
    if wider.any(|wider| holes.contains(&wider)) {
        return;
    }
    // Networks are in the order of their first addresses, so those inside one follow it at once.
    let has_hole = holes.range(network..).next().is_some_and(|hole| network.contains(hole));
    match network.subnets(network.prefix_len() + 1) {
        Ok(halves) if has_hole => halves.for_each(|half| subtract(half, holes, into)),
        _ => drop(into.insert(network)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn just_the_addresses_in_no_hole_are_left() {
        let mut rng = fastrand::Rng::with_seed(1);
        let address = |last: u8| std::net::IpAddr::from([10, 0, 0, last]);
        let mut any = || IpNet::new(address(rng.u8(..)), rng.u8(24..=32)).unwrap().trunc();
        for _ in 0..300 {
            let (network, holes, mut left) = (any(), [any(), any(), any()].into(), BTreeSet::new());
            subtract(network, &holes, &mut left);
            for ip in (0..=255).map(address) {
                let is_in = |set: &BTreeSet<IpNet>| set.iter().any(|own| own.contains(&ip));
                assert_eq!(is_in(&left), network.contains(&ip) && !is_in(&holes));
            }
        }
    }
}
