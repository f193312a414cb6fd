//! Shares out the listening sockets of the process before an upgrade among this one's workers.
//!
//! The two may have different numbers of workers. No socket is closed for that reason, because its
//! queue would be lost, so some workers may get several.

use std::{collections::HashMap, io, sync::Arc, time::Instant};

use socket2::Socket;

use super::{ListenSockets, NewSocket, Sharing, SocketChanges};
use crate::{
    config::{ListenAddress, Protocol, SocketKey},
    net::{listen, unix::SocketFile},
    proxy::datagram::FlowLimit,
    server::{snapshot::Snapshot, worker::Workers},
};

/// The sockets of one address.
pub struct HandedGroup {
    pub size: usize,
    flow_limit: Arc<FlowLimit>,
}

impl ListenSockets {
    /// Records `groups` as open, so that the first config binds none of them again.
    pub fn mark_as_bound(&mut self, groups: &HashMap<SocketKey, Vec<Socket>>) {
        self.by_port = groups.keys().cloned().collect::<Self>().by_port;
        for (key, sockets) in groups {
            let flow_limit = FlowLimit::new(Instant::now());
            self.track_udp_group(key, &flow_limit);
            self.handed.insert(key.clone(), HandedGroup { size: sockets.len(), flow_limit });
        }
    }

    /// Registers the `groups` that the first config has kept, and closes the others.
    pub fn adopt_handed(
        &mut self,
        groups: HashMap<SocketKey, Vec<Socket>>,
        workers: &Workers,
    ) -> io::Result<SocketChanges> {
        let mut changes = SocketChanges::new(workers);
        let worker_count = changes.opened.len();
        for (key, mut sockets) in groups {
            let Some(group) = self.handed.get_mut(&key) else { continue };
            if let ListenAddress::Unix(path) = &key.address {
                self.files.insert(key.clone(), SocketFile::shared(path));
                // The workers share one accept queue.
                while let Some(first) = sockets.first()
                    && sockets.len() < worker_count
                {
                    sockets.push(first.try_clone()?);
                }
            }
            group.size = 0;
            for socket in sockets {
                group.add(&key, socket, workers, &mut changes)?;
            }
        }
        Ok(changes)
    }

    /// Binds a socket for each worker that has none at a handed address.
    ///
    /// A `udp` listener is left as it is. The kernel picks a socket by a hash over their number, so
    /// one more would take clients away from the workers that have their flows.
    pub fn bind_for_added_workers(
        &mut self,
        snapshot: &Snapshot,
        workers: &Workers,
    ) -> SocketChanges {
        let mut changes = SocketChanges::new(workers);
        let worker_count = changes.opened.len();
        for (key, group) in self.handed.iter_mut().filter(|(_, group)| group.size < worker_count) {
            let Some(listener) = snapshot.listener_for(key) else { continue };
            if listener.config.protocol == Protocol::Udp {
                tracing::warn!(
                    "{key} stays on {} of the {worker_count} workers until a restart, so that its flows keep their upstreams",
                    group.size
                );
                continue;
            }
            let added = (group.size..worker_count).try_for_each(|_| {
                let socket = listen::bind_sibling(key, listener.config.freebind())
                    .map_err(io::Error::other)?;
                group.add(key, socket, workers, &mut changes)
            });
            if let Err(error) = added {
                tracing::warn!(
                    "{key} stays on {} of the {worker_count} workers: {error}",
                    group.size
                );
            }
        }
        changes
    }
}

impl HandedGroup {
    /// Gives `socket` to the next worker in turn.
    fn add(
        &mut self,
        key: &SocketKey,
        socket: Socket,
        workers: &Workers,
        changes: &mut SocketChanges,
    ) -> io::Result<()> {
        let worker = self.size % changes.opened.len();
        if let Some((thread, opened)) = workers.threads().zip(&mut changes.opened).nth(worker) {
            let register = || NewSocket::new(key, Sharing::Exclusive, socket, &self.flow_limit);
            opened.push((key.clone(), thread.register(register)?));
            self.size += 1;
        }
        Ok(())
    }
}
