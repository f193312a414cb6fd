//! Reads and writes HAProxy's PROXY protocol header, versions 1 and 2. The header tells the next
//! hop the client's address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Parsed;

/// A client's address, and the address that it connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddressPair {
    pub client: SocketAddr,
    pub listener: SocketAddr,
}

/// The transport protocol in a version 2 header. The values are those on the wire.
#[derive(Clone, Copy)]
pub enum SocketType {
    Stream = 1,
    Datagram = 2,
}

/// The version 1 header for our own traffic, such as a health check.
pub const LOCAL_V1: &[u8] = b"PROXY UNKNOWN\r\n";
/// The version 2 header for our own traffic.
pub const LOCAL_V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

/// Appends a version 1 (text) header.
pub fn write_v1(into: &mut Vec<u8>, addresses: AddressPair) {
    if !addresses.has_ip_client() {
        into.extend(b"PROXY UNKNOWN\r\n");
        return;
    }
    let family_and_ips = match addresses.family() {
        Family::V4([from, to]) => format!("TCP4 {from} {to}"),
        Family::V6(both) => {
            // The format does not allow a dotted quad inside an IPv6 address, so use hex
            // throughout.
            let [from, to] = both.map(|ip| match (ip.to_ipv4_mapped(), ip.segments()) {
                (Some(_), [.., high, low]) => format!("::ffff:{high:x}:{low:x}"),
                (None, _) => ip.to_string(),
            });
            format!("TCP6 {from} {to}")
        }
    };
    into.extend(
        format!(
            "PROXY {family_and_ips} {} {}\r\n",
            addresses.client.port(),
            addresses.listener.port()
        )
        .bytes(),
    );
}

/// Appends a version 2 (binary) header.
pub fn write_v2(into: &mut Vec<u8>, socket_type: SocketType, addresses: AddressPair) {
    into.extend(SIGNATURE);
    if !addresses.has_ip_client() {
        into.extend([PROXY, AF_UNSPEC, 0, 0]);
        return;
    }
    match addresses.family() {
        Family::V4(both) => {
            // The last two bytes are the length of the addresses and ports that follow.
            into.extend([PROXY, AF_INET << 4 | socket_type as u8, 0, 12]);
            into.extend(both.map(|ip| ip.octets()).as_flattened());
        }
        Family::V6(both) => {
            into.extend([PROXY, AF_INET6 << 4 | socket_type as u8, 0, 36]);
            into.extend(both.map(|ip| ip.octets()).as_flattened());
        }
    }
    into.extend(
        [addresses.client.port(), addresses.listener.port()].map(u16::to_be_bytes).as_flattened(),
    );
}

/// A parsed header of either version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The number of bytes that the header occupies.
    pub length: usize,
    /// `None` if the connection is the sender's own, or its addresses are not IP addresses.
    pub addresses: Option<AddressPair>,
    /// Where the type-length-value fields begin. It equals `length` if there are none.
    pub tlv_offset: usize,
}

/// Returns the value of the first field of type `kind` in `tlvs`. A truncated field ends the search.
pub fn find_tlv(mut tlvs: &[u8], kind: u8) -> Option<&[u8]> {
    loop {
        let (&[found, high, low], rest) = tlvs.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
        if found == kind {
            return Some(value);
        }
        tlvs = rest;
    }
}

/// Parses the header at the start of `bytes`.
pub fn parse(bytes: &[u8]) -> Parsed<Header> {
    let may_begin = |prefix: &[u8]| bytes.iter().zip(prefix).all(|(a, b)| a == b);
    if may_begin(SIGNATURE) {
        parse_v2(bytes)
    } else if may_begin(b"PROXY ") {
        parse_v1(bytes)
    } else {
        Parsed::Invalid
    }
}

