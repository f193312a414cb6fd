//! Checks each directive's name, context and syntax against the table.
//!
//! Later stages see only the directives that pass, so they can rely on the number of arguments, and
//! on keywords being in lower case.

use std::{collections::HashMap, ops::RangeInclusive, sync::LazyLock};

use super::{
    ignored::IGNORED,
    spec::{Context, Spec, Support, Syntax},
    table::{REMOVE, TABLE, WILDCARDS},
};
use crate::{
    config::closest_match,
    nginx::{diagnostic::quote, syntax::Directive, translator::Translator},
};

/// Reports and removes the directives in `block`, at any depth, that are invalid, unsupported or
/// without effect.
pub fn validate_block(translator: &Translator, block: &mut Directive, context: Context) {
    let Some(children) = &mut block.block else { return };
    children.retain_mut(|directive| validate_directive(translator, directive, context));

    let mut first_spans = HashMap::new();
    for directive in children.iter() {
        let name = directive.name.as_str();
        if !UNIQUE_ACCESS_DIRECTIVES.contains(&name) {
            continue;
        }
        if let Some(&first) = first_spans.get(name) {
            let first = translator.describe_line(first, directive.span);
            translator.error(directive, format!("is duplicate; remove it, or the one at {first}"));
        } else {
            first_spans.insert(name, directive.span);
        }
    }
}

pub fn is_allowed_in(name: &str, context: Context) -> bool {
    specs_of(name).iter().any(|spec| spec.contexts.contains(&context))
}

pub fn is_allowed_only_in(name: &str, context: Context) -> bool {
    let specs = specs_of(name);
    !specs.is_empty() && specs.iter().all(|spec| spec.contexts == [context])
}

/// Reports any problem with `directive`, and returns whether later stages should see the directive.
fn validate_directive(
    translator: &Translator,
    directive: &mut Directive,
    context: Context,
) -> bool {
    let (syntax, support) = match look_up(&directive.name, context) {
        Ok(found) => found,
        Err(message) => {
            translator.error_in(directive, message);
            return false;
        }
    };

    // nginx reads keywords in any case.
    let takes_keywords = matches!(syntax, Some(Syntax::Flag | Syntax::Keyword(_)))
        || matches!(support, Support::UnsupportedUnless(..) | Support::IgnoredUnless(..))
        || is_keyword_list(&directive.name);
    if takes_keywords {
        for arg in &mut directive.args {
            arg.make_ascii_lowercase();
        }
    }

    let syntax_error = || check_syntax(syntax?, directive);
    let error = match support {
        Support::Unsupported(_) => None,
        Support::Supported | Support::UnsupportedUnless(..) => syntax_error(),
        Support::Ignored(_) if matches!(syntax, Some(Syntax::Entries(_))) => syntax_error(),
        Support::Harmless(_) | Support::Ignored(_) | Support::IgnoredUnless(..) => {
            syntax_error().or_else(|| check_missing_semicolon(directive))
        }
    };
    if let Some(message) = error {
        translator.error_in(directive, message);
        return false;
    }

    match support {
        Support::Supported => {
            if let Some(Syntax::Block(_)) = syntax
                && let Some(inner) = context.enter(&directive.name)
            {
                validate_block(translator, directive, inner);
            }
            return true;
        }
        Support::IgnoredUnless(values, consequence) => {
            if !has_one_of(directive, values) {
                translator.warn(directive, consequence);
            }
            // The directive is kept, so that there is no second warning about nginx's default for
            // it.
            return true;
        }
        Support::Harmless(text) => translator.info(directive, text),
        Support::Ignored(consequence) => translator.warn(directive, consequence),
        Support::UnsupportedUnless(values, _) if has_one_of(directive, values) => {}
        Support::UnsupportedUnless(_, advice) | Support::Unsupported(advice) => {
            translator.error(directive, format!("is not supported; {advice}"));
        }
    }
    false
}

/// Finds the directive `name` in the table, or returns an error message. A wildcard has no syntax
/// to check.
fn look_up(name: &str, context: Context) -> Result<(Option<&'static Syntax>, Support), String> {
    let specs = specs_of(name);
    if let Some(spec) = specs.iter().find(|spec| spec.contexts.contains(&context)) {
        return Ok((Some(&spec.syntax), spec.support));
    }
    if !specs.is_empty() {
        let mut contexts: Vec<_> = specs.iter().flat_map(|spec| spec.contexts).collect();
        // A context in `stream` is suggested for a directive in `http`, or the reverse, only if
        // there is no other.
        let is_same_subsystem = |other: &&Context| other.is_stream() == context.is_stream();
        if contexts.iter().any(is_same_subsystem) {
            contexts.retain(is_same_subsystem);
        }
        let allowed: Vec<_> = contexts.iter().map(|context| context.description()).collect();
        return Err(format!(
            "{} directive is not allowed here, in {}; move it to {}",
            quote(name),
            context.description(),
            join_with_or(&allowed),
        ));
    }
    if let Some(&(_, support)) = WILDCARDS.iter().find(|(pattern, _)| matches(pattern, name)) {
        return Ok((None, support));
    }
    let advice = match closest_match(name, SPECS.keys().copied()) {
        Some(similar) => format!("did you mean `{similar}`?"),
        None => REMOVE.to_owned(),
    };
    Err(format!("unknown directive {}; {advice}", quote(name)))
}

