//! Listen addresses, and the keys that identify listening sockets.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use serde::Deserialize;

use super::{
    UnixPath,
    address::{port, socket_address},
};

/// One entry of a listener's `listen`: one address, with one port or a range of ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen {
    /// The address with the first port of the range.
    pub first: ListenAddress,
    pub(super) last_port: u16,
}

impl Listen {
    /// Returns one address for each port in the range.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = ListenAddress> {
        (self.first.port()..=self.last_port).map(|port| self.first.with_port(port))
    }

    /// Returns the same range of ports on another address.
    pub fn with_address(&self, first: ListenAddress) -> Self {
        Self { first, last_port: self.last_port }
    }

    /// Formats the address for `/status` and for generated names, where `:80` is written `[::]:80`.
    pub fn to_explicit_string(&self) -> String {
        match self.first {
            ListenAddress::AllAddresses(_) => format!("[::]{self}"),
            _ => self.to_string(),
        }
    }
}

impl Default for Listen {
    fn default() -> Self {
        ListenAddress::AllAddresses(80).into()
    }
}

impl From<ListenAddress> for Listen {
    fn from(first: ListenAddress) -> Self {
        Self { last_port: first.port(), first }
    }
}

impl TryFrom<String> for Listen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_number = |text: &str| text.trim().bytes().all(|byte| byte.is_ascii_digit());
        let (first, last) = match text.rsplit_once('-') {
            // The path of a Unix socket may end in a dash and a number too.
            Some((first, last)) if is_number(last) && UnixPath::parse(&text).is_none() => {
                (first, last)
            }
            _ => return ListenAddress::try_from(text).map(Self::from),
        };
        let first = ListenAddress::try_from(first.to_owned())?;
        let last_port = port(last.trim())?;
        if last_port < first.port() || first.is_any_port() {
            return Err(
                r#"expected a range of ports from 1 up, with the lower port first, as in ":8000-8010""#,
            );
        }
        Ok(Self { first, last_port })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.fmt(f)?;
        if self.last_port > self.first.port() { write!(f, "-{}", self.last_port) } else { Ok(()) }
    }
}

/// The address of one listening socket.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum ListenAddress {
    /// Every IPv4 and IPv6 address, written as `:53`.
    AllAddresses(u16),
    /// One IP address, or the wildcard address of one family.
    Ip(SocketAddr),
    Unix(UnixPath),
}

impl ListenAddress {
    /// Returns the port, or 0 for a Unix socket.
    pub fn port(&self) -> u16 {
        self.socket_address().port()
    }

    /// Returns the address to bind on a host that has IPv6. For a Unix socket, it returns loopback
    /// with port 0.
    pub fn socket_address(&self) -> SocketAddr {
        match *self {
            Self::AllAddresses(port) => (Ipv6Addr::UNSPECIFIED, port).into(),
            Self::Ip(address) => address,
            Self::Unix(_) => UnixPath::AS_IP,
        }
    }

    /// Returns whether the port is 0, which lets the kernel choose one.
    pub fn is_any_port(&self) -> bool {
        self.port() == 0 && !matches!(self, Self::Unix(_))
    }

    pub fn with_port(&self, port: u16) -> Self {
        let mut address = self.clone();
        match &mut address {
            Self::AllAddresses(old_port) => *old_port = port,
            Self::Ip(address) => address.set_port(port),
            Self::Unix(_) => {}
        }
        address
    }

    /// Returns this address, followed by the wildcard addresses that would also receive its
    /// traffic.
    pub fn covering(self) -> impl Iterator<Item = Self> {
        let wider = match self {
            Self::Ip(address) => {
                let any: IpAddr = if address.is_ipv4() {
                    Ipv4Addr::UNSPECIFIED.into()
                } else {
                    Ipv6Addr::UNSPECIFIED.into()
                };
                let wildcard = Self::Ip((any, address.port()).into());
                [(wildcard != self).then_some(wildcard), Some(Self::AllAddresses(address.port()))]
            }
            Self::AllAddresses(_) | Self::Unix(_) => [None, None],
        };
        std::iter::once(self).chain(wider.into_iter().flatten())
    }

