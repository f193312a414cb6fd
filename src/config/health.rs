//! `[pool.NAME.health]` and `[pool.NAME.passive]`: active and passive health checks.

use std::{fmt, time::Duration};

use http::{StatusCode, uri::PathAndQuery};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    DomainName, Protocol, RecordType, ResponseCode, Statuses, TlsSetting,
    forms::{TextOrTable, is_default},
    http::HostHeader,
    units::{Bounded, NonZeroDuration},
};

/// `[pool.NAME.health]`: active health checks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// The kind of health check. `"tcp"` opens a connection, `"http"` sends a GET, and `"grpc"`
    /// calls `grpc.health.v1.Health/Check`. `"udp"`, `"dns"` and `"ntp"` [send a datagram](udp.md).
    /// `"none"` turns checks off.
    ///
    /// Default: `"tcp"` for tcp and http listeners, `"dns"` for dns, `"ntp"` for ntp, otherwise
    /// `"none"`.
    pub check: Option<Check>,
    /// The time between checks, with up to 10% of jitter either way. The first check runs at once.
    ///
    /// Default: `"16s"` for ntp checks, otherwise `"2s"`.
    pub interval: Option<NonZeroDuration>,
    /// The time allowed for one check.
    ///
    /// Default: `"1s"`.
    pub timeout: Option<NonZeroDuration>,
    /// The number of consecutive failed checks that mark an upstream as down.
    ///
    /// Default: `2`.
    pub fall: Option<Bounded<1, 1000>>,
    /// The number of consecutive passed checks that mark an upstream as up again.
    ///
    /// Default: `2`.
    pub rise: Option<Bounded<1, 1000>>,
    /// Whether a new upstream [waits for its first check](pools.md#waiting-for-the-first-check)
    /// before it gets traffic. `/readyz` also waits for that check.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub mandatory: bool,
    /// The number of upstreams that are normally up. Set it for a pool whose [standby
    /// replicas](monitoring.md#alerts) fail their checks on purpose. Only the alerts use it.
    ///
    /// Default: all.
    pub expected_up: Option<Bounded<1, 10_000>>,

    /// A separate port for checks. On that port, checks use HTTP/1.1, no TLS and no PROXY header,
    /// unless `tls` or `proxy_protocol` says otherwise.
    ///
    /// Default: each upstream's own port.
    pub port: Option<Bounded<1, 65_535>>,
    /// Whether checks use TLS. It takes `true`, `false`, or a table like the pool's `tls`. With
    /// TLS, a dns check uses DNS over TLS.
    ///
    /// Default: the same as the pool. Checks: tcp, http, grpc, dns.
    pub tls: Option<TlsSetting>,
    /// Whether checks send the pool's PROXY protocol header.
    ///
    /// Default: the same as the pool.
    pub proxy_protocol: Option<bool>,

    /// The path to request, with or without a query string.
    ///
    /// Default: `"/"`. Checks: http.
    pub path: Option<RequestPath>,
    /// The `Host` header of the request.
    ///
    /// Default: the upstream's address as written. Checks: http, grpc.
    pub host: Option<HostHeader>,
    /// The statuses that pass the check.
    ///
    /// Default: `["2xx", "3xx"]`. Checks: http.
    pub expect_status: Option<Statuses>,
    /// The gRPC service whose health is queried.
    ///
    /// Default: the whole server. Checks: grpc.
    pub service: Option<String>,

    /// The data to send, as text or as `{ hex = "00 ff" }`.
    ///
    /// Required: for a udp check. Checks: tcp, udp.
    pub send: Option<Payload>,
    /// The data that must occur in the first 64 KiB of the reply, or of the response body. It takes
    /// the same forms as `send`.
    ///
    /// Default: anything. Checks: tcp, http, udp.
    pub expect: Option<Payload>,
    /// Up to 32 [steps](pools.md#checks-of-several-steps) that run in order on one connection. Use
    /// them instead of `send` and `expect`.
    ///
    /// Default: none. Checks: tcp.
    pub steps: Option<Vec<CheckStep>>,

    /// The domain name to query.
    ///
    /// Default: `"."`. Checks: dns.
    pub query_name: Option<DomainName>,
    /// The record type to query, by name or number.
    ///
    /// Default: `"NS"`. Checks: dns.
    pub query_type: Option<RecordType>,
    /// The response codes that pass the check, such as `["NOERROR", "NXDOMAIN"]`.
    ///
    /// Default: all but SERVFAIL. Checks: dns.
    pub accept_codes: Option<Vec<ResponseCode>>,

    /// The highest stratum that passes the check.
    ///
    /// Default: `15`. Checks: ntp.
    pub max_stratum: Option<Bounded<1, 15>>,
    /// How far an upstream's clock may differ from the clocks of the majority of upstreams.
    ///
    /// Default: `"100ms"`. Checks: ntp.
    pub max_offset: Option<NonZeroDuration>,
}

