//! Translates the `stream` block. Each port becomes a listener, with a route for each server if it
//! has several.
//!
//! nginx applies `set_real_ip_from`, `set`, `limit_conn`, `allow` and `deny` before it reads the
//! TLS server name, so it takes them from the default server of the address. Here a server that is
//! chosen by name gets both those and its own.

use std::{collections::BTreeSet, sync::Arc};

use ipnet::IpNet;

use super::{
    listen::{Binding, Port},
    logs::no_access_log,
    networks::{all_networks, network_list},
    origin::{Located, set},
    pools::{ConnectOptions, MAX_TRIES, PassDirective, Scheme, VariableTarget},
    scope::{ALLOW_OR_DENY, Scope, Subsystem},
    server_name::is_empty_name,
    syntax::Directive,
    template::TemplateContext,
    translator::Translator,
};
use crate::config::{
    Bounded, Builtin, Condition, LimitRef, Listener, Networks, NonZeroDuration, OneOrMany,
    Predicate, Protocol, ProxyProtocol, Respond, Retry, Route, Rules, Shorthand, Site,
    SourceAddress,
};

impl Translator {
    /// Adds the listeners of a `stream` block to the output.
    pub fn stream(&self, block: &Directive) {
        let scope = Scope::new(block, None);
        let context = TemplateContext::new(Subsystem::Stream, &scope);
        self.define_maps(context);
        self.define_limit_zones(context);
        let servers = scope.servers();
        for port in self.ports(Subsystem::Stream, &servers) {
            self.stream_port(&port);
        }
    }

    fn stream_port(&self, port: &Port<'_>) {
        let mut listener = self.stream_listener(port);
        let trusted_by_server: Vec<_> = port
            .bindings
            .iter()
            .map(|binding| self.stream_trusted_proxies(binding, port))
            .collect();
        let is_trust_shared = trusted_by_server.iter().all(|own| *own == trusted_by_server[0]);
        if port.options.proxy_protocol {
            let shared = if is_trust_shared {
                network_list(&trusted_by_server[0])
            } else {
                Networks::default()
            };
            listener.value.proxy_protocol_trusted = Some(shared);
        }
        if let [only] = &port.bindings[..] {
            let Located { value: rules, origin } = self.stream_server(only, port);
            // On a listener, `allow` and `deny` are keys of its own, and not rules.
            listener.value.allow = rules.allow;
            listener.value.deny = rules.deny;
            let response_timeout = listener.value.rules.response_timeout;
            listener.value.rules = Rules { allow: None, deny: None, response_timeout, ..rules };
            listener.origin.merge(origin);
            return self.output.borrow_mut().add_listener(listener);
        }

        let routes_path = self.output.borrow().next_listener_path().key("route");
        for (binding, trusted) in port.bindings.iter().zip(&trusted_by_server) {
            for mut route in self.stream_routes(binding, port) {
                if !is_trust_shared {
                    let span = binding.server.span_of("set_real_ip_from");
                    set!(route.proxy_protocol_trusted = Some(network_list(trusted)), span);
                }
                let rules = self.stream_server(binding, port);
                route.origin.merge(rules.origin);
                let path = routes_path.index(listener.value.routes.len());
                self.output.borrow_mut().origins.insert(path, route.origin);
                let route = Route { rules: rules.value, ..route.value };
                Arc::make_mut(&mut listener.value.routes).push(route);
            }
        }
        self.output.borrow_mut().add_listener(listener);
    }

    /// Returns a listener with the keys that apply to the whole port. Most of them come from its
    /// default server.
    fn stream_listener(&self, port: &Port<'_>) -> Located<Listener> {
        let server = port.default_server();
        let mut listener =
            port.listener(if port.options.udp { Protocol::Udp } else { Protocol::Tcp });
        self.stream_tls(port, &mut listener);
        self.warn_of_port_settings(port, &PORT_SETTINGS);
        let timeout = self.timeout(server, "proxy_timeout", 600);
        set!(listener.idle_timeout = Some(timeout), server.span_of("proxy_timeout"));
        if port.options.udp {
            self.udp_session_limits(server, timeout, &mut listener);
            return listener;
        }
        self.handshake_timeout(port, &mut listener);
        if !server.is_on("proxy_half_close") {
            set!(listener.half_close = Some(false), server.span_of("proxy_half_close"));
        }
        let prereads = port.bindings.iter().any(|binding| binding.server.is_on("ssl_preread"));
        set!(listener.read_tls_hello = Some(prereads), server.span_of("ssl_preread"));
        listener
    }

