//! Session tickets and session IDs that hold on every worker and through every reload.
//!
//! A resumed session skips the check of the client's certificate. So each is bound to its listener's
//! address and rules for clients, and is worthless under any others. It also ends some hours after the
//! full handshake that it goes back to. rustls looks at no session's age, and answers a ticket with new ones.

use std::{
    cell::Cell,
    sync::{Arc, LazyLock},
};

use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::Ticketer,
    pki_types::UnixTime,
    server::{ProducesTickets, ServerSessionMemoryCache, StoresServerSessions},
};

/// A digest of where, and under what rules, a session was made.
pub type Scope = [u8; 32];

pub fn enable(config: &mut ServerConfig, scope: Scope) -> Result<(), rustls::Error> {
    config.ticketer = Arc::new(Scoped(scope, TICKETS.clone()?));
    config.session_storage = Arc::new(Scoped(scope, SESSIONS.clone()));
    Ok(())
}

/// Only a `handshake` that runs in here can make or resume a session.
pub fn at<F: Future>(now: UnixTime, handshake: F) -> impl Future<Output = F::Output> {
    DATES.scope(Dates { now: now.as_secs(), began: now.as_secs().into() }, handshake)
}

/// In seconds since 1970.
struct Dates {
    now: u64,
    /// When the session had its full handshake.
    began: Cell<u64>,
}

tokio::task_local! {
    /// rustls gives us no other way to tell which ticket a new one follows.
    static DATES: Dates;
}

fn dated(session: &[u8]) -> Option<Vec<u8>> {
    DATES.try_with(|dates| [&dates.began.get().to_be_bytes(), session].concat()).ok()
}

/// Undoes [`dated`], unless the session is too old.
fn if_fresh(dated: &[u8]) -> Option<Vec<u8>> {
    let (&began, session) = dated.split_first_chunk()?;
    let began = u64::from_be_bytes(began);
    let resume = |dates: &Dates| {
        (dates.now.saturating_sub(began) < LIFETIME).then(|| {
            dates.began.set(began);
            session.to_vec()
        })
    };
    DATES.try_with(resume).ok()?
}

/// It changes its key every six hours, if it is used.
static TICKETS: LazyLock<Result<Arc<dyn ProducesTickets>, rustls::Error>> =
    LazyLock::new(Ticketer::new);

/// Only for TLS 1.2 clients that take no tickets.
static SESSIONS: LazyLock<Arc<ServerSessionMemoryCache>> =
    LazyLock::new(|| ServerSessionMemoryCache::new(4096));

#[derive(Debug)]
struct Scoped<T>(Scope, T);

impl<T> Scoped<T> {
    fn mark(&self, bytes: &[u8]) -> Vec<u8> {
        [&self.0, bytes].concat()
    }
}

impl ProducesTickets for Scoped<Arc<dyn ProducesTickets>> {
    fn enabled(&self) -> bool {
        self.1.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.1.lifetime()
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.1.encrypt(&self.mark(&dated(plain)?))
    }

    fn decrypt(&self, cipher: &[u8]) -> Option<Vec<u8>> {
        if_fresh(self.1.decrypt(cipher)?.strip_prefix(&self.0)?)
    }
}

impl StoresServerSessions for Scoped<Arc<ServerSessionMemoryCache>> {
    fn put(&self, key: Vec<u8>, value: Vec<u8>) -> bool {
        dated(&value).is_some_and(|value| self.1.put(self.mark(&key), value))
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        if_fresh(&self.1.get(&self.mark(key))?)
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        if_fresh(&self.1.take(&self.mark(key))?)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

/// In seconds. It is what rustls tells clients of a ticket.
const LIFETIME: u64 = 12 * 60 * 60;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::{
        ClientConfig,
        HandshakeKind::{Full, Resumed},
        client::{Resumption, Tls12Resumption},
        version::{TLS12, TLS13},
    };
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;
    use crate::net::tls::{PROVIDER, verify::Unverified};

    fn acceptor() -> TlsAcceptor {
        let pair = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
        let key = pair.signing_key.serialize_der().try_into().unwrap();
        let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder.with_single_cert(vec![pair.cert.der().clone()], key).unwrap();
        enable(&mut config, [0; 32]).unwrap();
        Arc::new(config).into()
    }

    #[tokio::test]
    async fn a_session_ends_twelve_hours_after_its_full_handshake_however_often_it_is_resumed() {
        use Tls12Resumption::{SessionIdOnly, SessionIdOrTickets};
        let acceptor = acceptor();
        for (version, means) in
            [(&TLS13, SessionIdOrTickets), (&TLS12, SessionIdOrTickets), (&TLS12, SessionIdOnly)]
        {
            let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
            let builder = builder.with_protocol_versions(&[version]).unwrap().dangerous();
            let mut config = builder
                .with_custom_certificate_verifier(Arc::new(Unverified))
                .with_no_client_auth();
            config.resumption = Resumption::default().tls12_resumption(means);
            let connector = TlsConnector::from(Arc::new(config));

            for (hour, kind) in [(0, Full), (5, Resumed), (11, Resumed), (12, Full), (13, Resumed)]
            {
                let (near, far) = tokio::io::duplex(16 << 10);
                let now = UnixTime::since_unix_epoch(Duration::from_hours(hour));
                let connecting = connector.connect("a".try_into().unwrap(), near);
                let (mut client, mut server) =
                    tokio::try_join!(connecting, at(now, acceptor.accept(far))).unwrap();
                // A client takes its tickets in as it reads.
                server.write_u8(0).await.unwrap();
                client.read_u8().await.unwrap();
                let found = server.get_ref().1.handshake_kind();
                assert_eq!(found, Some(kind), "{version:?}, {means:?}, hour {hour}");
            }
        }
    }
}
