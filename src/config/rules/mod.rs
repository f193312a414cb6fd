//! Rules: the keys that a listener, a site and a route have in common. Each of those inherits rules
//! from the one that encloses it.

mod access;
mod action;
mod body_filters;
mod buffering;
mod caching;
mod cgi;
mod condition;
mod cors;
mod expires;
mod files;
mod headers;
mod keys;
mod links;
mod media;
mod mirror;
mod references;
mod step;

use std::{hash::BuildHasher, sync::Arc};

pub use access::{AuthRequest, BasicAuth, RealIp, RealIpSource, Require};
pub use action::{
    BodyEscape, BodyType, ErrorFormat, ErrorPage, InternalTarget, PageStatus, PoolBy, Redirect,
    Respond,
};
pub use body_filters::{LimitRate, Ssi, SubFilter};
pub use buffering::{BodyFile, BufferBody, BufferResponse, ResponseBuffers};
pub use caching::{CachePolicy, Caching, StaleCase, Ttl};
pub use cgi::{Cgi, ParamName, Php};
pub(super) use condition::ConditionTable;
pub use condition::{Condition, FileKind, Predicate};
pub use cors::{AllowedOrigin, Cors};
pub use expires::{Expires, Expiry};
pub use files::{Files, Listing, ListingFormat, Symlinks};
pub use headers::{
    Attribute, CasedHeaderName, CookieFlags, CookieRules, HeaderMatch, HeaderRules, MethodName,
    Replacement, Templates, UpstreamUpgrade,
};
pub(super) use keys::Group;
pub use keys::RuleKey;
use keys::{SetKey, rules};
pub use links::{Referer, SecureLink};
pub use media::{Charset, Coding, Compression, MediaType};
pub use mirror::Mirror;
pub use references::HasReferences;
pub(super) use references::Reference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use step::{AfterStep, Step};

use super::{
    AccessLog, Bounded, ErrorLog, FixedAnswer, Label, LimitRef, ListenerName, Name, Networks,
    Protocol::{self, Dns, Http, Ntp, Tcp, Udp},
    Retry, Size, Template, Trace, UpgradeName,
    forms::{OneOrMany, OrFalse, OrderedMap, Shorthand, templated},
    units::{ConfigDuration, NonZeroDuration},
};

