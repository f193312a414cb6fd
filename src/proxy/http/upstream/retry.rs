//! Gets one request answered: picks its upstreams, and decides when it may go to another.
//!
//! A request that no upstream has processed may go anywhere. One that may have been processed goes
//! out again only if it is idempotent and its body is still at hand.

use std::{
    cell::OnceCell,
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::Poll,
    time::{Duration, Instant},
};

use http::StatusCode;

use super::{
    connection::Connection,
    destination::Destination,
    keep_alive::ConnectionCache,
    limits::{KeepAliveLimits, Retriable},
    login::Identity,
    message::{Delivery, UpstreamRequest, UpstreamResponse},
};
use crate::{
    config::{LogLevel, Retry, UpstreamProtocol},
    net::dial::DialError,
    observe::{FailureReason, Severity},
    proxy::http::{
        body::UploadState,
        error::{Failure, TransferError},
    },
    router::Proxy,
    runtime::Timer,
    session::{ErrorEntry, ErrorKind, Session},
    upstream::{ActiveGuard, Failover, Fallback, Member, Pick, Pool},
    wire::http::{Header, ResponseHead, encode::Case},
};

/// One request on its way to a pool.
pub struct Forward<'a, 'p> {
    pub request: &'a UpstreamRequest<'a>,
    pub session: &'a Session,
    pub settings: &'a Proxy,
    pub pool: &'p Pool,
    pub connections: Connections<'a>,
    pub case: Case,
    pub timer: &'a Timer,
}

/// The kept connections that a request may use.
#[derive(Clone, Copy)]
pub struct Connections<'a> {
    pub shared: &'a Rc<ConnectionCache>,
    pub private: &'a OnceCell<Rc<ConnectionCache>>,
}

/// The response that the client is to get, and where it came from.
pub struct FinalResponse<'p> {
    pub response: UpstreamResponse,
    pub member: &'p Member,
    pub active_guard: ActiveGuard,
    pub holds_login: bool,
}

