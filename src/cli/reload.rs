//! Reloads the config when its files change or on SIGHUP. An invalid config never replaces the running one.

use std::path::PathBuf;

use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
};

use super::{
    error::Error,
    log, signals,
    upstream_lists::{ListPaths, ListWatcher},
};
use crate::{
    config::{Report, UsedBy},
    loader::{ConfigInput, ConfigSource, LoadResult, LoadedConfig, UpstreamLists, Watcher},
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
    reload_on: ReloadOn,
    /// Follows the lists of upstreams that the running config names, if it names any.
    list_watcher: Option<ListWatcher>,
    /// The digest of the running config's files.
    running: watch::Sender<[u8; 32]>,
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

/// Something that has been read again.
pub enum Update {
    Config(Box<ReloadRequest>),
    UpstreamLists(UpstreamLists),
}

/// The files and the digest of a config that has lists of upstreams.
///
/// The kubelet replaces all the files of a `ConfigMap` whenever one of them changes. Comparing the
/// digest shows, without parsing, that only a list has changed.
#[derive(Clone)]
struct LastLoad {
    files: Vec<PathBuf>,
    digest: [u8; 32],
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
        let last_load = LastLoad::of(&loaded);
        let (running, running_digest) = watch::channel(loaded.digest);
        let reader = Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
            let watcher = watcher.as_mut();
            read_on_trigger(
                &input,
                last_load.clone(),
                &running_digest,
                watcher,
                &mut sighup,
                &sender,
            )
            .await
        }));
        let mut reloader = Self {
            requests,
            _reader: reader,
            reload_on,
            list_watcher: None,
            running,
            rejected: None,
        };
        let loaded_config = loaded.outcome?;
        reloader.watch_lists(ListPaths::of(&loaded_config));
        Ok(InitialConfig { reloader, source, loaded_config })
    }

    /// Waits until the config or its lists of upstreams have been read again. This is cancel safe.
    pub async fn next(&mut self) -> Option<Update> {
        let next_lists = async { self.list_watcher.as_mut()?.next().await };
        tokio::select! {
            request = self.requests.recv() => request.map(Box::new).map(Update::Config),
            Some(lists) = next_lists => Some(Update::UpstreamLists(lists)),
        }
    }

    pub async fn apply(&mut self, update: Update, server: &mut Server) {
        match update {
            Update::Config(request) => self.reload(*request, server).await,
            Update::UpstreamLists(lists) => server.replace_upstream_lists(lists).await,
        }
    }

    /// Applies a new config. If it is invalid, the old one keeps serving, and the error is logged
    /// and shown in the status.
    async fn reload(
        &mut self,
        ReloadRequest { trigger, content }: ReloadRequest,
        server: &mut Server,
    ) {
        let rejection = match content {
            Err(report) => Some(RejectedConfig { digest: None, report }),
            Ok((_, loaded)) if loaded.digest == *self.running.borrow() => {
                if self.rejected.is_some() || trigger == Trigger::Sighup {
                    tracing::info!("nothing to reload: this config is already running");
                }
                server.state().clear_config_error();
                if let (Trigger::Sighup, Ok(loaded_config)) = (trigger, loaded.outcome) {
                    self.watch_lists(ListPaths::of(&loaded_config));
                    server.replace_upstream_lists(loaded_config.upstream_lists).await;
                }
                None
            }
            Ok((_, LoadResult { outcome: Err(report), digest, .. })) => {
                Some(RejectedConfig { digest: Some(digest), report })
            }
            Ok((source, LoadResult { outcome: Ok(loaded_config), digest, .. })) => {
                let list_paths = ListPaths::of(&loaded_config);
                match server.apply(loaded_config).await {
                    Ok(()) => {
                        self.watch_lists(list_paths);
                        self.running.send_replace(digest);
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

    fn watch_lists(&mut self, paths: ListPaths) {
        if self.reload_on == ReloadOn::FileChange {
            self.list_watcher = ListWatcher::start(paths);
        }
    }
}

impl LastLoad {
    fn of(loaded: &LoadResult) -> Option<Self> {
        let has_lists =
            loaded.outcome.as_ref().is_ok_and(|config| !config.upstream_lists.is_empty());
        has_lists.then(|| Self { files: loaded.files.clone(), digest: loaded.digest })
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
    mut last_load: Option<LastLoad>,
    running_digest: &watch::Receiver<[u8; 32]>,
    mut watcher: Option<&mut Watcher>,
    sighup: &mut Signal,
    requests: &mpsc::Sender<ReloadRequest>,
) {
    loop {
        let file_change = async {
            let read_changed = async || {
                // A config that could not be applied is tried again, even if it is unchanged.
                let applied =
                    last_load.clone().filter(|last| last.digest == *running_digest.borrow());
                read(input, Trigger::FileChange, applied).await
            };
            match &mut watcher {
                Some(watcher) => watcher.next(read_changed).await,
                None => std::future::pending().await,
            }
        };
        let request = tokio::select! {
            _ = sighup.recv() => read(input, Trigger::Sighup, None).await,
            request = file_change => request,
        };
        let Some(request) = request else { continue };
        let loaded = request.content.as_ref().ok().map(|(_, loaded)| loaded);
        last_load = loaded.and_then(LastLoad::of);
        if let Some(watcher) = &mut watcher {
            if request.trigger == Trigger::Sighup {
                watcher.invalidate();
            }
            if let Some(loaded) = loaded {
                watcher.set_referenced_files(&loaded.files);
            }
        }
        if requests.send(request).await.is_err() {
            return;
        }
    }
}

/// Reads and loads the config. Returns `None` if it is the same as at `last_load`.
///
/// This works on another thread, so that a large config does not delay the health checks on this
/// one.
async fn read(
    input: &ConfigInput,
    trigger: Trigger,
    last_load: Option<LastLoad>,
) -> Option<ReloadRequest> {
    let file = input.path.display().to_string();
    let input = input.clone();
    let content = runtime::run_blocking(move || {
        let source = input.read()?;
        if last_load.is_some_and(|last| source.digest_with(&last.files) == last.digest) {
            return Ok(None);
        }
        let loaded = source.load(UsedBy::Binary);
        Ok(Some((source, loaded)))
    });
    let panicked = || {
        Err(Report::whole_file(&file, "evenkeel panicked while reading this file; this is a bug"))
    };
    let content = content.await.unwrap_or_else(panicked).transpose()?;
    Some(ReloadRequest { trigger, content })
}
