//! Takes a made-up request through the pipeline, for `evenkeel explain`.

use std::{
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use super::{
    body::{Body, BodyStream, PolledFrame, RequestBody},
    client::{Client, WorkerState},
    feedback::Feedback,
    handlers::explain::explain_response,
    pipeline,
    transaction::Transaction,
};
use crate::{
    proxy::{LiveListener, WorkerDrain, WorkerListener, accept::Rejection},
    runtime::Timer,
    session::Connection,
    wire::{http::RequestHead, proxy_protocol::AddressPair},
};

/// The body of a made-up request.
struct PlaceholderBody;

impl BodyStream for PlaceholderBody {
    fn poll_frame(&mut self, _: &mut Context<'_>) -> PolledFrame {
        Poll::Ready(None)
    }

    fn is_end(&self) -> bool {
        false
    }
}

/// `listener` must be one that is [explained](WorkerListener::explained).
pub async fn explain(listener: WorkerListener, connection: Connection, head: RequestHead) {
    let lacks_tls = listener.config.tls.is_some() && connection.tls.is_none();
    let addresses = AddressPair { client: connection.client, listener: connection.local };
    let worker = WorkerState::new(WorkerDrain::new(Duration::ZERO), Rc::default());
    let rejection = lacks_tls.then_some(Rejection::NotTls);
    let client =
        Rc::new(Client::new(connection, addresses, rejection, LiveListener::new(listener), worker));
    // The body is never read, but its length counts for `max_body_size`.
    let body = head.headers.content_length().map(|length| match length {
        None | Some(0) => RequestBody::default(),
        length => RequestBody::new(Body::stream(PlaceholderBody), length),
    });
    let mut transaction = Transaction::new(&client, head, body);
    let response =
        pipeline::run(&client, &mut transaction, &Timer::default(), &Feedback::default()).await;
    if let Some(response) = response {
        explain_response(&transaction.session, &response.head);
    }
}
