//! All the state of one request, from its head until the end of its response.

use std::{
    future::poll_fn,
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::future::LocalBoxFuture;
use http::StatusCode;

use super::{
    body::{Body, RequestBody},
    client::Client,
    error::{Failure, status},
    response::Response,
    trailers::AddedTrailers,
};
use crate::{
    limits::LimitGrants,
    runtime::Timer,
    session::{Request, Session, SessionOutcome},
    wire::http::{ParseError, RequestHead},
};

/// A request is counted and logged by [`Self::report`], or else when this is dropped.
pub struct Transaction {
    /// What variables and logs read: the request, its connection, and the attempts at upstreams.
    pub session: Session,
    pub body: RequestBody,
    /// Set if the head does not tell where the body ends. The request is then refused.
    pub framing_error: Option<ParseError>,
    pub grants: LimitGrants,
    /// Whether `real_ip` has replaced the client's address.
    pub has_real_ip: bool,
    /// Sends the rest of the body to an upstream whose response has already begun.
    pub upload: Option<LocalBoxFuture<'static, ()>>,
    pub trailers: Option<Rc<AddedTrailers>>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unanswered,
    Answered,
    /// It has been counted, or it is a subrequest and so is never counted.
    Finished,
}

impl Transaction {
    #[inline]
    pub fn new(client: &Client, head: RequestHead, body: Result<RequestBody, ParseError>) -> Self {
        client.requests.update(|count| count.saturating_add(1));
        let outcome = SessionOutcome::Http(None);
        let mut session =
            client.listener.get().session(client.connection.clone(), Instant::now(), outcome);
        session.request =
            Some(Box::write(Box::new_uninit(), Request::new(head, client.requests.get())));
        session.record_connection_start(client.began);
        session.counters().open_requests.increment();
        Self {
            session,
            framing_error: body.as_ref().err().copied(),
            body: body.unwrap_or_default(),
            grants: LimitGrants::default(),
            has_real_ip: false,
            upload: None,
            trailers: None,
            state: State::Unanswered,
        }
    }

    /// Returns the state for a subrequest: a copy of the request, without its body.
    pub fn for_subrequest(&self) -> Self {
        Self {
            session: self.session.for_subrequest(),
            body: RequestBody::default(),
            framing_error: None,
            grants: self.grants.for_subrequest(),
            has_real_ip: self.has_real_ip,
            upload: None,
            trailers: None,
            state: State::Finished,
        }
    }

    /// Records the response that the client will get, frees the replay buffer, and releases the
    /// config if the body is long.
    pub fn record_response(&mut self, response: Option<&Response>) {
        let status = response.map_or(NO_RESPONSE, |response| response.head.status);
        self.state = State::Answered;
        self.session.counters().responses.count(status);
        self.session.outcome = SessionOutcome::Http(Some(status));
        self.body.drop_replay_buffer();
        let Some(response) = response else { return };
        if self.session.needs().response_headers {
            self.session.request_mut().response_headers = response.head.headers.clone();
        }
        let is_short = || matches!(response.head.headers.content_length(), Ok(Some(..=SHORT_BODY)));
        if matches!(response.body, Body::Stream(_)) && !is_short() && self.trailers.is_none() {
            self.session.release_config();
        }
    }

    /// Does what the sender of the response has to do whenever that cannot go on.
    pub fn poll_alongside_response(&mut self, cx: &mut Context<'_>) {
        let _ = self.poll_upload(cx);
        if let Some(trailers) = &self.trailers {
            trailers.supply(cx, &self.session);
        }
    }

    /// Continues the upload, if there is one. It must go on whether or not the client reads the
    /// response meanwhile. Returns `Ready` once it has ended.
    pub fn poll_upload(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.upload.take_if(|upload| upload.as_mut().poll(cx).is_ready());
        if self.upload.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Completes an upload that outlasts its response, unless it pauses for the listener's
    /// `body_timeout`.
    pub async fn finish_upload(&mut self, client: &Client, timer: &Timer) {
        let timeout = {
            let config = &client.listener.get().config;
            config.body_timeout(&config.rules)
        };
        let since = Instant::now();
        poll_fn(|cx| match self.poll_upload(cx) {
            Poll::Pending => timer.poll(cx, self.body.last_progress(since) + timeout),
            ended @ Poll::Ready(()) => ended,
        })
        .await;
        self.upload = None;
    }

    /// Ends a request whose response is complete. Calling this before the response's last write
    /// means that a client never sees stale counts.
    pub fn finish(&mut self) {
        self.session.request_mut().is_complete = true;
        self.report();
    }

    /// Counts the request, writes its access log lines, and releases its limits.
    pub fn report(&mut self) {
        let counters = self.session.counters();
        match std::mem::replace(&mut self.state, State::Finished) {
            State::Finished => return,
            State::Unanswered => counters.abandoned.add(1),
            State::Answered => counters.durations.observe(self.session.began.elapsed()),
        }
        counters.open_requests.decrement();
        self.grants.permits.clear();
        self.session.received = self.body.received();
        self.session.report();
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.report();
    }
}

/// Counts and logs a head that was answered without ever becoming a request.
pub fn record_invalid_request(client: &Client, failure: &Failure) {
    let status = failure.status();
    let listener = client.listener.get();
    listener.counters.local().responses.count(status);
    let outcome = SessionOutcome::Http(Some(status));
    let mut session = listener.session(client.connection.clone(), Instant::now(), outcome);
    // No site has this name, so the default site's log gets the line.
    if let Some(site) = listener.router.find_site(b"-", &session) {
        session.route = listener.router.sites[site].route.id;
    }
    failure.log_if_refusal(&session);
}

/// The status that nginx logs for a connection that a rule has closed.
const NO_RESPONSE: StatusCode = status(444);

/// A body up to this size fits into the socket's buffer, so its response ends soon, and need not
/// release the config.
const SHORT_BODY: u64 = 64 << 10;
