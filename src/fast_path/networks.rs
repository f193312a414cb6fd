//! A listener's `allow` or `deny`, in the program's map `networks`.

use std::{io, sync::Arc};

use super::{
    FastPath,
    layout::{NetworkKey, octets},
};
use crate::config::Networks;

/// A list that is in the map until this is dropped. It never changes: a reload adds another.
pub struct NetworkList {
    pub id: u32,
    networks: Networks,
    path: Arc<FastPath>,
}

impl NetworkList {
    /// Returns `previous` if it has the same networks, and otherwise a new list.
    pub fn reuse_or_new(
        path: &Arc<FastPath>,
        previous: Option<&Arc<Self>>,
        networks: &Networks,
    ) -> io::Result<Arc<Self>> {
        if let Some(previous) = previous.filter(|previous| previous.networks == *networks) {
            return Ok(previous.clone());
        }
        let list = Self { id: path.new_id(), networks: networks.clone(), path: path.clone() };
        for key in list.keys() {
            path.networks.insert(&key, &0)?;
        }
        Ok(Arc::new(list))
    }

    fn keys(&self) -> impl Iterator<Item = NetworkKey> {
        self.networks.ranges().map(|range| {
            let host_bits = range.max_prefix_len() - range.prefix_len();
            NetworkKey {
                prefix_length: KEY_BITS - u32::from(host_bits),
                list: self.id,
                is_ipv4: range.addr().is_ipv4().into(),
                ip: octets(range.network()),
            }
        })
    }
}

impl Drop for NetworkList {
    fn drop(&mut self) {
        // End all leases first: one that used an emptied `deny` list would admit everyone.
        self.path.invalidate();
        for key in self.keys() {
            self.path.networks.remove(&key);
        }
    }
}

/// The bits of a [`NetworkKey`] after its prefix length.
const KEY_BITS: u32 = 32 + 32 + 128;
