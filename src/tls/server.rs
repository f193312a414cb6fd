//! TLS termination: chooses a site's TLS context by the server name (SNI), and makes the handshake.

use std::{io, net::IpAddr, sync::Arc};

use rustls::{
    ServerConfig,
    pki_types::UnixTime,
    server::{Acceptor, ClientHello},
};
use tokio::io::AsyncWriteExt;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};

use super::{
    client_auth::ClientRefusal,
    context::ServerContext,
    dynamic::CertificatePaths,
    handshake::Handshake,
    identity::Identity,
    managed::{ACME_TLS_ALPN, CertificateSlot},
    trust,
};
use crate::{
    config::{DynamicCert, Pattern, SiteTable},
    net::{channel::Channel, stream::Stream},
    runtime::{BlockingPool, catch_panic_sync},
    session::TlsInfo,
};

/// Terminates TLS for one listener.
#[derive(Clone)]
pub struct Terminator {
    contexts: Arc<Contexts>,
    supplier: Option<CertificateSupplier>,
}

/// The function with which an embedding program chooses a certificate for a server name.
pub type CertificateSupplier = Arc<dyn Fn(Option<&str>) -> Option<Arc<Identity>> + Send + Sync>;

/// The TLS contexts of one listener. Sites with the same settings share one.
pub(super) struct Contexts {
    /// The context for the handshakes and requests that match no site.
    pub fallback: Arc<ServerContext>,
    /// The context of each site, in the order of the config.
    pub by_site: Vec<Arc<ServerContext>>,
    pub site_table: SiteTable,
    /// The ACME certificates of all the contexts.
    pub managed: Vec<CertificateSlot>,
    pub verifies_clients: bool,
}

/// A handshake whose `ClientHello` has been read, and whose context has been chosen.
pub struct PendingHandshake<'a> {
    start: StartHandshake<Stream>,
    context: &'a ServerContext,
    handshake: Handshake,
}

impl Terminator {
    pub(super) fn new(contexts: Contexts) -> Self {
        Self { contexts: Arc::new(contexts), supplier: None }
    }

    pub(super) fn with_supplier(&self, supplier: Option<CertificateSupplier>) -> Self {
        Self { contexts: self.contexts.clone(), supplier }
    }

    /// Begins a handshake in `context`, with the certificate that is supplied for `server_name`.
    pub(super) fn begin_handshake(
        &self,
        context: &ServerContext,
        server_name: Option<&str>,
    ) -> Handshake {
        let handshake = Handshake::new(context, UnixTime::now());
        if let Some(supplier) = self.supplier.as_ref().filter(|_| context.is_supplied) {
            let supplied = catch_panic_sync(|| supplier(server_name)).flatten();
            handshake.state().dynamic_certificates.extend(supplied);
        }
        handshake
    }

    /// Returns the context for a handshake on the address `local`, or `None` if the handshake is
    /// to be refused.
    pub fn select(&self, server_name: Option<&str>, local: IpAddr) -> Option<&Arc<ServerContext>> {
        let context = self.context_for(server_name.unwrap_or_default().as_bytes(), local);
        if context.rejects_handshakes { None } else { Some(context) }
    }

