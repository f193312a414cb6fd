//! The settings that apply to a whole HTTP port, before a request has chosen its server.

use std::time::Duration;

use http::StatusCode;

use crate::{
    config::{
        Bounded, Builtin, Condition, ConfigDuration, DotSegments, DropOddHeaders,
        ForwardingHeaders, Listener, Networks, NonZeroDuration, Protocol, QueryValues, Respond,
        Rules, Shorthand, Status, Step,
    },
    nginx::{
        listen::Port,
        origin::{Located, set},
        scope::Scope,
        tls::PortTls,
        translator::Translator,
    },
};

/// Returns what `server` does with request headers whose names have characters other than letters,
/// digits and hyphens.
pub fn invalid_headers(server: &Scope<'_>) -> DropOddHeaders {
    if server.is_off("ignore_invalid_headers") {
        DropOddHeaders::None
    } else if server.is_on("underscores_in_headers") {
        DropOddHeaders::ExceptUnderscores
    } else {
        DropOddHeaders::All
    }
}

/// Returns the [`invalid_headers`] that all servers of `port` share, or `None` if they differ.
fn shared_invalid_headers(port: &Port<'_>) -> Option<DropOddHeaders> {
    let first = invalid_headers(port.default_server());
    port.bindings.iter().all(|binding| invalid_headers(binding.server) == first).then_some(first)
}

/// Returns the rules that run for every request on `port`, before it has chosen its server.
pub fn port_rules(port: &Port<'_>) -> Located<Rules> {
    // nginx always answers TRACE with 405.
    let respond =
        Respond { status: Some(Status(StatusCode::METHOD_NOT_ALLOWED)), ..Respond::default() };
    let step = Step {
        r#if: Some(Condition::equals(Builtin::Method, "TRACE")),
        respond: Some(Shorthand(respond)),
        ..Step::default()
    };
    let mut rules = Located::<Rules>::default();
    set!(rules.steps = Some(vec![step]), port.span);
    rules
}

impl Port<'_> {
    /// Returns whether any server on the port speaks HTTP/2.
    pub fn allows_http2(&self) -> bool {
        self.options.http2 || self.bindings.iter().any(|binding| binding.server.is_on("http2"))
    }
}

impl Translator {
    /// Returns the listener for `port`, without its rules and sites. Most of its keys come from its
    /// default server.
    pub(super) fn http_listener(
        &self,
        port: &Port<'_>,
        tls: &PortTls,
        longest_connect_timeout: Duration,
    ) -> Located<Listener> {
        let server = port.default_server();
        let mut listener = port.listener(Protocol::Http);
        set!(listener.tls = tls.listener.clone(), server.span_of("ssl_certificate"));
        if port.options.proxy_protocol {
            // In nginx, the PROXY header changes the client's address only through
            // `real_ip_header`.
            listener.value.proxy_protocol_trusted = Some(Networks::default());
        }
        if !port.allows_http2() {
            listener.value.http2 = Some(false);
        }

        self.client_timeouts(server, longest_connect_timeout, &mut listener.value);
        self.http3(port, &mut listener);
        self.request_limits(port, &mut listener.value);
        self.port_header_limits(port, &mut listener.value);
        self.warn_of_port_settings(port, &PORT_SETTINGS);

        // These keys make the listener parse and forward requests as nginx does.
        listener.value = Listener {
            drop_odd_headers: shared_invalid_headers(port),
            preserve_header_case: Some(true),
            refuse_bad_escapes: Some(true),
            strict_requests: Some(true),
            query_values: Some(QueryValues::Raw),
            dot_segments: Some(DotSegments::Resolve),
            forwarding_headers: Some(ForwardingHeaders::Pass),
            ..listener.value
        };
        listener
    }

    fn client_timeouts(
        &self,
        server: &Scope<'_>,
        longest_connect_timeout: Duration,
        listener: &mut Listener,
    ) {
        // `idle_timeout` caps the waits for a request's header and for an upstream, so it must
        // cover the longest of them.
        let idle = self.time(server, "client_header_timeout", 60).max(longest_connect_timeout);
        let timeout = |name, default_seconds| self.timeout(server, name, default_seconds);
        listener.idle_timeout = Some(NonZeroDuration::clamped(idle));
        listener.header_timeout = Some(timeout("client_header_timeout", 60));
        listener.write_timeout = Some(timeout("send_timeout", 60));
        listener.max_connection_age = Some(timeout("keepalive_time", 3600));
        listener.lingering_time = Some(ConfigDuration(timeout("lingering_time", 30).get()));
        listener.lingering_timeout = Some(timeout("lingering_timeout", 5));
        if let Some(directive) = server.get("lingering_close") {
            match directive.arg(0) {
                "off" => listener.lingering_time = Some(ConfigDuration(Duration::ZERO)),
                "always" => self.warn(
                    directive,
                    "treats \"always\" as `on`: a connection lingers only if the client may still be sending",
                ),
                _ => {}
            }
        }
        listener.keep_alive_timeout =
            Some(ConfigDuration::clamped(self.time(server, "keepalive_timeout", 75)));
        if let Some(directive) = server.get("keepalive_timeout")
            && directive.args.len() > 1
        {
            self.warn(
                directive,
                "has a second value, which has no effect: no `Keep-Alive` header is sent",
            );
        }
    }

    /// Sets the limits on the requests of one connection: in total, and at a time for HTTP/2 and
    /// HTTP/3.
    fn request_limits(&self, port: &Port<'_>, listener: &mut Listener) {
        let server = port.default_server();
        let requests = self.number(server, "keepalive_requests").unwrap_or(1000);
        listener.max_requests = Some(Bounded::clamped(requests));

        let name = if port.options.udp {
            "http3_max_concurrent_streams"
        } else {
            "http2_max_concurrent_streams"
        };
        let Some(streams) = self.number(server, name) else { return };
        let span = server.span_of(name);
        if streams > MAX_STREAMS {
            let message = format!(
                "a connection is limited to {MAX_STREAMS} streams at a time, which is fewer than `{name}` allows"
            );
            self.warn_at(span, message);
        }
        listener.max_streams = self.bounded(span, streams.min(MAX_STREAMS));
    }
}

/// The largest value that `max_streams` accepts.
const MAX_STREAMS: u32 = 4096;

/// nginx lets each server or location set these directives, but evenkeel has one value for the
/// whole listener.
const PORT_SETTINGS: [&str; 9] = [
    "client_header_timeout",
    "http2_max_concurrent_streams",
    "keepalive_requests",
    "keepalive_time",
    "keepalive_timeout",
    "lingering_close",
    "lingering_time",
    "lingering_timeout",
    "send_timeout",
];
