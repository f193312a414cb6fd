//! A relay with a clock: what a TCP connection is, and what an upgraded HTTP connection becomes.

use std::{
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use super::Exit;
use crate::{net::relay::Relay, runtime::Alarm};

/// Returns when both directions have ended, or nothing has moved for `idle_timeout`; or sooner during an exit.
pub async fn run(relay: &mut Relay, idle_timeout: Duration, exit: &Exit) {
    let mut last_progress = Instant::now();
    let sleep = pin!(tokio::time::sleep(idle_timeout));
    let mut alarm = Alarm::new(sleep);
    exit.drive(move |cx| {
        if relay.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if relay.take_progress() {
            last_progress = Instant::now();
        }
        let mut deadline = last_progress + idle_timeout;
        if let Some(since) = exit.closing_since().filter(|_| relay.is_at_rest()) {
            deadline = deadline.min(last_progress.max(since) + *exit.get());
        }
        alarm.poll(cx, deadline).map(|()| relay.time_out(cx))
    })
    .await;
}
