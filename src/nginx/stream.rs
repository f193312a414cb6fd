//! The `stream` block.

use super::{
    access::everyone,
    listen::{Member, Port},
    lowering::{Lowering, Side},
    output::{Document, Keys, Value, is, one_or_many, table},
    pools::Dialling,
    scope::Scope,
    syntax::Directive,
    target::{Pass, Scheme},
    values::period,
    variables::Setting,
};

impl Lowering {
    pub fn stream(&self, block: &Directive, document: &mut Document) {
        let scope = Scope::new(block, None);
        self.maps(Setting::new(Side::Stream, &scope));
        self.zones(Setting::new(Side::Stream, &scope));
        let servers: Vec<_> =
            scope.own("server").iter().map(|server| Scope::new(server, Some(&scope))).collect();
        for port in self.ports(Side::Stream, &servers) {
            let mut keys = self.stream_listener(&port);
            if let [only] = port.members[..] {
                keys.extend(self.stream_server(only.server, &port));
                document.add("[[listener]]", port.origin, keys);
                continue;
            }
            document.add("[[listener]]", port.origin, keys);
            for member in &port.members {
                for mut keys in self.stream_matches(member) {
                    keys.extend(self.stream_server(member.server, &port));
                    document.add("[[listener.route]]", member.server.origin(), keys);
                }
            }
        }
    }

    fn stream_listener(&self, port: &Port<'_>) -> Keys {
        let (mut keys, server) =
            (port.keys(if port.flags.udp { "udp" } else { "tcp" }), port.default_server());
        keys.set_if("tls", self.listener_tls(port), server.origin_of("ssl_certificate"));
        let trusted = port
            .flags
            .proxy_protocol
            .then(|| self.trusted_proxies(server, port).unwrap_or(Value::Array(Vec::new())));
        keys.set_if("proxy_protocol_trusted", trusted, server.origin_of("set_real_ip_from"));
        let idle = period(self.time(server, "proxy_timeout", 600));
        keys.set("idle_timeout", idle.clone(), server.origin_of("proxy_timeout"));
        if port.flags.udp {
            let replies = self.number(server, "proxy_responses");
            keys.set_if(
                "replies",
                replies.map(|replies| replies.min(65_535)),
                server.origin_of("proxy_responses"),
            );
            keys.set_if(
                "response_timeout",
                replies.filter(|&replies| replies > 0).map(|_| idle),
                server.origin_of("proxy_timeout"),
            );
            let requests = self
                .number(server, "proxy_requests")
                .filter(|&requests| requests > 0 && replies != Some(0));
            keys.set_if("requests", requests, server.origin_of("proxy_requests"));
            return keys;
        }
        let name = if port.flags.ssl { "ssl_handshake_timeout" } else { "preread_timeout" };
        keys.set_if(
            "header_timeout",
            server.get(name).map(|_| period(self.time(server, name, 30))),
            server.origin_of(name),
        );
        keys.set_if(
            "half_close",
            (!server.is_on("proxy_half_close")).then_some(false),
            server.origin_of("proxy_half_close"),
        );
        let reads_hello = port.members.iter().any(|member| member.server.is_on("ssl_preread"));
        keys.set("read_tls_hello", reads_hello, server.origin_of("ssl_preread"));
        keys
    }

    /// One route for its names, and one for all else if it is the default.
    fn stream_matches(&self, Member { server, address, is_default }: &Member<'_>) -> Vec<Keys> {
        let mut place = Keys::default();
        place.set_if(
            "when",
            address.map(|ip| table([("value", is("$listener_ip")), ("is", is(ip.to_string()))])),
            server.origin(),
        );
        let names: Vec<_> = self
            .server_names(server, Side::Stream)
            .into_iter()
            .filter(|name| !name.is_empty())
            .map(Value::from)
            .collect();
        if names.is_empty() && !is_default {
            self.refuse(
                server.block,
                "listens where another does, and has no `server_name` to tell the two apart",
            );
        }
        let mut named = place.clone();
        let has_names = !names.is_empty();
        named.set("host", one_or_many(names), server.origin_of("server_name"));
        [has_names.then_some(named), is_default.then_some(place)].into_iter().flatten().collect()
    }

