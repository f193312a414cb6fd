//! Starts the new process of an upgrade, and ends it if the upgrade fails.

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{self, Command, ExitStatus},
    time::{Duration, Instant},
};

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set,
    set_capabilities,
};
use tokio::sync::oneshot;

use crate::{cli::binary, server::message::VERSION};

/// Tells a process that its stdin leads to the old process of an upgrade. Its value is that
/// process's version of the handover format.
pub const HANDOVER_VARIABLE: &str = "EVENKEEL_HANDOVER";

/// The new process. Dropping this kills it, unless it has been [released](Self::release).
pub struct Child(Option<process::Child>);

impl Child {
    /// Runs the binary again with the same arguments, and with `channel` as its stdin.
    pub async fn spawn(channel: UnixStream) -> io::Result<Self> {
        let mut arguments = std::env::args_os();
        let mut command = Command::new(binary::path()?);
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        command.env(HANDOVER_VARIABLE, VERSION.to_string()).stdin(OwnedFd::from(channel));
        let (sender, spawned) = oneshot::channel();
        // Capabilities belong to a thread, so a new one leaves those of the control thread alone.
        std::thread::Builder::new().name("upgrade".to_owned()).spawn(move || {
            let child = keep_capabilities_over_exec().and_then(|()| command.spawn());
            let _ = sender.send(child.map(|child| Self(Some(child))));
        })?;
        spawned.await.map_err(io::Error::other)?
    }

    pub fn id(&self) -> u32 {
        self.0.as_ref().map_or(0, process::Child::id)
    }

    /// Waits briefly for the process to exit by itself, and returns its status if it does.
    pub async fn exit_status(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        loop {
            let status = self.0.as_mut()?.try_wait().ok()?;
            if status.is_some() || Instant::now() >= deadline {
                return status;
            }
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
    }

    pub fn kill(&mut self) {
        if let Some(child) = &mut self.0 {
            // This fails only if the process has exited already.
            let _ = child.kill();
        }
    }

    /// Lets the process run on, and leaves its exit status to whoever adopts it. That is how
    /// systemd learns of the end of its new main process.
    pub fn release(mut self) {
        self.0 = None;
    }

    /// Lets the process run to its end, and reaps it then.
    pub fn reap_in_background(&mut self) {
        if let Some(mut child) = self.0.take() {
            // Without this thread, the process only stays a zombie until this one exits.
            let thread = std::thread::Builder::new().name("upgrade".to_owned());
            let _ = thread.spawn(move || child.wait());
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        self.reap_in_background();
    }
}

/// Makes this thread's capabilities ambient. After `user` has dropped root, `execve` would clear
/// them, and the new process could not bind a privileged port or read a key that is root's.
fn keep_capabilities_over_exec() -> io::Result<()> {
    let held = capabilities(None)?;
    if rustix::process::geteuid().is_root() || held.permitted == CapabilitySet::empty() {
        return Ok(());
    }
    if !held.inheritable.contains(held.permitted) {
        set_capabilities(None, CapabilitySets { inheritable: held.permitted, ..held })?;
    }
    for capability in held.permitted {
        configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}

/// How long a process that has closed the channel gets to exit. It has only its log left to write.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);
