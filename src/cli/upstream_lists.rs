//! Follows the files that the running config's `upstreams_from` name.
//!
//! This is independent of reloads, so the upstreams stay current while a new config is rejected.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use tokio::sync::mpsc;

use crate::{
    config::FilePath,
    loader::{LoadedConfig, UpstreamList, UpstreamLists, Watcher},
    runtime::{self, LONG_RESTART_DELAY, Task, restart_on_panic},
};

/// Receives the lists from a background task that reads them whenever one of them changes.
pub struct ListWatcher {
    lists: mpsc::Receiver<UpstreamLists>,
    _reader: Task,
}

/// Each list's path as the config gives it, and its absolute path.
#[derive(Clone)]
pub struct ListPaths(Vec<(FilePath, PathBuf)>);

impl ListPaths {
    pub fn of(loaded: &LoadedConfig) -> Self {
        let absolute = |file: &FilePath| loaded.config.directory.join(file.as_path());
        Self(loaded.upstream_lists.keys().map(|file| (file.clone(), absolute(file))).collect())
    }
}

impl ListWatcher {
    /// Returns `None` if there are no files to watch.
    pub fn start(files: ListPaths) -> Option<Self> {
        let paths: Vec<_> = files.0.iter().map(|(_, path)| path.clone()).collect();
        let (first, others) = paths.split_first()?;
        let mut watcher = Watcher::new(first);
        watcher.set_referenced_files(others);
        let (sender, lists) = mpsc::channel(1);
        let reader = Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
            read_on_change(&files, &mut watcher, &sender).await
        }));
        Some(Self { lists, _reader: reader })
    }

    /// Waits until the lists have been read again, and returns those that are valid. This is cancel
    /// safe.
    pub async fn next(&mut self) -> Option<UpstreamLists> {
        self.lists.recv().await
    }
}

async fn read_on_change(
    files: &ListPaths,
    watcher: &mut Watcher,
    sender: &mpsc::Sender<UpstreamLists>,
) {
    let read = async || {
        let files = files.0.clone();
        let read_all = move || -> Vec<_> {
            files.into_iter().map(|(file, path)| (file, UpstreamList::read(&path))).collect()
        };
        runtime::run_blocking(read_all).await.unwrap_or_default()
    };
    // A file may have changed since it was read with the config.
    watcher.invalidate();
    let mut logged_errors = HashMap::new();
    loop {
        let mut lists = UpstreamLists::new();
        let mut errors = HashMap::new();
        for (file, result) in watcher.next(&read).await {
            match result {
                Ok(list) => {
                    lists.insert(file, Arc::new(list));
                }
                Err(error) => {
                    let error = error.to_string();
                    if logged_errors.get(&file) != Some(&error) {
                        tracing::error!(%file, "a list of upstreams was rejected, so its last upstreams stay: {error}");
                    }
                    errors.insert(file, error);
                }
            }
        }
        logged_errors = errors;
        if sender.send(lists).await.is_err() {
            return;
        }
    }
}
