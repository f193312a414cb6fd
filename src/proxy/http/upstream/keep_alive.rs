//! Upstream connections between requests: a worker's, or those that belong to one client.
//!
//! They are kept by destination, outside any config, so reloads leave them alone. The most recently
//! used goes out first, which lets the rest time out.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::{Rc, Weak},
    sync::{self, Arc},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    connection::Connection,
    destination::Destination,
    http2,
    limits::{KeepAliveLimits, Retriable},
    login::Identity,
    serial,
};
use crate::{
    config::UpstreamProtocol,
    net::{channel::Channel, descriptors, dial::DialError},
    runtime,
    upstream::{Member, Pool, PoolId, Upstream},
};

#[derive(Default)]
pub struct ConnectionCache {
    pools: RefCell<HashMap<PoolId, PoolConnections>>,
    idle_count: Cell<usize>,
    sweeping: Cell<bool>,
}

#[derive(Default)]
struct PoolConnections {
    destinations: HashMap<Destination, DestinationConnections>,
    idle_count: usize,
}

#[derive(Default)]
struct DestinationConnections {
    /// It is gone once no config names the upstream.
    upstream: sync::Weak<Upstream>,
    /// The one that has been idle longest comes first.
    idle: VecDeque<Box<serial::Connection>>,
    shared: Option<Rc<http2::Connections>>,
}

impl ConnectionCache {
    pub(super) fn take(
        &self,
        destination: &Destination,
        limits: KeepAliveLimits,
        retriable: Retriable,
    ) -> Option<Connection> {
        let mut pools = self.pools.borrow_mut();
        let pool = pools.get_mut(&destination.pool)?;
        let kept = pool.destinations.get_mut(destination)?;
        if let Some(shared) = &kept.shared {
            return shared.take(limits).map(Connection::Http2);
        }
        let mut connection = kept.idle.pop_back()?;
        pool.idle_count -= 1;
        self.idle_count.update(|count| count - 1);
        connection.limits = limits;
        let is_reusable = limits.allows_reuse(&connection.usage, retriable, Instant::now());
        is_reusable.then_some(Connection::Serial(connection))
    }

    /// Opens a connection with `dial`. Returns `None` if the request has waited for an HTTP/2
    /// connection that another request has opened, and that has no stream left for it.
    pub(super) async fn open(
        self: &Rc<Self>,
        destination: Destination,
        limits: KeepAliveLimits,
        member: &Member,
        dial: impl Future<Output = Result<Channel, DialError>>,
    ) -> Result<Option<Connection>, DialError> {
        if let Some(shared) = self.register(destination, member) {
            return Ok(shared.take_or_open(limits, dial).await?.map(Connection::Http2));
        }
        let owner = Rc::<Self>::downgrade(self);
        let connection = serial::Connection::new(dial.await?, destination, limits, owner);
        Ok(Some(Connection::Serial(connection.into())))
    }

    /// Makes a serial connection that was taken from elsewhere come back here.
    pub(super) fn adopt(
        self: &Rc<Self>,
        connection: &mut Connection,
        destination: Destination,
        limits: KeepAliveLimits,
        member: &Member,
    ) {
        if let Connection::Serial(connection) = connection {
            self.register(destination, member);
            connection.destination = destination;
            connection.limits = limits;
            connection.owner = Rc::<Self>::downgrade(self);
        }
    }

