//! An HTTP/1 client's connection: hyper's server, and the one timer that watches over it.

mod park;
mod respell;
mod socket;

use std::{
    error::Error,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use http::{
    HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH},
};
use http_body::Body;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use self::{
    park::Rest,
    socket::{Signs, Socket},
};
use super::{
    body::{Inflow, ResponseBody, UploadState},
    call::{Call, Phase, Tunnel},
    client::{Client, LINGER},
    exchange, tally,
};
use crate::{
    net::{channel::Channel, relay::Relay},
    proxy::{Exit, door::CLOSING_GRACE, tunnel},
    runtime::Alarm,
};

pub async fn serve(channel: Channel, client: Rc<Client>, exit: &Exit) {
    let (mut guarded, call) = (Guarded(Some(channel)), Rc::new(Call::default()));
    let Some(channel) = &mut guarded.0 else { return };
    let mut rest = Rest::new();
    // Each stage is boxed, so that a parked connection carries room for none.
    let ending = loop {
        match Box::pin(converse(channel, &client, &call, &mut rest)).await {
            Ending::Resting if rest.park(channel, &client).await => {}
            ending => break ending,
        }
    };
    Box::pin(end(guarded, ending, &client, &call, exit)).await;
}

async fn end(mut guarded: Guarded, ending: Ending, client: &Client, call: &Call, exit: &Exit) {
    call.late_upload.take();
    let Some(mut channel) = guarded.0.take_if(|_| !matches!(ending, Ending::CutShort)) else {
        return;
    };

    if let Some(tunnel) = call.tunnel.take() {
        let Tunnel { upstream, idle_timeout, claims: _claims } = *tunnel;
        return tunnel::run(
            &mut Relay::new(channel, upstream),
            tunnel::Talk::Free,
            idle_timeout,
            exit,
        )
        .await;
    }
    if matches!(ending, Ending::SlowHead) {
        tally::unparsed(client, StatusCode::REQUEST_TIMEOUT);
        let _ = tokio::time::timeout(CLOSING_GRACE, channel.write_all(TOO_SLOW)).await;
    }
    let cx = &mut Context::from_waker(Waker::noop());
    let unread =
        call.upload_state() != UploadState::Done || channel.stream().poll_readable(cx).is_ready();
    if unread || channel.is_secure() {
        Box::pin(channel.linger(LINGER)).await;
    }
}

/// Without a length, only a reset tells a cut response from a whole one. So that is how a connection
/// ends unless it is known to have ended well, also when a shutdown drops its task.
struct Guarded(Option<Channel>);

impl Drop for Guarded {
    fn drop(&mut self) {
        if let Some(channel) = &mut self.0 {
            channel.stream().reset_on_close();
        }
    }
}

enum Ending {
    /// Between two requests, with nothing in hyper's buffers.
    Resting,
    Closed,
    SlowHead,
    CutShort,
}

