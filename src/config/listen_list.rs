//! The value of a listener's `listen`, which is one address or a list of them.

use std::{fmt, iter, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Listen, ListenAddress, OneOrMany, UnixPath};

/// The addresses of one listener, in the order of the config. There is at least one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "OneOrMany<Listen>", into = "OneOrMany<Listen>")]
pub struct ListenList {
    first: Listen,
    rest: Vec<Listen>,
}

impl ListenList {
    /// Returns the first entry, which gives the listener its default name.
    pub fn first(&self) -> &Listen {
        &self.first
    }

    pub fn entries(&self) -> impl Iterator<Item = &Listen> {
        iter::once(&self.first).chain(&self.rest)
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = &mut Listen> {
        iter::once(&mut self.first).chain(&mut self.rest)
    }

    /// Returns one address for each port of each entry.
    pub fn addresses(&self) -> impl Iterator<Item = ListenAddress> {
        self.entries().flat_map(Listen::addresses)
    }

    pub fn has_unix_socket(&self) -> bool {
        self.entries().any(|entry| matches!(entry.first, ListenAddress::Unix(_)))
    }

    /// Returns whether a connection from `peer` has come through a Unix socket of this list.
    pub fn is_unix_peer(&self, peer: SocketAddr) -> bool {
        peer == UnixPath::AS_IP && self.has_unix_socket()
    }

    /// Formats the addresses for `/status`, where `:80` is written `[::]:80`.
    pub fn to_explicit_string(&self) -> String {
        self.entries().map(Listen::to_explicit_string).collect::<Vec<_>>().join(", ")
    }
}

impl From<Listen> for ListenList {
    fn from(first: Listen) -> Self {
        Self { first, rest: Vec::new() }
    }
}

impl From<ListenAddress> for ListenList {
    fn from(address: ListenAddress) -> Self {
        Listen::from(address).into()
    }
}

impl TryFrom<OneOrMany<Listen>> for ListenList {
    type Error = &'static str;

    fn try_from(OneOrMany(entries): OneOrMany<Listen>) -> Result<Self, Self::Error> {
        let mut entries = entries.into_iter();
        let first = entries.next().ok_or(r#"expected at least one address, such as ":80""#)?;
        Ok(Self { first, rest: entries.collect() })
    }
}

impl From<ListenList> for OneOrMany<Listen> {
    fn from(list: ListenList) -> Self {
        list.entries().cloned().collect()
    }
}

impl fmt::Display for ListenList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.fmt(f)?;
        self.rest.iter().try_for_each(|entry| write!(f, ", {entry}"))
    }
}
