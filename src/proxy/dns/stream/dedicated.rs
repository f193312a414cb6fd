//! Relays a message that needs an upstream connection of its own, such as a zone transfer or an
//! UPDATE. The message and its responses pass unchanged, and it is never resent.

use std::{
    future::poll_fn,
    io,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use super::{
    client::StreamClient,
    framed::{Framed, Input},
};
use crate::{
    observe::FailureReason,
    proxy::{
        WorkerListener,
        dns::finish::{AnswerSummary, ForwardedQuery},
    },
    session::{ErrorEntry, ErrorKind},
    upstream::{ActiveGuard, Failover, Pool, PoolId, Unreachable},
    wire::dns::{Message, Transfer, frame},
};

pub struct DedicatedRequest {
    pub listener: Rc<WorkerListener>,
    pub pool: Arc<Pool>,
    pub message: Vec<u8>,
    pub began: Instant,
}

/// An upstream connection that is kept for a client's next such message, so that all of them reach
/// one server in their order.
pub struct DedicatedConnection {
    framed: Framed,
    pool: PoolId,
    active_guard: ActiveGuard,
}

impl DedicatedRequest {
    /// Relays the request, on the `kept` connection if that is still good. Returns the connection
    /// to keep.
    ///
    /// The client's task must poll this after each write, because no waker fires when the client's
    /// buffer drains.
    pub async fn relay(
        self,
        client: Rc<StreamClient>,
        mut kept: Option<DedicatedConnection>,
    ) -> Option<DedicatedConnection> {
        let pool = client.resolved(&self.pool);
        kept.take_if(|connection| !connection.is_usable_for(pool));
        let connected = match kept {
            Some(connection) => Ok(connection),
            None => self.connect(&client, pool).await,
        };
        let began = self.began;
        let unsent = ForwardedQuery::unsent(&self.message, None, began, Some(pool));
        let mut connection = match connected {
            Ok(connection) => connection,
            Err(why) => {
                self.listener.drop_unreachable(Some(client.addresses.client.ip()), pool, &why);
                self.fail(&client, unsent);
                return None;
            }
        };
        let relayed = self.exchange(&client, &mut connection.framed).await;
        let upstream = connection.active_guard.upstream();
        let forwarded = ForwardedQuery { address: Some(&upstream.address), ..unsent };
        match relayed {
            Ok(sent) => {
                upstream.counters.local().answers.count(sent.code);
                client.context(&self.listener, Instant::now()).record(forwarded, Some(sent));
                Some(connection)
            }
            Err(error) => {
                let message = format_args!(
                    "the upstream did not finish its response on a dedicated connection, as for a zone transfer or an UPDATE: {error}"
                );
                let reason = FailureReason::IncompleteResponse;
                let kind = ErrorKind::FailedAttempt(reason);
                let entry =
                    ErrorEntry::new(kind, &message).pool(pool.name()).upstream(&upstream.address);
                client.context(&self.listener, began).log_error(&self.message, entry);
                self.fail(&client, ForwardedQuery { failure: Some(reason), ..forwarded });
                None
            }
        }
    }

    async fn connect(
        &self,
        client: &StreamClient,
        pool: &Pool,
    ) -> Result<DedicatedConnection, Unreachable> {
        let config = &self.listener.config;
        let context = client.context(&self.listener, self.began);
        let hash_key = context.hash_key(pool, &self.message);
        let message = Message::parse(&self.message).ok_or(Unreachable::NoneAvailable)?;
        let session = context.session(message, self.began, None);
        let mut failover =
            Failover::new(pool, &client.addresses, client.local_port, hash_key, &pool.config.retry);
        let (channel, active_guard) =
            failover.connect(config.connect_timeout(&config.rules), &session).await?;
        Ok(DedicatedConnection { framed: Framed::new(channel), pool: pool.id(), active_guard })
    }

    /// Sends the request, and passes on its responses up to the last one.
    async fn exchange(
        &self,
        client: &StreamClient,
        upstream: &mut Framed,
    ) -> io::Result<AnswerSummary> {
        let request = Message::parse(&self.message).ok_or(io::ErrorKind::InvalidInput)?;
        let mut transfer = Transfer::new(request);
        let mut outgoing = Vec::new();
        frame::write(&self.message, &mut outgoing);
        let config = &self.listener.config;
        // A server may need long to prepare a large zone.
        let timeout = if request.is_zone_transfer() {
            config.idle_timeout()
        } else {
            config.response_timeout()
        };
        let mut length = 0;
        loop {
            while let Some(bytes) = upstream.take_message() {
                let response = Message::parse(bytes).filter(|&response| answers(response, request));
                let response = response.ok_or(io::ErrorKind::InvalidData)?;
                client.send(response.bytes());
                length += response.bytes().len();
                if transfer.handle_response(response) {
                    return Ok(AnswerSummary { code: response.response_code(), length });
                }
            }
            poll_fn(
                |_| if client.has_room_for_answers() { Poll::Ready(()) } else { Poll::Pending },
            )
            .await;
            let read = poll_fn(|cx| {
                upstream.write(cx, &mut outgoing)?;
                upstream.poll_read(cx)
            });
            if tokio::time::timeout(timeout, read).await?? == Input::Eof {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    fn fail(&self, client: &StreamClient, forwarded: ForwardedQuery<'_>) {
        if let Some(answer) =
            client.context(&self.listener, Instant::now()).handle_failure(forwarded)
        {
            client.send(&answer);
        }
    }
}

impl DedicatedConnection {
    /// Returns whether the upstream is still one of `pool`, and has neither closed nor sent more.
    fn is_usable_for(&mut self, pool: &Pool) -> bool {
        self.pool == pool.id()
            && pool.keeps_affinity_at(&self.active_guard.upstream().address)
            && !self.framed.has_input()
            && self.framed.poll_read(&mut Context::from_waker(Waker::noop())).is_pending()
    }
}

/// Returns whether `response` has the ID and the question of `request` (RFC 7766, section 7). The
/// ID suffices if either has no question, as the later messages of a zone transfer may not.
fn answers(response: Message<'_>, request: Message<'_>) -> bool {
    let lacks_question = response.question().is_empty() || request.question().is_empty();
    response.id() == request.id() && (lacks_question || response.is_response_to(request))
}
