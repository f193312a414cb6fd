//! TLS inside QUIC (RFC 9001). As over TCP, the server name chooses a site's whole TLS context, so
//! rustls starts only once the `ClientHello` is complete.

use std::{any::Any, net::IpAddr, sync::Arc};

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use quinn_proto::{
    ConnectionId, Side, TransportError, TransportErrorCode,
    crypto::{
        self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, UnsupportedVersion,
    },
    transport_parameters::TransportParameters,
};
use rustls::{
    AlertDescription, ServerConfig,
    crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256,
    pki_types::DnsName,
    quic::{self, KeyChange, Secrets, ServerConnection, Space, Version},
    server::{ProducesTickets, StoresServerSessions},
};

use super::{CertificatePaths, Terminator, context::ServerContext, handshake::Handshake};
use crate::{
    config::DynamicCert,
    wire::{Parsed, client_hello},
};

/// Makes the TLS sessions of the QUIC connections to one local address. A session's
/// `handshake_data` is a [`TlsInfo`](crate::session::TlsInfo).
pub struct QuicAcceptor {
    pub terminator: Option<Terminator>,
    pub local: IpAddr,
    pub allows_early_data: bool,
    pub announced_limits: AnnouncedLimits,
    pub certificate_paths: Box<RenderPaths>,
}

/// The limits that a client remembers from one connection, and applies to its early data in the next.
#[derive(Clone, Copy, Debug)]
pub struct AnnouncedLimits {
    pub max_header_size: usize,
    pub max_streams: u32,
}

/// Fills in the variables in the paths of certificates, for a server name.
pub type RenderPaths = dyn Fn(&[u8], &[DynamicCert]) -> Vec<CertificatePaths> + Send + Sync;

struct Session {
    acceptor: Arc<QuicAcceptor>,
    /// Our transport parameters, encoded.
    parameters: Vec<u8>,
    /// What has arrived of the `ClientHello`.
    hello: Vec<u8>,
    started: Option<Started>,
    next_secrets: Option<Secrets>,
}

/// A handshake whose context has been chosen.
struct Started {
    tls: ServerConnection,
    context: Arc<ServerContext>,
    handshake: Handshake,
    /// The kind of packet that the client's next message must come in, which quinn enforces.
    space: Space,
}

impl crypto::ServerConfig for QuicAcceptor {
    fn initial_keys(&self, _version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        Ok(initial_keys(id))
    }

    /// See RFC 9001, section 5.8.
    fn retry_tag(&self, _version: u32, original_id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        let length = [u8::try_from(original_id.len()).unwrap_or_default()];
        let pseudo_packet = Aad::from([&length, &original_id[..], packet].concat());
        let nonce = Nonce::assume_unique_for_key(RETRY_NONCE);
        let tag = UnboundKey::new(&AES_128_GCM, &RETRY_KEY).and_then(|key| {
            LessSafeKey::new(key).seal_in_place_separate_tag(nonce, pseudo_packet, &mut [])
        });
        // With this key and no plaintext, nothing can fail.
        tag.ok().and_then(|tag| tag.as_ref().try_into().ok()).unwrap_or_default()
    }

    fn start_session(
        self: Arc<Self>,
        _version: u32,
        ours: &TransportParameters,
    ) -> Box<dyn crypto::Session> {
        let mut parameters = Vec::new();
        ours.write(&mut parameters);
        let hello = Vec::new();
        Box::new(Session { acceptor: self, parameters, hello, started: None, next_secrets: None })
    }
}