    /// Reads the `ClientHello`. Returns `None` if the client was a certificate authority, which has
    /// got the answer to its challenge. The caller must apply a timeout.
    pub async fn read_hello(
        &self,
        stream: Stream,
        local: IpAddr,
    ) -> io::Result<Option<PendingHandshake<'_>>> {
        let mut start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let hello = start.client_hello();
        if let Some(config) = self.acme_challenge(&hello) {
            start.into_stream(Arc::new(config)).await?.shutdown().await?;
            return Ok(None);
        }
        let Some(context) = self.select(hello.server_name(), local) else {
            let message = match hello.server_name() {
                Some(name) => format!("no site accepts the server name {name}"),
                None => "no site accepts a client that sends no server name".to_owned(),
            };
            start.io.write_all(&UNRECOGNIZED_NAME_ALERT).await?;
            return Err(io::Error::other(message));
        };
        let handshake = self.begin_handshake(context, hello.server_name());
        Ok(Some(PendingHandshake { start, context, handshake }))
    }

    /// Checks that the client of a request meets the rules for client certificates of the site
    /// that the request's host belongs to. `site` is that site's index.
    #[inline]
    pub fn check_client(
        &self,
        site: Option<usize>,
        tls: Option<&TlsInfo>,
        local: IpAddr,
    ) -> Result<(), ClientRefusal> {
        if !self.contexts.verifies_clients {
            return Ok(());
        }
        let Some(verifier) = &self.context_of(site).client_verifier else { return Ok(()) };
        // A connection has no TLS if it was opened before a reload added that to its listener.
        let tls = tls.ok_or(ClientRefusal::Misdirected)?;
        if tls.client_rules.get() != Some(verifier.rules) {
            // Either the handshake was for another site, or a reload has changed the rules since.
            if let Some(name) = &tls.server_name {
                let named = self.context_for(name, local).client_verifier.as_ref();
                if named.map(|other| other.rules) != Some(verifier.rules) {
                    return Err(ClientRefusal::Misdirected);
                }
            }
            verifier.verify_again(tls)?;
        }
        verifier.admit(tls.client_verify)
    }

    fn context_for(&self, server_name: &[u8], local: IpAddr) -> &Arc<ServerContext> {
        let matches = |regex: &Pattern, name: &[u8]| matches!(regex.find(name), Ok(Some(_)));
        self.context_of(self.contexts.site_table.find(server_name, local, matches))
    }

    fn context_of(&self, site: Option<usize>) -> &Arc<ServerContext> {
        site.and_then(|index| self.contexts.by_site.get(index)).unwrap_or(&self.contexts.fallback)
    }

    /// Returns the config that answers a TLS-ALPN-01 challenge, if `hello` asks for one of ours.
    fn acme_challenge(&self, hello: &ClientHello<'_>) -> Option<ServerConfig> {
        if self.contexts.managed.is_empty() || !hello.alpn()?.eq([ACME_TLS_ALPN]) {
            return None;
        }
        let name = hello.server_name()?;
        self.contexts.managed.iter().find_map(|slot| slot.load().as_ref()?.challenge_config(name))
    }
}

impl<'a> PendingHandshake<'a> {
    pub fn server_name(&self) -> Option<String> {
        self.start.client_hello().server_name().map(str::to_owned)
    }

    /// Returns the certificates whose paths the caller has to render for [`Self::load`].
    pub fn dynamic_certificates(&self) -> &'a [DynamicCert] {
        self.context.dynamic_certificates.as_ref().map_or(&[], |dynamic| &dynamic.templates)
    }

    /// Reads these certificates for the handshake.
    pub async fn load(&self, paths: Vec<CertificatePaths>) -> io::Result<()> {
        let Some(dynamic) = self.context.dynamic_certificates.clone() else { return Ok(()) };
        let load = move || paths.iter().map(|paths| dynamic.load(paths)).collect::<Vec<_>>();
        self.handshake.add_certificates(self.context, BlockingPool::Disk.run(load).await?)
    }

    pub async fn complete(self) -> io::Result<(Channel, TlsInfo)> {
        let Self { start, context, handshake } = self;
        // rustls handles the `ClientHello` as soon as it has a config, so that is in the scope too.
        let accept = async { start.into_stream(context.config.clone()).await };
        let stream = match handshake.scope(accept).await {
            Ok(stream) => stream,
            Err(_) if context.certificates.awaits_acme() => {
                return Err(io::Error::other("the certificate from ACME has not been issued yet"));
            }
            Err(error) => return Err(trust::with_readable_cause(error)),
        };
        let (_, tls) = stream.get_ref();
        let info = handshake.finish(context, tls, tls.server_name());
        Ok((Channel::tls(stream), info))
    }
}

/// A TLS record with the fatal alert `unrecognized_name` (RFC 6066, section 3).
const UNRECOGNIZED_NAME_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
