//! Private keys in all the encodings that OpenSSL writes, with or without a passphrase.

use std::{
    ffi::{CStr, c_int},
    mem::MaybeUninit,
    ptr,
};

use aws_lc_sys::{
    BIO, BIO_free, BIO_new_mem_buf, CBB_cleanup, CBB_data, CBB_init, CBB_len, EC_KEY_set_enc_flags,
    EVP_PKEY, EVP_PKEY_RSA_PSS, EVP_PKEY_free, EVP_PKEY_get0_EC_KEY, EVP_PKEY_get0_RSA,
    EVP_PKEY_id, EVP_marshal_private_key, PEM_read_bio_PrivateKey, X509_check_private_key,
    d2i_AutoPrivateKey, i2d_RSAPrivateKey,
};

use super::{Certificate, Owned, clear_errors, encode};

pub struct PrivateKey(Owned<EVP_PKEY>);

impl PrivateKey {
    /// Decodes a key in PKCS#8, PKCS#1 or SEC1 that is not encrypted.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        // SAFETY: `EVP_PKEY_free` releases what `d2i_AutoPrivateKey` returns.
        unsafe { Owned::decode(der, d2i_AutoPrivateKey, EVP_PKEY_free) }.map(Self)
    }

    /// Decrypts the first key in `pem`.
    pub fn decrypt(pem: &[u8], passphrase: &CStr) -> Option<Self> {
        let length = pem.len().try_into().ok()?;
        // SAFETY: the `BIO` borrows `pem`, and is dropped before this function returns.
        let input = unsafe { Owned::new(BIO_new_mem_buf(pem.as_ptr().cast(), length), free_bio) }?;
        let passphrase = passphrase.as_ptr().cast_mut().cast();
        // SAFETY: without a callback, the last argument is read as a C string, and not written.
        unsafe {
            let key = PEM_read_bio_PrivateKey(input.get(), ptr::null_mut(), None, passphrase);
            Owned::new(key, EVP_PKEY_free).map(Self)
        }
    }

    /// Returns whether `certificate` has the public half of this key.
    pub fn belongs_to(&self, certificate: &Certificate) -> bool {
        // SAFETY: both objects are valid.
        let result = unsafe { X509_check_private_key(certificate.0.get(), self.0.get()) };
        clear_errors();
        result == 1
    }

    /// Returns whether this is an RSA key that may only be used with PSS (RFC 4055).
    pub fn is_rsa_pss(&self) -> bool {
        // SAFETY: the key is valid.
        let kind: c_int = unsafe { EVP_PKEY_id(self.0.get()) };
        kind == EVP_PKEY_RSA_PSS
    }

    /// Returns the key in PKCS#1, or `None` if it is not an RSA key.
    pub fn to_pkcs1(&self) -> Option<Vec<u8>> {
        // SAFETY: the key is valid, and it owns the `RSA`, which is checked for null.
        unsafe {
            let rsa = EVP_PKEY_get0_RSA(self.0.get());
            encode(|buffer| if rsa.is_null() { 0 } else { i2d_RSAPrivateKey(rsa, buffer) })
        }
    }

    /// Returns the key in PKCS#8. An EC key gets its public half, even if it came without that.
    pub fn to_pkcs8(&self) -> Option<Vec<u8>> {
        // SAFETY: the key is valid, and it owns the `EC_KEY`, which is checked for null.
        unsafe {
            let ec = EVP_PKEY_get0_EC_KEY(self.0.get());
            if !ec.is_null() {
                EC_KEY_set_enc_flags(ec, 0);
            }
        }
        let mut builder = MaybeUninit::uninit();
        let builder = builder.as_mut_ptr();
        // SAFETY: `CBB_init` leaves the builder fit for `CBB_cleanup` even if it fails. The bytes
        // are copied before they are freed.
        let der = unsafe {
            let is_written =
                CBB_init(builder, 0) == 1 && EVP_marshal_private_key(builder, self.0.get()) == 1;
            let der = is_written
                .then(|| std::slice::from_raw_parts(CBB_data(builder), CBB_len(builder)).to_vec());
            CBB_cleanup(builder);
            der
        };
        clear_errors();
        der
    }
}

/// Calls `BIO_free`, without its result.
unsafe extern "C" fn free_bio(bio: *mut BIO) {
    // SAFETY: the caller owns the `BIO`.
    unsafe { BIO_free(bio) };
}
