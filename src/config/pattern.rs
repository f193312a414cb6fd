//! Regular expressions. They run in linear time, or under a step limit if they need backtracking.

use std::sync::Arc;

use fancy_regex::{BytesMode, Captures, Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use super::VariableName;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Pattern(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    regex: Regex,
    names: Vec<(usize, VariableName)>,
}

/// It is not known whether the text matches.
pub struct OutOfSteps;

impl Pattern {
    pub fn as_str(&self) -> &str {
        self.0.regex.as_str()
    }

    pub fn has_groups(&self) -> bool {
        self.0.regex.captures_len() > 1
    }

    /// The named groups, each with its number.
    pub fn names(&self) -> &[(usize, VariableName)] {
        &self.0.names
    }

    /// As in Perl, `$` also matches before a final line break. A guard must not miss `/admin%0A`.
    pub fn find<'t>(&self, text: &'t [u8]) -> Result<Option<Captures<'t, [u8]>>, OutOfSteps> {
        let captures = |text| self.0.regex.captures(text).map_err(|_| OutOfSteps);
        match (captures(text)?, text.strip_suffix(b"\n")) {
            (None, Some(line)) => captures(line),
            (found, _) => Ok(found),
        }
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let build = |mode| {
            RegexBuilder::new(&text)
                .bytes_mode(mode)
                .dot_matches_new_line(true)
                .backtrack_limit(MAX_STEPS)
                .delegate_size_limit(MAX_SIZE)
                .build()
        };
        if text.len() > MAX_LENGTH {
            return Err(format!("expected a regex of at most {MAX_LENGTH} bytes"));
        }
        // Paths and headers need not be UTF-8, so Unicode is only for the patterns that ask for it.
        let regex = build(BytesMode::Ascii).or_else(|_| build(BytesMode::UnicodeBytes)).map_err(
            |error| {
                let cause = error.to_string();
                format!("this is no valid regex: {}", cause.lines().last().unwrap_or_default())
            },
        )?;
        let names = regex.capture_names().enumerate().filter_map(|(number, name)| {
            Some(name?.to_owned().try_into().map(|name| (number, name)))
        });
        let names = names
            .collect::<Result<_, _>>()
            .map_err(|error| format!("in a named group: {error}"))?;
        Ok(Self(Arc::new(Compiled { regex, names })))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Pattern {}

impl std::hash::Hash for Pattern {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

const MAX_STEPS: usize = 100_000;

const MAX_LENGTH: usize = 16 << 10;

/// Of the compiled form.
const MAX_SIZE: usize = 4 << 20;
