//! Builds and verifies a certification path with `X509_verify_cert`.

use std::ffi::{CStr, c_int, c_ulong};

use aws_lc_sys as ffi;

use super::{Certificate, Owned, clear_errors, encode};

/// Trust anchors, and the revocation lists that apply to the paths below them.
#[derive(Debug)]
pub struct CertificateStore {
    store: Owned<ffi::X509_STORE>,
    has_revocation_lists: bool,
}

// SAFETY: AWS-LC locks a store while it searches it, and counts its references atomically.
unsafe impl Send for CertificateStore {}
// SAFETY: as above. The store is changed only through `&mut self`.
unsafe impl Sync for CertificateStore {}

/// The side of the handshake that presents a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Client,
    Server,
}

#[derive(Clone, Copy)]
pub struct VerifyOptions {
    pub purpose: Purpose,
    /// The maximum number of intermediate certificates.
    pub depth: u32,
    /// Whether a CA's `policyConstraints` are enforced.
    pub checks_policies: bool,
    /// A Unix time in seconds.
    pub now: i64,
}

/// The path that the verifier has built. It is valid only if there are no errors.
pub struct VerifiedChain {
    /// The certificates in DER, from the leaf upwards.
    pub certificates: Vec<Vec<u8>>,
    /// Each error, with the index of the certificate that has it.
    pub errors: Vec<(usize, VerifyError)>,
}

/// One of OpenSSL's `X509_V_ERR_*` codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerifyError(c_int);

impl CertificateStore {
    pub fn new() -> Option<Self> {
        // SAFETY: `X509_STORE_free` releases a new store.
        let store = unsafe { Owned::new(ffi::X509_STORE_new(), ffi::X509_STORE_free) }?;
        Some(Self { store, has_revocation_lists: false })
    }

    /// Lets a path end at this certificate, even if it is not self-signed.
    pub fn add_anchor(&mut self, anchor: &Certificate) {
        // SAFETY: both objects are valid, and the store takes a reference of its own.
        unsafe { ffi::X509_STORE_add_cert(self.store.get(), anchor.0.get()) };
        clear_errors();
    }

    /// Adds a revocation list, and returns whether it could be decoded. From then on, every
    /// certificate of a path needs a list from its issuer.
    pub fn add_revocation_list(&mut self, der: &[u8]) -> bool {
        self.has_revocation_lists = true;
        // SAFETY: `X509_CRL_free` releases what `d2i_X509_CRL` returns.
        let list = unsafe { Owned::decode(der, ffi::d2i_X509_CRL, ffi::X509_CRL_free) };
        // SAFETY: both objects are valid, and the store takes a reference of its own.
        list.is_some_and(
            |list| unsafe { ffi::X509_STORE_add_crl(self.store.get(), list.get()) } == 1,
        )
    }

    /// Builds a path from `leaf` through some of the `intermediates` to an anchor. Returns `None`
    /// if the verifier itself fails.
    pub fn verify(
        &self,
        leaf: &Certificate,
        intermediates: &[Certificate],
        VerifyOptions { purpose, depth, checks_policies, now }: VerifyOptions,
    ) -> Option<VerifiedChain> {
        let purpose = match purpose {
            Purpose::Client => ffi::X509_PURPOSE_SSL_CLIENT,
            Purpose::Server => ffi::X509_PURPOSE_SSL_SERVER,
        };
        let mut flags = ffi::X509_V_FLAG_PARTIAL_CHAIN | ffi::X509_V_FLAG_TRUSTED_FIRST;
        if self.has_revocation_lists {
            flags |= ffi::X509_V_FLAG_CRL_CHECK | ffi::X509_V_FLAG_CRL_CHECK_ALL;
        }
        if checks_policies {
            flags |= ffi::X509_V_FLAG_POLICY_CHECK;
        }
        let mut errors: Vec<(usize, VerifyError)> = Vec::new();
        let untrusted = borrowed_stack(intermediates)?;
        // SAFETY: `X509_STORE_CTX_free` releases a new context.
        let owned = unsafe { Owned::new(ffi::X509_STORE_CTX_new(), ffi::X509_STORE_CTX_free) }?;
        let context = owned.get();
        // SAFETY: the context borrows the store, the certificates, the stack and `errors`. All of
        // them outlive its last use, and `errors` is not touched until the verifier has returned.
        let certificates = unsafe {
            let (store, untrusted) = (self.store.get(), untrusted.get().cast());
            if ffi::X509_STORE_CTX_init(context, store, leaf.0.get(), untrusted) != 1
                || ffi::X509_STORE_CTX_set_purpose(context, purpose) != 1
                || ffi::X509_STORE_CTX_set_ex_data(context, APP_DATA, (&raw mut errors).cast()) != 1
            {
                return None;
            }
            ffi::X509_STORE_CTX_set_flags(context, c_ulong::try_from(flags).ok()?);
            ffi::X509_STORE_CTX_set_depth(context, depth.try_into().ok()?);
            ffi::X509_STORE_CTX_set_time_posix(context, 0, now);
            ffi::X509_STORE_CTX_set_verify_cb(context, Some(record_error));
            if ffi::X509_verify_cert(context) != 1 {
                errors.push((0, VerifyError(ffi::X509_STORE_CTX_get_error(context))));
            }
            let chain = ffi::X509_STORE_CTX_get0_chain(context).cast();
            let certificate = |index| ffi::OPENSSL_sk_value(chain, index).cast();
            (0..ffi::OPENSSL_sk_num(chain))
                .map(|index| encode(|buffer| ffi::i2d_X509(certificate(index), buffer)))
                .collect::<Option<_>>()
        };
        clear_errors();
        Some(VerifiedChain { certificates: certificates?, errors })
    }
}

