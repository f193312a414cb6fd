//! Active health checks. They run on the control thread, and report their results to each
//! [`Upstream`](crate::upstream::Upstream).
//!
//! `schedule.rs` decides when checks run, and each kind of check has a file of its own.

mod cgi;
mod datagram;
mod dns;
mod grpc;
mod http;
mod ntp;
mod schedule;
mod tcp;
mod udp;

use std::{fmt, sync::Arc, time::Duration};

#[cfg(feature = "unstable")]
pub use grpc::check_response as check_grpc_response;
pub use schedule::HealthChecker;

use crate::{
    config::{self, Check, DnsTransport, Endpoint, HostName, HttpVersion, UpstreamProtocol},
    net::{
        channel::Channel,
        dial::{DialError, FirstBytes},
    },
    upstream::{ClockSample, Dialler},
};

/// The health check of one upstream, with everything that it needs to run.
#[derive(Clone, PartialEq)]
struct HealthCheck {
    check: Check,
    settings: Arc<config::Health>,
    /// The upstream's address, with `health.port` applied.
    address: Endpoint,
    /// The host name that the address was resolved from.
    host: Option<HostName>,
    /// The default value of the `Host` header.
    authority: String,
    protocol: UpstreamProtocol,
    dns_transport: Option<DnsTransport>,
    dialler: Dialler,
}

/// Why a health check failed.
#[derive(Debug, thiserror::Error)]
enum CheckError {
    #[error(transparent)]
    Dial(#[from] DialError),
    /// The upstream did not give the expected reply in time.
    #[error("{0}")]
    Unhealthy(String),
    /// An NTP server told us to slow down or stop.
    #[error("the server sent the kiss code {0}")]
    KissOfDeath(String),
    /// An NTP server is unsynchronised, or its stratum is too high.
    #[error("{0}")]
    WrongTime(String),
}

impl HealthCheck {
    /// Runs the check once, within its timeout. Only an NTP check returns a sample.
    async fn run(&self) -> Result<Option<ClockSample>, CheckError> {
        let timeout = self.settings.timeout();
        if self.check == Check::Tcp {
            // This check has a timeout of its own, which gives a better reason.
            return self.run_by_kind().await;
        }
        let outcome = tokio::time::timeout(timeout, self.run_by_kind()).await;
        outcome.unwrap_or_else(|_| Err(no_answer(timeout)))
    }

    async fn run_by_kind(&self) -> Result<Option<ClockSample>, CheckError> {
        match self.check {
            Check::None => {}
            Check::Tcp => tcp::check(self).await?,
            Check::Http => http::check(self).await?,
            Check::Grpc => grpc::check(self).await?,
            Check::Udp => udp::check(self).await?,
            Check::Dns => dns::check(self).await?,
            Check::Ntp => return ntp::check(self).await.map(Some),
        }
        Ok(None)
    }

    async fn connect(&self, alpn: Option<HttpVersion>) -> Result<Channel, DialError> {
        self.dialler
            .connect(&self.address, self.host.as_ref(), None, alpn, FirstBytes::Unknown)
            .await
    }
}

fn unhealthy(cause: impl fmt::Display) -> CheckError {
    CheckError::Unhealthy(cause.to_string())
}

fn no_answer(timeout: Duration) -> CheckError {
    unhealthy(format_args!("no answer within {}", humantime::format_duration(timeout)))
}

/// Shows the start of a reply in quotes, with everything but printable ASCII escaped.
struct Excerpt<'a>(&'a [u8]);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(MAX_EXCERPT));
        write!(f, "\"{}\"", shown.escape_ascii())?;
        if rest.is_empty() { Ok(()) } else { write!(f, " and {} more bytes", rest.len()) }
    }
}

const MISMATCH: &str = "the reply does not contain what `expect` says";

/// A reason shows this many bytes of a reply. That is enough for a database's error message, and
/// keeps a log line readable.
const MAX_EXCERPT: usize = 200;

/// A check stops reading a reply after this many bytes, which bounds its memory. The text of
/// `expect` has to appear within them.
const MAX_REPLY: usize = 64 << 10;