    /// Sets the listener's `tls`. If the servers differ in it, each gets a site with its own.
    fn stream_tls(&self, port: &Port<'_>, listener: &mut Located<Listener>) {
        let tls = self.port_tls(port, Subsystem::Stream);
        set!(listener.tls = tls.listener.clone(), port.default_server().span_of("ssl_certificate"));
        let sites_path = self.output.borrow().next_listener_path().key("site");
        for (index, binding) in port.bindings.iter().enumerate() {
            let Some(own) = tls.of_site(index) else { return };
            let mut names = self.server_names(binding.server, Subsystem::Stream);
            names.retain(|name| !is_empty_name(name));
            let span = binding.server.span_of("ssl_certificate");
            self.output.borrow_mut().origins.insert(sites_path.index(index), span.into());
            Arc::make_mut(&mut listener.value.sites).push(Site {
                default: binding.is_default && !names.is_empty(),
                host: OneOrMany(names),
                address: binding.address.map(SourceAddress),
                tls: Some(own),
                ..Site::default()
            });
        }
    }

    /// Translates `proxy_responses` and `proxy_requests`.
    fn udp_session_limits(
        &self,
        server: &Scope<'_>,
        proxy_timeout: NonZeroDuration,
        listener: &mut Located<Listener>,
    ) {
        let responses = self.number(server, "proxy_responses");
        if let Some(responses) = responses {
            set!(
                listener.replies = Some(Bounded::clamped(responses)),
                server.span_of("proxy_responses")
            );
            if responses > 0 {
                listener.value.rules.response_timeout = Some(proxy_timeout);
            }
        }
        if let Some(requests @ 1..) = self.number(server, "proxy_requests")
            && responses != Some(0)
        {
            set!(
                listener.requests = Some(Bounded::clamped(requests)),
                server.span_of("proxy_requests")
            );
        }
    }

    /// Sets `header_timeout`, which covers the PROXY header, the preread and the TLS handshake
    /// together.
    ///
    /// nginx has a timeout for each of the three, and one of those is chosen here.
    fn handshake_timeout(&self, port: &Port<'_>, listener: &mut Located<Listener>) {
        let server = port.default_server();
        let (name, default_seconds) = if port.options.ssl {
            ("ssl_handshake_timeout", 60)
        } else if port.options.proxy_protocol && !server.is_on("ssl_preread") {
            ("proxy_protocol_timeout", 30)
        } else {
            ("preread_timeout", 30)
        };
        if server.get(name).is_some() || port.options.ssl {
            let timeout = self.timeout(server, name, default_seconds);
            set!(listener.header_timeout = Some(timeout), server.span_of(name));
        }
        if let Some(unused) = server.get("proxy_protocol_timeout")
            && port.options.proxy_protocol
            && unused.name != name
        {
            self.warn(
                unused,
                format!("has no effect here: the PROXY header must arrive within `{name}`"),
            );
        }
    }

    /// Returns the proxies whose PROXY header the server of `binding` trusts for the client's
    /// address.
    fn stream_trusted_proxies(&self, binding: &Binding<'_>, port: &Port<'_>) -> BTreeSet<IpNet> {
        let default = port.default_server_for(binding);
        let of_default = self.trusted_proxies(default, port);
        let own = self.trusted_proxies(binding.server, port);
        if !port.options.proxy_protocol {
            return BTreeSet::new();
        }
        if !own.is_subset(&of_default) && has_other_access_rules(default, binding.server) {
            let span = binding.server.span_of("set_real_ip_from");
            let message = format!(
                "`set_real_ip_from` would change the address that `allow` and `deny` check in the default server at {}; give that server the same list",
                self.describe_line(default.span(), span)
            );
            self.error_at(span, message);
        }
        &own | &of_default
    }