rules! {
    Action {
        /// The name of the pool that gets the traffic.
        [Tcp, Udp, Http, Dns, Ntp] pool: Name,
        /// [Picks a pool by a key](#pool_by): `{ key = "$host", pools = { "a.example" = "a" } }`.
        /// Traffic whose key is not listed goes to `pool` or `split`.
        ///
        /// Protocols: tcp, udp, http.
        [Tcp, Udp, Http] pool_by: Arc<PoolBy>,
        /// Splits the traffic among pools by weight: `{ stable = 95, canary = 5 }`.
        ///
        /// Protocols: tcp, udp, http.
        [Tcp, Udp, Http] split: OrderedMap<Name, Bounded<0, 65_535>>,
        /// A template that is hashed to pick a pool of `split`, so that equal values get the same
        /// pool.
        ///
        /// Default: a random choice. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] split_on: Template,
        /// Answers with a [fixed response](#respond).
        ///
        /// Protocols: tcp, udp, http.
        [Tcp, Udp, Http] respond: Arc<Shorthand<Respond>>,
        /// Answers with a [redirect](#redirect).
        ///
        /// Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] redirect: Shorthand<Redirect>,
        /// Serves [static files](#files) from a directory.
        ///
        /// Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] files: Arc<Shorthand<Files>>,
        /// Serves a [PHP application](applications.md#php) from this directory. The `pool` that
        /// is set in the same table runs the scripts. This key also takes a [table](#php).
        ///
        /// Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] php: Arc<Shorthand<Php>>,
        /// Checks that a file exists before the request goes to the `pool` that is set in the same
        /// table, like `try_files` with `proxy_pass` or `fastcgi_pass` in nginx. It takes the
        /// `root`, `alias`, `try` and `fallback` of [`files`](#files).
        ///
        /// Protocols: http.
        [Http] try_files: Arc<Files>,
        /// Serves [DNS over HTTPS](dns.md#dns-over-https). It takes the name of the dns listener
        /// that answers the queries.
        ///
        /// Protocols: http.
        [Http] dns: ListenerName,
        /// Gives a [fixed answer](dns.md#routes): a response code such as `"REFUSED"`, an IP
        /// address, or a list of addresses.
        ///
        /// Protocols: dns.
        [Dns] answer: Arc<OneOrMany<FixedAnswer>>,
    }
    NotInherited {
        /// A list of [steps](#steps), which test conditions, set variables and rewrite the request.
        /// They run in order.
        ///
        /// Default: none. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] steps: Vec<Step>,
        /// A template that replaces the route's `path` or `prefix` in the request to the upstream.
        /// It does not apply if a step has rewritten the path since the route matched.
        ///
        /// Default: none. Protocols: http.
        [Http] replace_prefix: Template,
        /// A template that replaces the path and query in the request to the upstream. It does not
        /// apply if it evaluates to an empty string.
        ///
        /// Default: none. Protocols: http.
        [Http] upstream_target: Template,
    }
    Inherited {
        /// `"combined"` or `"json"` writes an [access log](logs.md#access-logs) in that
        /// format to stdout. It also takes a [table](#access_log), or a list of logs.
        ///
        /// Default: `"off"`.
        [Tcp, Udp, Http, Dns, Ntp] access_log: OneOrMany<Shorthand<AccessLog>>,
        /// Writes the [errors of this traffic](logs.md#the-error-log) to a separate log. It takes a
        /// path, a [table](#error_log), or a list of logs.
        ///
        /// Default: `[]`, which is the main error log.
        [Tcp, Udp, Http, Dns, Ntp] error_log: OneOrMany<Shorthand<ErrorLog>>,
        /// Whether the error log has a line for each file that is not found.
        ///
        /// Default: `true`. Protocols: http.
        [Http] log_not_found: bool,
        /// A name for the route in logs. The traffic of a route with a label also has [metrics of
        /// its own](monitoring.md#metrics-by-route).
        ///
        /// Default: none.
        [Tcp, Udp, Http, Dns, Ntp] label: Label,
        /// Which requests are [traced](tracing.md), and how. It takes `true`, `false` or a
        /// [table](#trace).
        ///
        /// Default: `true` if the config has `[tracing]`. Protocols: http.
        [Http] trace: OrFalse<Arc<Shorthand<Trace>>>,
        /// Only clients in these networks are served.
        ///
        /// Default: everyone. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] allow: Networks,
        /// Clients in these networks are refused, even if they are in `allow`.
        ///
        /// Default: none. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] deny: Networks,
        /// The names of the [limits](#limitname) to apply. An entry can also be a table, with
        /// `name` and the settings to override here.
        ///
        /// Default: none. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] limits: OneOrMany<Shorthand<LimitRef>>,
        /// Takes the [client's address from a trusted proxy](#real_ip).
        ///
        /// Default: off. Protocols: http.
        [Http] real_ip: OrFalse<Arc<RealIp>>,
        /// Requires HTTP Basic authentication. It takes the path of an htpasswd file, or a
        /// [table](#basic_auth).
        ///
        /// Default: off. Protocols: http.
        [Http] basic_auth: OrFalse<Arc<Shorthand<BasicAuth>>>,
        /// Authorises each request by a subrequest. It takes the path or the `"@name"` to send the
        /// subrequest to, or a [table](#auth_request).
        ///
        /// Default: off. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] auth_request: OrFalse<Arc<Shorthand<AuthRequest>>>,
        /// How long a 401 response from `basic_auth` or `auth_request` is delayed.
        ///
        /// Default: `"0s"`. Protocols: http.
        [Http] auth_delay: ConfigDuration,
        /// Whether a request must pass `"all"` or `"any"` of `allow` (including an inherited one),
        /// `basic_auth` and `auth_request`, like `satisfy` in nginx. `deny` always applies.
        ///
        /// Default: `"all"`. Protocols: http.
        [Http] require: Require,
        /// [Changes the headers](#request_headers-and-response_headers) of the request that the
        /// upstream gets.
        ///
        /// Default: none. Protocols: http.
        [Http] request_headers: OneOrMany<Arc<HeaderRules>>,
        /// [Changes the headers](#request_headers-and-response_headers) of the response that the
        /// client gets.
        ///
        /// Default: none. Protocols: http.
        [Http] response_headers: OneOrMany<Arc<HeaderRules>>,
        /// The names of headers to drop from an upstream's response as it arrives, before `expires`
        /// and `response_headers` apply.
        ///
        /// Default: none. Protocols: http.
        [Http] hide_headers: OneOrMany<CasedHeaderName>,
        /// Rewrites an upstream's `Location` and `Refresh` headers. It takes a
        /// [replacement](#replacements), or a list in which the first match applies.
        ///
        /// Default: none. Protocols: http.
        [Http] rewrite_location: OneOrMany<Replacement>,
        /// [Rewrites](#rewrite_cookies) an upstream's `Set-Cookie` headers.
        ///
        /// Default: off. Protocols: http.
        [Http] rewrite_cookies: OrFalse<Arc<CookieRules>>,
        /// A template that makes evenkeel's own redirects absolute. It is put in front of a
        /// `Location` that is only a path: `"$scheme://$host"`.
        ///
        /// Default: none. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] redirect_base: OrFalse<Template>,
        /// Sets `Expires` and `Cache-Control`. It takes a time from now (`"30d"`, `"-1s"`), a time
        /// from the last modification (`"modified+1h"`), a time of day (`"@6h"`), `"max"`,
        /// `"epoch"`, or a template. In these times, `M` means 30 days.
        ///
        /// Default: `"off"`. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] expires: Expires,
        /// The [pages](#error_pages) to serve for errors that evenkeel itself generates.
        ///
        /// Default: none. Protocols: http.
        [Http] error_pages: OneOrMany<ErrorPage>,
        /// Whether `error_pages` also applies to upstream responses with a status of 300 or more.
        ///
        /// Default: `false`. Protocols: http.
        [Http] intercept_errors: bool,
        /// The format of the body of an error that has no error page: `"text"` or `"html"`.
        ///
        /// Default: `"text"`. Protocols: http.
        [Http] error_format: ErrorFormat,
        /// A response header, such as `"X-Accel-Redirect"`, in which an upstream can name a path or
        /// an `@name` to serve instead of its own response.
        ///
        /// Default: none. Protocols: http.
        [Http] internal_redirect_header: OrFalse<Arc<CasedHeaderName>>,
        /// Maps file extensions to media types: `{ md = "text/plain" }`.
        ///
        /// Default: none. Protocols: http.
        [Http] mime_types: Arc<OrderedMap<String, MediaType>>,
        /// Whether extensions that are not in `mime_types` get their usual media types.
        ///
        /// Default: `true`. Protocols: http.
        [Http] builtin_mime_types: bool,
        /// The media type of a file whose extension maps to no type.
        ///
        /// Default: `"application/octet-stream"`. Protocols: http.
        [Http] default_type: MediaType,
        /// The charset to add to a textual `Content-Type` that has none. It takes a name such as
        /// `"utf-8"`, or a [table](#charset).
        ///
        /// Default: none. Protocols: http.
        [Http] charset: OrFalse<Arc<Shorthand<Charset>>>,
        /// Compresses responses with gzip. It takes `true` or a [table](#gzip).
        ///
        /// Default: `false`. Protocols: http.
        [Http] gzip: OrFalse<Arc<Shorthand<Compression>>>,
        /// Like `gzip`, with Brotli. If a client's `Accept-Encoding` ranks gzip and Brotli equally,
        /// it gets Brotli.
        ///
        /// Default: `false`. Protocols: http.
        [Http] brotli: OrFalse<Arc<Shorthand<Compression>>>,
        /// Like `gzip`, with Zstandard. If a client's `Accept-Encoding` ranks Zstandard equally
        /// with other encodings, it gets Zstandard.
        ///
        /// Default: `false`. Protocols: http.
        [Http] zstd: OrFalse<Arc<Shorthand<Compression>>>,
        /// Whether a gzip response is decompressed for a client that does not accept gzip.
        ///
        /// Default: `false`. Protocols: http.
        [Http] gunzip: bool,
        /// [Replaces text](#sub_filter) in responses.
        ///
        /// Default: off. Protocols: http.
        [Http] sub_filter: OrFalse<Arc<SubFilter>>,
        /// Runs [server-side includes](filters.md#server-side-includes). It takes `true` or a
        /// [table](#ssi).
        ///
        /// Default: `false`. Protocols: http.
        [Http] ssi: OrFalse<Arc<Shorthand<Ssi>>>,
        /// Adds trailers to responses. It takes the `add` and `statuses` of `response_headers`.
        ///
        /// Default: none. Protocols: http.
        [Http] response_trailers: OneOrMany<Arc<HeaderRules>>,
        /// The maximum number of byte ranges in one request. A request that asks for more gets the
        /// whole response. A range that starts beyond the end of the body does not count.
        ///
        /// Default: `200`. Protocols: http.
        [Http] max_ranges: Bounded<0, 10_000>,
        /// Whether evenkeel serves byte ranges itself, from the full response, if the upstream does
        /// not support range requests.
        ///
        /// Default: `false`. Protocols: http.
        [Http] force_ranges: bool,
        /// Limits how fast each response, or each connection, is sent to its client. It takes bytes
        /// per second, such as `"512KiB"`, or a [table](#limit_rate).
        ///
        /// Default: no limit. Protocols: tcp, http.
        #[serde(deserialize_with = "templated")]
        [Tcp, Http] limit_rate: OrFalse<Arc<Shorthand<LimitRate>>>,
        /// Limits how fast data is read from the client. It takes the same values as `limit_rate`.
        ///
        /// Default: no limit. Protocols: tcp.
        #[serde(deserialize_with = "templated")]
        [Tcp] limit_upload_rate: OrFalse<Arc<Shorthand<LimitRate>>>,
        /// Limits how fast a response is read from its upstream. It takes the same values as
        /// `limit_rate`.
        ///
        /// Default: no limit. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] limit_upstream_rate: OrFalse<Arc<Shorthand<LimitRate>>>,
        /// Whether an upstream can replace `limit_rate` for one response, with the header
        /// `X-Accel-Limit-Rate`.
        ///
        /// Default: `false`. Protocols: http.
        [Http] x_accel_limit_rate: bool,
        /// Lets browsers use the route from other origins. It takes an origin or a [table](#cors).
        ///
        /// Default: off. Protocols: http.
        [Http] cors: OrFalse<Arc<Shorthand<Cors>>>,
        /// Sends a copy of each request to another route. It takes an `"@name"`, a
        /// [table](#mirror), or a list of these.
        ///
        /// Default: none. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] mirror: OneOrMany<Shorthand<Mirror>>,
        /// [Caches](caching.md) the responses of upstreams. It takes the name of a cache, or a
        /// [table](#cache).
        ///
        /// Default: off. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] cache: OrFalse<Arc<Shorthand<Caching>>>,
        /// Fetches a response from its upstream in [ranges of this size](caching.md#slices), and
        /// caches each range separately.
        ///
        /// Default: off. Protocols: http.
        [Http] slice: OrFalse<Size>,
        /// The [parameters](#cgi) for a FastCGI, uwsgi or SCGI upstream.
        ///
        /// Default: the standard parameters. Protocols: http.
        [Http] cgi: Arc<Cgi>,
        /// Reads the whole request body before an upstream is contacted. It takes `true` or a
        /// [table](#buffer_body).
        ///
        /// Default: `false`. Protocols: http.
        [Http] buffer_body: OrFalse<Arc<Shorthand<BufferBody>>>,
        /// Buffers an upstream's response, so that a slow client does not keep the upstream busy.
        /// It takes `true` or a [table](#buffer_response).
        ///
        /// Default: `false`. Protocols: http.
        [Http] buffer_response: OrFalse<Arc<Shorthand<BufferResponse>>>,
        /// The maximum size of a request body.
        ///
        /// Default: no limit, or 1 GiB with `buffer_body`. Protocols: http.
        [Http] max_body_size: OrFalse<Size<1, { 1 << 50 }>>,
        /// The maximum size of the status line and the headers of an upstream's response, from 1
        /// KiB to 16 MiB.
        ///
        /// Default: `"64KiB"`. Protocols: http.
        [Http] max_response_header_size: Size<1024, { 16 << 20 }>,
        /// Whether the request body is sent to the upstream.
        ///
        /// Default: `true`. Protocols: http.
        [Http] send_body: bool,
        /// A template for the body that the upstream gets in place of the client's.
        ///
        /// Default: none. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] upstream_body: OrFalse<Template>,
        /// Whether evenkeel keeps waiting for the upstream's response after the client has
        /// disconnected.
        ///
        /// Default: `false`. Protocols: http.
        [Http] ignore_client_abort: bool,
        /// An upstream's [`103 Early Hints`](http.md#early-hints) are passed on if this
        /// [condition](#conditions) is true. `false` drops them.
        ///
        /// Default: true if the client speaks HTTP/2 or HTTP/3. Protocols: http.
        [Http] early_hints: OrFalse<Arc<Condition>>,
        /// The method of the request to the upstream.
        ///
        /// Default: the client's method. Protocols: http.
        [Http] upstream_method: OrFalse<MethodName>,
        /// Whether a client may upgrade to WebSocket.
        ///
        /// Default: `true`. Protocols: http.
        [Http] websocket: bool,
        /// The other protocols that a client may upgrade to, such as `["SPDY/3.1"]`, or `["*"]` for
        /// any.
        ///
        /// Default: none. Protocols: http.
        [Http] upgrades: Vec<UpgradeName>,
        /// [Replaces the protocols](#upstream_upgrade) that the client asks for in `Upgrade`.
        /// `websocket` and `upgrades` apply to the result.
        ///
        /// Default: the client's `Upgrade`. Protocols: http.
        [Http] upstream_upgrade: OrFalse<Arc<UpstreamUpgrade>>,
        /// If this [condition](#conditions) is true, an HTTP/1.1 upstream gets `Connection: close`,
        /// and the connection is not reused.
        ///
        /// Default: off. Protocols: http.
        #[serde(deserialize_with = "templated")]
        [Http] upstream_close_if: OrFalse<Arc<Condition>>,
        /// Whether the headers `Proxy-Authorization` and `Proxy-Authenticate` are passed on.
        ///
        /// Default: `false`. Protocols: http.
        [Http] pass_proxy_auth: bool,
        /// Replaces the [retry settings of the pool](#poolnameretry).
        ///
        /// Default: the pool's. Protocols: tcp, udp, http.
        [Tcp, Udp, Http] retry: Arc<Retry>,
        /// The time allowed for connecting to each upstream, including handshakes.
        ///
        /// Default: `"5s"`. Protocols: tcp, http, dns.
        [Tcp, Http, Dns] connect_timeout: NonZeroDuration,
        /// For http, the time that an upstream gets to begin its response, counted from the last
        /// byte of the request that it accepted. For dns, for ntp, and for udp with
        /// `replies`, how long to wait for a reply.
        ///
        /// Default: `idle_timeout` for http; otherwise `"5s"`, or `idle_timeout` if that is
        /// shorter. Protocols: http, udp, dns, ntp.
        [Http, Udp, Dns, Ntp] response_timeout: NonZeroDuration,
        /// The longest pause that is allowed while reading an upstream's response.
        ///
        /// Default: `idle_timeout`. Protocols: http.
        [Http] read_timeout: NonZeroDuration,
        /// The longest pause that is allowed while reading a request body. It applies until the
        /// response begins.
        ///
        /// Default: `idle_timeout`. Protocols: http.
        [Http] body_timeout: NonZeroDuration,
        /// A WebSocket or another upgraded connection is closed when no data has moved on it for
        /// this long.
        ///
        /// Default: `idle_timeout` if that is set, otherwise `"1h"`. Protocols: http.
        [Http] tunnel_timeout: NonZeroDuration,
    }
}

