//! The state of one request, connection, UDP flow or DNS query. Variables are read from it, and it
//! writes its own access log lines.

mod access_log;
mod attempt;
mod body_file;
mod builtins;
mod condition;
mod error;
mod error_log;
mod escape;
mod explanation;
mod fields;
mod json_log;
mod limit_status;
mod links;
mod maps;
mod marked_bytes;
mod needs;
pub mod pairs;
mod proxy_header;
mod real_ip;
mod release;
mod render;
mod request;
mod route;
mod tail;
mod time;
mod tls;
mod trace;
pub mod x509;

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell, RefCell},
    net::SocketAddr,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

pub use access_log::AccessLogger;
pub use attempt::{Attempt, Download};
use body_file::BodyFileGuard;
pub use error::EvaluationError;
pub use error_log::{
    ErrorContext, ErrorEntry, ErrorKind, Escaped, NginxErrno, NginxMessage,
    log_final_suppressed_counts, log_suppressed_counts,
};
pub use escape::Escape;
pub use explanation::{
    ExplainedRequest, ExplainedResponse, Explanation, Line, Outcome, Recorder, Stage, Summary,
};
pub use fields::basic_credentials;
use http::{Extensions, StatusCode};
pub use limit_status::{LimitKind, LimitStatus};
pub use maps::Maps;
pub use marked_bytes::{MarkedBytes, encode_path};
pub use needs::Needs;
pub use proxy_header::ProxyHeader;
pub use request::{CacheStatus, Request};
pub use route::{RouteContext, RouteCounters, RouteId};
pub use tail::{StatusFilter, Tail, TailFilter};
pub use time::local_time_of_day;
pub use tls::{ClientRules, ClientVerify, HandshakeDetails, TlsInfo};
use trace::TraceState;
pub use trace::Tracer;

use crate::{
    config::{Endpoint, Name, Protocol, QueryValues, RecordType, ResponseCode, VariableName},
    observe::{DropReason, ListenerCounters, PerWorker},
    wire::{http::Headers, proxy_protocol::AddressPair},
};

/// One request, connection, flow or query, as rules and access logs see it.
///
/// Its log lines are written when it is dropped, so an early return or a shutdown cannot lose them.
pub struct Session {
    /// Each worker has its own copy, so a session touches no count that workers share.
    listener_context: Rc<ListenerContext>,
    /// The route that the session is currently in.
    pub route: RouteId,
    pub connection: Connection,
    pub began: Instant,
    /// `None` for traffic other than HTTP, and for a request that could not be parsed.
    pub request: Option<Box<Request>>,
    /// The site (virtual host) that the request matched, as an index into the context's `sites`.
    pub site: Option<usize>,
    attempts: RefCell<Vec<Attempt>>,
    /// Whether the next attempt is a retry.
    is_retrying: Cell<bool>,
    /// Bytes received from the client. For HTTP, only the body counts.
    pub received: u64,
    /// Bytes sent to the client. For HTTP, only the body counts.
    pub sent: u64,
    pub outcome: SessionOutcome,
    /// `$request_id`, which is generated on first use.
    id: OnceCell<u128>,
    /// The user-defined variables that have a value so far.
    variables: RefCell<Vec<(VariableName, Rc<MarkedBytes>)>>,
    /// `$1` to `$9`, from the last matching regex that had groups.
    captures: RefCell<Vec<MarkedBytes>>,
    details: OnceCell<Box<Details>>,
}

/// The state that most sessions never have. It is kept apart, so that they need not pay for it.
#[derive(Default)]
struct Details {
    evaluation_error: OnceCell<EvaluationError>,
    /// The upstream of the last attempt that has failed.
    failed_upstream: RefCell<Option<Endpoint>>,
    /// The ID that the client has sent, which takes the place of a generated one.
    request_id: OnceCell<Box<str>>,
    trace: OnceCell<TraceState>,
    /// Whether the first route has turned tracing off.
    is_untraced: Cell<bool>,
    /// When the client's connection began, if a template reads `$connection_time`.
    connection_began: OnceCell<Instant>,
    /// One status for each [`LimitKind`].
    limit_statuses: [Cell<Option<LimitStatus>>; 2],
    body_file: OnceCell<Rc<BodyFileGuard>>,
    /// The response's trailers, once the route has begun to add its own.
    response_trailers: RefCell<Option<Headers>>,
    /// The values that an embedding program's hook has stored.
    extensions: Extensions,
}

