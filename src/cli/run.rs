//! `evenkeel run`: the life of the process, from start to drain.

use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    Error, args,
    reload::{Follow, Reloader},
    signals::{self, Stop},
};
use crate::{
    config::Config,
    net::tls::Credentials,
    server::{Need, Server, StartError},
};

pub async fn from_args(args: args::Run) -> Result<(), Error> {
    let follow = if args.no_watch { Follow::HupOnly } else { Follow::Changes };
    let process = match args.inline_config() {
        Some(config) => Process::without_file(config).await?,
        None => Process::with_file(&args.file.path(), follow).await?,
    };
    process.serve().await
}

pub struct Process {
    stop: Stop,
    server: Server,
    reloader: Option<Reloader>,
}

impl Process {
    pub async fn with_file(path: &Path, follow: Follow) -> Result<Self, Error> {
        let stop = set_up()?;
        let (reloader, source, loaded) = Reloader::start(path, follow, signals::hang_up()?)?;
        let (config, credentials) = loaded.outcome?;
        let server = Server::start(config, credentials, Some(source.sha256.clone()))
            .await
            .map_err(|error| match error {
                StartError::Config(problem) => Error::Config(source.report(vec![problem])),
                StartError::Worker(_) => error.into(),
            })?;
        Ok(Self { stop, server, reloader: Some(reloader) })
    }

    async fn without_file(config: Config) -> Result<Self, Error> {
        let stop = set_up()?;
        // There is nothing to reload, but HUP must not kill the process.
        drop(signals::hang_up()?);
        if let Some(problem) = config.problems().into_iter().next() {
            return Err(StartError::Config(problem).into());
        }
        Ok(Self {
            stop,
            server: Server::start(config, Credentials::default(), None).await?,
            reloader: None,
        })
    }

    /// Serves until a signal says to stop.
    pub async fn serve(self) -> Result<(), Error> {
        let Self { mut stop, mut server, mut reloader } = self;
        loop {
            tokio::select! {
                () = stop.next() => break,
                need = server.need() => match need {
                    Need::Refresh => server.refresh().await,
                    Need::Exit => return Err(Error::WorkerDied),
                },
                Some(reading) = async { reloader.as_mut()?.next().await } => {
                    if let Some(reloader) = &mut reloader {
                        reloader.apply(reading, &mut server).await;
                    }
                }
            }
        }
        tracing::info!("shutting down; a second signal exits at once");
        tokio::select! {
            () = server.shut_down() => tracing::info!("stopped"),
            () = stop.next() => tracing::warn!("exiting without waiting for work in flight"),
        }
        Ok(())
    }
}

fn set_up() -> std::io::Result<Stop> {
    // The usual soft limit of 1,024 is there for programs that use select(). If this fails, we
    // work within it.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Stop::install()
}