/// The result of one attempt.
enum Attempt<'p> {
    Final(Result<FinalResponse<'p>, Failure>),
    /// The client gets this, unless another upstream does better.
    Retriable(Result<FinalResponse<'p>, Failure>),
    /// The upstream took a connection, but not the request.
    Unprocessed(Failure),
    NotConnected,
}

impl<'p> Forward<'_, 'p> {
    pub async fn run(&self, failover: &mut Failover<'p>) -> Result<FinalResponse<'p>, Failure> {
        // An HTTP/2 upstream can hand back any request unprocessed, as it does when it shuts down.
        if self.may_repeat() || self.protocol() == UpstreamProtocol::Http2 {
            self.request.body.keep_for_retry();
        }
        self.pool.count_request(self.retry());
        self.session.restart_attempts();
        let mut attempts = 1;
        let mut is_retry = false;
        let mut last_result = None;
        loop {
            // A retry skips upstreams that are down, because there is already a result to return.
            let fallback = if attempts == 1 { Fallback::AllowDown } else { Fallback::AvoidDown };
            let pick = match failover.pick(fallback) {
                Ok(pick) => pick,
                Err(why) => {
                    let result = last_result.map_or(Err(why.into()), |last: Box<_>| *last);
                    if result.is_err() && failover.skipped_down_upstreams() {
                        self.session.begin_attempt(self.pool.name(), None);
                        self.record_failure(StatusCode::BAD_GATEWAY);
                    }
                    return result;
                }
            };
            if std::mem::take(&mut is_retry) {
                self.pool.count_retry();
                self.session.counters().retries.add(1);
            }
            match self.attempt(failover, pick).await {
                Attempt::Retriable(result) if self.may_retry(attempts) => {
                    attempts += 1;
                    is_retry = true;
                    last_result = Some(Box::new(result));
                }
                Attempt::Final(result) | Attempt::Retriable(result) => return result,
                Attempt::Unprocessed(failure) => {
                    last_result.get_or_insert_with(|| Box::new(Err(failure)));
                }
                Attempt::NotConnected => {
                    let is_timeout = matches!(failover.last_error(), Some(DialError::TimedOut));
                    self.record_failure(if is_timeout {
                        StatusCode::GATEWAY_TIMEOUT
                    } else {
                        StatusCode::BAD_GATEWAY
                    });
                    if !(self.retry().retries_errors() || (is_timeout && self.retry().timeouts)) {
                        return Err(failover.take_error().into());
                    }
                }
            }
        }
    }

    /// Sends the request to one upstream. If a kept connection turns out to be closed, a new one is
    /// tried.
    async fn attempt(&self, failover: &mut Failover<'p>, pick: Pick<'p>) -> Attempt<'p> {
        let Pick { member, active_guard } = pick;
        let destination = Destination {
            pool: self.pool.id(),
            fingerprint: member.fingerprint,
            port: self.pool.port_for(self.session.connection.local.port()),
            protocol: self.protocol(),
            identity: Identity::after(self.request),
        };
        self.session.begin_attempt(self.pool.name(), Some(&member.upstream.address));
        let mut kept = self.kept_connection(destination, member);
        let mut tries_left = TRIES_PER_UPSTREAM;
        loop {
            let is_reused = kept.is_some();
            if !is_reused {
                // This is boxed to keep the future small, since most requests find a kept
                // connection.
                kept = Box::pin(self.connect(failover, destination, member)).await;
            }
            let Some(connection) = kept.take() else {
                if let Some(error) = failover.last_error() {
                    self.log_failure(error.log_entry(self.pool.name(), &member.upstream.address));
                }
                return Attempt::NotConnected;
            };
            let holds_login = connection.holds_login();
            let (failure, delivery) = match self.send(connection, member).await {
                Ok(response) => {
                    return self.classify_response(FinalResponse {
                        response,
                        member,
                        active_guard,
                        holds_login,
                    });
                }
                Err(error) => error,
            };
            tries_left -= 1;
            let is_unprocessed = delivery == Delivery::Unprocessed;
            // An upstream may close a connection just as we use it. That is no fault of its own.
            let is_stale = match delivery {
                Delivery::Unprocessed => {
                    !matches!(failure, Failure::InvalidResponse(TransferError::Refused))
                }
                Delivery::ConnectionLost => is_reused,
                Delivery::Failed => false,
            };
            let may_repeat =
                self.request.body.is_replayable() && (is_unprocessed || self.may_repeat());
            if failure.is_clients_fault() {
                return Attempt::Final(Err(failure));
            }
            if is_stale && may_repeat && tries_left > 0 {
                let message = format_args!("sending the request on a new connection: {failure}");
                let entry =
                    ErrorEntry::new(ErrorKind::StaleConnection, &message).pool(self.pool.name());
                self.session.log_error(entry.upstream(&member.upstream.address));
                continue;
            }
            self.log_bad_response(member, &failure);
            if (is_stale && !may_repeat) || self.is_downgraded() {
                return Attempt::Final(Err(failure));
            }

            self.record_failure(failure.status());
            self.pool.report_failure(&member.upstream, failure.reason(), &failure);
            return match failure {
                _ if is_unprocessed && may_repeat => Attempt::Unprocessed(failure),
                Failure::TimedOut if self.retry().timeouts => Attempt::Retriable(Err(failure)),
                Failure::InvalidResponse(_) if self.retry().retries_errors() => {
                    Attempt::Retriable(Err(failure))
                }
                _ => Attempt::Final(Err(failure)),
            };
        }
    }

    /// Returns the connection on which the client has logged in, or else an idle one.
    fn kept_connection(&self, destination: Destination, member: &Member) -> Option<Connection> {
        let is_replayable = self.may_repeat() && self.request.body.is_empty();
        let retriable = if is_replayable { Retriable::Yes } else { Retriable::No };
        let take = |kept: &ConnectionCache, identity| {
            kept.take(&Destination { identity, ..destination }, self.limits(identity), retriable)
        };
        let private = self.connections.private.get();
        if let Some(connection) = private.and_then(|kept| take(kept, Identity::LoggedIn)) {
            return Some(connection);
        }
        let anonymous = || take(self.keep_alive(Identity::Anonymous), Identity::Anonymous);
        match (destination.identity, destination.protocol) {
            (Identity::Anonymous, _) => anonymous(),
            // Other clients may have streams on a kept connection.
            (Identity::LoggedIn, UpstreamProtocol::Http2) => None,
            (Identity::LoggedIn, _) => {
                let mut connection = anonymous()?;
                let limits = self.limits(Identity::LoggedIn);
                self.keep_alive(Identity::LoggedIn).adopt(
                    &mut connection,
                    destination,
                    limits,
                    member,
                );
                Some(connection)
            }
        }
    }

    /// Returns a new connection, or `None` if `member` cannot be reached.
    async fn connect(
        &self,
        failover: &mut Failover<'p>,
        destination: Destination,
        member: &'p Member,
    ) -> Option<Connection> {
        let Destination { identity, protocol, .. } = destination;
        let open = |failover: &Failover<'p>| {
            let dial =
                failover.dial(member, protocol.http_version().filter(|_| !self.is_downgraded()));
            self.keep_alive(identity).open(destination, self.limits(identity), member, dial)
        };
        // This repeats only if an HTTP/2 handshake has succeeded, and earlier requests have taken
        // its streams. The upstream is not to blame for that, so each round gets the whole timeout.
        loop {
            if let Some(opened) =
                failover.attempt(member, self.settings.connect_timeout, open).await?
            {
                return Some(opened);
            }
        }
    }

    /// Returns where connections are kept. One that has a login, or that began with a PROXY header,
    /// speaks for this client and can serve no other.
    fn keep_alive(&self, identity: Identity) -> &Rc<ConnectionCache> {
        if identity == Identity::LoggedIn || self.pool.dialler.proxy_protocol.is_some() {
            self.connections.private.get_or_init(Rc::default)
        } else {
            self.connections.shared
        }
    }

    fn limits(&self, identity: Identity) -> KeepAliveLimits {
        KeepAliveLimits::of(&self.pool.config, identity, self.request.max_response_head_size)
    }

    /// Waits for the head of the response. The timeout starts again whenever the upload moves.
    async fn send(
        &self,
        connection: Connection,
        member: &Member,
    ) -> Result<UpstreamResponse, (Failure, Delivery)> {
        self.session.update_attempt(|attempt, time| {
            attempt.connect_time = Some(time);
            attempt.sent = self.request.encoded_size() as u64;
        });
        let body = &self.request.body;
        let liveness = connection.liveness();
        let lacks_settings = || liveness.as_ref().is_some_and(|own| !own.has_settings.get());
        let started = Instant::now();
        let spans = self.session.start_attempt_span();
        let traced =
            spans.and_then(|(request, attempt)| self.request.with_parent_span(request, attempt));
        let request = traced.as_deref().unwrap_or(self.request);
        let mut sent = pin!(connection.send(request, member, self.case));
        let sent = poll_fn(|cx| match sent.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => {
                let timeout = match body.state() {
                    UploadState::WaitingForClient => self.settings.body_timeout,
                    _ if lacks_settings() => {
                        self.settings.connect_timeout.min(self.settings.response_timeout)
                    }
                    _ => self.settings.response_timeout,
                };
                self.timer.poll(cx, body.last_progress(started) + timeout).map(|()| None)
            }
        });
        let sent = sent.await;
        let waited = body.last_progress(started).elapsed();
        let error = match sent {
            Some(Ok(response)) => {
                member.upstream.report_latency(waited);
                return Ok(response);
            }
            Some(Err(error)) => Some(error),
            None => None,
        };
        let failure = match (body.state(), error) {
            (UploadState::Failed, _) => Failure::BAD_REQUEST,
            (UploadState::TooLarge, _) => Failure::TooLarge,
            (UploadState::WaitingForClient, error)
                if error.is_none() || waited > STALLED_UPLOAD =>
            {
                Failure::Status(StatusCode::REQUEST_TIMEOUT)
            }
            (_, Some(error)) => {
                return Err((Failure::InvalidResponse(error.cause), error.delivery));
            }
            (_, None) => {
                // The connection may be dead, so it gets no new requests.
                liveness.as_ref().inspect(|liveness| liveness.retire());
                if lacks_settings() && waited < self.settings.response_timeout {
                    Failure::InvalidResponse(TransferError::NoSettings)
                } else {
                    Failure::TimedOut
                }
            }
        };
        Err((failure, Delivery::Failed))
    }

    /// Reports a response to the passive health check, and decides whether it is worth a retry.
    fn classify_response(&self, accepted: FinalResponse<'p>) -> Attempt<'p> {
        let upstream = &accepted.member.upstream;
        let head = &accepted.response.head;
        self.session.update_attempt(|attempt, time| {
            attempt.header_time = Some(time);
            attempt.status = Some(head.status);
            attempt.head_received = head.size as u64;
        });
        if head.status.is_informational() && !self.is_requested_upgrade(head) {
            let failure = Failure::InvalidResponse(TransferError::UnrequestedUpgrade);
            self.log_bad_response(accepted.member, &failure);
            self.pool.report_failure(upstream, failure.reason(), &failure);
            return Attempt::Retriable(Err(failure));
        }
        upstream.counters.local().responses.count(head.status);
        let is_failure = self.pool.config.passive.is_failure(head.status);
        // This response is kept as a fallback, so the client's upload must have ended.
        let is_retriable = self.retry().retries_status(head.status)
            && self.request.body.state() == UploadState::Received;
        if is_failure || is_retriable {
            self.log_error_status(accepted.member, head.status);
        }
        if is_failure {
            let cause = format_args!("status {}", head.status.as_u16());
            self.pool.report_failure(upstream, FailureReason::ErrorStatus, &cause);
        } else {
            upstream.report_success();
        }

        if is_retriable {
            let mut accepted = accepted;
            accepted.response.upload = None;
            return Attempt::Retriable(Ok(accepted));
        }
        Attempt::Final(Ok(accepted))
    }

    fn is_requested_upgrade(&self, head: &ResponseHead) -> bool {
        let Some(requested) = &self.request.upgrade else { return false };
        let is_requested = |protocol: &[u8]| {
            let mut requested = requested.split(|&byte| byte == b',');
            requested.any(|other| other.trim_ascii().eq_ignore_ascii_case(protocol))
        };
        let mut protocols = head.headers.tokens(Header::Upgrade).peekable();
        protocols.peek().is_some() && protocols.all(is_requested)
    }

    fn may_retry(&self, attempts: u32) -> bool {
        attempts < self.retry().attempts()
            && self.may_repeat()
            && self.request.body.is_replayable()
            && self.pool.can_afford_retry(self.retry())
    }

    /// Returns whether the request may go out again after an upstream has processed it.
    fn may_repeat(&self) -> bool {
        self.request.method.is_idempotent() || self.retry().any_method
    }

    fn retry(&self) -> &Retry {
        self.settings.retry(self.pool)
    }

    #[cold]
    fn log_bad_response(&self, member: &Member, failure: &Failure) {
        let entry =
            ErrorEntry::new(ErrorKind::FailedAttempt(failure.reason()), failure).nginx(failure);
        self.log_failure(entry.upstream(&member.upstream.address));
    }

    #[cold]
    fn log_error_status(&self, member: &Member, status: StatusCode) {
        let message = format_args!("the upstream answered {}", status.as_u16());
        let entry = ErrorEntry::new(ErrorKind::FailedAttempt(FailureReason::ErrorStatus), &message);
        // nginx has no line for this at its default level.
        let severity = Severity::from(LogLevel::Warn);
        self.log_failure(entry.severity(severity).upstream(&member.upstream.address));
    }

    #[cold]
    fn log_failure(&self, entry: ErrorEntry<'_>) {
        let scheme = match (self.protocol(), &self.pool.dialler.tls) {
            (UpstreamProtocol::Fastcgi, _) => "fastcgi",
            (UpstreamProtocol::Uwsgi, _) => "uwsgi",
            (UpstreamProtocol::Scgi, _) => "scgi",
            (UpstreamProtocol::Http1 | UpstreamProtocol::Http2, Some(_)) => "https",
            (UpstreamProtocol::Http1 | UpstreamProtocol::Http2, None) => "http",
        };
        let target = if self.request.cgi.is_some() { &[] } else { &self.request.target[..] };
        self.session.fail_attempt(entry.pool(self.pool.name()).upstream_url(scheme, target));
    }

    fn record_failure(&self, status: StatusCode) {
        self.session.update_attempt(|attempt, time| {
            attempt.status = Some(status);
            attempt.response_time = Some(time);
        });
    }

    /// Returns the pool's protocol, except for an upgrade to an HTTP/2 pool, which needs HTTP/1.1.
    fn protocol(&self) -> UpstreamProtocol {
        match self.request.upgrade {
            Some(_) if self.request.cgi.is_none() => UpstreamProtocol::Http1,
            _ => self.pool.config.protocol.unwrap_or_default(),
        }
    }

    /// Returns whether the request goes out in a version that the upstream need not speak.
    fn is_downgraded(&self) -> bool {
        self.protocol() != self.pool.config.protocol.unwrap_or_default()
    }
}

/// A kept connection, a new one, and one more in case an HTTP/2 upstream was shutting the new one
/// down.
const TRIES_PER_UPSTREAM: u32 = 3;

/// If an upstream gives up on an upload that has stood still this long, the client is to blame.
const STALLED_UPLOAD: Duration = Duration::from_secs(1);
