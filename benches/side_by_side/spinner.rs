//! Measures how long a core is busy, whatever keeps it busy.
//!
//! A process's CPU time leaves out what the kernel does in interrupts, which is all of the fast
//! path's work, and `/proc/stat` only samples that. So a thread of the lowest priority spins on the
//! core, and adds up the time that is left to it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::kit::shell;

pub struct Spinner {
    shared: Arc<Shared>,
    started: Instant,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    idle_nanoseconds: AtomicU64,
    is_stopped: AtomicBool,
}

impl Spinner {
    /// Starts the thread, on the cores of the calling one.
    pub fn start() -> Self {
        let shared = Arc::<Shared>::default();
        let (report_id, id) = mpsc::channel();
        let state = shared.clone();
        let thread = thread::spawn(move || {
            report_id.send(rustix::thread::gettid()).unwrap();
            spin(&state);
        });
        shell(&format!("chrt --idle --pid 0 {}", id.recv().unwrap().as_raw_nonzero()));
        Self { shared, started: Instant::now(), thread: Some(thread) }
    }

    /// Returns a clock that advances only while something else has the core.
    pub fn busy_time(&self) -> Duration {
        let idle = Duration::from_nanos(self.shared.idle_nanoseconds.load(Relaxed));
        self.started.elapsed().saturating_sub(idle)
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

fn spin(shared: &Shared) {
    let mut idle = Duration::ZERO;
    let mut last = Instant::now();
    while !shared.is_stopped.load(Relaxed) {
        let now = Instant::now();
        if now - last < LONGEST_TURN {
            idle += now - last;
            shared.idle_nanoseconds.store(idle.as_nanos().try_into().unwrap(), Relaxed);
        }
        last = now;
    }
}

/// A turn of the loop takes about 50 ns. One that takes this long has been interrupted.
const LONGEST_TURN: Duration = Duration::from_nanos(400);
