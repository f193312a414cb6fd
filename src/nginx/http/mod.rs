//! The `http` block: a listener for each port, a site for each server, and a route for each location.

mod files;
mod gzip;
mod headers;
mod location;
mod proxy;
mod settings;
mod steps;
mod tree;

use std::{collections::HashSet, time::Duration};

use self::tree::Node;
use super::{
    listen::{Member, Port},
    lowering::{Lowering, Side},
    output::{Document, Keys, Value, is, one_or_many, table},
    regex::Case,
    scope::Scope,
    syntax::Directive,
    values::{bytes, period, size, time},
    variables::Setting,
};
use crate::config::HostPattern;

impl Lowering {
    pub fn http(&self, block: &Directive, document: &mut Document) {
        let scope = Scope::new(block, None);
        self.maps(Setting::new(Side::Http, &scope));
        self.zones(Setting::new(Side::Http, &scope));
        let servers: Vec<_> =
            scope.own("server").iter().map(|server| Scope::new(server, Some(&scope))).collect();
        let mut longest_connect = Duration::from_secs(60);
        block.walk(&mut |directive| {
            let timeout =
                directive.name.ends_with("_connect_timeout").then(|| time(directive.arg(0)));
            longest_connect = longest_connect.max(timeout.flatten().unwrap_or_default());
        });
        for port in self.ports(Side::Http, &servers) {
            self.pools.borrow_mut().listens.push(port.listen.clone());
            let mut taken = HashSet::new();
            let sites = port
                .members
                .iter()
                .filter_map(|member| self.site(member, &port, &mut taken))
                .collect();
            Node {
                origin: port.origin,
                own: self.http_listener(&port, longest_connect),
                wants: Keys::default(),
                inner: sites,
            }
            .write(document);
        }
    }

