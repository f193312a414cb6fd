//! A thread that runs its own single-threaded tokio runtime.

use std::{io, sync::mpsc, thread::JoinHandle, time::Duration};

use tokio::runtime::{Builder, Handle, LocalOptions, LocalRuntime, RuntimeMetrics};

use super::{allocator::with_collector, batching};

pub struct Thread {
    handle: Handle,
    thread: JoinHandle<()>,
}

impl Thread {
    /// Runs `main` on a new thread. When `main` returns, the tasks that it spawned are cancelled.
    pub fn spawn(name: String, main: impl AsyncFnOnce() + Send + 'static) -> io::Result<Self> {
        let (handle_sender, handle_receiver) = mpsc::sync_channel(1);
        let run = move || match local_runtime() {
            Ok(runtime) => {
                let _ = handle_sender.send(Ok(runtime.handle().clone()));
                // `main` runs as a task, so a panic drops its channels. That is how the control
                // thread notices.
                let _ = runtime.block_on(with_collector(runtime.spawn_local(main())));
                // Do not wait for blocking jobs: a read from a hung disk must not delay the exit.
                runtime.shutdown_background();
            }
            Err(error) => {
                let _ = handle_sender.send(Err(error));
            }
        };
        let thread = std::thread::Builder::new().name(name).spawn(run)?;
        let handle = handle_receiver.recv().map_err(io::Error::other)??;
        Ok(Self { handle, thread })
    }

    /// Calls `make` on the calling thread, but inside this thread's runtime. The sockets that it
    /// creates are then registered with this thread's event loop.
    pub fn register<T>(&self, make: impl FnOnce() -> T) -> T {
        let _entered = self.handle.enter();
        make()
    }

    pub fn metrics(&self) -> RuntimeMetrics {
        self.handle.metrics()
    }

    pub fn join(self) {
        // The panic hook has already logged any panic.
        let _ = self.thread.join();
    }
}

/// Builds a single-threaded runtime, whose tasks need not be `Send`.
pub fn local_runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread()
        .enable_all()
        .on_thread_park(batching::before_park)
        .on_thread_unpark(batching::after_park)
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_keep_alive(BLOCKING_THREAD_IDLE_TIME)
        .build_local(LocalOptions::default())
}

/// Enough for all of a worker's blocking pools, with some to spare. On a busy machine, tokio would
/// otherwise start a new thread whenever one that has just finished is slow to report as idle.
const MAX_BLOCKING_THREADS: usize = 32;

/// The allocator keeps a thread's memory until the thread ends, so an idle one ends soon.
const BLOCKING_THREAD_IDLE_TIME: Duration = Duration::from_secs(1);
