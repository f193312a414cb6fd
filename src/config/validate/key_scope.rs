//! The keys that apply only to some protocols, or only to some kinds of health check.
//!
//! Validation refuses such a key anywhere else, and the hint for an unknown key does not suggest it
//! there. The keys that listeners, sites and routes share are in [`Rules::KEY_PROTOCOLS`].
//!
//! [`Rules::KEY_PROTOCOLS`]: crate::config::Rules::KEY_PROTOCOLS

use crate::config::{
    AfterStep, Check, Health, Listener,
    Protocol::{self, Dns, Http, Ntp, Tcp, Udp},
    Route, Step,
};

/// A key of the table `T` that applies only to some values of `S`, a protocol or a kind of check.
pub struct ScopedKey<T, S: 'static> {
    pub name: &'static str,
    pub scope: &'static [S],
    is_set: fn(&T) -> bool,
}

/// Returns the `keys` that are set in `table` but do not apply to `actual`.
pub fn out_of_scope<'a, T, S: Copy + PartialEq>(
    keys: &'a [ScopedKey<T, S>],
    table: &'a T,
    actual: S,
) -> impl Iterator<Item = &'a ScopedKey<T, S>> {
    keys.iter().filter(move |key| (key.is_set)(table) && !key.scope.contains(&actual))
}

/// Returns the scope of the key `name`, or `None` if it is not among `keys`.
pub fn scope_of<T, S>(keys: &[ScopedKey<T, S>], name: &str) -> Option<&'static [S]> {
    keys.iter().find(|key| key.name == name).map(|key| key.scope)
}

const fn key<T, S>(
    name: &'static str,
    scope: &'static [S],
    is_set: fn(&T) -> bool,
) -> ScopedKey<T, S> {
    ScopedKey { name, scope, is_set }
}

pub const LISTENER_KEYS: &[ScopedKey<Listener, Protocol>] = &[
    key("site", &[Tcp, Http, Dns], |listener| !listener.sites.is_empty()),
    key("defaults", &[Http], |listener| listener.defaults.is_some()),
    key("read_tls_hello", &[Tcp], |listener| listener.read_tls_hello.is_some()),
    key("half_close", &[Tcp], |listener| listener.half_close.is_some()),
    key("trusted_proxies", &[Http], |listener| listener.trusted_proxies.is_some()),
    key("tls", &[Tcp, Http, Dns], |listener| listener.tls.is_some()),
    key("tcp_keepalive", &[Tcp, Http, Dns], |listener| listener.tcp_keepalive.is_some()),
    key("header_timeout", &[Tcp, Http, Dns], |listener| listener.header_timeout.is_some()),
    key("max_connections", &[Tcp, Http, Dns], |listener| listener.max_connections.is_some()),
    key("max_connections_per_client", &[Tcp, Http, Dns], |listener| {
        listener.max_connections_per_client.is_some()
    }),
    key("keep_alive_timeout", &[Http], |listener| listener.keep_alive_timeout.is_some()),
    key("write_timeout", &[Http], |listener| listener.write_timeout.is_some()),
    key("max_header_size", &[Http], |listener| listener.max_header_size.is_some()),
    key("max_header_line_size", &[Http], |listener| listener.max_header_line_size.is_some()),
    key("max_connection_age", &[Http], |listener| listener.max_connection_age.is_some()),
    key("lingering_time", &[Http], |listener| listener.lingering_time.is_some()),
    key("lingering_timeout", &[Http], |listener| listener.lingering_timeout.is_some()),
    key("strict_requests", &[Http], |listener| listener.strict_requests.is_some()),
    key("unix_client", &[Tcp, Http, Dns], |listener| listener.unix_client.is_some()),
    key("max_requests", &[Http], |listener| listener.max_requests.is_some()),
    key("max_streams", &[Http], |listener| listener.max_streams.is_some()),
    key("query_values", &[Http], |listener| listener.query_values.is_some()),
    key("refuse_bad_escapes", &[Http], |listener| listener.refuse_bad_escapes.is_some()),
    key("http2", &[Http], |listener| listener.http2.is_some()),
    key("http3", &[Http], |listener| listener.http3.is_some()),
    key("drop_odd_headers", &[Http], |listener| listener.drop_odd_headers.is_some()),
    key("preserve_header_case", &[Http], |listener| listener.preserve_header_case.is_some()),
    key("dot_segments", &[Http], |listener| listener.dot_segments.is_some()),
    key("forwarding_headers", &[Http], |listener| listener.forwarding_headers.is_some()),
    key("request_id", &[Http], |listener| listener.request_id.is_some()),
    key("route", &[Tcp, Udp, Http, Dns], |listener| !listener.routes.is_empty()),
    key("rate_limit", &[Udp, Dns, Ntp], |listener| listener.rate_limit.is_some()),
    key("receive_buffer", &[Udp, Dns, Ntp], |listener| listener.receive_buffer.is_some()),
    key("send_buffer", &[Udp, Dns, Ntp], |listener| listener.send_buffer.is_some()),
    key("max_flows", &[Udp], |listener| listener.max_flows.is_some()),
    key("replies", &[Udp], |listener| listener.replies.is_some()),
    key("requests", &[Udp], |listener| listener.requests.is_some()),
    key("spread", &[Udp], |listener| listener.spread.is_some()),
    key("resend_after", &[Dns], |listener| listener.resend_after.is_some()),
    key("resend_budget", &[Dns], |listener| listener.resend_budget.is_some()),
    key("allow_zone_operations", &[Dns], |listener| listener.allow_zone_operations.is_some()),
    key("answer_cache", &[Dns], |listener| listener.answer_cache.is_some()),
    key("track_busiest", &[Dns], |listener| listener.track_busiest.is_some()),
];

