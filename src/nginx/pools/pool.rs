//! Creates the pool for one destination and one set of connection options.

use std::net::IpAddr;

use super::upstream::{DEFAULT_FAIL_TIMEOUT, passive_health};
use crate::{
    config::{Name, OrFalse, Pool, SourceAddress, UpstreamAddress},
    nginx::{
        origin::{Located, set},
        scope::{Scope, Subsystem},
        syntax::Directive,
        template::TemplateContext,
        translator::{BackendId, PoolKey, Translator},
        values::tcp_keepalive,
    },
};

/// What a pool connects to.
pub enum Destination<'a> {
    /// An `upstream` block.
    Upstream(&'a Directive),
    Address(UpstreamAddress),
    /// A template that gives the address for each request.
    Dynamic(String),
}

/// How a pool connects. In nginx these settings belong to the block with the `proxy_pass`.
#[derive(Clone, Default)]
pub struct ConnectOptions {
    /// A pool that has only keys such as `tls` and `source_address`.
    pub pool: Located<Pool>,
    pub is_udp: bool,
    /// The response statuses that count towards `max_fails`.
    pub failure_statuses: Vec<u32>,
}

/// The most upstreams that evenkeel tries for one request. A larger `proxy_next_upstream_tries` is
/// treated as no limit.
pub const MAX_TRIES: u32 = 32;

impl Destination<'_> {
    pub fn backend_id(&self, subsystem: Subsystem, options: &ConnectOptions) -> BackendId {
        let name = match self {
            Self::Upstream(upstream) => upstream.arg(0).to_owned(),
            Self::Address(address) => address.to_string(),
            Self::Dynamic(template) => template.replace('$', ""),
        };
        BackendId { subsystem, name, is_udp: options.is_udp }
    }
}

impl Translator {
    /// Translates `proxy_bind` and `proxy_socket_keepalive` into keys of a pool. `module` is
    /// `proxy` or `grpc`.
    pub fn socket_options(&self, module: &str, scope: &Scope<'_>) -> Located<Pool> {
        let mut pool = Located::<Pool>::default();
        if let Some(bind) = scope.get_unless_off(&format!("{module}_bind")) {
            match bind.arg(0).parse::<IpAddr>() {
                Ok(ip) if bind.args.len() == 1 => {
                    set!(pool.source_address = Some(SourceAddress(ip.to_canonical())), bind.span);
                }
                _ if is_transparent_client(bind) => set!(pool.transparent = true, bind.span),
                _ => self.error(
                    bind,
                    "needs one fixed IP address without `transparent`, or in `stream` exactly `$remote_addr transparent`",
                ),
            }
        }
        if let Some(keepalive) = scope.get(&format!("{module}_socket_keepalive")) {
            set!(pool.tcp_keepalive = tcp_keepalive(keepalive.arg(0)), keepalive.span);
        }
        pool
    }

    /// Returns the name of the pool for `destination` and `options`. The pool is created unless it
    /// exists already.
    pub(super) fn pool(
        &self,
        pass: &Directive,
        destination: &Destination<'_>,
        options: ConnectOptions,
        context: TemplateContext<'_>,
    ) -> Name {
        let backend = destination.backend_id(context.subsystem, &options);
        let ConnectOptions { mut pool, mut failure_statuses, .. } = options;
        if let Destination::Dynamic(address) = destination {
            self.dynamic_pool_settings(pass, address, context.scope, &mut pool);
            // A dynamic pool has no passive health checks, so directives that differ only in these
            // statuses share it.
            failure_statuses.clear();
        }
        let id = PoolKey { backend, options: pool.value.clone(), failure_statuses };
        if let Some(name) = self.pools.borrow().name_of(&id) {
            return name;
        }

        let is_http = context.subsystem == Subsystem::Http;
        let statuses = is_http.then(|| self.statuses(pass.span, &id.failure_statuses));
        pool.origin.set_block(pass.span);
        match destination {
            Destination::Upstream(upstream) => {
                self.upstream(upstream, statuses, context, &mut pool)
            }
            Destination::Address(address) => {
                pool.value.upstreams = vec![address.clone().into()];
                // nginx never marks a single address as unavailable, but a host name may resolve to
                // several.
                let max_fails = u32::from(matches!(address, UpstreamAddress::Host(..)));
                pool.value.passive = passive_health(max_fails, DEFAULT_FAIL_TIMEOUT, statuses);
            }
            Destination::Dynamic(_) => {}
        }
        // nginx keeps connections alive only to an `upstream` block.
        if is_http && !matches!(destination, Destination::Upstream(_)) {
            pool.value.keep_alive = Some(OrFalse(None));
        }
        self.pools.borrow_mut().add(id, pool)
    }
}

/// Returns whether a `proxy_bind` asks for the client's address, with a port of the kernel's
/// choice.
fn is_transparent_client(bind: &Directive) -> bool {
    ["$remote_addr", "${remote_addr}"].contains(&bind.arg(0)) && bind.has_arg("transparent")
}
