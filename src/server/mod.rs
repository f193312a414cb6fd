//! The running balancer, as the control thread sees it: start, apply a config, shut down.
//!
//! Applying has two halves. Preparing does all that can fail and changes nothing that traffic can
//! see. Committing swaps one pointer and cannot fail.

mod accept;
mod admin;
mod snapshot;
mod sockets;
mod state;
mod worker;

use std::{
    collections::HashSet,
    io,
    num::NonZeroUsize,
    rc::Rc,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwap;

use self::{
    snapshot::{Limits, Snapshot},
    sockets::Bound,
    state::State,
    worker::{Command, Workers},
};
use crate::{
    config::{Config, KeyPath, Problem},
    net::{tls::Credentials, unix::SocketFile},
    probe::Probes,
    runtime::Task,
    upstream::{Resolver, Surroundings, Wanted},
};

pub struct Server {
    config: Config,
    credentials: Credentials,
    /// The first config, for the settings that only a restart can change.
    fixed: Config,
    limits: Limits,
    state: Rc<State>,
    workers: Workers,
    bound: Bound,
    resolver: Resolver,
    probes: Probes,
    admin: Option<(Task, Option<SocketFile>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{}", .0.message)]
    Config(Problem),
    #[error("cannot start a worker: {0}")]
    Worker(#[from] io::Error),
}

/// What the server needs its owner to do next.
pub enum Need {
    /// Call [`Server::refresh`]: a name may have new addresses.
    Refresh,
    /// End the process, so that it gets restarted: a worker has died.
    Exit,
}

impl Server {
    /// Starts serving a valid config. `sha256` names it on the admin listener.
    pub async fn start(
        config: Config,
        credentials: Credentials,
        sha256: Option<String>,
    ) -> Result<Self, StartError> {
        let limits = Limits::new(worker_count(&config));
        let state = Rc::new(State::new(Arc::new(ArcSwap::from_pointee(Snapshot::default()))));
        let admin = config.admin.as_ref().map(|admin| admin::bind(&admin.socket())).transpose();
        let admin = admin.map_err(|error| {
            StartError::Config(KeyPath::of("admin").key("listen").problem(error.to_string()))
        })?;
        let mut server = Self {
            config: Config::default(),
            credentials: Credentials::default(),
            fixed: Config {
                workers: config.workers,
                admin: config.admin.clone(),
                ..Config::default()
            },
            limits,
            workers: Workers::start(limits.workers, &state.snapshot)?,
            state,
            bound: Bound::default(),
            resolver: Resolver::default(),
            probes: Probes::default(),
            admin: None,
        };
        server.apply(config, credentials, sha256).await.map_err(StartError::Config)?;
        server.admin = admin
            .map(|(socket, file)| (Task::spawn(admin::serve(socket, server.state.clone())), file));
        if let Some(admin) = &server.fixed.admin {
            tracing::info!(listen = %admin.listen, "admin is listening");
        }
        Ok(server)
    }

    /// Moves to a valid config. On an error, the old one serves on untouched.
    pub async fn apply(
        &mut self,
        config: Config,
        credentials: Credentials,
        sha256: Option<String>,
    ) -> Result<(), Problem> {
        self.resolver.follow(&config.resolver, &host_names(&config)).await;
        let outcome = match self.bound.prepare(&config, &self.workers) {
            Ok(change) => {
                warn_of_expired(&credentials);
                (self.config, self.credentials) = (config, credentials);
                self.commit(change).await;
                self.state.applied(sha256, self.needs_restart());
                Ok(())
            }
            Err(problem) => Err(problem),
        };
        self.resolver.settle(&self.config.resolver, &host_names(&self.config));
        outcome
    }

    /// Records a config that was not applied.
    pub fn reject(&self, error: String) {
        self.state.rejected(error);
    }

    /// Records that the source once more holds the config that is running.
    pub fn reconcile(&self) {
        self.state.reconciled();
    }

    /// Cancelling this loses nothing.
    pub async fn need(&self) -> Need {
        tokio::select! {
            () = self.resolver.changed() => Need::Refresh,
            () = self.workers.death() => Need::Exit,
        }
    }

    pub async fn refresh(&mut self) {
        self.commit(sockets::Change::default()).await;
    }

    /// Fails readiness, serves on for the delay, stops accepting, and waits for work in flight.
    pub async fn shut_down(self) {
        let (delay, timeout) = (self.config.shutdown.delay.0, self.config.shutdown.timeout.0);
        self.state.draining.set(true);
        tokio::time::sleep(delay).await;
        if tokio::time::timeout(timeout, self.workers.tell(|_| Command::Drain)).await.is_err() {
            tracing::warn!("shutdown.timeout has passed; closing the connections that are left");
        }
        self.workers.stop();
    }

    async fn commit(&mut self, mut change: sockets::Change) {
        let previous = self.state.snapshot.load_full();
        let surroundings = Surroundings {
            resolver: &self.resolver,
            credentials: &self.credentials,
            workers: self.limits.workers,
        };
        let snapshot = Arc::new(Snapshot::new(&self.config, &previous, surroundings, self.limits));
        self.probes.follow(snapshot.pools.values().map(Arc::as_ref));
        self.state.snapshot.store(snapshot.clone());
        self.workers.tell(|worker| Command::Follow(change.take_opened(worker))).await;
        snapshot.log_changes_since(&previous);

        if change.hands_over {
            tokio::time::sleep(HANDOVER).await;
        }
        if !change.closing.is_empty() {
            self.workers.tell(|_| Command::Close(change.closing.clone())).await;
        }
    }

    fn needs_restart(&self) -> Vec<&'static str> {
        let workers = self.config.workers != self.fixed.workers
            && worker_count(&self.config) != self.limits.workers;
        let changed = [("workers", workers), ("admin", self.config.admin != self.fixed.admin)];
        let keys: Vec<_> =
            changed.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect();
        for key in &keys {
            tracing::warn!(
                "the change to `{key}` needs a restart; the rest of the config is applied"
            );
        }
        keys
    }
}

fn worker_count(config: &Config) -> NonZeroUsize {
    // The standard library takes CPU affinity and the cgroup quota into account.
    let given = config.workers.and_then(|workers| NonZeroUsize::new(workers.get() as usize));
    given.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
}

fn host_names(config: &Config) -> HashSet<Wanted> {
    let unnamed = config.listeners.iter().filter_map(|listener| listener.upstreams.as_ref());
    let upstreams = config.pools.values().map(|pool| &pool.upstreams).chain(unnamed).flatten();
    upstreams.filter_map(|upstream| Wanted::of(&upstream.address)).collect()
}

/// It is served all the same: refusing it would take down every other name too.
fn warn_of_expired(credentials: &Credentials) {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |age| age.as_secs().cast_signed());
    for (file, _) in credentials.expiries.iter().filter(|&(_, &expires)| expires < now) {
        tracing::warn!(file, "the certificate has expired");
    }
}

/// How long a wildcard socket stays open beside the narrower one that replaces it, so that
/// handshakes and replies already under way can finish. It is a generous round trip.
const HANDOVER: Duration = Duration::from_millis(250);