    /// Returns whether this address would receive all the traffic for `other`.
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Unix(_), _) | (_, Self::Unix(_)) => self == other,
            _ if self.port() != other.port() => false,
            (Self::AllAddresses(_), _) => true,
            (Self::Ip(_), Self::AllAddresses(_)) => false,
            (Self::Ip(a), Self::Ip(b)) => {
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
        if let Some(path) = UnixPath::parse(text) {
            return path.map(Self::Unix);
        }
        match text.rsplit_once(':') {
            None if text.bytes().all(|byte| byte.is_ascii_digit()) => {
                port_or_zero(text).map(Self::AllAddresses)
            }
            None => Err(EXPECTED),
            Some(("" | "*", digits)) => port_or_zero(digits).map(Self::AllAddresses),
            Some((host, digits)) if host.eq_ignore_ascii_case("localhost") => {
                Ok(Self::Ip((Ipv4Addr::LOCALHOST, port_or_zero(digits)?).into()))
            }
            Some((_, digits)) => {
                port_or_zero(digits)?;
                socket_address(text).map(Self::Ip).ok_or(EXPECTED)
            }
        }
    }
}

fn port_or_zero(digits: &str) -> Result<u16, &'static str> {
    if digits == "0" { Ok(0) } else { port(digits) }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllAddresses(port) => write!(f, ":{port}"),
            Self::Ip(address) => address.fmt(f),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

/// Whether a socket may be bound to an IP address that the host does not have (`IP_FREEBIND`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freebind {
    Off,
    On,
}

/// The transport of a listening socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// TCP, or a Unix stream socket.
    Tcp,
    Udp,
}

/// Identifies a listening socket independently of its listener, so that a reload can keep the
/// socket.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SocketKey {
    pub transport: Transport,
    pub address: ListenAddress,
}

impl SocketKey {
    /// Returns whether this socket would receive all the traffic for `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.transport == other.transport && self.address.covers(&other.address)
    }

    /// Returns this key, followed by those of the wildcard sockets that cover it.
    pub fn covering(&self) -> impl Iterator<Item = Self> + use<> {
        let transport = self.transport;
        self.address.clone().covering().map(move |address| Self { transport, address })
    }

    /// Returns whether some traffic could arrive at either socket.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

impl fmt::Display for SocketKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transport {
            _ if matches!(self.address, ListenAddress::Unix(_)) => self.address.fmt(f),
            Transport::Tcp => write!(f, "TCP {}", self.address),
            Transport::Udp => write!(f, "UDP {}", self.address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listen(text: &str) -> Result<ListenAddress, &'static str> {
        text.to_owned().try_into()
    }

    #[test]
    fn listen_addresses_are_normalised_when_parsed() {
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
        for text in ["", "00", ":65536", "127.0.0.1", "::1:80", "example.com:80"] {
            assert!(listen(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_wildcard_covers_its_own_family_and_port() {
        let covers = |a, b| listen(a).unwrap().covers(&listen(b).unwrap());
        assert!(covers(":80", "[::1]:80") && covers(":80", "0.0.0.0:80"));
        assert!(covers("0.0.0.0:80", "127.0.0.1:80"));
        assert!(!covers("[::]:80", "127.0.0.1:80") && !covers("[::]:80", ":80"));
        assert!(!covers(":80", ":81") && !covers("127.0.0.1:80", "127.0.0.2:80"));
    }

    #[test]
    fn a_range_stands_for_each_of_its_ports() {
        let read = |text: &str| {
            let listen = Listen::try_from(text.to_owned()).ok()?;
            Some(
                listen.addresses().map(|address| address.to_string()).collect::<Vec<_>>().join(" "),
            )
        };
        assert_eq!(read("65534-65535").unwrap(), ":65534 :65535");
        assert_eq!(read("[::1]:80 - 81").unwrap(), "[::1]:80 [::1]:81");
        assert_eq!(read("unix:/run/app-1").unwrap(), "unix:/run/app-1");
        assert_eq!(
            [":81-80", ":80-", "-80", ":1-65536", "unix:app"].map(read),
            [const { None }; 5]
        );
    }
}
