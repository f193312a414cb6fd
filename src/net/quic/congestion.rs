//! quinn's default congestion controller, with two additions that a connection's close needs.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory, Cubic},
};

/// What a connection shares with its controllers. quinn builds a new one when the client migrates.
#[derive(Default)]
pub struct Congestion {
    acked_bytes: AtomicU64,
    is_closing: AtomicBool,
}

#[derive(Clone)]
struct SharedCubic {
    cubic: Cubic,
    shared: Arc<Congestion>,
}

impl Congestion {
    /// Returns how many bytes the client has acknowledged.
    pub fn acked_bytes(&self) -> u64 {
        self.acked_bytes.load(Relaxed)
    }

    /// Lifts the window and the pacing. While stream data is waiting, quinn would otherwise hold
    /// back `CONNECTION_CLOSE` too, and the client would wait for its idle timeout.
    pub fn allow_close(&self) {
        self.is_closing.store(true, Relaxed);
    }
}

impl ControllerFactory for Congestion {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(SharedCubic { cubic: Cubic::new(Arc::default(), now, mtu), shared: self })
    }
}

impl Controller for SharedCubic {
    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        is_app_limited: bool,
        rtt: &RttEstimator,
    ) {
        self.shared.acked_bytes.fetch_add(bytes, Relaxed);
        self.cubic.on_ack(now, sent, bytes, is_app_limited, rtt);
    }

    fn window(&self) -> u64 {
        if self.shared.is_closing.load(Relaxed) { UNPACED_WINDOW } else { self.cubic.window() }
    }

    // The other methods only call Cubic's.

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.cubic.on_sent(now, bytes, last_packet);
    }

    fn on_end_acks(
        &mut self,
        now: Instant,
        in_flight: u64,
        is_app_limited: bool,
        largest_acked: Option<u64>,
    ) {
        self.cubic.on_end_acks(now, in_flight, is_app_limited, largest_acked);
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        is_persistent: bool,
        lost_bytes: u64,
    ) {
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

/// quinn does not pace a window that is larger than `u32::MAX`.
const UNPACED_WINDOW: u64 = 1 << 32;
