//! An X.509 certificate as AWS-LC holds it.

use std::ptr;

use aws_lc_sys::{X509, X509_check_host, X509_free, d2i_X509};

use super::{Owned, clear_errors};

pub struct Certificate(pub(super) Owned<X509>);

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Self> {
        // SAFETY: `X509_free` releases what `d2i_X509` returns.
        unsafe { Owned::decode(der, d2i_X509, X509_free) }.map(Self)
    }

    /// Returns whether the certificate is for `host`. As in OpenSSL, the common name counts if
    /// there is no subject alternative name.
    pub fn is_for_host(&self, host: &str) -> bool {
        // SAFETY: the certificate is valid, and the call reads `host.len()` bytes of the name.
        let result = unsafe {
            X509_check_host(self.0.get(), host.as_ptr().cast(), host.len(), 0, ptr::null_mut())
        };
        clear_errors();
        result == 1
    }
}
