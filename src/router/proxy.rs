//! The compiled settings of a route that forwards its traffic to a pool.

use std::{sync::Arc, time::Duration};

use http::Method;
use xxhash_rust::xxh3::xxh3_64;

use super::{header_plan::HeaderPlan, pool_selector::PoolSelector, pools::Pools};
use crate::{
    config::{
        self, BufferBody, BufferResponse, Caching, Cgi, Condition, CookieRules, ForwardingHeaders,
        Interner, LimitRate, NonZeroDuration, OrFalse, Replacement, Retry, Rules, Shorthand,
        Template, UpgradeName, UpstreamUpgrade, enabled,
    },
    upstream::Pool,
    wire::http::{Header, Name, NameSet, OwnedName},
};

pub struct Proxy {
    pub pool_selector: PoolSelector,
    retry: Option<Retry>,
    pub connect_timeout: Duration,
    pub body_timeout: Duration,
    pub response_timeout: Duration,
    pub read_timeout: Option<Duration>,
    pub tunnel_timeout: Duration,
    /// These two limit a TCP connection.
    pub limit_rate: Option<Arc<Shorthand<LimitRate>>>,
    pub limit_upload_rate: Option<Arc<Shorthand<LimitRate>>>,
    pub ignores_client_abort: bool,
    pub cache: Option<Arc<Shorthand<Caching>>>,
    /// A hash of the rules that change the request, for the keys of `cache`.
    pub request_digest: u64,
    /// The size of a slice.
    pub slice: Option<u64>,
    pub request: RequestPlan,
    pub response: ResponsePlan,
}

/// How a client's HTTP request becomes the request to the upstream.
#[allow(clippy::struct_excessive_bools, reason = "each flag is a setting of its own")]
pub struct RequestPlan {
    pub method: Option<Method>,
    pub target: Option<Template>,
    pub replace_prefix: Option<Template>,
    pub headers: Arc<HeaderPlan>,
    /// Takes the place of `headers` for a client in `trusted_proxies`.
    pub trusted_proxy_headers: Option<Arc<HeaderPlan>>,
    pub has_header_rules: bool,
    /// Whether `TE: trailers` is passed on. It is the only hop-by-hop header that a rule can
    /// remove.
    pub passes_te: bool,
    pub sends_body: bool,
    /// Takes the place of the client's body.
    pub body: Option<Template>,
    pub cgi: Option<Arc<Cgi>>,
    pub buffer_body: Option<BufferBody>,
    pub close_if: Option<Arc<Condition>>,
    pub upgrade: Option<Arc<UpstreamUpgrade>>,
    permits_websocket: bool,
    other_upgrades: Vec<UpgradeName>,
}

/// How an upstream's HTTP response becomes the response to the client.
pub struct ResponsePlan {
    pub max_head_size: usize,
    pub internal_redirect_header: Option<OwnedName>,
    pub intercepts_errors: bool,
    pub early_hints: Option<OrFalse<Arc<Condition>>>,
    /// How each slice is buffered. A whole response is buffered by the route's filter.
    pub buffer: Option<BufferResponse>,
    pub forces_ranges: bool,
    pub reads_limit_rate_header: bool,
    pub limit_upstream_rate: Option<Arc<Shorthand<LimitRate>>>,
    pub dropped: NameSet,
    pub rewrite_location: Vec<Replacement>,
    pub rewrite_cookies: Option<Arc<CookieRules>>,
}

impl Proxy {
    pub(super) fn new(
        rules: &Rules,
        listener: &config::Listener,
        pools: &Pools,
        header_plans: &Interner<HeaderPlan>,
    ) -> Self {
        Self {
            pool_selector: PoolSelector::new(rules, pools),
            retry: rules.retry.as_deref().cloned(),
            connect_timeout: listener.connect_timeout(rules),
            body_timeout: listener.body_timeout(rules),
            response_timeout: rules
                .response_timeout
                .map_or(listener.response_timeout(), NonZeroDuration::get),
            read_timeout: rules.read_timeout.map(NonZeroDuration::get),
            tunnel_timeout: listener.tunnel_timeout(rules),
            limit_rate: enabled(rules.limit_rate.as_ref()).cloned(),
            limit_upload_rate: enabled(rules.limit_upload_rate.as_ref()).cloned(),
            ignores_client_abort: rules.ignore_client_abort == Some(true),
            cache: enabled(rules.cache.as_ref()).cloned(),
            request_digest: enabled(rules.cache.as_ref()).map_or(0, |_| request_digest(rules)),
            slice: enabled(rules.slice.as_ref()).map(|size| size.0),
            request: RequestPlan::new(rules, listener, header_plans),
            response: ResponsePlan::new(rules),
        }
    }

