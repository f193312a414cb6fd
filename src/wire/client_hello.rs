//! Reads the server name (SNI), ALPN protocols and version from a TLS `ClientHello` (RFC 8446,
//! section 4.1.2).
//!
//! The message is forwarded unchanged, so validating it is left to the upstream.

use super::Parsed;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientHello {
    pub server_name: Option<Vec<u8>>,
    /// The offered protocols, in the client's order of preference.
    pub alpn: Vec<Vec<u8>>,
    /// The highest TLS version that the client offers.
    pub version: u16,
}

/// The first byte of any TLS connection.
pub const HANDSHAKE_RECORD: u8 = 22;

/// Parses the `ClientHello` at the start of `bytes`. It may be fragmented over many records.
pub fn parse(bytes: &[u8]) -> Parsed<ClientHello> {
    let mut records = Reader(bytes);
    let mut message = Vec::new();
    loop {
        if !records
            .0
            .iter()
            .zip([HANDSHAKE_RECORD, MAJOR_VERSION])
            .all(|(&byte, expected)| byte == expected)
        {
            return Parsed::Invalid;
        }
        // Skip the record's type and version, and read its fragment.
        match records.take(3).and_then(|_| records.vector(2)) {
            None => return Parsed::Partial,
            Some(Reader([])) => return Parsed::Invalid,
            Some(Reader(fragment)) => message.extend_from_slice(fragment),
        }
        match parse_message(&message) {
            Parsed::Partial => {}
            parsed => return parsed,
        }
    }
}

/// Parses a `ClientHello` without records around it, which is how QUIC carries it.
pub fn parse_message(message: &[u8]) -> Parsed<ClientHello> {
    match message {
        [] => Parsed::Partial,
        [CLIENT_HELLO, rest @ ..] => match Reader(rest).vector(3) {
            Some(body) => read(body).map_or(Parsed::Invalid, Parsed::Complete),
            None => Parsed::Partial,
        },
        _ => Parsed::Invalid,
    }
}

/// Reads the body of a complete `ClientHello`. Returns `None` if it is malformed.
fn read(mut body: Reader<'_>) -> Option<ClientHello> {
    let mut hello = ClientHello { version: body.read_u16()?, ..ClientHello::default() };
    // Skip the random, and then the session ID, the cipher suites and the compression methods.
    body.take(32)?;
    for width in [1, 2, 1] {
        body.vector(width)?;
    }
    let mut extensions = body.vector(2).unwrap_or(Reader(&[]));
    while let Some(kind) = extensions.take(2) {
        let mut content = extensions.vector(2)?;
        match kind {
            SERVER_NAME => {
                let mut names = content.vector(2)?;
                names.take(1)?;
                hello.server_name = Some(names.vector(2)?.0.to_vec());
            }
            ALPN => {
                let mut names = content.vector(2)?;
                hello.alpn = std::iter::from_fn(|| Some(names.vector(1)?.0.to_vec())).collect();
            }
            SUPPORTED_VERSIONS => {
                let mut offered = content.vector(1).unwrap_or(Reader(&[]));
                // Ignore values that are not TLS versions, such as GREASE (RFC 8701).
                let known = std::iter::from_fn(|| offered.read_u16())
                    .filter(|version| version.to_be_bytes()[0] == MAJOR_VERSION);
                hello.version = known.max().unwrap_or(hello.version);
            }
            _ => {}
        }
    }
    Some(hello)
}

/// A cursor. Each method returns `None` if too few bytes are left.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn read_u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(*self.take(2)?.first_chunk()?))
    }

    /// Reads a TLS vector: a length of `width` bytes, and then that many bytes.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let length =
            self.take(width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
        self.take(length).map(Self)
    }
}

/// The high byte of every TLS version number.
const MAJOR_VERSION: u8 = 3;

/// The handshake message type.
const CLIENT_HELLO: u8 = 1;

// Extension types.
const SERVER_NAME: &[u8] = &[0, 0];
const ALPN: &[u8] = &[0, 16];
const SUPPORTED_VERSIONS: &[u8] = &[0, 43];

#[cfg(test)]
mod tests {
    use std::sync::{Arc, LazyLock};

    use proptest::prelude::*;

    use super::*;

    static HELLO: LazyLock<Vec<u8>> = LazyLock::new(|| hello(16_384));

    /// Returns a `ClientHello` from rustls, split into records of `size` bytes.
    fn hello(size: usize) -> Vec<u8> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let mut config = config
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let name = "a.example".try_into().unwrap();
        let mut bytes = Vec::new();
        rustls::ClientConnection::new(Arc::new(config), name)
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();
        let record = |part: &[u8]| {
            [&[22, 3, 1], &u16::try_from(part.len()).unwrap().to_be_bytes()[..], part].concat()
        };
        bytes[5..].chunks(size).flat_map(record).collect()
    }

    #[test]
    fn a_hello_is_partial_until_its_last_byte_however_it_is_split_into_records() {
        let expected = ClientHello {
            server_name: Some(b"a.example".to_vec()),
            alpn: vec![b"h2".to_vec(), b"http/1.1".to_vec()],
            version: 0x304,
        };
        for size in [3, 700, 16_384] {
            let bytes = hello(size);
            assert!((0..bytes.len()).all(|length| parse(&bytes[..length]) == Parsed::Partial));
            assert_eq!(
                parse(&[&bytes[..], b"early data"].concat()),
                Parsed::Complete(expected.clone())
            );
        }
    }

    #[test]
    fn other_protocols_are_invalid_from_their_first_bytes() {
        for bytes in [&b"G"[..], b"\x16\x02", b"\x16\x03\x01\0\0", b"\x16\x03\x01\0\x01\x02"] {
            assert_eq!(parse(bytes), Parsed::Invalid);
        }
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn a_damaged_hello_yields_only_bytes_that_it_holds(damage in prop::collection::vec((0..200_usize, any::<u8>()), 1..4)) {
            let mut bytes = HELLO.clone();
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            if let Parsed::Complete(ClientHello { server_name: Some(name), .. }) = parse(&bytes) {
                prop_assert!(name.is_empty() || bytes.windows(name.len()).any(|part| part == name));
            }
        }
    }
}
