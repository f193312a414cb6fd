//! Reads the list of upstreams that a pool's `upstreams_from` names.

use std::{collections::HashMap, path::Path, sync::Arc};

use super::read;
use crate::config::{FilePath, Upstream, file_hash};

/// The list in each file, by the path that the config gives.
pub type UpstreamLists = HashMap<FilePath, Arc<UpstreamList>>;

#[derive(Debug)]
pub struct UpstreamList {
    pub upstreams: Vec<Upstream>,
    /// The SHA-256 of the file, in hex.
    pub sha256: String,
}

#[derive(Debug, thiserror::Error)]
pub enum UpstreamListError {
    #[error(transparent)]
    Read(#[from] read::ReadError),
    #[error("the file is not UTF-8; save it as UTF-8")]
    Encoding,
    #[error(
        "the file is empty, as after a failed write; for a list without upstreams, write a `#` comment"
    )]
    Empty,
    #[error("line {line}: {cause}")]
    Upstream { line: usize, cause: String },
    #[error("the file lists more than {MAX_UPSTREAMS} upstreams")]
    TooLong,
}

impl UpstreamList {
    pub fn read(path: &Path) -> Result<Self, UpstreamListError> {
        Self::parse(&read::bytes(path)?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, UpstreamListError> {
        let text = str::from_utf8(bytes).map_err(|_| UpstreamListError::Encoding)?;
        if text.trim_start_matches('\u{feff}').trim().is_empty() {
            return Err(UpstreamListError::Empty);
        }
        let mut upstreams = Vec::new();
        for (line, text) in read::lines_without_comments(text) {
            if upstreams.len() == MAX_UPSTREAMS {
                return Err(UpstreamListError::TooLong);
            }
            let upstream = Upstream::from_line(text, None);
            upstreams.push(upstream.map_err(|cause| UpstreamListError::Upstream { line, cause })?);
        }
        Ok(Self { upstreams, sha256: file_hash(bytes) })
    }
}

/// Bounds the memory and the health checks that one file can cause. It is more than a `ConfigMap`
/// can hold.
const MAX_UPSTREAMS: usize = 100_000;

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(bytes: &[u8]) -> Result<Vec<String>, String> {
        let list = UpstreamList::parse(bytes).map_err(|error| error.to_string())?;
        let describe = |own: &Upstream| format!("{} {}", own.address, own.drain);
        Ok(list.upstreams.iter().map(describe).collect())
    }

    #[test]
    fn a_list_gives_the_same_upstreams_however_it_is_saved() {
        for text in [
            "192.0.2.1:80\napp:81 down\n",
            "# Pods\r192.0.2.1:80\rapp:81 down\r",
            "\u{feff}# Pods\r\n\r\n  192.0.2.1:80 # the first\r\nAPP:81\tdown",
        ] {
            assert_eq!(listed(text.as_bytes()).unwrap(), ["192.0.2.1:80 false", "app:81 true"]);
        }
        assert_eq!(listed(b"# none").unwrap(), [""; 0]);
    }

    #[test]
    fn a_line_that_is_no_upstream_is_named_and_not_quoted() {
        for line in ["secret", "unix:/secret", "http://secret:80", "a:1 secret", "a:1, secret:2"] {
            let error = listed(format!("fine:80\n{line}").as_bytes()).unwrap_err();
            assert!(error.starts_with("line 2: ") && !error.contains("secret"), "{error}");
        }
        assert!(listed(b"\xff\xfea\0").unwrap_err().contains("UTF-8"));
        assert!(listed(b"\n").unwrap_err().contains("empty"));
        let too_many = "a:1\n".repeat(MAX_UPSTREAMS + 1);
        assert!(listed(too_many.as_bytes()).unwrap_err().contains("more than 100000"));
    }
}
