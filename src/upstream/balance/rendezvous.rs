//! Consistent hashing by rendezvous: every upstream bids for a key, and the highest bid wins.
//!
//! A bid depends only on the key and on that upstream's address and weight. So all processes agree,
//! the order of the config plays no part, and removing an upstream moves only its own keys.
//!
//! Replicas of different releases must agree too: nothing here may ever change its results.

use std::net::{IpAddr, SocketAddr};

use xxhash_rust::xxh3::xxh3_64;

/// Keys fall into a fixed number of slots, so that a large pool can remember each slot's winner.
#[derive(Clone, Copy)]
pub struct Slot(u32);

impl Slot {
    pub const COUNT: usize = 1 << 18;

    pub fn of(client: IpAddr) -> Self {
        Self((xxh3_64(&octets(client)) >> 46) as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The candidate that gets `slot`. Each is given with its address and weight.
pub fn winner<T>(slot: Slot, candidates: impl Iterator<Item = (T, SocketAddr, u32)>) -> Option<T> {
    let bids = candidates
        .map(|(candidate, address, weight)| (bid(slot, address, weight), address, candidate));
    bids.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(_, _, candidate)| candidate)
}

fn bid(slot: Slot, address: SocketAddr, weight: u32) -> f64 {
    let mut input = [0; 22];
    input[..16].copy_from_slice(&octets(address.ip()));
    input[16..18].copy_from_slice(&address.port().to_be_bytes());
    input[18..].copy_from_slice(&slot.0.to_be_bytes());
    // Uniform between 0 and 1. Its logarithm makes each chance of winning proportional to weight.
    let uniform = (f64::from((xxh3_64(&input) >> 32) as u32) + 0.5) / 2_f64.powi(32);
    f64::from(weight) / -uniform.ln()
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// For each of `clients` clients, the winner among upstreams given as (host number, weight).
    fn winners(clients: u32, upstreams: &[(u8, u32)]) -> Vec<u8> {
        let candidates =
            upstreams.iter().map(|&(host, weight)| (host, ([192, 0, 2, host], 123).into(), weight));
        let slot = |client| Slot::of(Ipv4Addr::from_bits(0x0a00_0000 + client).into());
        (0..clients).map(|client| winner(slot(client), candidates.clone()).unwrap()).collect()
    }

    #[test]
    fn the_results_are_those_of_every_other_release() {
        assert_eq!(
            winners(16, &[(1, 1), (2, 1), (3, 2)]),
            [1, 1, 1, 2, 1, 3, 3, 2, 1, 3, 2, 3, 2, 2, 3, 1]
        );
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
    fn removing_or_reordering_upstreams_moves_only_the_clients_of_the_removed() {
        let (before, after) = (
            winners(5000, &[(1, 1), (2, 3), (3, 1), (4, 2)]),
            winners(5000, &[(4, 2), (1, 1), (2, 3)]),
        );
        assert!(
            before.iter().zip(after).all(|(&before, after)| (before == after) == (before != 3))
        );
    }
}
