//! The hash that identifies a config or a list of upstreams.

use sha2::{Digest, Sha256};

/// Returns the SHA-256 of `content`, in hex. `/status` shows this hash for each file that is loaded,
/// and the controller compares it with the hash of what it has written.
pub fn file_hash(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}
