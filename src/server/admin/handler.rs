//! Routes and answers the requests to the admin listener.

use std::{cell::Cell, collections::BTreeMap, rc::Rc, sync::Arc, time::Instant};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Either;
use hyper::body::Incoming;
use serde::Serialize;
use tokio::sync::Mutex;

use super::{
    drain::{self, DrainAction},
    history::{self, History},
    log_level::{self, LogLevelError, LogLevelStatus},
    page, purge,
    tail::{self, TailBody},
};
use crate::{runtime, server::State};

pub struct Handler {
    state: Arc<State>,
    /// The data for the graphs. Every slow job holds this lock, so together they use at most one
    /// thread.
    history: Arc<Mutex<History>>,
    /// Purges take turns, so that together they use at most one more thread.
    purges: Arc<Mutex<()>>,
}

/// How a client is authorised to make changes, and to see traffic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Authorization {
    /// It came through a private Unix socket, so the file's permissions have already admitted it.
    FileMode,
    /// It has to send the bearer token from `admin.token_file`.
    Token,
}

impl Handler {
    pub fn new(state: Arc<State>) -> Self {
        Self { state, history: Arc::default(), purges: Arc::default() }
    }

    /// Samples the counters for the status page's graphs until the future is dropped.
    pub async fn keep_history(self: Rc<Self>) {
        loop {
            self.run_blocking(|state, history| history.record(&state.status(), Instant::now()))
                .await;
            tokio::time::sleep(history::INTERVAL).await;
        }
    }

    /// A tail sets `last_progress` whenever its client has room for more.
    pub async fn respond(
        &self,
        request: Request<Incoming>,
        authorization: Authorization,
        last_progress: &Rc<Cell<tokio::time::Instant>>,
    ) -> Response<Either<String, TailBody>> {
        if request.uri().path() != "/tail" {
            return self.respond_whole(request, authorization).await.map(Either::Left);
        }
        match self.tail(&request, authorization, last_progress.clone()).await {
            Ok(body) => reply(StatusCode::OK, "application/x-ndjson", Either::Right(body)),
            Err(refusal) => refusal.map(Either::Left),
        }
    }

    /// Starts the body of `GET /tail`, or returns the response that refuses the request.
    async fn tail(
        &self,
        request: &Request<Incoming>,
        authorization: Authorization,
        last_progress: Rc<Cell<tokio::time::Instant>>,
    ) -> Result<TailBody, Response<String>> {
        if request.method() != Method::GET {
            return Err(wrong_method("GET"));
        }
        if let Some(rejection) = self.check_token(request, authorization) {
            return Err(rejection);
        }
        let state = self.state.clone();
        let sent = bearer_token(request).unwrap_or_default().to_vec();
        // A reload that changes the token ends the tails that have the old one.
        let is_authorised = Box::new(move || {
            authorization == Authorization::FileMode
                || state.token.load().as_ref().is_some_and(|token| token.matches(&sent))
        });
        let query = request.uri().query().unwrap_or_default();
        let started = tail::start(&self.state, query, is_authorised, last_progress).await;
        started.map_err(|error| text(error.status(), &error.to_string()))
    }

    /// Answers a request whose response is not streamed.
    async fn respond_whole(
        &self,
        request: Request<Incoming>,
        authorization: Authorization,
    ) -> Response<String> {
        let is_read = [Method::GET, Method::HEAD].contains(request.method());
        // Cheap endpoints return at once. The others give a function to run on a blocking thread.
        let render: fn(&Arc<State>, &mut History) -> Response<String> = match request.uri().path() {
            "/drain" | "/restore" | "/purge" if request.method() != Method::POST => {
                return wrong_method("POST");
            }
            "/drain" => return self.change(&request, authorization, DrainAction::Drain),
            "/restore" => return self.change(&request, authorization, DrainAction::Restore),
            "/purge" => return self.purge(&request, authorization).await,
            "/log-level" if request.method() == Method::POST => {
                return self.set_log_level(&request, authorization);
            }
            _ if !is_read => return wrong_method("GET, HEAD"),
            "/log-level" => return log_level_response(log_level::status()),
            "/healthz" => return self.liveness(),
            "/readyz" => return self.readiness(),
            "/metrics" => |state, _| rendered(prometheus::TEXT_FORMAT, state.metrics()),
            "/status" => |state, _| json(&state.status()),
            "/busiest" => |state, _| busiest(state),
            "/" => |state, history| html(state, history),
            _ => {
                return text(
                    StatusCode::NOT_FOUND,
                    "no such path; try /, /status, /metrics, /healthz or /readyz",
                );
            }
        };
        self.run_blocking(render).await.unwrap_or_else(panicked)
    }

    /// Answers `GET /healthz`.
    fn liveness(&self) -> Response<String> {
        match self.state.watchdog.hung_worker() {
            Some(hang) => text(StatusCode::SERVICE_UNAVAILABLE, &hang),
            None => text(StatusCode::OK, "ok"),
        }
    }

    /// Answers `GET /readyz`.
    fn readiness(&self) -> Response<String> {
        if self.state.is_draining() {
            return text(StatusCode::SERVICE_UNAVAILABLE, "draining");
        }
        match self.state.unchecked_pool() {
            Some(pool) => {
                let reason = format!("the pool `{pool}` waits for its first health checks");
                text(StatusCode::SERVICE_UNAVAILABLE, &reason)
            }
            None => text(StatusCode::OK, "ready"),
        }
    }

