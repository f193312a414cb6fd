//! Lists of IP addresses and CIDR ranges, as `allow` and `deny` take them.

use std::{fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnixClient;

/// A list of addresses and CIDR ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Networks(Arc<[Network]>);

impl Networks {
    pub fn contains(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        self.0.iter().any(|network| network.0.contains(&ip))
    }

    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.0.iter().map(|network| network.0)
    }
}

impl FromIterator<Network> for Networks {
    fn from_iter<I: IntoIterator<Item = Network>>(networks: I) -> Self {
        Self(networks.into_iter().collect())
    }
}

/// One CIDR range. A single address is a range with the longest prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Network(pub IpNet);

impl TryFrom<String> for Network {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if text == "unix:" {
            return Ok(Self(UnixClient::IP.into()));
        }
        let network = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| r#"expected an IP address or a range, such as "10.0.0.0/8""#)?;
        // IPv4-mapped clients are matched as IPv4, so an IPv4-mapped range is converted too.
        let unmapped = match (
            network.addr().to_canonical(),
            network.prefix_len().checked_sub(MAPPED_PREFIX_LENGTH),
        ) {
            (ip @ IpAddr::V4(_), Some(length)) => IpNet::new(ip, length).ok(),
            _ => None,
        };
        Ok(Self(unmapped.unwrap_or(network)))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == UnixClient::IP.into() {
            f.write_str("unix:")
        } else if self.0.prefix_len() == self.0.max_prefix_len() {
            self.0.addr().fmt(f)
        } else {
            self.0.fmt(f)
        }
    }
}

/// IPv4-mapped addresses are those in `::ffff:0:0/96`.
const MAPPED_PREFIX_LENGTH: u8 = 96;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapped_addresses_and_ranges_count_as_ipv4() {
        for range in ["10.0.0.0/8", "::ffff:10.0.0.0/104", "10.1.2.3"] {
            let networks = Networks([range.to_owned().try_into().unwrap()].into());
            assert!(networks.contains("10.1.2.3".parse().unwrap()), "{range}");
            assert!(networks.contains("::ffff:10.1.2.3".parse().unwrap()), "{range}");
            assert!(!networks.contains("11.1.2.3".parse().unwrap()), "{range}");
        }
    }
}
