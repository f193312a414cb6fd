//! Translates an `upstream` block: its servers, its balancing method and its keep-alive settings.

use std::{collections::HashSet, time::Duration};

use crate::{
    config::{
        Balance, Bounded, KeepAlive, KeyPath, NonZeroDuration, OrFalse, Passive, Pool, Shorthand,
        Statuses, Upstream, UpstreamAddress,
    },
    nginx::{
        diagnostic::{Span, quote},
        origin::{Located, set},
        scope::{Scope, Subsystem},
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::{parse_address, parse_number, parse_time, split_parameter},
    },
};

/// nginx's default for `fail_timeout`.
pub const DEFAULT_FAIL_TIMEOUT: Duration = Duration::from_secs(10);

/// A `server` directive in an `upstream` block.
struct UpstreamServer {
    entry: Upstream,
    span: Span,
    /// The address as the config spells it, which is what nginx's consistent hash uses.
    address_as_written: String,

    max_fails: u32,
    fail_timeout: Duration,
    slow_start: Option<Duration>,
    is_down: bool,
}

impl Translator {
    /// Adds the settings of the block `upstream` to `pool`, which has its connection options.
    pub(super) fn upstream(
        &self,
        upstream: &Directive,
        failure_statuses: Option<Statuses>,
        context: TemplateContext<'_>,
        pool: &mut Located<Pool>,
    ) {
        let scope = Scope::new(upstream, None);
        let span = upstream.span;
        let method =
            upstream.children().iter().rfind(|child| BALANCING_METHODS.contains(&&*child.name));
        let mut servers: Vec<_> = scope
            .own("server")
            .iter()
            .filter_map(|server| self.upstream_server(server, context.subsystem))
            .collect();
        let has_one_server = servers.len() == 1;
        self.upstream_resolver(&scope, context.scope.top(), pool);
        // Servers that are `down` are removed, except under a hash, where that would move keys to
        // other servers.
        let is_hashed = method.is_some_and(|method| method.name.ends_with("hash"));
        if !is_hashed && servers.iter().any(|server| !server.is_down) {
            servers.retain(|server| !server.is_down);
        }

        // A session stays on a server with `drain`, but not on one that is `down`.
        if scope.has_own("sticky") {
            for server in servers.iter_mut().filter(|server| server.is_down) {
                server.entry.sticky = Some(false);
            }
        }
        let Some(first) = servers.first() else {
            let name = quote(upstream.arg(0));
            self.error_in(
                upstream,
                format!("no servers are inside upstream {name}; add a `server`"),
            );
            return;
        };
        set!(pool.upstreams = self.server_entries(&servers, method), span);
        for (index, server) in servers.iter().enumerate() {
            pool.origin.nest(KeyPath::of("upstreams").index(index), Located::at(server.span, ()));
        }
        if let Some(method) = method {
            self.balancing_method(method, pool, context);
        }
        if context.subsystem == Subsystem::Http {
            set!(pool.sticky = self.sticky(&scope, context), scope.span_of("sticky"));
            let keep_alive = OrFalse(self.keep_alive(&scope).map(Shorthand));
            // The block with the `proxy_pass` may have turned keep-alive off already.
            if pool.value.keep_alive.is_none() {
                set!(pool.keep_alive = Some(keep_alive), scope.span_of("keepalive"));
            }
        }
        let slow_start = servers.iter().filter_map(|server| server.slow_start).max();
        set!(pool.slow_start = slow_start.map(NonZeroDuration::clamped), span);
        if !has_one_server {
            set!(pool.last_resort = Some(false), span);
        }
        // nginx never marks a single address as unavailable, but one name may resolve to several.
        let is_name =
            matches!(first.entry.address, UpstreamAddress::Host(..) | UpstreamAddress::Srv(_));
        let max_fails = if has_one_server && !is_name { 0 } else { first.max_fails };
        set!(pool.passive = passive_health(max_fails, first.fail_timeout, failure_statuses), span);
    }