impl QuicAcceptor {
    fn start(&self, name: Option<&[u8]>, parameters: Vec<u8>) -> Result<Started, TransportError> {
        // The name may become part of a path, so only a valid host name counts, as in rustls.
        let name = name.and_then(|name| DnsName::try_from(name).ok());
        let name = name.map(|name| name.as_ref().to_ascii_lowercase());
        let terminator = self.terminator.as_ref();
        let selected = terminator.and_then(|tls| tls.select(name.as_deref(), self.local));
        let Some((terminator, context)) = terminator.zip(selected) else {
            let reason = match name {
                Some(name) => format!("no site accepts the server name {name}"),
                None => "no site accepts a client that sends no server name".to_owned(),
            };
            return Err(alert(AlertDescription::UnrecognisedName, reason));
        };
        let handshake = terminator.begin_handshake(context, name.as_deref());
        if let Some(dynamic) = &context.dynamic_certificates {
            // QUIC cannot suspend a handshake, so the worker reads the files itself.
            let paths =
                (self.certificate_paths)(name.unwrap_or_default().as_bytes(), &dynamic.templates);
            let loaded = paths.iter().map(|paths| dynamic.load(paths)).collect();
            handshake.add_certificates(context, loaded).map_err(|error| {
                crate::observe::warn_throttled!("cannot load a certificate: {error}");
                alert(AlertDescription::InternalError, "no certificate".to_owned())
            })?;
        }
        let tls = ServerConnection::new(self.config_for(context), Version::V1, parameters)
            .map_err(|error| alert(AlertDescription::HandshakeFailure, error.to_string()))?;
        Ok(Started { tls, context: context.clone(), handshake, space: Space::Initial })
    }

    fn config_for(&self, context: &ServerContext) -> Arc<ServerConfig> {
        let mut config = ServerConfig::clone(&context.config);
        config.alpn_protocols = vec![b"h3".to_vec()];
        if self.allows_early_data && config.session_storage.can_cache() {
            config.max_early_data_size = u32::MAX;
            // A session in the cache is resumed only once, so its early data cannot be replayed.
            config.ticketer = Arc::new(NoTickets);
            let cache = config.session_storage;
            config.session_storage =
                Arc::new(SessionsByLimits { limits: self.announced_limits, cache });
        }
        Arc::new(config)
    }
}

impl crypto::Session for Session {
    fn read_handshake(&mut self, data: &[u8]) -> Result<bool, TransportError> {
        if let Some(started) = &mut self.started {
            return started.read(data).map(|()| false);
        }
        self.hello.extend_from_slice(data);
        let hello = match client_hello::parse_message(&self.hello) {
            Parsed::Complete(hello) => hello,
            Parsed::Partial if self.hello.len() <= MAX_HELLO_SIZE => return Ok(false),
            _ => {
                return Err(alert(AlertDescription::DecodeError, "invalid ClientHello".to_owned()));
            }
        };
        let parameters = std::mem::take(&mut self.parameters);
        let started = self.acceptor.start(hello.server_name.as_deref(), parameters)?;
        self.started.insert(started).read(&std::mem::take(&mut self.hello))?;
        Ok(true)
    }

    fn write_handshake(&mut self, output: &mut Vec<u8>) -> Option<Keys> {
        let started = self.started.as_mut()?;
        match started.tls.write_hs(output)? {
            KeyChange::Handshake { keys } => {
                started.space = Space::Handshake;
                Some(convert_keys(keys))
            }
            KeyChange::OneRtt { keys, next } => {
                self.next_secrets = Some(next);
                Some(convert_keys(keys))
            }
        }
    }

    fn is_handshaking(&self) -> bool {
        self.started.as_ref().is_none_or(|started| started.tls.is_handshaking())
    }

    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        let Started { tls, context, handshake, .. } = self.started.as_ref()?;
        Some(Box::new(handshake.finish(context, tls, tls.server_name())))
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        let started = self.started.as_ref();
        let Some(mut encoded) = started.and_then(|started| started.tls.quic_transport_parameters())
        else {
            return Ok(None);
        };
        Ok(Some(TransportParameters::read(Side::Server, &mut encoded)?))
    }

    fn initial_keys(&self, id: &ConnectionId, _side: Side) -> Keys {
        initial_keys(id)
    }

    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        let keys = self.started.as_ref()?.tls.zero_rtt_keys()?;
        Some((Box::new(keys.header), Box::new(keys.packet)))
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        let keys = self.next_secrets.as_mut()?.next_packet_keys();
        Some(KeyPair { local: Box::new(keys.local), remote: Box::new(keys.remote) })
    }

    // Only a client, or a user of quinn's API, asks for what follows.

    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        None
    }

    fn early_data_accepted(&self) -> Option<bool> {
        None
    }

    fn is_valid_retry(&self, _: &ConnectionId, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn export_keying_material(
        &self,
        _: &mut [u8],
        _: &[u8],
        _: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        Err(ExportKeyingMaterialError)
    }
}