impl Health {
    /// Returns the kind of check. `protocol` is that of the pool's listeners, if it has any.
    pub fn check(&self, protocol: Option<Protocol>) -> Check {
        self.check.or(protocol.map(Protocol::default_check)).unwrap_or(Check::None)
    }

    pub fn interval(&self, check: Check) -> Duration {
        // NTP servers may treat more frequent polls as abuse.
        let default = if check == Check::Ntp { 16 } else { 2 };
        self.interval.map_or(Duration::from_secs(default), NonZeroDuration::get)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(1), NonZeroDuration::get)
    }

    pub fn fall(&self) -> u32 {
        self.fall.map_or(2, Bounded::get)
    }

    pub fn rise(&self) -> u32 {
        self.rise.map_or(2, Bounded::get)
    }

    pub fn path(&self) -> PathAndQuery {
        self.path.as_ref().map_or(PathAndQuery::from_static("/"), |path| path.0.clone())
    }

    pub fn port(&self) -> Option<u16> {
        u16::try_from(self.port?.get()).ok()
    }

    pub fn accepts_status(&self, status: StatusCode) -> bool {
        let default = status.is_success() || status.is_redirection();
        self.expect_status.as_ref().map_or(default, |statuses| statuses.contains(status))
    }

    pub fn query_type(&self) -> RecordType {
        self.query_type.unwrap_or(RecordType::NS)
    }

    pub fn accepts_code(&self, code: ResponseCode) -> bool {
        self.accept_codes
            .as_ref()
            .map_or(code != ResponseCode::SERVFAIL, |codes| codes.contains(&code))
    }

    pub fn max_stratum(&self) -> u32 {
        self.max_stratum.map_or(15, Bounded::get)
    }

    pub fn max_offset(&self) -> Duration {
        self.max_offset.map_or(Duration::from_millis(100), NonZeroDuration::get)
    }
}

/// One step of a tcp check. It sends first, and then waits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CheckStep {
    /// The data that the step sends, as text or as `{ hex = "00 ff" }`.
    ///
    /// Default: nothing.
    pub send: Option<Payload>,
    /// The data that the step waits for. It must occur within 64 KiB after the end of the previous
    /// match.
    ///
    /// Default: nothing.
    pub expect: Option<Payload>,
}

/// The kind of an active health check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    None,
    Tcp,
    Http,
    Grpc,
    Udp,
    Dns,
    Ntp,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Tcp => "tcp",
            Self::Http => "http",
            Self::Grpc => "grpc",
            Self::Udp => "udp",
            Self::Dns => "dns",
            Self::Ntp => "ntp",
        })
    }
}

/// The bytes that a check sends or expects, written as text or as `{ hex = "…" }`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Payload(pub Vec<u8>);

