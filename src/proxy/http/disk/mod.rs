//! Finds and opens files. No path can leave its root, and nothing here lets a worker wait for a
//! disk: what the kernel has not cached is left to another thread.

mod lookups;
mod open;
mod open_files;
mod path;

pub use open::OpenFile;
pub use open_files::OpenFiles;
pub use path::RootedPath;
