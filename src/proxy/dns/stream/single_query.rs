//! Answers one query that has arrived by another protocol, for DNS over HTTPS.

use std::{future::poll_fn, task::Poll, time::Instant};

use super::{StreamForwarders, client::StreamClient, forwarder::Recipient};
use crate::{
    config::{Name, ResponseCode},
    proxy::dns::decide::Decision,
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
    let port = listener.config.listen.first().first.socket_address().port();
    let client = StreamClient::new(&listener, connection, addresses, port).await;
    let began = Instant::now();
    let context = client.context(&listener, began);
    let forward = match context.decide(message) {
        Decision::Drop => return Err(QueryError::Malformed),
        Decision::Answer(answer) => return Ok(answer),
        Decision::Forward(forward) => forward,
    };
    let query = Message::parse(message).ok_or(QueryError::Malformed)?;
    // Every client of a proxy on this host would pass the default of `allow_zone_operations`.
    if query.needs_own_connection() {
        let answer = query.empty_response(ResponseCode::NOTIMP.0);
        context.record_local_answer(message, &answer);
        return Ok(answer);
    }
    forwarder.forward(&listener, Recipient::Stream(client.clone()), &forward, began);
    poll_fn(|_| if client.open_queries() == 0 { Poll::Ready(()) } else { Poll::Pending }).await;
    let mut outgoing = client.outgoing.take();
    frame::first_message(&mut outgoing).map(|answer| answer.to_vec()).ok_or(QueryError::Malformed)
}
