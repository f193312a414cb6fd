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
    observe::warn_throttled,
    proxy::{
        WorkerListener,
        dns::finish::{Forwarded, Sent},
    },
    upstream::{ActiveGuard, Failover, Pool, PoolId, Unreachable},
    wire::dns::{Message, Transfer, frame},
};

pub struct ExclusiveRequest {
    pub listener: Rc<WorkerListener>,
    pub pool: Arc<Pool>,
    pub message: Vec<u8>,
    pub began: Instant,
}

/// An upstream connection that is kept for a client's next such message, so that all of them reach
/// one server in their order.
pub struct ExclusiveConnection {
    framed: Framed,
    pool: PoolId,
    active_guard: ActiveGuard,
}

impl ExclusiveRequest {
    /// Relays the request, on the `kept` connection if that is still good. Returns the connection to
    /// keep.
    ///
    /// This must run in the client's task. That has to poll it after each write to the client, since
    /// nothing else tells it of room for more responses.
    pub async fn relay(
        self,
        client: Rc<StreamClient>,
        mut kept: Option<ExclusiveConnection>,
    ) -> Option<ExclusiveConnection> {
        let pool = client.resolved(&self.pool);
        kept.take_if(|connection| !connection.is_usable_for(pool));
        let connected = match kept {
            Some(connection) => Ok(connection),
            None => self.connect(&client, pool).await,
        };
        let began = self.began;
        let unsent = Forwarded {
            query: &self.message,
            removal: None,
            began,
            pool: Some(pool),
            address: None,
        };
        let mut connection = match connected {
            Ok(connection) => connection,
            Err(why) => {
                self.listener.drop_unreachable(pool, &why);
                self.fail(&client, unsent);
                return None;
            }
        };
        let relayed = self.exchange(&client, &mut connection.framed).await;
        let upstream = connection.active_guard.upstream();
        let forwarded = Forwarded { address: Some(&upstream.address), ..unsent };
        match relayed {
            Ok(sent) => {
                upstream.counters.local().answers.count(sent.code);
                client.context(&self.listener, Instant::now()).record(forwarded, Some(sent));
                Some(connection)
            }
            Err(error) => {
                warn_throttled!(listener = %self.listener.name, upstream = %upstream.address, "answered SERVFAIL: the upstream did not finish a zone transfer or another exclusive request: {error}");
                self.fail(&client, forwarded);
                None
            }
        }
    }

    async fn connect(
        &self,
        client: &StreamClient,
        pool: &Pool,
    ) -> Result<ExclusiveConnection, Unreachable> {
        let config = &self.listener.config;
        let hash_key = client.context(&self.listener, self.began).hash_key(pool, &self.message);
        let mut failover = Failover::new(
            pool,
            &client.addresses,
            client.local_port(),
            hash_key,
            &pool.config.retry,
        );
        let (channel, active_guard) =
            failover.connect(config.connect_timeout(&config.rules), |_| {}).await?;
        Ok(ExclusiveConnection { framed: Framed::new(channel), pool: pool.id(), active_guard })
    }

    /// Sends the request, and passes on its responses up to the last one.
    async fn exchange(&self, client: &StreamClient, upstream: &mut Framed) -> io::Result<Sent> {
        let request = Message::parse(&self.message).ok_or(io::ErrorKind::InvalidInput)?;
        let mut transfer = Transfer::new(request);
        let mut outgoing = Vec::new();
        frame::write(&self.message, &mut outgoing);
        let mut length = 0;
        loop {
            while let Some(bytes) = upstream.take_message() {
                let response =
                    Message::parse(bytes).filter(|response| response.id() == request.id());
                let response = response.ok_or(io::ErrorKind::InvalidData)?;
                client.send(response.bytes());
                length += response.bytes().len();
                if transfer.handle_response(response) {
                    return Ok(Sent { code: response.response_code(), length });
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
            if tokio::time::timeout(self.listener.config.idle_timeout(), read).await?? == Input::Eof
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    fn fail(&self, client: &StreamClient, forwarded: Forwarded<'_>) {
        if let Some(answer) =
            client.context(&self.listener, Instant::now()).handle_failure(forwarded)
        {
            client.send(&answer);
        }
    }
}

impl ExclusiveConnection {
    /// Returns whether the upstream is still one of `pool`, and has neither closed nor sent more.
    fn is_usable_for(&mut self, pool: &Pool) -> bool {
        self.pool == pool.id()
            && pool.keeps_affinity_at(&self.active_guard.upstream().address)
            && !self.framed.has_input()
            && self.framed.poll_read(&mut Context::from_waker(Waker::noop())).is_pending()
    }
}
