//! Work that goes on without a client, such as a mirrored request.

use std::{cell::Cell, rc::Rc, time::Duration};

use crate::runtime;

/// Caps one worker's background tasks of one kind, which connection limits do not count.
#[derive(Clone, Default)]
pub struct BackgroundTasks(Rc<Cell<usize>>);

struct Slot(BackgroundTasks);

impl BackgroundTasks {
    pub fn is_full(&self) -> bool {
        self.0.get() >= MAX_TASKS
    }

    /// Runs `work` in a task of its own, or drops it if there are too many already.
    pub fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        self.spawn_with_timeout(MAX_TIME, work);
    }

    fn spawn_with_timeout(&self, timeout: Duration, work: impl Future<Output = ()> + 'static) {
        if self.is_full() {
            return;
        }
        self.0.update(|count| count + 1);
        let slot = Slot(self.clone());
        runtime::spawn(async move {
            let _slot = slot;
            let _ = tokio::time::timeout(timeout, work).await;
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.0.update(|count| count - 1);
    }
}

/// Each task may hold a connection to an upstream. This many leave descriptors for real requests.
const MAX_TASKS: usize = 256;

/// The usual timeouts end a task that stalls. This ends one whose upstream sends for ever.
const MAX_TIME: Duration = Duration::from_secs(600);

#[cfg(test)]
mod tests {
    use tokio::task::LocalSet;

    use super::*;

    #[tokio::test]
    async fn at_most_256_tasks_run_and_each_ends_at_its_timeout() {
        let tasks = BackgroundTasks::default();
        let local = LocalSet::new();
        let spawning = async {
            for _ in 0..300 {
                tasks.spawn_with_timeout(Duration::from_millis(1), std::future::pending());
            }
            assert_eq!(tasks.0.get(), 256);
        };
        local.run_until(spawning).await;
        // A `LocalSet` completes once all its tasks have ended.
        tokio::time::timeout(Duration::from_secs(30), local).await.unwrap();
        assert_eq!(tasks.0.get(), 0);
    }
}
