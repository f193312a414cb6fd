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
    transfer,
};
use crate::{
    cli::signals::{StopSignals, take_pending},
    config::{Config, KeyPath, Problem},
    loader::LoadedConfig,
    net::descriptors,
    server::{
        ListeningSocket, Server, StartError, StopMode,
        message::{Message, VERSION},
    },
    wire::handover,
};

/// The connection to the old process, before the event loop exists.
pub struct HandoverSocket(UnixStream);

/// The old process, for as long as it could serve again.
pub struct Predecessor(Channel);

/// Why the new process could not take over.
#[derive(Debug, thiserror::Error)]
pub enum TakeOverError {
    #[error("cannot take over from the old process: {0}")]
    Channel(#[from] ChannelError),
    #[error("a stop signal has arrived before this process took over")]
    Stopped,
    #[error("cannot resolve {name}, for which the old process has addresses: {reason}")]
    Unresolved { name: String, reason: String },
    #[error(transparent)]
    Start(#[from] StartError),
}

/// Exchanges versions with the old process, if an upgrade has started this one.
pub fn handshake() -> Result<Option<HandoverSocket>, TakeOverError> {
    let Some(version) = std::env::var_os(HANDOVER_VARIABLE) else { return Ok(None) };
    let stdin = io::stdin().as_fd().try_clone_to_owned().map_err(ChannelError::from)?;
    let mut stream = UnixStream::from(stdin);
    if stream.local_addr().is_err() {
        let cause = format!("{HANDOVER_VARIABLE} is set, but only an upgrade may set it; unset it");
        return Err(ChannelError::Io(io::Error::other(cause)).into());
    }
    stream.write_all(handover::greeting(VERSION).as_bytes()).map_err(ChannelError::from)?;
    match version.to_string_lossy().parse() {
        Ok(VERSION) => Ok(Some(HandoverSocket(stream))),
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

impl HandoverSocket {
    /// Starts a server on the old process's sockets, and returns once it serves them. The old
    /// process keeps serving too, until [`Predecessor::confirm`] is called.
    pub async fn take_over(
        self,
        loaded: LoadedConfig,
        stop: &mut StopSignals,
    ) -> Result<(Server, Predecessor), TakeOverError> {
        let mut channel = Channel::new(self.0).map_err(ChannelError::from)?;
        let (message, descriptors) = channel.receive().await?;
        let Message::Sockets { user, sockets: labels, open_flows, resolved_names } = message else {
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
            sockets.push(ListeningSocket { role, key, socket: descriptor.into() });
        }

        let mut server = Server::start_paused(loaded, sockets).await?;
        // Datagrams wait while the flows move, so this is done beforehand.
        if let Ok(newest) = io::stdin().as_fd().try_clone_to_owned() {
            descriptors::make_room(newest, open_flows);
        }
        let taken = async {
            if let Some((name, reason)) = server.first_unresolved(&resolved_names) {
                return Err(TakeOverError::Unresolved { name, reason });
            }
            // Once the old process has let go, a stop signal would end the whole service.
            tokio::select! {
                ready = announce_readiness(&mut channel, &mut server) => ready?,
                _ = stop.next() => return Err(TakeOverError::Stopped),
            }
            if take_pending(stop.next()).await.is_some() {
                return Err(TakeOverError::Stopped);
            }
            Ok(transfer::receive_state(&mut channel, &mut server).await?)
        };
        if let Err(error) = taken.await {
            server.stop(StopMode::Fast);
            return Err(error);
        }
        Ok((server, Predecessor(channel)))
    }
}

/// Tells the old process when `server` is ready, and waits until that begins to hand over.
async fn announce_readiness(
    channel: &mut Channel,
    server: &mut Server,
) -> Result<(), ChannelError> {
    tokio::select! {
        () = server.until_ready() => {}
        // The old process sends nothing at this stage, so it has died.
        () = channel.readable() => return Err(ChannelError::Closed),
    }
    let ready = Message::Ready { pid: std::process::id(), socket_files: server.socket_files() };
    channel.send(&ready, &[]).await?;
    channel.readable().await;
    Ok(())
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

    /// Hands back to the old process. Returns `false` if that fails, and `server` then serves as
    /// before.
    pub async fn hand_back(mut self, server: &mut Server) -> bool {
        let Err((_, flows)) = transfer::send_state(&mut self.0, server).await else { return true };
        server.resume(flows).await;
        false
    }
}

/// `user` cannot change: the old process has dropped root, and only the same user can join its
/// `SO_REUSEPORT` groups.
fn changed_user() -> Problem {
    KeyPath::of("user").problem("a change to `user` needs a restart, and not an upgrade")
}

/// Blocks ptrace by the same user. Workers share their memory with the control thread, which holds
/// capabilities. The kernel does this after `setuid`, but `execve` undoes it.
fn forbid_tracing(config: &Config) -> io::Result<()> {
    if config.user.is_some() {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(())
}

/// In characters. It keeps the report of a failure within the channel's buffer.
const MAX_REASON_LENGTH: usize = 4096;
