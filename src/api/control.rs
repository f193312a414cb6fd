//! The control thread of an embedded server, which carries out the commands of its handle.

use std::collections::HashMap;

use tokio::sync::{mpsc, oneshot};

use super::{Config, Error, ErrorKind};
use crate::{
    config::{self, Name, Problem, Report, Style, Upstream, UsedBy},
    server::{DrainAction, Server, ServerEvent, StopMode},
};

/// A request from the [`Server`](super::Server) handle to the control thread.
pub enum Command {
    Apply(Box<Config>, Reply),
    SetUpstreams {
        pool: String,
        upstreams: toml::Value,
        reply: Reply,
    },
    Drain {
        action: DrainAction,
        pool: String,
        upstream: String,
        reply: Reply,
    },
    ReopenLogs,
    /// The control thread drops the sender once the shutdown is complete.
    ShutDown(oneshot::Sender<()>),
}

pub type Reply = oneshot::Sender<Result<(), Error>>;

struct Control {
    server: Server,
    /// The lists that `set_upstreams` has set, which outlast a reload.
    upstreams: HashMap<Name, Vec<Upstream>>,
}

/// Runs until the server is shut down, its handle is dropped or a worker dies.
pub async fn run(server: Server, mut commands: mpsc::Receiver<Command>) {
    let mut control = Control { server, upstreams: HashMap::new() };
    let shutdown_reply = loop {
        tokio::select! {
            command = commands.recv() => match command {
                Some(Command::Apply(config, reply)) => {
                    let _ = reply.send(control.apply(*config).await);
                }
                Some(Command::SetUpstreams { pool, upstreams, reply }) => {
                    let _ = reply.send(control.set_upstreams(&pool, upstreams).await);
                }
                Some(Command::Drain { action, pool, upstream, reply }) => {
                    let drained = control.server.drain_upstream(action, &pool, &upstream);
                    let _ = reply.send(drained.map_err(|error| Error::new(ErrorKind::NotFound, error)));
                }
                Some(Command::ShutDown(reply)) => {
                    tokio::select! {
                        () = control.server.drain() => {}
                        // The handle was dropped, because the shutdown was cancelled.
                        _ = commands.recv() => {}
                    }
                    break Some(reply);
                }
                Some(Command::ReopenLogs) => control.server.reopen_logs(),
                None => break None,
            },
            event = control.server.next_event() => match event {
                ServerEvent::Outdated(change) => control.server.refresh(change).await,
                ServerEvent::WorkerDied => {
                    tracing::error!("a worker thread has panicked, so the server stops");
                    break None;
                }
            },
        }
    };
    control.server.stop(if shutdown_reply.is_some() { StopMode::Graceful } else { StopMode::Fast });
    // Only now may `shutdown` return.
    drop(shutdown_reply);
}

impl Control {
    /// Applies `config`. If that fails, the reason is also recorded for the status.
    async fn apply(&mut self, Config { source, mut loaded }: Config) -> Result<(), Error> {
        let result = match replace_upstreams(&mut loaded.config, &self.upstreams) {
            Ok(()) => self
                .server
                .apply(loaded)
                .await
                .map_err(|problem| (ErrorKind::Resource, vec![problem])),
            Err(problems) => Err((ErrorKind::Config, problems)),
        };
        let Err((kind, problems)) = result else {
            self.upstreams.retain(|name, _| self.server.config().pools.contains_key(name));
            return Ok(());
        };
        let report = source.report(problems);
        self.server.state().record_rejected_config(report.to_string());
        Err(Error::new(kind, report.render(Style::Plain)))
    }

    async fn set_upstreams(&mut self, pool: &str, upstreams: toml::Value) -> Result<(), Error> {
        let mut config = self.server.config().clone();
        let Some(name) = config.pools.keys().find(|name| name.as_str() == pool).cloned() else {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("the config has no `[pool]` named {pool:?}"),
            ));
        };
        let to_error = |problems| {
            Error::new(
                ErrorKind::Config,
                Report::from_key_paths("set_upstreams", problems).render(Style::Plain),
            )
        };
        let upstreams =
            config::toml::from_value(upstreams).map_err(|problem| to_error(vec![problem]))?;
        let changed = HashMap::from([(name, upstreams)]);
        replace_upstreams(&mut config, &changed).map_err(to_error)?;
        self.server.replace_pools(config.pools).await;
        self.upstreams.extend(changed);
        Ok(())
    }
}

/// Gives the pools of `config` these `upstreams`, and validates the result.
fn replace_upstreams(
    config: &mut config::Config,
    upstreams: &HashMap<Name, Vec<Upstream>>,
) -> Result<(), Vec<Problem>> {
    if upstreams.is_empty() {
        return Ok(());
    }
    for (name, list) in upstreams {
        if let Some(pool) = config.pools.get_mut(name) {
            pool.upstreams.clone_from(list);
            pool.may_be_empty = true;
        }
    }
    let problems = config.problems(UsedBy::Library);
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}
