//! The new process's side of an upgrade: it takes over from the old process, and hands back to it
//! in a rollback.

use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixStream},
};

use rustix::{
    net::SendFlags,
    process::{DumpableBehavior, set_dumpable_behavior},
};

use super::{
    channel::{self, Channel, ChannelError},
    child::HANDOVER_VARIABLE,
    message::{Message, VERSION},
    transfer,
};
use crate::{
    config::{Config, KeyPath, Problem},
    loader::LoadedConfig,
    net::descriptors,
    server::{HandedSocket, Server, StartError, StopMode},
};

/// The connection to the old process, before the event loop exists.
pub struct Greeted(UnixStream);

/// The old process, for as long as it could serve again.
pub struct Predecessor(Channel);

/// Why the new process could not take over.
#[derive(Debug, thiserror::Error)]
pub enum TakeOverError {
    #[error("cannot take over from the old process: {0}")]
    Channel(#[from] ChannelError),
    #[error(transparent)]
    Start(#[from] StartError),
}

/// Greets the old process, if an upgrade has started this one.
pub fn greet() -> Result<Option<Greeted>, TakeOverError> {
    let Some(version) = std::env::var_os(HANDOVER_VARIABLE) else { return Ok(None) };
    let stdin = io::stdin().as_fd().try_clone_to_owned().map_err(ChannelError::from)?;
    let mut stream = UnixStream::from(stdin);
    if stream.local_addr().is_err() {
        let cause = format!("{HANDOVER_VARIABLE} is set, but only an upgrade may set it; unset it");
        return Err(ChannelError::Io(io::Error::other(cause)).into());
    }
    stream.write_all(channel::greeting().as_bytes()).map_err(ChannelError::from)?;
    match version.to_string_lossy().parse() {
        Ok(VERSION) => Ok(Some(Greeted(stream))),
        Ok(version) => Err(ChannelError::Version(version).into()),
        Err(_) => Err(ChannelError::NotEvenkeel.into()),
    }
}

/// Tells the old process why this one exits, if there is one to tell. A daemon has no stderr, and
/// may have failed before it has opened its log.
pub fn report_failure(error: &dyn std::fmt::Display) {
    if std::env::var_os(HANDOVER_VARIABLE).is_none() {
        return;
    }
    let reason = error.to_string().chars().take(MAX_REASON_LENGTH).collect();
    if let Ok(frame) = channel::encode(&Message::Failed { reason }, 0) {
        let _ = rustix::net::send(io::stdin(), &frame, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

impl Greeted {
    /// Starts a server on the old process's sockets, and returns once it serves them. The old
    /// process keeps serving too, until [`Predecessor::confirm`] is called.
    pub async fn take_over(
        self,
        loaded: LoadedConfig,
    ) -> Result<(Server, Predecessor), TakeOverError> {
        let mut channel = Channel::new(self.0).map_err(ChannelError::from)?;
        let (message, descriptors) = channel.receive().await?;
        let Message::Sockets { user, sockets: labels, open_flows } = message else {
            return Err(ChannelError::unexpected().into());
        };
        if user != loaded.config.user {
            return Err(StartError::Config(changed_user()).into());
        }
        forbid_tracing(&loaded.config).map_err(ChannelError::from)?;
        let mut sockets = Vec::new();
        for (label, descriptor) in labels.into_iter().zip(descriptors) {
            let role = label.role;
            let key = label.key().map_err(|cause| ChannelError::Invalid(cause.to_owned()))?;
            sockets.push(HandedSocket { role, key, socket: descriptor.into() });
        }

        let mut server = Server::start_paused(loaded, sockets).await?;
        // Datagrams wait while the flows move, so this is done beforehand.
        if let Ok(newest) = io::stdin().as_fd().try_clone_to_owned() {
            descriptors::make_room(newest, open_flows);
        }
        server.until_ready().await;
        let ready = Message::Ready { pid: std::process::id(), socket_files: server.socket_files() };
        let taken = async {
            channel.send(&ready, &[]).await?;
            channel.readable().await;
            transfer::take(&mut channel, &mut server).await
        };
        if let Err(error) = taken.await {
            server.stop(StopMode::Fast);
            return Err(error.into());
        }
        Ok((server, Predecessor(channel)))
    }
}

impl Predecessor {
    /// Tells the old process that this one serves.
    pub async fn confirm(&mut self) {
        // If the old process has gone, this one serves all the same.
        let _ = self.0.send(&Message::Serving, &[]).await;
    }

    /// Waits until the old process has begun to stop, or has died. This is cancel safe.
    pub async fn gone(&self) {
        self.0.readable().await;
    }

    /// Has the old process serve again. Returns `false` if it does not, and `server` then serves as
    /// before.
    pub async fn hand_back(mut self, server: &mut Server) -> bool {
        let Err((_, flows)) = transfer::give(&mut self.0, server).await else { return true };
        server.resume(flows).await;
        false
    }
}

/// The old process has given up root, or owns sockets that another user could not add to.
fn changed_user() -> Problem {
    KeyPath::of("user").problem("a change to `user` needs a restart, and not an upgrade")
}

/// Keeps the user's other processes from tracing a worker, whose memory is that of the control
/// thread with its capabilities. The kernel sees to that after `setuid`, but `execve` undoes it.
fn forbid_tracing(config: &Config) -> io::Result<()> {
    if config.user.is_some() {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(())
}

/// In characters. It keeps the report of a failure within the channel's buffer.
const MAX_REASON_LENGTH: usize = 4096;
