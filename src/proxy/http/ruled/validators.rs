//! Conditional requests and ranges (RFC 9110, sections 13 and 14). No I/O.

use std::{fs::Metadata, ops::Range, os::unix::fs::MetadataExt, time::SystemTime};

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE, RANGE},
};
use httpdate::HttpDate;

use crate::proxy::http::headers::{displayed, tokens};

/// What tells one version of a file from another.
pub struct Validators {
    pub tag: Option<HeaderValue>,
    pub modified: Option<HeaderValue>,
    date: Option<HttpDate>,
    length: u64,
}

/// What a client wants of a file.
pub enum Wish {
    Whole,
    Part(Range<u64>),
    /// It has this version already.
    Nothing,
    AnotherVersion,
    BeyondTheEnd,
}

impl Validators {
    /// The tag is the one that nginx gives the file, so caches stay valid while both serve it.
    pub fn new(metadata: &Metadata, has_tag: bool) -> Self {
        // No date can be written before 1970, or beyond the year 9999.
        let seconds =
            u64::try_from(metadata.mtime()).ok().filter(|&seconds| seconds < 253_402_300_800);
        let date = seconds.map(|seconds| {
            HttpDate::from(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds))
        });
        let tag = has_tag
            .then(|| displayed(format_args!("\"{:x}-{:x}\"", metadata.mtime(), metadata.len())));
        Self { tag, modified: date.map(displayed), date, length: metadata.len() }
    }

    pub fn judge(&self, request: &HeaderMap) -> Wish {
        let date = |name| request.get(name)?.to_str().ok()?.parse::<HttpDate>().ok();
        let is_other = match self.is_listed(request, &IF_MATCH, b"") {
            Some(is_listed) => !is_listed,
            None => date(IF_UNMODIFIED_SINCE).is_some_and(|since| self.date > Some(since)),
        };
        // Only the very date counts, so that a file which was rolled back is sent again.
        let is_known = self
            .is_listed(request, &IF_NONE_MATCH, b"W/")
            .unwrap_or_else(|| self.date.is_some() && date(IF_MODIFIED_SINCE) == self.date);
        let is_same = request
            .get(IF_RANGE)
            .is_none_or(|version| [&self.tag, &self.modified].contains(&&Some(version.clone())));
        match request.get(RANGE) {
            _ if is_other => Wish::AnotherVersion,
            _ if is_known => Wish::Nothing,
            Some(range) if is_same && self.length > 0 => self.part(range).unwrap_or(Wish::Whole),
            _ => Wish::Whole,
        }
    }

    /// `None` if there is no such header. A tag may have `weak` before it.
    fn is_listed(&self, request: &HeaderMap, name: &HeaderName, weak: &[u8]) -> Option<bool> {
        let is_ours = |tag: &[u8]| {
            tag == b"*"
                || self.tag.as_ref().is_some_and(|own| own == tag.strip_prefix(weak).unwrap_or(tag))
        };
        request.contains_key(name).then(|| tokens(request, name).any(is_ours))
    }

    /// `None` for several ranges, or for none that can be read.
    fn part(&self, header: &HeaderValue) -> Option<Wish> {
        let ranges = http_range_header::parse_range_header(header.to_str().ok()?)
            .ok()
            .filter(|ranges| ranges.len() == 1)?;
        let range = ranges.validate(self.length).ok().and_then(|ranges| ranges.into_iter().next());
        Some(range.map_or(Wish::BeyondTheEnd, |range| Wish::Part(*range.start()..range.end() + 1)))
    }
}
