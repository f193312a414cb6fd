//! Finds the line of a setting in the text of a config.

use std::ops::Range;

use toml::{Spanned, de::DeValue};

use super::document::Document;
use crate::config::{Entry, Setting};

/// Returns the line of each setting, counted from 1. A default has none.
pub fn lines_of(text: &str, settings: &[Option<&Setting>]) -> Vec<Option<usize>> {
    let document = Document::parse(text).ok();
    let line_of = |setting: Option<&Setting>| {
        let span = span_of(document.as_ref()?, setting?)?;
        Some(text.get(..span.start)?.matches('\n').count() + 1)
    };
    settings.iter().copied().map(line_of).collect()
}

fn span_of(document: &Document<'_>, setting: &Setting) -> Option<Range<usize>> {
    if setting.keys.is_empty() {
        return document.span(&setting.table);
    }
    // The top level has a `pool` and a `cache` too, which are no rules.
    let candidates = setting.candidates().filter(|(table, _)| !table.0.is_empty());
    let mut values = candidates.filter_map(|(table, key)| document.get(&table.key(key)));
    match &setting.entry {
        Some(Entry::Name(name)) => values.find_map(|value| entry_span(value, name)),
        _ => values.next().map(Spanned::span),
    }
}

/// Returns the span of the last header or parameter called `name` in a table or a list of tables.
fn entry_span(value: &Spanned<DeValue<'_>>, name: &str) -> Option<Range<usize>> {
    match value.get_ref() {
        DeValue::Array(tables) => tables.iter().rev().find_map(|table| entry_span(table, name)),
        table => {
            let lists = ["set", "add", "params"].into_iter().filter_map(|key| table.get(key));
            let mut entries = lists.filter_map(|list| list.get_ref().as_table()).flatten();
            entries
                .find(|(key, _)| key.get_ref().eq_ignore_ascii_case(name))
                .map(|(key, _)| key.span())
        }
    }
}
