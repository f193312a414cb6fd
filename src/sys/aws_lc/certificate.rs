//! An X.509 certificate as AWS-LC holds it.

use std::{net::IpAddr, ptr};

use aws_lc_sys::{
    X509, X509_CHECK_FLAG_NEVER_CHECK_SUBJECT, X509_check_host, X509_check_ip, X509_free, d2i_X509,
};

use super::{Owned, clear_errors};

pub struct Certificate(pub(super) Owned<X509>);

/// Whether the common name counts in a certificate that has no DNS name.
#[derive(Clone, Copy)]
pub enum CommonName {
    Ignored,
    Fallback,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Self> {
        // SAFETY: `X509_free` releases what `d2i_X509` returns.
        unsafe { Owned::decode(der, d2i_X509, X509_free) }.map(Self)
    }

    /// Returns whether one of the certificate's DNS names matches `host`.
    pub fn is_for_host(&self, host: &str, common_name: CommonName) -> bool {
        let flags = match common_name {
            CommonName::Ignored => X509_CHECK_FLAG_NEVER_CHECK_SUBJECT.cast_unsigned(),
            CommonName::Fallback => 0,
        };
        // SAFETY: the certificate is valid, and the call reads `host.len()` bytes of the name.
        let result = unsafe {
            X509_check_host(self.0.get(), host.as_ptr().cast(), host.len(), flags, ptr::null_mut())
        };
        clear_errors();
        result == 1
    }

    pub fn is_for_ip(&self, ip: IpAddr) -> bool {
        let octets = match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        // SAFETY: the certificate is valid, and the call reads `octets.len()` bytes of the address.
        let result = unsafe { X509_check_ip(self.0.get(), octets.as_ptr(), octets.len(), 0) };
        clear_errors();
        result == 1
    }
}
