//! Finds an HTTP/2 connection that has gone silent, as one does when a NAT or a firewall forgets
//! it.
//!
//! A PING tells a dead connection from a slow upstream. It is sent only while requests go
//! unanswered, because gRPC servers close a connection that is pinged without cause.

use std::{
    cell::Cell,
    pin::pin,
    time::{Duration, Instant},
};

use h2::{Ping, PingPong};
use tokio::time::{sleep, timeout};

#[derive(Default)]
pub struct Liveness {
    /// When the first request was sent that no response and no answer to a PING has followed.
    silent_since: Cell<Option<Instant>>,
    pings_since_response: Cell<u8>,
    is_retired: Cell<bool>,
    /// Whether the upstream has sent its settings, which are its first frame.
    pub has_settings: Cell<bool>,
}

impl Liveness {
    pub fn note_request(&self) {
        if self.silent_since.get().is_none() {
            self.silent_since.set(Some(Instant::now()));
        }
    }

    pub fn note_response(&self) {
        self.silent_since.set(None);
        self.pings_since_response.set(0);
    }

    /// The connection's streams go on, but it gets no new ones.
    pub fn retire(&self) {
        self.is_retired.set(true);
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.get()
    }

    /// Returns once the connection is taken for dead.
    pub async fn watch(&self, mut pings: PingPong) {
        loop {
            sleep(CHECK_INTERVAL).await;
            if self.silent_since.get().is_none_or(|since| since.elapsed() < PING_AFTER) {
                continue;
            }
            if self.pings_since_response.get() >= MAX_PINGS {
                // The connection can no longer be tested, and a new one can.
                self.retire();
                continue;
            }
            self.pings_since_response.update(|count| count + 1);
            let mut pong = pin!(pings.ping(Ping::opaque()));
            if timeout(RETIRE_AFTER, &mut pong).await.is_err() {
                self.retire();
                if timeout(CLOSE_AFTER, pong).await.is_err() {
                    return;
                }
            }
            self.silent_since.set(None);
        }
    }
}

/// Looking now and then spares each request a timer.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Most responses come sooner, so a healthy connection is rarely pinged.
const PING_AFTER: Duration = Duration::from_secs(2);

/// This is several round trips on any network. A mistake costs only a new connection.
const RETIRE_AFTER: Duration = Duration::from_secs(2);

/// Closing fails the streams that are under way, so it waits as long as gRPC's own keepalive does.
const CLOSE_AFTER: Duration = Duration::from_secs(20);

/// gRPC servers close a connection at the third PING that follows another with no response in
/// between.
const MAX_PINGS: u8 = 2;
