//! Settings that change under the tasks that use them.

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    rc::Rc,
    task::Poll,
    time::Instant,
};

use tokio::sync::Notify;

/// The newest `T`, and word of when to wind down. The last `T` stays readable after that.
pub struct Live<T> {
    value: RefCell<Rc<T>>,
    closing_since: Cell<Option<Instant>>,
    closing: Notify,
}

impl<T> Live<T> {
    pub fn new(value: T) -> Rc<Self> {
        Rc::new(Self {
            value: RefCell::new(Rc::new(value)),
            closing_since: Cell::new(None),
            closing: Notify::new(),
        })
    }

    pub fn get(&self) -> Rc<T> {
        self.value.borrow().clone()
    }

    pub fn set(&self, value: T) {
        self.value.replace(Rc::new(value));
    }

    pub fn close(&self) {
        self.closing_since.set(self.closing_since.get().or_else(|| Some(Instant::now())));
        self.closing.notify_waiters();
    }

    pub fn closing_since(&self) -> Option<Instant> {
        self.closing_since.get()
    }

    /// Returns once closing has begun.
    pub async fn closed(&self) {
        if self.closing_since().is_none() {
            self.closing.notified().await;
        }
    }

    /// Drives a whole task with `poll`, which is also called when closing begins.
    ///
    /// A task keeps one waker for life, so it is registered once rather than at every poll.
    pub async fn drive<R>(
        &self,
        mut poll: impl FnMut(&mut std::task::Context<'_>) -> Poll<R>,
    ) -> R {
        let mut closing = pin!(self.closing.notified());
        let mut registered = false;
        std::future::poll_fn(|cx| {
            if !registered {
                registered = true;
                let _ = closing.as_mut().poll(cx);
            }
            poll(cx)
        })
        .await
    }
}
