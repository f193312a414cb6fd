//! Worker threads, and the small tools that tasks on one thread share without a lock.

mod alarm;
mod blocking;
mod live;
mod task;
mod thread;

pub use alarm::Alarm;
pub use blocking::Chore;
pub use live::Live;
pub use task::{Task, TaskGroup};
pub use thread::{Thread, local_runtime};
