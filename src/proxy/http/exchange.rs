//! One request, from its head to the head of its response.

use std::{
    future::poll_fn,
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use http::{
    HeaderValue, Request, Response, Version,
    header::{CONNECTION, CONTENT_TYPE, HOST},
};
use hyper::body::Incoming;

use super::{
    body::{RequestBody, ResponseBody, Source, UploadState},
    client::Client,
    failure::Failure,
    headers,
    link::{Link, Sent},
};
use crate::{
    observe::warn_rarely,
    proxy::Listener,
    runtime::{Alarm, Task},
    upstream::{Failover, Upstream},
};

/// Always has an answer: the upstream's, or one that says why there is none.
pub async fn respond(client: &Rc<Client>, request: Request<Incoming>) -> Response<ResponseBody> {
    let listener = client.listener.get();
    let request = request.map(RequestBody::new);
    let exchange = Exchange { client, listener: &listener };

    client.upload.replace(request.body().upload());

    let mut response = exchange.forward(request).await.unwrap_or_else(|failure| {
        if !failure.is_clients_fault() {
            warn_rarely!(listener = %listener.name, pool = %listener.pool.name(), "answered {}: {failure}", failure.status().as_u16());
        }
        explain(&failure)
    });
    let uploading = client.upload_state() != UploadState::Done;
    let abandoned_upload = uploading && matches!(response.body(), Source::Text(_));
    if abandoned_upload || client.listener.closing_since().is_some() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if let Some(class) =
        listener.counters.local().responses.get(usize::from(response.status().as_u16() / 100 - 1))
    {
        class.add(1);
    }
    response.map(|source| ResponseBody::new(source, client.clone()))
}

fn explain(failure: &Failure) -> Response<Source> {
    let status = failure.status();
    let mut response = Response::new(Source::Text(Some(format!("{status}\n").into())));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

struct Exchange<'a> {
    client: &'a Client,
    listener: &'a Listener,
}

impl Exchange<'_> {
    async fn forward(&self, request: Request<RequestBody>) -> Result<Response<Source>, Failure> {
        let Listener { config, pool, .. } = self.listener;
        let (mut head, body) = request.into_parts();
        let hostless = head.version == Version::HTTP_10
            && head.uri.host().is_none()
            && !head.headers.contains_key(HOST);
        headers::prepare_request(&mut head, &self.client.origin, config.trusted_proxies.as_ref())?;
        let mut request = Request::from_parts(head, body);

        let mut failover = Failover::new(pool, self.client.origin.ip, config.connect_timeout());
        loop {
            let upstream = failover.pick()?;
            if hostless {
                request.headers_mut().insert(HOST, headers::displayed(upstream.address));
            }
            if let Some(mut link) = self.client.keep_alive.take(upstream.address) {
                // The upstream may close an idle connection just as we use it. That is no fault of
                // its own, and the request goes out again on a new one if that is safe.
                let spare = self.spare_copy(&request);
                request = match self.send(&mut link, request, upstream).await? {
                    Ok(response) => return self.accept(response, link, upstream),
                    Err(mut error) => match error.take_message().or(spare) {
                        Some(request) if !error.error().is_parse() => request,
                        _ => return Err(self.broken(error.into_error())),
                    },
                };
            }
            // Boxed, so that every connection does not carry room for the state of dialling.
            let Some(stream) = Box::pin(failover.dial(upstream)).await else { continue };
            let mut link = Box::pin(Link::new(stream, upstream)).await.map_err(Failure::Broken)?;
            return match self.send(&mut link, request, upstream).await? {
                Ok(response) => self.accept(response, link, upstream),
                Err(error) => Err(self.blame(upstream, self.broken(error.into_error()))),
            };
        }
    }

    /// A copy of a request that can do no harm if the upstream gets it twice.
    fn spare_copy(&self, request: &Request<RequestBody>) -> Option<Request<RequestBody>> {
        (self.client.upload.borrow().is_none() && request.method().is_idempotent()).then(|| {
            let mut copy = Request::default();
            *copy.method_mut() = request.method().clone();
            *copy.uri_mut() = request.uri().clone();
            *copy.headers_mut() = request.headers().clone();
            copy
        })
    }

    /// Waits for the head of the response, for as long as the upload moves and the timeout after.
    async fn send(
        &self,
        link: &mut Link,
        request: Request<RequestBody>,
        upstream: &Upstream,
    ) -> Result<Sent, Failure> {
        let started = Instant::now();
        let mut sent = pin!(link.send(request));
        let sleep = pin!(tokio::time::sleep_until((started + self.patience()).into()));
        let mut alarm = Alarm::new(sleep);
        let in_time = poll_fn(|cx| {
            if let Poll::Ready(sent) = sent.as_mut().poll(cx) {
                return Poll::Ready(Some(sent));
            }
            let moved = self
                .client
                .upload
                .borrow()
                .as_ref()
                .map_or(started, |upload| upload.last_progress.get().max(started));
            alarm.poll(cx, moved + self.patience()).map(|()| None)
        });
        in_time.await.ok_or_else(|| match self.client.upload_state() {
            UploadState::WaitingForClient => Failure::StalledUpload,
            _ => self.blame(upstream, Failure::TimedOut),
        })
    }

    fn patience(&self) -> Duration {
        match self.client.upload_state() {
            UploadState::WaitingForClient => self.listener.config.idle_timeout(),
            _ => self.listener.config.response_timeout(),
        }
    }

    fn accept(
        &self,
        response: Response<Incoming>,
        mut link: Box<Link>,
        upstream: &Arc<Upstream>,
    ) -> Result<Response<Source>, Failure> {
        let (mut head, body) = response.into_parts();
        headers::prepare_response(&mut head).map_err(|failure| self.blame(upstream, failure))?;
        upstream.report_success();
        if self.client.upload_state() == UploadState::Done {
            return Ok(Response::from_parts(head, Source::Upstream(body, Some(link))));
        }
        // The upload must go on whether or not the client reads the response meanwhile.
        let keep_alive = self.client.keep_alive.clone();
        self.client.late_upload.set(Some(Task::spawn(async move {
            poll_fn(|cx| link.poll_settled(cx)).await;
            keep_alive.put(link);
        })));
        Ok(Response::from_parts(head, Source::Upstream(body, None)))
    }

    fn broken(&self, error: hyper::Error) -> Failure {
        if self.client.upload_state() == UploadState::Failed {
            Failure::BadUpload
        } else {
            Failure::Broken(error)
        }
    }

    fn blame(&self, upstream: &Upstream, failure: Failure) -> Failure {
        if !failure.is_clients_fault() {
            self.listener.pool.report_failure(upstream, &failure);
        }
        failure
    }
}
