//! Obtains and renews certificates by ACME (RFC 8555), on the control thread.
//!
//! Each certificate has a task (`renewal`), which places an `order` when the `schedule` says so and
//! keeps the result in the `store`. A new certificate applies to the next handshake, with no
//! reload. Workers only answer the `challenges`.

mod challenges;
#[cfg(feature = "acme")]
mod client;
#[cfg(feature = "acme")]
mod issuer;
#[cfg_attr(not(feature = "acme"), path = "no_manager.rs")]
mod manager;
#[cfg(feature = "acme")]
mod order;
#[cfg(feature = "acme")]
mod renewal;
#[cfg(feature = "acme")]
mod schedule;
#[cfg(feature = "acme")]
mod store;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use challenges::HttpChallenges;
pub use manager::Manager;
#[cfg(all(feature = "acme", feature = "unstable"))]
pub use {
    client::check_response,
    issuer::StoredAccount,
    schedule::{DAY, FailureKind, Failures, renewal_time},
};

use crate::tls::{CertificateRequest, ManagedCertificate};

/// What the other threads see of ACME under one config.
#[derive(Clone, Default)]
pub struct View {
    pub certificates: Vec<Arc<Certificate>>,
    /// This is `None` unless a certificate uses HTTP-01.
    pub http_challenges: Option<Arc<HttpChallenges>>,
}

/// One certificate that the config asks for.
pub struct Certificate {
    pub request: CertificateRequest,
    pub current: Arc<ManagedCertificate>,
    progress: Mutex<Progress>,
}

/// How the ordering of a certificate is going.
#[derive(Clone, Default)]
pub struct Progress {
    /// When the next order is due, as a Unix time in seconds.
    pub next_order: i64,
    /// How many orders in a row have failed.
    pub failures: u32,
    /// Why the last order failed, or why its certificate could not be stored.
    pub error: Option<String>,
}

impl Certificate {
    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when the current certificate expires, as a Unix time in seconds.
    pub fn expires(&self) -> Option<i64> {
        self.current.identity.load().as_ref().map(|identity| identity.expires)
    }
}
