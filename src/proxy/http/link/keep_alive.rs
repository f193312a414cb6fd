//! A worker's upstream connections between requests.
//!
//! They are kept by destination, outside any config, so reloads leave them alone. The most recently
//! used goes out first, which lets the rest grow old and be closed.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    sync::{self, Arc},
    time::Duration,
};

use foldhash::HashMap;

use super::{Link, http1, http2};
use crate::{
    config::HttpVersion,
    net::{channel::Channel, dial::DialError},
    runtime,
    upstream::{Member, Upstream},
    wire::http1::Case,
};

/// All that makes one connection as good as another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Destination {
    pub fingerprint: u128,
    /// In place of the upstream's own.
    pub port: Option<u16>,
    pub version: HttpVersion,
    pub case: Case,
}

#[derive(Default)]
pub struct KeepAlive {
    berths: RefCell<HashMap<Destination, Berth>>,
    idle_count: Cell<usize>,
    sweeping: Cell<bool>,
}

#[derive(Default)]
struct Berth {
    /// Gone once no config names the upstream any more.
    upstream: sync::Weak<Upstream>,
    /// Each with the number of sweeps that it has been idle for.
    idle: Vec<(Box<http1::Connection>, u32)>,
    shared: Option<Rc<http2::Connections>>,
}

impl KeepAlive {
    pub(in crate::proxy::http) fn take(&self, destination: &Destination) -> Option<Link> {
        let mut berths = self.berths.borrow_mut();
        let berth = berths.get_mut(destination)?;
        if let Some(shared) = &berth.shared {
            return shared.take().map(Link::Http2);
        }
        let (connection, _) = berth.idle.pop()?;
        self.idle_count.set(self.idle_count.get() - 1);
        Some(Link::Http1(connection))
    }

    /// A link on the connection that `dial` opens.
    pub(in crate::proxy::http) async fn open(
        self: &Rc<Self>,
        destination: Destination,
        member: &Member,
        dial: impl Future<Output = Result<Channel, DialError>>,
    ) -> Result<Link, DialError> {
        let shared = self.with_berth(destination, |berth| {
            berth.upstream = Arc::downgrade(&member.upstream);
            (destination.version == HttpVersion::Http2)
                .then(|| berth.shared.get_or_insert_default().clone())
        });
        if let Some(shared) = shared {
            return shared.take_or_open(dial).await.map(Link::Http2);
        }
        Ok(Link::Http1(
            http1::Connection::new(dial.await?, destination, Rc::downgrade(self)).into(),
        ))
    }

    /// Closes `connection` if there is no room, or its upstream has gone.
    pub(super) fn put(&self, connection: Box<http1::Connection>) {
        if self.idle_count.get() < MAX_IDLE
            && let Some(berth) = self.berths.borrow_mut().get_mut(&connection.destination)
        {
            berth.idle.push((connection, 0));
            self.idle_count.set(self.idle_count.get() + 1);
        }
    }

    fn with_berth<R>(
        self: &Rc<Self>,
        destination: Destination,
        change: impl FnOnce(&mut Berth) -> R,
    ) -> R {
        if !self.sweeping.replace(true) {
            runtime::spawn(Self::sweep_until_empty(Rc::downgrade(self)));
        }
        change(self.berths.borrow_mut().entry(destination).or_default())
    }

    async fn sweep_until_empty(this: Weak<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let Some(this) = this.upgrade() else { return };
            let mut berths = this.berths.borrow_mut();
            berths.retain(|_, berth| berth.sweep());
            this.idle_count.set(berths.values().map(|berth| berth.idle.len()).sum());
            if berths.is_empty() {
                return this.sweeping.set(false);
            }
        }
    }
}

impl Berth {
    /// Says whether it is still needed.
    fn sweep(&mut self) -> bool {
        let Some(upstream) = self.upstream.upgrade().filter(|upstream| !upstream.is_draining())
        else {
            return false;
        };
        self.idle.retain_mut(|(connection, sweeps)| {
            *sweeps += 1;
            *sweeps <= MAX_SWEEPS && connection.is_open()
        });
        let has_shared = self.shared.as_ref().is_some_and(|shared| shared.sweep(MAX_SWEEPS));
        has_shared || !self.idle.is_empty() || upstream.active() > 0
    }
}

const MAX_IDLE: usize = 1024;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// So a connection idles for a minute at most, which is less than nginx as an upstream allows it.
const MAX_SWEEPS: u32 = 59;
