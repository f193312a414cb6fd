//! Starts the fast path, and runs the thread that reads its events and computes its tables.

use std::{future::poll_fn, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    FastListener, FastPath, ListenerInputs, Obstacle,
    events::RingState,
    host::{self, StartError},
    layout::Protocol,
    lock,
    program::Program,
};
use crate::{
    config::InterfaceName,
    runtime::Thread,
    sys::{BpfMap, RegisteredFd},
};

/// The server's handle to the fast path.
pub enum Runner {
    /// The config names no interface.
    Off,
    /// The program could not be started, for this reason.
    Failed(Arc<str>),
    Running(Box<Running>),
}

/// Dropping this detaches the program, and ends the thread.
pub struct Running {
    path: Arc<FastPath>,
    listeners: watch::Sender<Vec<Arc<FastListener>>>,
    _program: Program,
}

impl Runner {
    /// Attaches the program to `interfaces`. A failure is logged, and leaves all traffic on sockets.
    /// The new thread first calls `drop_capabilities`.
    pub fn start(
        interfaces: &[InterfaceName],
        drop_capabilities: impl FnOnce() + Send + 'static,
    ) -> Self {
        if interfaces.is_empty() {
            return Self::Off;
        }
        match Running::start(interfaces, drop_capabilities) {
            Ok(running) => {
                let names: Vec<_> = interfaces.iter().map(InterfaceName::as_str).collect();
                tracing::info!(interfaces = names.join(", "), "the fast path is attached");
                Self::Running(Box::new(running))
            }
            Err(error) => {
                tracing::warn!("the fast path is off, and all traffic stays on sockets: {error}");
                Self::Failed(error.to_string().into())
            }
        }
    }

    pub fn path(&self) -> Option<&Arc<FastPath>> {
        if let Self::Running(running) = self { Some(&running.path) } else { None }
    }

    /// Prepares a listener for the fast path, or says why it stays on sockets. Returns `None` if
    /// the fast path is not configured, or the listener has no UDP socket.
    pub fn compile(
        &self,
        inputs: &ListenerInputs<'_>,
    ) -> Option<Result<Arc<FastListener>, Obstacle>> {
        let protocol = Protocol::of(inputs.config)?;
        match self {
            Self::Off => None,
            Self::Failed(reason) => Some(Err(Obstacle::NotStarted(reason.clone()))),
            Self::Running(running) => {
                Some(FastListener::new(&running.path, protocol, inputs).map(Arc::new))
            }
        }
    }

    /// Switches to the listeners of a new config. The workers must have switched already, or they
    /// could offload traffic again under the old config.
    pub fn set_listeners(&self, listeners: impl Iterator<Item = Arc<FastListener>>) {
        if let Self::Running(running) = self {
            let _old = running.listeners.send_replace(listeners.collect());
            running.path.invalidate();
        }
    }
}

impl Running {
    fn start(
        interfaces: &[InterfaceName],
        drop_capabilities: impl FnOnce() + Send + 'static,
    ) -> Result<Self, StartError> {
        host::check_capabilities()?;
        let indices: Vec<_> =
            interfaces.iter().map(host::interface_index).collect::<Result<_, _>>()?;
        let mut program = Program::load()?;
        let (ring, ring_fd) = program.take_ring()?;
        let path = Arc::new(FastPath::new(&mut program, ring)?);
        let attached = BpfMap::<u32, u32>::new(program.take_map("interfaces")?)?;
        for (name, index) in interfaces.iter().zip(&indices) {
            if attached.get(index).is_none() {
                let outcome = attached.insert(index, &0).and_then(|()| program.attach(name));
                outcome.map_err(|error| StartError::Attach(name.clone(), error))?;
            }
        }

        let (listeners, current_listeners) = watch::channel(Vec::new());
        let shared = path.clone();
        Thread::spawn("fast-path".to_owned(), async move || {
            drop_capabilities();
            tokio::select! {
                () = follow_generations(&shared, current_listeners) => {}
                Err(error) = read_events(&shared, ring_fd) => {
                    tracing::error!("the fast path stops, because its events cannot be read: {error}");
                }
            }
        })?;
        Ok(Self { path, listeners, _program: program })
    }
}

/// Updates the balancing tables for each generation, until the server stops.
async fn follow_generations(
    path: &FastPath,
    mut listeners: watch::Receiver<Vec<Arc<FastListener>>>,
) {
    loop {
        tokio::select! {
            () = path.changed.notified() => {}
            Err(_) = listeners.wait_for(|_| false) => return,
        }
        // The workers drop their old leases, so that the addresses are free for new ones.
        lock(&path.dispatcher).wake_all();
        // The generation is read first, so a table is never marked as newer than its pool.
        let generation = path.generation();
        let current = listeners.borrow().clone();
        for listener in current {
            listener.update_table(generation);
        }
    }
}

/// Reads the ring in batches while there is traffic, and sleeps while there is none.
async fn read_events(path: &FastPath, ring: OwnedFd) -> io::Result<()> {
    let ring = RegisteredFd::new(ring)?;
    loop {
        poll_fn(|cx| ring.poll_readable(cx).map_ok(|mut readable| readable.clear_ready())).await?;
        loop {
            tokio::time::sleep(READ_INTERVAL).await;
            if path.read_events() == RingState::Empty {
                break;
            }
        }
    }
}

/// The ring holds 65,536 events, so this keeps up with six million packets a second. A shorter
/// interval would cost more wake-ups, and forwarding does not wait for this read.
const READ_INTERVAL: Duration = Duration::from_millis(10);
