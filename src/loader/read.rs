//! Reads a file of bounded size and decodes it as UTF-8, with a clear message for each failure.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use rustix::fs::{OFlags, fcntl_setfl};

use crate::config::Report;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read the file: {0}")]
    Io(#[from] io::Error),
    #[error("the file is larger than 16 MiB, the most that evenkeel reads")]
    TooLarge,
}

/// Reads the whole file, which may also be a pipe or a device.
pub fn bytes(path: &Path) -> Result<Vec<u8>, ReadError> {
    // Without `O_NONBLOCK`, opening a named pipe that nobody writes to would block for ever. The
    // flag is cleared again, so that reads wait for a writer that is slow.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    fcntl_setfl(&file, OFlags::empty()).map_err(io::Error::from)?;
    if file.metadata()?.len() > MAX_SIZE {
        return Err(ReadError::TooLarge);
    }
    // A pipe or a device reports no size, so the read is bounded too.
    let mut bytes = Vec::new();
    let length = file.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
    if length as u64 > MAX_SIZE {
        return Err(ReadError::TooLarge);
    }
    Ok(bytes)
}

/// Decodes `bytes` as UTF-8, without a byte order mark. Fails if there is nothing but white space.
/// `file` is only used in messages.
pub fn text(file: &str, mut bytes: Vec<u8>) -> Result<String, Report> {
    if is_utf16_or_utf32(&bytes) {
        return Err(Report::whole_file(file, "the file is UTF-16 or UTF-32; save it as UTF-8"));
    }
    if bytes.starts_with(BYTE_ORDER_MARK) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    match String::from_utf8(bytes) {
        Ok(text) if text.trim().is_empty() => Err(Report::whole_file(file, "the file is empty")),
        Ok(text) => Ok(text),
        Err(error) => {
            let text = String::from_utf8_lossy(error.as_bytes());
            let offset = error.utf8_error().valid_up_to();
            Err(Report::at(file, &text, offset, "this is not UTF-8; save the file as UTF-8"))
        }
    }
}

/// Returns the lines of a list that are not empty, each with its number. `#` starts a comment.
pub fn lines_without_comments(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    let lines = lines.map(|line| line.split('#').next().unwrap_or_default().trim());
    (1..).zip(lines).filter(|(_, line)| !line.is_empty())
}

/// Recognises a byte order mark, or else the zero bytes with which ASCII is padded.
fn is_utf16_or_utf32(bytes: &[u8]) -> bool {
    matches!(
        bytes,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=127, 0, _, 0, ..] | [0, 1..=127, 0, _, ..]
    )
}

/// The largest file that is read. It bounds the memory and time that a wrong path, such as that of
/// a log or of `/dev/zero`, can take.
const MAX_SIZE: u64 = 16 << 20;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
