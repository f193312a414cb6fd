//! Tells when a file has changed and is whole.
//!
//! Events are only hints. What counts is the file's [`Stamp`], found by following the path afresh,
//! so it makes no difference whether the file was rewritten, renamed over, or swapped behind a
//! symlink as the kubelet does. A slow poll covers what inotify cannot see.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use notify::{
    Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _,
    event::{AccessKind, ModifyKind},
};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use tokio::sync::Notify;

pub struct Watcher {
    path: PathBuf,
    /// The stamp of the content last reported.
    seen: Option<Stamp>,
    inotify: Option<RecommendedWatcher>,
    watched: Vec<PathBuf>,
    shared: Arc<Shared>,
}

/// Changes whenever the content may have. The change time cannot be set back, as the modification time can.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

/// Shared with inotify's thread.
#[derive(Default)]
struct Shared {
    hint: Notify,
    writes: Mutex<Writes>,
}

/// What is known of writes in place, which show half a file until they are done.
#[derive(Default)]
struct Writes {
    /// The file behind all symlinks.
    target: PathBuf,
    /// Written to, and not yet closed.
    open: bool,
    last: Option<Instant>,
}

impl Watcher {
    /// Call this before first reading the file, so that no change falls between the two.
    pub fn new(path: &Path) -> Self {
        if is_mount_point(path) {
            tracing::warn!(
                "{} is mounted as a single file, as Kubernetes does for `subPath`, so updates to a \
                 ConfigMap will never reach it; mount the directory instead",
                path.display()
            );
        }
        let shared = Arc::new(Shared::default());
        let handler = shared.clone();
        // Opens and reads are left out, or each reload would set off the next.
        let kinds = notify::Config::default()
            .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let inotify = RecommendedWatcher::new(
            move |event: notify::Result<Event>| handler.handle(event.ok().as_ref()),
            kinds,
        )
        .inspect_err(|error| {
            tracing::warn!("cannot use inotify, so the config is only polled: {error}")
        })
        .ok();
        let mut watcher =
            Self { path: path.to_owned(), seen: None, inotify, watched: Vec::new(), shared };
        watcher.rewatch();
        watcher.seen = watcher.stamp();
        watcher
    }

    /// Waits for a change, and returns what `read` made of the file while it stood still.
    /// Cancelling this loses nothing.
    pub async fn next<T>(&mut self, read: impl AsyncFn() -> T) -> T {
        let mut hinted = false;
        loop {
            let stamp = self.stamp();
            if stamp == self.seen {
                hinted = tokio::time::timeout(POLL, self.shared.hint.notified()).await.is_ok();
                continue;
            }
            self.rewatch();
            // A file that was put in place whole needs no time. One that is missing may be in the
            // middle of an editor's save, and of one that only the poll noticed we know nothing.
            let replaced = stamp
                .is_some_and(|stamp| self.seen.is_none_or(|seen| seen.identity != stamp.identity));
            tokio::time::sleep(if replaced && hinted { SETTLE } else { QUIET }).await;
            self.until_closed_and_quiet().await;
            if self.stamp() == stamp {
                let content = read().await;
                if self.stamp() == stamp {
                    self.seen = stamp;
                    return content;
                }
            }
        }
    }

    async fn until_closed_and_quiet(&mut self) {
        let mut warn_at = Some(Instant::now() + LONG_WRITE);
        while self.is_being_written() {
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                tracing::warn!(
                    "{} is still being written; it applies once it is closed, or on HUP",
                    self.path.display()
                );
            }
            tokio::time::sleep(SETTLE).await;
            if std::fs::canonicalize(&self.path)
                .is_ok_and(|target| target != self.shared.writes().target)
            {
                self.rewatch();
            }
        }
    }

    /// Events alone can mislead: `touch` closes a file that another still writes to, and `truncate`
    /// changes one without ever closing it. So the kernel's word counts where it gives one.
    fn is_being_written(&self) -> bool {
        let Writes { open, last, .. } = *self.shared.writes();
        last.is_some_and(|last| last.elapsed() < QUIET)
            || crate::sys::is_open_for_writing(&self.path).unwrap_or(open)
    }

    fn stamp(&self) -> Option<Stamp> {
        let file = std::fs::metadata(&self.path).ok()?;
        Some(Stamp {
            identity: (file.dev(), file.ino()),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }

    /// Watches directories and not the file, since a watch on a file dies with its inode.
    fn rewatch(&mut self) {
        let Ok(target) = std::fs::canonicalize(&self.path) else { return };
        let named_in = std::path::absolute(&self.path)
            .ok()
            .and_then(|path| path.parent()?.canonicalize().ok());
        // Writes to a mounted file are reported in the directory that it was mounted from.
        let lives_in =
            if is_mount_point(&target) { Some(target.as_path()) } else { target.parent() };
        let wanted: Vec<_> = named_in.into_iter().chain(lives_in.map(Path::to_owned)).collect();
        {
            let mut writes = self.shared.writes();
            if writes.target != target {
                *writes = Writes { target, ..Writes::default() };
            }
        }
        let Some(inotify) = &mut self.inotify else { return };
        // Either fails for a directory that has just gone, and the poll makes up for it.
        for path in self.watched.iter().filter(|path| !wanted.contains(path)) {
            let _ = inotify.unwatch(path);
        }
        for path in &wanted {
            let _ = inotify.watch(path, RecursiveMode::NonRecursive);
        }
        self.watched = wanted;
    }
}

impl Shared {
    /// `None` is an error in watching.
    fn handle(&self, event: Option<&Event>) {
        let mut writes = self.writes();
        let Some(event) = event.filter(|event| !event.need_rescan()) else {
            // Events were lost, the closing perhaps among them.
            (writes.open, writes.last) = (false, Some(Instant::now()));
            return self.hint.notify_one();
        };
        match (event.kind, event.paths.contains(&writes.target)) {
            (EventKind::Modify(ModifyKind::Data(_)), true) => {
                (writes.open, writes.last) = (true, Some(Instant::now()))
            }
            (EventKind::Access(AccessKind::Close(_)), true) if writes.open => {
                (writes.open, writes.last) = (false, Some(Instant::now()))
            }
            (
                EventKind::Create(_)
                | EventKind::Remove(_)
                | EventKind::Modify(ModifyKind::Name(_)),
                true,
            ) => writes.open = false,
            // A log file next door is no news.
            (EventKind::Modify(ModifyKind::Data(_)) | EventKind::Access(_), false) => return,
            _ => {}
        }
        self.hint.notify_one();
    }

    fn writes(&self) -> MutexGuard<'_, Writes> {
        self.writes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_mount_point(path: &Path) -> bool {
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|file| file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

const POLL: Duration = Duration::from_secs(1);

/// Time for the events of one change to arrive.
const SETTLE: Duration = Duration::from_millis(20);

/// Spans the gaps in a script that appends piece by piece.
const QUIET: Duration = Duration::from_millis(500);

const LONG_WRITE: Duration = Duration::from_secs(5);
