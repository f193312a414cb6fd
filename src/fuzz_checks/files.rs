//! Checks for the lists that a config names, and for the files of a cache.

use std::{fs::File, os::unix::fs::FileExt};

use rustix::fs::{MemfdFlags, memfd_create};

use super::responses::fields;
use crate::{
    cache::{
        Metadata,
        file::{self, BodySum},
    },
    config::{Upstream, UpstreamAddress},
    loader::{UpstreamList, zone_list},
    upstream::parse_hosts,
    wire::dns::{self, Message},
};

/// Checks that what each parser accepts survives being written and read again, that comments and
/// line endings mean nothing in a list, and that a damaged file in a cache is never served.
/// The input is also tried as each of the files and responses of ACME.
pub fn files(bytes: &[u8]) {
    if let Ok(text) = str::from_utf8(bytes) {
        let commented = text.replace('\n', " # a comment\r\n");
        upstreams(text, &commented);
        zones(text, &commented);
        assert_eq!(parse_hosts(text), parse_hosts(&commented));
    }
    cache_file(bytes);
    #[cfg(feature = "acme")]
    super::acme::acme(bytes);
}

fn upstreams(text: &str, commented: &str) {
    let Ok(list) = UpstreamList::parse(text.as_bytes()) else { return };
    assert_eq!(UpstreamList::parse(commented.as_bytes()).unwrap().upstreams, list.upstreams);
    for Upstream { address, .. } in list.upstreams {
        // Whoever writes the list may not be trusted with Unix sockets.
        assert!(matches!(address, UpstreamAddress::Ip(_) | UpstreamAddress::Host(..)));
        assert_eq!(Upstream::from_line(&address.to_string(), None).unwrap().address, address);
    }
}

fn zones(text: &str, commented: &str) {
    let Ok(zones) = zone_list::parse(text.as_bytes()) else { return };
    assert_eq!(zone_list::parse(commented.as_bytes()).unwrap(), zones);
    for zone in zones {
        let query = dns::query(0, zone.0.labels(), 1);
        let name = Message::query(&query).unwrap().name().unwrap();
        let labels: Vec<_> = zone.0.labels().collect();
        assert_eq!(dns::name_and_ancestors(name).count(), labels.len() + 1);
        // The final dot keeps a zone such as `1.2.3.4` from being read as an address.
        let written = labels.join(".") + ".";
        assert_eq!(zone_list::parse(written.as_bytes()).unwrap(), [zone]);
    }
}

/// The input is the metadata. A file is built around it, because no fuzzer could guess a checksum.
fn cache_file(bytes: &[u8]) {
    const BODY: &[u8] = b"body";
    let Some(metadata) = file::parse_metadata(bytes) else { return };
    let stored = File::from(memfd_create("cache", MemfdFlags::CLOEXEC).unwrap());
    let mut sum = BodySum::default();
    sum.add(BODY);
    stored.write_all_at(BODY, 0).unwrap();
    file::write_metadata(&stored, &metadata, sum).unwrap();
    let size = stored.metadata().unwrap().len();
    let load = |size| {
        let (metadata, sum) = file::read_metadata(&stored, size)?;
        let mut body = Vec::<u8>::new();
        file::read_body(&stored, sum, |piece| body.extend(piece)).then_some((metadata, body))
    };
    let (loaded, body) = load(size).unwrap();
    assert_eq!(body, BODY);
    assert_same(&loaded, &metadata);

    // The generation is an arbitrary number, so it can choose the place of the damage.
    let place = metadata.generation % size;
    assert!(load(size - 1).is_none());
    let mut byte = [0];
    stored.read_exact_at(&mut byte, place).unwrap();
    stored.write_all_at(&[!byte[0]], place).unwrap();
    assert!(load(size).is_none());
}

fn assert_same(loaded: &Metadata, stored: &Metadata) {
    let Metadata { key, vary, variant, generation, freshness, head } = loaded;
    assert!(*key == stored.key);
    assert_eq!((vary, variant), (&stored.vary, &stored.variant));
    assert_eq!((*generation, *freshness), (stored.generation, stored.freshness));
    assert_eq!((head.status, fields(head)), (stored.head.status, fields(&stored.head)));
}
