//! Version 2 of HAProxy's PROXY protocol header, which tells an upstream who the client is.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy)]
pub enum Carrier {
    Stream = 1,
    Datagram = 2,
}

/// The header for traffic of our own, such as a health check.
pub const LOCAL: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

/// Appends the header for traffic that `client` sent to `listener`.
pub fn write(into: &mut Vec<u8>, carrier: Carrier, client: SocketAddr, listener: SocketAddr) {
    const PROXY: u8 = 0x21;
    into.extend(&LOCAL[..12]);
    match [client.ip(), listener.ip()].map(|ip| ip.to_canonical()) {
        [IpAddr::V4(from), IpAddr::V4(to)] => {
            into.extend([PROXY, 0x10 | carrier as u8, 0, 12]);
            into.extend([from.octets(), to.octets()].as_flattened());
        }
        both => {
            let octets = both.map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
            into.extend([PROXY, 0x20 | carrier as u8, 0, 36]);
            into.extend(octets.as_flattened());
        }
    }
    into.extend([client.port(), listener.port()].map(u16::to_be_bytes).as_flattened());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(carrier: Carrier, client: &str, listener: &str) -> String {
        let mut bytes = Vec::new();
        write(&mut bytes, carrier, client.parse().unwrap(), listener.parse().unwrap());
        hex::encode(bytes).strip_prefix("0d0a0d0a000d0a515549540a").unwrap().to_owned()
    }

    #[test]
    fn a_mapped_client_is_sent_as_ipv4() {
        let header = header(Carrier::Datagram, "[::ffff:192.0.2.1]:258", "127.0.0.1:53");
        assert_eq!(header, ["2112000c", "c0000201", "7f000001", "0102", "0035"].concat());
    }

    #[test]
    fn ipv6_has_the_long_form() {
        let header = header(Carrier::Stream, "[::2]:1", "[::1]:53");
        assert_eq!(header, format!("21210024{:032x}{:032x}00010035", 2, 1));
    }
}
