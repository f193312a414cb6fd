//! The address ranges of a `geo` block with `ranges`.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::{IpNet, Ipv4Subnets};

/// The first and the last address of a range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Range {
    first: u32,
    last: u32,
}

/// Ranges that do not overlap, by their first address. Each has its last address and its value.
#[derive(Default)]
pub struct Ranges<'a>(BTreeMap<u32, (u32, &'a str)>);

impl<'a> Ranges<'a> {
    /// Adds a range, which replaces the parts of earlier ones that it covers.
    pub fn insert(&mut self, range: Range, value: &'a str) {
        self.clear(range);
        self.0.insert(range.first, (range.last, value));
    }

    /// Deletes a range, and returns whether all of it was found.
    ///
    /// nginx stores a range in pieces, one for each /16 network, and deletes a piece only if both of
    /// its ends match.
    pub fn delete(&mut self, range: Range) -> bool {
        let mut is_found = true;
        for prefix in range.first >> 16..=range.last >> 16 {
            let piece = range.within(prefix);
            let stored = self.0.range(..=piece.first).next_back();
            if stored
                .is_some_and(|(&first, &(last, _))| Range { first, last }.within(prefix) == piece)
            {
                self.clear(piece);
            } else {
                is_found = false;
            }
        }
        is_found
    }

    /// Returns the networks that make up the ranges, each with its value.
    pub fn networks(&self) -> impl Iterator<Item = (IpNet, &'a str)> {
        self.0.iter().flat_map(|(&first, &(last, value))| {
            let networks = Ipv4Subnets::new(first.into(), last.into(), 0);
            networks.map(move |network| (network.into(), value))
        })
    }

    /// Removes the addresses of `range`, and keeps the parts of other ranges that lie outside it.
    fn clear(&mut self, range: Range) {
        while let Some((&first, &(last, value))) = self.0.range(..=range.last).next_back()
            && last >= range.first
        {
            self.0.remove(&first);
            if first < range.first {
                self.0.insert(first, (range.first - 1, value));
            }
            if last > range.last {
                self.0.insert(range.last + 1, (last, value));
            }
        }
    }
}

impl Range {
    /// Returns the part of the range that lies in the /16 network with this prefix.
    fn within(self, prefix: u32) -> Self {
        let start = prefix << 16;
        Self { first: self.first.max(start), last: self.last.min(start | 0xffff) }
    }
}

/// Parses `first-last`.
pub fn parse_range(text: &str) -> Option<Range> {
    let (first, last) = text.split_once('-')?;
    let first = first.parse::<Ipv4Addr>().ok()?.into();
    let last = last.parse::<Ipv4Addr>().ok()?.into();
    (first <= last).then_some(Range { first, last })
}