impl Rules {
    /// Returns whether these rules themselves say what is done with the traffic.
    pub fn has_action(&self) -> bool {
        self.set_keys().iter().any(|key| key.group == Group::Action)
    }

    /// Returns these rules together with all that they inherit from `outer`. `outer` must already
    /// include what it inherits itself.
    pub fn inheriting_from(&self, outer: &Self) -> Self {
        let has_action = self.has_action();
        let mut rules = self.clone();
        // Header rules accumulate: the inherited tables apply first.
        for (own, outer) in [
            (&mut rules.request_headers, &outer.request_headers),
            (&mut rules.response_headers, &outer.response_headers),
        ] {
            if let (Some(own), Some(outer)) = (own, outer)
                && own.iter().all(|edits| edits.inherit != Some(false))
            {
                own.0.splice(..0, outer.iter().cloned());
            }
        }
        rules.inherit_missing(outer, |group| {
            group == Group::Inherited || (group == Group::Action && !has_action)
        });
        rules
    }

    /// Returns the rules of `route`, overridden by these rules from a step's `apply`.
    ///
    /// An `apply` is part of its route and not nested in it. So unless it has an action of its own,
    /// it also keeps the route's `replace_prefix` and `upstream_target`.
    pub fn applied_to(&self, route: &Self) -> Self {
        let mut rules = self.inheriting_from(route);
        if !self.has_action() {
            rules.inherit_missing(&Self { steps: None, ..route.clone() }, |group| {
                group == Group::NotInherited
            });
        }
        rules
    }