    /// Returns the route's `retry` setting, or else the pool's.
    pub fn retry<'a>(&'a self, pool: &'a Pool) -> &'a Retry {
        self.retry.as_ref().unwrap_or(&pool.config.retry)
    }
}

impl RequestPlan {
    fn new(
        rules: &Rules,
        listener: &config::Listener,
        header_plans: &Interner<HeaderPlan>,
    ) -> Self {
        let tables = rules.request_headers.as_deref().unwrap_or_default();
        let with_rules = |first: HeaderPlan| {
            tables.iter().map(|table| HeaderPlan::new(table)).fold(first, HeaderPlan::followed_by)
        };
        let complete = |forwarding: HeaderPlan| {
            let mut plan = with_rules(forwarding);
            plan.dropped.extend(hop_by_hop(rules));
            plan.dropped.insert(Header::Expect);
            plan.precompute_common_values();
            header_plans.intern(plan)
        };
        let forwards = listener.forwarding_headers != Some(ForwardingHeaders::Pass);
        let for_trusted_proxy = || complete(HeaderPlan::forwarding_for_trusted_proxy());
        Self {
            method: enabled(rules.upstream_method.as_ref()).map(|method| method.0.clone()),
            target: rules.upstream_target.clone(),
            replace_prefix: rules.replace_prefix.clone(),
            headers: complete(if forwards {
                HeaderPlan::forwarding()
            } else {
                HeaderPlan::default()
            }),
            trusted_proxy_headers: (forwards && listener.trusted_proxies.is_some())
                .then(for_trusted_proxy),
            has_header_rules: !tables.is_empty(),
            passes_te: !with_rules(HeaderPlan::default()).dropped.contains(Header::Te),
            sends_body: rules.send_body != Some(false),
            body: enabled(rules.upstream_body.as_ref()).cloned(),
            cgi: rules.cgi.clone(),
            buffer_body: enabled(rules.buffer_body.as_ref()).map(|settings| settings.0.clone()),
            close_if: enabled(rules.upstream_close_if.as_ref()).cloned(),
            upgrade: enabled(rules.upstream_upgrade.as_ref()).cloned(),
            permits_websocket: rules.websocket != Some(false),
            other_upgrades: rules.upgrades.clone().unwrap_or_default(),
        }
    }

    /// Returns whether a client may upgrade to `protocol`.
    pub fn permits_upgrade(&self, protocol: &[u8]) -> bool {
        if protocol.eq_ignore_ascii_case(b"websocket") {
            return self.permits_websocket;
        }
        self.other_upgrades.iter().any(|name| name.matches(protocol))
    }
}

impl ResponsePlan {
    fn new(rules: &Rules) -> Self {
        let mut dropped = hop_by_hop(rules);
        for header in rules.hide_headers.as_deref().unwrap_or_default() {
            dropped.insert(&header.name);
        }
        Self {
            max_head_size: rules.max_response_header_size(),
            internal_redirect_header: enabled(rules.internal_redirect_header.as_ref())
                .map(|header| Name::from(&header.name).to_owned()),
            intercepts_errors: rules.intercept_errors == Some(true),
            early_hints: rules.early_hints.clone(),
            buffer: rules.buffer_response(),
            forces_ranges: rules.force_ranges == Some(true),
            reads_limit_rate_header: rules.x_accel_limit_rate == Some(true),
            limit_upstream_rate: enabled(rules.limit_upstream_rate.as_ref()).cloned(),
            dropped,
            rewrite_location: rules.rewrite_location.as_deref().unwrap_or_default().to_vec(),
            rewrite_cookies: enabled(rules.rewrite_cookies.as_ref()).cloned(),
        }
    }
}

/// Returns the headers that are not passed on in either direction.
fn hop_by_hop(rules: &Rules) -> NameSet {
    if rules.pass_proxy_auth == Some(true) {
        NameSet::hop_by_hop_and(&[])
    } else {
        NameSet::hop_by_hop_and(&[Header::ProxyAuthenticate, Header::ProxyAuthorization])
    }
}

/// Hashes the settings as text, so that the result is the same after a restart or an upgrade.
fn request_digest(rules: &Rules) -> u64 {
    let settings =
        (&rules.request_headers, &rules.cgi, &rules.upstream_body, &rules.upstream_method);
    xxh3_64(&serde_json::to_vec(&settings).unwrap_or_default())
}
