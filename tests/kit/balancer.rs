//! Starts the real binary on a config, and observes it through its admin listener.

use std::{
    fmt::Display,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Finished, Process, free_address, get, until};

/// Returns a command for the binary, without the environment variables that would change its
/// behaviour.
pub fn evenkeel() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evenkeel"));
    command.env_remove("EVENKEEL_CONFIG");
    for name in [
        "EVENKEEL_LOG_LEVEL",
        "EVENKEEL_LOG_FORMAT",
        "EVENKEEL_LOG_OUTPUT",
        "EVENKEEL_ADMIN",
        "EVENKEEL_TOKEN_FILE",
        "NOTIFY_SOCKET",
        "LISTEN_FDS",
        "NO_COLOR",
        "CLICOLOR_FORCE",
    ] {
        command.env_remove(name);
    }
    command
}

/// Runs `evenkeel check` on a file named nginx.conf.
pub fn check_nginx_conf(config: &str) -> Finished {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("nginx.conf"), config).unwrap();
    Process::run(evenkeel().current_dir(&directory).args(["check", "-c", "nginx.conf"]))
}

/// Asserts that `evenkeel check` refuses a TOML config, and returns its report.
#[track_caller]
pub fn config_error(config: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("lb.toml"), config).unwrap();
    let finished =
        Process::run(evenkeel().current_dir(&directory).args(["check", "-c", "lb.toml"]));
    assert_eq!(finished.status.code(), Some(1), "{config}");
    finished.stderr
}

/// Returns a `[[listener]]` table with its own `upstreams`. The caller may append more keys.
pub fn listener(protocol: &str, listen: impl Display, upstreams: &[SocketAddr]) -> String {
    format!(
        "\n[[listener]]\nprotocol = '{protocol}'\nlisten = '{listen}'\nupstreams = {}\n",
        list(upstreams)
    )
}

/// Returns a `[[listener]]` table that uses the pool from [`pool`]. The caller may append more
/// keys.
pub fn pooled_listener(protocol: &str, listen: impl Display) -> String {
    format!("\n[[listener]]\nprotocol = '{protocol}'\nlisten = '{listen}'\npool = 'main'\n")
}

/// Returns the table of a pool named `main`. The caller may append more keys.
pub fn pool(upstreams: &[SocketAddr]) -> String {
    format!("\n[pool.main]\nupstreams = {}\n", list(upstreams))
}

fn list(addresses: &[SocketAddr]) -> String {
    format!("{:?}", addresses.iter().map(ToString::to_string).collect::<Vec<_>>())
}

/// A builder for a [`Balancer`], for tests that need more control than [`Balancer::start`] gives.
pub struct Launch {
    pub command: Command,
    pub input: Stdio,
    pub directory: TempDir,
    pub admin: SocketAddr,
    pub workers: usize,
}

impl Launch {
    pub fn new() -> Self {
        Self::by(evenkeel())
    }

    /// Runs the binary under a shell that first lowers the limit on file descriptors.
    pub fn with_descriptors(limit: usize) -> Self {
        Self::by_shell(&format!("ulimit -n {limit} && exec"), "")
    }

    /// Runs the binary from a shell command line, between `before` and `after`.
    pub fn by_shell(before: &str, after: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args([
            "-c",
            &format!("{before} \"$0\" \"$@\" {after}"),
            env!("CARGO_BIN_EXE_evenkeel"),
        ]);
        Self::by(shell)
    }

    /// Runs the binary by `command`, whose last word must be the path of the binary.
    pub fn by(mut command: Command) -> Self {
        command.arg("run");
        Self {
            command,
            input: Stdio::null(),
            directory: tempfile::tempdir().unwrap(),
            admin: free_address(),
            workers: 2,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("evenkeel.toml")
    }

    /// Returns the top-level keys that go before a test's own config.
    pub fn preamble(&self) -> String {
        format!("workers = {}\nadmin.listen = '{}'\n", self.workers, self.admin)
    }

    #[track_caller]
    pub fn start(self, config: &str) -> Balancer {
        fs::write(self.path(), self.preamble() + config).unwrap();
        self.start_on_existing_file()
    }

    /// Serves an nginx config from a file named `evenkeel.toml`, so the format has to be detected
    /// from the content. `$EVENKEEL_ADMIN` enables the admin listener.
    #[track_caller]
    pub fn start_nginx_conf(mut self, config: &str) -> Balancer {
        fs::write(self.path(), config).unwrap();
        self.command.env("EVENKEEL_ADMIN", self.admin.to_string());
        self.start_on_existing_file()
    }

    #[track_caller]
    pub fn start_on_existing_file(mut self) -> Balancer {
        let (path, preamble) = (self.path(), self.preamble());
        let mut process = Process::spawn_with(self.command.arg("-c").arg(&path), self.input);
        until("the balancer has started", || {
            assert!(process.is_running(), "the balancer has exited");
            process.stderr().contains("admin is listening")
        });
        Balancer {
            process,
            admin: self.admin,
            path,
            preamble,
            directory: self.directory,
            may_panic: false,
        }
    }
}

/// A running balancer. Dropping it kills the process, and fails the test if the log shows a panic.
pub struct Balancer {
    pub process: Process,
    pub admin: SocketAddr,
    pub path: PathBuf,
    pub preamble: String,
    pub directory: TempDir,
    may_panic: bool,
}

impl Balancer {
    /// Starts a balancer that serves `config` with two workers and an admin listener.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        Launch::new().start(config)
    }

