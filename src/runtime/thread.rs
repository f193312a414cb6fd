//! A thread with an event loop of its own.

use std::{io, sync::mpsc, thread::JoinHandle};

use tokio::runtime::{Builder, Handle, LocalOptions, LocalRuntime, RuntimeMetrics};

pub struct Thread {
    handle: Handle,
    thread: JoinHandle<()>,
}

impl Thread {
    /// Runs `main` on a new thread. The tasks that it spawns end when it does.
    pub fn spawn(name: String, main: impl AsyncFnOnce() + Send + 'static) -> io::Result<Self> {
        let (started, start) = mpsc::sync_channel(1);
        let thread =
            std::thread::Builder::new().name(name).spawn(move || match local_runtime() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    // As a task, a panic in `main` drops what it owns, which is how its owner finds out.
                    let _ = runtime.block_on(runtime.spawn_local(main()));
                    // A read from a disk that hangs must not hold up the exit.
                    runtime.shutdown_background();
                }
                Err(error) => drop(started.send(Err(error))),
            })?;
        Ok(Self { handle: start.recv().map_err(io::Error::other)??, thread })
    }

    /// Calls `make` here, such that the sockets it registers belong to this thread's event loop.
    pub fn register<T>(&self, make: impl FnOnce() -> T) -> T {
        let _entered = self.handle.enter();
        make()
    }

    pub fn metrics(&self) -> RuntimeMetrics {
        self.handle.metrics()
    }

    pub fn join(self) {
        // A panic has been reported by the panic hook already.
        let _ = self.thread.join();
    }
}

pub fn local_runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}
