//! The pid file, which `nginx -s` and init scripts use to find the running process.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::nginx::ProcessSettings;

/// This process's pid file. Dropping it removes the file.
pub struct PidFile {
    path: PathBuf,
    /// A temporary file that is renamed to `path`, so that a reader never finds the pid file empty.
    draft: PathBuf,
}

impl PidFile {
    /// Writes the pid to a temporary file. Call this before dropping privileges: root's scripts
    /// signal whichever process the file names, so the file should belong to root.
    pub fn draft(settings: &ProcessSettings) -> Self {
        let path = path(settings).to_owned();
        let draft = path.with_added_extension(std::process::id().to_string());
        if is_replaceable(&path) {
            let _ = fs::File::create_new(&draft)
                .and_then(|mut file| writeln!(file, "{}", std::process::id()));
        }
        Self { path, draft }
    }

    /// Moves the pid file into place. A failure is only a warning, so that the balancer can run on
    /// a read-only file system.
    pub fn publish(&self) {
        let written = fs::rename(&self.draft, &self.path)
            .or_else(|_| fs::write(&self.path, format!("{}\n", std::process::id())));
        if let Err(error) = written {
            tracing::warn!(
                "cannot write {}, so `nginx -s` will not find this process: {error}",
                self.path.display()
            );
        }
    }

    /// Renames the pid file as an upgrade begins, so that the new process can write its own.
    pub fn move_to_oldbin(&self) {
        if !names_this_process(&self.path) {
            return;
        }
        let oldbin = self.oldbin();
        let moved = if is_replaceable(&self.path) {
            fs::rename(&self.path, &oldbin)
        } else {
            fs::File::create_new(&oldbin)
                .and_then(|mut file| writeln!(file, "{}", std::process::id()))
        };
        if let Err(error) = moved {
            tracing::warn!("cannot write {}: {error}", oldbin.display());
        }
    }

    /// Undoes [`Self::move_to_oldbin`], after the new process has failed or stopped.
    pub fn move_back(&self) {
        let oldbin = self.oldbin();
        let has_oldbin = names_this_process(&oldbin);
        if has_oldbin && is_replaceable(&self.path) && fs::rename(&oldbin, &self.path).is_ok() {
            return;
        }
        if has_oldbin {
            let _ = fs::remove_file(oldbin);
        }
        self.publish();
    }

    /// Gives the new process the pid file that this one has renamed, if that belongs to another
    /// user. A process that `user` has switched cannot create a file that belongs to root.
    fn pass_on_oldbin(&self) -> io::Result<()> {
        let oldbin = self.oldbin();
        let current = self.path.symlink_metadata()?;
        if current.is_file() && current.uid() != oldbin.symlink_metadata()?.uid() {
            let pid = read_pid(&self.path)?;
            fs::write(&oldbin, format!("{}\n", pid.as_raw_nonzero()))?;
            fs::rename(oldbin, &self.path)?;
        }
        Ok(())
    }

    fn oldbin(&self) -> PathBuf {
        self.path.with_added_extension("oldbin")
    }

    /// Sends `signal` to the process that the pid file names.
    pub fn signal(settings: &ProcessSettings, signal: Signal) -> io::Result<()> {
        let path = path(settings);
        let sent = read_pid(path).and_then(|pid| Ok(kill_process(pid, signal)?));
        sent.map_err(|error| {
            io::Error::other(format!("cannot signal the process in {}: {error}", path.display()))
        })
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
        // A new process may have replaced the pid file while this one was shutting down.
        if names_this_process(&self.path) {
            let _ = fs::remove_file(&self.path);
        }
        if names_this_process(&self.oldbin()) {
            let _ = self.pass_on_oldbin();
            let _ = fs::remove_file(self.oldbin());
        }
    }
}

/// Returns whether a file may be renamed to `path`. That must not replace a symlink, or a device
/// such as /dev/null.
fn is_replaceable(path: &Path) -> bool {
    path.symlink_metadata().map_or(true, |file| file.is_file())
}

fn names_this_process(path: &Path) -> bool {
    path.is_file() && read_pid(path).is_ok_and(|pid| pid == rustix::process::getpid())
}

fn read_pid(path: &Path) -> io::Result<Pid> {
    let text = fs::read_to_string(path)?;
    // kill() would take zero or a negative number for a whole group of processes.
    let pid = text.trim().parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
    pid.ok_or_else(|| io::Error::other("the file does not contain a process id"))
}

fn path(settings: &ProcessSettings) -> &Path {
    settings.pid_file.as_deref().unwrap_or(Path::new("/var/run/nginx.pid"))
}
