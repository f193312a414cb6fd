//! The framing of DNS over TCP and TLS, where each message follows its length in two bytes
//! (RFC 1035, section 4.2.2).

/// Appends `message`, which must be shorter than 64 KiB, with its length.
pub fn write(message: &[u8], into: &mut Vec<u8>) {
    into.extend(u16::try_from(message.len()).unwrap_or(u16::MAX).to_be_bytes());
    into.extend(message);
}

/// Returns the message at the start of `bytes`, if all of it is there.
pub fn first_message(bytes: &mut [u8]) -> Option<&mut [u8]> {
    let (length, rest) = bytes.split_first_chunk_mut::<PREFIX_LENGTH>()?;
    rest.get_mut(..u16::from_be_bytes(*length).into())
}

pub const PREFIX_LENGTH: usize = 2;
