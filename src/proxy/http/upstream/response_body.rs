//! Accounts for the body of an upstream's response while it is read, in any protocol.

use std::{
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use crate::{
    observe::FailureReason,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame, RequestBody},
        error::TransferError,
    },
    session::{Download, ErrorContext, ErrorEntry, ErrorKind, Session},
    upstream::{ActiveGuard, Upstream},
    wire::http::{Header, NameSet},
};

struct ResponseBody {
    source: Body,
    /// Counts the request as active on its upstream. It is `None` once the body has ended.
    active_guard: Option<ActiveGuard>,
    /// `None` unless a variable or a log reads it.
    download: Option<Rc<Download>>,
    records_trailers: bool,
    request_body: RequestBody,
    error_context: ErrorContext,
}

/// Wraps `source`, and links it to the session's current attempt.
pub fn with_accounting(
    source: Body,
    active_guard: ActiveGuard,
    session: &Session,
    request_body: &RequestBody,
) -> Body {
    let mut download = None;
    session.update_attempt(|attempt, _| {
        download = Some(attempt.download.insert(Rc::default()).clone())
    });
    if let Body::Bytes(bytes) = &source {
        download.inspect(|download| record(download, bytes.len(), true));
        return source;
    }
    let request_body = request_body.clone();
    let error_context = session.error_context();
    Body::stream(ResponseBody {
        source,
        active_guard: Some(active_guard),
        download,
        records_trailers: session.needs().trailers,
        request_body,
        error_context,
    })
}

impl ResponseBody {
    #[cold]
    fn report_failure(&self, upstream: &Upstream, error: &TransferError) {
        let reason = FailureReason::IncompleteResponse;
        let message = format_args!("the response was truncated: {error}");
        upstream.count_failure(reason, &message);
        if let Some(download) = &self.download {
            download.is_truncated.set(true);
        }
        let mut entry = ErrorEntry::new(ErrorKind::FailedAttempt(reason), &message);
        if matches!(error, TransferError::Closed) {
            entry = entry.nginx(&"upstream prematurely closed connection while reading upstream");
        }
        let pool = upstream.pool_name();
        self.error_context.log_error(entry.pool(&pool).upstream(&upstream.address));
    }
}

impl BodyStream for ResponseBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let mut frame = ready!(self.source.poll_frame(cx));
        let length = match &mut frame {
            Some(Ok(Frame::Data(data))) => data.len(),
            Some(Ok(Frame::Trailers(trailers))) => {
                let proxy_auth = [Header::ProxyAuthenticate, Header::ProxyAuthorization];
                trailers.remove_all(&NameSet::hop_by_hop_and(&proxy_auth));
                if self.records_trailers
                    && let Some(download) = &self.download
                {
                    download.trailers.get_or_init(|| trailers.clone());
                }
                0
            }
            Some(Err(error)) => {
                if let Some(active_guard) = &self.active_guard
                    && !self.request_body.has_failed()
                {
                    self.report_failure(active_guard.upstream(), error);
                }
                0
            }
            None => 0,
        };
        let has_ended = length == 0 || self.source.is_end();
        if let Some(download) = &self.download {
            record(download, length, has_ended);
        }
        self.active_guard.take_if(|_| has_ended);
        Poll::Ready(frame)
    }

    fn is_end(&self) -> bool {
        self.source.is_end()
    }
}

fn record(download: &Download, length: usize, has_ended: bool) {
    download.bytes.update(|bytes| bytes + length as u64);
    if has_ended && download.ended.get().is_none() {
        download.ended.set(Some(Instant::now()));
    }
}
