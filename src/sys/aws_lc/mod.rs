//! The parts of AWS-LC that its Rust crate does not wrap: the verifier of certificate chains, and
//! the parser of private keys. They read the files that OpenSSL reads.

mod certificate;
mod key;
mod store;

use std::{
    ffi::{c_int, c_long},
    ptr::{self, NonNull},
};

use aws_lc_sys::{ERR_clear_error, OPENSSL_free};
pub use certificate::{Certificate, CommonName};
pub use key::PrivateKey;
pub use store::{CertificateStore, Purpose, VerifyError, VerifyOptions};

/// Owns an object of AWS-LC, and frees it when dropped.
#[derive(Debug)]
struct Owned<T> {
    pointer: NonNull<T>,
    free: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// Takes the result of a function that returns null on failure.
    ///
    /// # Safety
    ///
    /// `pointer` must be null, or a reference that the caller owns and that `free` releases.
    unsafe fn new(pointer: *mut T, free: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        clear_errors();
        NonNull::new(pointer).map(|pointer| Self { pointer, free })
    }

    /// Decodes `der` with one of the `d2i_*` functions.
    ///
    /// # Safety
    ///
    /// `free` must release what `d2i` returns.
    unsafe fn decode(
        der: &[u8],
        d2i: unsafe extern "C" fn(*mut *mut T, *mut *const u8, c_long) -> *mut T,
        free: unsafe extern "C" fn(*mut T),
    ) -> Option<Self> {
        let length = der.len().try_into().ok()?;
        // SAFETY: `d2i` reads at most `length` bytes, and copies what it keeps.
        unsafe { Self::new(d2i(ptr::null_mut(), &mut der.as_ptr(), length), free) }
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the function that releases the object, by the contract of `new`.
        unsafe { (self.free)(self.get()) }
    }
}

/// Returns what one of the `i2d_*` functions writes.
///
/// # Safety
///
/// `i2d` must return the length of a buffer that it has allocated and stored through its argument,
/// or else a number below 1.
unsafe fn encode(i2d: impl FnOnce(*mut *mut u8) -> c_int) -> Option<Vec<u8>> {
    let mut buffer = ptr::null_mut();
    let length = i2d(&raw mut buffer);
    clear_errors();
    let length = usize::try_from(length).ok().filter(|&length| length > 0)?;
    // SAFETY: the buffer has `length` bytes, and nothing else refers to it.
    unsafe {
        let der = std::slice::from_raw_parts(buffer, length).to_vec();
        OPENSSL_free(buffer.cast());
        Some(der)
    }
}

/// Empties this thread's queue of errors, which AWS-LC adds to at every failure.
fn clear_errors() {
    // SAFETY: the call has no preconditions.
    unsafe { ERR_clear_error() }
}
