//! A worker's idle upstream connections.
//!
//! They are kept by address, outside any config, so reloads leave them alone. The most recently used
//! goes out first, which lets the rest grow old and be closed.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use foldhash::HashMap;

use super::link::Link;

#[derive(Default)]
pub struct KeepAlive {
    idle: RefCell<HashMap<SocketAddr, Vec<Idle>>>,
    count: Cell<usize>,
    sweeping: Cell<bool>,
}

struct Idle {
    link: Box<Link>,
    sweeps: u32,
}

impl KeepAlive {
    pub(super) fn take(&self, address: SocketAddr) -> Option<Box<Link>> {
        let Idle { link, .. } = self.idle.borrow_mut().get_mut(&address)?.pop()?;
        self.count.set(self.count.get() - 1);
        Some(link)
    }

    /// Keeps `link` if it can carry another request and there is room, and closes it otherwise.
    pub(super) fn put(self: &Rc<Self>, mut link: Box<Link>) {
        if self.count.get() >= MAX_IDLE || !link.is_reusable() {
            return;
        }
        self.idle.borrow_mut().entry(link.address).or_default().push(Idle { link, sweeps: 0 });
        self.count.set(self.count.get() + 1);
        if !self.sweeping.replace(true) {
            tokio::task::spawn_local(self.clone().sweep_until_empty());
        }
    }

    async fn sweep_until_empty(self: Rc<Self>) {
        while self.sweeping.get() {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let mut idle = self.idle.borrow_mut();
            idle.retain(|_, links| {
                links.retain_mut(|idle| {
                    idle.sweeps += 1;
                    idle.sweeps <= MAX_SWEEPS && idle.link.is_alive()
                });
                !links.is_empty()
            });
            self.count.set(idle.values().map(Vec::len).sum());
            self.sweeping.set(!idle.is_empty());
        }
    }
}

const MAX_IDLE: usize = 1024;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// So a link idles for a minute at most, which is less than nginx as an upstream allows it.
const MAX_SWEEPS: u32 = 59;
