//! The greeting and the frame headers on the socket between the two processes of an upgrade.
//!
//! The new process begins with the line `evenkeel handover VERSION`. That line stays the same in
//! every version. Frames follow in both directions, and each of them has:
//!
//! 1. The length of its message and the number of its descriptors, as big-endian `u32`s.
//! 2. The message, as JSON.
//! 3. One byte for each 253 descriptors, which carries them as `SCM_RIGHTS`.

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// The length of the message in bytes.
    pub length: usize,
    pub descriptors: usize,
}

impl FrameHeader {
    pub const SIZE: usize = 8;

    /// Returns `None` if the message is too large.
    pub fn parse(bytes: [u8; Self::SIZE]) -> Option<Self> {
        let length = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
        let descriptors = u32::from_be_bytes(*bytes.last_chunk()?) as usize;
        (length <= MAX_MESSAGE_SIZE).then_some(Self { length, descriptors })
    }

    /// Returns `None` if the message is too large.
    pub fn encode(self) -> Option<Vec<u8>> {
        if self.length > MAX_MESSAGE_SIZE {
            return None;
        }
        let length = u32::try_from(self.length).ok()?;
        let descriptors = u32::try_from(self.descriptors).ok()?;
        Some([length.to_be_bytes(), descriptors.to_be_bytes()].concat())
    }
}

/// Returns the first line that the new process sends.
pub fn greeting(version: u32) -> String {
    format!("{GREETING}{version}\n")
}

/// Returns the version that a greeting names.
pub fn parse_greeting(line: &[u8]) -> Option<u32> {
    let version = str::from_utf8(line).ok()?.strip_prefix(GREETING)?;
    version.trim().parse().ok()
}

const GREETING: &str = "evenkeel handover ";

/// Has room for the greeting with any version.
pub const MAX_GREETING_LENGTH: usize = 32;

/// The largest message is the state of all upstreams. This has room for about half a million.
const MAX_MESSAGE_SIZE: usize = 256 << 20;