    /// Returns the member of `pool` to which a connection with a login is kept here.
    pub fn logged_in_member<'p>(&self, pool: &'p Pool) -> Option<&'p Member> {
        let pools = self.pools.borrow();
        let destinations = pools.get(&pool.id())?.destinations.iter();
        let mut logins = destinations.filter(|(destination, kept)| {
            destination.identity == Identity::LoggedIn && kept.has_connections()
        });
        logins.find_map(|(destination, _)| {
            pool.members.iter().find(|member| member.fingerprint == destination.fingerprint)
        })
    }

    /// Makes room for connections to `destination`. If it speaks HTTP/2, returns the connections to
    /// it.
    fn register(
        self: &Rc<Self>,
        destination: Destination,
        member: &Member,
    ) -> Option<Rc<http2::Connections>> {
        if !self.sweeping.replace(true) {
            runtime::spawn(Self::sweep_until_empty(Rc::downgrade(self)));
        }
        let mut pools = self.pools.borrow_mut();
        let pool = pools.entry(destination.pool).or_default();
        let kept = pool.destinations.entry(destination).or_default();
        kept.upstream = Arc::downgrade(&member.upstream);
        (destination.protocol == UpstreamProtocol::Http2)
            .then(|| kept.shared.get_or_insert_default().clone())
    }

    async fn sweep_until_empty(this: Weak<Self>) {
        let mut shortages = descriptors::shortages();
        loop {
            let descriptor_limit = tokio::select! {
                () = tokio::time::sleep(SWEEP_INTERVAL) => descriptors::reserve_start(),
                Ok(()) = shortages.changed() => 0,
            };
            let Some(this) = this.upgrade() else { return };
            let now = Instant::now();
            let mut pools = this.pools.borrow_mut();
            pools.retain(|_, pool| pool.sweep(now, descriptor_limit));
            this.idle_count.set(pools.values().map(|pool| pool.idle_count).sum());
            if pools.is_empty() {
                return this.sweeping.set(false);
            }
        }
    }
}

impl serial::Owner for ConnectionCache {
    /// Closes `connection` if its limits are reached, there is no room, or its upstream has gone.
    fn put(&self, mut connection: Box<serial::Connection>) {
        let now = Instant::now();
        let limits = connection.limits;
        connection.usage.last_used = now;
        if self.idle_count.get() >= MAX_IDLE
            || limits.is_expired(&connection.usage, now)
            || now >= limits.idle_deadline(&connection.usage)
        {
            return;
        }
        let mut pools = self.pools.borrow_mut();
        let Some(pool) = pools.get_mut(&connection.destination.pool) else { return };
        let Some(kept) = pool.destinations.get_mut(&connection.destination) else { return };
        kept.idle.push_back(connection);
        if pool.idle_count >= limits.max_idle() {
            pool.close_longest_idle();
        } else {
            pool.idle_count += 1;
            self.idle_count.update(|count| count + 1);
        }
    }
}

impl PoolConnections {
    fn close_longest_idle(&mut self) {
        let queues = self.destinations.values_mut().map(|kept| &mut kept.idle);
        let oldest = queues
            .filter(|idle| !idle.is_empty())
            .min_by_key(|idle| idle.front().map(|connection| connection.usage.last_used));
        if let Some(idle) = oldest {
            idle.pop_front();
        }
    }

    /// Closes the idle connections that have expired, and those whose descriptor's number is
    /// `descriptor_limit` or more. Returns whether anything is left.
    fn sweep(&mut self, now: Instant, descriptor_limit: u64) -> bool {
        self.destinations.retain(|destination, kept| match destination.identity {
            Identity::Anonymous => kept.sweep(now, descriptor_limit),
            // The client may be in the middle of its login, so the connection is not spare.
            Identity::LoggedIn => kept.sweep(now, u64::MAX),
        });
        self.idle_count = self.destinations.values().map(|kept| kept.idle.len()).sum();
        !self.destinations.is_empty()
    }
}

impl DestinationConnections {
    fn has_connections(&self) -> bool {
        !self.idle.is_empty() || self.shared.as_ref().is_some_and(|shared| !shared.is_empty())
    }

    /// Returns whether it is still needed.
    fn sweep(&mut self, now: Instant, descriptor_limit: u64) -> bool {
        let Some(upstream) = self.upstream.upgrade().filter(|upstream| !upstream.is_draining())
        else {
            return false;
        };
        self.idle.retain_mut(|connection| {
            connection.descriptor < descriptor_limit
                && now < connection.limits.idle_deadline(&connection.usage)
                && connection.is_open()
        });
        if let Some(shared) = &self.shared {
            shared.sweep(now, descriptor_limit);
        }
        self.has_connections() || upstream.active() > 0
    }
}

/// This bounds the memory and the descriptors that one worker spends on idle connections.
const MAX_IDLE: usize = 1024;

/// An expired connection is never used, so this only bounds how late it is closed.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
