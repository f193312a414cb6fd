//! Pauses and resumes a receive loop, and moves its flows out and in, for an upgrade.
//!
//! Both processes have the same listening socket. A flow's datagrams must all be read by the
//! process that has the flow, so only one of them may read the socket of a `udp` listener. While
//! neither does, datagrams wait in the kernel.

use std::{
    cell::{Cell, RefCell},
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    task::Waker,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Client, Forwarder, PollContext, Sockets};
use crate::{
    config::Name,
    sys::{LocalIp, ReturnPath},
    wire::proxy_protocol::AddressPair,
};

/// A flow that no receive loop has at the moment. Replies wait in its socket.
pub struct DetachedFlow {
    pub saved: SavedFlow,
    /// The connected socket to the upstream.
    pub socket: OwnedFd,
}

/// A flow as plain data. The fields are part of the handover format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedFlow {
    pub(in crate::proxy) key: SavedKey,
    /// Whether a newer flow has the key, so that this one only carries replies.
    pub(in crate::proxy) is_replaced: bool,
    pub(in crate::proxy) upstream: SocketAddr,
    /// The pool that rules have chosen, and how many upstreams a datagram may be sent to.
    pub(in crate::proxy) admission: Option<(Name, usize)>,
    pub(in crate::proxy) requests: u64,
    pub(in crate::proxy) replies: u64,
    pub(in crate::proxy) awaits_reply: bool,
    pub(in crate::proxy) age: Duration,
    pub(in crate::proxy) idle: Duration,
}

/// Which datagrams a flow carries.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::proxy) enum SavedKey {
    Client(SavedClient),
    Spread(SavedClient),
    OneWay,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::proxy) struct SavedClient {
    peer: SocketAddr,
    /// The local address that the client sends to, and the index of its interface.
    local: Option<(IpAddr, u32)>,
    /// The source and the destination in the client's PROXY header.
    proxy_header: Option<(SocketAddr, SocketAddr)>,
}

/// What the worker has asked of a receive loop.
#[derive(Default)]
pub(super) struct Control {
    is_paused: Cell<bool>,
    next: Cell<Option<Command>>,
    waker: RefCell<Option<Waker>>,
}

enum Command {
    Detach(oneshot::Sender<Vec<DetachedFlow>>),
    Attach(Vec<DetachedFlow>, oneshot::Sender<()>),
}

impl Sockets {
    /// Stops reading requests. Replies to earlier requests are still forwarded.
    pub fn pause(&self) {
        self.control.is_paused.set(true);
    }

    /// Pauses, and takes the flows out of the receive loop, which must be running. The least
    /// recently used flow comes first.
    pub async fn detach_flows(&self) -> Vec<DetachedFlow> {
        self.pause();
        let (sender, flows) = oneshot::channel();
        self.control.send(Command::Detach(sender));
        // The sender is dropped by a loop that has no flows, or by a panic, which ends them.
        flows.await.unwrap_or_default()
    }

    /// Ends a pause, and returns once the receive loop has `flows`.
    pub async fn resume(&self, flows: Vec<DetachedFlow>) {
        if !self.control.is_paused.replace(false) {
            return;
        }
        // The other process has counted the kernel's drops so far.
        self.clients.take_kernel_drops();
        let (sender, attached) = oneshot::channel();
        self.control.send(Command::Attach(flows, sender));
        let _ = attached.await;
    }

    /// Returns whether the socket is paused, for a receive loop that has no flows to move. Its task
    /// is woken when that changes.
    #[cfg(feature = "http3")]
    pub(in crate::proxy) fn is_paused_without_flows(&self, cx: &std::task::Context<'_>) -> bool {
        self.control.register(cx.waker().clone());
        // Dropping a command answers it.
        self.control.next.take();
        self.control.is_paused()
    }
}

impl Control {
    /// Sets the waker of the receive loop's task.
    pub fn register(&self, waker: Waker) {
        self.waker.replace(Some(waker));
    }

    pub fn waker(&self) -> Waker {
        self.waker.borrow().clone().unwrap_or_else(|| Waker::noop().clone())
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.get()
    }

    /// Runs the command that is waiting, if there is one.
    pub fn run_pending(&self, forwarder: &mut impl Forwarder, context: PollContext<'_>) {
        match self.next.take() {
            None => {}
            Some(Command::Detach(sender)) => {
                let _ = sender.send(forwarder.detach_flows(context));
            }
            Some(Command::Attach(flows, attached)) => {
                forwarder.attach_flows(context, flows);
                let _ = attached.send(());
            }
        }
    }

    fn send(&self, command: Command) {
        self.next.set(Some(command));
        if let Some(waker) = &*self.waker.borrow() {
            waker.wake_by_ref();
        }
    }
}

impl From<Client> for SavedClient {
    fn from(Client { path, proxy_header }: Client) -> Self {
        Self {
            peer: path.peer,
            local: path.local.map(|local| (local.ip, local.interface)),
            proxy_header: proxy_header.map(|header| (header.client, header.listener)),
        }
    }
}

impl From<SavedClient> for Client {
    fn from(SavedClient { peer, local, proxy_header }: SavedClient) -> Self {
        let local = local.map(|(ip, interface)| LocalIp { ip, interface });
        Self {
            path: ReturnPath { peer, local },
            proxy_header: proxy_header.map(|(client, listener)| AddressPair { client, listener }),
        }
    }
}