    /// Translates the `keepalive` directives, with the defaults of nginx. Returns `None` if they
    /// turn keep-alive off.
    fn keep_alive(&self, upstream: &Scope<'_>) -> Option<KeepAlive> {
        if let Some(keepalive) = upstream.get("keepalive")
            && !["", "local"].contains(&keepalive.arg(1))
        {
            self.invalid_parameter(keepalive, keepalive.arg(1));
        }
        let max_idle = self.number(upstream, "keepalive").unwrap_or(32);
        let max_requests = self.number(upstream, "keepalive_requests").unwrap_or(1000);
        let idle_timeout = self.time(upstream, "keepalive_timeout", 60);
        let max_age = self.time(upstream, "keepalive_time", 3600);
        if max_idle == 0 || max_requests == 0 || idle_timeout.is_zero() {
            return None;
        }
        if let Some(keepalive) = upstream.get("keepalive")
            && max_idle > MAX_IDLE
        {
            let predicate = format!(
                "is lowered to {MAX_IDLE}, which is the most idle connections that a worker keeps"
            );
            self.warn(keepalive, predicate);
        }
        Some(KeepAlive {
            idle_timeout: Some(NonZeroDuration::clamped(idle_timeout)),
            max_age: Some(NonZeroDuration::clamped(max_age)),
            max_requests: Some(Bounded::clamped(max_requests)),
            max_idle: Some(Bounded::clamped(max_idle)),
        })
    }

    fn balancing_method(
        &self,
        method: &Directive,
        pool: &mut Located<Pool>,
        context: TemplateContext<'_>,
    ) {
        let balance = match (method.name.as_str(), method.arg(1)) {
            ("hash", "") => Balance::NginxHash,
            ("hash", "consistent") => Balance::NginxConsistent,
            ("hash", other) => return self.invalid_parameter(method, other),
            ("ip_hash", _) => Balance::NginxIpHash,
            ("least_conn", _) => Balance::LeastConn,
            ("least_time", _) => {
                if !["header", "connect"].contains(&method.arg(0)) {
                    self.warn(method, "compares the time until the response's header, or in `stream` the time to connect, whatever its parameter says");
                }
                Balance::LeastLatency
            }
            ("random", _) if method.has_arg("two") => Balance::RandomTwo,
            _ => {
                let predicate =
                    "is replaced by round-robin, which spreads the load in the same proportions";
                return self.warn(method, predicate);
            }
        };
        set!(pool.balance = Some(balance), method.span);
        if method.name == "hash" {
            let key = self.template_text(method, method.arg(0), context);
            set!(pool.hash_on = self.parse(method.span, &key), method.span);
        }
    }

    /// Parses a `server` directive. Returns `None` if its address is invalid.
    fn upstream_server(
        &self,
        directive: &Directive,
        subsystem: Subsystem,
    ) -> Option<UpstreamServer> {
        let span = directive.span;
        let address = self.upstream_server_address(directive, subsystem)?;
        let mut server = UpstreamServer {
            entry: address.into(),
            span,
            address_as_written: directive.arg(0).to_owned(),
            max_fails: 1,
            fail_timeout: DEFAULT_FAIL_TIMEOUT,
            slow_start: None,
            is_down: false,
        };
        for parameter in &directive.args[1..] {
            let (name, value) = split_parameter(parameter);
            match (name, parse_number(value), parse_time(value)) {
                ("weight", Some(1), _)
                | ("max_conns", Some(0), _)
                | ("resolve" | "service", ..) => {}
                ("weight", Some(weight), _) => {
                    server.entry.weight = self.bounded(span, weight).unwrap_or(server.entry.weight)
                }
                ("max_conns", Some(max), _) => server.entry.max_conns = self.bounded(span, max),
                ("max_fails", Some(max), _) => server.max_fails = max.min(MAX_FAILS),
                ("fail_timeout", _, Some(timeout)) => server.fail_timeout = timeout,
                ("slow_start", _, Some(Duration::ZERO)) => server.slow_start = None,
                ("slow_start", _, Some(time)) => server.slow_start = Some(time),
                ("route", ..) if subsystem == Subsystem::Http => {
                    server.entry.route = self.parse(span, value)
                }
                ("backup", ..) => server.entry.backup = true,
                ("down" | "drain", ..) => {
                    server.entry.drain = true;
                    server.is_down = name == "down";
                }
                _ => self.invalid_parameter(directive, parameter),
            }
        }
        // With `fail_timeout=0` a server is never unavailable, which evenkeel expresses as zero
        // failures.
        if server.fail_timeout.is_zero() {
            server.max_fails = 0;
            server.fail_timeout = DEFAULT_FAIL_TIMEOUT;
        }
        Some(server)
    }

