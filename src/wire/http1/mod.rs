//! HTTP/1.1 messages that are plainly framed, read and written without hyper's machinery.
//!
//! Nothing here refuses a message. What is not plain is left to hyper, untouched, and what is plain
//! comes out as it would from hyper, which `compare` checks.

#[cfg(any(test, feature = "unstable"))]
mod compare;
mod date;
pub mod read;
mod spelling;
pub mod write;

#[cfg(feature = "unstable")]
pub use compare::compare_http_paths;
pub use date::date;
pub use spelling::{Case, Spellings};

/// Of a whole request. A socket takes this much at once, so writing it cannot hold up an early answer.
pub const LONGEST_REQUEST: usize = 16 << 10;

/// Of the head of a response.
pub const LONGEST_RESPONSE_HEAD: usize = 64 << 10;

/// What a message says of the connection that it travels on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    GoOn,
    Close,
}

impl Then {
    /// Both ends must want to go on.
    pub fn and(self, other: Self) -> Self {
        if other == Self::Close { other } else { self }
    }
}

/// A `Content-Length`.
fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, &digit: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}
