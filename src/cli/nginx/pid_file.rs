//! The file by which `-s` and init scripts find the process.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::nginx::ProcessSettings;

/// Removes the file when it is dropped.
pub struct PidFile(PathBuf);

impl PidFile {
    /// A read-only root must not keep the balancer from serving.
    pub fn write(settings: &ProcessSettings) -> Option<Self> {
        let path = path(settings);
        // Whoever waits for the file must never find it empty.
        let (draft, pid) = (path.with_added_extension("new"), format!("{}\n", std::process::id()));
        let is_plain = path.symlink_metadata().map_or(true, |file| file.is_file());
        let is_renamed =
            is_plain && fs::write(&draft, &pid).and_then(|()| fs::rename(&draft, path)).is_ok();
        match if is_renamed { Ok(()) } else { fs::write(path, &pid) } {
            Ok(()) => is_plain.then(|| Self(path.to_owned())),
            Err(error) => {
                tracing::warn!(
                    "cannot write {}, so `nginx -s` will not find this process: {error}",
                    path.display()
                );
                None
            }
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
        // A successor may have taken it over while this process drained.
        if fs::read_to_string(&self.0).is_ok_and(|pid| pid.trim().parse() == Ok(std::process::id()))
        {
            let _ = fs::remove_file(&self.0);
        }
    }
}

fn path(settings: &ProcessSettings) -> &Path {
    settings.pid_file.as_deref().unwrap_or(Path::new("/var/run/nginx.pid"))
}