    /// Returns the entries of a pool's `upstreams`.
    ///
    /// The pool takes `max_fails` and `fail_timeout` from the first server, so an entry lists them
    /// only if its own differ.
    fn server_entries(
        &self,
        servers: &[UpstreamServer],
        method: Option<&Directive>,
    ) -> Vec<Upstream> {
        let is_consistent_hash = method.is_some_and(|method| method.has_arg("consistent"));
        let mut seen = HashSet::new();
        let mut entries = Vec::new();
        for server in servers {
            let mut entry = server.entry.clone();
            if server.max_fails != servers[0].max_fails {
                entry.failures = Some(Bounded::clamped(server.max_fails));
            }
            if server.fail_timeout != servers[0].fail_timeout {
                entry.eject_for = Some(NonZeroDuration::clamped(server.fail_timeout));
            }
            entry.repeat = !seen.insert(&server.entry.address);
            if is_consistent_hash && server.address_as_written != entry.address.to_string() {
                entry.hash_as = self.parse(server.span, &server.address_as_written);
            }
            entries.push(entry);
        }
        entries
    }

    /// Parses the address of a `server`. With `service=`, the address names an SRV record.
    fn upstream_server_address(
        &self,
        server: &Directive,
        subsystem: Subsystem,
    ) -> Option<UpstreamAddress> {
        let service = server.args.iter().find_map(|arg| arg.strip_prefix("service="));
        let srv = |name: String| UpstreamAddress::try_from(format!("srv:{name}")).ok();
        let parse = |host: &str| match service {
            Some(service) if service.contains('.') => srv(format!("{service}.{host}")),
            Some(service) => srv(format!("_{service}._tcp.{host}")),
            None if subsystem == Subsystem::Http => parse_address(host, Some(80)),
            None => parse_address(host, None),
        };
        let expected = "a host and a port, or `unix:` and an absolute path";
        self.parse_arg(server, server.arg(0), parse, expected)
    }
}

/// Returns a pool's `passive` setting. nginx's `fail_timeout` is both the counting window and the
/// time of ejection.
pub fn passive_health(
    max_fails: u32,
    fail_timeout: Duration,
    statuses: Option<Statuses>,
) -> Passive {
    let fail_timeout = Some(NonZeroDuration::clamped(fail_timeout));
    Passive {
        failures: Some(Bounded::clamped(max_fails)),
        window: fail_timeout,
        eject_for: fail_timeout,
        max_eject_for: fail_timeout,
        // nginx may mark 100% of the servers as unavailable.
        max_ejected: Some(Bounded::of::<100>()),
        statuses,
    }
}

/// The directives that choose a balancing method. If a block has several, the last one wins.
const BALANCING_METHODS: [&str; 5] = ["hash", "ip_hash", "least_conn", "least_time", "random"];

/// The largest value that `keep_alive.max_idle` accepts.
const MAX_IDLE: u32 = 1024;

/// The largest value that `passive.failures` accepts.
const MAX_FAILS: u32 = 1000;
