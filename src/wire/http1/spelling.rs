//! The letter case of header names, which a `HeaderMap` forgets.

use bytes::Bytes;
use http::{Extensions, HeaderName};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Case {
    Lower,
    /// As each name came, and `Title-Case` for those that are added.
    Kept,
}

/// The head that a message came with. It is among the message's extensions only if a name in it is not in `Title-Case`.
#[derive(Clone)]
pub struct Spellings(Bytes);

impl Spellings {
    pub(super) fn of(
        head: impl FnOnce() -> Bytes,
        lines: &[httparse::Header<'_>],
        case: Case,
    ) -> Option<Self> {
        let is_title = |name: &[u8]| {
            let mut before = b'-';
            name.iter().all(|&byte| match std::mem::replace(&mut before, byte) {
                b'-' => !byte.is_ascii_lowercase(),
                _ => !byte.is_ascii_uppercase(),
            })
        };
        (case == Case::Kept && !lines.iter().all(|line| is_title(line.name.as_bytes())))
            .then(|| Self(head()))
    }
}

/// Writes the names of one head.
pub(super) struct Speller<'a> {
    case: Case,
    /// Each serves once, since two lines may spell one name differently.
    unused: SmallVec<[&'a [u8]; 16]>,
}

impl<'a> Speller<'a> {
    pub fn new(case: Case, extensions: &'a Extensions) -> Self {
        let mut unused = SmallVec::new();
        if let Some(Spellings(head)) = extensions.get().filter(|_| case == Case::Kept) {
            let lines = head.trim_ascii_start().split(|&byte| byte == b'\n').skip(1);
            unused.extend(lines.filter_map(|line| line.split(|&byte| byte == b':').next()));
        }
        Self { case, unused }
    }

    pub fn write(&mut self, name: &HeaderName, into: &mut Vec<u8>) {
        let (name, start) = (name.as_str().as_bytes(), into.len());
        if let Some(place) = self.unused.iter().position(|other| other.eq_ignore_ascii_case(name)) {
            return into.extend_from_slice(self.unused.remove(place));
        }
        into.extend_from_slice(name);
        if self.case == Case::Kept {
            let mut before = b'-';
            for byte in &mut into[start..] {
                if std::mem::replace(&mut before, *byte) == b'-' {
                    byte.make_ascii_uppercase();
                }
            }
        }
    }
}
