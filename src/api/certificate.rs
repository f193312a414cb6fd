//! A certificate that the embedding program holds in memory.

use std::{fmt, sync::Arc};

use super::{Error, ErrorKind};
use crate::tls::Identity;

/// A certificate chain with its private key, for
/// [`ServerBuilder::certificates`](super::ServerBuilder::certificates). It is cheap to clone.
#[derive(Clone)]
pub struct Certificate(pub(super) Arc<Identity>);

impl Certificate {
    /// Parses a chain, with the server's certificate first, and its key, which must not be
    /// encrypted. If one text holds both, pass it twice.
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Config`] error if either is invalid, or if they do not belong
    /// together.
    pub fn from_pem(chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Self, Error> {
        let identity = Identity::from_pem(chain.as_ref(), key.as_ref());
        let to_error =
            |error| Error::new(ErrorKind::Config, format!("the chain or the key {error}"));
        Ok(Self(Arc::new(identity.map_err(to_error)?)))
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").field("names", &self.0.names).finish_non_exhaustive()
    }
}
