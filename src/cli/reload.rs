//! Reloads the config when its files change or on SIGHUP. An invalid config never replaces the running one.

use tokio::{signal::unix::Signal, sync::mpsc};

use super::{error::Error, log, signals};
use crate::{
    config::{Report, UsedBy},
    loader::{ConfigInput, ConfigSource, LoadResult, LoadedConfig, Watcher},
    runtime::{self, LONG_RESTART_DELAY, Task, restart_on_panic},
    server::Server,
};

/// What starts a reload. SIGHUP always does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReloadOn {
    FileChange,
    SighupOnly,
}

/// Receives configs from a background task that reads them, and applies them to the server.
pub struct Reloader {
    requests: mpsc::Receiver<ReloadRequest>,
    _reader: Task,
    /// The digest of the running config's files.
    running: [u8; 32],
    /// The last rejection. It is kept so that touching the same invalid file is not reported again.
    rejected: Option<RejectedConfig>,
}

/// A config that was not applied.
#[derive(PartialEq)]
struct RejectedConfig {
    /// The digest of its files, or `None` if the config could not be read.
    digest: Option<[u8; 32]>,
    report: Report,
}

/// The config that the process starts with, and the reloader that watches it.
pub struct InitialConfig {
    pub reloader: Reloader,
    pub source: ConfigSource,
    pub loaded_config: LoadedConfig,
}

/// The result of reading the config again, and what caused the read.
pub struct ReloadRequest {
    trigger: Trigger,
    content: Result<(ConfigSource, LoadResult), Report>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trigger {
    FileChange,
    Sighup,
}

impl Reloader {
    /// Loads the initial config, and starts the task that waits for changes to it.
    pub fn start(input: ConfigInput, reload_on: ReloadOn) -> Result<InitialConfig, Error> {
        let mut sighup = signals::sighup()?;
        // Only a regular file is watched, because a pipe can be read only once.
        let mut watcher = (reload_on == ReloadOn::FileChange && input.path.is_file())
            .then(|| Watcher::new(&input.path));
        let source = input.read()?;
        let loaded = source.load(UsedBy::Binary);
        if let Some(watcher) = &mut watcher {
            watcher.set_referenced_files(&loaded.files);
        }
        let (sender, requests) = mpsc::channel(1);
        let reader = Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
            read_on_trigger(&input, watcher.as_mut(), &mut sighup, &sender).await
        }));
        let reloader = Self { requests, _reader: reader, running: loaded.digest, rejected: None };
        Ok(InitialConfig { reloader, source, loaded_config: loaded.outcome? })
    }

    /// Waits until the config has been read again. This is cancel safe.
    pub async fn next(&mut self) -> Option<ReloadRequest> {
        self.requests.recv().await
    }

    /// Applies a new config. If it is invalid, the old one keeps serving, and the error is logged
    /// and shown in the status.
    pub async fn apply(
        &mut self,
        ReloadRequest { trigger, content }: ReloadRequest,
        server: &mut Server,
    ) {
        let rejection = match content {
            Err(report) => Some(RejectedConfig { digest: None, report }),
            Ok((_, loaded)) if loaded.digest == self.running => {
                if self.rejected.is_some() || trigger == Trigger::Sighup {
                    tracing::info!("nothing to reload: this config is already running");
                }
                server.state().clear_config_error();
                None
            }
            Ok((_, LoadResult { outcome: Err(report), digest, .. })) => {
                Some(RejectedConfig { digest: Some(digest), report })
            }
            Ok((source, LoadResult { outcome: Ok(loaded_config), digest, .. })) => {
                match server.apply(loaded_config).await {
                    Ok(()) => {
                        self.running = digest;
                        if let Some(logs @ [_, ..]) =
                            source.translation().map(|nginx| &nginx.process.error_logs[..])
                        {
                            log::configure(logs);
                        }
                        log_warnings(&source);
                        None
                    }
                    Err(problem) => Some(RejectedConfig {
                        digest: Some(digest),
                        report: source.report(vec![problem]),
                    }),
                }
            }
        };
        if let Some(RejectedConfig { report, .. }) = &rejection
            && (trigger == Trigger::Sighup || rejection != self.rejected)
        {
            log::rejected_config(report);
            server.state().record_rejected_config(report.to_string());
        }
        self.rejected = rejection;
    }
}

pub fn log_warnings(source: &ConfigSource) {
    for warning in source.warnings() {
        tracing::warn!("{warning}");
    }
}

/// Reads the config at each SIGHUP or file change, and sends the result to the [`Reloader`].
async fn read_on_trigger(
    input: &ConfigInput,
    mut watcher: Option<&mut Watcher>,
    sighup: &mut Signal,
    requests: &mpsc::Sender<ReloadRequest>,
) {
    // Read on another thread, so that a large config does not delay the health checks on this one.
    let read = async |trigger| {
        let file = input.path.display().to_string();
        let input = input.clone();
        let content = runtime::run_blocking(move || {
            let source = input.read()?;
            let loaded = source.load(UsedBy::Binary);
            Ok((source, loaded))
        });
        let panicked = || {
            Err(Report::whole_file(
                &file,
                "evenkeel panicked while reading this file; this is a bug",
            ))
        };
        ReloadRequest { trigger, content: content.await.unwrap_or_else(panicked) }
    };
    loop {
        let file_change = async {
            match &mut watcher {
                Some(watcher) => watcher.next(async || read(Trigger::FileChange).await).await,
                None => std::future::pending().await,
            }
        };
        let request = tokio::select! {
            _ = sighup.recv() => read(Trigger::Sighup).await,
            request = file_change => request,
        };
        if let Some(watcher) = &mut watcher {
            if request.trigger == Trigger::Sighup {
                watcher.invalidate();
            }
            if let Ok((_, loaded)) = &request.content {
                watcher.set_referenced_files(&loaded.files);
            }
        }
        if requests.send(request).await.is_err() {
            return;
        }
    }
}
