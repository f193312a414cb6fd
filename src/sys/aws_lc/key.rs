//! Private keys in all the encodings that OpenSSL writes, with or without a passphrase.

use std::{
    ffi::{CStr, c_int, c_long},
    mem::MaybeUninit,
    ptr,
};

use aws_lc_sys::{
    BIO, BIO_free, BIO_new_mem_buf, CBB_cleanup, CBB_data, CBB_init, CBB_len, EVP_PKEY,
    EVP_PKEY_EC, EVP_PKEY_RSA_PSS, EVP_PKEY_free, EVP_PKEY_get0_RSA, EVP_PKEY_id,
    EVP_marshal_private_key, PEM_read_bio_PrivateKey, X509_check_private_key, d2i_AutoPrivateKey,
    d2i_PrivateKey, i2d_RSAPrivateKey,
};

use super::{Certificate, Owned, clear_errors, encode};

pub struct PrivateKey(Owned<EVP_PKEY>);

impl PrivateKey {
    /// Decodes a key in PKCS#8, PKCS#1 or SEC1 that is not encrypted.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        // SAFETY: `EVP_PKEY_free` releases what either function returns.
        let decode = |d2i| unsafe { Owned::decode(der, d2i, EVP_PKEY_free) };
        // The automatic decoder does not recognise an EC key without its public half.
        decode(d2i_AutoPrivateKey as _).or_else(|| decode(d2i_ec_key)).map(Self)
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

    pub fn to_pkcs8(&self) -> Option<Vec<u8>> {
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

/// Calls `d2i_PrivateKey` for an EC key.
unsafe extern "C" fn d2i_ec_key(
    key: *mut *mut EVP_PKEY,
    der: *mut *const u8,
    length: c_long,
) -> *mut EVP_PKEY {
    // SAFETY: the caller has the same obligations as for any `d2i_*` function.
    unsafe { d2i_PrivateKey(EVP_PKEY_EC, key, der, length) }
}
