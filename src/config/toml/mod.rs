//! Parses TOML text into a valid [`Config`], or into a [`Report`] of all its problems, and prints
//! a config as TOML.
//!
//! serde stops at its first error. To find the others, the offending value is removed from the
//! parsed document, which is then decoded again. Whatever remains in the end is validated.

mod decode;
mod document;
mod encode;
mod env;
mod lines;
mod nesting;
mod print;
mod suggest;
mod table;
#[cfg(test)]
mod tests;

use self::{
    decode::decode,
    document::{Document, MAX_DEPTH},
};
use super::{
    Admin, Config, Problem, Report, UsedBy,
    report::{MAX_DIAGNOSTICS, SpannedMessage},
};
pub use env::Environment;
pub use lines::lines_of;
pub use nesting::find_too_deep;
pub use print::print;
#[cfg(feature = "controller")]
pub use table::{decode_table, to_table};
pub use table::{from_table, from_value};

/// Parses and validates a config. `file` is only used in messages.
pub fn parse(
    file: &str,
    text: &str,
    used_by: UsedBy,
    environment: Environment<'_>,
) -> Result<Config, Report> {
    let document = Document::parse(text).map_err(|error| Report::new(file, text, vec![error]))?;
    let max_passes = (DECODING_BUDGET / text.len().max(1)).clamp(1, MAX_PASSES);
    decode_and_validate(document, max_passes, used_by, environment, |messages| {
        Report::new(file, text, messages)
    })
}

/// Decodes and validates `document`. If it has problems, `report` gets the messages for them.
fn decode_and_validate(
    mut document: Document<'_>,
    max_passes: usize,
    used_by: UsedBy,
    environment: Environment<'_>,
    report: impl FnOnce(Vec<SpannedMessage>) -> Report,
) -> Result<Config, Report> {
    let mut messages = Vec::new();
    for _ in 0..max_passes {
        match decode::<Config>(document.root(), environment) {
            Ok(mut config) => {
                config.expand_defaults();
                messages.extend(validate(&config, &document, used_by, environment));
                if messages.is_empty() {
                    return Ok(config);
                }
                return Err(report(messages));
            }
            Err(mut error) => {
                if let Some(known) = &error.known_keys {
                    let path = &error.problem.path.0;
                    error.problem.message =
                        suggest::unknown_key(document.root(), path, known, environment);
                }
                messages.extend(document.remove_invalid(error));
            }
        }
    }
    Err(report(messages).truncated())
}

/// Decodes a text that is part of the program, without validating it.
pub(super) fn decode_constant(text: &str) -> Option<Config> {
    decode(Document::parse(text).ok()?.root(), &|_| None).ok()
}

/// Returns the `[admin]` table if it is valid by itself, whatever is wrong with the rest of `text`.
pub fn admin(text: &str, environment: Environment<'_>) -> Option<Admin> {
    if find_too_deep(text, MAX_DEPTH).is_some() {
        return None;
    }
    let (table, _) = toml::de::DeTable::parse_recoverable(text);
    decode(table.get_ref().get("admin")?.get_ref(), environment).ok()
}

/// Finds the lines of problems that arose after [`parse`] had accepted `text`, such as a port in
/// use.
pub fn report(file: &str, text: &str, problems: Vec<Problem>) -> Report {
    let document = Document::parse(text).ok();
    let messages = problems.into_iter().map(|Problem { path, message }| SpannedMessage {
        span: document.as_ref().and_then(|document| document.span(&path)),
        message,
    });
    Report::new(file, text, messages.collect())
}

/// Validates `config`, which was decoded from what is left of `document`.
fn validate(
    config: &Config,
    document: &Document<'_>,
    used_by: UsedBy,
    environment: Environment<'_>,
) -> Vec<SpannedMessage> {
    let problems = config.problems(used_by).into_iter();
    let mut messages: Vec<_> = problems.filter_map(|problem| document.locate(problem)).collect();
    for pool in &document.orphaned_pool_names {
        if let Ok(name) = decode(pool.get_ref(), environment)
            && let Some(message) = config.missing_pool(&name)
        {
            messages.push(SpannedMessage { span: Some(pool.span()), message });
        }
    }
    messages
}

/// The bytes of source that all passes together may decode, which bounds the time that a large,
/// broken file takes. It allows eight passes over the largest file that the loader reads.
const DECODING_BUDGET: usize = 128 << 20;

/// Enough passes to fill a report. One mistake often takes two: the first removes a bad value, and
/// the second removes the table that now lacks a required key.
const MAX_PASSES: usize = 2 * MAX_DIAGNOSTICS;
