//! Changes which traffic a worker takes from its sockets, while an upgrade shares them with another
//! process.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use super::{Socket, Worker};
use crate::{
    config::{Protocol, SocketKey},
    proxy::datagram::DetachedFlow,
};

/// The new traffic that a worker takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AcceptMode {
    Everything,
    /// TCP connections, DNS queries and NTP requests, which either process can serve.
    AllButFlows,
    Nothing,
}

/// Flows that no worker has, by the listening socket that their clients' datagrams arrive on.
pub type FlowsBySocket = HashMap<SocketId, Vec<DetachedFlow>>;

/// The inode number of a socket, which is the same for each of its descriptors in any process.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketId(u64);

impl AcceptMode {
    pub(super) fn includes(self, socket: &Socket, protocol: Protocol) -> bool {
        match self {
            Self::Everything => true,
            Self::AllButFlows => protocol != Protocol::Udp && !socket.is_quic(protocol),
            Self::Nothing => false,
        }
    }
}

impl SocketId {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        Ok(Self(rustix::fs::fstat(socket)?.st_ino))
    }
}

impl Worker {
    pub(super) fn copy_sockets(&self) -> io::Result<Vec<(SocketKey, socket2::Socket)>> {
        let copy = |socket: &Socket| socket.as_fd().try_clone_to_owned().map(Into::into);
        self.sockets.iter().map(|(key, served)| Ok((key.clone(), copy(&served.socket)?))).collect()
    }

    pub(super) async fn set_accept_mode(
        &mut self,
        intake: AcceptMode,
        flows: &Mutex<FlowsBySocket>,
    ) {
        self.intake = intake;
        let flows = || flows.lock().unwrap_or_else(PoisonError::into_inner);
        for (key, served) in std::mem::take(&mut self.sockets) {
            let is_included = intake.includes(&served.socket, served.live.get().config.protocol);
            match &served.socket {
                Socket::Udp(sockets) if is_included => {
                    let own = SocketId::of(sockets).ok().and_then(|id| flows().remove(&id));
                    sockets.resume(own.unwrap_or_default()).await;
                }
                Socket::Udp(sockets) => {
                    let detached = sockets.detach_flows().await;
                    if let Ok(id) = SocketId::of(sockets) {
                        flows().entry(id).or_default().extend(detached);
                    }
                }
                Socket::Tcp(_) | Socket::SharedTcp(_) if is_included => {}
                Socket::Tcp(_) | Socket::SharedTcp(_) => {
                    served.live.close();
                    let socket = self.stop_serving(served).await;
                    self.unserved.push((key, socket));
                    continue;
                }
            }
            self.sockets.push((key, served));
        }
        // This serves the TCP sockets again if the intake includes them.
        self.reload(Vec::new()).await;
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(queue) | Self::SharedTcp(queue) => queue.as_fd(),
            Self::Udp(sockets) => sockets.as_fd(),
        }
    }
}
