//! Trying one upstream after another until a connection stands.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{Pool, Upstream};
use crate::net::{
    dial::{self, DialError},
    stream::Stream,
};

/// The attempts made for one connection or request. No upstream is tried twice.
pub struct Failover<'p> {
    pool: &'p Pool,
    client: IpAddr,
    connect_timeout: Duration,
    failed: Vec<SocketAddr>,
    timeouts: u8,
    last_error: Option<DialError>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("the pool has no upstream that may be used")]
    Empty,
    #[error("no upstream could be reached: {0}")]
    Dial(DialError),
}

impl<'p> Failover<'p> {
    pub fn new(pool: &'p Pool, client: IpAddr, connect_timeout: Duration) -> Self {
        Self { pool, client, connect_timeout, failed: Vec::new(), timeouts: 0, last_error: None }
    }

    /// The upstream to try next, or why there is none.
    pub fn pick(&mut self) -> Result<&'p Arc<Upstream>, Unreachable> {
        let patient = self.failed.len() < MAX_ATTEMPTS && self.timeouts < MAX_TIMEOUTS;
        let upstream = patient.then(|| self.pool.pick(self.client, &self.failed)).flatten();
        upstream.ok_or_else(|| self.last_error.take().map_or(Unreachable::Empty, Unreachable::Dial))
    }

    /// Connects to an upstream from [`Self::pick`]. On `None`, pick again.
    pub async fn dial(&mut self, upstream: &Upstream) -> Option<Stream> {
        let dialled = tokio::time::timeout(self.connect_timeout, dial::tcp(upstream.address));
        let error = match dialled.await.unwrap_or(Err(DialError::TimedOut)) {
            Ok(stream) => {
                upstream.counters.local().connections.add(1);
                return Some(stream);
            }
            Err(error) => error,
        };
        self.pool.report_dial_error(upstream, &error);
        self.timeouts += u8::from(matches!(error, DialError::TimedOut));
        self.failed.push(upstream.address);
        self.last_error = Some(error);
        None
    }
}

/// Refusals are quick, but a dead pool of thousands must not cost thousands of dials a request.
const MAX_ATTEMPTS: usize = 32;

/// Timeouts are slow, and after a few the client has given up anyway.
const MAX_TIMEOUTS: u8 = 3;
