//! Decides which listening sockets to open and close for a new config, and opens them.
//!
//! Closing a listening socket resets the connections that are still in their handshake. So a socket
//! stays open as long as some listener wants all of its traffic. For example, when `127.0.0.1:80`
//! becomes `:80`, the old socket keeps serving beside the new one.

mod handed;

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
    time::Instant,
};

use socket2::Socket;

use self::handed::HandedGroup;
use super::{ephemeral_ports::ReservedSockets, worker::Workers};
use crate::{
    config::{Config, Freebind, KeyPath, Problem, SocketKey, Transport},
    net::{
        accept::AcceptQueue,
        inherited::Inherited,
        listen::{self, BindError, Binding, Held},
        unix::SocketFile,
    },
    proxy::datagram,
};

/// The control thread's record of the listening sockets. The workers own the sockets themselves.
#[derive(Default)]
pub struct ListenSockets {
    by_port: HashMap<u16, Vec<SocketKey>>,
    /// The files of the Unix sockets, which are removed when they are dropped.
    files: HashMap<SocketKey, SocketFile>,
    inherited: Inherited,
    /// The addresses whose sockets came from the process before an upgrade.
    handed: HashMap<SocketKey, HandedGroup>,
    /// The UDP sockets of each address, which are counted by their references to the limit that they
    /// share. A QUIC socket stays open while it drains, after its address has left `by_port`.
    udp_groups: Vec<(SocketKey, Weak<datagram::FlowLimit>)>,
}

/// The sockets that a reload opens and closes.
#[derive(Default)]
pub struct SocketChanges {
    /// The new sockets, in one list for each worker.
    opened: Vec<Vec<(SocketKey, NewSocket)>>,
    pub closing: Vec<SocketKey>,
    /// Whether a new socket takes over part of the traffic of one that is closing.
    pub hands_over: bool,
}

/// A bound socket, already registered with its worker's event loop.
pub enum NewSocket {
    Tcp(AcceptQueue),
    /// An inherited socket that also receives connections for addresses other than its listener's.
    SharedTcp(AcceptQueue),
    Udp(datagram::Sockets),
}

/// Whether a socket also receives traffic for addresses other than its listener's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Exclusive,
    Shared,
}

impl ListenSockets {
    pub fn new(inherited: Inherited) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub fn inherited(&self) -> &Inherited {
        &self.inherited
    }

    pub fn files(&mut self) -> impl Iterator<Item = &mut SocketFile> {
        self.files.values_mut()
    }

    /// Returns the inherited sockets that no listener uses.
    pub fn unused(&self) -> impl Iterator<Item = &SocketKey> {
        self.inherited.keys().filter(|key| !self.overlaps(key))
    }

    /// Binds every socket that `config` adds, or none if one fails. If this succeeds, the caller
    /// must commit the changes.
    pub fn prepare(
        &mut self,
        config: &Config,
        workers: &Workers,
        mut reserved: ReservedSockets,
    ) -> Result<SocketChanges, Problem> {
        let listeners = config.listeners.iter().enumerate();
        let wanted: Vec<_> = listeners
            .flat_map(|(index, listener)| listener.sockets().map(move |key| (index, key)))
            .collect();
        let mut missing: Vec<_> = wanted.iter().filter(|(_, key)| !self.is_open(key)).collect();
        // A socket that overlaps an open one takes traffic from it as soon as it is bound. Bind
        // those last, when little else can fail.
        missing.sort_by_key(|(_, key)| self.overlaps(key));

        self.udp_groups.retain(|(_, group)| group.strong_count() > 0);
        let mut changes = SocketChanges::new(workers);
        let mut added = Vec::new();
        let mut files = Vec::new();
        for (index, key) in missing {
            let problem = |error: BindError| {
                KeyPath::of("listener").index(*index).key("listen").problem(error.to_string())
            };
            let freebind = config.listeners[*index].freebind();
            let bindings =
                self.obtain(key, changes.opened.len(), freebind, &mut reserved).map_err(problem)?;
            for (key, Binding { sockets, file }) in bindings {
                let flow_limit = datagram::FlowLimit::new(Instant::now());
                self.track_udp_group(&key, &flow_limit);
                let sharing = match self.inherited.wider_than(&key) {
                    Some(_) => Sharing::Shared,
                    None => Sharing::Exclusive,
                };
                for ((socket, thread), opened) in
                    sockets.into_iter().zip(workers.threads()).zip(&mut changes.opened)
                {
                    let socket =
                        thread.register(|| NewSocket::new(&key, sharing, socket, &flow_limit));
                    let socket =
                        socket.map_err(|cause| problem(BindError { key: key.clone(), cause }))?;
                    opened.push((key.clone(), socket));
                }
                files.extend(file.map(|file| (key.clone(), file)));
                added.push(key);
            }
        }

        let wanted: Self = wanted.into_iter().map(|(_, key)| key).collect();
        let held = self.by_port.drain().flat_map(|(_, keys)| keys).chain(added);
        let (kept, closing): (Vec<_>, Vec<_>) =
            held.partition(|key| wanted.on_port(key).iter().any(|wanted| wanted.covers(key)));
        changes.hands_over = closing.iter().any(|key| wanted.overlaps(key));
        changes.closing = closing;
        self.by_port = Self::from_iter(kept).by_port;
        self.files.retain(|key, _| !changes.closing.contains(key));
        self.files.extend(files);
        for key in &changes.closing {
            self.handed.remove(key);
        }
        Ok(changes)
    }