async fn converse(
    channel: &mut Channel,
    client: &Client,
    call: &Rc<Call>,
    rest: &mut Rest,
) -> Ending {
    let signs = Signs::default();
    let service = service_fn(|request| {
        call.enter(Phase::Forwarding);
        signs.head_began.set(None);
        respond(client, call, &signs, request)
    });
    let (mut connection, idle_timeout) = {
        let config = &client.listener.get().config;
        let connection = http1::Builder::new()
            .half_close(true)
            .header_read_timeout(None)
            .max_header_size(config.max_header_size())
            .preserve_header_case(config.preserves_header_case())
            .title_case_headers(config.preserves_header_case())
            .serve_connection(TokioIo::new(Socket::new(channel, call, &signs)), service);
        (connection, config.idle_timeout())
    };

    let mut last_progress = rest.since;
    let mut told_to_close = false;
    let sleep = pin!(tokio::time::sleep(idle_timeout));
    let mut alarm = Alarm::new(sleep);
    let poll = |cx: &mut Context<'_>| loop {
        if let Poll::Ready(result) = Pin::new(&mut connection).poll(cx) {
            if let Some(status) = result.as_ref().err().and_then(status_for_bad_head) {
                tally::unparsed(client, status);
            }
            // To hyper, an upstream's body is the user's.
            let cut_short = result.is_err_and(|error| {
                error.is_user() && !error.source().is_some_and(<dyn Error>::is::<HangUp>)
            });
            return Poll::Ready(if cut_short { Ending::CutShort } else { Ending::Closed });
        }
        if call.progressed.take() {
            last_progress = Instant::now();
        }
        let listener = client.listener.get();
        let config = &listener.config;
        let idle = last_progress
            + match call.phase() {
                Phase::Idle if signs.head_began.get().is_none() => client.patience(config),
                _ => call.read_timeout().unwrap_or(config.idle_timeout()),
            };
        let (deadline, ending) =
            match (call.phase(), client.listener.closing_since(), signs.head_began.get()) {
                (Phase::Forwarding, ..) => return Poll::Pending,
                _ if signs.is_blocked.get() => {
                    (last_progress + config.write_timeout(), Ending::CutShort)
                }
                (Phase::Responding, ..) if signs.ended_late.get() => {
                    (idle.min(last_progress + DESERTED), Ending::CutShort)
                }
                (Phase::Responding, ..) => (idle, Ending::CutShort),
                (Phase::Idle, Some(since), _) if !told_to_close => {
                    ready!(alarm.poll(cx, idle.min(last_progress.max(since) + CLOSING_GRACE)));
                    told_to_close = true;
                    Pin::new(&mut connection).graceful_shutdown();
                    continue;
                }
                (Phase::Idle, ..) if call.upload_state().is_under_way() => {
                    (last_progress + listener.plan.root.body_timeout, Ending::Closed)
                }
                // hyper waits for the rest of a head that has begun.
                (Phase::Idle, Some(since), _) => {
                    (last_progress.max(since) + 2 * CLOSING_GRACE, Ending::SlowHead)
                }
                (Phase::Idle, _, Some(began)) => {
                    (idle.min(began + config.header_timeout()), Ending::SlowHead)
                }
                (Phase::Idle, ..)
                    if signs.is_drained.get() && call.upload_state() == UploadState::Done =>
                {
                    if rest.warmth.is_zero() {
                        return Poll::Ready(Ending::Resting);
                    }
                    (idle.min(last_progress + rest.warmth), Ending::Resting)
                }
                (Phase::Idle, ..) => (idle, Ending::Closed),
            };
        return alarm.poll(cx, deadline).map(|()| ending);
    };
    let ending = client.listener.drive(poll).await;

    rest.since = last_progress;

    let unparsed = connection.into_parts().read_buf;
    // Some clients send an empty line after a body, which begins no request.
    match (&ending, unparsed.trim_ascii()) {
        (Ending::SlowHead, []) => return Ending::Closed,
        (Ending::Resting, []) => return ending,
        _ => rest.has_bytes = true,
    }
    channel.unread(&unparsed);
    ending
}

async fn respond(
    client: &Client,
    call: &Rc<Call>,
    signs: &Signs,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, HangUp> {
    let version = request.version();
    let mut response = exchange::respond(client, call, request.map(Inflow::Http1)).await;
    if call.hangs_up() {
        return Err(HangUp);
    }
    // While bytes wait to be written, the next ones need not be this head.
    if client.listener.get().config.preserves_header_case() && !signs.is_blocked.get() {
        signs.spellings.set(Some(
            call.record.borrow().as_ref().map(|record| record.spellings.take()).unwrap_or_default(),
        ));
    }
    let (status, body) = (response.status(), response.body());
    let abandons_upload =
        call.upload_state() != UploadState::Done && (body.is_ours() || !status.is_success());
    let ends_by_closing = version == Version::HTTP_10
        && !body.is_end_stream()
        && body.size_hint().exact().is_none()
        && !response.headers().contains_key(CONTENT_LENGTH);
    let is_last = abandons_upload
        || ends_by_closing
        || client.refusal.is_some()
        || client.is_spent()
        || client.listener.closing_since().is_some();
    if is_last && status != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        // Given a newer version than the client's, hyper would put `keep-alive` in its place.
        *response.version_mut() = version;
    }
    Ok(response)
}

#[derive(Debug, thiserror::Error)]
#[error("a rule says to close the connection")]
struct HangUp;

/// What hyper has answered by itself, if anything. It does not tell a long target (414) from a large head.
fn status_for_bad_head(error: &hyper::Error) -> Option<StatusCode> {
    let status = if error.is_parse_too_large() {
        StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE
    } else {
        StatusCode::BAD_REQUEST
    };
    (error.is_parse() && !error.is_parse_version_h2()).then_some(status)
}

const TOO_SLOW: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// How long a response may stall once its client has stopped sending in the middle of it. Nearly
/// always that client has left, but nothing can be sent to find out.
const DESERTED: Duration = Duration::from_secs(3);
