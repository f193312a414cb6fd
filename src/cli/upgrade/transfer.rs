//! Moves the UDP flows and the saved state from one process to the other. An upgrade and a rollback
//! both do that.
//!
//! The sender keeps its copy of the flows until the receiver says that it serves them. So the
//! sender can serve on if the receiver fails halfway.

use std::{os::fd::AsFd, time::Duration};

use super::channel::{Channel, ChannelError};
use crate::{
    proxy::datagram::DetachedFlow,
    server::{FlowsBySocket, SavedState, Server, message::Message},
};

/// Suspends `server`, and has the other process serve in its place. After an error, the caller has
/// to make sure that the other process reads no socket, and then resume with the returned flows.
pub async fn send_state(
    channel: &mut Channel,
    server: &mut Server,
) -> Result<(), (ChannelError, FlowsBySocket)> {
    let (state, flows) = server.suspend().await;
    let count: usize = flows.values().map(Vec::len).sum();
    let timeout = BASE_TIMEOUT + TIMEOUT_PER_FLOW * u32::try_from(count).unwrap_or(u32::MAX);
    match tokio::time::timeout(timeout, send(channel, state, &flows)).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(error)) => Err((error, flows)),
        Err(_) => Err((stalled(), flows)),
    }
}

/// Receives what the other process gives, and resumes `server` with it. The caller then has to send
/// [`Message::Serving`].
pub async fn receive_state(channel: &mut Channel, server: &mut Server) -> Result<(), ChannelError> {
    let mut taken = FlowsBySocket::new();
    loop {
        let next = tokio::time::timeout(BASE_TIMEOUT, channel.receive());
        match next.await.map_err(|_| stalled())?? {
            (Message::Flows { listening_socket, flows }, sockets) => {
                let flows = flows.into_iter().zip(sockets);
                let flows = flows.map(|(saved, socket)| DetachedFlow { saved, socket });
                taken.entry(listening_socket).or_default().extend(flows);
            }
            (Message::State(mut state), descriptors) => {
                state.descriptors = descriptors;
                server.load_state(state);
                server.resume(taken).await;
                return Ok(());
            }
            _ => return Err(ChannelError::unexpected()),
        }
    }
}

async fn send(
    channel: &mut Channel,
    mut state: SavedState,
    flows: &FlowsBySocket,
) -> Result<(), ChannelError> {
    let sent = async {
        for (&listening_socket, flows) in flows {
            for batch in flows.chunks(FLOWS_PER_MESSAGE) {
                let flows = batch.iter().map(|flow| flow.saved.clone()).collect();
                let sockets: Vec<_> = batch.iter().map(|flow| flow.socket.as_fd()).collect();
                channel.send(&Message::Flows { listening_socket, flows }, &sockets).await?;
            }
        }
        let descriptors = std::mem::take(&mut state.descriptors);
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        channel.send(&Message::State(state), &descriptors).await
    };
    match sent.await {
        // A process that has exited may have said why.
        Ok(()) | Err(ChannelError::Closed) => {}
        Err(error) => return Err(error),
    }
    match channel.receive().await? {
        (Message::Serving, _) => Ok(()),
        _ => Err(ChannelError::unexpected()),
    }
}

fn stalled() -> ChannelError {
    ChannelError::Io(std::io::Error::other("it has stopped answering during the handover"))
}

/// How long the other process may take for a transfer. No process reads the sockets of `udp`
/// listeners meanwhile, so this is much shorter than the time that it gets to start.
const BASE_TIMEOUT: Duration = Duration::from_secs(5);

/// Each flow adds this to the timeout. It is twice what a flow takes in a debug build on a busy
/// host.
const TIMEOUT_PER_FLOW: Duration = Duration::from_micros(250);

/// The receiver decodes one batch while the sender encodes the next.
const FLOWS_PER_MESSAGE: usize = 1000;