impl Payload {
    /// Parses pairs of hex digits. Spaces are ignored.
    pub fn from_hex(digits: &str) -> Result<Self, &'static str> {
        let bytes = hex::decode(digits.replace(char::is_whitespace, ""));
        Self::new(bytes.map_err(|_| r#"expected pairs of hex digits, such as "00 ff 1a""#)?)
    }

    fn new(bytes: Vec<u8>) -> Result<Self, &'static str> {
        if bytes.len() > MAX_PAYLOAD_LENGTH {
            return Err("expected at most 65,000 bytes");
        }
        Ok(Self(bytes))
    }

    /// Returns whether the payload occurs anywhere in `bytes`.
    pub fn is_found_in(&self, bytes: &[u8]) -> bool {
        self.0.is_empty() || bytes.windows(self.0.len()).any(|part| part == self.0)
    }
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PayloadTable {
    /// The bytes, as pairs of hex digits. Spaces are ignored.
    hex: String,
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let payload = match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Text(text) => Self::try_from(text),
            TextOrTable::Table(PayloadTable { hex }) => Self::from_hex(&hex),
        };
        payload.map_err(de::Error::custom)
    }
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_binary = |character: char| character.is_control() && !character.is_whitespace();
        match str::from_utf8(&self.0) {
            Ok(text) if !text.contains(is_binary) => serializer.serialize_str(text),
            _ => PayloadTable { hex: hex::encode(&self.0) }.serialize(serializer),
        }
    }
}

impl TryFrom<String> for Payload {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(text.into_bytes())
    }
}

/// A path, with or without a query, that is valid in a request line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct RequestPath(pub PathAndQuery);

impl TryFrom<String> for RequestPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        match text.parse() {
            Ok(path) if text.starts_with('/') && text.is_ascii() => Ok(Self(path)),
            _ => Err(
                r#"expected a path such as "/healthz", with spaces and accents percent-encoded"#,
            ),
        }
    }
}

/// `[pool.NAME.passive]`: ejects an upstream when real traffic to it fails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Passive {
    /// The number of consecutive [failures of real traffic](pools.md#health) that eject an
    /// upstream. `0` turns ejection off.
    ///
    /// Default: `3`.
    pub failures: Option<Bounded<0, 1000>>,
    /// How long an upstream stays ejected the first time.
    ///
    /// Default: `"10s"`.
    pub eject_for: Option<NonZeroDuration>,
    /// The maximum time that an upstream stays ejected. Repeated ejections lengthen the time up to
    /// this limit.
    ///
    /// Default: `"5m"`.
    pub max_eject_for: Option<NonZeroDuration>,
    /// The maximum percentage of the pool's upstreams that may be ejected at once.
    ///
    /// Default: `50`.
    pub max_ejected: Option<Bounded<0, 100>>,
    /// The HTTP statuses that count as failures. With `[]`, no status does.
    ///
    /// Default: `[500, 502, 503, 504]`.
    pub statuses: Option<Statuses>,
    /// For this long after a failure, a success does not reset the count of failures.
    ///
    /// Default: none.
    pub window: Option<NonZeroDuration>,
}

impl Passive {
    /// Returns how many consecutive failures eject an upstream. Zero turns ejection off.
    pub fn failures(&self) -> u32 {
        self.failures.map_or(3, Bounded::get)
    }

    pub fn eject_for(&self) -> Duration {
        self.eject_for.map_or(Duration::from_secs(10), NonZeroDuration::get)
    }

    pub fn max_eject_for(&self) -> Duration {
        self.max_eject_for
            .map_or(Duration::from_secs(300), NonZeroDuration::get)
            .max(self.eject_for())
    }

    /// Returns whether a response with `status` counts as a failure. By default 501 and 505 do not,
    /// because a client can provoke them.
    pub fn is_failure(&self, status: StatusCode) -> bool {
        let default = matches!(status.as_u16(), 500 | 502..=504);
        self.statuses.as_ref().map_or(default, |statuses| statuses.contains(status))
    }
}

/// A payload must fit into one UDP datagram, which carries at most 65,507 bytes over IPv4.
const MAX_PAYLOAD_LENGTH: usize = 65_000;
