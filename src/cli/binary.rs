//! Finds the path by which this process was started.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Returns the path that was given to `execve`. Unlike `/proc/self/exe`, it leads to the new binary
/// after the file has been replaced, or after a symlink in the path has been changed.
pub fn path() -> io::Result<PathBuf> {
    let given = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    if !given.starts_with("/dev/fd") && !given.starts_with("/proc") {
        return std::path::absolute(given);
    }
    // The process was started from a descriptor, so only the kernel knows the file's name.
    let name = std::env::current_exe()?;
    let name = name.as_os_str().as_bytes();
    Ok(OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into())
}
