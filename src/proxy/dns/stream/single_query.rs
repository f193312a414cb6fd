//! Answers one query that has arrived by another protocol, for DNS over HTTPS.

use std::{future::poll_fn, task::Poll, time::Instant};

use super::{
    StreamForwarders, client::StreamClient, exclusive::ExclusiveRequest, forwarder::Recipient,
};
use crate::{
    config::{Name, ResponseCode},
    proxy::dns::decide::Verdict,
    session::Connection,
    wire::{
        dns::{Message, frame},
        proxy_protocol::AddressPair,
    },
};

pub enum QueryError {
    /// A reload has just removed the listener.
    NoListener,
    /// The listener's `allow` or `deny` excludes the client.
    Denied,
    Malformed,
}

/// Returns the answer of the dns listener with the name `listener`.
pub async fn answer_single_query(
    forwarders: &StreamForwarders,
    listener: &Name,
    connection: Connection,
    addresses: AddressPair,
    message: &[u8],
) -> Result<Vec<u8>, QueryError> {
    let forwarder = forwarders.named(listener).ok_or(QueryError::NoListener)?;
    let listener = forwarder.live.get();
    if !listener.admits(connection.client.ip()) {
        return Err(QueryError::Denied);
    }
    let client = StreamClient::new(&listener, connection, addresses).await;
    let began = Instant::now();
    let context = client.context(&listener, began);
    let forward = match context.decide(message) {
        Verdict::Drop => return Err(QueryError::Malformed),
        Verdict::Answer(answer) => return Ok(answer),
        Verdict::Forward(forward) => forward,
    };
    let query = Message::parse(message).ok_or(QueryError::Malformed)?;
    if query.is_zone_transfer() {
        let answer = query.empty_response(ResponseCode::NOTIMP.0);
        context.record_own_answer(message, &answer);
        return Ok(answer);
    }
    if query.needs_own_connection() {
        let (listener, pool) = (listener.clone(), forward.pool.clone());
        let request = ExclusiveRequest { listener, pool, message: message.to_vec(), began };
        request.relay(client.clone(), None).await;
    } else {
        forwarder.forward(&listener, Recipient::Stream(client.clone()), &forward, began);
        poll_fn(|_| if client.open_queries() == 0 { Poll::Ready(()) } else { Poll::Pending }).await;
    }
    let mut outgoing = client.outgoing.take();
    frame::first_message(&mut outgoing).map(|answer| answer.to_vec()).ok_or(QueryError::Malformed)
}