impl Started {
    fn read(&mut self, data: &[u8]) -> Result<(), TransportError> {
        if !self.tls.is_handshaking() {
            self.space = Space::ApplicationData;
        }
        self.handshake.sync_scope(|| self.tls.read_hs_in_space(data, self.space)).map_err(|error| {
            alert(self.tls.alert().unwrap_or(AlertDescription::HandshakeFailure), error.to_string())
        })
    }
}

fn alert(description: AlertDescription, reason: String) -> TransportError {
    TransportError { code: TransportErrorCode::crypto(description.into()), frame: None, reason }
}

/// Returns the keys of Initial packets, which do not depend on a site's cipher suites.
#[expect(clippy::expect_used, reason = "it depends on a constant alone")]
fn initial_keys(id: &ConnectionId) -> Keys {
    let suite = TLS13_AES_128_GCM_SHA256.tls13().and_then(rustls::Tls13CipherSuite::quic_suite);
    let suite = suite.expect("AWS-LC has QUIC's mandatory cipher suite");
    convert_keys(suite.keys(id, rustls::Side::Server, Version::V1))
}

fn convert_keys(quic::Keys { local, remote }: quic::Keys) -> Keys {
    Keys {
        header: KeyPair { local: Box::new(local.header), remote: Box::new(remote.header) },
        packet: KeyPair { local: Box::new(local.packet), remote: Box::new(remote.packet) },
    }
}

/// Makes rustls keep sessions in its cache.
#[derive(Debug)]
struct NoTickets;

impl ProducesTickets for NoTickets {
    fn enabled(&self) -> bool {
        false
    }

    fn lifetime(&self) -> u32 {
        0
    }

    fn encrypt(&self, _session: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn decrypt(&self, _ticket: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// Resumes a session only under the limits that it began with. A server that accepts early data
/// must not have lowered them (RFC 9000, section 7.4.1, and RFC 9114, section 7.2.4.2).
#[derive(Debug)]
struct SessionsByLimits {
    limits: AnnouncedLimits,
    cache: Arc<dyn StoresServerSessions>,
}

impl SessionsByLimits {
    fn prepend_limits(&self, key: &[u8]) -> Vec<u8> {
        let AnnouncedLimits { max_header_size, max_streams } = self.limits;
        [&max_header_size.to_be_bytes()[..], &max_streams.to_be_bytes(), key].concat()
    }
}

impl StoresServerSessions for SessionsByLimits {
    fn put(&self, key: Vec<u8>, value: Vec<u8>) -> bool {
        self.cache.put(self.prepend_limits(&key), value)
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.cache.get(&self.prepend_limits(key))
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.cache.take(&self.prepend_limits(key))
    }

    fn can_cache(&self) -> bool {
        self.cache.can_cache()
    }
}

/// A browser's `ClientHello` has about 2 KiB, and a ticket with a client's chain adds a few more.
const MAX_HELLO_SIZE: usize = 32 << 10;

// The constants of QUIC version 1 for the integrity tag of a Retry packet.
const RETRY_KEY: [u8; 16] = 0xbe0c_690b_9f66_575a_1d76_6b54_e368_c84e_u128.to_be_bytes();
const RETRY_NONCE: [u8; 12] =
    [0x46, 0x15, 0x99, 0xd3, 0x5d, 0x63, 0x2b, 0xf2, 0x23, 0x98, 0x25, 0xbb];
