//! A relay with a clock: what a TCP connection is, and what an upgraded HTTP connection becomes.

use std::{
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use crate::{net::relay::Relay, runtime::Alarm};

/// Returns when both directions have ended, or nothing has moved for `idle_timeout`.
pub async fn run(relay: &mut Relay, idle_timeout: Duration) {
    let mut deadline = Instant::now() + idle_timeout;
    let sleep = pin!(tokio::time::sleep_until(deadline.into()));
    let mut alarm = Alarm::new(sleep);
    poll_fn(move |cx| {
        if relay.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if relay.take_progress() {
            deadline = Instant::now() + idle_timeout;
        }
        alarm.poll(cx, deadline).map(|()| relay.time_out(cx))
    })
    .await;
}
