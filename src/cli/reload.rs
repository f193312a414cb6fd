//! Reads the config again when it changes or on HUP, and decides what that means for the server.

use std::path::{Path, PathBuf};

use tokio::{signal::unix::Signal, sync::mpsc};

use crate::{
    config::{Config, Report},
    runtime::Task,
    server::Server,
    source::{Source, Watcher},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Changes,
    HupOnly,
}

pub struct Reloader {
    readings: mpsc::Receiver<Reading>,
    _reader: Task,
    /// The SHA-256 of the file that is being served.
    running: String,
    /// The last rejection, so that touching a bad file does not count as another.
    rejected: Option<(Option<String>, Report)>,
}

pub struct Reading {
    cause: Cause,
    content: Result<(Source, Result<Config, Report>), Report>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Change,
    Hup,
}

impl Reloader {
    /// Also gives the file's first content.
    pub fn start(path: &Path, follow: Follow, hang_up: Signal) -> Result<(Self, Source), Report> {
        // A pipe can be read only once.
        let watcher = (follow == Follow::Changes && path.is_file()).then(|| Watcher::new(path));
        let source = Source::read(path)?;
        let (sender, readings) = mpsc::channel(1);
        let reader = Task::spawn(read_on_cue(path.to_owned(), watcher, hang_up, sender));
        Ok((
            Self { readings, _reader: reader, running: source.sha256.clone(), rejected: None },
            source,
        ))
    }

    /// Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Reading> {
        self.readings.recv().await
    }

    pub async fn apply(&mut self, Reading { cause, content }: Reading, server: &mut Server) {
        let rejection = match content {
            Err(report) => Some((None, report)),
            Ok((source, _)) if source.sha256 == self.running => {
                if self.rejected.is_some() || cause == Cause::Hup {
                    tracing::info!("the config file holds what is already running");
                }
                server.reconcile();
                None
            }
            Ok((source, Err(report))) => Some((Some(source.sha256), report)),
            Ok((source, Ok(config))) => {
                match server.apply(config, Some(source.sha256.clone())).await {
                    Ok(()) => {
                        self.running = source.sha256;
                        None
                    }
                    Err(problem) => Some((Some(source.sha256.clone()), source.report(problem))),
                }
            }
        };
        if let Some((_, report)) = &rejection
            && (cause == Cause::Hup || rejection != self.rejected)
        {
            tracing::error!(
                "config rejected; the old one keeps serving\n{}",
                report.render(crate::config::Style::Plain)
            );
            server.reject(report.to_string());
        }
        self.rejected = rejection;
    }
}

async fn read_on_cue(
    path: PathBuf,
    mut watcher: Option<Watcher>,
    mut hang_up: Signal,
    readings: mpsc::Sender<Reading>,
) {
    // A large file takes a while, and health checks must not wait for it.
    let read = async |cause| {
        let (path, file) = (path.clone(), path.display().to_string());
        let content = tokio::task::spawn_blocking(move || {
            let source = Source::read(&path)?;
            let config = source.parse();
            Ok((source, config))
        });
        let panicked =
            |_| Err(Report::whole_file(&file, "evenkeel failed while reading it; this is a bug"));
        Reading { cause, content: content.await.unwrap_or_else(panicked) }
    };
    loop {
        let reading = tokio::select! {
            _ = hang_up.recv() => read(Cause::Hup).await,
            Some(reading) = async { Some(watcher.as_mut()?.next(async || read(Cause::Change).await).await) } => reading,
        };
        if readings.send(reading).await.is_err() {
            return;
        }
    }
}