/// Returns an error message if `directive` does not have the form that `syntax` describes.
fn check_syntax(syntax: &Syntax, directive: &Directive) -> Option<String> {
    let name = || quote(&directive.name);
    let (arg_counts, keywords): (_, &[&str]) = match syntax {
        Syntax::Simple(counts) | Syntax::Block(counts) | Syntax::Entries(counts) => (counts, &[]),
        Syntax::Flag => (&(1..=1), &["on", "off"]),
        Syntax::Keyword(keywords) => (&(1..=1), keywords),
    };
    let needs_block = matches!(syntax, Syntax::Block(_) | Syntax::Entries(_));
    if needs_block && directive.block.is_none() {
        return Some(format!("directive {} has no opening \"{{\"", name()));
    }
    if !needs_block && directive.block.is_some() {
        return Some(unexpected_block(directive));
    }
    if !arg_counts.contains(&directive.args.len()) {
        let is_too_many = directive.args.len() > *arg_counts.end();
        return Some(format!(
            "invalid number of arguments in {} directive, it takes {}{}",
            name(),
            describe_counts(arg_counts),
            if is_too_many { "; has this line lost its `;`?" } else { "" },
        ));
    }
    if !keywords.is_empty() && !has_one_of(directive, keywords) {
        let keywords: Vec<_> = keywords.iter().map(|keyword| quote(keyword)).collect();
        return Some(format!(
            "invalid value {} in {} directive, it must be {}",
            quote(directive.arg(0)),
            name(),
            join_with_or(&keywords),
        ));
    }
    None
}

/// Returns an error message if an ignored directive seems to lack its `;`.
///
/// Nothing else reads the arguments of such a directive. So a block or an access rule that had
/// become part of them would be dropped silently.
fn check_missing_semicolon(directive: &Directive) -> Option<String> {
    if directive.block.is_some() {
        return Some(unexpected_block(directive));
    }
    let is_access_directive = |word: &str| {
        ["deny", "internal"].contains(&word) || UNIQUE_ACCESS_DIRECTIVES.contains(&word)
    };
    let swallowed = directive.args.iter().skip(1).find(|arg| is_access_directive(arg))?;
    Some(format!(
        "{} directive has {} among its arguments; has this line lost its `;`?",
        quote(&directive.name),
        quote(swallowed),
    ))
}

fn unexpected_block(directive: &Directive) -> String {
    format!("{} directive takes no block; has this line lost its `;`?", quote(&directive.name))
}

/// Returns whether `directive` has exactly one argument, and that is among `values`.
fn has_one_of(directive: &Directive, values: &[&str]) -> bool {
    directive.args.len() == 1 && values.contains(&directive.arg(0))
}

/// Matches `name` against a pattern that begins or ends with `*`, or both.
fn matches(pattern: &str, name: &str) -> bool {
    let literal = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => name.contains(literal),
        (true, false) => name.ends_with(literal),
        (false, _) => name.starts_with(literal),
    }
}

fn describe_counts(counts: &RangeInclusive<usize>) -> String {
    match (*counts.start(), *counts.end()) {
        (0, 0) => "none".to_owned(),
        (min, usize::MAX) => format!("at least {min}"),
        (min, max) if min == max => min.to_string(),
        (min, max) => format!("{min} to {max}"),
    }
}

/// Joins `items` as "a, b or c".
fn join_with_or(items: &[impl AsRef<str>]) -> String {
    let items: Vec<_> = items.iter().map(AsRef::as_ref).collect();
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => items.concat(),
    }
}

fn specs_of(name: &str) -> &'static [&'static Spec] {
    SPECS.get(name).map_or(&[], Vec::as_slice)
}

/// The rows of the table by directive name. The first row that allows a context applies in it.
static SPECS: LazyLock<HashMap<&str, Vec<&Spec>>> = LazyLock::new(|| {
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for spec in TABLE.iter().chain(IGNORED) {
        for name in spec.names() {
            by_name.entry(name).or_default().push(spec);
        }
    }
    by_name
});

/// Access control directives that may appear only once in a block, as in nginx.
///
/// For other directives the last one wins. Here that would let a second one switch off the first.
const UNIQUE_ACCESS_DIRECTIVES: [&str; 11] = [
    "auth_basic",
    "auth_basic_user_file",
    "auth_request",
    "limit_except",
    "real_ip_header",
    "real_ip_recursive",
    "satisfy",
    "ssl_client_certificate",
    "ssl_crl",
    "ssl_verify_client",
    "ssl_verify_depth",
];

/// Returns whether the arguments of the directive `name` are a list of keywords.
fn is_keyword_list(name: &str) -> bool {
    name.ends_with("_next_upstream")
        || name.ends_with("_cache_use_stale")
        || ["gzip_proxied", "ssl_protocols"].contains(&name)
}
