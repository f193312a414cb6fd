//! Offloads a UDP flow.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use super::{
    Direction, FastListener, FastPath, Generation, Subscription,
    host::{IpVersion, is_routable},
    layout::{Addresses, Protocol, RateLimit, Translation},
    nanoseconds,
};
use crate::net::datagram::SocketToken;

/// A flow that the program forwards in both directions, until this is dropped, its time is up, or
/// the generation changes.
pub struct Flow {
    _entries: [TranslationEntry; 2],
}

/// The two ends of a flow, and this host's address towards each.
#[derive(Clone, Copy)]
pub struct FlowAddresses {
    pub client: SocketAddr,
    pub listener: SocketAddr,
    pub source: SocketAddr,
    pub upstream: SocketAddr,
}

/// An entry that is in the map `translations` until this is dropped.
pub(super) struct TranslationEntry {
    key: Addresses,
    path: Arc<FastPath>,
}

impl Subscription {
    /// Offloads the flow whose upstream socket has `token`. Returns `None` if the program cannot
    /// forward between its addresses, or if the map is full.
    pub fn offload_flow(
        &self,
        listener: &FastListener,
        generation: Generation,
        token: SocketToken,
        addresses: FlowAddresses,
        until: Instant,
    ) -> Option<Flow> {
        let FlowAddresses { client, listener: local, source, upstream } = addresses;
        let version = IpVersion::of(client.ip());
        let can_translate = |address: SocketAddr| {
            is_routable(address.ip()) && IpVersion::of(address.ip()) == version
        };
        if ![client, local, source, upstream].into_iter().all(can_translate) {
            return None;
        }
        self.set_metrics(listener);
        let from_client = Addresses::new(client, local);
        let to_upstream = Addresses::new(source, upstream);
        let requests = Translation {
            addresses: to_upstream,
            rate_limit: listener.rate_limit,
            generation: generation.0,
            until: nanoseconds(until - self.path.epoch),
            token: token.0,
            owner: self.owner,
            protocol: Protocol::Udp as u16,
            direction: Direction::Request as u16,
            key: from_client,
        };
        let replies = Translation {
            addresses: from_client.reversed(),
            rate_limit: RateLimit::default(),
            direction: Direction::Reply as u16,
            key: to_upstream.reversed(),
            ..requests
        };
        let entries = [
            TranslationEntry::insert(&self.path, &requests).ok()?,
            TranslationEntry::insert(&self.path, &replies).ok()?,
        ];
        Some(Flow { _entries: entries })
    }
}

impl TranslationEntry {
    pub fn insert(path: &Arc<FastPath>, value: &Translation) -> io::Result<Self> {
        let key = value.key;
        path.translations.insert_new(&key, value)?;
        Ok(Self { key, path: path.clone() })
    }
}

impl Drop for TranslationEntry {
    fn drop(&mut self) {
        self.path.translations.remove(&self.key);
    }
}
