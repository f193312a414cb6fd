//! `[variable.NAME]`: custom variables, which are templates or lookup tables like nginx's `map`.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Builtin, Condition, FieldSource, HostPattern, Pattern, RealIp, Template, UnreservedBuiltin,
    Variable, VariableName,
    forms::{FromShorthand, OrderedMap, Shorthand, is_default, templated},
    networks::Network,
    rules::{HasReferences, Reference},
};

/// A custom variable, with a summary of what it depends on. The summary is computed once, because a
/// map can be long and every listener may ask for it.
#[derive(Clone, Debug, PartialEq, JsonSchema)]
#[schemars(with = "Shorthand<Map>", inline)]
pub struct VariableDefinition {
    pub map: Map,
    /// The variables that the map uses directly.
    pub uses: UsedVariables,
    /// Whether the moment of evaluation matters. It does if the map reads a built-in variable that
    /// changes during the transfer, or sets a named capture group.
    pub depends_on_evaluation_order: bool,
}

impl<'de> Deserialize<'de> for VariableDefinition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        templated(deserializer).map(|Shorthand::<Map>(map)| map.into())
    }
}

impl From<Map> for VariableDefinition {
    fn from(map: Map) -> Self {
        let references = map.references();
        let sets_groups =
            references.iter().any(|reference| matches!(reference, Reference::Defines(_)));
        let uses = UsedVariables::of(references.into_iter().filter_map(|reference| {
            if let Reference::Template(template) = reference { Some(template) } else { None }
        }));
        let depends_on_evaluation_order = sets_groups
            || !uses.builtins.iter().all(|builtin| builtin.is_fixed_before_transfer())
            || !uses.unreserved().all(UnreservedBuiltin::is_fixed_before_transfer);
        Self { map, uses, depends_on_evaluation_order }
    }
}

/// The variables that a set of templates reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsedVariables {
    pub builtins: HashSet<Builtin>,
    /// The parts of HTTP messages that variables such as `$header_NAME` read.
    pub field_sources: HashSet<FieldSource>,
    pub custom: HashSet<VariableName>,
}

impl UsedVariables {
    pub(super) fn of<'a>(templates: impl IntoIterator<Item = &'a Template>) -> Self {
        let mut used = Self::default();
        for variable in templates.into_iter().flat_map(Template::variables) {
            match variable {
                Variable::Builtin(builtin) => used.builtins.insert(*builtin),
                Variable::Field(source, _) => used.field_sources.insert(*source),
                Variable::Custom(name) => used.custom.insert(name.clone()),
                Variable::Capture(_) => continue,
            };
        }
        used
    }

    /// Returns the built-in variables among [`Self::custom`].
    pub fn unreserved(&self) -> impl Iterator<Item = UnreservedBuiltin<'_>> {
        self.custom.iter().filter_map(|name| UnreservedBuiltin::named(name.as_str()))
    }
}

/// A lookup table. Its fields are tried in the order in which they are declared.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Map {
    /// Gives the `value` of the first entry whose [condition](#conditions) is true:
    /// `[{ if = "$cookie_admin", value = "a" }]`. It needs no `from`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub cases: Vec<Case>,
    /// A template for the value to look up.
    pub from: Option<Template>,
    /// If the value of `from` is the address of one of these trusted proxies, `networks` is matched
    /// against the client address that the proxy reports instead. It takes the keys of
    /// [`real_ip`](#real_ip).
    ///
    /// Default: none.
    pub real_ip: Option<RealIp>,
    /// Matches the whole value, case-insensitively.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub values: OrderedMap<String, Template>,
    /// Matches the value as a host name, in the forms that a route's `host` takes.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: OrderedMap<HostPattern, Template>,
    /// Matches the value as an IP address. The narrowest network that contains it wins.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub networks: OrderedMap<Network, Template>,
    /// Matches the value against regexes. The first one that matches wins.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub patterns: OrderedMap<Pattern, Template>,
    /// Picks a result by a hash of the value, like `split_clients` in nginx:
    /// `[{ percent = 5, value = "b" }]`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub shares: Vec<Share>,
    /// The result if nothing matches.
    ///
    /// Default: `""`.
    #[serde(skip_serializing_if = "is_default")]
    pub default: Template,
    /// Whether the variable is evaluated only once, and keeps that value for the rest of the
    /// request.
    ///
    /// Default: `true`.
    pub cache: Option<bool>,
}

impl Map {
    pub(super) fn has_entries(&self) -> bool {
        !(self.values.is_empty()
            && self.hosts.is_empty()
            && self.networks.is_empty()
            && self.patterns.is_empty()
            && self.shares.is_empty())
    }
}

impl FromShorthand for Map {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { default: Template::parse(&text)?, ..Self::default() })
    }
}

/// One entry of `cases`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Case {
    /// The condition to test.
    pub r#if: Condition,
    /// A template for the result.
    pub value: Template,
}

/// One entry of `shares`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Share {
    /// The percentage of values that get this result, from 0.01 to 100.
    pub percent: Percent,
    /// A template for the result.
    pub value: Template,
}

/// A percentage, stored in hundredths of a percent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Percent(pub u32);

impl Percent {
    /// One hundred percent.
    pub const ALL: u32 = 10_000;
}

impl TryFrom<String> for Percent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim().trim_end_matches('%');
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        match format!("{whole}{fraction:0<2}").parse() {
            Ok(hundredths) if fraction.len() <= 2 && (1..=Self::ALL).contains(&hundredths) => {
                Ok(Self(hundredths))
            }
            _ => Err("expected a percentage from 0.01 to 100"),
        }
    }
}