    /// Returns whether the rules restrict who is served, by address, limit or authentication.
    pub(super) fn has_access_control(&self) -> bool {
        self.set_keys().iter().any(|key| {
            ["allow", "deny", "limits", "basic_auth", "auth_request"].contains(&key.name)
        })
    }

    /// Returns the codings that responses are compressed with, the preferred one first.
    pub fn compression(&self) -> impl Iterator<Item = (Coding, &Arc<Shorthand<Compression>>)> {
        [(Coding::Zstd, &self.zstd), (Coding::Brotli, &self.brotli), (Coding::Gzip, &self.gzip)]
            .into_iter()
            .filter_map(|(coding, setting)| Some((coding, enabled(setting.as_ref())?)))
    }

    pub fn steps(&self) -> &[Step] {
        self.steps.as_deref().unwrap_or_default()
    }

    /// Returns the access logs that are not turned off.
    pub fn logs(&self) -> impl Iterator<Item = &AccessLog> {
        self.access_log
            .iter()
            .flat_map(|logs| logs.iter())
            .map(|log| &log.0)
            .filter(|log| log.is_on())
    }

    pub fn error_logs(&self) -> impl Iterator<Item = &ErrorLog> {
        self.error_log.iter().flat_map(|logs| logs.iter()).map(|log| &log.0)
    }