fn parse_v1(bytes: &[u8]) -> Parsed<Header> {
    let Some(end) = bytes.iter().take(MAX_V1_LENGTH).position(|&byte| byte == b'\n') else {
        return if bytes.len() < MAX_V1_LENGTH { Parsed::Partial } else { Parsed::Invalid };
    };
    parse_v1_line(&bytes[..=end]).map_or(Parsed::Invalid, Parsed::Complete)
}

/// Parses a version 1 header, including its line ending. Returns `None` if it is malformed.
fn parse_v1_line(line: &[u8]) -> Option<Header> {
    let words: Vec<_> = str::from_utf8(line).ok()?.strip_suffix("\r\n")?.split(' ').collect();
    let addresses = match words[..] {
        [_, "UNKNOWN", ..] => None,
        [_, family @ ("TCP4" | "TCP6"), from, to, from_port, to_port] => Some(AddressPair {
            client: parse_v1_address(family, from, from_port)?,
            listener: parse_v1_address(family, to, to_port)?,
        }),
        _ => return None,
    };
    Some(Header { length: line.len(), addresses, tlv_offset: line.len() })
}

fn parse_v1_address(family: &str, ip: &str, port: &str) -> Option<SocketAddr> {
    let ip: IpAddr = ip.parse().ok()?;
    // `str::parse` accepts a leading plus sign, but the protocol does not.
    if ip.is_ipv4() != (family == "TCP4") || port.starts_with('+') {
        return None;
    }
    Some(SocketAddr::new(ip, port.parse().ok()?))
}

fn parse_v2(bytes: &[u8]) -> Parsed<Header> {
    let Some((&[.., command, family, high, low], rest)) =
        bytes.split_first_chunk::<V2_FIXED_LENGTH>()
    else {
        return Parsed::Partial;
    };
    if !matches!(command, LOCAL | PROXY) {
        return Parsed::Invalid;
    }
    let Some(body) = rest.get(..u16::from_be_bytes([high, low]).into()) else {
        return Parsed::Partial;
    };
    let parts = match (command, family >> 4) {
        (LOCAL, _) | (_, AF_UNSPEC | AF_UNIX) => Some((None, &[][..])),
        (_, AF_INET) => parse_v2_addresses::<4>(body),
        (_, AF_INET6) => parse_v2_addresses::<16>(body),
        _ => None,
    };
    let Some((addresses, tlvs)) = parts else { return Parsed::Invalid };
    let length = V2_FIXED_LENGTH + body.len();
    Parsed::Complete(Header { length, addresses, tlv_offset: length - tlvs.len() })
}

/// Reads two IP addresses of `N` bytes each, and two ports. Also returns the bytes after them.
fn parse_v2_addresses<const N: usize>(body: &[u8]) -> Option<(Option<AddressPair>, &[u8])>
where
    IpAddr: From<[u8; N]>,
{
    let (&from, rest) = body.split_first_chunk::<N>()?;
    let (&to, rest) = rest.split_first_chunk::<N>()?;
    let (&[a, b, c, d], rest) = rest.split_first_chunk()?;
    let addresses = AddressPair {
        client: SocketAddr::new(from.into(), u16::from_be_bytes([a, b])),
        listener: SocketAddr::new(to.into(), u16::from_be_bytes([c, d])),
    };
    Some((Some(addresses), rest))
}

/// Both IP addresses in the same family, because a header has only one family field.
enum Family {
    V4([Ipv4Addr; 2]),
    V6([Ipv6Addr; 2]),
}

impl AddressPair {
    /// Returns `false` for the client of a Unix socket, which is represented by the broadcast
    /// address.
    fn has_ip_client(self) -> bool {
        self.client.ip() != std::net::Ipv4Addr::BROADCAST
    }

    fn family(self) -> Family {
        match [self.client, self.listener].map(|address| address.ip().to_canonical()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => Family::V4([from, to]),
            both => Family::V6(both.map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            })),
        }
    }
}

/// The first bytes of a version 2 header.
const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

/// The length of a version 2 header before its addresses.
const V2_FIXED_LENGTH: usize = 16;

// The byte that holds the version, 2, and the command.
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;

