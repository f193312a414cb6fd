//! `cors`: which other origins may use a route from a browser.

use std::fmt;

use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CasedHeaderName, MethodName};
use crate::config::{
    ConfigDuration,
    forms::{FromShorthand, OneOrMany, is_default},
};

/// The settings for Cross-Origin Resource Sharing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cors {
    /// The origins that are allowed, such as `"https://app.example.com"`,
    /// `"https://*.example.com"`, or `"*"` for all.
    pub origins: OneOrMany<AllowedOrigin>,
    /// The methods that the allowed origins may use. Browsers always allow GET, HEAD and POST.
    ///
    /// Default: any.
    pub methods: Option<OneOrMany<MethodName>>,
    /// The request headers that the allowed origins may send, besides those that browsers always
    /// allow.
    ///
    /// Default: any.
    pub headers: Option<OneOrMany<CasedHeaderName>>,
    /// The response headers that scripts from the allowed origins may read, besides those that
    /// browsers always expose.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expose_headers: OneOrMany<CasedHeaderName>,
    /// Whether cross-origin requests may carry cookies and other credentials. It cannot be combined
    /// with the origin `"*"`.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub credentials: bool,
    /// How long a browser may keep the answer to a preflight request.
    ///
    /// Default: `"10m"`.
    pub max_age: Option<ConfigDuration>,
}

impl Cors {
    pub fn allows_any_origin(&self) -> bool {
        self.origins.contains(&AllowedOrigin::Any)
    }
}

impl FromShorthand for Cors {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { origins: AllowedOrigin::try_from(text)?.into(), ..Self::default() })
    }
}

/// One entry of `origins`, in the form that browsers send: in lower case, and without a default
/// port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum AllowedOrigin {
    Any,
    Exact(String),
    /// The text before and after the `*`.
    Subdomains(String, String),
}

impl AllowedOrigin {
    pub fn matches(&self, origin: &[u8]) -> bool {
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._".contains(byte);
        match self {
            Self::Any => true,
            Self::Exact(allowed) => origin == allowed.as_bytes(),
            Self::Subdomains(scheme, domain) => origin
                .strip_prefix(scheme.as_bytes())
                .and_then(|rest| rest.strip_suffix(domain.as_bytes()))
                .is_some_and(|labels| !labels.is_empty() && labels.iter().all(is_in_name)),
        }
    }
}

impl TryFrom<String> for AllowedOrigin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_ascii_lowercase();
        if text == "*" {
            return Ok(Self::Any);
        }
        let origin = text.strip_suffix('/').unwrap_or(&text);
        let (scheme, authority) = origin.split_once("://").ok_or(EXPECTED_ORIGIN)?;
        let authority = match scheme {
            "http" => authority.strip_suffix(":80").unwrap_or(authority),
            "https" => authority.strip_suffix(":443").unwrap_or(authority),
            _ => authority,
        };
        let domain = authority.strip_prefix("*.");
        let host = domain.unwrap_or(authority);
        if host.contains(['*', '/', '?', '#', '@'])
            || format!("{scheme}://{host}").parse::<Uri>().is_err()
        {
            return Err(EXPECTED_ORIGIN);
        }
        Ok(match domain {
            Some(domain) => Self::Subdomains(format!("{scheme}://"), format!(".{domain}")),
            None => Self::Exact(format!("{scheme}://{host}")),
        })
    }
}

impl fmt::Display for AllowedOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Exact(origin) => f.write_str(origin),
            Self::Subdomains(scheme, domain) => write!(f, "{scheme}*{domain}"),
        }
    }
}

const EXPECTED_ORIGIN: &str = r#"expected an origin without a path, such as "https://app.example.com" or "https://*.example.com", or "*""#;
