//! Access control: the client's real address, and authentication.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CasedHeaderName, Condition, InternalTarget};
use crate::config::{
    FilePath, Networks, Template, VariableName,
    forms::{FromShorthand, OrderedMap, is_default},
};

/// `real_ip`: takes the client's address from a trusted proxy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RealIp {
    /// The networks of the trusted proxies.
    pub from: Networks,
    /// The header in which the trusted proxies give the client's address, or `"proxy_protocol"` to
    /// take it from the PROXY header.
    ///
    /// Default: `"X-Forwarded-For"`.
    pub header: Option<RealIpSource>,
    /// With `true`, the client is the last address in the header that is not a trusted proxy. With
    /// `false`, it is always the last address.
    ///
    /// Default: `true`.
    pub recursive: Option<bool>,
    /// Whether only the first line of a repeated header is read. Otherwise, all its lines form one
    /// list.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_line: bool,
}

/// Where a trusted proxy gives the client's address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum RealIpSource {
    ProxyProtocol,
    Header(CasedHeaderName),
}

impl TryFrom<String> for RealIpSource {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.trim() == "proxy_protocol" {
            Ok(Self::ProxyProtocol)
        } else {
            text.try_into().map(Self::Header)
        }
    }
}

/// `basic_auth`: HTTP Basic authentication against an htpasswd file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BasicAuth {
    /// The htpasswd file with the users and their password hashes.
    pub file: FilePath,
    /// A template for the realm in the `WWW-Authenticate` header.
    ///
    /// Default: `"Restricted"`.
    pub realm: Option<Template>,
    /// No password is required if this [condition](#conditions) is true.
    ///
    /// Default: never.
    pub unless: Option<Condition>,
}

impl FromShorthand for BasicAuth {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { file: text.try_into()?, realm: None, unless: None })
    }
}

/// `auth_request`: authorisation by a subrequest.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuthRequest {
    /// The path or the `"@name"` that the subrequest is sent to.
    pub to: InternalTarget,
    /// The variables to set from the subrequest's response: `{ NAME = "template" }`.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub set: OrderedMap<VariableName, Template>,
    /// Whether every variable that the subrequest sets stays set for the main request.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub share_variables: bool,
}

impl FromShorthand for AuthRequest {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { to: text.try_into()?, set: OrderedMap::default(), share_variables: false })
    }
}

/// Whether a request must pass all of `allow`, `basic_auth` and `auth_request`, or any one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Require {
    #[default]
    All,
    Any,
}