    /// Returns a server's routes, without their rules: one route for its names, and a catch-all if
    /// it is the default.
    fn stream_routes(&self, binding: &Binding<'_>, port: &Port<'_>) -> Vec<Located<Route>> {
        let server = binding.server;
        let mut any_name = Located::<Route>::new(server.span());
        any_name.value.when = address_condition(binding, port);
        let mut names = self.server_names(server, Subsystem::Stream);
        names.retain(|name| !is_empty_name(name));
        if names.is_empty() && !binding.is_default {
            let message = format!(
                "duplicate \"{}\" address and port pair; give this server a `server_name`, or another port",
                port.describe_address(binding)
            );
            self.error_in(server.block, message);
        }

        let mut routes = Vec::new();
        if !names.is_empty() {
            let mut by_name = any_name.clone();
            set!(by_name.host = Some(OneOrMany(names)), server.span_of("server_name"));
            routes.push(by_name);
        }
        if binding.is_default {
            routes.push(any_name);
        }
        routes
    }

    /// Returns the rules that say what a server does with a connection.
    fn stream_server(&self, binding: &Binding<'_>, port: &Port<'_>) -> Located<Rules> {
        let server = binding.server;
        let default = port.default_server_for(binding);
        let context = TemplateContext::new(Subsystem::Stream, server);
        let mut rules = Located::<Rules>::default();

        let variables = self.block_variables_step(context);
        let mut steps = Vec::from_iter(variables.map(|step| Located::at(server.span(), step)));
        let sets_of_default = if binding.is_default { &[] } else { default.own("set") };
        for set in sets_of_default.iter().chain(server.own("set")) {
            steps.push(Located::at(set.span, self.set_step(set, context)));
        }
        if !steps.is_empty() {
            let steps = rules.origin.nest_steps(steps);
            set!(rules.steps = Some(steps), server.span_of("set"));
        }

        if let Some(directive) = server.get("return") {
            let body = self.template(directive, directive.arg(0), context);
            let respond = Respond { body: Some(body), ..Respond::default() };
            set!(rules.respond = Some(Arc::new(Shorthand(respond))), directive.span);
        } else if let Some(pass) = server.get("proxy_pass") {
            rules.extend(&self.stream_proxy_pass(pass, port, context));
            self.stream_rates(port, context, &mut rules);
        } else {
            self.error_in(server.block, "no handler for this server; add `proxy_pass` or `return`");
        }

        let mut access = self.access_rules(server, port);
        if has_other_access_rules(default, server) {
            access = access.and(&self.access_rules(default, port));
        }
        let (allow, deny) = access.to_lists();
        rules.origin.add_access_rules(server.all(ALLOW_OR_DENY).iter().copied());
        if allow != all_networks() {
            set!(rules.allow = Some(allow), server.span_of(ALLOW_OR_DENY));
        }
        if deny != Networks::default() {
            set!(rules.deny = Some(deny), server.span_of(ALLOW_OR_DENY));
        }
        let limits = self.stream_limits(server, default);
        if !limits.is_empty() {
            set!(rules.limits = Some(OneOrMany(limits)), server.span_of("limit_conn"));
        }
        let logs = self.access_logs(context);
        if logs != no_access_log() {
            set!(rules.access_log = Some(logs), server.span_of("access_log"));
        }
        self.error_log_setting(server, &mut rules);
        rules.value.error_log.take_if(|logs| logs.is_empty());
        self.label_setting(server, &mut rules);
        rules
    }

    /// Returns the limits of both servers. If both use one zone, the stricter limit applies.
    fn stream_limits(&self, server: &Scope<'_>, default: &Scope<'_>) -> Vec<Shorthand<LimitRef>> {
        let mut limits = self.limits(TemplateContext::new(Subsystem::Stream, default));
        limits.extend(self.limits(TemplateContext::new(Subsystem::Stream, server)));
        limits.sort_by_key(|limit| (limit.dry_run.is_some(), limit.concurrent.map(Bounded::get)));
        let mut zones = BTreeSet::new();
        limits.retain(|limit| zones.insert(limit.name.clone()));
        limits
    }

