//! The worker threads, and the commands that the control thread sends them.
//!
//! Each worker owns its listening sockets, and runs one task for each of them.

mod intake;
mod quic;

use std::{
    collections::HashSet,
    io,
    num::NonZeroUsize,
    rc::{Rc, Weak},
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::sync::{mpsc, oneshot};

pub use self::intake::{AcceptMode, FlowsBySocket, SocketId};
use self::quic::DrainingSockets;
use super::{
    State,
    accept::Acceptor,
    capabilities::Capabilities,
    dispatch::{Dispatch, ListenersByAddress},
    snapshot::Snapshot,
    sockets::NewSocket,
};
use crate::{
    config::{Protocol, SocketKey},
    net::{accept::AcceptQueue, datagram::Fragments},
    observe,
    proxy::{Listener, LiveListener, WorkerListener, datagram, serve_datagrams},
    runtime::{
        Batching, Reloadable, SHORT_RESTART_DELAY, Task, Thread, restart_on_panic, set_batching,
    },
    session::log_final_suppressed_counts,
};

pub enum Command {
    /// Switch to the latest snapshot, and start serving these new sockets.
    Reload(Vec<(SocketKey, NewSocket)>),
    /// Close these listening sockets. Their connections stay open.
    Close(Vec<SocketKey>),
    /// Stop accepting, and reply once all connections and flows have ended. Tunnels are closed
    /// after being idle for this long.
    Drain(Duration),
    /// Reply with a copy of each listening socket that is being served.
    CopySockets(oneshot::Sender<io::Result<Vec<(SocketKey, socket2::Socket)>>>),
    /// Take only this traffic from now on. The worker puts the flows that it gives up into the
    /// table, and takes the flows of the sockets that it resumes out of it.
    SetAcceptMode(AcceptMode, Arc<Mutex<FlowsBySocket>>),
}

/// A command, and the channel on which the worker reports that it is done.
type QueuedCommand = (Command, oneshot::Sender<()>);

/// The control thread's handle to all workers.
pub struct Workers {
    workers: Vec<(Thread, mpsc::Sender<QueuedCommand>)>,
}

impl Workers {
    pub fn start(
        count: NonZeroUsize,
        capabilities: Capabilities,
        state: &State,
    ) -> io::Result<Self> {
        let start = |index| {
            let (sender, commands) = mpsc::channel(1);
            let snapshot = state.snapshot.clone();
            let watchdog = state.watchdog.clone();
            let thread = Thread::spawn(format!("worker-{index}"), async move || {
                observe::set_worker_index(index);
                // If this fails the worker exits, which ends the process.
                if let Err(error) = capabilities.drop_others() {
                    tracing::error!(
                        "a worker cannot drop its capabilities for `user`: {error}; allow the system call capset"
                    );
                    return;
                }
                let _heartbeat = Task::spawn(watchdog.beat(index));
                Worker::new(snapshot).run(commands).await;
                log_final_suppressed_counts();
            })?;
            Ok((thread, sender))
        };
        Ok(Self { workers: (0..count.get()).map(start).collect::<io::Result<_>>()? })
    }

    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.workers.iter().map(|(thread, _)| thread)
    }

    /// Sends each worker the command that `command` returns for its index, and waits until all have
    /// carried it out.
    pub async fn broadcast(&self, mut command: impl FnMut(usize) -> Command) {
        // Channel errors are ignored here. They mean that the worker is dead, which
        // `until_one_dies` reports.
        let mut replies = Vec::new();
        for (index, (_, sender)) in self.workers.iter().enumerate() {
            let (done, reply) = oneshot::channel();
            let _ = sender.send((command(index), done)).await;
            replies.push(reply);
        }
        for reply in replies {
            let _ = reply.await;
        }
    }

    /// Sends each worker a command that has a reply, and returns the replies.
    pub async fn ask<T>(&self, command: fn(oneshot::Sender<T>) -> Command) -> Vec<T> {
        let mut replies = Vec::new();
        self.broadcast(|_| {
            let (sender, reply) = oneshot::channel();
            replies.push(reply);
            command(sender)
        })
        .await;
        replies.into_iter().filter_map(|mut reply| reply.try_recv().ok()).collect()
    }

    /// Waits until any worker has exited.
    pub async fn until_one_dies(&self) {
        let closings = self.workers.iter().map(|(_, sender)| Box::pin(sender.closed()));
        futures_util::future::select_all(closings).await;
    }

    /// Stops the workers, which closes their remaining connections, and waits for the threads to
    /// exit.
    pub fn stop(self) {
        // Dropping its sender stops a worker. Drop them all first, so that the workers stop in
        // parallel.
        let threads: Vec<_> = self.workers.into_iter().map(|(thread, _)| thread).collect();
        threads.into_iter().for_each(Thread::join);
    }
}

