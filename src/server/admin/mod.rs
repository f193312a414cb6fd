//! The admin listener: read-only, and on the control thread, so that a scrape never delays traffic.

mod metrics;
mod page;
mod status;

use std::{convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;

use self::status::Status;
use super::{accept, state::State};
use crate::{
    config::SocketKey,
    net::{
        accept::AcceptQueue,
        listen::{self, BindError},
        stream::Stream,
        unix::SocketFile,
    },
};

pub fn bind(key: &SocketKey) -> Result<(AcceptQueue, Option<SocketFile>), BindError> {
    let (socket, file) = listen::bind_alone(key)?;
    Ok((AcceptQueue::new(socket).map_err(|cause| BindError { key: key.clone(), cause })?, file))
}

pub async fn serve(socket: AcceptQueue, state: Rc<State>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok(stream) = Stream::new(accept::next(&socket).await.socket) else { continue };
        let state = state.clone();
        tokio::task::spawn_local(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(respond(&request, &state)))
            });
            // One request a connection gives each a bounded life, however its client behaves.
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .keep_alive(false)
                .half_close(true);
            let _ = tokio::time::timeout(
                LIFETIME,
                builder.serve_connection(TokioIo::new(stream), service),
            )
            .await;
            drop(slot);
        });
    }
}

fn respond(request: &Request<Incoming>, state: &State) -> Response<String> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut response =
            reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "the admin listener is read-only\n");
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    match request.uri().path() {
        "/healthz" => reply(StatusCode::OK, TEXT, "ok\n"),
        "/readyz" if state.draining.get() => {
            reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n")
        }
        "/readyz" => reply(StatusCode::OK, TEXT, "ready\n"),
        "/metrics" => rendered(prometheus::TEXT_FORMAT, metrics::render(state)),
        "/status" => rendered(
            "application/json",
            serde_json::to_string_pretty(&Status::of(state)).map(|json| json + "\n"),
        ),
        "/" => rendered("text/html; charset=utf-8", page::render(&Status::of(state))),
        _ => reply(StatusCode::NOT_FOUND, TEXT, "try /, /status, /metrics, /healthz or /readyz\n"),
    }
}

fn rendered(
    content_type: &'static str,
    body: Result<String, impl std::error::Error>,
) -> Response<String> {
    match body {
        Ok(body) => reply(StatusCode::OK, content_type, body),
        Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
    }
}

fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<String>,
) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

const TEXT: &str = "text/plain; charset=utf-8";

const MAX_CONNECTIONS: usize = 256;

const HEAD_TIMEOUT: Duration = Duration::from_secs(5);

const LIFETIME: Duration = Duration::from_secs(30);
