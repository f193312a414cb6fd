//! Tries one upstream after another for a single connection or request, like nginx's
//! `proxy_next_upstream`. No member of the pool is tried twice.

use std::{
    fmt::Display,
    ptr,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{ActiveGuard, BadAddress, Fallback, HashKey, Member, Pool, sticky::Affinity};
use crate::{
    config::{Endpoint, HttpVersion, Retry},
    net::{
        channel::Channel,
        descriptors,
        dial::{DialError, FirstBytes},
    },
    observe::Severity,
    session::{ErrorEntry, ErrorKind, Session},
    wire::proxy_protocol::AddressPair,
};

/// The attempts of one connection or request to reach an upstream.
pub struct Failover<'p> {
    pool: &'p Pool,
    addresses: &'p AddressPair,
    /// The port that the client connected to, for `same_port`.
    port: u16,
    hash_key: HashKey,
    affinity: Affinity<'p>,
    tried: SmallVec<[&'p Member; 2]>,
    max_tries: usize,
    /// The number of connect attempts that have timed out.
    timeouts: u8,
    last_error: Option<DialError>,
    first_bytes: FirstBytes,
}

/// A chosen member, with the guard that counts the work as active on it.
pub struct Pick<'p> {
    pub member: &'p Member,
    pub active_guard: ActiveGuard,
}

/// Why no upstream could take a connection, request or datagram.
#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("no upstream is available: each is down, draining, unresolved or already tried")]
    NoneAvailable,
    #[error("every upstream that is up has reached its `max_conns`")]
    MaxConns,
    #[error("no upstream could be reached: {0}")]
    Dial(DialError),
    #[error(transparent)]
    Address(#[from] BadAddress),
}

impl Unreachable {
    /// Returns the error log's entry for traffic that `pool` could not take. `message` must say why.
    pub fn log_entry<'a>(&self, pool: &'a Pool, message: &'a dyn Display) -> ErrorEntry<'a> {
        let entry = ErrorEntry::new(ErrorKind::NoUpstream, message).pool(pool.name());
        match self {
            Self::NoneAvailable | Self::MaxConns => {
                entry.nginx(&"no live upstreams while connecting to upstream")
            }
            // nginx logs only the attempts.
            Self::Dial(_) => entry.severity(Severity::MINOR_FAILURE),
            Self::Address(_) => entry,
        }
    }
}

impl<'p> Failover<'p> {
    pub fn new(
        pool: &'p Pool,
        addresses: &'p AddressPair,
        port: u16,
        hash_key: HashKey,
        retry: &Retry,
    ) -> Self {
        Self {
            pool,
            addresses,
            port,
            hash_key,
            affinity: Affinity::default(),
            tried: SmallVec::new(),
            max_tries: retry.tries(),
            timeouts: 0,
            last_error: None,
            first_bytes: FirstBytes::Unknown,
        }
    }

    /// Prefers the members that `sticky` or connection-based authentication ties the client to.
    pub fn with_affinity(self, affinity: Affinity<'p>) -> Self {
        Self { affinity, ..self }
    }

    pub fn with_first_bytes(self, first_bytes: FirstBytes) -> Self {
        Self { first_bytes, ..self }
    }

