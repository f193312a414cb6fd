//! From PCRE's syntax to ours, where the two differ.

use super::{
    lowering::{Lowering, Side},
    syntax::Directive,
};
use crate::config::Pattern;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    Kept,
    Ignored,
}

impl Case {
    /// The regex after `~` or `~*`.
    pub fn split(text: &str) -> Option<(Self, &str)> {
        text.strip_prefix("~*")
            .map(|regex| (Self::Ignored, regex))
            .or(text.strip_prefix('~').map(|regex| (Self::Kept, regex)))
    }
}

impl Lowering {
    pub fn regex(&self, directive: &Directive, side: Side, (case, pcre): (Case, &str)) -> String {
        let regex = translate(pcre, |name| self.names.borrow().own(side, name).unwrap_or_default());
        let regex = if case == Case::Ignored { format!("(?i){regex}") } else { regex };
        match Pattern::try_from(regex.clone()) {
            Ok(compiled) => self.regexes.borrow_mut().push(compiled),
            Err(error) => {
                self.refuse(directive, format!("has a regex that cannot be used: {error}"))
            }
        }
        regex
    }
}

/// The names of its groups.
pub fn group_names(pcre: &str) -> Vec<String> {
    let mut names = Vec::new();
    translate(pcre, |name| {
        names.push(name.to_owned());
        String::new()
    });
    names
}

/// Matches just `text`.
pub fn literal(text: &str) -> String {
    fancy_regex::escape(text).replace(' ', r"\x20")
}

fn translate(mut rest: &str, mut rename: impl FnMut(&str) -> String) -> String {
    let (mut regex, mut is_in_class) = (String::new(), false);
    while let Some(first) = rest.chars().next() {
        let named = |opening: &str, closing| {
            rest.strip_prefix(opening)?
                .split_once(closing)
                .filter(|(name, _)| !name.starts_with(['=', '!']))
        };
        let group = named("(?P<", '>')
            .or(named("(?<", '>'))
            .or(named("(?'", '\''))
            .filter(|_| !is_in_class);
        let (piece, after) = if let Some((name, after)) = group {
            (format!("(?<{}>", rename(name)), after)
        } else if let Some(quoted) = rest.strip_prefix(r"\Q") {
            let (text, after) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            (literal(text), after)
        } else if let Some(escaped) = rest.strip_prefix('\\').and_then(|after| after.chars().next())
        {
            let piece = match escaped {
                'h' => if is_in_class { r"\x20\t" } else { r"[\x20\t]" }.to_owned(),
                _ if escaped.is_ascii_alphanumeric() || escaped == '-' => format!("\\{escaped}"),
                _ => literal(&escaped.to_string()),
            };
            (piece, &rest[1 + escaped.len_utf8()..])
        } else if let Some((name, after)) =
            named("[:", ':').filter(|(_, after)| is_in_class && after.starts_with(']'))
        {
            (format!("[:{name}:]"), &after[1..])
        } else {
            let is_first_in_class = is_in_class
                && (regex.ends_with("[^") || regex.ends_with('['))
                && !regex.trim_end_matches('^').ends_with(r"\[");
            let piece = match first {
                '[' | '&' | '~' if is_in_class => format!("\\{first}"),
                ']' if is_first_in_class => r"\]".to_owned(),
                // After a class such as `\w`, it begins no range.
                '-' if is_in_class
                    && [r"\w", r"\d", r"\s", "-"].iter().any(|end| regex.ends_with(end)) =>
                {
                    r"\-".to_owned()
                }
                ' ' => r"\x20".to_owned(),
                _ => first.to_string(),
            };
            is_in_class = piece == "[" || (is_in_class && piece != "]");
            (piece, &rest[first.len_utf8()..])
        };
        regex.push_str(&piece);
        rest = after;
    }
    regex
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_pcre_reads_so_matches_the_same() {
        for (pcre, matching, other) in [
            (r"^\Qa.b\E$", "a.b", "axb"),
            (r"^(?P<a>x)(?'b'y)(?<!z)(?<c>z)$", "xyz", "xy"),
            (r"^[[a&&b]+$", "[a&b", "c"),
            (r"^[]a]$", "]", "b"),
            (r"^[\w-.]+\/\<\_ $", "a-./<_ ", "a,/<_ "),
            (r"^[[:digit:]]{2}{x}$", "12{x}", "1{x}"),
            (r"^/é(?!x)", "/éy", "/éx"),
        ] {
            let regex = Pattern::try_from(translate(pcre, str::to_owned))
                .unwrap_or_else(|error| panic!("{pcre}: {error}"));
            assert_eq!(
                [matching, other].map(|text| matches!(regex.find(text.as_bytes()), Ok(Some(_)))),
                [true, false],
                "{pcre}"
            );
        }
    }
}