pub const ROUTE_KEYS: &[ScopedKey<Route, Protocol>] = &[
    key("host", &[Http, Tcp], |route| route.host.is_some()),
    key("path", &[Http], |route| route.path.is_some()),
    key("exact", &[Http], |route| route.exact),
    key("prefix", &[Http], |route| route.prefix.is_some()),
    key("regex", &[Http], |route| route.regex.is_some()),
    key("final", &[Http], |route| route.r#final),
    key("methods", &[Http], |route| route.methods.is_some()),
    key("headers", &[Http], |route| !route.headers.is_empty()),
    key("name", &[Http], |route| route.name.is_some()),
    key("internal", &[Http], |route| route.internal),
    key("when", &[Http, Tcp, Udp], |route| route.when.is_some()),
    key("route", &[Http, Tcp, Udp], |route| !route.routes.is_empty()),
    key("zone", &[Dns], |route| route.zone.is_some()),
    key("zones_from", &[Dns], |route| route.zones_from.is_some()),
    key("query_type", &[Dns], |route| route.query_type.is_some()),
    key("client", &[Dns], |route| route.client.is_some()),
    key("alpn", &[Tcp], |route| route.alpn.is_some()),
    key("proxy_protocol_trusted", &[Tcp], |route| route.proxy_protocol_trusted.is_some()),
];

pub const STEP_KEYS: &[ScopedKey<Step, Protocol>] = &[
    key("regex", &[Http], |step| step.regex.is_some()),
    key("query", &[Http], |step| step.query.is_some()),
    key("rewrite", &[Http], |step| step.rewrite.is_some()),
    key("keep_query", &[Http], |step| step.keep_query.is_some()),
    key("redirect", &[Http], |step| step.redirect.is_some()),
    key("then", &[Http], |step| step.then != AfterStep::Next),
];

pub const HEALTH_KEYS: &[ScopedKey<Health, Check>] = &[
    key("tls", &[Check::Tcp, Check::Http, Check::Grpc, Check::Dns], |health| health.tls.is_some()),
    key("path", &[Check::Http], |health| health.path.is_some()),
    key("host", &[Check::Http, Check::Grpc], |health| health.host.is_some()),
    key("expect_status", &[Check::Http], |health| health.expect_status.is_some()),
    key("service", &[Check::Grpc], |health| health.service.is_some()),
    key("send", &[Check::Tcp, Check::Udp], |health| health.send.is_some()),
    key("expect", &[Check::Tcp, Check::Http, Check::Udp], |health| health.expect.is_some()),
    key("steps", &[Check::Tcp], |health| health.steps.is_some()),
    key("query_name", &[Check::Dns], |health| health.query_name.is_some()),
    key("query_type", &[Check::Dns], |health| health.query_type.is_some()),
    key("accept_codes", &[Check::Dns], |health| health.accept_codes.is_some()),
    key("max_stratum", &[Check::Ntp], |health| health.max_stratum.is_some()),
    key("max_offset", &[Check::Ntp], |health| health.max_offset.is_some()),
];
