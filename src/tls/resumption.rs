//! TLS session resumption by ticket and by session ID, across workers and across reloads.
//!
//! A resumed handshake does not verify the client's certificate, so two rules restrict it:
//!
//! - A session is bound to a [`Scope`], and is not resumed under any other.
//! - A session ends `session_timeout` after its original full handshake, or sooner if a certificate
//!   in the client's chain expires. We enforce this ourselves, because rustls ignores a session's
//!   age and issues new tickets at every resumption.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, PoisonError, Weak},
    time::Duration,
};

use rustls::{
    ServerConfig,
    pki_types::UnixTime,
    server::{
        NoServerSessionStorage, ProducesTickets, ServerSessionMemoryCache, StoresServerSessions,
    },
};

use super::{
    context::ServerContext,
    handshake::{Handshake, State},
    ticket_keys::Ticketer,
    trust::NotAfter,
};
use crate::config::{Bounded, ListenerTls};

/// What a TLS context needs to resume sessions.
pub struct Resumption {
    pub scope: Scope,
    pub ticketer: Ticketer,
}

/// A hash of a listener's address and of its rules for client certificates. It has the role of
/// OpenSSL's session ID context.
pub type Scope = [u8; 32];

/// Sets up session tickets and the session cache in `config`, as far as `tls` allows them.
pub fn enable(config: &mut ServerConfig, resumption: Resumption, tls: &ListenerTls) {
    let Resumption { scope, ticketer } = resumption;
    let timeout = tls.session_timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0).as_secs();
    let cache_size = tls.session_cache.map_or(DEFAULT_CACHE_SIZE, Bounded::get);
    config.session_storage = Arc::new(NoServerSessionStorage {});
    if timeout == 0 {
        return;
    }
    if tls.session_tickets != Some(false) {
        config.ticketer = Arc::new(Scoped { scope, timeout, inner: ticketer });
    }
    if cache_size > 0 {
        config.session_storage = Arc::new(Scoped { scope, timeout, inner: cache(cache_size) });
    }
}

/// What a resumed session inherits from its full handshake.
#[derive(Clone, Copy)]
pub struct SessionOrigin {
    /// The time of the full handshake, as a Unix time in seconds.
    began: u64,
    not_after: NotAfter,
    /// The value of `$tls_session_id`, or zeros if no variable needs it.
    pub id: [u8; 32],
}

impl SessionOrigin {
    pub fn new(context: &ServerContext, now: UnixTime) -> Self {
        // A client that has left out a required certificate should be asked again next time.
        let verifier = context.client_verifier.as_ref();
        let requires_certificate = verifier.is_some_and(|verifier| verifier.requires_certificate());
        Self {
            began: now.as_secs(),
            not_after: if requires_certificate { NotAfter::PASSED } else { NotAfter::NEVER },
            id: if context.records_details { rand::random() } else { [0; 32] },
        }
    }

    /// Records that the client's chain was verified at `now`, and when it expires.
    pub fn restart(&mut self, now: UnixTime, not_after: NotAfter) {
        self.began = now.as_secs();
        self.not_after = not_after;
    }
}

/// Prefixes an encoded session with the [`SessionOrigin`] of the current handshake.
fn prepend_origin(session: &[u8]) -> Option<Vec<u8>> {
    let SessionOrigin { began, not_after, id } = Handshake::with_current(|state| state.origin)?;
    Some([&began.to_be_bytes()[..], &not_after.0.to_be_bytes(), &id, session].concat())
}

/// Returns the session cache of this size. Listeners with the same `session_cache` share one cache,
/// so it survives a reload.
fn cache(size: u32) -> Arc<ServerSessionMemoryCache> {
    static BY_SIZE: LazyLock<Mutex<HashMap<u32, Weak<ServerSessionMemoryCache>>>> =
        LazyLock::new(Mutex::default);
    let mut caches = BY_SIZE.lock().unwrap_or_else(PoisonError::into_inner);
    caches.retain(|_, cache| cache.strong_count() > 0);
    if let Some(cache) = caches.get(&size).and_then(Weak::upgrade) {
        return cache;
    }
    let cache = ServerSessionMemoryCache::new(size as usize);
    caches.insert(size, Arc::downgrade(&cache));
    cache
}

/// Wraps the shared ticket keys or a shared cache, and applies one listener's scope and timeout.
#[derive(Debug)]
struct Scoped<T> {
    scope: Scope,
    /// The listener's `session_timeout`, in seconds.
    timeout: u64,
    inner: T,
}

impl<T> Scoped<T> {
    fn prepend_scope(&self, bytes: &[u8]) -> Vec<u8> {
        [&self.scope, bytes].concat()
    }

