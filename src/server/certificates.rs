//! The status of the certificates that ACME manages.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::acme;

/// The status of one certificate that is obtained by ACME.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CertificateStatus {
    /// The host names and IP addresses that it is for.
    pub hosts: Vec<String>,
    /// The name of its `[acme.NAME]` table.
    pub issuer: String,
    /// Whether there is a certificate to serve.
    pub state: CertificateState,
    /// When it expires, in the form of RFC 3339. `None` until it has been issued.
    pub expires: Option<String>,
    /// When the next order is due, in the form of RFC 3339.
    pub next_order: String,
    /// Why the last order failed, or why the certificate could not be stored.
    pub error: Option<String>,
}

/// Whether there is a certificate to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CertificateState {
    /// It has not been issued yet.
    Pending,
    /// It is valid, and nothing has failed.
    Valid,
    /// It is valid, but it could not be renewed or stored.
    Failing,
    /// It has expired, and is still served.
    Expired,
}

impl CertificateStatus {
    pub(super) fn of(certificate: &acme::Certificate) -> Self {
        let progress = certificate.progress().clone();
        let expires = certificate.expires();
        let now = Timestamp::now().as_second();
        let state = match expires {
            None => CertificateState::Pending,
            Some(expires) if expires < now => CertificateState::Expired,
            Some(_) if progress.error.is_some() => CertificateState::Failing,
            Some(_) => CertificateState::Valid,
        };
        let format =
            |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX).to_string();
        Self {
            hosts: certificate.request.hosts.clone(),
            issuer: certificate.request.issuer.to_string(),
            state,
            expires: expires.map(format),
            next_order: format(progress.next_order.max(now)),
            error: progress.error,
        }
    }
}

impl fmt::Display for CertificateState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
