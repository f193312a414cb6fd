//! The admin listener: status, metrics, health endpoints, and draining of upstreams.
//!
//! It accepts on the control thread, and renders large responses on a blocking thread. So a scrape
//! never delays traffic or a health check.

pub mod drain;
mod handler;
mod history;
pub mod log_level;
mod page;
pub mod purge;
pub mod tail;

use std::{
    cell::Cell, collections::HashMap, convert::Infallible, os::unix::fs::MetadataExt, rc::Rc,
    sync::Arc, time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::Socket;
use tokio::{sync::Semaphore, time::Instant};

use self::handler::{Authorization, Handler};
use super::{State, accept};
use crate::{
    config::{self, KeyPath, ListenAddress, Problem, SocketKey, Transport},
    net::{
        accept::AcceptQueue,
        inherited::Inherited,
        listen::{self, BindError},
        stream::Stream,
        unix::SocketFile,
    },
    runtime::{self, SHORT_RESTART_DELAY, Task, TaskGroup, restart_on_panic},
};

#[derive(Default)]
pub struct Admin {
    /// The bound addresses, with port 0 replaced by the port that the kernel chose.
    pub addresses: Vec<ListenAddress>,
    queues: Vec<Rc<AcceptQueue>>,
    files: Vec<SocketFile>,
    tasks: Vec<Task>,
    connections: Rc<TaskGroup>,
}

impl Admin {
    /// Binds the admin sockets. No request is answered until [`Self::serve`] is called.
    /// `handed` has the admin sockets of the process before an upgrade.
    pub fn bind(
        config: Option<&config::Admin>,
        inherited: &Inherited,
        mut handed: HashMap<SocketKey, Socket>,
    ) -> Result<Self, Problem> {
        let mut admin = Self::default();
        for key in config.into_iter().flat_map(config::Admin::sockets) {
            admin
                .add(&key, inherited, handed.remove(&key))
                .map_err(|error| KeyPath::of("admin").key("listen").problem(error.to_string()))?;
        }
        Ok(admin)
    }

    pub fn serve(&mut self, state: &Arc<State>) {
        if self.queues.is_empty() || !self.tasks.is_empty() {
            return;
        }
        let handler = Rc::new(Handler::new(state.clone()));
        self.tasks.push(Task::spawn(handler.clone().keep_history()));
        for (queue, address) in self.queues.iter().cloned().zip(&self.addresses) {
            let authorization =
                if is_private(address) { Authorization::FileMode } else { Authorization::Token };
            let handler = handler.clone();
            let connections = self.connections.clone();
            let accept =
                async move || accept_all(&queue, authorization, &handler, &connections).await;
            self.tasks.push(Task::spawn(restart_on_panic(SHORT_RESTART_DELAY, accept)));
            tracing::info!(listen = %address, "admin is listening");
        }
    }

    /// Stops accepting until [`Self::serve`] is called again, and waits briefly for the requests
    /// that are under way.
    pub async fn pause(&mut self) {
        self.tasks.clear();
        let _ = tokio::time::timeout(PAUSE_TIMEOUT, self.connections.until_empty()).await;
    }

    pub fn sockets(&self) -> impl Iterator<Item = (SocketKey, &AcceptQueue)> {
        self.addresses.iter().zip(&self.queues).map(|(address, queue)| {
            (SocketKey { transport: Transport::Tcp, address: address.clone() }, &**queue)
        })
    }

    pub fn files(&mut self) -> impl Iterator<Item = &mut SocketFile> {
        self.files.iter_mut()
    }

    /// Adds the `handed` socket or the inherited ones for `key`, or binds one if there are none.
    fn add(
        &mut self,
        key: &SocketKey,
        inherited: &Inherited,
        handed: Option<Socket>,
    ) -> Result<(), BindError> {
        let failed = |cause| BindError { key: key.clone(), cause };
        if let Some(socket) = handed {
            if let ListenAddress::Unix(path) = &key.address {
                self.files.push(SocketFile::shared(path));
            }
            return self.add_socket(&key.address, socket).map_err(failed);
        }
        let duplicates: Vec<_> = inherited
            .within(key)
            .map(|(inherited_key, socket)| socket.try_clone().map(|socket| (inherited_key, socket)))
            .collect::<Result<_, _>>()
            .map_err(failed)?;
        if duplicates.is_empty() {
            inherited.refuse_wider_than(key)?;
            let (socket, file) = listen::bind_exclusive(key)?;
            self.files.extend(file);
            return self.add_socket(&key.address, socket).map_err(failed);
        }
        for (inherited_key, socket) in duplicates {
            self.add_socket(&inherited_key.address, socket).map_err(failed)?;
        }
        Ok(())
    }

    fn add_socket(&mut self, address: &ListenAddress, socket: Socket) -> std::io::Result<()> {
        let port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
        self.addresses.push(address.with_port(port));
        self.queues.push(Rc::new(AcceptQueue::new(socket)?));
        Ok(())
    }
}

/// Returns whether `address` is a Unix socket that is not world-writable. An inherited socket may
/// well be world-writable, as systemd's are by default.
fn is_private(address: &ListenAddress) -> bool {
    let ListenAddress::Unix(path) = address else { return false };
    path.as_path().metadata().is_ok_and(|file| file.mode() & libc::S_IWOTH == 0)
}

async fn accept_all(
    queue: &AcceptQueue,
    authorization: Authorization,
    handler: &Rc<Handler>,
    connections: &Rc<TaskGroup>,
) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok(stream) = Stream::new(accept::next(queue).await.socket) else { continue };
        let handler = handler.clone();
        let member = connections.join();
        runtime::spawn(async move {
            let last_progress = Rc::new(Cell::new(Instant::now()));
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(handler.respond(request, authorization, &last_progress).await)
            });
            // Without keep-alive, one timeout can bound the whole connection, however the client
            // behaves. Only a tail renews it, for as long as its client reads.
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .keep_alive(false)
                .half_close(true);
            let connection = builder.serve_connection(TokioIo::new(stream), service);
            let timeout = async {
                while last_progress.get().elapsed() < CONNECTION_TIMEOUT {
                    tokio::time::sleep_until(last_progress.get() + CONNECTION_TIMEOUT).await;
                }
            };
            tokio::select! {
                _ = connection => {}
                () = timeout => {}
            }
            drop(slot);
            drop(member);
        });
    }
}

/// Limits the descriptors and memory that admin clients can take. It applies to each address
/// separately, so that a flood on the TCP port cannot lock an operator out of the Unix socket.
const MAX_CONNECTIONS: usize = 256;

/// How long an upgrade waits for admin requests. Nearly all take milliseconds, and new ones wait
/// meanwhile. A slower one is still answered while the old process drains.
const PAUSE_TIMEOUT: Duration = Duration::from_millis(500);

/// Frees the slot of a client that connects and sends no request. Real clients send theirs at once.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);

/// Frees the slot of a client that does not read its response. A shorter time could cut off a large
/// scrape over a slow link.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
