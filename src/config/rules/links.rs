//! The conditions that protect links: `referer` and `secure_link`.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{Pattern, Template};

/// One entry of `referer`, in the syntax of nginx's `valid_referers`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum Referer {
    /// The request has no `Referer`.
    None,
    /// Its `Referer` is not an HTTP URL, because a proxy has overwritten it.
    Blocked,
    /// A host in lower case, which may begin with `*.` or end with `.*`, and a prefix of the path.
    Site { host: String, path: String },
    /// Matches the URL after its scheme.
    Regex(Pattern),
    /// Matches the host alone.
    HostRegex(Pattern),
}

impl TryFrom<String> for Referer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let pattern = |regex: &str| Pattern::try_from(regex.to_owned());
        match text.split_once('~') {
            Some(("", regex)) => return pattern(regex).map(Self::Regex),
            Some(("host", regex)) => return pattern(regex).map(Self::HostRegex),
            _ => {}
        }
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let name = host.strip_prefix("*.").or(host.strip_suffix(".*")).unwrap_or(host);
        match text {
            "none" => Ok(Self::None),
            "blocked" => Ok(Self::Blocked),
            _ if name.is_empty() || name.contains(['*', ' ']) || path.starts_with("//") => Err(
                r#"expected "none", "blocked", a regex after `~`, or a host without a scheme, such as "*.example.com""#.to_owned(),
            ),
            _ => Ok(Self::Site { host: host.to_ascii_lowercase(), path: path.to_owned() }),
        }
    }
}

impl fmt::Display for Referer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Blocked => f.write_str("blocked"),
            Self::Site { host, path } => write!(f, "{host}{path}"),
            Self::Regex(regex) => write!(f, "~{}", regex.as_str()),
            Self::HostRegex(regex) => write!(f, "host~{}", regex.as_str()),
        }
    }
}

/// `secure_link`: a link that is signed, and that may expire.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecureLink {
    /// A template for the signature that the client has sent, in base64url or in hex.
    pub signature: Template,
    /// A template for the Unix time at which the link expires. If it is empty, the link never
    /// expires.
    ///
    /// Default: none.
    pub expires: Option<Template>,
    /// The key with which `message` is signed, by HMAC-SHA256.
    ///
    /// Required: unless there is an `md5`.
    pub secret: Option<String>,
    /// A template for the text that is signed. It should include `expires`.
    ///
    /// Default: `expires`, followed by `$path`.
    pub message: Option<Template>,
    /// A template whose MD5 hash is the signature, like `secure_link_md5` in nginx. It must include
    /// a secret. Use it instead of `secret` and `message`.
    pub md5: Option<Template>,
}

impl SecureLink {
    /// Returns whether the keys describe exactly one way to sign a link.
    pub(super) fn is_complete(&self) -> bool {
        match (&self.secret, &self.md5) {
            (Some(secret), None) => !secret.is_empty(),
            (None, Some(_)) => self.message.is_none(),
            _ => false,
        }
    }
}
