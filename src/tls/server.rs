//! TLS termination: the server side of the handshake, and the choice of certificate by SNI.

use std::{collections::HashMap, io, sync::Arc};

use rustls::{
    ServerConfig,
    pki_types::UnixTime,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

use super::{
    PROVIDER,
    pem::Identity,
    protocol_versions,
    resumption::{self, Scope},
    verify::ClientVerifier,
};
use crate::{
    config::{self, ListenerTls, Protocol},
    net::{channel::Channel, stream::Stream},
};

/// Terminates TLS for one listener.
#[derive(Clone)]
pub struct Terminator(TlsAcceptor);

impl Terminator {
    pub(super) fn new(
        listener: &config::Listener,
        tls: &ListenerTls,
        identities: Vec<Arc<Identity>>,
        verifier: Option<ClientVerifier>,
        scope: Scope,
    ) -> Result<Self, rustls::Error> {
        let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&protocol_versions(tls.min_version, tls.max_version))?;
        let builder = match verifier {
            None => builder.with_no_client_auth(),
            Some(verifier) => builder.with_client_cert_verifier(Arc::new(verifier)),
        };
        let mut config = builder.with_cert_resolver(Arc::new(CertificateResolver::new(identities)));
        config.alpn_protocols = alpn_protocols(listener, tls);
        resumption::enable(&mut config, scope, tls);
        Ok(Self(Arc::new(config).into()))
    }

    /// Makes the handshake with a client. The caller must apply a timeout.
    pub async fn accept(&self, stream: Stream) -> io::Result<Channel> {
        resumption::with_handshake_context(UnixTime::now(), self.0.accept(stream))
            .await
            .map(Channel::tls)
    }
}

/// Returns the ALPN protocols that `listener` accepts, in order of preference.
fn alpn_protocols(listener: &config::Listener, tls: &ListenerTls) -> Vec<Vec<u8>> {
    let names: &[&str] = match listener.protocol {
        Protocol::Http if listener.allows_http2() => &["h2", "http/1.1", "http/1.0"],
        Protocol::Http => &["http/1.1", "http/1.0"],
        Protocol::Dns => &["dot"],
        _ => return tls.alpn.iter().flatten().map(|name| name.0.clone()).collect(),
    };
    names.iter().map(|name| name.as_bytes().to_vec()).collect()
}

/// The certificates of one listener, indexed by the names that they are valid for.
#[derive(Debug)]
struct CertificateResolver {
    all: Vec<Arc<Identity>>,
    by_name: HashMap<String, Vec<Arc<Identity>>>,
}

impl CertificateResolver {
    fn new(all: Vec<Arc<Identity>>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for identity in &all {
            for name in &identity.names {
                by_name.entry(name.clone()).or_default().push(identity.clone());
            }
        }
        Self { all, by_name }
    }
}

impl ResolvesServerCert for CertificateResolver {
    /// Tries the certificates that match the SNI name exactly, then those that match by wildcard,
    /// then all of them. Returns the first whose key supports one of the client's signature
    /// schemes.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let [only] = &self.all[..] {
            return Some(only.certified.clone());
        }
        let name = hello.server_name().unwrap_or_default().trim_end_matches('.');
        let wildcard =
            name.split_once('.').and_then(|(_, parent)| self.by_name.get(&format!("*.{parent}")));
        let candidates =
            [self.by_name.get(name), wildcard, Some(&self.all)].into_iter().flatten().flatten();
        let mut keys = candidates.map(|identity| &identity.certified);
        keys.find(|certified| certified.key.choose_scheme(hello.signature_schemes()).is_some())
            .cloned()
    }
}