/// The state of one worker thread.
struct Worker {
    snapshot: Arc<ArcSwap<Snapshot>>,
    /// An address has several sockets here if the process before an upgrade had more workers.
    sockets: Vec<(SocketKey, ServedSocket)>,
    intake: AcceptMode,
    /// The TCP sockets that are open, but not served while the intake is [`AcceptMode::Nothing`].
    unserved: Vec<(SocketKey, Socket)>,
    /// Listeners whose socket was closed, but which still have open connections.
    orphans: Vec<Weak<LiveListener>>,
    draining: DrainingSockets,
    acceptor: Acceptor,
    by_address: Rc<ListenersByAddress>,
}

/// A listening socket, its listener, and the task that serves it.
struct ServedSocket {
    socket: Socket,
    live: Rc<LiveListener>,
    task: Task,
}

#[derive(Clone)]
enum Socket {
    Tcp(Rc<AcceptQueue>),
    SharedTcp(Rc<AcceptQueue>),
    Udp(Rc<datagram::Sockets>),
}

impl ServedSocket {
    fn is_quic(&self) -> bool {
        self.socket.is_quic(self.live.get().config.protocol)
    }
}

impl Socket {
    /// Returns whether the socket carries QUIC if its listener has `protocol`.
    fn is_quic(&self, protocol: Protocol) -> bool {
        matches!(self, Self::Udp(_)) && protocol == Protocol::Http
    }
}

impl Worker {
    fn new(snapshot: Arc<ArcSwap<Snapshot>>) -> Self {
        Self {
            snapshot,
            sockets: Vec::new(),
            intake: AcceptMode::Everything,
            unserved: Vec::new(),
            orphans: Vec::new(),
            draining: DrainingSockets::default(),
            acceptor: Acceptor::new(),
            by_address: Rc::default(),
        }
    }

    async fn run(mut self, mut commands: mpsc::Receiver<QueuedCommand>) {
        while let Some((command, done)) = commands.recv().await {
            match command {
                Command::Reload(opened) => self.reload(opened).await,
                Command::Close(keys) => self.close(&keys).await,
                Command::CopySockets(reply) => drop(reply.send(self.copy_sockets())),
                Command::SetAcceptMode(intake, flows) => self.set_accept_mode(intake, &flows).await,
                // The control thread closes the channel when `shutdown.timeout` has passed.
                Command::Drain(idle) => tokio::select! {
                    () = self.drain(idle) => {}
                    _ = commands.recv() => return,
                },
            }
            let _ = done.send(());
        }
    }

    /// Points each socket at its listener in the latest snapshot, and starts serving the new
    /// sockets. A socket whose protocol has changed gets a new task.
    async fn reload(&mut self, opened: Vec<(SocketKey, NewSocket)>) {
        let snapshot = self.snapshot.load_full();
        self.acceptor.reload(&snapshot.listeners);
        set_batching(batching_for(&snapshot.listeners));
        for (key, _) in &opened {
            self.draining.close_overlapping(key).await;
        }
        let mut unserved: Vec<_> =
            opened.into_iter().map(|(key, socket)| (key, Socket::from(socket))).collect();
        unserved.append(&mut self.unserved);
        for (key, served) in std::mem::take(&mut self.sockets) {
            match snapshot.listener_for(&key) {
                Some(listener) if listener.config.protocol != served.live.get().config.protocol => {
                    if served.is_quic() {
                        // This can only fail on a socket that never had the opposite setting.
                        let _ = Fragments::Allowed.apply(&served.socket);
                    }
                    unserved.push((key, self.stop_serving(served).await));
                    continue;
                }
                Some(listener) => served.live.set(WorkerListener::new(listener)),
                // A `Close` command for this socket follows.
                None => {}
            }
            self.sockets.push((key, served));
        }
        for (key, socket) in unserved {
            let Some(listener) = snapshot.listener_for(&key) else { continue };
            if !self.intake.includes(&socket, listener.config.protocol) {
                let Socket::Udp(sockets) = &socket else {
                    self.unserved.push((key, socket));
                    continue;
                };
                sockets.pause();
            }
            self.sockets.push((key, self.serve(socket, listener)));
        }
        self.index_listeners();
        self.update_orphans();
    }

    async fn close(&mut self, keys: &[SocketKey]) {
        let keys: HashSet<_> = keys.iter().collect();
        let closing: Vec<_> = self.sockets.extract_if(.., |(key, _)| keys.contains(key)).collect();
        for (key, served) in closing {
            match &served.socket {
                Socket::Udp(sockets) if served.is_quic() => {
                    self.draining.add(key, sockets, &served.live, served.task)
                }
                _ => self.close_socket(served).await,
            }
        }
        self.index_listeners();
        self.update_orphans();
    }

