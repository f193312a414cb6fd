//! Accepts connections, and starts the proxy for each.

use std::{io, net::SocketAddr, rc::Rc, sync::Arc, time::Duration};

use tokio::net::{TcpListener, TcpStream};

use crate::{
    config::Protocol,
    observe::{ListenerCounters, PerWorker, warn_rarely},
    proxy::{LiveListener, http, tcp},
    runtime::TaskGroup,
};

/// What all the connections of one worker share.
#[derive(Clone, Default)]
pub struct Acceptor {
    connections: Rc<TaskGroup>,
    keep_alive: Rc<http::KeepAlive>,
}

impl Acceptor {
    pub async fn run(self, socket: Rc<TcpListener>, live: Rc<LiveListener>) {
        loop {
            let (stream, peer) = next(&socket).await;
            self.start(stream, peer, &live);
        }
    }

    /// Serves the clients still in the socket's queue, which closing it would reset.
    pub fn close(&self, socket: Rc<TcpListener>, live: &Rc<LiveListener>) {
        let Some(Ok(socket)) = Rc::into_inner(socket).map(TcpListener::into_std) else { return };
        let queued: Vec<_> =
            std::iter::from_fn(|| socket.accept().ok()).take(usize::from(u16::MAX)).collect();
        drop(socket);
        for (stream, peer) in queued {
            if let Ok(stream) =
                stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
            {
                self.start(stream, peer, live);
            }
        }
    }

    pub async fn until_idle(&self) {
        self.connections.until_empty().await;
    }

    fn start(&self, stream: TcpStream, peer: SocketAddr, live: &Rc<LiveListener>) {
        let listener = live.get();
        let open = OpenConnection::count(listener.counters.clone());
        if listener.config.protocol == Protocol::Http {
            let (live, keep_alive) = (live.clone(), self.keep_alive.clone());
            self.connections.spawn(open, move || http::serve(stream, peer.ip(), live, keep_alive));
        } else {
            self.connections.spawn(open, move || tcp::serve(stream, listener));
        }
    }
}

/// The next connection. No error is final: when descriptors run out, clients wait in the queue.
pub async fn next(socket: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match socket.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn_rarely!("cannot accept a connection: {error}");
                tokio::time::sleep(BACK_OFF).await;
            }
        }
    }
}

struct OpenConnection(Arc<PerWorker<ListenerCounters>>);

impl OpenConnection {
    fn count(counters: Arc<PerWorker<ListenerCounters>>) -> Self {
        counters.local().connections.add(1);
        counters.local().open_connections.raise();
        Self(counters)
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.local().open_connections.lower();
    }
}

const BACK_OFF: Duration = Duration::from_millis(50);
