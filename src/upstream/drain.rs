//! Drain overrides: the upstreams that an operator has drained through the admin API.
//!
//! An override is stored as the operator wrote it, and is applied to each new generation of the
//! pool. So a drained host name stays drained when it resolves to new addresses.

use std::{
    collections::HashSet,
    fmt,
    net::{IpAddr, SocketAddr},
    sync::{MutexGuard, PoisonError},
};

use super::{DrainSource, Member, Pool};
use crate::config::{self, UpstreamAddress};

/// How an operator names upstreams: by address or by host name, with or without the port.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum UpstreamSelector {
    /// An IP address without a port, which selects every port.
    Ip(IpAddr),
    /// Any other form. It is in lower case, unless it is the path of a Unix socket.
    Text(String),
}

impl UpstreamSelector {
    pub fn new(text: &str) -> Self {
        match text.trim_matches(['[', ']']).parse() {
            Ok(ip) => Self::Ip(ip),
            Err(_) if text.starts_with("unix:") => Self::Text(text.to_owned()),
            Err(_) => Self::Text(text.to_ascii_lowercase()),
        }
    }

    fn selects(&self, member: &Member) -> bool {
        let address = &member.upstream.address;
        match self {
            Self::Ip(ip) => address.ip().is_some_and(|address| address.ip() == *ip),
            Self::Text(text) => {
                let is_host =
                    |host: &config::HostName| host.as_str() == text || member.authority() == *text;
                address.to_string() == *text
                    || self.selects_entry(&member.config)
                    || member.host.as_ref().is_some_and(is_host)
            }
        }
    }

    /// Whether this is an IP address, with or without a port.
    fn is_address(&self) -> bool {
        match self {
            Self::Ip(_) => true,
            Self::Text(text) => text.parse::<SocketAddr>().is_ok(),
        }
    }

    /// Whether this names an entry of `upstreams` as the config has it.
    fn selects_entry(&self, entry: &config::Upstream) -> bool {
        let Self::Text(text) = self else { return false };
        entry.address.to_string() == *text
            || matches!(&entry.address, UpstreamAddress::Host(name, _) if name.as_str() == text)
    }
}

impl fmt::Display for UpstreamSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Text(text) => f.write_str(text),
        }
    }
}

impl Pool {
    pub fn selected(&self, selector: &UpstreamSelector) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| selector.selects(member))
    }

    /// Returns the selected entries whose names have no address, each with the reason.
    pub fn selected_unresolved(
        &self,
        selector: &UpstreamSelector,
    ) -> impl Iterator<Item = &(config::Upstream, String)> {
        self.unresolved.iter().filter(|(entry, _)| selector.selects_entry(entry))
    }

    /// Drains the selected upstreams and stores the override. Does nothing if none is selected.
    pub fn drain(&self, selector: &UpstreamSelector) {
        let selects_any = self.selected(selector).next().is_some()
            || self.selected_unresolved(selector).next().is_some();
        if selects_any {
            self.drain_overrides().insert(selector.clone());
            self.apply_drain_overrides();
        }
    }

    /// Ends the operator's drain of the selected upstreams.
    ///
    /// This also removes any broader override that covers one of them, such as its host name. The
    /// other upstreams that such an override has drained stay drained.
    pub fn restore(&self, selector: &UpstreamSelector) {
        let mut overrides = self.drain_overrides();
        overrides.remove(selector);
        for member in self.selected(selector) {
            overrides.retain(|other| !other.selects(member));
            member.upstream.set_draining(DrainSource::Operator, false);
        }
    }

    /// Drains the members that the overrides select, and removes overrides that no longer match.
    pub(super) fn apply_drain_overrides(&self) {
        self.drain_overrides().retain(|selector| {
            let mut selects_member = false;
            for member in self.selected(selector) {
                member.upstream.set_draining(DrainSource::Operator, true);
                selects_member = true;
            }
            // An override by address is kept while any name is unresolved, because that name may
            // resolve to the address again.
            selects_member
                || self.selected_unresolved(selector).next().is_some()
                || (selector.is_address() && !self.unresolved.is_empty())
        });
    }

    pub(super) fn drain_overrides(&self) -> MutexGuard<'_, HashSet<UpstreamSelector>> {
        self.state.drain_overrides.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