    /// Returns the sockets for `key` that are not open yet. Inherited sockets are used if there are
    /// any, and otherwise new ones are bound.
    fn obtain(
        &self,
        key: &SocketKey,
        workers: usize,
        freebind: Freebind,
        reserved: &mut ReservedSockets,
    ) -> Result<Vec<(SocketKey, Binding)>, BindError> {
        if key.transport == Transport::Tcp
            && let Some((_, socket)) = self.inherited.wider_than(key)
        {
            return Ok(vec![(key.clone(), duplicate(key, socket, workers)?)]);
        }
        if self.inherited.within(key).next().is_none() {
            self.inherited.refuse_wider_than(key)?;
            let binding = match reserved.remove(key) {
                Some(sockets) => Binding { sockets, file: None },
                None => listen::bind(key, workers, &self.held(key, workers), freebind)?,
            };
            return Ok(vec![(key.clone(), binding)]);
        }
        let mut bindings = Vec::new();
        for (inherited_key, socket) in
            self.inherited.within(key).filter(|(inherited_key, _)| !self.is_open(inherited_key))
        {
            bindings.push((inherited_key.clone(), duplicate(inherited_key, socket, workers)?));
        }
        if let Some(other) = self.inherited.missing_ip_version(key)
            && !self.is_open(&other)
        {
            // A failure is not fatal, since the inherited socket still serves. We may lack the
            // privilege to bind, or the host may lack IPv6.
            match listen::bind(&other, workers, &self.held(key, workers), freebind) {
                Ok(binding) => bindings.push((other, binding)),
                Err(error) if error.cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                Err(error) => tracing::warn!(
                    "serving {key} only on the inherited socket, without the other IP version: {error}"
                ),
            }
        }
        Ok(bindings)
    }

    /// Returns the open addresses on the port of `key`, each with its number of sockets.
    fn held(&self, key: &SocketKey, workers: usize) -> Vec<Held> {
        let count = |key| self.handed.get(key).map_or(workers, |group| group.size);
        let open = self.on_port(key).iter().map(|key| (key.clone(), count(key)));
        let draining = self
            .udp_groups
            .iter()
            .filter(|(old, _)| old.address.port() == key.address.port() && !self.is_open(old))
            .map(|(old, group)| (old.clone(), group.strong_count()));
        open.chain(draining.filter(|&(_, count)| count > 0)).collect()
    }

    fn track_udp_group(&mut self, key: &SocketKey, flow_limit: &Arc<datagram::FlowLimit>) {
        if key.transport == Transport::Udp {
            self.udp_groups.push((key.clone(), Arc::downgrade(flow_limit)));
        }
    }

    fn is_open(&self, key: &SocketKey) -> bool {
        self.on_port(key).contains(key)
    }

    fn on_port(&self, key: &SocketKey) -> &[SocketKey] {
        self.by_port.get(&key.address.port()).map_or(&[], Vec::as_slice)
    }

    fn overlaps(&self, key: &SocketKey) -> bool {
        self.on_port(key).iter().any(|other| other.overlaps(key))
    }
}

/// Duplicates an inherited socket for the workers.
fn duplicate(key: &SocketKey, socket: &Socket, workers: usize) -> Result<Binding, BindError> {
    // Only one worker gets a UDP socket. If several read it, the datagrams of one flow would be
    // split among them.
    let copies = if key.transport == Transport::Udp { 1 } else { workers };
    let sockets = (0..copies).map(|_| socket.try_clone()).collect::<io::Result<_>>();
    let sockets = sockets.map_err(|cause| BindError { key: key.clone(), cause })?;
    Ok(Binding { sockets, file: None })
}

impl FromIterator<SocketKey> for ListenSockets {
    fn from_iter<I: IntoIterator<Item = SocketKey>>(keys: I) -> Self {
        let mut sockets = Self::default();
        for key in keys {
            sockets.by_port.entry(key.address.port()).or_default().push(key);
        }
        sockets
    }
}

impl SocketChanges {
    fn new(workers: &Workers) -> Self {
        Self { opened: workers.threads().map(|_| Vec::new()).collect(), ..Self::default() }
    }

    pub fn take_opened(&mut self, worker: usize) -> Vec<(SocketKey, NewSocket)> {
        self.opened.get_mut(worker).map(std::mem::take).unwrap_or_default()
    }
}

impl NewSocket {
    fn new(
        key: &SocketKey,
        sharing: Sharing,
        socket: Socket,
        flow_limit: &Arc<datagram::FlowLimit>,
    ) -> io::Result<Self> {
        match key.transport {
            Transport::Tcp if sharing == Sharing::Shared => {
                AcceptQueue::new(socket).map(Self::SharedTcp)
            }
            Transport::Tcp => AcceptQueue::new(socket).map(Self::Tcp),
            Transport::Udp => datagram::Sockets::new(socket, flow_limit.clone()).map(Self::Udp),
        }
    }
}
