//! Assigns ports to listeners on port 0. The kernel chooses a port once, and the listener keeps it
//! across reloads.

use std::{collections::HashMap, num::NonZeroUsize};

use socket2::Socket;

use crate::{
    config::{Config, KeyPath, ListenAddress, Name, Problem, SocketKey, Transport},
    net::listen,
};

/// What identifies a listener across reloads: its name, transports and configured address. Unnamed
/// listeners with the same identity are told apart by their order.
type Identity = (Option<Name>, &'static [Transport], ListenAddress);

/// The addresses that were assigned to the listeners of each identity, in the order of the config.
#[derive(Default)]
pub struct AssignedPorts(HashMap<Identity, Vec<ListenAddress>>);

/// The sockets that hold newly chosen ports. Each port has one for each worker.
pub type ReservedSockets = HashMap<SocketKey, Vec<Socket>>;

impl AssignedPorts {
    /// Replaces each port 0 in `config` with a real port. Returns the assignments to keep if
    /// `config` is applied, and the sockets that were bound to choose new ports.
    pub fn fill_in(
        &self,
        config: &mut Config,
        workers: NonZeroUsize,
    ) -> Result<(Self, ReservedSockets), Problem> {
        let mut next = Self::default();
        let mut reserved = ReservedSockets::new();
        for (index, listener) in config.listeners.iter_mut().enumerate() {
            let transports = listener.transports();
            let bound_transports = listener.bound_transports();
            let freebind = listener.freebind();
            for entry in listener.listen.entries_mut().filter(|entry| entry.first.is_any_port()) {
                let requested = entry.first.clone();
                let identity = (listener.name.clone(), transports, requested.clone());
                let previous = self.0.get(&identity);
                let assigned = next.0.entry(identity).or_default();
                let address = if let Some(address) =
                    previous.and_then(|previous| previous.get(assigned.len()))
                {
                    address.clone()
                } else {
                    let bound = listen::bind_any_port(
                        &requested,
                        bound_transports,
                        workers.get(),
                        freebind,
                    );
                    let bound = bound.map_err(|error| {
                        KeyPath::of("listener")
                            .index(index)
                            .key("listen")
                            .problem(error.to_string())
                    })?;
                    let address = bound.first().map_or(requested, |(key, _)| key.address.clone());
                    reserved.extend(bound);
                    address
                };
                assigned.push(address.clone());
                *entry = address.into();
            }
        }
        Ok((next, reserved))
    }
}
