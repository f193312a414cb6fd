//! Translates `resolver`, which nginx uses for a `proxy_pass` with variables and for a `server`
//! with `resolve`.

use std::time::Duration;

use crate::{
    config::{NameServer, NonZeroDuration, Pool},
    nginx::{
        diagnostic::quote,
        networks::{ALL_NETWORKS, network_list},
        origin::{Located, set},
        scope::Scope,
        syntax::Directive,
        translator::Translator,
        values::parse_time,
    },
};

impl Translator {
    /// Makes `pool` resolve the template `address` for each request.
    pub(super) fn dynamic_pool_settings(
        &self,
        pass: &Directive,
        address: &str,
        scope: &Scope<'_>,
        pool: &mut Located<Pool>,
    ) {
        let resolver = scope.get("resolver");
        let [ipv4, ipv6] = ALL_NETWORKS;
        let allowed = match resolver {
            Some(resolver) if resolver.has_arg("ipv6=off") => network_list(&[ipv4]),
            Some(resolver) if resolver.has_arg("ipv4=off") => network_list(&[ipv6]),
            _ => network_list(&[ipv4, ipv6]),
        };
        pool.value.address = Some(self.parse_template(pass.span, address));
        pool.value.allow = Some(allowed);
        if let Some(resolver) = resolver {
            self.use_resolver(resolver, pool);
        }
        let timeout = self.timeout(scope, "resolver_timeout", 30);
        set!(pool.lookup_timeout = Some(timeout), scope.span_of("resolver_timeout"));
        if let Some(directive) = scope.get("resolver_timeout")
            && timeout.get() > NAME_SERVER_TIMEOUT
        {
            self.warn(
                directive,
                "sets a timeout that may never be reached: a lookup fails once each name server has been silent for 2 s",
            );
        }
    }

    /// Gives `pool` the `resolver` of `upstream`, if that has a `server` with `resolve`. `top` is
    /// the `http` or `stream` block.
    pub(super) fn upstream_resolver(
        &self,
        upstream: &Scope<'_>,
        top: &Scope<'_>,
        pool: &mut Located<Pool>,
    ) {
        if upstream.own("server").iter().any(|server| server.has_arg("resolve"))
            && let Some(resolver) = upstream.get("resolver").or(top.get("resolver"))
        {
            self.use_resolver(resolver, pool);
        }
    }

    fn use_resolver(&self, resolver: &Directive, pool: &mut Located<Pool>) {
        set!(pool.name_servers = self.name_servers(resolver), resolver.span);
        set!(
            pool.name_ttl = self.valid_time(resolver).map(NonZeroDuration::clamped),
            resolver.span
        );
    }

    /// Returns the `valid=` time of `resolver`, unless that is zero, which tells nginx to use the
    /// record's TTL.
    fn valid_time(&self, resolver: &Directive) -> Option<Duration> {
        let text = resolver.args.iter().rev().find_map(|arg| arg.strip_prefix("valid="))?;
        let time = self.parse_arg(resolver, text, parse_time, "a time, such as 30s")?;
        if time.is_zero() { None } else { Some(time) }
    }

    /// Returns the addresses of the name servers in `resolver`. If one is a host name, it warns and
    /// returns `None`.
    fn name_servers(&self, resolver: &Directive) -> Option<Vec<NameServer>> {
        let mut servers = Vec::new();
        for arg in resolver.args.iter().filter(|arg| !arg.contains('=')) {
            // evenkeel takes an IPv6 address in brackets only if a port follows.
            let server =
                arg.strip_suffix(']').map_or(arg.as_str(), |ip| ip.trim_start_matches('['));
            let Ok(server) = NameServer::try_from(server.to_owned()) else {
                let predicate = format!(
                    "has {}, which is not an IP address, so the name servers in resolv.conf are used instead",
                    quote(arg)
                );
                self.warn(resolver, predicate);
                return None;
            };
            servers.push(server);
        }
        Some(servers)
    }
}

/// How long evenkeel's resolver waits for one name server.
const NAME_SERVER_TIMEOUT: Duration = Duration::from_secs(2);
