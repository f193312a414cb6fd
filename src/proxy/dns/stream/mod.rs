//! DNS over TCP and TLS (RFC 7766 and RFC 7858), from clients and to upstreams.
//!
//! `serve` reads the messages of a client's connection. `forwarder` picks an upstream for each
//! query, and sends it on a shared `connection`. A message that cannot share a connection, such as
//! a zone transfer, goes through `dedicated` instead.

mod client;
mod connection;
mod connection_pool;
mod connection_task;
mod dedicated;
mod forwarder;
mod framed;
mod serve;
mod single_query;

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

pub(super) use forwarder::{Recipient, StreamForwarder};
pub use serve::serve;
pub use single_query::{QueryError, answer_single_query};

use crate::{
    config::{Name, Protocol},
    proxy::{Listener, LiveListener, WorkerListener},
};

/// One worker's forwarder for each dns listener, by the listener's name.
#[derive(Default)]
pub struct StreamForwarders(RefCell<HashMap<Name, Rc<StreamForwarder>>>);

impl StreamForwarders {
    /// Switches to a new generation of the config. Each listener keeps its open queries and its
    /// upstream connections.
    pub fn reload(&self, listeners: &[Arc<Listener>]) {
        // The counters identify a listener even after its name has changed.
        let identity = |listener: &Listener| Arc::as_ptr(&listener.counters);
        let old = self.0.take().into_values();
        let mut old: HashMap<_, _> = old.map(|each| (identity(&each.live.get()), each)).collect();
        for listener in listeners.iter().filter(|each| each.config.protocol == Protocol::Dns) {
            let generation = WorkerListener::new(listener);
            let forwarder = if let Some(forwarder) = old.remove(&identity(listener)) {
                forwarder.live.set(generation);
                forwarder
            } else {
                StreamForwarder::new(LiveListener::new(generation))
            };
            self.0.borrow_mut().insert(listener.name.clone(), forwarder);
        }
    }

    fn named(&self, listener: &Name) -> Option<Rc<StreamForwarder>> {
        self.0.borrow().get(listener).cloned()
    }
}
