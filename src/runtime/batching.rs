//! Lets a nearly saturated worker wait briefly for a batch of datagrams, instead of being woken by
//! the first. Fewer wake-ups and larger batches cost less CPU for each datagram.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

/// Whether a thread may wait for batches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Batching {
    WhenBusy,
    Never,
}

/// Applies `batching` to the calling thread's event loop.
pub fn set_batching(batching: Batching) {
    METER.set((batching == Batching::WhenBusy).then(|| LoadMeter::new(Instant::now())));
}

/// The event loop calls this when it has run out of work.
pub fn before_park() {
    let should_wait = METER
        .with_borrow_mut(|meter| meter.as_mut().is_some_and(|meter| meter.park(Instant::now())));
    if should_wait {
        std::thread::sleep(WAIT);
    }
}

/// The event loop calls this when it has work again.
pub fn after_park() {
    METER.with_borrow_mut(|meter| {
        if let Some(meter) = meter {
            meter.unpark(Instant::now());
        }
    });
}

/// Measures how busy a thread is, in windows of [`WINDOW`].
struct LoadMeter {
    window_start: Instant,
    /// How long the thread has been parked in this window, including its waits for a batch.
    idle: Duration,
    parked_at: Instant,
    is_saturated: bool,
}

impl LoadMeter {
    fn new(now: Instant) -> Self {
        Self { window_start: now, idle: Duration::ZERO, parked_at: now, is_saturated: false }
    }

    /// Returns whether the thread should wait for a batch.
    fn park(&mut self, now: Instant) -> bool {
        self.parked_at = now;
        let window = now - self.window_start;
        if window >= WINDOW {
            let busy = window.saturating_sub(self.idle);
            let threshold = if self.is_saturated { STOP_PERCENT } else { START_PERCENT };
            self.is_saturated = busy * 100 >= window * threshold;
            self.window_start = now;
            self.idle = Duration::ZERO;
        }
        self.is_saturated
    }

    fn unpark(&mut self, now: Instant) {
        self.idle += now - self.parked_at;
    }
}

thread_local! {
    static METER: RefCell<Option<LoadMeter>> = const { RefCell::new(None) };
}

/// The kernel adds its timer slack of 50 µs to this.
const WAIT: Duration = Duration::from_micros(50);

const WINDOW: Duration = Duration::from_millis(10);

/// A thread starts to wait when it is this busy.
const START_PERCENT: u32 = 80;

/// It stops below this. The gap is there because waiting makes the same traffic cheaper.
const STOP_PERCENT: u32 = 50;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_waits_from_when_it_is_nearly_saturated_until_it_is_half_idle() {
        let mut now = Instant::now();
        let mut meter = LoadMeter::new(now);
        let mut waits_at = |busy_percent: u64| {
            let mut should_wait = false;
            for _ in 0..300 {
                now += Duration::from_micros(busy_percent);
                should_wait = meter.park(now);
                now += Duration::from_micros(100 - busy_percent);
                meter.unpark(now);
            }
            should_wait
        };
        let waits = [10, 70, 90, 60, 40, 70].map(&mut waits_at);
        assert_eq!(waits, [false, false, true, true, false, false]);
    }
}
