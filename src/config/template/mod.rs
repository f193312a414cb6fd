//! Templates: text with variables, written `$name` or `$(name)`.
//!
//! `$$` is a literal `$`, and so is a `$` that no name follows.

mod builtin;
mod tlv;

use std::{fmt, sync::Arc};

pub use builtin::{Builtin, FieldSource, TlsVariable, TraceVariable, UnreservedBuiltin};
use http::HeaderName;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};

pub use self::tlv::Tlv;
use super::forms::templated;

/// A parsed template. No two literal parts are adjacent, and none is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct Template(Arc<[TemplatePart]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TemplatePart {
    Literal(String),
    Variable(Variable),
}

/// A variable in a template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Variable {
    Builtin(Builtin),
    /// A header, a cookie or a query parameter.
    Field(FieldSource, FieldName),
    /// A numbered capture group of a regex, from `$1` to `$9`.
    Capture(usize),
    /// A variable that `[variable]`, a `set` or a named capture group defines.
    Custom(VariableName),
}

/// The name of a header, a cookie or a query parameter, and how it is matched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FieldName {
    Header(HeaderName),
    /// Matches every header of this name as nginx does, treating `-` and `_` as equal. The name is
    /// stored with `_` only.
    NginxHeader(String),
    /// Matches a cookie as nginx does: its `=` may have spaces around it, and trailing spaces in
    /// its value are kept.
    NginxCookie(String),
    /// The name of a cookie or a query parameter.
    Exact(String),
}

impl Template {
    pub fn parse(mut text: &str) -> Result<Self, &'static str> {
        let mut parts = Vec::new();
        let mut literal = String::new();
        while let Some((before, after)) = text.split_once('$') {
            literal.push_str(before);
            let (name, rest) = match after.as_bytes() {
                [b'(', ..] => after[1..]
                    .split_once(')')
                    .filter(|(name, _)| !name.is_empty())
                    .ok_or("expected a name and `)` after `$(`")?,
                [b'$', ..] => ("", &after[1..]),
                [b'1'..=b'9', ..] => after.split_at(1),
                [b'0', ..] => ("", after),
                _ => after.split_at(
                    after.find(|letter| !is_name_character(letter)).unwrap_or(after.len()),
                ),
            };
            if name.is_empty() {
                literal.push('$');
            } else {
                if !literal.is_empty() {
                    parts.push(TemplatePart::Literal(std::mem::take(&mut literal)));
                }
                parts.push(TemplatePart::Variable(Variable::from_name(name)?));
            }
            text = rest;
        }
        literal.push_str(text);
        if !literal.is_empty() {
            parts.push(TemplatePart::Literal(literal));
        }
        Ok(Self(parts.into()))
    }

    /// Returns the template that expands to exactly `text`.
    pub fn literal(text: &str) -> Self {
        if text.is_empty() {
            Self::default()
        } else {
            Self([TemplatePart::Literal(text.to_owned())].into())
        }
    }

    pub fn parts(&self) -> &[TemplatePart] {
        &self.0
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.0.iter().filter_map(|part| match part {
            TemplatePart::Variable(variable) => Some(variable),
            TemplatePart::Literal(_) => None,
        })
    }

    /// Returns the whole text, or `None` if the template has a variable.
    pub fn as_literal(&self) -> Option<&str> {
        self.variables().next().is_none().then(|| self.literal_prefix())
    }

    /// Returns the text before the first variable.
    pub fn literal_prefix(&self) -> &str {
        if let Some(TemplatePart::Literal(text)) = self.0.first() { text } else { "" }
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&templated::<_, String>(deserializer)?).map_err(D::Error::custom)
    }
}

impl From<Variable> for Template {
    fn from(variable: Variable) -> Self {
        Self([TemplatePart::Variable(variable)].into())
    }
}

impl From<Builtin> for Template {
    fn from(builtin: Builtin) -> Self {
        Variable::Builtin(builtin).into()
    }
}

impl fmt::Display for Template {
    /// Writes the text that [`Template::parse`] reads as this template.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, part) in self.0.iter().enumerate() {
            let variable = match part {
                TemplatePart::Literal(text) => {
                    f.write_str(&text.replace('$', "$$"))?;
                    continue;
                }
                TemplatePart::Variable(variable) => variable,
            };
            let name = variable.name();
            // A capture such as `$1` is always one digit long, so no text can extend its name.
            let would_be_extended = !matches!(variable, Variable::Capture(_))
                && matches!(self.0.get(index + 1), Some(TemplatePart::Literal(next)) if next.starts_with(is_name_character));
            if would_be_extended || !name.chars().all(is_name_character) {
                write!(f, "$({name})")?;
            } else {
                write!(f, "${name}")?;
            }
        }
        Ok(())
    }
}