    /// Closes the TCP listening sockets, and waits for all traffic to end. UDP sockets stay open
    /// meanwhile, because the last replies are sent through them.
    async fn drain(&mut self, idle: Duration) {
        let mut udp_tasks = Vec::new();
        self.unserved.clear();
        for (_, served) in std::mem::take(&mut self.sockets) {
            served.live.close();
            match served.socket {
                Socket::Tcp(_) | Socket::SharedTcp(_) => self.close_socket(served).await,
                Socket::Udp(_) => udp_tasks.push(served.task),
            }
        }
        for live in self.orphans.iter().filter_map(Weak::upgrade) {
            live.close();
        }
        self.acceptor.until_idle(idle).await;
        for task in udp_tasks {
            task.finished().await;
        }
    }

    /// Spawns the task that accepts connections or receives datagrams on `socket`.
    fn serve(&self, socket: Socket, listener: &Arc<Listener>) -> ServedSocket {
        let live = Reloadable::new(WorkerListener::new(listener));
        let dispatch = self.dispatch(&socket, &live);
        let acceptor = self.acceptor.clone();
        let task_socket = socket.clone();
        let task_listener = live.clone();
        let serve = async move || match &task_socket {
            Socket::Tcp(queue) | Socket::SharedTcp(queue) => acceptor.run(queue, &dispatch).await,
            #[cfg(feature = "http3")]
            Socket::Udp(sockets) if task_listener.get().config.protocol == Protocol::Http => {
                acceptor.run_quic(sockets.clone(), task_listener.clone()).await
            }
            Socket::Udp(sockets) => serve_datagrams(sockets.clone(), task_listener.clone()).await,
        };
        let task = Task::spawn(restart_on_panic(SHORT_RESTART_DELAY, serve));
        ServedSocket { socket, live, task }
    }

    /// Stops a socket's task, and returns the socket still open. Its listener becomes an orphan.
    async fn stop_serving(&mut self, ServedSocket { socket, live, task }: ServedSocket) -> Socket {
        task.stop().await;
        self.orphans.push(Rc::downgrade(&live));
        socket
    }

    async fn close_socket(&mut self, served: ServedSocket) {
        let dispatch = self.dispatch(&served.socket, &served.live);
        // Keep the listener alive until the connections in the backlog have been passed to it.
        let _live = served.live.clone();
        if let Socket::Tcp(queue) | Socket::SharedTcp(queue) = self.stop_serving(served).await {
            self.acceptor.close(queue, &dispatch);
        }
    }

    fn dispatch(&self, socket: &Socket, live: &Rc<LiveListener>) -> Dispatch {
        match socket {
            Socket::SharedTcp(_) => Dispatch::ByAddress(self.by_address.clone()),
            Socket::Tcp(_) | Socket::Udp(_) => Dispatch::Listener(live.clone()),
        }
    }

    /// Rebuilds the table that shared sockets dispatch by.
    fn index_listeners(&self) {
        let mut by_address = self.by_address.borrow_mut();
        by_address.clear();
        if self.sockets.iter().any(|(_, served)| matches!(served.socket, Socket::SharedTcp(_))) {
            let sockets = self.sockets.iter();
            by_address
                .extend(sockets.map(|(key, served)| (key.clone(), Rc::downgrade(&served.live))));
        }
    }

    /// Updates the connections that have outlived their listening socket. If their listener has
    /// only moved to another address, they use its new config. If it is gone, they are drained.
    fn update_orphans(&mut self) {
        let snapshot = self.snapshot.load();
        self.orphans.retain(|orphan| {
            let Some(live) = orphan.upgrade() else { return false };
            let old = live.get();
            let moved = snapshot
                .listener_named(&old.name)
                .filter(|new| new.config.protocol == old.config.protocol);
            match moved {
                Some(listener) => live.set(WorkerListener::new(listener)),
                None => live.close(),
            }
            moved.is_some()
        });
        self.acceptor.resume_closing();
    }
}

/// A wait for a batch delays all of a worker's listeners. It saves nothing for TCP and HTTP, and any
/// delay becomes an error in an NTP client's clock.
fn batching_for(listeners: &[Arc<Listener>]) -> Batching {
    let gains = |listener: &Arc<Listener>| {
        matches!(listener.config.protocol, Protocol::Udp | Protocol::Dns)
    };
    if listeners.iter().all(gains) { Batching::WhenBusy } else { Batching::Never }
}

impl From<NewSocket> for Socket {
    fn from(opened: NewSocket) -> Self {
        match opened {
            NewSocket::Tcp(socket) => Self::Tcp(Rc::new(socket)),
            NewSocket::SharedTcp(socket) => Self::SharedTcp(Rc::new(socket)),
            NewSocket::Udp(sockets) => Self::Udp(Rc::new(sockets)),
        }
    }
}
