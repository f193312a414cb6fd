//! Closes a worker's QUIC sockets. Unlike a TCP connection, a QUIC connection needs its listening
//! socket, so that stays open until its connections have ended.

use std::rc::{Rc, Weak};

use crate::{
    config::SocketKey,
    proxy::{LiveListener, datagram::Sockets},
    runtime::Task,
};

/// The sockets that no listener has any more, and whose connections are draining.
#[derive(Default)]
pub struct DrainingSockets(Vec<(SocketKey, Weak<Sockets>, Task)>);

impl DrainingSockets {
    /// Begins the graceful close of the connections that `task` serves. The task then ends by
    /// itself, which closes the socket.
    pub fn add(&mut self, key: SocketKey, sockets: &Rc<Sockets>, live: &LiveListener, task: Task) {
        self.0.retain(|(_, sockets, _)| sockets.strong_count() > 0);
        live.close();
        self.0.push((key, Rc::downgrade(sockets), task));
    }

    /// Closes the sockets that would take traffic from a new one at `key`, with their connections.
    pub async fn close_overlapping(&mut self, key: &SocketKey) {
        let in_the_way: Vec<_> = self.0.extract_if(.., |(old, ..)| old.overlaps(key)).collect();
        for (.., task) in in_the_way {
            task.stop().await;
        }
    }
}
