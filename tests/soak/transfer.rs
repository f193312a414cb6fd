//! Describes one request and its response. The ID determines every byte in both directions, so each
//! end can verify what it receives, and no transfer can be mistaken for another.

use std::{fmt, str::FromStr, sync::LazyLock};

use fastrand::Rng;

use crate::kit::noise;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub id: u64,
    /// The length of the request body; `down` is that of the response body.
    pub up: usize,
    pub down: usize,
}

impl Transfer {
    /// Returns a random transfer. Most are small, and some are large enough to fill a window or a
    /// buffer, or to be spliced.
    pub fn random(random: &mut Rng) -> Self {
        let mut length = || match random.u8(..100) {
            0..20 => 0,
            20..85 => random.usize(1..2000),
            85..98 => random.usize(2000..100_000),
            _ => random.usize(100_000..MAX_LENGTH),
        };
        let (up, down) = (length(), length());
        Self { id: random.u64(..), up, down }
    }

    pub fn request(self) -> &'static [u8] {
        part(self.id & u64::from(u32::MAX), self.up)
    }

    pub fn response(self) -> &'static [u8] {
        part(self.id >> 32, self.down)
    }

    /// Returns whether `received` is the whole response. Panics if any byte is wrong.
    #[track_caller]
    pub fn is_answered_by(self, received: &[u8]) -> bool {
        assert!(self.response().starts_with(received), "wrong bytes in the response to {self}");
        received.len() == self.down
    }
}

fn part(key: u64, length: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| noise(OFFSETS + BEYOND_SOCKET_BUFFERS));
    &NOISE[usize::try_from(key).unwrap() % OFFSETS..][..length]
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.id, self.up, self.down)
    }
}

impl FromStr for Transfer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let ((id, lengths), number) = (text.split_once('-')?, |text: &str| text.parse().ok());
            let (up, down) = lengths.split_once('-')?;
            Some(Self { id: id.parse().ok()?, up: number(up)?, down: number(down)? })
        };
        parse().ok_or_else(|| format!("{text:?} is not a transfer"))
    }
}

/// The longest body. The kernel buffers at most 4 MiB for a sender by default.
pub const BEYOND_SOCKET_BUFFERS: usize = 5 << 20;

/// The limit of a random body's length.
const MAX_LENGTH: usize = 1 << 20;
const OFFSETS: usize = 4 << 20;
