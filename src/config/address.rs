//! Where we listen, where we dial, and which clients a rule means.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::Deserialize;

/// The address of a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum ListenAddress {
    /// `:53`: every address, IPv4 and IPv6.
    Everywhere(u16),
    /// One address, or the wildcard of one family.
    At(SocketAddr),
}

impl ListenAddress {
    pub fn port(self) -> u16 {
        match self {
            Self::Everywhere(port) => port,
            Self::At(address) => address.port(),
        }
    }

    /// The address to bind on a host that has IPv6.
    pub fn socket_address(self) -> SocketAddr {
        match self {
            Self::Everywhere(port) => (Ipv6Addr::UNSPECIFIED, port).into(),
            Self::At(address) => address,
        }
    }

    /// Whether dialling `upstream` reaches this address, on any host.
    pub(super) fn surely_receives(self, upstream: &UpstreamAddress) -> bool {
        let dialled = match *upstream {
            UpstreamAddress::Ip(address) => address,
            UpstreamAddress::Host(ref name, port) if name.as_str() == "localhost" => {
                (Ipv4Addr::LOCALHOST, port).into()
            }
            UpstreamAddress::Host(..) => return false,
        };
        self == Self::At(dialled)
            || ((dialled.ip().is_loopback() || dialled.ip().is_unspecified())
                && self.covers(Self::At(dialled)))
    }

    /// Whether all traffic for `other` is also traffic for this address.
    fn covers(self, other: Self) -> bool {
        match (self, other) {
            _ if self.port() != other.port() => false,
            (Self::Everywhere(_), _) => true,
            (Self::At(_), Self::Everywhere(_)) => false,
            (Self::At(a), Self::At(b)) => {
                a == b || (a.ip().is_unspecified() && a.is_ipv4() == b.is_ipv4())
            }
        }
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = r#"expected a port or an IP address and port, such as ":80", "127.0.0.1:80" or "[::1]:80""#;
        let text = text.trim();
        match text.rsplit_once(':') {
            None if text.bytes().all(|byte| byte.is_ascii_digit()) => {
                port(text).map(Self::Everywhere)
            }
            None => Err(EXPECTED),
            Some(("" | "*", digits)) => port(digits).map(Self::Everywhere),
            Some((host, digits)) if host.eq_ignore_ascii_case("localhost") => {
                Ok(Self::At((Ipv4Addr::LOCALHOST, port(digits)?).into()))
            }
            Some((_, digits)) => {
                port(digits)?;
                socket_address(text).map(Self::At).ok_or(EXPECTED)
            }
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everywhere(port) => write!(f, ":{port}"),
            Self::At(address) => address.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

/// What identifies a listening socket, whichever listener it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SocketKey {
    pub transport: Transport,
    pub address: ListenAddress,
}

impl SocketKey {
    /// Whether all traffic for `other` is also traffic for this socket.
    pub fn covers(self, other: Self) -> bool {
        self.transport == other.transport && self.address.covers(other.address)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

impl fmt::Display for SocketKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transport {
            Transport::Tcp => write!(f, "TCP {}", self.address),
            Transport::Udp => write!(f, "UDP {}", self.address),
        }
    }
}

/// The address of an upstream, as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum UpstreamAddress {
    Ip(SocketAddr),
    Host(HostName, u16),
}

impl TryFrom<String> for UpstreamAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str =
            r#"expected a host and port, such as "app:8080", "192.0.2.1:8080" or "[::1]:8080""#;
        let text = text.trim();
        if text.contains("://") {
            return Err(r#"expected a host and port with no scheme, such as "app:8080""#);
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
        }
    }
}

/// A well-formed host name, in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostName(Arc<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn parse(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // A mistyped IP address is no name: the C library would read "10.0.1" as 10.0.0.1.
        let numeric = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        (name.len() <= 253 && !numeric && name.split('.').all(is_label))
            .then(|| Self(text.to_ascii_lowercase().into()))
    }
}

/// A list of addresses and CIDR ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Networks(Vec<Network>);

impl Networks {
    pub fn contains(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        self.0.iter().any(|network| network.0.contains(&ip))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
struct Network(IpNet);

impl TryFrom<String> for Network {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let network = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| r#"expected an IP address or a range, such as "10.0.0.0/8""#)?;
        // Clients are matched as IPv4, so an IPv4-mapped range has to be one too.
        let unmapped = match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
            (ip @ IpAddr::V4(_), Some(length)) => IpNet::new(ip, length).ok(),
            _ => None,
        };
        Ok(Self(unmapped.unwrap_or(network)))
    }
}

fn port(digits: &str) -> Result<u16, &'static str> {
    digits.parse().ok().filter(|&port| port != 0).ok_or("expected a port from 1 to 65535")
}

fn socket_address(text: &str) -> Option<SocketAddr> {
    let mut address: SocketAddr = text.parse().ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listen(text: &str) -> Result<ListenAddress, &'static str> {
        text.to_owned().try_into()
    }

    fn upstream(text: &str) -> Result<UpstreamAddress, &'static str> {
        text.to_owned().try_into()
    }

    #[test]
    fn listen_addresses_have_one_spelling_once_read() {
        for (text, read) in [
            ("80", ":80"),
            (" :80 ", ":80"),
            ("*:80", ":80"),
            ("LocalHost:80", "127.0.0.1:80"),
            ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
            ("[::]:80", "[::]:80"),
        ] {
            assert_eq!(listen(text).unwrap().to_string(), read);
        }
        for text in ["", "0", ":65536", "127.0.0.1", "::1:80", "example.com:80"] {
            assert!(listen(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_wildcard_covers_its_own_family_and_port() {
        let covers = |a, b| listen(a).unwrap().covers(listen(b).unwrap());
        assert!(covers(":80", "[::1]:80") && covers(":80", "0.0.0.0:80"));
        assert!(covers("0.0.0.0:80", "127.0.0.1:80"));
        assert!(!covers("[::]:80", "127.0.0.1:80") && !covers("[::]:80", ":80"));
        assert!(!covers(":80", ":81") && !covers("127.0.0.1:80", "127.0.0.2:80"));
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
    fn mapped_addresses_and_ranges_count_as_ipv4() {
        for range in ["10.0.0.0/8", "::ffff:10.0.0.0/104", "10.1.2.3"] {
            let networks = Networks(vec![range.to_owned().try_into().unwrap()]);
            assert!(networks.contains("10.1.2.3".parse().unwrap()), "{range}");
            assert!(networks.contains("::ffff:10.1.2.3".parse().unwrap()), "{range}");
            assert!(!networks.contains("11.1.2.3".parse().unwrap()), "{range}");
        }
    }
}
