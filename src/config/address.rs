//! The addresses of upstreams, and their parts: host names, ports and the paths of Unix sockets.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    sync::Arc,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The address of an upstream as the config gives it, before any name is resolved.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum UpstreamAddress {
    Ip(SocketAddr),
    Host(HostName, u16),
    /// `srv:NAME`, which stands for the targets of that name's SRV records.
    Srv(HostName),
    Unix(UnixPath),
}

impl UpstreamAddress {
    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }
}

impl TryFrom<String> for UpstreamAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str =
            r#"expected a host and port, such as "app:8080", "192.0.2.1:8080" or "[::1]:8080""#;
        let text = text.trim();
        if let Some(path) = UnixPath::parse(text) {
            return path.map(Self::Unix);
        }
        if let Some(name) = after_prefix(text, "srv:") {
            let expected = r#"expected the name of SRV records, such as "srv:_http._tcp.app""#;
            return HostName::parse(name).map(Self::Srv).ok_or(expected);
        }
        if text.contains("://") {
            return Err(r#"expected a host and port with no scheme, such as "app:8080""#);
        }
        if !text.is_ascii() {
            return Err(
                "expected a host and port in ASCII; write other names in their `xn--` form",
            );
        }
        let (host, digits) = text.rsplit_once(':').ok_or(EXPECTED)?;
        let port = port(digits)?;
        socket_address(text)
            .map(Self::Ip)
            .or_else(|| Some(Self::Host(HostName::parse(host)?, port)))
            .ok_or(EXPECTED)
    }
}

impl fmt::Display for UpstreamAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Host(host, port) => write!(f, "{}:{port}", host.as_str()),
            Self::Srv(name) => write!(f, "srv:{}", name.as_str()),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

/// A resolved address of an upstream, which can be connected to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Endpoint {
    Ip(SocketAddr),
    Unix(UnixPath),
}

impl Endpoint {
    /// Returns the IP address and port, or `None` for a Unix socket.
    pub fn ip(&self) -> Option<SocketAddr> {
        match self {
            Self::Ip(address) => Some(*address),
            Self::Unix(_) => None,
        }
    }

    /// Returns the same host with its port replaced by `port`, if that is given. A Unix socket is
    /// returned unchanged.
    pub fn at_port(&self, port: Option<u16>) -> Self {
        let mut endpoint = self.clone();
        if let (Self::Ip(address), Some(port)) = (&mut endpoint, port) {
            address.set_port(port);
        }
        endpoint
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

/// The absolute path of a Unix socket, written `unix:/PATH`. It fits into a `sockaddr_un`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnixPath(Arc<Path>);

impl UnixPath {
    /// The IP address that stands for either end of a Unix connection in rules, hashes and headers.
    pub const AS_IP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    pub fn as_path(&self) -> &Path {
        &self.0
    }

    /// Returns `None` if `text` does not start with `unix:`, and an error if the path is invalid.
    pub(super) fn parse(text: &str) -> Option<Result<Self, &'static str>> {
        let path = after_prefix(text.trim(), "unix:")?;
        if !path.starts_with('/')
            || path.len() > MAX_UNIX_PATH_LENGTH
            || path.contains(char::is_control)
        {
            return Some(Err(
                r#"expected an absolute path of at most 107 bytes, as in "unix:/run/app.sock""#,
            ));
        }
        Some(Ok(Self(Path::new(path).components().as_path().into())))
    }
}

impl fmt::Display for UnixPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unix:{}", self.0.display())
    }
}

/// Which IP address stands for the client of a Unix socket, until a PROXY header or `real_ip`
/// replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnixClient {
    Loopback,
    /// An address that no IP client can have. As in nginx, it is written `unix:`.
    Unix,
}

impl UnixClient {
    /// The address that `unix:` stands for. It is the broadcast address, which no packet comes
    /// from.
    pub const IP: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);
}

/// A local IP address, without a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct SourceAddress(pub IpAddr);

impl TryFrom<String> for SourceAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let ip =
            text.trim().parse::<IpAddr>().map_err(|_| "expected an IP address, with no port")?;
        Ok(Self(ip.to_canonical()))
    }
}

/// A valid host name, in lower case.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns `None` if `text` is not a valid host name. A trailing dot is kept.
    pub fn parse(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LENGTH).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Reject a mistyped IP address: the C library would resolve "10.0.1" to 10.0.0.1.
        let numeric = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if name.len() > MAX_NAME_LENGTH || numeric || !name.split('.').all(is_label) {
            return None;
        }
        Some(Self(text.to_ascii_lowercase().into()))
    }
}

impl TryFrom<String> for HostName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(text.trim()).ok_or(r#"expected a host name in ASCII, such as "example.com""#)
    }
}

/// Returns the text after `prefix`, which matches in any case. Returns `None` if that text is a
/// port, because `unix:80` and `srv:80` name hosts.
fn after_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    (start.eq_ignore_ascii_case(prefix) && rest.parse::<u16>().is_err()).then_some(rest)
}

/// Parses a port other than 0.
pub(super) fn port(digits: &str) -> Result<u16, &'static str> {
    digits.parse().ok().filter(|&port| port != 0).ok_or("expected a port from 1 to 65535")
}

/// Parses an IP address and port, and converts an IPv4-mapped address to IPv4.
pub(super) fn socket_address(text: &str) -> Option<SocketAddr> {
    let mut address: SocketAddr = text.parse().ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// `sun_path` in a `sockaddr_un` has 108 bytes, including the terminating NUL.
const MAX_UNIX_PATH_LENGTH: usize = 107;

/// The longest label of a DNS name (RFC 1035, section 2.3.4).
pub(super) const MAX_LABEL_LENGTH: usize = 63;

/// The longest DNS name as text, without a trailing dot.
pub(super) const MAX_NAME_LENGTH: usize = super::MAX_DNS_NAME_LENGTH - 1;

#[cfg(test)]
mod tests {
    use super::*;

    fn upstream(text: &str) -> Result<UpstreamAddress, &'static str> {
        text.to_owned().try_into()
    }

    #[test]
    fn mistyped_upstreams_are_not_taken_for_host_names() {
        assert_eq!(upstream(" App_1.Svc.:80 ").unwrap().to_string(), "app_1.svc.:80");
        for text in ["10.0.1:80", "10.0.0.256:80", "app", ":80", "a b:80", "::1:80", "http://a:80"]
        {
            assert!(upstream(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_prefix_followed_by_a_port_is_a_host_name() {
        assert!(matches!(upstream("srv:80"), Ok(UpstreamAddress::Host(_, 80))));
        assert!(matches!(upstream("unix:80"), Ok(UpstreamAddress::Host(_, 80))));
        assert!(matches!(upstream("SRV:_a._tcp.b"), Ok(UpstreamAddress::Srv(_))));
        assert!(matches!(upstream("unix:/a:80"), Ok(UpstreamAddress::Unix(_))));
    }
}
