//! What a server gives to the other process of an upgrade, and how it takes the same from one.
//!
//! The new process starts on copies of the listening sockets, but reads none of them. Until it
//! does, it can fail without any client noticing. The sockets never close, so their queues lose
//! nothing.

pub mod message;

use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::{
    Server, StartError, StopMode,
    worker::{AcceptMode, Command, FlowsBySocket, SocketId},
};
#[cfg(feature = "http3")]
use crate::net::quic;
use crate::{
    config::{Name, SocketKey},
    loader::LoadedConfig,
    net::inherited::Inherited,
    tls::TicketKeys,
    upstream::SavedPool,
};

/// A copy of a listening socket, for the new process.
pub struct ListeningSocket {
    pub role: SocketRole,
    pub key: SocketKey,
    pub socket: Socket,
}

/// What a listening socket is for. The names are part of the handover format.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketRole {
    /// It was bound for us, for example by systemd.
    Inherited,
    Admin,
    Listener,
}

/// What outlives a process besides its sockets. The fields are part of the handover format.
#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pools: HashMap<Name, SavedPool>,
    ticket_keys: Option<TicketKeys>,
    #[cfg(feature = "http3")]
    #[serde(default)]
    quic: Option<quic::SavedRoutes>,
    /// The descriptors for `quic`, which are sent beside the message.
    #[serde(skip)]
    pub descriptors: Vec<OwnedFd>,
}

impl Server {
    /// Starts on the sockets of another process, and binds those that the config adds. Nothing is
    /// served until [`Self::resume`] is called.
    pub async fn start_paused(
        loaded: LoadedConfig,
        sockets: Vec<ListeningSocket>,
    ) -> Result<Self, StartError> {
        let mut inherited = Inherited::default();
        let mut admin = HashMap::new();
        let mut groups = HashMap::<_, Vec<_>>::new();
        for ListeningSocket { role, key, socket } in sockets {
            match role {
                SocketRole::Inherited => inherited.add(socket).map_err(StartError::Handover)?,
                SocketRole::Admin => drop(admin.insert(key, socket)),
                SocketRole::Listener => groups.entry(key).or_default().push(socket),
            }
        }
        let mut server = Self::without_config(&loaded.config, inherited, admin)?;
        server.set_accept_mode(AcceptMode::Nothing, FlowsBySocket::new()).await;
        match server.apply_with_sockets(loaded, groups).await {
            Ok(()) => Ok(server),
            Err(error) => {
                server.stop(StopMode::Fast);
                Err(error)
            }
        }
    }

    /// Applies the first config, as if `groups` had been bound for an earlier one.
    async fn apply_with_sockets(
        &mut self,
        loaded: LoadedConfig,
        groups: HashMap<SocketKey, Vec<Socket>>,
    ) -> Result<(), StartError> {
        self.listen_sockets.mark_as_bound(&groups);
        self.apply(loaded).await.map_err(StartError::Config)?;
        let adopted = self.listen_sockets.adopt_handed(groups, &self.workers);
        let mut changes = adopted.map_err(StartError::Handover)?;
        self.workers.broadcast(|worker| Command::Reload(changes.take_opened(worker))).await;
        Ok(())
    }

    /// Waits until the readiness check would pass, which takes the mandatory first health checks.
    pub async fn until_ready(&self) {
        while self.state.unchecked_pool().is_some() {
            tokio::time::sleep(READINESS_POLL_INTERVAL).await;
        }
    }

    /// Returns one copy of each listening socket.
    pub async fn copy_sockets(&self) -> io::Result<Vec<ListeningSocket>> {
        let mut copies = Vec::new();
        for (key, socket) in self.listen_sockets.inherited().sockets() {
            copies.push((SocketRole::Inherited, key.clone(), socket.try_clone()?));
        }
        for (key, queue) in self.admin.sockets() {
            copies.push((SocketRole::Admin, key, queue.as_fd().try_clone_to_owned()?.into()));
        }
        for of_worker in self.workers.ask(Command::CopySockets).await {
            let sockets = of_worker?.into_iter();
            copies.extend(sockets.map(|(key, socket)| (SocketRole::Listener, key, socket)));
        }
        // Workers share a Unix socket and an inherited one, and the first copy has the right role.
        let mut seen = HashSet::new();
        let mut sockets = Vec::new();
        for (role, key, socket) in copies {
            if seen.insert(SocketId::of(&socket)?) {
                sockets.push(ListeningSocket { role, key, socket });
            }
        }
        Ok(sockets)
    }

    pub fn open_flows(&self) -> u64 {
        let snapshot = self.state.snapshot.load();
        let listeners = snapshot.listeners.iter();
        listeners.map(|listener| listener.counters.sum(|counters| counters.open_flows.get())).sum()
    }

    /// Returns the upstreams, as the config writes them, whose host names have addresses.
    pub fn resolved_names(&self) -> HashSet<String> {
        let snapshot = self.state.snapshot.load();
        let members = snapshot.pools.values().flat_map(|pool| &pool.members);
        let named = members.filter(|member| member.host.is_some());
        named.map(|member| member.config.address.to_string()).collect()
    }