// The protocol's own numbers for address families.
const AF_UNSPEC: u8 = 0;
const AF_INET: u8 = 1;
const AF_INET6: u8 = 2;
const AF_UNIX: u8 = 3;

/// The longest version 1 header that the specification allows, including its CRLF.
const MAX_V1_LENGTH: usize = 107;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn addresses(client: &str, listener: &str) -> AddressPair {
        AddressPair { client: client.parse().unwrap(), listener: listener.parse().unwrap() }
    }

    fn both_versions(addresses: AddressPair) -> [Vec<u8>; 2] {
        let [mut v1, mut v2] = [Vec::new(), Vec::new()];
        write_v1(&mut v1, addresses);
        write_v2(&mut v2, SocketType::Datagram, addresses);
        [v1, v2]
    }

    #[test]
    fn a_mapped_client_is_sent_as_ipv4() {
        let [v1, v2] = both_versions(addresses("[::ffff:192.0.2.1]:258", "127.0.0.1:53"));
        assert_eq!(v1, b"PROXY TCP4 192.0.2.1 127.0.0.1 258 53\r\n");
        assert_eq!(hex::encode(v2), "0d0a0d0a000d0a515549540a2112000cc00002017f00000101020035");
    }

    #[test]
    fn if_one_address_is_ipv6_both_are_sent_as_ipv6() {
        let [v1, v2] = both_versions(addresses("[::2]:1", "192.0.2.1:53"));
        assert_eq!(v1, b"PROXY TCP6 ::2 ::ffff:c000:201 1 53\r\n");
        assert_eq!(
            hex::encode(&v2[12..]),
            format!("21220024{:032x}{:032x}00010035", 2, 0xffff_c000_0201_u64)
        );
    }

    #[test]
    fn a_header_is_partial_until_its_last_byte_and_excludes_what_follows() {
        let sent =
            [addresses("192.0.2.1:1", "192.0.2.2:2"), addresses("[2001:db8::1]:65535", "[::1]:2")];
        let headers = sent
            .into_iter()
            .flat_map(|addresses| both_versions(addresses).map(|bytes| (bytes, Some(addresses))));
        for (bytes, addresses) in
            headers.chain([LOCAL_V1, LOCAL_V2].map(|bytes| (bytes.to_vec(), None)))
        {
            assert!((0..bytes.len()).all(|length| parse(&bytes[..length]) == Parsed::Partial));
            let followed = [&bytes[..], b"\r\nmore"].concat();
            assert_eq!(
                parse(&followed),
                Parsed::Complete(Header {
                    length: bytes.len(),
                    addresses,
                    tlv_offset: bytes.len()
                })
            );
        }
    }

    #[test]
    fn malformed_headers_are_invalid() {
        let v2 = |rest: &[u8]| [SIGNATURE, rest].concat();
        for bytes in [
            b"G".to_vec(),
            b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\n".to_vec(),
            b"PROXY TCP4 ::1 ::1 1 2\r\n".to_vec(),
            b"PROXY TCP4 192.0.2.1 192.0.2.2 +1 2\r\n".to_vec(),
            b"PROXY TCP4 192.0.2.1 192.0.2.2 1 65536\r\n".to_vec(),
            b"PROXY ".repeat(18),
            v2(b"\x31\x11\0\0"),
            v2(b"\x21\x11\0\x02ab"),
            v2(b"\x21\x41\0\0"),
        ] {
            assert_eq!(parse(&bytes), Parsed::Invalid, "{}", bytes.escape_ascii());
        }
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn no_damage_makes_a_header_longer_than_its_input(at in 0..28_usize, byte: u8, version in 0..2_usize) {
            let mut bytes = both_versions(addresses("192.0.2.1:1", "192.0.2.2:2"))[version].clone();
            bytes[at] = byte;
            if let Parsed::Complete(header) = parse(&bytes) {
                prop_assert!(header.length <= bytes.len());
            }
        }
    }
}
