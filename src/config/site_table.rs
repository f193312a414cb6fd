//! Finds the site (virtual host) for a host name and a local address.

use std::net::IpAddr;

use foldhash::HashMap;

use super::{HostTable, Pattern, Site};

/// The sites of one listener, as indices into its `sites`.
#[derive(Default)]
pub struct SiteTable {
    /// The sites that name a local address.
    by_address: HashMap<IpAddr, AddressSites>,
    /// The sites for all other local addresses.
    other_addresses: AddressSites,
}

/// The sites on one local address.
#[derive(Default)]
struct AddressSites {
    by_host: HostTable<usize>,
    default: Option<usize>,
}

impl SiteTable {
    pub fn new(sites: &[Site]) -> Self {
        let mut table = Self::default();
        for (index, site) in sites.iter().enumerate() {
            let sites = match site.address {
                Some(address) => table.by_address.entry(address.0).or_default(),
                None => &mut table.other_addresses,
            };
            if sites.default.is_none() && site.is_default() {
                sites.default = Some(index);
            }
            for host in site.host.iter() {
                sites.by_host.entry(host, || index);
            }
        }
        table
    }

    /// Returns the index of the site for `host` on the address `local`, or else that of the default
    /// site for that address. `matches` runs a regex.
    #[inline]
    pub fn find(
        &self,
        host: &[u8],
        local: IpAddr,
        matches: impl Fn(&Pattern, &[u8]) -> bool,
    ) -> Option<usize> {
        let sites = self.by_address.get(&local.to_canonical()).unwrap_or(&self.other_addresses);
        sites.by_host.find(host, matches, Some).copied().or(sites.default)
    }
}