    /// Returns the first of `names` that is an upstream without an address here, and the reason.
    pub fn first_unresolved(&self, names: &HashSet<String>) -> Option<(String, String)> {
        let snapshot = self.state.snapshot.load();
        let unresolved = snapshot.pools.values().flat_map(|pool| &pool.unresolved);
        let mut unresolved =
            unresolved.map(|(entry, reason)| (entry.address.to_string(), reason.clone()));
        unresolved.find(|(name, _)| names.contains(name))
    }

    /// Returns the `user` setting that the process has started with.
    pub fn user(&self) -> Option<&Name> {
        self.startup_config.user.as_ref()
    }

    /// Stops adding files to the caches' directories.
    pub fn pause_cache_writes(&self) {
        self.state.snapshot.load().caches.values().for_each(|cache| cache.release_directory());
    }

    /// Undoes [`Self::pause_cache_writes`].
    pub fn resume_cache_writes(&self) {
        self.state.snapshot.load().caches.values().for_each(|cache| cache.reclaim_directory());
    }

    /// Stops serving what only one process can serve at a time: the admin listener, UDP flows and
    /// QUIC sockets. Returns what the other process needs to serve them, and to forward the packets
    /// of this one's QUIC connections. [`Self::resume`] undoes this.
    pub async fn suspend(&mut self) -> (SavedState, FlowsBySocket) {
        self.pause_cache_writes();
        // The admin listener goes first, so that no drain is ordered after the state is saved.
        self.admin.pause().await;
        let now = Instant::now();
        let snapshot = self.state.snapshot.load_full();
        let pools = snapshot.pools.iter().map(|(name, pool)| (name.clone(), pool.save(now)));
        let pools = pools.collect();
        let flows = self.set_accept_mode(AcceptMode::AllButFlows, FlowsBySocket::new()).await;
        #[cfg(feature = "http3")]
        let (routes, descriptors) = quic::save_routes();
        #[cfg(not(feature = "http3"))]
        let descriptors = Vec::new();
        let state = SavedState {
            pools,
            ticket_keys: TicketKeys::in_use(),
            #[cfg(feature = "http3")]
            quic: Some(routes),
            descriptors,
        };
        (state, flows)
    }

    /// Takes over the state of the other process, for the pools and upstreams that both have.
    pub fn load_state(&self, state: SavedState) {
        let now = Instant::now();
        let snapshot = self.state.snapshot.load();
        for (name, saved) in state.pools {
            if let Some(pool) = snapshot.pools.get(&name) {
                pool.load(saved, now);
            }
        }
        if let Some(keys) = state.ticket_keys {
            keys.install();
        }
        #[cfg(feature = "http3")]
        if let Some(routes) = state.quic {
            quic::load_routes(routes, state.descriptors);
        }
    }

    /// Serves everything, `flows` included. A flow ends if the config has no use for its listening
    /// socket.
    pub async fn resume(&mut self, flows: FlowsBySocket) {
        self.set_accept_mode(AcceptMode::Everything, flows).await;
        self.admin.serve(&self.state);
        self.resume_cache_writes();
    }

    /// Makes a suspended server leave all new clients to the other process. Its HTTP and DNS
    /// connections close as they do when their listener is removed.
    pub async fn stop_accepting(&self) {
        self.set_accept_mode(AcceptMode::Nothing, FlowsBySocket::new()).await;
    }

    /// Undoes [`Self::stop_accepting`].
    pub async fn accept_again(&self) {
        self.set_accept_mode(AcceptMode::AllButFlows, FlowsBySocket::new()).await;
    }

    /// Returns the paths of the Unix sockets that this process, or one before it, has bound.
    pub fn socket_files(&mut self) -> Vec<PathBuf> {
        let files = self.listen_sockets.files().chain(self.admin.files());
        files.map(|file| file.path().to_owned()).collect()
    }

    /// Keeps this process from removing the socket files at `paths`.
    pub fn share_socket_files(&mut self, paths: &[PathBuf]) {
        for file in self.listen_sockets.files().chain(self.admin.files()) {
            file.is_shared |= paths.iter().any(|path| path == file.path());
        }
    }

    /// Does what had to wait until the old process could no longer take the sockets back: takes
    /// charge of their files, binds sockets for the workers that the old process did not have, and
    /// begins to order certificates.
    pub async fn complete_upgrade(&mut self) {
        self.acme.start();
        for file in self.listen_sockets.files().chain(self.admin.files()) {
            file.is_shared = false;
        }
        let snapshot = self.state.snapshot.load_full();
        let mut changes = self.listen_sockets.bind_for_added_workers(&snapshot, &self.workers);
        self.workers.broadcast(|worker| Command::Reload(changes.take_opened(worker))).await;
    }

    /// Like [`Self::drain`], for a suspended server. The other process serves the new clients, so
    /// there is no delay, and the readiness check is that process's to answer.
    pub async fn drain_after_upgrade(&self) {
        self.stop_accepting().await;
        self.drain_workers().await;
    }

    /// Offers `flows` to the workers, and returns the flows that they have not taken or have given
    /// up.
    async fn set_accept_mode(&self, intake: AcceptMode, flows: FlowsBySocket) -> FlowsBySocket {
        let flows = Arc::new(Mutex::new(flows));
        self.workers.broadcast(|_| Command::SetAcceptMode(intake, flows.clone())).await;
        std::mem::take(&mut flows.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// This is short compared with the time that a new process takes to start.
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(10);