    /// Runs `job` on a blocking thread, because rendering thousands of upstreams takes a while.
    /// Returns `None` if it panics.
    async fn run_blocking<T: Send + 'static>(
        &self,
        job: fn(&Arc<State>, &mut History) -> T,
    ) -> Option<T> {
        let state = self.state.clone();
        let mut history = self.history.clone().lock_owned().await;
        runtime::run_blocking(move || job(&state, &mut history)).await
    }

    /// Answers `POST /drain` or `POST /restore`.
    fn change(
        &self,
        request: &Request<Incoming>,
        authorization: Authorization,
        action: DrainAction,
    ) -> Response<String> {
        if let Some(rejection) = self.check_token(request, authorization) {
            return rejection;
        }
        let query = request.uri().query().unwrap_or_default();
        match drain::apply(&self.state.snapshot.load(), action, query) {
            Ok(affected) => json(&affected),
            Err(error) => text(error.status(), &error.to_string()),
        }
    }

    /// Answers `POST /log-level`.
    fn set_log_level(
        &self,
        request: &Request<Incoming>,
        authorization: Authorization,
    ) -> Response<String> {
        self.check_token(request, authorization).unwrap_or_else(|| {
            log_level_response(log_level::change(request.uri().query().unwrap_or_default()))
        })
    }

    /// Answers `POST /purge`.
    async fn purge(
        &self,
        request: &Request<Incoming>,
        authorization: Authorization,
    ) -> Response<String> {
        if let Some(rejection) = self.check_token(request, authorization) {
            return rejection;
        }
        let query = request.uri().query().unwrap_or_default().to_owned();
        let snapshot = self.state.snapshot.load_full();
        let turn = self.purges.clone().lock_owned().await;
        let purge = move || {
            let _turn = turn;
            purge::apply(&snapshot, &query)
        };
        match runtime::run_blocking(purge).await {
            Some(Ok(purged)) => json(&purged),
            Some(Err(error)) => text(error.status(), &error.to_string()),
            None => panicked(),
        }
    }

    /// Returns an error response if `request` needs the configured token, and does not have it.
    fn check_token(
        &self,
        request: &Request<Incoming>,
        authorization: Authorization,
    ) -> Option<Response<String>> {
        if authorization == Authorization::FileMode {
            return None;
        }
        let Some(token) = self.state.token.load_full() else {
            return Some(text(
                StatusCode::FORBIDDEN,
                "this port is read-only; changes and tails need `admin.token_file`, or a Unix socket in `admin.listen`",
            ));
        };
        if bearer_token(request).is_some_and(|sent| token.matches(sent)) {
            return None;
        }
        let mut response = text(
            StatusCode::UNAUTHORIZED,
            "a change or a tail needs the token in `admin.token_file`",
        );
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        Some(response)
    }
}

/// Returns the token of an `Authorization: Bearer` header.
fn bearer_token(request: &Request<Incoming>) -> Option<&[u8]> {
    let value = request.headers().get(header::AUTHORIZATION)?;
    let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token.trim_ascii())
}

fn log_level_response(result: Result<LogLevelStatus, LogLevelError>) -> Response<String> {
    match result {
        Ok(status) => json(&status),
        Err(error) => text(error.status(), &error.to_string()),
    }
}

/// Returns the busiest DNS clients and names, by the name of their listener.
fn busiest(state: &State) -> Response<String> {
    let snapshot = state.snapshot.load();
    let reports = snapshot.listeners.iter().filter_map(|listener| {
        Some((listener.name.as_str(), listener.busiest.as_ref()?.report(Instant::now())))
    });
    let reports: BTreeMap<_, _> = reports.collect();
    if reports.is_empty() {
        return text(StatusCode::NOT_FOUND, "no dns listener has `track_busiest = true`");
    }
    json(&reports)
}

/// Returns the status page.
fn html(state: &State, history: &History) -> Response<String> {
    // The policy is a second defence: even if some text were not escaped, it could not run a script
    // or load anything.
    let nonce = hex::encode(rand::random::<[u8; 16]>());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:"
    );
    let mut response =
        rendered("text/html; charset=utf-8", page::render(&state.status(), history, &nonce));
    if let Ok(policy) = HeaderValue::try_from(policy) {
        response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, policy);
    }
    response
}

fn json(document: &impl Serialize) -> Response<String> {
    rendered("application/json", serde_json::to_string_pretty(document).map(|json| json + "\n"))
}

/// Returns 200 with `body`, or 500 if rendering it failed.
fn rendered(
    content_type: &'static str,
    body: Result<String, impl std::error::Error>,
) -> Response<String> {
    match body {
        Ok(body) => reply(StatusCode::OK, content_type, body),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn panicked() -> Response<String> {
    text(
        StatusCode::INTERNAL_SERVER_ERROR,
        "making the response panicked; this is a bug, and the log has the details",
    )
}

fn wrong_method(allowed: &'static str) -> Response<String> {
    let mut response =
        text(StatusCode::METHOD_NOT_ALLOWED, &format!("this path allows only {allowed}"));
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
    response
}

fn text(status: StatusCode, line: &str) -> Response<String> {
    reply(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn reply<B>(status: StatusCode, content_type: &'static str, body: B) -> Response<B> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let fields = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(fields.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
