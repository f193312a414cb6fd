//! Consistent hashing by weighted rendezvous (highest random weight): every upstream gets a score
//! for a key, and the highest score wins.
//!
//! A score depends only on the key and on that upstream's address and weight. So all processes
//! agree, the order in the config does not matter, and removing an upstream moves only its own
//! keys.
//!
//! Replicas that run different releases must agree too, so the results must never change.

use std::{net::IpAddr, os::unix::ffi::OsStrExt};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::nginx;
use crate::config::Endpoint;

/// The hashed key of one connection, request or flow. A pool's method uses one of the two fields.
#[derive(Clone, Copy, Default)]
pub struct HashKey {
    /// For rendezvous hashing. Keys fall into a fixed number of buckets, so that a large pool can
    /// cache the winner of each bucket.
    bucket: u32,
    /// For the nginx-compatible hashes.
    pub(in crate::upstream) nginx: nginx::Key,
}

impl HashKey {
    pub const BUCKETS: usize = 1 << BUCKET_BITS;

    pub fn of(key: &[u8]) -> Self {
        Self { bucket: (xxh3_64(key) >> (64 - BUCKET_BITS)) as u32, ..Self::default() }
    }

    pub fn of_ip(client: IpAddr) -> Self {
        Self::of(&octets(client))
    }

    /// Hashes the client's IP address and port.
    pub fn of_client(client: std::net::SocketAddr) -> Self {
        Self::of(&address_bytes(&Endpoint::Ip(client)))
    }

    pub fn random() -> Self {
        Self { bucket: rand::random::<u32>() >> (32 - BUCKET_BITS), ..Self::default() }
    }

    /// Returns one key for each bucket, in order.
    pub(in crate::upstream) fn all() -> impl Iterator<Item = Self> {
        (0..1 << BUCKET_BITS).map(|bucket| Self { bucket, ..Self::default() })
    }

    pub(in crate::upstream) fn for_nginx(nginx: nginx::Key) -> Self {
        Self { bucket: 0, nginx }
    }

    pub fn bucket(self) -> usize {
        self.bucket as usize
    }

    /// Maps the key to a number from 0 up to 1, which is independent of the upstream that wins it.
    pub fn fraction(self) -> f32 {
        let top_16_bits = u16::try_from(self.bucket >> (BUCKET_BITS - 16)).unwrap_or(0);
        f32::from(top_16_bits) / 65_536.0
    }
}

/// The address and weight of an upstream, which are all that its scores depend on.
#[derive(Clone, Copy)]
pub struct RendezvousNode {
    address: [u8; 18],
    weight: u32,
}

impl RendezvousNode {
    pub fn new(address: &Endpoint, weight: u32) -> Self {
        Self { address: address_bytes(address), weight }
    }

    /// Hashes this node and `hash_key` to a uniform number strictly between 0 and 1.
    fn uniform_hash(self, hash_key: HashKey) -> f64 {
        let mut input = [0; 22];
        input[..18].copy_from_slice(&self.address);
        input[18..].copy_from_slice(&hash_key.bucket.to_be_bytes());
        (f64::from((xxh3_64(&input) >> 32) as u32) + 0.5) / 2_f64.powi(32)
    }
}

/// Returns the candidate with the highest score for `hash_key`. The higher address wins a tie.
pub fn winner<T>(
    hash_key: HashKey,
    candidates: impl Iterator<Item = (T, RendezvousNode)>,
) -> Option<T> {
    let mut best_score = 0.0;
    let mut best_address = [0; 18];
    let mut winner = None;
    for (candidate, node) in candidates {
        let hash = node.uniform_hash(hash_key);
        let weight = f64::from(node.weight);
        // The score `weight / -ln(hash)` makes the chance of winning proportional to the weight.
        // The logarithm is slow, but -ln x is at least 1 - x, which rules out nearly all losers.
        if weight * ROUNDING_MARGIN < best_score * (1.0 - hash) {
            continue;
        }
        let score = weight / -hash.ln();
        if (score, node.address) > (best_score, best_address) {
            best_score = score;
            best_address = node.address;
            winner = Some(candidate);
        }
    }
    winner
}

/// Encodes an address as 16 bytes of IPv6 address and 2 of port. A Unix socket has the hash of its
/// path instead, and port 0.
fn address_bytes(address: &Endpoint) -> [u8; 18] {
    let (host, port) = match address {
        Endpoint::Ip(address) => (octets(address.ip()), address.port()),
        Endpoint::Unix(path) => (xxh3_128(path.as_path().as_os_str().as_bytes()).to_be_bytes(), 0),
    };
    let mut bytes = [0; 18];
    bytes[..16].copy_from_slice(&host);
    bytes[16..].copy_from_slice(&port.to_be_bytes());
    bytes
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// This makes 262,144 buckets, so each of a few thousand upstreams still gets dozens. Changing it
/// would move every key.
const BUCKET_BITS: u32 = 18;

/// Keeps rounding errors from making the shortcut in [`winner`] rule out the true winner.
const ROUNDING_MARGIN: f64 = 1.001;

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Returns the winner for each of `clients` addresses. An upstream is a host number and a
    /// weight.
    fn winners(clients: u32, upstreams: &[(u8, u32)]) -> Vec<u8> {
        let candidates = upstreams.iter().map(|&(host, weight)| {
            (host, RendezvousNode::new(&Endpoint::Ip(([192, 0, 2, host], 123).into()), weight))
        });
        let hash_key = |client| HashKey::of_ip(Ipv4Addr::from_bits(0x0a00_0000 + client).into());
        (0..clients).map(|client| winner(hash_key(client), candidates.clone()).unwrap()).collect()
    }

    #[test]
    fn results_stay_the_same_across_releases() {
        assert_eq!(
            winners(16, &[(1, 1), (2, 1), (3, 2)]),
            [1, 1, 1, 2, 1, 3, 3, 2, 1, 3, 2, 3, 2, 2, 3, 1]
        );
        // These are the top 18 bits of XXH3's published hash of the empty input.
        assert_eq!(HashKey::of(b"").bucket(), 0x2d06_8005 >> 14);
    }

    #[test]
    fn shares_follow_weights() {
        let winners = winners(40_000, &[(1, 1), (2, 1), (3, 2)]);
        for (host, expected) in [(1, 10_000), (2, 10_000), (3, 20_000)] {
            let share = winners.iter().filter(|&&winner| winner == host).map(|_| 1).sum::<i32>();
            assert!((share - expected).abs() < 400, "{host} has {share}");
        }
    }

    #[test]
    fn removing_or_reordering_upstreams_moves_only_the_clients_of_the_removed_upstream() {
        let before = winners(5000, &[(1, 1), (2, 3), (3, 1), (4, 2)]);
        let after = winners(5000, &[(4, 2), (1, 1), (2, 3)]);
        assert!(
            before.iter().zip(after).all(|(&before, after)| (before == after) == (before != 3))
        );
    }
}
