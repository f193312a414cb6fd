//! `[[listener.route]]`: which pool gets a request or a connection.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{AlpnName, HostName, Name, forms::OneOrMany};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub host: Option<OneOrMany<HostPattern>>,
    pub path: Option<RoutePath>,
    /// Whether `path` is the whole path, and not a prefix.
    #[serde(default)]
    pub exact: bool,
    pub alpn: Option<AlpnName>,
    pub pool: Name,
}

impl Route {
    /// Each host that it is for, or else `None` once, for any.
    pub fn hosts(&self) -> impl Iterator<Item = Option<&HostPattern>> {
        let named = self.host.iter().flat_map(|hosts| &hosts.0).map(Some);
        named.chain(self.host.is_none().then_some(None))
    }

    /// The decoded segments of `path`. An exact path that ends in a slash has an empty last one.
    pub fn segments(&self) -> Vec<&[u8]> {
        let path = self.path.as_ref().map_or(&[][..], |path| &path.0);
        let segments = path.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty());
        segments.chain((self.exact && path.ends_with(b"/")).then_some(&[][..])).collect()
    }
}

/// In lower case, and without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum HostPattern {
    Exact(String),
    /// `*.example.com`, kept as `example.com`: every name below that one.
    Below(String),
}

impl TryFrom<String> for HostPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let name = |text| Some(HostName::parse(text)?.as_str().trim_end_matches('.').to_owned());
        let pattern = match (text.strip_prefix("*."), text.trim_matches(['[', ']']).parse()) {
            (Some(parent), _) => name(parent).map(Self::Below),
            (None, Ok(std::net::IpAddr::V4(ip))) => Some(Self::Exact(ip.to_string())),
            (None, Ok(std::net::IpAddr::V6(ip))) => Some(Self::Exact(format!("[{ip}]"))),
            (None, Err(_)) => name(text).map(Self::Exact),
        };
        pattern.ok_or(
            r#"expected a host in ASCII with no port, such as "api.example.com" or "*.example.com""#,
        )
    }
}

/// Percent-decoded, as the path of a request is before the two are compared.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct RoutePath(Vec<u8>);

impl TryFrom<String> for RoutePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let path: Vec<u8> = percent_encoding::percent_decode_str(text).collect();
        let has_dots =
            path.split(|&byte| byte == b'/').any(|segment| matches!(segment, b"." | b".."));
        if !text.starts_with('/') || text.contains(['?', '#']) || has_dots {
            return Err(
                r#"expected a path such as "/v1/", with no query and no "." or ".." in it"#,
            );
        }
        if path.len() > 2048 {
            return Err("expected a path of at most 2,048 bytes");
        }
        if text.ends_with('*') {
            return Err("expected no `*` at the end: a path matches all that is below it already");
        }
        Ok(Self(path))
    }
}
