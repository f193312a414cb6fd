//! The directory with the balancer's cache, its temporary files and an access log.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::StorageFull, Read},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::kit::*;

pub struct Disk {
    directory: TempDir,
    /// Whether the balancer has a tmpfs there, in a mount namespace of its own.
    pub is_tmpfs: bool,
    /// The directory as the balancer sees it, once that has started.
    opened: Option<File>,
}

/// The names of the directories for temporary files, and of the access log.
pub const UPLOADS: &str = "uploads";
pub const RESPONSES: &str = "responses";
pub const ACCESS_LOG: &str = "access.log";

impl Disk {
    pub fn ordinary() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), is_tmpfs: false, opened: None }
    }

    pub fn tmpfs() -> Self {
        Self { is_tmpfs: true, ..Self::ordinary() }
    }

    /// Returns the path for the balancer's config.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Returns a launch that prepares the disk. The disk is also the balancer's `$TMPDIR`, so the
    /// balancer cannot fall back to another file system.
    pub fn launch(&self) -> Launch {
        let mut script = format!(r#"mkdir "$TMPDIR/{UPLOADS}" "$TMPDIR/{RESPONSES}"; exec "$@""#);
        let mut command = Command::new("sh");
        if self.is_tmpfs {
            script = format!(r#"mount -t tmpfs -o size={TMPFS_SIZE} tmpfs "$TMPDIR"; {script}"#);
            command = tool("unshare");
            command.args(["--mount", "--propagation=private", "sh"]);
        }
        command.args(["-ec", &script, "sh"]).arg(crate::binary()).env("TMPDIR", self.path());
        Launch::by(command)
    }

    /// Opens the directory through the mount namespace of `balancer`, which has just started.
    pub fn open(&mut self, balancer: &Balancer) {
        let path = format!("/proc/{}/root{}", balancer.process.id(), self.path().display());
        self.opened = Some(File::open(path).unwrap());
    }

    /// Takes all the space that is free at this moment.
    pub fn fill(&self) {
        assert!(self.is_tmpfs);
        let mut file = File::options().create(true).append(true).open(self.file(FILLER)).unwrap();
        let mut zeros = File::open("/dev/zero").unwrap().take(2 * TMPFS_SIZE);
        assert_eq!(io::copy(&mut zeros, &mut file).unwrap_err().kind(), StorageFull);
    }

    /// Frees the space that [`Self::fill`] has taken.
    pub fn empty(&self) {
        fs::remove_file(self.file(FILLER)).unwrap();
    }

    pub fn access_log_size(&self) -> u64 {
        fs::metadata(self.file(ACCESS_LOG)).unwrap().len()
    }

    /// Keeps the access log from filling the disk by itself.
    pub fn truncate_access_log(&self) {
        File::create(self.file(ACCESS_LOG)).unwrap();
    }

    fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.opened.as_ref().unwrap().as_raw_fd()).into()
    }
}

/// Returns whether the process has a temporary file with some data in the directory `name`.
pub fn has_temporary_file(pid: u32, name: &str) -> bool {
    let infix = format!("/{name}/");
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().any(|entry| {
        fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().contains(&infix))
            && fs::metadata(entry.path()).is_ok_and(|file| file.len() > 0)
    })
}

const FILLER: &str = "filler";

/// The limits in the config keep an old and a new process together well below this size.
const TMPFS_SIZE: u64 = 128 << 20;
