//! A memory cgroup, of version 1 or 2.

use std::{
    ffi::OsStr,
    fmt, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

pub struct Cgroup {
    path: PathBuf,
    files: &'static Files,
}

/// The names that differ between the two versions.
struct Files {
    limit: &'static str,
    peak: &'static str,
    events: &'static str,
}

const V1: Files = Files {
    limit: "memory.limit_in_bytes",
    peak: "memory.max_usage_in_bytes",
    events: "memory.oom_control",
};

const V2: Files = Files { limit: "memory.max", peak: "memory.peak", events: "memory.events" };

impl Cgroup {
    /// Creates a cgroup that may use `limit` bytes, and no swap.
    pub fn new(limit: u64) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let Some(parent) = own_directory(&own, "memory") else {
            let cgroup = Self::create(&v2_parent(&own), &V2, limit);
            cgroup.write_if_present("memory.swap.max", 0);
            return cgroup;
        };
        let cgroup = Self::create(&parent, &V1, limit);
        cgroup.write("memory.swappiness", 0);
        // A cgroup inherits `oom_kill_disable`, with which a process would hang instead.
        cgroup.write("memory.oom_control", 0);
        cgroup
    }

    /// Returns a command that runs `program` in the cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", r#"echo $$ > "$0"; exec "$@""#]);
        command.arg(self.path.join("cgroup.procs")).arg(program);
        command
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.read("cgroup.procs").unwrap().lines().any(|line| line == pid.to_string())
    }

    pub fn oom_kills(&self) -> u64 {
        let events = self.read(self.files.events).unwrap();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")).unwrap().parse().unwrap()
    }

    fn create(parent: &Path, files: &'static Files, limit: u64) -> Self {
        let path = parent.join(format!("evenkeel-soak-{}", process::id()));
        fs::create_dir(&path)
            .unwrap_or_else(|error| panic!("cannot create {}: {error}", path.display()));
        let cgroup = Self { path, files };
        cgroup.write(files.limit, limit);
        cgroup
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path.join(name)).ok()
    }

    fn write(&self, name: &str, value: u64) {
        fs::write(self.path.join(name), value.to_string())
            .unwrap_or_else(|error| panic!("cannot write {name}: {error}"));
    }

    fn write_if_present(&self, name: &str, value: u64) {
        if self.path.join(name).exists() {
            self.write(name, value);
        }
    }
}

/// Returns the directory of this process's cgroup in the hierarchy of `controller`, which is empty
/// for version 2. `own` is the content of `/proc/self/cgroup`.
fn own_directory(own: &str, controller: &str) -> Option<PathBuf> {
    own.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let directory = Path::new("/sys/fs/cgroup").join(controllers).join(&path[1..]);
        controllers.split(',').any(|name| name == controller).then_some(directory)
    })
}

/// Returns the nearest cgroup whose children have the memory controller. In version 2, a cgroup
/// with processes of its own cannot have such children, unless it is the root.
fn v2_parent(own: &str) -> PathBuf {
    let own = own_directory(own, "").expect("this process is in no memory cgroup");
    let delegates_memory = |directory: &&Path| {
        fs::read_to_string(directory.join("cgroup.subtree_control"))
            .is_ok_and(|controllers| controllers.contains("memory"))
    };
    let parent = own.ancestors().find(delegates_memory);
    parent.expect("no cgroup above this process has memory in its cgroup.subtree_control").into()
}

impl fmt::Display for Cgroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kib = |name| Some(self.read(name)?.trim().parse::<u64>().ok()? >> 10);
        write!(f, "{} OOM kills under {} KiB", self.oom_kills(), kib(self.files.limit).unwrap())?;
        match kib(self.files.peak) {
            Some(peak) => write!(f, "; the peak was {peak} KiB, including the page cache"),
            None => Ok(()),
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // After an OOM kill a client usually fails first, so this line gives the cause.
        println!("{self}");
        let removed = fs::remove_dir(&self.path);
        assert!(removed.is_ok() || std::thread::panicking(), "the cgroup is left: {removed:?}");
    }
}