    /// Picks the next upstream to try. If there is none, the error is that of the last failed
    /// connect attempt, or else says why the pool has no upstream to offer.
    pub fn pick(&mut self, fallback: Fallback) -> Result<Pick<'p>, Unreachable> {
        let mut error = Unreachable::NoneAvailable;
        while self.tried.len() < self.max_tries && self.timeouts < MAX_TIMEOUTS {
            let member = match self.next_member(fallback) {
                Ok(member) => member,
                Err(pick_error) => {
                    // An upstream that reached `max_conns` counts as tried, so the pool now says
                    // that none is available. `max_conns` is the more useful cause to report.
                    if !matches!(error, Unreachable::MaxConns) {
                        error = pick_error;
                    }
                    break;
                }
            };
            self.tried.push(member);
            if let Some(active_guard) = ActiveGuard::within_limit(member) {
                member.upstream.counters.local().picks.add(1);
                return Ok(Pick { member, active_guard });
            }
            error = Unreachable::MaxConns;
        }
        Err(self.last_error.take().map_or(error, Unreachable::Dial))
    }

    fn next_member(&mut self, fallback: Fallback) -> Result<&'p Member, Unreachable> {
        if let Some(member) = self.affinity.preferred.take()
            && member.is_below_max_conns()
        {
            return Ok(member);
        }
        let was_tried = |member: &Member| self.tried.iter().any(|&other| ptr::eq(other, member));
        let member = self.pool.pick(self.hash_key, fallback, was_tried)?;
        if member.config.backup
            && let Some(backup) = self.affinity.backup.take()
            && backup.is_below_max_conns()
        {
            return Ok(backup);
        }
        Ok(member)
    }

    /// After [`Self::pick`] has failed, returns whether it left upstreams untried because they are
    /// down or full, and not because the tries ran out. An empty pool counts as such a case.
    pub fn skipped_down_upstreams(&self) -> bool {
        let in_service = self.pool.members.iter().filter(|member| !member.upstream.is_draining());
        let possible_tries = in_service.count().clamp(1, self.max_tries);
        self.tried.len() < possible_tries && self.timeouts < MAX_TIMEOUTS
    }

    /// Takes the error of the last failed connect attempt, for a caller that will not retry.
    pub fn take_error(&mut self) -> Unreachable {
        self.last_error.take().map_or(Unreachable::NoneAvailable, Unreachable::Dial)
    }

    pub fn last_error(&self) -> Option<&DialError> {
        self.last_error.as_ref()
    }

    /// Returns the address to dial for `member`, with `same_port` applied.
    pub fn destination(&self, member: &Member) -> Endpoint {
        member.upstream.address.at_port(self.pool.port_for(self.port))
    }

    /// Opens a connection to `member`. It has no timeout, so call it through [`Self::attempt`].
    pub fn dial(
        &self,
        member: &'p Member,
        alpn: Option<HttpVersion>,
    ) -> impl Future<Output = Result<Channel, DialError>> + use<'p> {
        let pool = self.pool;
        let addresses = self.addresses;
        let first_bytes = self.first_bytes;
        let destination = self.destination(member);
        async move {
            let mut channel = pool
                .dialler
                .connect(&destination, member.host.as_ref(), Some(addresses), alpn, first_bytes)
                .await?;
            member.upstream.counters.local().connections.add(1);
            channel.meter.traffic = Some(member.upstream.traffic.clone());
            Ok(channel)
        }
    }

    /// Runs `connect` with a timeout. If it fails, this reports the failure against `member` and
    /// returns `None`, and the caller should pick again.
    ///
    /// If the process has run out of file descriptors, `connect` is retried after a pause that lets
    /// the workers close their idle connections.
    pub async fn attempt<T, F: Future<Output = Result<T, DialError>>>(
        &mut self,
        member: &Member,
        timeout: Duration,
        connect: impl Fn(&Self) -> F,
    ) -> Option<T> {
        let mut pauses = DESCRIPTOR_RETRY_PAUSES.iter();
        let error = loop {
            let error = match tokio::time::timeout(timeout, connect(self)).await {
                Ok(Ok(connected)) => return Some(connected),
                Ok(Err(error)) => error,
                Err(_) => DialError::TimedOut,
            };
            let is_out_of_descriptors =
                matches!(&error, DialError::Local(cause) if descriptors::is_exhausted(cause));
            match pauses.next() {
                Some(&pause) if is_out_of_descriptors => tokio::time::sleep(pause).await,
                _ => break error,
            }
        };
        self.pool.report_dial_error(&member.upstream, &error);
        if matches!(error, DialError::TimedOut) {
            self.timeouts += 1;
        }
        self.last_error = Some(error);
        None
    }

    /// Connects to the first upstream that accepts, and counts that as a success. This suits
    /// layer 4, where there is no response to judge. Each attempt is recorded in `session`.
    pub async fn connect(
        &mut self,
        timeout: Duration,
        session: &Session,
    ) -> Result<(Channel, ActiveGuard), Unreachable> {
        loop {
            let Pick { member, active_guard } = self.pick(Fallback::AllowDown)?;
            let started = Instant::now();
            let address = &member.upstream.address;
            session.begin_attempt(self.pool.name(), Some(address));
            let dial = |failover: &Self| failover.dial(member, None);
            if let Some(channel) = self.attempt(member, timeout, dial).await {
                member.upstream.report_latency(started.elapsed());
                member.upstream.report_success();
                return Ok((channel, active_guard));
            }
            if let Some(error) = &self.last_error {
                session.fail_attempt(error.log_entry(self.pool.name(), address));
            }
        }
    }
}

/// Failover stops after this many connect timeouts, even if tries are left. Each timeout is slow,
/// and after a few the client has probably given up.
const MAX_TIMEOUTS: u8 = 3;

/// The pauses between connect attempts when file descriptors have run out. A worker closes its idle
/// connections within the first pause, unless it is busy or is waiting for a CPU.
const DESCRIPTOR_RETRY_PAUSES: &[Duration] = &[
    Duration::from_millis(2),
    Duration::from_millis(20),
    Duration::from_millis(200),
    Duration::from_millis(800),
];
