//! Errors and warnings, and the places in the config that they point at.
//!
//! A message uses nginx's wording where nginx has one. What was read from the config is in double
//! quotes, as nginx prints it, and config that we suggest is in backticks.
//!
//! Messages reach the log and the admin listener. So they may quote names, paths, keywords and
//! numbers, but never an argument that can hold a secret: a header value, a `return` body, a URL,
//! or a value of `set` or `map`.

use std::ops::Range;

use super::input::SourceFile;
use crate::config::FileProblem;

/// The position of one token, usually the name of a directive.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    /// An index into the list of source files.
    pub file: usize,
    /// Counts from 1. It is 0 for a directive that the translator has added itself.
    pub line: usize,
    /// The token's byte offsets in the file.
    start: usize,
    end: usize,
}

/// An error or a warning. Diagnostics sort by file, and then by line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub span: Span,
    pub message: String,
}

/// How much it matters that an accepted directive does not work as in nginx.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Only speed or memory use can differ from nginx.
    Info,
    /// A client, an upstream or an operator could notice the difference.
    Warning,
}

impl Span {
    pub fn new(file: usize, line: usize, bytes: Range<usize>) -> Self {
        Self { file, line, start: bytes.start, end: bytes.end }
    }

    /// Returns whether the span belongs to something that the translator has added, and so is in no
    /// file.
    pub fn is_implicit(self) -> bool {
        self.line == 0
    }

    /// Returns the token as it is written, with its quotes and backslashes.
    pub fn text(self, sources: &[SourceFile]) -> &str {
        &sources[self.file].content[self.start..self.end]
    }
}

impl Diagnostic {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }

    /// Attaches the file's name and text, so that a report can show the line.
    pub fn with_source(self, sources: &[SourceFile]) -> FileProblem<'_> {
        let Self { span, message } = self;
        let SourceFile { name, content } = &sources[span.file];
        let bytes = span.start..span.end;
        let place = if span.is_implicit() { None } else { Some((content.as_str(), bytes)) };
        FileProblem { file: name, place, message }
    }
}

/// Puts a word of the config in double quotes for a message. Control characters are escaped, and a
/// long word is cut.
pub fn quote(word: &str) -> String {
    let mut escaped = word.escape_debug();
    let shown: String = escaped.by_ref().take(MAX_QUOTED_CHARS).collect();
    let ellipsis = if escaped.next().is_some() { "..." } else { "" };
    format!("\"{shown}{ellipsis}\"")
}

/// Holds any directive's name and most paths, and keeps one huge word from flooding the log.
const MAX_QUOTED_CHARS: usize = 64;