/// What all sessions of a listener share. A reload creates a new one.
#[derive(Clone)]
pub struct ListenerContext {
    pub listener: Name,
    pub protocol: Protocol,
    pub maps: Arc<Maps>,
    pub query_values: QueryValues,
    pub needs: Needs,
    /// The name of each site.
    pub sites: Arc<[Box<str>]>,
    /// The context of each route, by [`RouteId`]. There is at least one.
    pub routes: Arc<[Arc<RouteContext>]>,
    pub tails: Arc<[Arc<Tail>]>,
    /// Set only by `evenkeel explain`.
    pub recorder: Option<Recorder>,
    pub counters: Arc<PerWorker<ListenerCounters>>,
    /// The counters of every HTTP listener, for variables such as `$open_connections`.
    pub http_counters: Arc<[Arc<PerWorker<ListenerCounters>>]>,
}

/// The client's connection or UDP flow. Every request on a connection has a copy.
#[derive(Clone)]
pub struct Connection {
    /// The client's address, after a trusted PROXY header or `real_ip` has replaced the peer's.
    pub client: SocketAddr,
    /// The socket's remote address.
    pub peer: SocketAddr,
    /// The socket's local address.
    pub local: SocketAddr,
    /// The PROXY protocol header, whether or not its sender is trusted.
    pub proxy_header: Option<Rc<ProxyHeader>>,
    pub tls: Option<Rc<TlsInfo>>,
    /// `$connection_id`: a serial number within the process.
    id: u64,
}

/// The kind of a session and how it ended, for `$status`, `$outcome` and the access log.
pub enum SessionOutcome {
    /// An HTTP request. It has no status if the client left before there was a response.
    Http(Option<StatusCode>),
    /// A connection, a flow or an NTP request that was forwarded to an upstream.
    Proxied,
    /// Traffic that was not forwarded.
    Dropped(DropReason),
    /// A TCP connection that was forwarded, but did not close normally.
    Aborted(AbortReason),
    /// A DNS query, with its question and its response code. It has no code if it was never
    /// answered.
    Dns(Option<(String, RecordType)>, Option<ResponseCode>),
}

/// Why a connection ended before both sides had closed it.
#[derive(Clone, Copy)]
pub enum AbortReason {
    Reset,
    Idle,
    Shutdown,
    /// The upstream went down, and its pool has `close_on_down`.
    UpstreamDown,
}

impl Connection {
    pub fn new(AddressPair { client, listener }: AddressPair) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        Self {
            client,
            peer: client,
            local: listener,
            proxy_header: None,
            tls: None,
            id: COUNT.fetch_add(1, Relaxed),
        }
    }
}

impl Session {
    #[inline]
    pub fn new(
        listener_context: &Rc<ListenerContext>,
        route: RouteId,
        connection: Connection,
        began: Instant,
        outcome: SessionOutcome,
    ) -> Self {
        Self {
            listener_context: listener_context.clone(),
            route,
            connection,
            began,
            request: None,
            site: None,
            attempts: RefCell::default(),
            is_retrying: Cell::new(false),
            received: 0,
            sent: 0,
            outcome,
            id: OnceCell::new(),
            variables: RefCell::default(),
            captures: RefCell::default(),
            details: OnceCell::new(),
        }
    }

    /// Returns a session for a subrequest. It starts with a copy of this session's request and
    /// variables, and writes no log lines.
    pub fn for_subrequest(&self) -> Self {
        let connection = self.connection.clone();
        let outcome = SessionOutcome::Http(None);
        let mut session = Self::new(
            &self.listener_context,
            self.route.unreported(),
            connection,
            self.began,
            outcome,
        );
        session.request = Some(Box::new(Request {
            is_subrequest: true,
            is_mirrored: false,
            cache_status: None,
            slice: None,
            upstream_headers: Headers::default(),
            ..self.request().clone()
        }));
        session.site = self.site;
        session.id = self.id().into();
        if let Some(details) = self.details.get() {
            session.details = Box::new(details.for_subrequest()).into();
        }
        session.variables.clone_from(&self.variables);
        session.captures.clone_from(&self.captures);
        session
    }

