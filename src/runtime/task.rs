//! Tasks with an owner.

use std::{cell::Cell, rc::Rc};

use tokio::{sync::Notify, task::JoinHandle};

/// A task on this thread that ends when its handle is dropped.
pub struct Task(JoinHandle<()>);

impl Task {
    pub fn spawn(future: impl Future<Output = ()> + 'static) -> Self {
        Self(tokio::task::spawn_local(future))
    }

    /// Ends the task, and waits until all that it owned is dropped.
    pub async fn stop(self) {
        self.0.abort();
        self.finished().await;
    }

    pub async fn finished(mut self) {
        // A panic has been reported by the panic hook already.
        let _ = (&mut self.0).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Tasks that a drain waits for.
#[derive(Default)]
pub struct TaskGroup {
    running: Cell<usize>,
    emptied: Notify,
}

impl TaskGroup {
    /// Holds `guard` until the task ends. Takes a function and not its future, which the task would
    /// have to keep room for twice.
    pub fn spawn<F: Future<Output = ()>>(
        self: &Rc<Self>,
        guard: impl Sized + 'static,
        run: impl FnOnce() -> F + 'static,
    ) {
        self.running.set(self.running.get() + 1);
        let member = Member(self.clone());
        tokio::task::spawn_local(async move {
            run().await;
            drop((guard, member));
        });
    }

    pub async fn until_empty(&self) {
        while self.running.get() > 0 {
            self.emptied.notified().await;
        }
    }
}

struct Member(Rc<TaskGroup>);

impl Drop for Member {
    fn drop(&mut self) {
        self.0.running.set(self.0.running.get() - 1);
        if self.0.running.get() == 0 {
            self.0.emptied.notify_waiters();
        }
    }
}
