//! `evenkeel run`: starts the server, handles signals and reloads, and shuts down gracefully.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    args,
    error::Error,
    log,
    reload::{self, InitialConfig, ReloadOn, Reloader},
    signals::{self, ReopenSignals, SignalStyle, StopSignals},
    systemd,
    upgrade::{self, HandoverSocket, Next, Procedure, TakeOverError, Upgrades},
    user,
};
use crate::{
    config::{Config, UsedBy},
    loader::LoadedConfig,
    net::inherited::Inherited,
    server::{Embedding, Server, ServerEvent, StartError, StopMode},
};

pub async fn from_args(args: args::Run, sockets: io::Result<Inherited>) -> Result<(), Error> {
    let origin = Origin::find(sockets?)?;
    let reload_on = if args.no_watch { ReloadOn::SighupOnly } else { ReloadOn::FileChange };
    let process = if let Some(config) = args.inline_config() {
        Process::without_file(config, origin).await?
    } else {
        let initial = Reloader::start(args.input(), reload_on)?;
        if !origin.is_upgrade()
            && let Some(warning) = user::switch(&initial.source, &initial.loaded_config.config)?
        {
            tracing::warn!("{warning}");
        }
        reload::log_warnings(&initial.source);
        Process::with_file(initial, origin, Procedure::Native).await?
    };
    process.serve().await
}

/// Where the process comes from.
pub enum Origin {
    /// It starts anew, perhaps with sockets from systemd.
    Fresh(Inherited),
    /// An upgrade has started it, as the user that the old process had become.
    Upgrade(HandoverSocket),
}

impl Origin {
    pub fn find(sockets: Inherited) -> Result<Self, Error> {
        Ok(upgrade::handshake()?.map_or(Self::Fresh(sockets), Self::Upgrade))
    }

    pub fn is_upgrade(&self) -> bool {
        matches!(self, Self::Upgrade(_))
    }
}

/// A started server, with the signal handlers and the reloader that control it.
pub struct Process {
    stop: StopSignals,
    reopen: ReopenSignals,
    upgrades: Upgrades,
    server: Server,
    /// `None` if the config came from flags.
    reloader: Option<Reloader>,
}

impl Process {
    /// Starts a server whose config is reloaded from a file.
    pub async fn with_file(
        InitialConfig { reloader, source, loaded_config }: InitialConfig,
        origin: Origin,
        procedure: Procedure,
    ) -> Result<Self, Error> {
        match Self::start(loaded_config, origin, procedure).await {
            Ok(process) => Ok(Self { reloader: Some(reloader), ..process }),
            Err(
                Error::Start(StartError::Config(problem))
                | Error::TakeOver(TakeOverError::Start(StartError::Config(problem))),
            ) => Err(Error::Config(source.report(vec![problem]))),
            Err(error) => Err(error),
        }
    }

    /// Validates a config that came from flags, and starts a server on it.
    async fn without_file(config: Config, origin: Origin) -> Result<Self, Error> {
        if let Some(problem) = config.problems(UsedBy::Binary).into_iter().next() {
            return Err(StartError::Config(problem).into());
        }
        let loaded = LoadedConfig { config, ..LoadedConfig::default() };
        Self::start(loaded, origin, Procedure::Native).await
    }

    /// Installs the signal handlers, starts the server, and announces that it is serving.
    async fn start(
        loaded: LoadedConfig,
        origin: Origin,
        procedure: Procedure,
    ) -> Result<Self, Error> {
        raise_open_files_limit();
        signals::ignore_sigxfsz()?;
        let mut stop = StopSignals::install()?;
        let reopen = ReopenSignals::install()?;
        let mut upgrades = Upgrades::new(procedure)?;
        let (server, predecessor) = match origin {
            Origin::Fresh(sockets) => {
                (Server::start(loaded, sockets, Embedding::default()).await?, None)
            }
            Origin::Upgrade(socket) => {
                let (server, predecessor) = socket.take_over(loaded, &mut stop).await?;
                (server, Some(predecessor))
            }
        };
        upgrades.announce(predecessor).await;
        Ok(Self { stop, reopen, upgrades, server, reloader: None })
    }

    /// Serves until a stop signal arrives, an upgrade replaces the process or a worker dies, and
    /// then shuts the server down.
    pub async fn serve(self) -> Result<(), Error> {
        let Self { mut stop, mut reopen, mut upgrades, mut server, mut reloader } = self;
        release_free_memory();
        let requested = loop {
            let allows_reload = upgrades.allows_reload();
            let next_reload = async { reloader.as_mut()?.next().await };
            tokio::select! {
                requested = stop.next() => {
                    if upgrades.handle_stop(requested, &mut server).await == Next::Stop {
                        break Some(requested);
                    }
                }
                signal = reopen.next() => {
                    server.reopen_logs();
                    log::reopen();
                    upgrades.handle_reopen(signal, &server).await;
                }
                event = upgrades.next() => {
                    if upgrades.handle(event, &mut server).await == Next::Stop {
                        break None;
                    }
                }
                event = server.next_event() => match event {
                    ServerEvent::Outdated(change) => server.refresh(change).await,
                    ServerEvent::WorkerDied => {
                        upgrades.handle_stop(StopMode::Fast, &mut server).await;
                        server.stop(StopMode::Fast);
                        return Err(Error::WorkerDied);
                    }
                },
                Some(update) = next_reload, if allows_reload => {
                    if let Some(reloader) = &mut reloader {
                        reloader.apply(update, &mut server).await;
                        release_free_memory();
                    }
                }
            }
        };
        shut_down(server, requested, stop, reopen, upgrades).await;
        Ok(())
    }
}

/// Drains and stops the server. `requested` is `None` if an upgrade has ended the serving, and not
/// a stop signal.
async fn shut_down(
    server: Server,
    requested: Option<StopMode>,
    mut stop: StopSignals,
    mut reopen: ReopenSignals,
    mut upgrades: Upgrades,
) {
    let style = if upgrades.follows_nginx() { SignalStyle::Nginx } else { SignalStyle::Native };
    let is_replaced = upgrades.is_replaced();
    if !is_replaced {
        systemd::notify_stopping();
    }
    if style == SignalStyle::Nginx && requested == Some(StopMode::Fast) {
        return server.stop(StopMode::Fast);
    }
    tracing::info!("shutting down gracefully; a second signal exits at once");
    let drained = async {
        if is_replaced { server.drain_after_upgrade().await } else { server.drain().await }
    };
    let cut_short = async {
        // `systemctl stop` signals both processes, and that is only the first signal for each.
        if requested.is_none() && style == SignalStyle::Native {
            stop.next().await;
        }
        stop.next_in_drain(style).await;
    };
    let mode = tokio::select! {
        () = drained => StopMode::Graceful,
        () = cut_short => {
            tracing::warn!("exiting without waiting for work in flight");
            StopMode::Fast
        }
        () = upgrades.handle_signals_while_stopping(&mut reopen, &server) => StopMode::Fast,
    };
    server.stop(mode);
    tracing::info!("stopped");
}

/// Returns all free memory to the system. Loading a config takes several times the memory that
/// serving it does.
fn release_free_memory() {
    mimalloc::collect(true);
}

/// The usual soft limit of 1,024 exists for programs that use `select()`. If it cannot be raised,
/// the server runs with it.
fn raise_open_files_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