    fn http_listener(&self, port: &Port<'_>, longest_connect: Duration) -> Keys {
        let (mut keys, server) = (port.keys("http"), port.default_server());
        keys.set_if("tls", self.listener_tls(port), server.origin_of("ssl_certificate"));
        keys.set_if(
            "proxy_protocol_trusted",
            port.flags.proxy_protocol.then(|| Value::Array(Vec::new())),
            port.origin,
        );
        let speaks_http2 =
            port.flags.http2 || port.members.iter().any(|member| member.server.is_on("http2"));
        keys.set_if("http2", (!speaks_http2).then_some(false), port.origin);

        // Ours caps the waits for a head and for an upstream, so it is the longest of those.
        let idle = self.time(server, "client_header_timeout", 60).max(longest_connect);
        keys.set("idle_timeout", period(idle), port.origin);
        for (key, name) in
            [("header_timeout", "client_header_timeout"), ("write_timeout", "send_timeout")]
        {
            keys.set(key, period(self.time(server, name, 60)), server.origin_of(name));
        }
        let keep_alive = self.time(server, "keepalive_timeout", 75);
        keys.set(
            "keep_alive_timeout",
            if keep_alive.is_zero() { "0s".into() } else { period(keep_alive) },
            server.origin_of("keepalive_timeout"),
        );
        keys.set(
            "max_requests",
            self.number(server, "keepalive_requests").unwrap_or(1000).max(1),
            server.origin_of("keepalive_requests"),
        );
        let head = server.get("large_client_header_buffers").and_then(|buffers| {
            self.require(
                buffers.arg(0).parse::<u64>().ok().zip(size(buffers.arg(1))),
                buffers,
                "a number and a size",
            )
        });
        let head = head.map_or(32 << 10, |(count, size)| count.saturating_mul(size));
        keys.set(
            "max_header_size",
            bytes(head.clamp(1 << 10, 256 << 10)),
            server.origin_of("large_client_header_buffers"),
        );

        let keeps_odd = |server: &Scope<'_>| {
            server.is_on("underscores_in_headers") || server.is_off("ignore_invalid_headers")
        };
        keys.set_if(
            "drop_odd_headers",
            (!port.members.iter().any(|member| keeps_odd(member.server))).then_some(true),
            port.origin,
        );
        for flag in ["preserve_header_case", "refuse_bad_escapes"] {
            keys.set(flag, true, port.origin);
        }
        keys.set("query_values", "raw", port.origin);
        keys.set("dot_segments", "resolve", port.origin);
        keys.set("forwarding_headers", "pass", port.origin);
        let is_trace = table([("value", is("$method")), ("is", is("TRACE"))]);
        let steps = self
            .rejection(port)
            .into_iter()
            .chain([table([("if", is(is_trace)), ("respond", is(405))])]);
        keys.set("steps", steps.collect::<Vec<_>>(), port.origin);
        self.note_port_settings(port);
        keys
    }

    /// The step for `ssl_reject_handshake`, which goes by the name in the handshake and not by Host.
    fn rejection(&self, port: &Port<'_>) -> Option<Value> {
        let rejects = |server: &Scope<'_>| server.is_on("ssl_reject_handshake");
        let origin = port
            .members
            .iter()
            .find(|member| rejects(member.server) && port.flags.ssl)?
            .server
            .origin_of("ssl_reject_handshake");
        if port.members.iter().any(|member| member.address.is_some()) {
            self.refuse_at(origin, "`ssl_reject_handshake` needs all servers of its port to listen on the same addresses");
        }
        let (verdict, mut hosts) =
            (|server| if rejects(server) { "1" } else { "0" }, toml::Table::new());
        for member in &port.members {
            for name in self
                .server_names(member.server, Side::Http)
                .into_iter()
                .filter(|name| !name.is_empty())
            {
                hosts.entry(name).or_insert(verdict(member.server).into());
            }
        }
        let (name, mut keys) = (self.names.borrow_mut().fresh("is_rejected"), Keys::default());
        keys.set("from", "$tls_server_name", origin);
        keys.set("hosts", hosts, origin);
        keys.set("default", verdict(port.default_server()), origin);
        self.define("variable", &name, origin, || keys);
        Some(table([("if", is(format!("${name}"))), ("respond", is("close"))]))
    }

    /// nginx lets each location have its own of these.
    fn note_port_settings(&self, port: &Port<'_>) {
        let default = port.default_server();
        for member in &port.members {
            member.server.block.walk(&mut |directive| {
                let name = directive.name.as_str();
                if ["keepalive_timeout", "keepalive_requests", "send_timeout"].contains(&name)
                    && default.word(name) != Some(directive.arg(0))
                {
                    self.note(
                        directive,
                        "has no effect here: all on a port go by that of its default server",
                    );
                }
            });
        }
    }

    /// `None` for a server that no request can reach. `taken` has the names of those before it.
    fn site(
        &self,
        member: &Member<'_>,
        port: &Port<'_>,
        taken: &mut HashSet<String>,
    ) -> Option<Node> {
        let Member { server, address, is_default } = *member;
        let (mut own, origin) = (Keys::default(), server.origin_of("server_name"));
        let mut names = self.server_names(server, Side::Http);
        names.retain(|name| {
            let is_new = taken.insert(format!("{address:?} {name}"));
            if let Some(directive) = server.get("server_name").filter(|_| !is_new && name != "_") {
                self.note(
                    directive,
                    "has a name that an earlier server on this port has too, and keeps",
                );
            }
            is_new && !(is_default && (name.is_empty() || name == "_"))
        });
        if names.is_empty() && !is_default {
            return None;
        }
        let name = server
            .own("server_name")
            .first()
            .map_or("", |directive| directive.arg(0).trim_start_matches('.'));
        let name = if name.starts_with('~') { name.to_owned() } else { name.to_ascii_lowercase() };
        own.set_if(
            "name",
            (names.first().map_or("", String::as_str) != name).then_some(name),
            origin,
        );
        own.set_if("default", (is_default && !names.is_empty()).then_some(true), origin);
        own.set_if(
            "host",
            (!names.is_empty()).then(|| one_or_many(names.into_iter().map(Value::from).collect())),
            origin,
        );
        own.set_if("address", address.map(|ip| ip.to_string()), origin);
        own.0.sort_by_key(|key| key.name != "host");
        Some(self.node(own, server, port))
    }

    /// As our patterns. One that no host can have, such as `--`, is left out.
    pub fn server_names(&self, server: &Scope<'_>, side: Side) -> Vec<String> {
        let mut names = Vec::new();
        for directive in server.own("server_name") {
            for name in &directive.args {
                let name = if name == "$hostname" {
                    rustix::system::uname().nodename().to_string_lossy().into_owned()
                } else {
                    name.clone()
                };
                match (name.strip_prefix('~'), name.strip_prefix('.')) {
                    (Some(regex), _) => names
                        .push(format!("~{}", self.regex(directive, side, (Case::Ignored, regex)))),
                    (_, Some(domain)) => names.extend([
                        domain.to_ascii_lowercase(),
                        format!("*.{}", domain.to_ascii_lowercase()),
                    ]),
                    _ => match HostPattern::try_from(name.clone()) {
                        Ok(pattern) => names.push(pattern.to_string()),
                        Err(_) if name.contains(char::is_alphanumeric) => {
                            self.note(directive, NO_HOST)
                        }
                        Err(_) => {}
                    },
                }
                if name.contains('$') && !name.starts_with('~') {
                    self.refuse(directive, "takes no variable but `$hostname`");
                }
            }
        }
        if server.own("server_name").is_empty() { vec![String::new()] } else { names }
    }
}

const NO_HOST: &str = "has a name that no host can have, which is left out; \
    part names by spaces, give no port, and write other letters than ASCII in their `xn--` form";