    /// Returns whether `real_ip` is on. The client's address is then known only once the head of
    /// each request has been read.
    pub fn has_real_ip(&self) -> bool {
        enabled(self.real_ip.as_ref()).is_some()
    }

    /// Returns the limit on a request body in bytes, or `u64::MAX` if none is set.
    pub fn max_body_size(&self) -> u64 {
        enabled(self.max_body_size.as_ref()).map_or(u64::MAX, |size| size.0)
    }

    pub fn max_ranges(&self) -> usize {
        self.max_ranges.map_or(200, Bounded::get) as usize
    }

    /// Returns the settings for buffering responses. A route with a cache buffers unless it says
    /// otherwise, so that a slow client does not hold up those who wait for the same response.
    pub fn buffer_response(&self) -> Option<BufferResponse> {
        match &self.buffer_response {
            Some(OrFalse(settings)) => settings.as_ref().map(|settings| settings.0.clone()),
            None => enabled(self.cache.as_ref()).map(|_| BufferResponse::default()),
        }
    }

    pub fn max_response_header_size(&self) -> usize {
        self.max_response_header_size.map_or(64 << 10, Size::bytes)
    }
}

/// Returns the value of a setting, or `None` if it is missing or set to `false`.
pub fn enabled<T>(setting: Option<&OrFalse<T>>) -> Option<&T> {
    setting?.0.as_ref()
}
