//! Conditions, which are the values of `if`, `unless` and `when`.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{Referer, SecureLink, Templates};
use crate::config::{
    Builtin, Networks, Pattern, Template,
    forms::{OneOrMany, TextOrTable, templated},
};

/// A test that a request or a connection passes or fails.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    Value(Template, Predicate),
    /// Tests whether a file exists. This has to wait for the disk, so it is allowed only as the
    /// whole condition of a step.
    Exists(Template, FileKind),
    /// Tests whether the request's `Referer` is one of these.
    Referer(OneOrMany<Referer>),
    SecureLink(Box<SecureLink>),
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
}

impl Condition {
    /// Returns the condition that `value` is neither empty nor `0`.
    pub fn is_truthy(value: impl Into<Template>) -> Self {
        Self::Value(value.into(), Predicate::IsTruthy)
    }

    /// Returns the condition that `variable` is exactly `text`.
    pub fn equals(variable: Builtin, text: &str) -> Self {
        Self::Value(variable.into(), Predicate::Equals(Template::literal(text).into()))
    }

    pub fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }
}

/// The test that a condition applies to its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Predicate {
    /// The value is neither empty nor `0`.
    IsTruthy,
    Equals(Templates),
    Matches(Pattern),
    In(Networks),
}

/// The kind of file that `exists` looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Directory,
    Executable,
    Any,
}

/// A condition as it is written, before its combination of keys has been checked.
#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ConditionTable {
    /// A template for the value that `is`, `matches` or `in` tests.
    value: Option<Template>,
    /// The condition is true if `value` equals this template, or any template in a list.
    is: Option<Templates>,
    /// The condition is true if `value` matches this regex. Its capture groups become variables.
    matches: Option<Pattern>,
    /// The condition is true if `value` is an IP address in these networks.
    r#in: Option<Networks>,
    /// The condition is true if the file at this path exists. The path is a template. `exists` is
    /// allowed only as the whole `if` or `unless` of an http step.
    exists: Option<Template>,
    /// The kind of file that `exists` looks for: `"file"`, `"directory"`, `"executable"` or
    /// `"any"`.
    ///
    /// Default: `"file"`.
    kind: Option<FileKind>,
    /// The condition is true if the request's `Referer` is in this list, like `valid_referers` in
    /// nginx: `["none", "example.com", "*.example.com/shop/"]`. A regex after `~` is matched
    /// against the URL without its scheme, and a regex after `host~` against the host.
    referer: Option<OneOrMany<Referer>>,
    /// The condition is true if the request has a [valid signature](#secure_link) that has not
    /// expired.
    secure_link: Option<Box<SecureLink>>,
    /// The condition is true if every condition in this list is true.
    all: Option<Vec<Condition>>,
    /// The condition is true if at least one condition in this list is true.
    any: Option<Vec<Condition>>,
    /// The condition is true if this other condition is false.
    not: Option<Box<Condition>>,
}

impl ConditionTable {
    /// Returns `None` unless the keys form exactly one condition.
    fn into_condition(self) -> Option<Condition> {
        let tests = [
            self.is.map(Predicate::Equals),
            self.matches.map(Predicate::Matches),
            self.r#in.map(Predicate::In),
        ];
        let mut tests = tests.into_iter().flatten();
        let has_stray_kind = self.kind.is_some() && self.exists.is_none();
        let conditions = [
            self.value
                .map(|value| Condition::Value(value, tests.next().unwrap_or(Predicate::IsTruthy))),
            self.exists.map(|path| Condition::Exists(path, self.kind.unwrap_or(FileKind::File))),
            self.referer.map(Condition::Referer),
            self.secure_link.map(Condition::SecureLink),
            self.all.map(Condition::All),
            self.any.map(Condition::Any),
            self.not.map(Condition::Not),
        ];
        let mut conditions = conditions.into_iter().flatten();
        let condition = conditions.next()?;
        let has_extra_keys =
            conditions.next().is_some() || tests.next().is_some() || has_stray_kind;
        if has_extra_keys { None } else { Some(condition) }
    }
}

impl<'de> Deserialize<'de> for Condition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match templated(deserializer)? {
            TextOrTable::Text(text) => {
                let value = Template::parse(text.trim()).map_err(D::Error::custom)?;
                // Reject an expression such as "$a == 1". As a template, it would always be true.
                if value.as_literal().is_some() || text.trim().contains(' ') {
                    return Err(D::Error::custom(r#"expected a variable, or a table such as `{ value = "$method", is = "POST" }`"#));
                }
                Ok(Self::Value(value, Predicate::IsTruthy))
            }
            TextOrTable::Table(ConditionTable { secure_link: Some(link), .. }) if !link.is_complete() => {
                Err(D::Error::custom("`secure_link` needs either a `secret` that is not empty, or `md5` without `message`"))
            }
            TextOrTable::Table(table) => ConditionTable::into_condition(table).ok_or_else(|| {
                D::Error::custom("expected `value` with one of `is`, `matches` and `in`; or just one of `exists`, `referer`, `secure_link`, `all`, `any` and `not`")
            }),
        }
    }
}

impl Serialize for Condition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut table = ConditionTable::default();
        match self.clone() {
            Self::Value(value, predicate) => {
                match predicate {
                    Predicate::IsTruthy if is_bare_condition(&value) => {
                        return value.serialize(serializer);
                    }
                    Predicate::IsTruthy => {}
                    Predicate::Equals(others) => table.is = Some(others),
                    Predicate::Matches(regex) => table.matches = Some(regex),
                    Predicate::In(networks) => table.r#in = Some(networks),
                }
                table.value = Some(value);
            }
            Self::Exists(path, kind) => {
                table.exists = Some(path);
                table.kind = Some(kind);
            }
            Self::Referer(referers) => table.referer = Some(referers),
            Self::SecureLink(link) => table.secure_link = Some(link),
            Self::All(parts) => table.all = Some(parts),
            Self::Any(parts) => table.any = Some(parts),
            Self::Not(opposite) => table.not = Some(opposite),
        }
        table.serialize(serializer)
    }
}

/// Returns whether `value` may be written as a condition by itself, without a table.
fn is_bare_condition(value: &Template) -> bool {
    value.as_literal().is_none() && !value.to_string().contains(char::is_whitespace)
}
