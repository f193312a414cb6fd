//! Catches and counts panics, so that a panic ends only the task or job that it happens in.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;

/// Returns how many panics have been caught in the whole process.
pub fn panic_count() -> u64 {
    PANICS.load(Relaxed)
}

/// Runs `work` until it returns. After a panic, waits for `delay` and starts it again. This is for
/// work that many clients depend on, such as a listener or a health check.
pub async fn restart_on_panic(delay: Duration, mut work: impl AsyncFnMut()) {
    while catch_panic(work()).await.is_none() {
        tokio::time::sleep(delay).await;
    }
}

/// Runs `future`, and returns `None` if it panics. The panic hook has already logged the panic by
/// then.
pub fn catch_panic<F: Future>(future: F) -> impl Future<Output = Option<F::Output>> {
    CatchPanic { future }
}

/// Like [`catch_panic`], for a synchronous function.
pub fn catch_panic_sync<T>(work: impl FnOnce() -> T) -> Option<T> {
    // Shared state stays consistent because it is updated by guards, which unwinding drops.
    let outcome = catch_unwind(AssertUnwindSafe(work)).ok();
    if outcome.is_none() {
        PANICS.fetch_add(1, Relaxed);
    }
    outcome
}

pin_project! {
    /// A hand-written future, because an `async fn` would store `future` twice.
    struct CatchPanic<F> {
        #[pin]
        future: F,
    }
}

impl<F: Future> Future for CatchPanic<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match catch_panic_sync(|| self.project().future.poll(cx)) {
            Some(polled) => polled.map(Some),
            None => Poll::Ready(None),
        }
    }
}

/// The delay of [`restart_on_panic`] for work that clients are waiting for. It is only long enough
/// to keep a repeating panic from monopolising the thread.
pub const SHORT_RESTART_DELAY: Duration = Duration::from_millis(10);

/// The delay of [`restart_on_panic`] for work that contacts an upstream or a name server when it
/// starts, so that a repeating panic does not flood them.
pub const LONG_RESTART_DELAY: Duration = Duration::from_secs(1);

static PANICS: AtomicU64 = AtomicU64::new(0);
