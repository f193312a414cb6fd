//! The running load balancer, as the control thread sees it: start, reload and shutdown.
//!
//! A config is applied in two phases. The prepare phase does everything that can fail, such as
//! opening logs and binding sockets, while the old config keeps serving. The commit phase swaps in
//! a new [`Snapshot`], and cannot fail.

mod accept;
mod admin;
mod capabilities;
mod certificates;
mod dispatch;
mod distribution;
mod embedding;
mod ephemeral_ports;
mod events;
mod fd_reserve;
mod handover;
mod logs;
mod metrics;
mod offline;
mod snapshot;
mod sockets;
mod span_export;
mod state;
pub mod status;
mod tails;
mod upstreams;
mod watchdog;
mod worker;

use std::{
    collections::HashMap,
    io,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use socket2::Socket;

#[cfg(feature = "unstable")]
pub use self::admin::{
    drain::DrainQuery, log_level::parse_query as parse_log_level_query,
    purge::parse_query as parse_purge_query, tail::parse_filter as parse_tail_query,
};
use self::{
    admin::Admin,
    capabilities::Capabilities,
    ephemeral_ports::AssignedPorts,
    logs::Logs,
    snapshot::{ProcessLimits, Services, Snapshot},
    sockets::ListenSockets,
    span_export::SpanExporter,
    upstreams::host_names,
    worker::{Command, Workers},
};
pub use self::{
    admin::{
        drain::{AffectedUpstream, DrainAction},
        log_level::LogLevelStatus,
    },
    embedding::Embedding,
    handover::{ListeningSocket, SavedState, SocketRole, message},
    offline::compile_offline,
    state::State,
    worker::{FlowsBySocket, SocketId},
};
use crate::{
    acme,
    config::{self, Config, ListenAddress, Problem, Shutdown, SocketKey},
    fast_path::Runner,
    health_check::HealthChecker,
    loader::LoadedConfig,
    net::inherited::Inherited,
    runtime::{Task, Thread},
    session::Maps,
    tls::Credentials,
    upstream::{PoolContext, Resolver, SessionTables},
};

/// Owns the workers, the listening sockets, the access logs, the health checks and the admin
/// listener. It lives on the control thread.
pub struct Server {
    /// The running config, with each port 0 replaced by the port that the kernel chose.
    loaded: LoadedConfig,
    /// The compiled `[variable]` maps of the running config.
    maps: Arc<Maps>,
    /// The settings that only a restart can change, as they were at startup.
    startup_config: Config,
    limits: ProcessLimits,
    capabilities: Capabilities,
    state: Arc<State>,
    workers: Workers,
    fast_path: Runner,
    listen_sockets: ListenSockets,
    assigned_ports: AssignedPorts,
    logs: Logs,
    resolver: Resolver,
    session_tables: SessionTables,
    health_checker: HealthChecker,
    acme: acme::Manager,
    span_exporter: SpanExporter,
    embedding: Embedding,
    admin: Admin,
    _watchdog: Task,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{}", .0.message)]
    Config(Problem),
    #[error("cannot start a worker: {0}")]
    Worker(#[from] io::Error),
    #[error("cannot use a socket of the old process: {0}")]
    Handover(io::Error),
}

/// An event that the server's owner has to act on.
pub enum ServerEvent {
    /// Call [`Server::refresh`].
    Outdated(Change),
    /// A worker thread has died. End the process, so that its supervisor restarts it.
    WorkerDied,
}

/// What has changed since the workers got their snapshot.
#[derive(Clone, Copy)]
pub enum Change {
    /// A host name may have new addresses.
    Addresses,
    /// A tail has started or ended.
    Tails,
}

/// How long [`Server::stop`] waits for the access logs to be written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    Graceful,
    Fast,
}

impl Server {
    /// Starts the workers and applies the first config. `inherited` holds the sockets that were
    /// passed to the process, for example by systemd.
    pub async fn start(
        loaded: LoadedConfig,
        inherited: Inherited,
        embedding: Embedding,
    ) -> Result<Self, StartError> {
        let mut server = Self::without_config(&loaded.config, inherited, HashMap::new())?;
        server.embedding = embedding;
        if let Err(problem) = server.apply(loaded).await {
            server.stop(StopMode::Fast);
            return Err(StartError::Config(problem));
        }
        server.admin.serve(&server.state);
        server.acme.start();
        Ok(server)
    }

    /// Starts the workers and binds the admin listener, but does not apply `config`.
    /// `admin_sockets` are those of the admin listener before an upgrade.
    fn without_config(
        config: &Config,
        inherited: Inherited,
        admin_sockets: HashMap<SocketKey, Socket>,
    ) -> Result<Self, StartError> {
        let limits = ProcessLimits::new(worker_count(config));
        let state = Arc::new(State::new(limits.workers));
        let capabilities = Capabilities::for_config(config);
        let server = Self {
            loaded: LoadedConfig::default(),
            maps: Arc::default(),
            startup_config: Config {
                workers: config.workers,
                admin: config.admin.clone(),
                user: config.user.clone(),
                fast_path: config.fast_path.clone(),
                ..Config::default()
            },
            limits,
            capabilities,
            admin: Admin::bind(config.admin.as_ref(), &inherited, admin_sockets)
                .map_err(StartError::Config)?,
            workers: Workers::start(limits.workers, capabilities, &state)?,
            fast_path: Runner::start(&config.fast_path.interfaces, move || {
                // If this fails, it fails on the workers too, which ends the process.
                let _ = capabilities.drop_others();
            }),
            listen_sockets: ListenSockets::new(inherited),
            assigned_ports: AssignedPorts::default(),
            logs: Logs::new(limits.workers, state.dropped_lines.clone()),
            resolver: Resolver::default(),
            session_tables: SessionTables::default(),
            health_checker: HealthChecker::default(),
            acme: acme::Manager::default(),
            span_exporter: SpanExporter::new(state.spans.clone()),
            embedding: Embedding::default(),
            _watchdog: Task::spawn(state.watchdog.clone().watch()),
            state,
        };
        server.state.event_loops.get_or_init(|| {
            let control = tokio::runtime::Handle::current().metrics();
            server.workers.threads().map(Thread::metrics).chain([control]).collect()
        });
        Ok(server)
    }

    /// Applies a new config, and returns once every worker uses it. After an error, the old config
    /// keeps serving unchanged.
    pub async fn apply(&mut self, mut loaded: LoadedConfig) -> Result<(), Problem> {
        self.resolver.watch(&loaded.config.resolver, &host_names(&loaded)).await;
        let outcome = match self.prepare(&mut loaded.config) {
            Ok(changes) => {
                warn_of_expired(&loaded.credentials);
                loaded.credentials.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                self.maps = Arc::new(self.maps.reloaded(&self.loaded.config, &loaded.config));
                self.loaded = loaded;
                self.acme.configure(&self.loaded, &self.resolver);
                self.span_exporter.configure(&self.loaded, &self.resolver);
                self.commit(changes).await;
                self.acme.start_added();
                self.warn_of_unused_sockets();
                self.state.record_applied_config(&self.loaded, self.needs_restart());
                Ok(())
            }
            Err(problem) => Err(problem),
        };
        // Release the names and the logs that only the old, or the rejected, config needed.
        let config = &self.loaded.config;
        self.resolver.retain(&config.resolver, &host_names(&self.loaded));
        self.logs.close_all_but(config);
        outcome
    }

    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    /// Returns the addresses that the admin listener is bound to.
    pub fn admin_addresses(&self) -> &[ListenAddress] {
        &self.admin.addresses
    }

    pub fn reopen_logs(&self) {
        self.logs.reopen();
    }

    /// Waits for the next event. It is cancel-safe: no event is lost if the future is dropped.
    pub async fn next_event(&self) -> ServerEvent {
        tokio::select! {
            () = self.resolver.changed() => ServerEvent::Outdated(Change::Addresses),
            () = self.state.tails.changed.notified() => ServerEvent::Outdated(Change::Tails),
            () = self.workers.until_one_dies() => ServerEvent::WorkerDied,
        }
    }

    /// Brings the workers up to date with `change`. This does not count as a reload.
    pub async fn refresh(&mut self, change: Change) {
        match change {
            Change::Addresses => self.commit_upstreams().await,
            Change::Tails => self.commit(sockets::SocketChanges::default()).await,
        }
    }

    /// Shuts down gracefully. Fails the readiness check, keeps serving for `shutdown.delay`, stops
    /// accepting, and then waits up to `shutdown.timeout` for open connections to finish.
    ///
    /// [`Self::stop`] must be called afterwards, even if this future is cancelled.
    pub async fn drain(&self) {
        self.state.begin_draining();
        tokio::time::sleep(self.loaded.config.shutdown.delay.0).await;
        self.drain_workers().await;
    }

    async fn drain_workers(&self) {
        let Shutdown { timeout, idle, .. } = self.loaded.config.shutdown;
        let drained = self.workers.broadcast(|_| Command::Drain(idle.0));
        if tokio::time::timeout(timeout.0, drained).await.is_err() {
            tracing::warn!("shutdown.timeout has passed; closing the connections that are left");
        }
        self.span_exporter.finish().await;
    }

    /// Closes all remaining connections, and blocks until the access logs are written or their
    /// timeout passes.
    pub fn stop(self, mode: StopMode) {
        self.state.begin_draining();
        self.workers.stop();
        let timeout = match mode {
            StopMode::Graceful => GRACEFUL_FLUSH_TIMEOUT,
            StopMode::Fast => FAST_FLUSH_TIMEOUT,
        };
        self.logs.flush(Instant::now() + timeout);
    }

    /// Opens the logs and binds the sockets that `config` adds. If this succeeds, the caller must
    /// pass the result to [`Self::commit`].
    fn prepare(&mut self, config: &mut Config) -> Result<sockets::SocketChanges, Problem> {
        self.capabilities.check(config)?;
        self.embedding.check(config)?;
        acme::Manager::prepare(config)?;
        self.logs.open(config)?;
        let (assigned_ports, reserved) =
            self.assigned_ports.fill_in(config, self.limits.workers)?;
        let changes = self.listen_sockets.prepare(config, &self.workers, reserved)?;
        self.assigned_ports = assigned_ports;
        Ok(changes)
    }

    /// Compiles the running config, switches the workers to it, and then closes the sockets that it
    /// no longer needs.
    async fn commit(&mut self, mut changes: sockets::SocketChanges) {
        let previous = self.state.snapshot.load_full();
        let (tails, new_tails) = self.state.tails.for_commit();
        let snapshot = Snapshot::new(
            &self.loaded,
            &previous,
            &self.maps,
            self.pool_context(),
            &self.logs,
            self.limits,
            Services {
                fast_path: &self.fast_path,
                acme: self.acme.view(),
                tails,
                spans: &self.state.spans,
                embedding: &self.embedding,
            },
        );
        let snapshot = Arc::new(snapshot);
        self.switch_to(&snapshot, &mut changes).await;
        for started in new_tails {
            let _ = started.send(());
        }
        snapshot.log_changes_since(&previous);

        if changes.hands_over {
            tokio::time::sleep(HANDOVER_DELAY).await;
        }
        if !changes.closing.is_empty() {
            self.workers.broadcast(|_| Command::Close(changes.closing.clone())).await;
        }
    }

    /// Makes the health checks, the workers and the fast path use `snapshot`.
    async fn switch_to(&mut self, snapshot: &Arc<Snapshot>, changes: &mut sockets::SocketChanges) {
        self.health_checker.set_pools(snapshot.pools.values().map(Arc::as_ref));
        self.state.snapshot.store(snapshot.clone());
        self.workers.broadcast(|worker| Command::Reload(changes.take_opened(worker))).await;
        let listeners = snapshot.listeners.iter();
        self.fast_path
            .set_listeners(listeners.filter_map(|listener| listener.fast_listener().cloned()));
    }

    fn pool_context(&self) -> PoolContext<'_> {
        PoolContext {
            resolver: &self.resolver,
            session_tables: &self.session_tables,
            credentials: &self.loaded.credentials,
            workers: self.limits.workers,
        }
    }

    fn warn_of_unused_sockets(&self) {
        for key in self.listen_sockets.unused() {
            if !self.admin.addresses.contains(&key.address) {
                tracing::warn!(
                    "the process inherited a socket for {key}, but no listener has that address, so its clients will hang; add a listener or stop passing the socket"
                );
            }
        }
    }

    /// Returns the changed keys that take effect only after a restart, and logs a warning for each.
    fn needs_restart(&self) -> Vec<String> {
        let config = &self.loaded.config;
        let startup = &self.startup_config;
        let admin_addresses = config.admin.as_ref().map(config::Admin::addresses);
        let mut keys = Vec::new();
        if config.workers != startup.workers && worker_count(config) != self.limits.workers {
            keys.push("workers".to_owned());
        }
        if admin_addresses != startup.admin.as_ref().map(config::Admin::addresses) {
            keys.push("admin".to_owned());
        }
        if config.user != startup.user {
            keys.push("user".to_owned());
        }
        if config.fast_path != startup.fast_path {
            keys.push("fast_path".to_owned());
        }
        for key in &keys {
            tracing::warn!(
                "the change to `{key}` needs a restart; the rest of the config is applied"
            );
        }
        keys
    }
}

/// Returns the `workers` setting, or else the number of CPUs that the process may use.
fn worker_count(config: &Config) -> NonZeroUsize {
    // The standard library takes CPU affinity and the cgroup quota into account.
    let configured = config.workers.and_then(|workers| NonZeroUsize::new(workers.get() as usize));
    configured.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
}

/// Warns of each expired certificate. It is still served, because rejecting the config would take
/// down every other site too.
fn warn_of_expired(credentials: &Credentials) {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |age| age.as_secs().cast_signed());
    for (file, _) in credentials.expiries.iter().filter(|&(_, &expires)| expires < now) {
        tracing::warn!(file, "the certificate has expired, so clients will reject it; renew it");
    }
}

/// How long a wildcard socket stays open after a narrower one has replaced it, so that handshakes
/// and replies in progress can finish. It allows for one slow round trip.
const HANDOVER_DELAY: Duration = Duration::from_millis(250);

/// How long a graceful stop waits for a slow reader of the access logs. A longer wait would lose
/// fewer lines, but delay the exit.
const GRACEFUL_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

/// The same for a fast stop, where a prompt exit matters more than the last lines.
const FAST_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
