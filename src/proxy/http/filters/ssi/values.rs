//! The variables and the conditions of server-side includes.

use std::{cell::RefCell, collections::HashMap};

use jiff::{Timestamp, fmt::strtime, tz::TimeZone};

use crate::{
    config::{Pattern, Template, TemplatePart, Variable},
    nginx,
    observe::local_time,
    session::{MarkedBytes, Session},
};

pub struct Values<'a> {
    pub session: &'a Session,
    /// What `set` has stored, by its name in lower case.
    pub page_variables: &'a RefCell<HashMap<Vec<u8>, Vec<u8>>>,
    pub time_format: &'a [u8],
}

impl Values<'_> {
    /// Returns a variable of the page, one of nginx's built-in ones, or one of the config.
    pub fn get(&self, name: &[u8]) -> Option<MarkedBytes> {
        let name = name.to_ascii_lowercase();
        if let Some(value) = self.page_variables.borrow().get(&name) {
            return Some(MarkedBytes::unmarked(value.clone()));
        }
        let name = str::from_utf8(&name).ok()?;
        let builtin = match name {
            "date_local" => return format_time(self.time_format, &local_time(Timestamp::now())),
            "date_gmt" => {
                // `%Z` is to give this name, and not `UTC`.
                let format = String::from_utf8_lossy(self.time_format).replace("%Z", "GMT");
                let now = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
                return format_time(format.as_bytes(), &now);
            }
            _ => nginx::builtin_template(name),
        };
        let template = template_for(name, builtin.as_deref())?;
        match template.parts() {
            // Pages are written for nginx, which has no variable with a name such as `path`.
            [TemplatePart::Variable(Variable::Builtin(_) | Variable::Field(..))]
                if builtin.is_none() =>
            {
                return None;
            }
            [TemplatePart::Variable(variable)] => {
                self.session.write_variable(variable, &mut Vec::new())?
            }
            _ => {}
        }
        Some(self.session.evaluate(&template))
    }

    pub fn set(&self, name: &[u8], value: Vec<u8>) -> Result<(), &'static str> {
        let mut variables = self.page_variables.borrow_mut();
        variables.remove(&name.to_ascii_lowercase());
        let size: usize = variables.iter().map(|(name, value)| name.len() + value.len()).sum();
        if variables.len() >= MAX_VARIABLES || value.len() > MAX_VALUE || size > MAX_TOTAL {
            return Err("the page has too many variables, or a value that is too long");
        }
        variables.insert(name.to_ascii_lowercase(), value);
        Ok(())
    }

    /// Replaces each `$name` and `${name}` in `text`. A backslash makes a `$` or a quote literal.
    pub fn expand(&self, mut text: &[u8]) -> Result<MarkedBytes, &'static str> {
        let mut output = MarkedBytes::default();
        while output.bytes.len() <= MAX_VALUE {
            text = match text {
                [] => return Ok(output),
                [b'$', rest @ ..] => {
                    let (name, rest) = split_name(rest).ok_or("a `$` has no name after it")?;
                    output.append(&self.get(name).unwrap_or_default());
                    rest
                }
                [b'\\', byte @ (b'$' | b'\\' | b'\'' | b'"'), rest @ ..] | [byte, rest @ ..] => {
                    output.bytes.push(*byte);
                    rest
                }
            };
        }
        Err("a value is too long")
    }

    /// Tests `$name`, `$name = text` or `$name = /regex/`, or the opposite with `!=`.
    pub fn holds(&self, expression: &[u8]) -> Result<bool, &'static str> {
        let end = expression.iter().position(|byte| b" =!".contains(byte));
        let (left, rest) = expression.split_at(end.unwrap_or(expression.len()));
        let left = self.expand(left)?;
        let (is_negated, right) = match rest.trim_ascii() {
            [] => return Ok(!left.bytes.is_empty()),
            [b'=', right @ ..] => (false, right.trim_ascii()),
            [b'!', b'=', right @ ..] => (true, right.trim_ascii()),
            _ => return Err(INVALID_EXPRESSION),
        };
        let is_equal = match right {
            [b'/', regex @ .., b'/'] => self.session.matches(&compile(regex)?, &left),
            [b'/', ..] => return Err(INVALID_EXPRESSION),
            [b'\\', text @ ..] if text.starts_with(b"/") => self.expand(text)?.bytes == left.bytes,
            text => self.expand(text)?.bytes == left.bytes,
        };
        if self.session.evaluation_failed() {
            return Err("a regex has exceeded its limit");
        }
        Ok(is_equal != is_negated)
    }
}

/// Returns the template for the variable `name`. `builtin` is its text if nginx has that variable.
/// No part of the name is ever read as the syntax of a template.
fn template_for(name: &str, builtin: Option<&str>) -> Option<Template> {
    if name.contains(')') {
        return None;
    }
    let text = match builtin {
        Some(builtin) if name.as_bytes().iter().all(|&byte| is_in_name(byte)) => builtin.to_owned(),
        // This is a name such as `cookie_a-b`, which would end at its `-` without parentheses.
        Some(field) => format!("$({})", field.strip_prefix('$')?),
        None => format!("$({name})"),
    };
    Template::parse(&text).ok()
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn format_time(format: &[u8], time: &jiff::ZonedDateTime) -> Option<MarkedBytes> {
    strtime::format(format, time).ok().map(MarkedBytes::unmarked)
}

/// Splits off the name that follows a `$`.
fn split_name(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = text.strip_prefix(b"{");
    let start = inside.unwrap_or(text);
    let length = start.iter().take_while(|&&byte| is_in_name(byte)).count();
    let (name, rest) = start.split_at(length);
    let rest = if inside.is_some() { rest.strip_prefix(b"}")? } else { rest };
    (!name.is_empty()).then_some((name, rest))
}

fn compile(regex: &[u8]) -> Result<Pattern, &'static str> {
    let text = str::from_utf8(regex).ok().filter(|text| text.len() <= MAX_REGEX);
    let regex = text.and_then(|text| text.replace("\\$", "$").try_into().ok());
    regex.ok_or("the regex is invalid or too long")
}

const INVALID_EXPRESSION: &str = "`expr` is not a variable, a comparison or a regex match";

/// The longest value of a variable or a block. nginx allows an included value 4 KiB by default.
pub const MAX_VALUE: usize = 64 << 10;

// The limits for all variables of a page, which bound its memory.
const MAX_VARIABLES: usize = 256;
const MAX_TOTAL: usize = 256 << 10;

/// A regex is compiled on the worker, so it must be short. nginx has the same limit.
const MAX_REGEX: usize = 256;