impl Variable {
    /// Returns the variable for a header of the request or of a response.
    pub fn header(source: FieldSource, name: HeaderName) -> Self {
        Self::Field(source, FieldName::Header(name))
    }

    /// Returns a name that [`Self::from_name`] reads as this variable.
    fn name(&self) -> String {
        let (source, field) = match self {
            Self::Builtin(builtin) => return builtin.name().to_owned(),
            Self::Capture(number) => return number.to_string(),
            Self::Custom(name) => return name.to_string(),
            Self::Field(source, field) => (source.prefix(), field),
        };
        match field {
            FieldName::NginxHeader(name) | FieldName::NginxCookie(name) => {
                format!("{source}~{name}")
            }
            FieldName::Exact(name) => format!("{source}_{name}"),
            FieldName::Header(name) => {
                let plain = format!("{source}_{}", name.as_str().replace('-', "_"));
                let is_ambiguous =
                    name.as_str().contains('_') || Builtin::from_name(&plain).is_some();
                if is_ambiguous { format!("{source}:{name}") } else { plain }
            }
        }
    }

    fn from_name(name: &str) -> Result<Self, &'static str> {
        if let [digit @ b'1'..=b'9'] = name.as_bytes() {
            return Ok(Self::Capture(usize::from(digit - b'0')));
        }
        if let Some(builtin) = Builtin::from_name(name) {
            return Ok(Self::Builtin(builtin));
        }
        let Some((source, field)) = FieldSource::split(name) else {
            return name.to_owned().try_into().map(Self::Custom);
        };
        let header = |name: &str| name.parse().map_err(|_| "expected the name of a header");
        let matches_like_nginx = name[..name.len() - field.len()].ends_with('~');
        let field = if matches_like_nginx && source.is_header() {
            let name: HeaderName = header(&field.replace('-', "_"))?;
            FieldName::NginxHeader(name.as_str().to_owned())
        } else if matches_like_nginx {
            FieldName::NginxCookie(field)
        } else if source.is_header() {
            FieldName::Header(header(&field)?)
        } else {
            FieldName::Exact(field)
        };
        Ok(Self::Field(source, field))
    }
}

/// The name of a custom variable. It is never that of a built-in variable.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct VariableName(Arc<str>);

impl VariableName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for VariableName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if Builtin::from_name(&name).is_some() || FieldSource::split(&name).is_some() {
            return Err("a built-in variable has this name; choose another");
        }
        let is_valid = name.len() <= 128
            && name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(is_name_character);
        is_valid
            .then(|| Self(name.into()))
            .ok_or("expected a variable's name: ASCII letters, digits and `_`")
    }
}

impl fmt::Display for VariableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn is_name_character(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> String {
        let show = |part: &TemplatePart| match part {
            TemplatePart::Literal(text) => text.clone(),
            TemplatePart::Variable(Variable::Builtin(builtin)) => format!("<{}>", builtin.name()),
            TemplatePart::Variable(Variable::Field(_, FieldName::Header(name))) => {
                format!("<:{name}>")
            }
            TemplatePart::Variable(Variable::Field(_, FieldName::Exact(name))) => {
                format!("<={name}>")
            }
            TemplatePart::Variable(Variable::Field(
                _,
                FieldName::NginxHeader(name) | FieldName::NginxCookie(name),
            )) => format!("<~{name}>"),
            TemplatePart::Variable(Variable::Capture(number)) => format!("<{number}>"),
            TemplatePart::Variable(Variable::Custom(name)) => format!("[{name}]"),
        };
        Template::parse(text).unwrap().parts().iter().map(show).collect()
    }

    #[test]
    fn a_dollar_begins_a_variable_only_before_a_name() {
        for (text, expected) in [
            ("$scheme://$(host)x$target", "<scheme>://<host>x<target>"),
            ("$$host $ $0 é$é$", "$host $ $0 é$é$"),
            ("$(header~A-b_c)$(cookie~a-b)", "<~a_b_c><~a-b>"),
            ("$12$mine", "<1>2[mine]"),
            ("$header_X_Y $(header:a_b) $cookie_a_b$(param:a.b)", "<:x-y> <:a_b> <=a_b><=a.b>"),
        ] {
            assert_eq!(outline(text), expected);
        }
        for text in ["$(", "$()", "$(a b)", "$(header:a b)", "$(12)"] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }
}
