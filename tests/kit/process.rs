//! A child process whose output is captured, and which is killed when the test drops it.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, PoisonError},
    thread::JoinHandle,
    time::Duration,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use super::until;

/// Held while a child is spawned or a port is probed, so that no child inherits a probing socket.
pub(super) static FORK_LOCK: Mutex<()> = Mutex::new(());

pub struct Process {
    child: Child,
    stdout: Arc<Mutex<String>>,
    stderr: Arc<Mutex<String>>,
    readers: Vec<JoinHandle<()>>,
}

/// The exit status and the output of a process that has ended.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, Stdio::null())
    }

    #[track_caller]
    pub fn spawn_with(command: &mut Command, input: Stdio) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

        let forking = FORK_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        drop(forking);
        let mut child = child.unwrap_or_else(|error| {
            panic!("cannot run {}: {error}", command.get_program().display())
        });
        let (stdout, stderr) = (Arc::default(), Arc::default());
        let readers = vec![
            collect(child.stdout.take().unwrap(), &stdout),
            collect(child.stderr.take().unwrap(), &stderr),
        ];
        Self { child, stdout, stderr, readers }
    }

    #[track_caller]
    pub fn run(command: &mut Command) -> Finished {
        Self::spawn(command).finish()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.stdout.lock().unwrap().clone()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Calls `events` while the process is stopped by SIGSTOP, so that it finds all of them pending
    /// at once.
    pub fn while_frozen(&self, events: impl FnOnce()) {
        self.signal(Signal::STOP);
        until("every thread has stopped", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
            threads.all(|thread| {
                fs::read_to_string(thread.path().join("stat"))
                    .map_or(true, |stat| stat.contains(") T "))
            })
        });
        events();
        self.signal(Signal::CONT);
    }

    /// Signals the process and all its descendants.
    pub fn signal_family(&self, signal: Signal) {
        for pid in self.family().into_iter().filter_map(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Returns the IDs of the process and all its descendants.
    fn family(&self) -> Vec<u32> {
        let mut family = vec![self.id()];
        let mut next = 0;
        while let Some(id) = family.get(next) {
            let threads = fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
            let children: String = threads
                .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
                .collect();
            family.extend(children.split_whitespace().map(|child| child.parse::<u32>().unwrap()));
            next += 1;
        }
        family
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Like [`Self::finish`], for a process whose output stays open in its descendants.
    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        until("the process ends", || !self.is_running());
        self.child.wait().unwrap()
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        until("the process ends", || !self.is_running());
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        Finished {
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Returns the anonymous resident memory, which leaves out the binary's own pages.
    pub fn resident_kib(&self) -> u64 {
        self.memory_kib("RssAnon:")
    }

    /// Returns the number on the line of `/proc/PID/status` that starts with `label`.
    pub fn memory_kib(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(label)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// Returns the target of each open file descriptor, such as `socket:[123]`.
    pub fn descriptors(&self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap();
        entries
            .filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string()))
            .collect()
    }

    /// Returns the user and system CPU time of all its threads, and of its living descendants.
    pub fn cpu_time(&self) -> Duration {
        let threads_of = |id| fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten();
        let threads = self.family().into_iter().flat_map(threads_of);
        let nanoseconds = threads.filter_map(|thread| {
            let schedstat = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
            schedstat.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanoseconds.sum())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.signal_family(Signal::KILL);
        }
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- stderr of process {} ---\n{}", self.id(), self.stderr());
        }
    }
}

impl Finished {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn output(self) -> String {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }
}

/// Starts a thread that appends each line from `pipe` to `text`.
fn collect(pipe: impl Read + Send + 'static, text: &Arc<Mutex<String>>) -> JoinHandle<()> {
    let text = text.clone();
    std::thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
        while let Ok(1..) = pipe.read_until(b'\n', &mut line) {
            text.lock().unwrap().push_str(&String::from_utf8_lossy(&std::mem::take(&mut line)));
        }
    })
}
