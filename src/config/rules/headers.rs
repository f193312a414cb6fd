//! The rules that change the headers of a request or a response.

use std::{ops::Deref, sync::Arc};

use http::{HeaderName, Method};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::config::{
    Condition, Pattern, Statuses, Template,
    forms::{OneOrMany, OrderedMap, is_default, templated},
    http::is_token,
};

/// One table of `request_headers` or `response_headers`. `remove` applies first, then `set`, and
/// then `add`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HeaderRules {
    /// The names of the headers to remove. A name that ends in `*` matches every header with that
    /// prefix.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub remove: OneOrMany<HeaderMatch>,
    /// The headers to set, each with a template or a list of templates. They replace any existing
    /// headers of the same name.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub set: OrderedMap<CasedHeaderName, Templates>,
    /// The headers to add, in the same form as for `set`. They follow any existing headers of the
    /// same name.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub add: OrderedMap<CasedHeaderName, Templates>,
    /// These header changes apply only to responses with these statuses.
    ///
    /// Default: all.
    pub statuses: Option<Statuses>,
    /// Whether the header changes of the enclosing route, site or listener apply too. `false` drops
    /// them.
    ///
    /// Default: `true`.
    pub inherit: Option<bool>,
}

/// `upstream_upgrade`: the `Upgrade` header that the upstream gets when a client asks for an
/// upgrade.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpstreamUpgrade {
    /// A template for the `Upgrade` header that the upstream gets. If it evaluates to an empty
    /// string, the request is sent without an upgrade.
    pub to: Template,
    /// If this [condition](#conditions) is false, the request is sent without an upgrade.
    ///
    /// Default: always.
    pub r#if: Option<Condition>,
}

/// A header name, together with the letter case that the config wrote it in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct CasedHeaderName {
    pub name: HeaderName,
    pub written: Arc<str>,
}

impl CasedHeaderName {
    /// Returns whether the header is hop-by-hop, or says where a body ends.
    pub fn is_framing(&self) -> bool {
        matches!(
            self.name.as_str(),
            "connection"
                | "content-length"
                | "expect"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    }
}

impl TryFrom<String> for CasedHeaderName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text
            .trim()
            .parse()
            .map_err(|_| r#"expected the name of a header, such as "X-Request-Id""#)?;
        Ok(Self { name, written: text.trim().into() })
    }
}

/// A header name, or a prefix of names that is written with a trailing `*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum HeaderMatch {
    Exact(CasedHeaderName),
    Prefix(String),
}

impl TryFrom<String> for HeaderMatch {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let start = text.trim().strip_suffix('*').map(str::to_ascii_lowercase);
        let exact = text.try_into()?;
        Ok(start.map_or(Self::Exact(exact), Self::Prefix))
    }
}

/// One template, or a list of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Templates(pub OneOrMany<Template>);

impl From<Template> for Templates {
    fn from(template: Template) -> Self {
        Self(template.into())
    }
}

impl FromIterator<Template> for Templates {
    fn from_iter<I: IntoIterator<Item = Template>>(templates: I) -> Self {
        Self(templates.into_iter().collect())
    }
}

impl Deref for Templates {
    type Target = [Template];

    fn deref(&self) -> &[Template] {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Templates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        templated(deserializer).map(Self)
    }
}

/// Replaces the prefix `from` by `to`, or the whole value by `to` if `regex` matches it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    /// A template for the prefix to replace.
    pub from: Option<Template>,
    /// If this regex matches, the whole value is replaced. Use it instead of `from`.
    pub regex: Option<Pattern>,
    /// A template for the replacement text.
    pub to: Template,
}

/// `rewrite_cookies`: changes to an upstream's `Set-Cookie` headers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CookieRules {
    /// Rewrites the `Domain` attribute. It takes a [replacement](#replacements) or a list of them.
    /// Here, `from` must match the whole domain.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub domain: OneOrMany<Replacement>,
    /// Rewrites the `Path` attribute. It takes a replacement or a list of them. `from` matches the
    /// start of the path.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub path: OneOrMany<Replacement>,
    /// Sets or removes other attributes: `{ set = ["Secure", "SameSite=Lax"], remove = [] }`. In a
    /// list of such tables, the first that matches the cookie applies.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub flags: OneOrMany<CookieFlags>,
}

/// One entry of `rewrite_cookies.flags`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CookieFlags {
    /// This entry of `flags` applies only to cookies whose name matches this regex.
    ///
    /// Default: any.
    pub regex: Option<Pattern>,
    /// The attributes to set, such as `"Secure"` or `"SameSite=Lax"`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub set: OneOrMany<Attribute>,
    /// The attributes to remove.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub remove: OneOrMany<Attribute>,
}

/// A cookie attribute, such as `Secure` or `SameSite=Lax`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Attribute(pub String);

impl TryFrom<String> for Attribute {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        text.splitn(2, '=')
            .all(is_token)
            .then(|| Self(text.to_owned()))
            .ok_or(r#"expected an attribute of a cookie, such as "Secure" or "SameSite=Lax""#)
    }
}

/// An HTTP method other than CONNECT, in upper case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct MethodName(pub Method);

impl TryFrom<String> for MethodName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let method = text
            .trim()
            .to_ascii_uppercase()
            .parse()
            .ok()
            .filter(|method| method != Method::CONNECT);
        method.map(Self).ok_or(r#"expected a method other than CONNECT, such as "GET""#)
    }
}