    /// Undoes [`prepend_origin`], and passes the origin on to the current handshake. Returns `None`
    /// if the session has expired.
    fn strip_origin_if_valid(&self, stored: &[u8]) -> Option<Vec<u8>> {
        let (&began, rest) = stored.split_first_chunk()?;
        let (&not_after, rest) = rest.split_first_chunk()?;
        let (&id, session) = rest.split_first_chunk()?;
        let origin = SessionOrigin {
            began: u64::from_be_bytes(began),
            not_after: NotAfter(i64::from_be_bytes(not_after)),
            id,
        };
        let resume = |handshake: &mut State| {
            let age = handshake.now.as_secs().saturating_sub(origin.began);
            if age >= self.timeout || origin.not_after.has_passed(handshake.now) {
                return None;
            }
            handshake.origin = origin;
            Some(session.to_vec())
        };
        Handshake::with_current(resume)?
    }
}

impl ProducesTickets for Scoped<Ticketer> {
    fn enabled(&self) -> bool {
        self.inner.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.inner.lifetime().min(self.timeout.try_into().unwrap_or(u32::MAX))
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.inner.encrypt(&self.prepend_scope(&prepend_origin(session)?))
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.strip_origin_if_valid(self.inner.decrypt(ticket)?.strip_prefix(&self.scope)?)
    }
}

impl StoresServerSessions for Scoped<Arc<ServerSessionMemoryCache>> {
    fn put(&self, key: Vec<u8>, value: Vec<u8>) -> bool {
        value.len() <= LARGEST_CACHED_SESSION
            && prepend_origin(&value)
                .is_some_and(|value| self.inner.put(self.prepend_scope(&key), value))
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.strip_origin_if_valid(&self.inner.get(&self.prepend_scope(key))?)
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.strip_origin_if_valid(&self.inner.take(&self.prepend_scope(key))?)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

/// A ticket can be decrypted for at most two rotation periods of six hours, so a longer default
/// would gain little.
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(12);

/// The number of cached sessions. While tickets are on, only the few TLS 1.2 clients that do not
/// support them need the cache.
const DEFAULT_CACHE_SIZE: u32 = 4096;

/// Bounds the memory of a cache entry, which includes the chain that the client has sent. This has
/// room for several RSA certificates.
const LARGEST_CACHED_SESSION: usize = 8 << 10;

#[cfg(test)]
mod tests {
    use rustls::{
        ClientConfig,
        HandshakeKind::{Full, Resumed},
        client::{Resumption, Tls12Resumption},
        version::{TLS12, TLS13},
    };
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;
    use crate::{
        config::Listener,
        tls::{
            certificates::CertificateResolver, context::ContextParts, identity::Identity,
            pem::Passphrases, provider::PROVIDER, verify::Unverified,
        },
    };

    fn context() -> ServerContext {
        let pair = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let (cert, key) = (pair.cert.pem(), pair.signing_key.serialize_pem());
        let identity =
            Identity::from_files(cert.as_bytes(), key.as_bytes(), &Passphrases::default());
        let parts = ContextParts {
            certificates: CertificateResolver::new(vec![identity.unwrap().into()], None),
            dynamic_certificates: None,
            client_verifier: None,
            resumption: super::Resumption { scope: [0; 32], ticketer: Ticketer::Rotating },
            records_details: false,
        };
        ServerContext::new(&Listener::default(), &ListenerTls::default(), parts).unwrap()
    }

    #[tokio::test]
    async fn a_session_ends_twelve_hours_after_its_full_handshake_however_often_it_is_resumed() {
        use Tls12Resumption::{SessionIdOnly, SessionIdOrTickets};
        let context = context();
        let acceptor = TlsAcceptor::from(context.config.clone());
        for (version, mechanism) in
            [(&TLS13, SessionIdOrTickets), (&TLS12, SessionIdOrTickets), (&TLS12, SessionIdOnly)]
        {
            let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
            let builder = builder.with_protocol_versions(&[version]).unwrap().dangerous();
            let mut config = builder
                .with_custom_certificate_verifier(Arc::new(Unverified))
                .with_no_client_auth();
            config.resumption = Resumption::default().tls12_resumption(mechanism);
            let connector = TlsConnector::from(Arc::new(config));

            for (hour, kind) in [(0, Full), (5, Resumed), (11, Resumed), (12, Full), (13, Resumed)]
            {
                let (client_end, server_end) = tokio::io::duplex(16 << 10);
                let now = UnixTime::since_unix_epoch(Duration::from_hours(hour));
                let connecting = connector.connect("a".try_into().unwrap(), client_end);
                let (mut client, mut server) = tokio::try_join!(
                    connecting,
                    Handshake::new(&context, now).scope(acceptor.accept(server_end))
                )
                .unwrap();
                // A client processes its tickets only when it reads.
                server.write_u8(0).await.unwrap();
                client.read_u8().await.unwrap();
                let found = server.get_ref().1.handshake_kind();
                assert_eq!(found, Some(kind), "{version:?}, {mechanism:?}, hour {hour}");
            }
        }
    }
}
