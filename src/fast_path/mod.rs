//! The fast path: a BPF program that forwards UDP, DNS and NTP in the kernel.
//!
//! User space sets the policy, and the program applies it. A worker that gets traffic on a listening
//! socket *offloads* it: a UDP flow as a [`Flow`], and the DNS or NTP requests for one address as a
//! [`Lease`]. Both last a few seconds, so they end by themselves if the address leaves this host.
//!
//! The program then sends with the addresses of that worker's upstream sockets. So whatever it
//! leaves alone, such as a fragment or an ICMP error, arrives on a socket that the worker reads.
//!
//! All that is offloaded belongs to one *generation*. A reload, or a change of an upstream's state,
//! starts the next one. The traffic then goes up to the sockets, until the workers offload it again.
//!
//! The program reports each packet as an [`Event`]. `events.rs` counts those and passes them to the
//! workers, which expire flows and resend queries as they do for traffic on sockets.

mod events;
mod flow;
mod host;
mod layout;
mod lease;
mod listener;
mod networks;
mod obstacle;
#[cfg_attr(not(feature = "fast-path"), path = "no_program.rs")]
mod program;
mod rates;
mod runner;
mod slots;
mod table;

use std::{
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use self::{
    events::Dispatcher,
    program::{EventRing, Program},
    slots::Slots,
};
pub use self::{
    events::Subscription,
    flow::{Flow, FlowAddresses},
    host::is_routable,
    layout::{Direction, Event},
    lease::{Lease, LeasedSocket, ReplyOffload, TakenRequest},
    listener::{FastListener, ListenerInputs},
    obstacle::Obstacle,
    runner::Runner,
};
use crate::{
    limits::RateTable,
    sys::{BpfMap, SharedMemory},
};

/// The maps of the loaded program, which all threads share.
pub struct FastPath {
    settings: SharedMemory,
    rates: Arc<SharedMemory>,
    translations: BpfMap<layout::Addresses, layout::Translation>,
    leases: BpfMap<layout::Endpoint, layout::Lease>,
    sockets: BpfMap<u32, layout::SharedSocket>,
    tables: BpfMap<u32, layout::Table>,
    networks: BpfMap<layout::NetworkKey, u32>,
    pending: BpfMap<layout::PendingKey, layout::Pending>,
    free_sockets: Arc<Slots>,
    free_tables: Arc<Slots>,
    free_rate_tables: Arc<Slots>,
    dispatcher: Mutex<Dispatcher>,
    /// The origin of the program's times.
    epoch: Instant,
    next_id: AtomicU32,
    /// Tells the [`Runner`]'s thread that the generation has changed.
    changed: Notify,
}

/// A counter that rises with each reload and each change of health. The program ignores the flows
/// and leases that have an older value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Generation(u64);

impl FastPath {
    fn new(program: &mut Program, ring: EventRing) -> io::Result<Self> {
        let epoch = Instant::now();
        let clock = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let settings = BpfMap::new(program.take_map("settings")?)?;
        let secret = rand::random();
        settings.insert(
            &0_u32,
            &layout::Settings { generation: 0, epoch: nanoseconds(clock), secret },
        )?;
        let rates =
            BpfMap::<u32, [u64; 8]>::new(program.take_map("rates")?)?.into_shared_memory()?;
        let rate_tables = rates.words().len() / <RateTable>::ENTRIES;
        let sockets = BpfMap::new(program.take_map("sockets")?)?;
        let tables = BpfMap::new(program.take_map("tables")?)?;
        Ok(Self {
            settings: settings.into_shared_memory()?,
            rates: Arc::new(rates),
            translations: BpfMap::new(program.take_map("translations")?)?,
            leases: BpfMap::new(program.take_map("leases")?)?,
            networks: BpfMap::new(program.take_map("networks")?)?,
            pending: BpfMap::new(program.take_map("pending")?)?,
            free_sockets: Slots::new(sockets.max_entries()?),
            free_tables: Slots::new(tables.max_entries()?),
            free_rate_tables: Slots::new(rate_tables.try_into().unwrap_or(0)),
            sockets,
            tables,
            dispatcher: Mutex::new(Dispatcher::new(ring)),
            epoch,
            next_id: AtomicU32::new(1),
            changed: Notify::new(),
        })
    }

    /// Returns the current generation. Call this before reading the state that is to be offloaded.
    pub fn generation(&self) -> Generation {
        Generation(self.settings.words()[0].load(SeqCst))
    }

    /// Starts a new generation, which at once sends all requests up to the sockets.
    pub fn invalidate(&self) {
        self.settings.words()[0].fetch_add(1, SeqCst);
        self.changed.notify_one();
    }

    /// Converts one of the program's times.
    pub fn instant(&self, time: u64) -> Instant {
        self.epoch + Duration::from_nanos(time)
    }

    /// Returns a number that is not zero, and that no other subscription or list has.
    fn new_id(&self) -> u32 {
        self.next_id.fetch_add(1, SeqCst)
    }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
