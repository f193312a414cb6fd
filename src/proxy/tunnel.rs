//! Runs a relay with an idle timeout, for TCP connections and upgraded HTTP connections.

use std::{
    pin::pin,
    task::{Poll, ready},
    time::{Duration, Instant},
};

use super::WorkerDrain;
use crate::{net::relay::Relay, runtime::DeadlineTimer, session::AbortReason, upstream::DownWatch};

/// Tells a graceful shutdown whether a quiet tunnel may still be waiting for a response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrafficPattern {
    /// If the client sent the last bytes, it is probably waiting for a response.
    RequestResponse,
    /// The last bytes do not show whether a response is due. They may be a WebSocket pong.
    Unknown,
}

/// Relays until both directions have ended, or no bytes have moved for `idle_timeout`. During a
/// graceful shutdown, an idle tunnel is closed after the shorter time that `drain` gives.
///
/// With a `down_watch`, the tunnel also ends when its upstream goes down.
pub async fn run(
    relay: &mut Relay,
    pattern: TrafficPattern,
    idle_timeout: Duration,
    drain: &WorkerDrain,
    mut down_watch: Option<Box<DownWatch>>,
) {
    let mut last_progress = Instant::now();
    let sleep = pin!(tokio::time::sleep(idle_timeout));
    let mut timer = DeadlineTimer::new(sleep);
    drain
        .drive(move |cx| {
            // This comes first, so that no further byte reaches an upstream that is down.
            if down_watch.as_mut().is_some_and(|watch| watch.poll(cx).is_ready()) {
                relay.abort(AbortReason::UpstreamDown);
                return Poll::Ready(());
            }
            if relay.poll(cx).is_ready() {
                return Poll::Ready(());
            }
            if relay.take_progress() {
                last_progress = Instant::now();
            }
            let idle_deadline = last_progress + idle_timeout;
            if let Some(drain_deadline) = drain_deadline(drain, last_progress)
                && drain_deadline < idle_deadline
                && !is_busy(relay, pattern)
            {
                // The silence may be a pause within a response. So the relay is not marked as timed
                // out, and dropping it resets both connections.
                return timer.poll(cx, drain_deadline);
            }
            ready!(timer.poll(cx, idle_deadline));
            relay.time_out(cx);
            Poll::Ready(())
        })
        .await;
}

/// Returns when a graceful shutdown closes a tunnel that stays idle, or `None` if there is none.
pub fn drain_deadline(drain: &WorkerDrain, last_progress: Instant) -> Option<Instant> {
    Some(last_progress.max(drain.closing_since()?) + *drain.get())
}

/// Returns whether a graceful shutdown should keep waiting for `relay`, although it is quiet.
fn is_busy(relay: &Relay, pattern: TrafficPattern) -> bool {
    relay.has_backlog()
        || (pattern == TrafficPattern::RequestResponse && relay.may_await_response())
}