    fn stream_server(&self, server: &Scope<'_>, port: &Port<'_>) -> Keys {
        let (mut keys, setting) = (Keys::default(), Setting::new(Side::Stream, server));
        let steps: Vec<_> =
            server.own("set").iter().map(|set| self.set_step(set, setting)).collect();
        keys.set_if("steps", (!steps.is_empty()).then_some(steps), server.origin_of("set"));
        match (server.get("return"), server.get("proxy_pass")) {
            (Some(answer), _) => keys.set(
                "respond",
                table([("body", is(self.template(answer, answer.arg(0), setting)))]),
                answer.origin,
            ),
            (None, Some(pass)) => keys.extend(self.stream_proxy(pass, port, setting)),
            (None, None) => self.refuse(server.block, "needs `proxy_pass` or `return`"),
        }
        let (allow, deny) = self.verdicts(server, port).lists();
        let is_given = |list: &Value| list.as_array().is_none_or(|items| !items.is_empty());
        keys.set_if(
            "allow",
            Some(allow).filter(|allow| *allow != everyone()),
            server.origin_of("allow"),
        );
        keys.set_if("deny", Some(deny).filter(is_given), server.origin_of("deny"));
        keys.set_if(
            "limits",
            Some(self.limits(setting)).filter(is_given),
            server.origin_of("limit_conn"),
        );
        keys.set_if(
            "access_log",
            Some(self.access_logs(setting)).filter(|log| log.as_str().is_none()),
            server.origin_of("access_log"),
        );
        keys
    }

    fn stream_proxy(&self, directive: &Directive, port: &Port<'_>, setting: Setting<'_>) -> Keys {
        let (server, is_udp, text) = (setting.scope, port.flags.udp, directive.arg(0));
        let mut dialling =
            Dialling { keys: self.socket_keys("proxy", setting), is_udp, failing: Vec::new() };
        if let Some(header) = server.get("proxy_protocol").filter(|header| header.arg(0) != "off") {
            let version = if header.arg(0) == "v2" { "v2" } else { "v1" };
            if is_udp && version == "v1" {
                self.refuse(header, "over UDP would send version 1 of the header, which evenkeel sends only on streams; write `proxy_protocol v2`");
            }
            dialling.keys.set("proxy_protocol", version, header.origin);
        }
        let scheme =
            Scheme { start: "", port: None, is_secure: server.is_on("proxy_ssl") && !is_udp };
        let (pass, mut keys) =
            (Pass { directive, module: "proxy", dialling: &dialling, setting }, Keys::default());
        if text.contains('$') {
            let (known, key) = (
                self.names.borrow().possibilities(setting, text, 0),
                self.template(directive, text, setting),
            );
            keys = self.varying_pools(pass, &[&scheme], known, (&key, &key));
        } else {
            keys.set_if(
                "pool",
                self.require(
                    self.fixed_pool(pass, &scheme, text),
                    directive,
                    "the name of an upstream, or a host and a port",
                ),
                directive.origin,
            );
        }
        // nginx never sends a datagram a second time.
        let tries = if is_udp || server.is_off("proxy_next_upstream") {
            Some(1)
        } else {
            self.number(server, "proxy_next_upstream_tries")
        };
        let retry = tries
            .filter(|tries| (1..32).contains(tries))
            .map(|tries| table([("tries", is(tries))]));
        keys.set_if("retry", retry, server.origin_of("proxy_next_upstream_tries"));
        let timeout = (!is_udp).then(|| period(self.time(server, "proxy_connect_timeout", 60)));
        keys.set_if("connect_timeout", timeout, server.origin_of("proxy_connect_timeout"));
        keys
    }
}
