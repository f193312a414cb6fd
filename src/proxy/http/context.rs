//! What the phases, the handlers and the filters work on, and how they end a request's run.

use std::{borrow::Cow, rc::Rc};

use http::{Method, StatusCode, uri::Scheme};

use super::{
    body::RequestBody,
    client::Client,
    error::Failure,
    feedback::Feedback,
    response::Response,
    subrequest::{Detached, Inclusion, RunSubrequest, Subrequest, SubrequestFuture},
    transaction::Transaction,
};
use crate::{
    config::{Entry, InternalTarget, Name, Template},
    proxy::WorkerListener,
    router::{Route, path},
    runtime::Timer,
    session::{ErrorEntry, ErrorKind, Escaped, Request, Session, Stage, encode_path},
    wire::http::{Header, Headers, Kinds},
};

/// One request under one generation of the config. It exists until the response's head is final.
#[allow(clippy::struct_excessive_bools, reason = "each flag is a fact of its own")]
pub struct RequestContext<'a> {
    pub client: &'a Rc<Client>,
    pub listener: &'a Rc<WorkerListener>,
    pub transaction: &'a mut Transaction,
    pub timer: &'a Timer,
    /// The route whose rules apply now.
    pub route: &'a Route,
    /// The request's body. It is empty after an internal redirect has changed the method to GET.
    pub body: RequestBody,
    /// Whether a rule has chosen the path, which may then lead to an `internal` route.
    pub is_internal: bool,
    /// Whether the path is still the one that the route has matched.
    pub path_matches_route: bool,
    /// Set while an error page is being fetched.
    pub error_page: Option<ErrorPageState>,
    /// Headers for the final response, from one that an internal redirect has replaced.
    pub kept_headers: Option<Box<Headers>>,
    /// Whether `auth_request` has let the request in.
    pub has_passed_auth_request: bool,
    pub is_mirrored: bool,
    /// The rate that an upstream has asked for in `X-Accel-Limit-Rate`.
    pub limit_rate: Option<u64>,
    /// Set for a subrequest that a page includes.
    pub inclusion: Option<Inclusion>,
    /// This is `None` for a subrequest, which has no client of its own.
    pub feedback: Option<&'a Feedback>,
    uri_changes: u8,
    run_subrequest: RunSubrequest,
}

#[derive(Clone, Copy, Default)]
pub struct ErrorPageState {
    /// The status that the page is sent with, in place of its own.
    pub status: Option<StatusCode>,
    /// Whether a further error may get a page too.
    pub is_recursive: bool,
}

/// A handler's response, or the reason why the run has ended without one.
pub type Outcome = Result<Response, Stop>;

/// Why a phase or a handler ends the request's run.
pub enum Stop {
    /// An internal redirect: the request runs again.
    Redirect(Start),
    Error(Box<LocalError>),
    /// A step has answered.
    Respond(Box<Response>),
    /// The connection is closed without a response.
    Close,
}

/// Where a run begins.
pub enum Start {
    Top,
    NamedRoute(Name),
}

/// An error or a redirect of evenkeel's own. It has no body until its error page is known.
pub struct LocalError {
    pub failure: Failure,
    pub headers: Headers,
}

/// What becomes of a request's query when its target is replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldQuery {
    Drop,
    Append,
}

impl<'a> RequestContext<'a> {
    pub fn new(
        client: &'a Rc<Client>,
        listener: &'a Rc<WorkerListener>,
        transaction: &'a mut Transaction,
        timer: &'a Timer,
        run_subrequest: RunSubrequest,
    ) -> Self {
        Self {
            client,
            listener,
            body: transaction.body.clone(),
            transaction,
            timer,
            route: &listener.router.root,
            is_internal: false,
            path_matches_route: true,
            error_page: None,
            kept_headers: None,
            has_passed_auth_request: false,
            is_mirrored: false,
            limit_rate: None,
            inclusion: None,
            feedback: None,
            uri_changes: 0,
            run_subrequest,
        }
    }

    pub fn session(&self) -> &Session {
        &self.transaction.session
    }

    pub fn request(&self) -> &Request {
        self.transaction.session.request()
    }

    pub fn request_mut(&mut self) -> &mut Request {
        self.transaction.session.request_mut()
    }

    pub fn log_error(&self, entry: ErrorEntry<'_>) {
        self.session().log_error(entry);
    }

