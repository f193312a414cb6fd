//! The task that owns the socket of an [`UpstreamConnection`]: it connects, writes the queries, and
//! reads the replies.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Instant,
};

use tokio::io::AsyncWrite;

use super::{
    connection::UpstreamConnection,
    connection_pool::ConnectionKey,
    forwarder::{Recovery, StreamForwarder},
    framed::{Framed, Input},
};
use crate::runtime::Timer;

pub async fn run(
    forwarder: Rc<StreamForwarder>,
    connection: Rc<UpstreamConnection>,
    key: Option<ConnectionKey>,
) {
    // A server may close a connection at any time, for example after a number of queries. We
    // reconnect only if the last socket got a reply, so this cannot loop without progress.
    while serve_socket(&forwarder, &connection).await == Recovery::Reconnect {
        forwarder.handle_close(&connection, Recovery::Reconnect);
        if connection.queries_in_flight() == 0 {
            break;
        }
    }
    connection.close();
    forwarder.connections.borrow_mut().remove(key, &connection);
    forwarder.handle_close(&connection, Recovery::FailOver);
}

/// Connects, and then serves the connection until its socket ends or is no longer needed.
async fn serve_socket(
    forwarder: &Rc<StreamForwarder>,
    connection: &Rc<UpstreamConnection>,
) -> Recovery {
    let timeout = {
        let config = &forwarder.live.get().config;
        config.connect_timeout(&config.rules)
    };
    let channel = match Box::pin(connection.dial(timeout)).await {
        Ok(channel) => channel,
        Err(error) => {
            let pool = connection.pool.borrow();
            pool.report_dial_error(&connection.upstream, &error);
            let entry = error.log_entry(pool.name(), &connection.upstream.address);
            forwarder.live.get().context.log_error(None, entry);
            return Recovery::FailOver;
        }
    };
    let mut socket =
        Socket { forwarder, connection, framed: Framed::new(channel), has_replied: false };
    let timer = Timer::default();
    let ended = poll_fn(|cx| socket.poll(cx, &timer)).await;
    // Send a TLS close_notify if that is possible without waiting.
    let channel = Pin::new(&mut socket.framed.channel);
    let _ = channel.poll_shutdown(&mut Context::from_waker(Waker::noop()));
    match ended {
        Ok(()) => Recovery::FailOver,
        Err(_) if socket.has_replied => Recovery::Reconnect,
        // A query may be the cause, so this counts against the upstream only once another upstream
        // has answered that query.
        Err(_) => {
            connection.mark_as_aborted();
            Recovery::FailOver
        }
    }
}

struct Socket<'a> {
    forwarder: &'a Rc<StreamForwarder>,
    connection: &'a Rc<UpstreamConnection>,
    framed: Framed,
    /// Whether the upstream has replied to any query on this socket.
    has_replied: bool,
}

impl Socket<'_> {
    /// Returns `Ok` once the connection is no longer needed.
    fn poll(&mut self, cx: &mut Context<'_>, timer: &Timer) -> Poll<io::Result<()>> {
        let listener = self.forwarder.live.get();
        // A write error is reported only after reading, since replies may still be buffered.
        let written = self.framed.write(cx, &mut self.connection.outgoing.borrow_mut());
        self.connection.register_waker(cx);
        let mut now = Instant::now();
        while let Poll::Ready(input) = self.framed.poll_read(cx)? {
            if input == Input::Eof {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            while let Some(reply) = self.framed.take_message() {
                if self.forwarder.handle_reply(&listener, self.connection, reply, now) {
                    self.has_replied = true;
                    self.connection.upstream.report_success();
                }
            }
        }
        written?;
        while let Some(due) = self.connection.handle_time(now, listener.config.response_timeout()) {
            ready!(timer.poll(cx, due));
            now = Instant::now();
        }
        Poll::Ready(Ok(()))
    }
}