    /// Replaces the config file atomically.
    pub fn replace_file(&self, content: impl AsRef<[u8]>) {
        let draft = self.path.with_extension("draft");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &self.path).unwrap();
    }

    /// Changes the config, and waits until it is being served.
    #[track_caller]
    pub fn reload(&self, config: &str) {
        let generation = self.generation();
        self.replace_file(self.preamble.clone() + config);
        self.await_generation(generation + 1);
    }

    /// Calls `change`, waits until the reload is rejected, and returns the error from `/status`.
    #[track_caller]
    pub fn rejection_of(&self, change: impl FnOnce()) -> String {
        let rejected = || self.metric(r#"evenkeel_config_reloads_total{result="rejected"}"#);
        let before = rejected();
        change();
        until("the change is rejected", || rejected() > before);
        self.status()["config"]["error"].as_str().unwrap().to_owned()
    }

    /// Returns a command that finds this balancer through its config file.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = evenkeel();
        command.args(arguments).env("EVENKEEL_CONFIG", &self.path);
        command
    }

    /// Allows panics in the balancer's log, which would otherwise fail the test.
    pub fn expect_panics(&mut self) {
        self.may_panic = true;
    }

    /// Sends SIGHUP.
    pub fn hang_up(&self) {
        self.process.signal(Signal::HUP);
    }

    pub fn status(&self) -> Value {
        serde_json::from_slice(&get(self.admin, "/status").body).unwrap()
    }

    pub fn generation(&self) -> u64 {
        self.status()["config"]["generation"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn await_generation(&self, generation: u64) {
        until(&format!("generation {generation} is served"), || self.generation() >= generation);
        assert_eq!(self.generation(), generation);
    }

    /// Returns the `/status` entry of the first upstream with this address in any pool, or null.
    pub fn upstream(&self, address: impl Display) -> Value {
        let (status, address) = (self.status(), address.to_string());
        let pools = status["pools"].as_array().unwrap().iter();
        let mut upstreams = pools.flat_map(|pool| pool["upstreams"].as_array().unwrap());
        upstreams.find(|upstream| upstream["address"] == address).cloned().unwrap_or_default()
    }

    /// Waits until an upstream is in `state`, and returns the reason that `/status` gives.
    #[track_caller]
    pub fn await_state(&self, address: SocketAddr, state: &str) -> String {
        let mut upstream = Value::Null;
        until(&format!("{address} is {state}"), || {
            upstream = self.upstream(address);
            upstream["state"] == state
        });
        upstream["reason"].as_str().unwrap_or_default().to_owned()
    }

    /// Returns the sum of the series that match `selector`, which is `name` or `name{key="value"}`.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> u64 {
        let (name, label) =
            selector.trim_end_matches('}').split_once('{').unwrap_or((selector, ""));
        let page = get(self.admin, "/metrics").text();
        let series = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {selector} in\n{page}"))
    }

    #[track_caller]
    pub fn drops(&self, reason: &str) -> u64 {
        self.metric(&format!(r#"evenkeel_listener_drops_total{{reason="{reason}"}}"#))
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("the log says {text:?}"), || self.process.stderr().contains(text));
    }

    /// Counts `text` in the log. It waits for the first occurrence, because the log is written
    /// asynchronously.
    #[track_caller]
    pub fn times_logged_at_least_once(&self, text: &str) -> usize {
        self.await_log(text);
        self.times_logged(text)
    }

    pub fn times_logged(&self, text: &str) -> usize {
        self.process.stderr().matches(text).count()
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        // A panic ends only its own task, so the test's other assertions might not notice it.
        assert!(
            std::thread::panicking() || self.may_panic || self.times_logged("panicked") == 0,
            "{}",
            self.process.stderr()
        );
    }
}
