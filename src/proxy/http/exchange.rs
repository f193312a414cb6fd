//! One request, from its head to the head of its response, in whichever versions of HTTP.

use std::rc::Rc;

use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{CONTENT_TYPE, SET_COOKIE},
    request,
};
use http_body::Body;

use super::{
    body::{Inflow, Recording, ResponseBody, Source, UploadState},
    call::Call,
    client::Client,
    failure::Failure,
    forward::{Answer, Forward},
    headers::{self, Content},
    keys,
    tally::Tally,
    target,
};
use crate::{
    observe::warn_rarely,
    proxy::{Listener, door::Refusal},
    rules::path,
    upstream::{Failover, Pool},
};

/// Always has an answer: the upstream's, or one that says why there is none.
pub async fn respond(
    client: &Client,
    call: &Rc<Call>,
    request: Request<Inflow>,
) -> Response<ResponseBody> {
    let listener = client.listener.get();
    let exchange = Exchange { client, call, listener: &listener };
    let mut tally = Tally::begin(client, call, &request);
    let is_head = request.method() == Method::HEAD;
    let response = exchange.run(request).await.unwrap_or_else(|failure| explain(&failure, is_head));
    tally.answer(response.status());
    response.map(|source| ResponseBody::new(source, tally))
}

struct Exchange<'a> {
    client: &'a Client,
    call: &'a Call,
    listener: &'a Listener,
}

impl<'a> Exchange<'a> {
    async fn run(&self, request: Request<Inflow>) -> Result<Response<Source>, Failure> {
        let Self { client, call, listener } = *self;
        let (mut head, body) = request.into_parts();
        let content = if body.is_end_stream() { Content::None } else { Content::Some };
        let (length, limit) = (
            headers::length(&head.headers),
            listener.config.max_body_size.map_or(u64::MAX, |size| size.0),
        );
        let recording = Recording::new(body, length, limit);
        call.upload.replace(recording.upload());

        let pool = self.route(&mut head)?;
        headers::prepare_request(&mut head, content, &client.origin, &listener.config)?;
        if length.is_some_and(|length| length > limit) {
            return Err(Failure::Refused(StatusCode::PAYLOAD_TOO_LARGE));
        }

        let cookie =
            pool.sticky.as_ref().and_then(|sticky| keys::cookie(&head.headers, &sticky.cookie));
        let slot = pool.slot(client.ends.client, |hash_on| keys::slot(&head, hash_on));
        let failover = Failover::new(pool, &client.ends, client.port, slot).preferring(cookie);
        let answer = Forward { client, call, listener, pool, head: &head, recording: &recording }
            .run(failover)
            .await;
        recording.stop();
        let mut answer = answer.inspect_err(|failure| {
            if !failure.is_clients_fault() {
                warn_rarely!(listener = %listener.name, pool = %pool.name(), "answered {}: {failure}", failure.status().as_u16());
            }
        })?;
        if let Some(sticky) = pool
            .sticky
            .as_ref()
            .filter(|sticky| cookie != Some(sticky.value(answer.member).as_bytes()))
        {
            let secure = if client.origin.is_secure { "; Secure" } else { "" };
            answer
                .response
                .headers_mut()
                .append(SET_COOKIE, headers::displayed(sticky.header(answer.member) + secure));
        }
        self.deliver(answer)
    }

    /// The pool for a request that may be served.
    fn route(&self, head: &mut request::Parts) -> Result<&'a Pool, Failure> {
        let Listener { config, routes, .. } = self.listener;
        if let Some(refusal) = self.client.refusal {
            return Err(Failure::TurnedAway(refusal));
        }
        if !self.listener.admits(self.client.origin.ip) {
            return Err(Failure::Refused(StatusCode::FORBIDDEN));
        }
        target::settle(head)?;
        let path = path::decode(head.uri.path(), config.dot_segments.unwrap_or_default())
            .ok_or(Failure::BAD_REQUEST)?;
        let routed = (!config.routes.is_empty())
            .then(|| routes.for_request(target::host(head), &path))
            .flatten();
        Ok(routed.or(self.listener.own_pool()).ok_or(Failure::Refused(StatusCode::NOT_FOUND))?)
    }

    fn deliver(
        &self,
        Answer { response, link, lease, .. }: Answer<'_>,
    ) -> Result<Response<Source>, Failure> {
        let call = self.call;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            call.tunnel.set(Some(Box::new((link.into_channel().ok_or(Failure::Unasked)?, lease))));
            return Ok(response.map(|_| Source::own(None)));
        }
        // A server that says yes before it has said `100 Continue` may still want the body.
        if let Some(upload) = &*call.upload.borrow()
            && upload.state.get() == UploadState::Held
            && !response.status().is_success()
        {
            upload.state.set(UploadState::Declined);
        }
        let (link, late_upload) = link.split_off_upload(call.upload_state().is_under_way());
        call.late_upload.set(late_upload);
        Ok(response.map(|inflow| Source { inflow, link, lease: Some(lease) }))
    }
}

fn explain(failure: &Failure, is_head: bool) -> Response<Source> {
    let text = match failure {
        Failure::TurnedAway(refusal) if !matches!(refusal, Refusal::Barred) => {
            format!("{}: {refusal}\n", failure.status())
        }
        _ => format!("{}\n", failure.status()),
    };
    let mut response = Response::new(Source::own((!is_head).then(|| text.into())));
    *response.status_mut() = failure.status();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
