//! Describes why a template or a condition could not be evaluated.

use std::fmt;

use crate::config::{FieldName, FieldSource, Pattern, Variable};

/// A limit that a session's rules have exceeded. The session is then refused, since an access rule
/// may have been skipped.
#[derive(Clone, Debug)]
pub enum EvaluationError {
    /// A regex reached its backtracking limit, so it is unknown whether the input matches.
    RegexLimit { regex: Pattern, input_length: usize },
    /// A value was already longer than `limit` bytes when `variable` was to be appended to it.
    ValueTooLong { variable: Variable, limit: usize },
}

impl fmt::Display for EvaluationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RegexLimit { regex, input_length } => write!(
                f,
                "the regex `{:.MAX_QUOTED_LENGTH$}` ran out of steps while backtracking over {input_length} bytes; rewrite it to backtrack less",
                regex.as_str().replace('\n', "\\n"),
            ),
            Self::ValueTooLong { variable, limit } => write!(
                f,
                "a value that includes `{}` grew past {} KiB; shorten the variables that it is built from",
                variable_name(variable),
                limit >> 10,
            ),
        }
    }
}

/// Returns `variable` as a template would spell it.
fn variable_name(variable: &Variable) -> String {
    match variable {
        Variable::Builtin(builtin) => format!("${}", builtin.name()),
        Variable::Capture(number) => format!("${number}"),
        Variable::Custom(name) => format!("${name}"),
        Variable::Field(source, name) => {
            let known = FieldSource::ALL.into_iter().find(|(other, _)| other == source);
            let prefix = known.map_or("", |(_, prefix)| prefix);
            match name {
                FieldName::Header(name) => format!("$({prefix}:{name})"),
                FieldName::Exact(name) => format!("$({prefix}:{name})"),
                FieldName::NginxHeader(name) | FieldName::NginxCookie(name) => {
                    format!("$({prefix}~{name})")
                }
            }
        }
    }
}

/// How much of a regex a warning quotes. One can be many KiB long, and its start is
/// enough to recognise it.
const MAX_QUOTED_LENGTH: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Template;

    #[test]
    fn the_message_names_the_regex_or_the_variable() {
        let regex = Pattern::try_from("^(a+)+$".to_owned()).unwrap();
        let message = EvaluationError::RegexLimit { regex, input_length: 41 }.to_string();
        assert!(message.starts_with("the regex `^(a+)+$` ran out of steps"), "{message}");

        for name in ["$host", "$1", "$mine", "$(header:x-a)", "$(cookie~id)", "$(param:q)"] {
            let variable = Template::parse(name).unwrap().variables().next().unwrap().clone();
            let message = EvaluationError::ValueTooLong { variable, limit: 2048 }.to_string();
            assert!(message.contains(&format!("`{name}` grew past 2 KiB")), "{message}");
        }
    }
}
