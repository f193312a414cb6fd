//! Checks that a pool's `close_on_down` can be honoured.

use super::Validator;
use crate::config::{KeyPath, Pool, Protocol};

impl Validator<'_> {
    /// `protocols` are those of the listeners that use the pool.
    pub(super) fn close_on_down(&mut self, path: &KeyPath, pool: &Pool, protocols: &[Protocol]) {
        if !pool.close_on_down {
            return;
        }
        if let Some(other) = protocols.iter().find(|&&protocol| protocol != Protocol::Tcp) {
            let message = format!(
                "`close_on_down` needs protocol `tcp`, but a listener with protocol `{other}` uses \
                 this pool; remove the key, or give that listener its own pool"
            );
            self.reject(path.key("close_on_down"), message);
        }
        if pool.address.is_some() {
            self.reject(
                path.key("close_on_down"),
                "`close_on_down` needs fixed `upstreams`, because an `address` is never marked as \
                 down; remove one of the two",
            );
        }
        if pool.last_resort == Some(true) {
            self.reject(
                path.key("last_resort"),
                "`last_resort` would open connections to upstreams that are down, and \
                 `close_on_down` would close them at once; remove one of the two",
            );
        }
    }
}
