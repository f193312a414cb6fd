//! The file by which `-s` and init scripts find the process.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::nginx::ProcessSettings;

/// Removes the file when it is dropped.
pub struct PidFile {
    path: PathBuf,
    /// Whoever waits for the file must never find it empty.
    draft: PathBuf,
}

impl PidFile {
    /// To be called while the process is root: root's scripts signal whatever the file says.
    pub fn draft(settings: &ProcessSettings) -> Self {
        let path = path(settings).to_owned();
        let draft = path.with_added_extension(std::process::id().to_string());
        if path.symlink_metadata().map_or(true, |file| file.is_file()) {
            let _ = fs::File::create_new(&draft)
                .and_then(|mut file| writeln!(file, "{}", std::process::id()));
        }
        Self { path, draft }
    }

    /// A read-only root must not keep the balancer from serving.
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

    pub fn signal(settings: &ProcessSettings, signal: Signal) -> io::Result<()> {
        let path = path(settings);
        let sent = fs::read_to_string(path).and_then(|text| {
            let pid = text.trim().parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
            Ok(kill_process(pid.ok_or(io::Error::other("it holds no process id"))?, signal)?)
        });
        sent.map_err(|error| {
            io::Error::other(format!("cannot signal the process in {}: {error}", path.display()))
        })
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
        // A successor may have taken it over while this process drained.
        if fs::read_to_string(&self.path)
            .is_ok_and(|pid| pid.trim().parse() == Ok(std::process::id()))
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn path(settings: &ProcessSettings) -> &Path {
    settings.pid_file.as_deref().unwrap_or(Path::new("/var/run/nginx.pid"))
}
