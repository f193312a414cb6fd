//! A problem with a config and the key that it is about, independent of the file format. Also the
//! helpers that messages share.

use std::{borrow::Borrow, fmt, sync::Arc};

use toml_writer::ToTomlKey;

/// One thing that is wrong with a config.
///
/// The message never quotes a value that failed to parse, because the admin listener shows it and
/// the value may be a secret. The log shows the source line beside the message instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub path: KeyPath,
    pub message: String,
}

/// The path from the top of a config to one value, such as `listener[2].pool`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct KeyPath(pub(super) Vec<PathSegment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum PathSegment {
    Key(Arc<str>),
    Index(usize),
}

impl KeyPath {
    /// Returns the path of a top-level key.
    pub fn of(key: &str) -> Self {
        Self::default().key(key)
    }

    /// Returns the path of `key` in the table at this path.
    pub fn key(&self, key: &str) -> Self {
        self.child(PathSegment::Key(key.into()))
    }

    /// Returns the path of an item in the list at this path.
    pub fn index(&self, index: usize) -> Self {
        self.child(PathSegment::Index(index))
    }

    /// Yields this path and then each shorter one, with the key by which this path leaves it.
    pub fn ancestors(&self) -> impl Iterator<Item = (Self, Option<&str>)> {
        (0..=self.0.len()).rev().map(|length| {
            let key = match self.0.get(length) {
                Some(PathSegment::Key(key)) => Some(&**key),
                _ => None,
            };
            (Self(self.0[..length].to_vec()), key)
        })
    }

    /// Returns the path of the value that is at `relative` within the table at this path.
    pub fn join(&self, relative: &Self) -> Self {
        Self([&self.0[..], &relative.0].concat())
    }

    /// Returns whether this is the path of an item in a list called `key`.
    pub fn is_item_of(&self, key: &str) -> bool {
        matches!(&self.0[..], [.., PathSegment::Key(list), PathSegment::Index(_)] if **list == *key)
    }

    pub fn problem(self, message: impl Into<String>) -> Problem {
        Problem { path: self, message: message.into() }
    }

    fn child(&self, segment: PathSegment) -> Self {
        Self(self.0.iter().cloned().chain([segment]).collect())
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                PathSegment::Key(key) if position == 0 => f.write_str(&key.to_toml_key())?,
                PathSegment::Key(key) => write!(f, ".{}", key.to_toml_key())?,
                PathSegment::Index(index) => write!(f, "[{index}]")?,
            }
        }
        Ok(())
    }
}

/// Returns the word in `known` that is most like `written`, or `None` if no word is similar.
pub fn closest_match<'a>(written: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let written: String =
        written.chars().take(MAX_COMPARED_CHARS).flat_map(char::to_lowercase).collect();
    known
        .map(|word| (strsim::jaro_winkler(&written, &word.to_lowercase()), word))
        .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

/// Formats `words` as "`a`, `b` or `c`".
pub(super) fn alternatives(words: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let quoted: Vec<_> = words.into_iter().map(|word| format!("`{word}`")).collect();
    join_with_or(&quoted)
}

/// Formats `items` as "a, b or c".
pub(super) fn join_with_or<S: Borrow<str>>(items: &[S]) -> String {
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => {
            format!("{} or {}", rest.join(", "), last.borrow())
        }
        _ => items.concat(),
    }
}

/// The Jaro-Winkler similarity that a suggestion has to exceed. It is low enough for two swapped
/// letters in a short word. A lower one would suggest unrelated words.
const MIN_SIMILARITY: f64 = 0.75;

/// Bounds the time that comparing a huge word with every known one takes.
const MAX_COMPARED_CHARS: usize = 128;