    /// Returns the facts that the listener's templates and logs read.
    pub fn needs(&self) -> Needs {
        self.listener_context.needs
    }

    /// Returns this worker's counters for the listener.
    pub fn counters(&self) -> &ListenerCounters {
        self.listener_context.counters.local()
    }

    /// Returns the HTTP request, or an empty one if the session has none.
    #[inline]
    pub fn request(&self) -> &Request {
        static EMPTY: std::sync::LazyLock<Request> = std::sync::LazyLock::new(Request::default);
        self.request.as_deref().unwrap_or_else(|| &EMPTY)
    }

    #[inline]
    pub fn request_mut(&mut self) -> &mut Request {
        self.request.get_or_insert_default()
    }

    /// Adopts the variables of a subrequest, which started as a copy of this session's, and its
    /// evaluation error if it has one.
    pub fn take_variables_from(&self, subrequest: &Self) {
        self.variables.swap(&subrequest.variables);
        if let Some(error) = subrequest.evaluation_error() {
            self.fail_evaluation(|| error.clone());
        }
    }

    /// Returns whether a regex or a value has exceeded its limit. If so, nothing that the rules
    /// have decided since can be trusted.
    pub fn evaluation_failed(&self) -> bool {
        self.evaluation_error().is_some()
    }

    /// Returns the first limit that was exceeded.
    pub fn evaluation_error(&self) -> Option<&EvaluationError> {
        self.details.get()?.evaluation_error.get()
    }

    /// Records an evaluation error, unless there already is one.
    #[cold]
    fn fail_evaluation(&self, error: impl FnOnce() -> EvaluationError) {
        self.details().evaluation_error.get_or_init(error);
    }

    /// Ends the session's last attempt, and reports the session to its logs, its route's counters,
    /// any tails and the collector of spans. A second call does nothing.
    pub fn report(&mut self) {
        if !std::mem::take(&mut self.route.is_reported) {
            return;
        }
        self.update_attempt(|attempt, _| {
            attempt.sent += self.received;
            // Other protocols are relayed unchanged, so the client gets what the upstream sent.
            if self.request.is_none() {
                attempt.received = self.sent;
            }
        });
        self.end_attempt();
        let route = self.route_context();
        for log in route.access_logs.iter() {
            log.write(self);
        }
        if let Some((_, counters)) = &route.label {
            counters.local().count(self);
        }
        for tail in self.listener_context.tails.iter() {
            tail.write(self);
        }
        if self.needs().traces {
            self.export_spans();
        }
    }

    fn scheme(&self) -> &'static str {
        if self.connection.tls.is_some() { "https" } else { "http" }
    }

    fn site_name(&self) -> Option<&str> {
        Some(self.listener_context.sites.get(self.site?)?)
    }

    fn details(&self) -> &Details {
        self.details.get_or_init(Box::default)
    }

    pub fn extensions(&self) -> &Extensions {
        &self.details().extensions
    }

    pub fn extensions_mut(&mut self) -> &mut Extensions {
        self.details();
        #[expect(clippy::expect_used, reason = "the line above has created them")]
        &mut self.details.get_mut().expect("the details exist").extensions
    }

    /// Returns `$request_id`.
    pub fn request_id(&self) -> Cow<'_, str> {
        match self.details.get().and_then(|details| details.request_id.get()) {
            Some(kept) => kept.as_ref().into(),
            None => format!("{:032x}", self.id()).into(),
        }
    }

    /// Records when the client's connection began, if a template reads `$connection_time`.
    #[inline]
    pub fn record_connection_start(&self, began: Instant) {
        if self.needs().connection_time {
            self.details().connection_began.get_or_init(|| began);
        }
    }

    pub fn keep_request_id(&self, id: &str) {
        self.details().request_id.get_or_init(|| id.into());
    }

    fn id(&self) -> u128 {
        *self.id.get_or_init(rand::random)
    }
}

impl Details {
    fn for_subrequest(&self) -> Self {
        Self {
            request_id: self.request_id.clone(),
            trace: self.trace.clone(),
            is_untraced: self.is_untraced.clone(),
            connection_began: self.connection_began.clone(),
            body_file: self.body_file.clone(),
            ..Self::default()
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.report();
    }
}