    /// Makes the rules of `route` apply.
    pub fn set_route(&mut self, route: &'a Route) {
        self.route = route;
        let is_subrequest = self.request().is_subrequest;
        self.transaction.session.route =
            if is_subrequest { route.id.unreported() } else { route.id };
    }

    /// Returns a copy of the request, with its headers and variables but without its body.
    pub fn detach(&self) -> Detached {
        Detached {
            client: self.client.clone(),
            listener: self.listener.clone(),
            transaction: self.transaction.for_subrequest(),
            has_passed_auth_request: self.has_passed_auth_request,
            run_subrequest: self.run_subrequest,
        }
    }

    /// Starts the subrequest of `auth_request`, which is a GET.
    pub fn auth_subrequest(&self, target: &InternalTarget) -> SubrequestFuture {
        let mut request = self.detach();
        request.transaction.session.request_mut().is_for_auth_or_mirror = true;
        (self.run_subrequest)(Subrequest { request, target: target.clone(), inclusion: None })
    }

    /// Returns `http` or `https`, as the client has used it. A trusted proxy can say which.
    pub fn original_scheme(&self) -> Scheme {
        let proxies = self.listener.config.trusted_proxies.as_ref();
        let is_trusted =
            proxies.is_some_and(|all| all.contains(self.client.connection.client.ip()));
        let is_https = match self.request().head.headers.get(Header::XForwardedProto) {
            Some(forwarded) if is_trusted => forwarded.eq_ignore_ascii_case(b"https"),
            _ => self.session().connection.tls.is_some(),
        };
        if is_https { Scheme::HTTPS } else { Scheme::HTTP }
    }

    /// Starts a subrequest whose whole, uncompressed body a page can include.
    pub fn include(&self, target: &[u8], inclusion: Inclusion) -> SubrequestFuture {
        let mut request = self.detach();
        let headers = &mut request.transaction.session.request_mut().head.headers;
        headers.remove_if(CONDITIONS.with(Header::AcceptEncoding.kind()), |_| true);
        let target = InternalTarget::Target(Template::literal(&String::from_utf8_lossy(target)));
        (self.run_subrequest)(Subrequest { request, target, inclusion: Some(inclusion) })
    }

    /// Returns the internal redirect to `target`.
    pub fn redirect_to(&mut self, target: &InternalTarget) -> Stop {
        match target {
            InternalTarget::Route(name) => Stop::Redirect(Start::NamedRoute(name.clone())),
            InternalTarget::Status(status) => status.0.into(),
            InternalTarget::Target(target) => {
                let replaced = self.set_target(&self.session().url(target), OldQuery::Drop);
                replaced.map_or_else(Stop::from, |()| Stop::Redirect(Start::Top))
            }
        }
    }

    /// Replaces the path and the query. `target` is percent-encoded, and is checked like a
    /// client's.
    pub fn set_target(&mut self, target: &[u8], old_query: OldQuery) -> Result<(), Failure> {
        let mut parts = target.splitn(2, |&byte| byte == b'?');
        let raw_path = parts.next().unwrap_or_default();
        // A client's text in a rewrite must not lead out of the rewrite's directory, for example
        // into an `internal` route.
        if path::has_parent_segment(raw_path) {
            return Err(Failure::BAD_REQUEST);
        }
        let mut absolute = Cow::from(raw_path);
        if !raw_path.starts_with(b"/") {
            absolute.to_mut().insert(0, b'/');
        }
        let path = self.decode_path(&absolute)?.into_owned();
        let request = self.request_mut();
        let kept = (old_query == OldQuery::Append).then(|| request.query());
        let queries: Vec<_> = parts.chain(kept).filter(|query| !query.is_empty()).collect();
        request.changed_query = Some(queries.join(&b'&'));
        request.changed_path = Some(path);
        request.is_rewritten = true;
        Ok(())
    }

    /// Returns the path and the query as they are now, for an explanation.
    pub fn describe_target(&self) -> String {
        let request = self.request();
        let separator: &[u8] = if request.query().is_empty() { b"" } else { b"?" };
        String::from_utf8_lossy(
            &[&encode_path(request.path()), separator, request.query()].concat(),
        )
        .into_owned()
    }