impl VerifyError {
    pub const EXPIRED: Self = Self(ffi::X509_V_ERR_CERT_HAS_EXPIRED);
    pub const REVOKED: Self = Self(ffi::X509_V_ERR_CERT_REVOKED);

    /// Returns whether the error says that there is no usable CRL for a certificate.
    pub fn is_about_crl(self) -> bool {
        matches!(
            self.0,
            ffi::X509_V_ERR_UNABLE_TO_GET_CRL
                | ffi::X509_V_ERR_UNABLE_TO_GET_CRL_ISSUER
                | ffi::X509_V_ERR_CRL_SIGNATURE_FAILURE
                | ffi::X509_V_ERR_CRL_NOT_YET_VALID
                | ffi::X509_V_ERR_CRL_HAS_EXPIRED
                | ffi::X509_V_ERR_KEYUSAGE_NO_CRL_SIGN
        )
    }

    /// Returns whether the error says only that the path reaches no trust anchor.
    pub fn is_unknown_issuer(self) -> bool {
        matches!(
            self.0,
            ffi::X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT
                | ffi::X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN
                | ffi::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY
                | ffi::X509_V_ERR_CERT_UNTRUSTED
                | ffi::X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE
        )
    }

    /// Returns the text that OpenSSL has for the error, such as `certificate has expired`.
    pub fn message(self) -> &'static str {
        // SAFETY: the function returns a static string for any code.
        let text = unsafe { CStr::from_ptr(ffi::X509_verify_cert_error_string(self.0.into())) };
        text.to_str().unwrap_or_default()
    }
}

/// Returns a stack that points to `certificates`, but does not own them.
fn borrowed_stack(certificates: &[Certificate]) -> Option<Owned<ffi::OPENSSL_STACK>> {
    // SAFETY: `OPENSSL_sk_free` releases a new stack, and leaves its elements alone.
    let stack = unsafe { Owned::new(ffi::OPENSSL_sk_new_null(), ffi::OPENSSL_sk_free) }?;
    for certificate in certificates {
        // SAFETY: the stack is valid, and only stores the pointer.
        if unsafe { ffi::OPENSSL_sk_push(stack.get(), certificate.0.get().cast()) } == 0 {
            return None;
        }
    }
    Some(stack)
}

/// Records an error and lets the verifier go on, so that the first error cannot hide a worse one.
unsafe extern "C" fn record_error(is_ok: c_int, context: *mut ffi::X509_STORE_CTX) -> c_int {
    if is_ok == 0 {
        // SAFETY: the verifier passes its own context, in which `verify` has stored the list.
        unsafe {
            let errors = ffi::X509_STORE_CTX_get_ex_data(context, APP_DATA);
            let index = ffi::X509_STORE_CTX_get_error_depth(context).try_into().unwrap_or(0);
            let error = VerifyError(ffi::X509_STORE_CTX_get_error(context));
            (*errors.cast::<Vec<(usize, VerifyError)>>()).push((index, error));
        }
    }
    1
}

/// The slot of a context's extra data that is reserved for the application.
const APP_DATA: c_int = 0;
