//! A compiled route: what each phase, the handler and the filters need, with nothing left to
//! inherit or to look up by name.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use super::{
    header_plan::HeaderPlan,
    proxy::Proxy,
    steps::CompiledStep,
    table::{RouteTable, RouteTarget},
};
use crate::{
    config::{
        AuthRequest, BasicAuth, BufferResponse, Charset, Coding, Compression, Cors, ErrorFormat,
        ErrorPage, Expires, Files, LimitRate, MediaType, Mirror, Name, Networks, OrderedMap,
        PathMatch, Php, RealIp, Redirect, Require, Respond, Shorthand, Ssi, Statuses, SubFilter,
        Template,
    },
    limits::Limiter,
    loader::Passwords,
    session::{ErrorEntry, RouteId, Session},
};

/// A compiled block of rules: a listener, a site, a route, or one of those with a step's `apply`
/// merged in.
pub struct Route {
    pub id: RouteId,
    /// How the route matches paths.
    pub path_match: PathMatch,
    /// Whether only internal redirects and subrequests may reach it, as with nginx's `internal`.
    pub is_internal: bool,
    /// The nested routes that are found by matching.
    pub routes: Option<Box<RouteTable<Self>>>,
    /// The nested routes that are reached by name, like nginx's `@name` locations.
    pub named: HashMap<Name, Self>,
    /// The peers whose PROXY header is trusted. Set only for a TCP route.
    pub proxy_protocol_trusted: Option<Networks>,

    pub steps: Vec<CompiledStep>,
    pub real_ip: Option<Arc<RealIp>>,
    pub limiters: Vec<Limiter>,
    pub access: Access,
    pub cors: Option<Arc<Shorthand<Cors>>>,
    pub mirrors: Box<[Shorthand<Mirror>]>,
    pub handler: Handler,
    /// What is done to each response, in this order.
    pub filters: Arc<[Filter]>,
    pub limit_rate: Option<Arc<Shorthand<LimitRate>>>,

    pub max_body_size: u64,
    pub max_ranges: usize,
    pub error_pages: Arc<[ErrorPage]>,
    pub error_format: ErrorFormat,
    pub redirect_base: Option<Template>,
    pub media_types: MediaTypes,
}

/// Who may use a route.
pub struct Access {
    pub allow: Option<Networks>,
    pub deny: Option<Networks>,
    pub basic_auth: Option<Box<(BasicAuth, Arc<Passwords>)>>,
    pub auth_request: Option<Box<AuthRequest>>,
    pub require: Require,
    pub auth_delay: Option<Duration>,
}

/// What produces a route's response.
pub enum Handler {
    Proxy(Arc<Proxy>),
    Php(Arc<Shorthand<Php>>, Arc<Proxy>),
    /// Looks for a file before the request goes to the pool.
    TryFiles(Arc<Files>, Arc<Proxy>),
    Respond(Box<Respond>),
    Redirect(Redirect),
    Files(Arc<Shorthand<Files>>),
    /// DNS over HTTPS, with the name of the dns listener and the route's `body_timeout`.
    Dns(Name, Duration),
}

/// One change to a response, whichever handler has produced it.
#[derive(PartialEq, Eq, Hash)]
pub enum Filter {
    Buffer(BufferResponse),
    Gunzip,
    Ssi(Arc<Shorthand<Ssi>>),
    /// The setting `sub_filter`.
    Replace(Arc<SubFilter>),
    Charset(Charset),
    Cors(Arc<Shorthand<Cors>>),
    Expires(Expires),
    /// One table of `response_headers`, and the statuses that it is limited to.
    Headers(HeaderPlan, Option<Statuses>),
    /// The codings that may be used, the preferred one first.
    Compress(Box<[(Coding, Arc<Shorthand<Compression>>)]>),
    /// The tables of `response_trailers`, each with the statuses that it is limited to.
    Trailers(Arc<[(HeaderPlan, Option<Statuses>)]>),
}

/// Finds the media type for a file name.
pub struct MediaTypes {
    pub by_extension: Option<Arc<OrderedMap<String, MediaType>>>,
    pub uses_builtin: bool,
    pub default: Option<MediaType>,
}

impl Route {
    /// Returns the largest `max_body_size` that can apply to the route, whichever of its steps are
    /// taken.
    pub fn largest_body(&self) -> u64 {
        let applied = self.steps.iter().filter_map(|step| step.applied.as_ref());
        applied.map(|route| route.max_body_size).fold(self.max_body_size, u64::max)
    }
}

impl RouteTarget for Route {
    fn nested_routes(&self) -> Option<&RouteTable<Self>> {
        self.routes.as_deref()
    }
}

impl Access {
    /// Returns whether `allow` and `deny` let `client` in.
    #[inline]
    pub fn admits(&self, client: IpAddr) -> bool {
        !self.denies(client) && self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }

    /// Logs that [`Self::admits`] has refused the session's client.
    pub fn log_refusal(&self, session: &Session) {
        let message = if self.denies(session.connection.client.ip()) {
            "refused a client: its address is in `deny`"
        } else {
            "refused a client: its address is not in `allow`"
        };
        session.log_error(ErrorEntry::denied(&message));
    }

    /// Returns whether `client` is on the `deny` list.
    pub fn denies(&self, client: IpAddr) -> bool {
        self.deny.as_ref().is_some_and(|deny| deny.contains(client))
    }
}

impl MediaTypes {
    /// Returns the type for the extension of `path`.
    pub fn of(&self, path: &[u8]) -> &[u8] {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let dot = name.iter().rposition(|&byte| byte == b'.').filter(|&dot| dot > 0);
        let extension = dot.and_then(|dot| str::from_utf8(&name[dot + 1..]).ok());
        let default = self.default.as_ref().map(|default| default.0.as_bytes());
        let known = extension.and_then(|extension| self.of_extension(extension));
        known.or(default).unwrap_or(b"application/octet-stream")
    }

    fn of_extension(&self, extension: &str) -> Option<&[u8]> {
        let mut configured = self.by_extension.iter().flat_map(|types| types.iter());
        let is_same = |other: &str| other.trim_start_matches('.').eq_ignore_ascii_case(extension);
        match configured.find(|(other, _)| is_same(other)) {
            Some((_, media_type)) => Some(media_type.0.as_bytes()),
            None if self.uses_builtin => {
                mime_guess::from_ext(extension).first_raw().map(str::as_bytes)
            }
            None => None,
        }
    }
}