    /// `error` is the status whose error page has caused the redirect, if one has.
    pub fn explain_internal_redirect(&self, start: &Start, error: Option<StatusCode>) {
        self.session().explain(|explanation| {
            let target = match start {
                Start::Top => self.describe_target(),
                Start::NamedRoute(name) => format!("@{name}"),
            };
            let setting = match error {
                Some(status) => {
                    explanation.setting(&["error_pages"]).entry(Entry::Status(status.as_u16()))
                }
                None => explanation.setting(&["try_files", "files", "php"]),
            };
            explanation.add(
                Stage::Rewrite,
                format!("redirects internally to {target}"),
                Some(setting),
            );
            explanation.leave_route();
        });
    }

    /// Decodes and normalises a path, as the listener's settings say.
    pub fn decode_path<'p>(&self, raw: &'p [u8]) -> Result<Cow<'p, [u8]>, Failure> {
        let config = &self.listener.config;
        if config.refuse_bad_escapes == Some(true) && !path::has_valid_escapes(raw) {
            return Err(Failure::BAD_REQUEST);
        }
        path::decode(raw, config.dot_segments.unwrap_or_default()).ok_or(Failure::BAD_REQUEST)
    }

    /// Turns the request into a GET without a body. A HEAD request stays one.
    pub fn change_method_to_get(&mut self) {
        self.body = RequestBody::default();
        self.transaction.upload = None;
        if self.request().method != Method::HEAD {
            self.request_mut().method = Method::GET;
        }
    }

    /// Returns whether the client's conditional and range headers apply. They refer to the
    /// requested resource, so they do not apply to an error page.
    pub fn allows_conditional_headers(&self) -> bool {
        let status = self.error_page.and_then(|page| page.status);
        !self.request().is_subrequest && status.is_none_or(|status| status == StatusCode::OK)
    }

    /// Counts one more routing of the request, and fails if it goes round in a loop.
    pub fn count_uri_change(&mut self) -> Result<(), Stop> {
        self.uri_changes += 1;
        if self.uri_changes <= MAX_URI_CHANGES {
            return Ok(());
        }
        let path = Escaped(self.request().path());
        let message = format_args!(
            "answered 500: rewrites or internal redirects go round in a loop, and have reached {path}"
        );
        let nginx =
            format_args!("rewrite or internal redirection cycle while processing \"{path}\"");
        self.log_error(ErrorEntry::new(ErrorKind::Internal, &message).nginx(&nginx));
        Err(self.fail_without_page(StatusCode::INTERNAL_SERVER_ERROR))
    }

    /// Fails if a variable or a regex has exceeded its limit. Call this before acting on one.
    pub fn check_evaluation(&mut self) -> Result<(), Stop> {
        let Some(error) = self.session().evaluation_error() else { return Ok(()) };
        self.log_error(ErrorEntry::new(
            ErrorKind::Internal,
            &format_args!("answered 500: {error}"),
        ));
        Err(self.fail_without_page(StatusCode::INTERNAL_SERVER_ERROR))
    }

    /// Returns an error that `error_pages` does not apply to.
    pub fn fail_without_page(&mut self, error: impl Into<Stop>) -> Stop {
        self.error_page = Some(ErrorPageState::default());
        error.into()
    }
}

impl Detached {
    pub fn context<'a>(&'a mut self, timer: &'a Timer) -> RequestContext<'a> {
        let Self { client, listener, transaction, has_passed_auth_request, run_subrequest } = self;
        let context = RequestContext::new(client, listener, transaction, timer, *run_subrequest);
        RequestContext {
            is_internal: true,
            has_passed_auth_request: *has_passed_auth_request,
            ..context
        }
    }
}

impl Stop {
    pub fn with_headers(status: StatusCode, headers: Headers) -> Self {
        Self::Error(Box::new(LocalError { failure: Failure::Status(status), headers }))
    }

    pub fn with_header(status: StatusCode, name: Header, value: impl AsRef<[u8]>) -> Self {
        let mut headers = Headers::default();
        headers.append(name, value);
        Self::with_headers(status, headers)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Error(Box::new(LocalError { failure, headers: Headers::default() }))
    }
}

impl From<StatusCode> for Stop {
    fn from(status: StatusCode) -> Self {
        Failure::Status(status).into()
    }
}

/// The conditional and range headers.
pub const CONDITIONS: Kinds = {
    use Header::{IfMatch, IfModifiedSince, IfNoneMatch, IfRange, IfUnmodifiedSince, Range};
    Kinds::of(&[IfMatch, IfModifiedSince, IfNoneMatch, IfRange, IfUnmodifiedSince, Range])
};

/// The first run, and the ten rewrites or internal redirects that nginx allows.
const MAX_URI_CHANGES: u8 = 11;
