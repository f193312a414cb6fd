//! The whole TLS config of one site, or of a listener that has no sites.

use std::sync::Arc;

use rustls::ServerConfig;

use super::{
    certificates::CertificateResolver,
    client_auth::ClientVerifier,
    dynamic::DynamicCertificates,
    provider::{self, protocol_versions},
    resumption::{self, Resumption},
};
use crate::config::{self, ListenerTls};

pub struct ServerContext {
    /// The config for handshakes over TCP.
    pub config: Arc<ServerConfig>,
    pub(super) certificates: Arc<CertificateResolver>,
    pub(super) dynamic_certificates: Option<Arc<DynamicCertificates>>,
    pub(super) client_verifier: Option<Arc<ClientVerifier>>,
    pub(super) rejects_handshakes: bool,
    /// Whether the embedding program is asked for a certificate.
    pub(super) is_supplied: bool,
    /// Whether a variable reads the `HandshakeDetails`.
    pub(super) records_details: bool,
}

/// What a context needs besides its settings, most of which comes from files.
pub(super) struct ContextParts {
    pub certificates: CertificateResolver,
    pub dynamic_certificates: Option<DynamicCertificates>,
    pub client_verifier: Option<ClientVerifier>,
    pub resumption: Resumption,
    pub records_details: bool,
}

impl ServerContext {
    pub(super) fn new(
        listener: &config::Listener,
        tls: &ListenerTls,
        parts: ContextParts,
    ) -> Result<Self, rustls::Error> {
        let provider = provider::restricted(tls.ciphers.as_deref(), tls.groups.as_deref());
        let builder = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&protocol_versions(tls.min_version, tls.max_version))?;
        let client_verifier = parts.client_verifier.map(Arc::new);
        let builder = match &client_verifier {
            None => builder.with_no_client_auth(),
            Some(verifier) => builder.with_client_cert_verifier(verifier.clone()),
        };
        let certificates = Arc::new(parts.certificates);
        let mut config = builder.with_cert_resolver(certificates.clone());
        config.alpn_protocols = match &tls.alpn {
            Some(names) => names.iter().map(|name| name.0.clone()).collect(),
            None => listener.alpn_protocols().iter().map(|&name| name.into()).collect(),
        };
        config.ignore_client_order = tls.prefer_server_ciphers == Some(true);
        config.max_fragment_size = tls.record_size.map(|size| size.bytes() + RECORD_HEADER_LENGTH);
        resumption::enable(&mut config, parts.resumption, tls);
        Ok(Self {
            config: Arc::new(config),
            certificates,
            dynamic_certificates: parts.dynamic_certificates.map(Arc::new),
            client_verifier,
            rejects_handshakes: tls.rejects_handshakes(),
            is_supplied: tls.supplied,
            records_details: parts.records_details,
        })
    }
}

/// rustls counts this in the size of a fragment.
const RECORD_HEADER_LENGTH: usize = 5;
