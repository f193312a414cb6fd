//! A connection between requests, outside hyper and so without its 16 KiB of buffers.

use std::{
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use crate::{net::channel::Channel, proxy::http::client::Client};

pub struct Rest {
    /// When something last moved.
    pub since: Instant,
    /// How long it stays with hyper after a response. Most clients go quiet, and only a busy one earns any.
    pub warmth: Duration,
    /// Whether the start of the next head is at hand already.
    pub has_bytes: bool,
}

impl Rest {
    pub fn new() -> Self {
        Self { since: Instant::now(), warmth: Duration::ZERO, has_bytes: false }
    }

    /// Waits until the client speaks or the listener closes. `false` if the client has been idle for too long.
    pub async fn park(&mut self, channel: &mut Channel, client: &Client) -> bool {
        let mut sleep = pin!(tokio::time::sleep_until(
            (self.since + client.patience(&client.listener.get().config)).into()
        ));
        let has_bytes = std::mem::take(&mut self.has_bytes);
        let waiting = client.listener.drive(|cx| {
            if has_bytes
                || channel.stream().poll_readable(cx).is_ready()
                || client.listener.closing_since().is_some()
            {
                return Poll::Ready(true);
            }
            sleep.as_mut().poll(cx).map(|()| false)
        });
        let goes_on = waiting.await;
        self.warmth = if self.since.elapsed() < BUSY { WARMTH } else { Duration::ZERO };
        goes_on
    }
}

/// A client that asks again within this time is likely to go on so.
const BUSY: Duration = Duration::from_millis(100);

const WARMTH: Duration = Duration::from_secs(1);
