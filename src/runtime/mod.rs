//! Threads, tasks, timers and panic handling. Each worker is a single-threaded tokio runtime, so
//! its tasks share these types without locks.

mod allocator;
mod batching;
mod blocking;
mod budget;
mod panic;
mod reloadable;
mod single_flight;
mod task;
mod thread;
mod timer;

#[cfg(feature = "cli")]
pub use allocator::{set_collector, with_collector};
pub use batching::{Batching, set_batching};
pub use blocking::{BlockingPool, Job, QueueFull, drop_in_background, run_blocking};
pub use budget::{Budget, yield_to_event_loop};
pub use panic::{
    LONG_RESTART_DELAY, SHORT_RESTART_DELAY, catch_panic, catch_panic_sync, panic_count,
    restart_on_panic,
};
pub use reloadable::Reloadable;
pub use single_flight::SingleFlight;
pub use task::{
    GroupMember, Task, TaskGroup, pin_in_box, spawn, wake_after_io_poll, yield_to_ready_tasks,
};
pub use thread::{Thread, local_runtime};
pub use timer::{DeadlineTimer, Timer};