    /// Translates `proxy_pass` into the choice of a pool, with its retries and its connect timeout.
    fn stream_proxy_pass(
        &self,
        directive: &Directive,
        port: &Port<'_>,
        context: TemplateContext<'_>,
    ) -> Located<Rules> {
        let server = context.scope;
        let is_udp = port.options.udp;
        let options = self.stream_connect_options(server, port);
        let pass = PassDirective { directive, module: "proxy", options: &options, context };
        let is_tls = server.is_on("proxy_ssl") && !is_udp;
        let scheme = Scheme { prefix: "", default_port: None, is_tls };

        let address = directive.arg(0);
        let mut rules = Located::<Rules>::default();
        if address.contains('$') {
            let known_origins = self.variables.borrow().possible_values(context, address);
            let template = self.template_text(directive, address, context);
            let target = VariableTarget {
                schemes: &[scheme],
                origin: &template,
                authority: &template,
                known_origins,
            };
            rules = self.variable_pools(pass, target);
        } else {
            let expected = "the name of an upstream, or a host and a port";
            let pool = self.require(self.fixed_pool(pass, &scheme, address), directive, expected);
            set!(rules.pool = pool, directive.span);
        }

        // nginx never sends a datagram a second time.
        let tries = if is_udp || server.is_off("proxy_next_upstream") {
            Some(1)
        } else {
            self.number(server, "proxy_next_upstream_tries")
        };
        if let Some(tries @ 1..MAX_TRIES) = tries {
            let span = server.span_of("proxy_next_upstream_tries");
            let retry = Retry { tries: Some(Bounded::clamped(tries)), ..Retry::default() };
            set!(rules.retry = Some(Arc::new(retry)), span);
        }
        if !is_udp {
            let timeout = self.timeout(server, "proxy_connect_timeout", 60);
            set!(rules.connect_timeout = Some(timeout), server.span_of("proxy_connect_timeout"));
        }
        rules
    }

    fn stream_connect_options(&self, server: &Scope<'_>, port: &Port<'_>) -> ConnectOptions {
        let is_udp = port.options.udp;
        let mut pool = self.socket_options("proxy", server);
        if let Some(directive) = server.get_unless_off("proxy_protocol") {
            let version =
                if directive.arg(0) == "v2" { ProxyProtocol::V2 } else { ProxyProtocol::V1 };
            if is_udp && version == ProxyProtocol::V1 {
                self.error(directive, "asks for version 1 of the PROXY protocol, which evenkeel does not send over UDP; write `proxy_protocol v2`");
            }
            set!(pool.proxy_protocol = Some(version), directive.span);
        }
        ConnectOptions { pool, is_udp, failure_statuses: Vec::new() }
    }
}

/// Returns the condition that a connection has arrived on the address of `binding`, or `None` if
/// all connections have.
fn address_condition(binding: &Binding<'_>, port: &Port<'_>) -> Option<Condition> {
    let arrived_on = |addresses: &[IpNet]| {
        Condition::Value(Builtin::ListenerIp.into(), Predicate::In(network_list(addresses)))
    };
    if let Some(address) = binding.address {
        return Some(arrived_on(&[address.into()]));
    }
    // An address that has servers of its own never reaches the servers of the wildcard.
    let specific: Vec<_> =
        port.bindings.iter().filter_map(|other| other.address.map(IpNet::from)).collect();
    if specific.is_empty() { None } else { Some(arrived_on(&specific).negated()) }
}

/// Returns whether `default` has `allow` or `deny` rules that `server` does not share with it.
fn has_other_access_rules(default: &Scope<'_>, server: &Scope<'_>) -> bool {
    let rules = default.all(ALLOW_OR_DENY);
    !rules.is_empty() && !std::ptr::eq(rules, server.all(ALLOW_OR_DENY))
}

/// nginx lets each server set these directives, but evenkeel has one value for the whole listener.
const PORT_SETTINGS: [&str; 7] = [
    "preread_timeout",
    "proxy_half_close",
    "proxy_protocol_timeout",
    "proxy_requests",
    "proxy_responses",
    "proxy_timeout",
    "ssl_handshake_timeout",
];
