//! The client side of TLS, for connections to upstreams.

use std::{
    hash::{Hash, Hasher},
    io,
    sync::Arc,
};

use arc_swap::ArcSwap;
use rustls::{
    ClientConfig,
    client::{Resumption, danger::ServerCertVerifier},
    pki_types::{ServerName, UnixTime},
    sign::SingleCertAndKey,
};
use tokio_rustls::TlsConnector;

use super::{
    identity::Identity,
    provider::{self, protocol_versions},
    trust::{self, Policy, TrustStore},
    verify::{Unverified, UpstreamVerifier},
};
use crate::{
    config::{self, Bounded, Endpoint, HostName, HttpVersion},
    net::{channel::Channel, stream::Stream},
    sys::aws_lc::Purpose,
};

/// Makes TLS handshakes with upstreams. Two connectors are equal if they were built from the same
/// settings and the same certificate files, so a reload can tell whether idle connections still
/// fit.
#[derive(Clone)]
pub struct Connector {
    context: Arc<ArcSwap<Context>>,
    server_name: Option<config::ServerName>,
    /// The hash of those settings and files.
    digest: [u8; 32],
}

/// A rustls config, with the sessions that it has cached.
struct Context {
    config: Arc<ClientConfig>,
    /// The verifier that accepted those sessions. It is `None` if verification or resumption is
    /// off.
    session_verifier: Option<Arc<UpstreamVerifier>>,
}

impl Connector {
    /// Without `trust`, any certificate is accepted.
    pub(super) fn new(
        trust: Option<Arc<TrustStore>>,
        identity: Option<&Identity>,
        tls: &config::UpstreamTls,
        digest: [u8; 32],
    ) -> Result<Self, rustls::Error> {
        let depth = tls.depth.map(Bounded::get);
        let policy = Policy { purpose: Purpose::Server, depth, is_strict: tls.strict };
        let mut session_verifier =
            trust.map(|trust| Arc::new(UpstreamVerifier::new(trust, policy)));
        let verifier: Arc<dyn ServerCertVerifier> = match &session_verifier {
            Some(verifier) => verifier.clone(),
            None => Arc::new(Unverified),
        };
        let builder =
            ClientConfig::builder_with_provider(provider::restricted(tls.ciphers.as_deref(), None))
                .with_protocol_versions(&protocol_versions(tls.min_version, tls.max_version))?
                .dangerous()
                .with_custom_certificate_verifier(verifier);
        let mut config = match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(
                identity.certified.clone(),
            ))),
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = tls.sni;
        if !tls.resume {
            config.resumption = Resumption::disabled();
            session_verifier = None;
        }
        let context = Context { config: Arc::new(config), session_verifier };
        Ok(Self {
            context: Arc::new(ArcSwap::from_pointee(context)),
            server_name: tls.server_name.clone(),
            digest,
        })
    }

    /// Returns the config for a handshake at the time `now`.
    ///
    /// A resumed handshake verifies no certificate. So the whole session cache is replaced as soon
    /// as a certificate that any cached session was verified with has expired.
    fn config_at(&self, now: UnixTime) -> Arc<ClientConfig> {
        let context = self.context.load();
        match &context.session_verifier {
            Some(expired) if expired.first_expiry().has_passed(now) => {
                let verifier = Arc::new(expired.renewed());
                let mut config = ClientConfig::clone(&context.config);
                config.dangerous().set_certificate_verifier(verifier.clone());
                config.resumption = Resumption::default();
                let config = Arc::new(config);
                let renewed = Context { config: config.clone(), session_verifier: Some(verifier) };
                self.context.store(Arc::new(renewed));
                config
            }
            _ => context.config.clone(),
        }
    }

    /// Makes the handshake on `stream`. The server name is `server_name` from the config, or else
    /// the `host` that `endpoint` was resolved from, or else its IP address. The caller must apply
    /// a timeout.
    pub async fn connect(
        &self,
        stream: Stream,
        endpoint: &Endpoint,
        host: Option<&HostName>,
        alpn: Option<HttpVersion>,
    ) -> io::Result<Channel> {
        let configured = self.server_name.as_ref().map(|name| name.0.as_str());
        let name = match (configured.or(host.map(HostName::as_str)), endpoint) {
            (Some(name), _) => ServerName::try_from(name.trim_end_matches('.').to_owned())
                .map_err(io::Error::other)?,
            (None, Endpoint::Ip(address)) => address.ip().into(),
            // The config allows this case only without verification. rustls needs some name, and
            // it never sends an IP address in SNI.
            (None, Endpoint::Unix(_)) => config::UnixPath::AS_IP.ip().into(),
        };
        let alpn = alpn.map(|version| match version {
            HttpVersion::Http1 => b"http/1.1".to_vec(),
            HttpVersion::Http2 => b"h2".to_vec(),
        });
        TlsConnector::from(self.config_at(UnixTime::now()))
            .with_alpn(alpn.into_iter().collect())
            .connect(name, stream)
            .await
            .map(Channel::tls)
            .map_err(trust::with_readable_cause)
    }
}

impl PartialEq for Connector {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Hash for Connector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}
