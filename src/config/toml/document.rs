//! A parsed TOML document. It finds the source of each value, and lets invalid values be removed.

use std::{collections::HashSet, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    decode::{DecodeError, ErrorTarget},
    nesting::find_too_deep,
};
use crate::config::{
    KeyPath, Problem, lookalike_hint, problem::PathSegment, report::SpannedMessage,
};

pub struct Document<'t> {
    text: &'t str,
    root: SpannedValue<'t>,
    /// The spans of the tables and lists that a value was removed from. A later problem with one of
    /// these, such as a missing key, is a follow-on error of that removal and is not reported.
    incomplete: HashSet<Range<usize>>,
    /// The `pool` of each listener or route that was removed as a whole. It can still be checked.
    pub orphaned_pool_names: Vec<SpannedValue<'t>>,
}

type SpannedValue<'t> = Spanned<DeValue<'t>>;

impl<'t> Document<'t> {
    pub fn parse(text: &'t str) -> Result<Self, SpannedMessage> {
        if let Some(span) = find_too_deep(text, MAX_DEPTH) {
            let message = format!(
                "keys and brackets are nested more than {MAX_DEPTH} deep here; flatten them"
            );
            return Err(SpannedMessage { span: Some(span), message });
        }
        let table = DeTable::parse(text).map_err(|error| {
            let span = error.span();
            let hint = span.as_ref().map_or("", |span| syntax_hint(text, span.start));
            SpannedMessage { span, message: error.message().to_owned() + hint }
        })?;
        Ok(Self::new(text, table.into_inner()))
    }

    pub fn new(text: &'t str, table: DeTable<'t>) -> Self {
        let root = Spanned::new(ROOT_SPAN, DeValue::Table(table));
        Self { text, root, incomplete: HashSet::new(), orphaned_pool_names: Vec::new() }
    }

    pub fn root(&self) -> &DeValue<'t> {
        self.root.get_ref()
    }

    /// Returns the span of the value at `path`, or of the nearest table above it if that value does
    /// not exist. Returns `None` for the top level.
    pub fn span(&self, path: &KeyPath) -> Option<Range<usize>> {
        self.nodes_along(&path.0).last().map(Spanned::span).filter(|span| *span != ROOT_SPAN)
    }

    /// Returns the value at `path`, if it exists.
    pub fn get<'a>(&'a self, path: &KeyPath) -> Option<&'a SpannedValue<'t>> {
        self.nodes_along(&path.0).nth(path.0.len())
    }

    /// Finds a problem in the source. Returns `None` if it is a follow-on error.
    pub fn locate(&self, Problem { path, message }: Problem) -> Option<SpannedMessage> {
        let span = self.span(&path);
        if self.incomplete.contains(span.as_ref().unwrap_or(&ROOT_SPAN)) {
            return None;
        }
        let source = span.clone().and_then(|span| self.text.get(span)).unwrap_or_default();
        let scalar = if source.starts_with(['[', '{']) { "" } else { source };
        // The message is searched too: the name that it suggests may be the one with the odd character.
        let hint = lookalike_hint(&[scalar, &message].concat());
        Some(SpannedMessage { span, message: message + hint })
    }

    /// Removes the value that could not be decoded. Returns the message for it, or `None` if the
    /// error is a follow-on error.
    pub fn remove_invalid(&mut self, error: DecodeError) -> Option<SpannedMessage> {
        let path = error.problem.path.clone();
        let mut message = self.locate(error.problem);
        let Some((last, parent_path)) = path.0.split_last() else { return message };
        let ancestors: Vec<_> = self.nodes_along(parent_path).map(Spanned::span).collect();
        self.incomplete.extend(ancestors);

        let parent = parent_path.iter().try_fold(self.root.get_mut(), child_mut);
        match (parent, last) {
            (Some(DeValue::Table(table)), PathSegment::Key(key)) => {
                if let Some((removed_key, _)) = table.remove_entry(&**key)
                    && let Some(message) = &mut message
                    && matches!(error.target, ErrorTarget::Key)
                {
                    message.span = Some(removed_key.span());
                }
                // Without a valid `check`, the other keys of a health table cannot be judged.
                if &**key == "check" {
                    self.incomplete.extend(table.values().map(Spanned::span));
                }
            }
            (Some(DeValue::Array(items)), PathSegment::Index(index)) => {
                // A listener that cannot be decoded may also name a pool that does not exist.
                let pool = items.get(*index).and_then(|item| item.get_ref().get("pool"));
                self.orphaned_pool_names.extend(pool.cloned());
                let others = items.iter().enumerate().filter(|(other, _)| other != index);
                *items = others.map(|(_, item)| item.clone()).collect();
            }
            _ => {}
        }
        message
    }

    /// Yields the root, and then each value along `segments` for as far as they exist.
    fn nodes_along<'a>(
        &'a self,
        segments: &[PathSegment],
    ) -> impl Iterator<Item = &'a SpannedValue<'t>> {
        let mut segments = segments.iter();
        std::iter::successors(Some(&self.root), move |node| {
            match (node.get_ref(), segments.next()?) {
                (DeValue::Table(table), PathSegment::Key(key)) => table.get(&**key),
                (DeValue::Array(list), PathSegment::Index(index)) => list.get(*index),
                _ => None,
            }
        })
    }
}

/// Returns a suffix for the parser's message that names the likely cause of the syntax error at
/// `offset`. It is empty if the line has none of the usual marks of text that was pasted in.
fn syntax_hint(text: &str, offset: usize) -> &'static str {
    let Some((before, after)) = text.split_at_checked(offset) else { return "" };
    let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let Some(line) = text[line_start..].lines().next() else { return "" };
    if line.contains('\r') {
        return "; save the file with LF or CRLF line endings";
    }
    if line.starts_with("```") {
        return "; remove this line of Markdown";
    }
    let hint = lookalike_hint(line);
    if hint.is_empty()
        && after.starts_with(|first: char| first.is_alphabetic() && !first.is_ascii())
    {
        return "; put a name with non-ASCII letters in quotes";
    }
    hint
}

fn child_mut<'a, 't>(
    value: &'a mut DeValue<'t>,
    segment: &PathSegment,
) -> Option<&'a mut DeValue<'t>> {
    let child = match (value, segment) {
        (DeValue::Table(table), PathSegment::Key(key)) => table.get_mut(&**key),
        (DeValue::Array(list), PathSegment::Index(index)) => list.get_mut(*index),
        _ => None,
    };
    child.map(Spanned::get_mut)
}

/// A placeholder for the span of the top-level table, which has no header to point at.
const ROOT_SPAN: Range<usize> = usize::MAX..usize::MAX;

/// The parser allows a depth of 80 to keys, and the same to brackets. This bounds their sum, a
/// little above that.
pub(super) const MAX_DEPTH: usize = 100;
