//! The old process's side of an upgrade: it starts the new process, and hands over to it.

use std::{
    collections::HashSet,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    process::ExitStatus,
    time::Duration,
};

use super::{
    channel::{Channel, ChannelError},
    child::Child,
    transfer,
};
use crate::{
    cli::binary,
    config::Name,
    server::{
        FlowsBySocket, ListeningSocket, Server,
        message::{Message, SocketLabel},
    },
};

/// The new process, once it is ready. Dropping this kills it.
pub struct Successor {
    /// This is not the child's id if the binary is a script that starts evenkeel.
    pub pid: u32,
    child: Child,
    channel: Channel,
    socket_files: Vec<PathBuf>,
}

/// What the new process starts with.
pub struct Offer {
    user: Option<Name>,
    sockets: Vec<ListeningSocket>,
    open_flows: u64,
    resolved_names: HashSet<String>,
}

/// Why an upgrade has failed.
#[derive(Debug, thiserror::Error)]
pub enum UpgradeError {
    #[error("{TIMEOUT_VARIABLE} is not a duration such as \"60s\"")]
    BadTimeout,
    #[error("cannot copy the listening sockets: {0}")]
    Sockets(io::Error),
    #[error("cannot start {}: {}", binary::path().unwrap_or_default().display(), .0)]
    Spawn(io::Error),
    #[error(
        "the new process was not ready within {}, and has been killed; {TIMEOUT_VARIABLE} sets that time",
        humantime::format_duration(*.0)
    )]
    TimedOut(Duration),
    #[error("the new process has ended with {0}")]
    Exited(ExitStatus),
    #[error("the new process has failed: {0}")]
    Channel(#[from] ChannelError),
}

impl Successor {
    /// Starts the new process, and waits until it is ready. This process is not
    /// affected yet, and dropping the future kills the new one.
    pub async fn start(offer: Offer) -> Result<Self, UpgradeError> {
        let timeout = ready_timeout()?;
        let started = tokio::time::timeout(timeout, Self::start_without_timeout(offer));
        started.await.map_err(|_| UpgradeError::TimedOut(timeout))?
    }

    async fn start_without_timeout(offer: Offer) -> Result<Self, UpgradeError> {
        let (ours, theirs) = UnixStream::pair().map_err(UpgradeError::Spawn)?;
        let mut channel = Channel::new(ours).map_err(UpgradeError::Spawn)?;
        let mut child = Child::spawn(theirs).await.map_err(UpgradeError::Spawn)?;
        tracing::info!(pid = child.id(), "started the new process");
        match offer.send(&mut channel).await {
            Ok(Message::Ready { pid, socket_files }) => {
                Ok(Self { pid, child, channel, socket_files })
            }
            Ok(_) => Err(ChannelError::unexpected().into()),
            Err(error) => Err(with_exit_status(error, &mut child).await),
        }
    }

    /// Hands over to the new process. If that fails, it is killed, and `server` serves as before.
    pub async fn hand_over(mut self, server: &mut Server) -> Result<Self, UpgradeError> {
        let Err((error, flows)) = transfer::send_state(&mut self.channel, server).await else {
            return Ok(self);
        };
        // A process that is exiting is not killed: it reads no socket, and its status explains the
        // failure.
        if !matches!(error, ChannelError::Closed | ChannelError::Failed(_)) {
            self.child.kill();
        }
        server.resume(flows).await;
        Err(with_exit_status(error, &mut self.child).await)
    }

    /// Leaves the sockets to the new process for good.
    pub fn release(self, server: &mut Server) {
        server.share_socket_files(&self.socket_files);
        self.child.release();
    }

    /// Waits until the new process stops or dies. This is cancel safe.
    pub async fn stopping(&self) {
        self.channel.readable().await;
    }

    /// Resumes `server` with whatever the new process gives back. `announce` is called before that
    /// process learns that it may exit.
    pub async fn take_back(
        mut self,
        server: &mut Server,
        announce: impl FnOnce(),
    ) -> Result<(), UpgradeError> {
        if let Err(error) = transfer::receive_state(&mut self.channel, server).await {
            server.resume(FlowsBySocket::new()).await;
            announce();
            return Err(with_exit_status(error, &mut self.child).await);
        }
        announce();
        // This process serves now, whether or not the other one is still there to hear it.
        let _ = self.channel.send(&Message::Serving, &[]).await;
        self.child.reap_in_background();
        Ok(())
    }
}

impl Offer {
    pub async fn new(server: &Server) -> Result<Self, UpgradeError> {
        let sockets = server.copy_sockets().await.map_err(UpgradeError::Sockets)?;
        Ok(Self {
            user: server.user().cloned(),
            sockets,
            open_flows: server.open_flows(),
            resolved_names: server.resolved_names(),
        })
    }

    /// Sends the offer, and returns the answer.
    async fn send(self, channel: &mut Channel) -> Result<Message, ChannelError> {
        let Self { user, sockets, open_flows, resolved_names } = self;
        channel.expect_greeting().await?;
        let labels =
            sockets.iter().map(|socket| SocketLabel::new(socket.role, &socket.key)).collect();
        let descriptors: Vec<_> = sockets.iter().map(|handed| handed.socket.as_fd()).collect();
        let message = Message::Sockets { user, sockets: labels, open_flows, resolved_names };
        match channel.send(&message, &descriptors).await {
            // A process that has exited may have said why.
            Ok(()) | Err(ChannelError::Closed) => {}
            Err(error) => return Err(error),
        }
        drop(sockets);
        Ok(channel.receive().await?.0)
    }
}

/// Gives a process that is exiting the time to clean up, and prefers its status to a bare EOF.
async fn with_exit_status(error: ChannelError, child: &mut Child) -> UpgradeError {
    if !matches!(error, ChannelError::Closed | ChannelError::Failed(_)) {
        return error.into();
    }
    match (child.exit_status().await, error) {
        (Some(status), ChannelError::Closed) => UpgradeError::Exited(status),
        (_, error) => error.into(),
    }
}

fn ready_timeout() -> Result<Duration, UpgradeError> {
    let Some(text) = std::env::var_os(TIMEOUT_VARIABLE) else { return Ok(DEFAULT_READY_TIMEOUT) };
    humantime::parse_duration(&text.to_string_lossy()).map_err(|_| UpgradeError::BadTimeout)
}

const TIMEOUT_VARIABLE: &str = "EVENKEEL_UPGRADE_TIMEOUT";

/// How long the new process gets to load its config. Traffic is served meanwhile, so this can be
/// generous, but reloads wait for it.
const DEFAULT_READY_TIMEOUT: Duration = Duration::from_secs(60);
