//! Speaking TLS to an upstream.

use std::{
    hash::{Hash, Hasher},
    io,
    sync::Arc,
};

use rustls::{
    ClientConfig, client::danger::ServerCertVerifier, pki_types::ServerName, sign::SingleCertAndKey,
};
use tokio_rustls::TlsConnector;

use super::{PROVIDER, pem::Identity};
use crate::{
    config::{self, Endpoint, HostName, HttpVersion},
    net::{channel::Channel, stream::Stream},
};

/// Two are equal if they were made from the same settings and the same files' content.
#[derive(Clone)]
pub struct Connector {
    rustls: TlsConnector,
    server_name: Option<config::ServerName>,
    digest: [u8; 32],
}

impl Connector {
    pub(super) fn new(
        verifier: Arc<dyn ServerCertVerifier>,
        identity: Option<&Identity>,
        tls: &config::UpstreamTls,
        digest: [u8; 32],
    ) -> Result<Self, rustls::Error> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?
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
            config.resumption = rustls::client::Resumption::disabled();
        }
        Ok(Self { rustls: Arc::new(config).into(), server_name: tls.server_name.clone(), digest })
    }

    /// `host` is the name that `endpoint` was found under. The caller bounds the time that this takes.
    pub async fn connect(
        &self,
        stream: Stream,
        (endpoint, host): (&Endpoint, Option<&HostName>),
        speaking: Option<HttpVersion>,
    ) -> io::Result<Channel> {
        let written =
            self.server_name.as_ref().map(|name| name.0.as_str()).or(host.map(HostName::as_str));
        let name = match (written, endpoint) {
            (Some(name), _) => ServerName::try_from(name.trim_end_matches('.').to_owned())
                .map_err(io::Error::other)?,
            (None, Endpoint::Ip(address)) => address.ip().into(),
            // Only where nothing is verified. An address is never sent as a server name.
            (None, Endpoint::Unix(_)) => config::UnixPath::AS_IP.ip().into(),
        };
        let alpn = speaking.map(|version| match version {
            HttpVersion::Http1 => b"http/1.1".to_vec(),
            HttpVersion::Http2 => b"h2".to_vec(),
        });
        self.rustls
            .with_alpn(alpn.into_iter().collect())
            .connect(name, stream)
            .await
            .map(Channel::secure)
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
