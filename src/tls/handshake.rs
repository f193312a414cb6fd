//! The state of one handshake with a client.
//!
//! rustls calls back to choose a certificate, to verify the client and to store its session, but
//! does not say for which connection. So the state is in a task-local variable while rustls runs.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustls::{CommonState, HandshakeKind, pki_types::UnixTime};

use super::{context::ServerContext, identity::Identity, resumption::SessionOrigin};
use crate::session::{ClientVerify, HandshakeDetails, TlsInfo};

#[derive(Clone)]
pub struct Handshake(Arc<Mutex<State>>);

pub(super) struct State {
    pub now: UnixTime,
    pub origin: SessionOrigin,
    pub client_verify: ClientVerify,
    /// The certificates from paths with variables, which were read for this handshake, and the one
    /// that an embedding program has supplied for it.
    pub dynamic_certificates: Vec<Arc<Identity>>,
    /// This is `None` unless a variable reads the details.
    pub details: Option<Box<HandshakeDetails>>,
}

tokio::task_local! {
    static CURRENT: Handshake;
}

impl Handshake {
    pub fn new(context: &ServerContext, now: UnixTime) -> Self {
        Self(Arc::new(Mutex::new(State {
            now,
            origin: SessionOrigin::new(context, now),
            client_verify: ClientVerify::None,
            dynamic_certificates: Vec::new(),
            details: context.records_details.then(Box::default),
        })))
    }

    /// Runs `work`, which drives rustls, with this as the current handshake. Without one, no
    /// session is created or resumed, and no client certificate is accepted.
    pub fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), work)
    }

    /// Like [`Self::scope`], for work that does not wait.
    #[cfg(feature = "http3")]
    pub fn sync_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }

    /// Adds the certificates that were read from paths with variables. A file that does not exist
    /// is an error only if `context` has no certificate with a fixed path to fall back on.
    pub(super) fn add_certificates(
        &self,
        context: &ServerContext,
        loaded: Vec<io::Result<Arc<Identity>>>,
    ) -> io::Result<()> {
        for loaded in loaded {
            match loaded {
                Ok(identity) => self.state().dynamic_certificates.push(identity),
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && !context.certificates.is_empty() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns what the completed handshake has established. `tls` is rustls's side of it.
    pub fn finish(
        &self,
        context: &ServerContext,
        tls: &CommonState,
        server_name: Option<&str>,
    ) -> TlsInfo {
        let mut state = self.state();
        let is_resumed = tls.handshake_kind() == Some(HandshakeKind::Resumed);
        let client_chain = tls.peer_certificates().unwrap_or_default();
        // Only a session whose certificate has passed verification can be resumed.
        if is_resumed && !client_chain.is_empty() {
            state.client_verify = ClientVerify::Success;
        }
        let mut details = state.details.take();
        if let Some(details) = &mut details {
            details.session_id = state.origin.id;
        }
        TlsInfo {
            version: tls.protocol_version().map_or(0, u16::from),
            cipher: tls.negotiated_cipher_suite().and_then(|suite| suite.suite().as_str()),
            group: tls.negotiated_key_exchange_group().map(|group| group.name().into()),
            server_name: server_name.map(Vec::from),
            alpn: tls.alpn_protocol().map(Vec::from).into_iter().collect(),
            is_resumed,
            client_chain: client_chain.into(),
            client_verify: state.client_verify,
            client_rules: context.client_verifier.as_ref().map(|verifier| verifier.rules).into(),
            details,
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `access` with the state of the current handshake. Returns `None` if there is none.
    pub(super) fn with_current<T>(access: impl FnOnce(&mut State) -> T) -> Option<T> {
        CURRENT.try_with(|handshake| access(&mut handshake.state())).ok()
    }
}
