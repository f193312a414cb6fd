//! A parsed TOML document: where each value stands, and which values have been cut out of it.

use std::{collections::HashSet, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::decode::{Blame, DecodeError};
use crate::config::{KeyPath, Problem, lookalike_hint, problem::Step, report::Finding};

pub struct Document<'t> {
    text: &'t str,
    root: Node<'t>,
    /// The spans of tables and lists that have lost a part. A complaint about one of these, such
    /// as a missing key, only echoes the error that removed the part.
    damaged: HashSet<Range<usize>>,
    /// The `pool` of each listener that has been cut out whole.
    pub stray_pools: Vec<Node<'t>>,
}

type Node<'t> = Spanned<DeValue<'t>>;

impl<'t> Document<'t> {
    pub fn parse(text: &'t str) -> Result<Self, Finding> {
        let table = DeTable::parse(text).map_err(|error| {
            let hint = error.span().and_then(|span| syntax_hint(text, span.start));
            Finding { span: error.span(), message: error.message().to_owned() + hint.unwrap_or("") }
        })?;
        let root = Spanned::new(ROOT_SPAN, DeValue::Table(table.into_inner()));
        Ok(Self { text, root, damaged: HashSet::new(), stray_pools: Vec::new() })
    }

    pub fn root(&self) -> &DeValue<'t> {
        self.root.get_ref()
    }

    /// Where the value at `path` stands, or else the nearest table above it.
    pub fn span(&self, path: &KeyPath) -> Option<Range<usize>> {
        self.trail(&path.0).last().map(Spanned::span).filter(|span| *span != ROOT_SPAN)
    }

    /// Finds a problem in the source, unless it is an echo.
    pub fn place(&self, Problem { path, message }: Problem) -> Option<Finding> {
        let span = self.span(&path);
        let echo = self.damaged.contains(span.as_ref().unwrap_or(&ROOT_SPAN));
        let written = span.clone().and_then(|span| self.text.get(span));
        let written = written.filter(|written| !written.starts_with(['[', '{']));
        // The message may name what was meant, which can be the one with the odd character.
        let hint = lookalike_hint(&[written.unwrap_or_default(), &message].concat());
        (!echo).then(|| Finding { span, message: message + hint })
    }

    /// Removes the value that could not be decoded, and says why, unless that is an echo.
    pub fn cut_out(&mut self, DecodeError { problem, blame }: DecodeError) -> Option<Finding> {
        let path = problem.path.clone();
        let mut finding = self.place(problem);
        let Some((last, above)) = path.0.split_last() else { return finding };
        let damaged: Vec<_> = self.trail(above).map(Spanned::span).collect();
        self.damaged.extend(damaged);

        match (above.iter().try_fold(self.root.get_mut(), child_mut), last) {
            (Some(DeValue::Table(table)), Step::Key(key)) => {
                let removed = table.remove_entry(key.as_str());
                if let (Blame::Key, Some(finding), Some((key, _))) = (blame, &mut finding, removed)
                {
                    finding.span = Some(key.span());
                }
                // The other keys of a check make sense only once it is known which check it is.
                if key == "check" {
                    self.damaged.extend(table.values().map(Spanned::span));
                }
            }
            (Some(DeValue::Array(items)), Step::Index(index)) => {
                // A listener that cannot be read can still name a pool that does not exist.
                let pool = items.get(*index).and_then(|item| item.get_ref().get("pool"));
                self.stray_pools.extend(pool.cloned());
                let others = items.iter().enumerate().filter(|(at, _)| at != index);
                *items = others.map(|(_, item)| item.clone()).collect();
            }
            _ => {}
        }
        finding
    }

    /// The root, then each node along `steps` for as far as they exist.
    fn trail<'a>(&'a self, steps: &'a [Step]) -> impl Iterator<Item = &'a Node<'t>> {
        let mut steps = steps.iter();
        std::iter::successors(Some(&self.root), move |node| match (node.get_ref(), steps.next()?) {
            (DeValue::Table(table), Step::Key(key)) => table.get(key.as_str()),
            (DeValue::Array(list), Step::Index(index)) => list.get(*index),
            _ => None,
        })
    }
}

/// The likely cause of a syntax error at the byte `at`, where the parser's own words do not give it.
fn syntax_hint(text: &str, at: usize) -> Option<&'static str> {
    let (before, after) = text.split_at_checked(at)?;
    let line = text[before.rfind('\n').map_or(0, |newline| newline + 1)..].lines().next()?;
    Some(match lookalike_hint(line) {
        _ if line.contains('\r') => "; save the file with LF or CRLF line ends",
        _ if line.starts_with("```") => "; remove this line of Markdown",
        "" if after.starts_with(|first: char| first.is_alphabetic() && !first.is_ascii()) => {
            "; put a name with other letters in quotes"
        }
        hint => hint,
    })
}

fn child_mut<'a, 't>(value: &'a mut DeValue<'t>, step: &Step) -> Option<&'a mut DeValue<'t>> {
    let child = match (value, step) {
        (DeValue::Table(table), Step::Key(key)) => table.get_mut(key.as_str()),
        (DeValue::Array(list), Step::Index(index)) => list.get_mut(*index),
        _ => None,
    };
    child.map(Spanned::get_mut)
}

/// The root stands nowhere in particular.
const ROOT_SPAN: Range<usize> = usize::MAX..usize::MAX;
