//! `[[listener.site]]` and `[[listener.route]]`: they select the rules for a request or a
//! connection.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AlpnName, CasedHeaderName, Condition, DropOddHeaders, FilePath, HostPattern, ListenerTls,
    MethodName, Name, Networks, Pattern, RecordType, Rules, SourceAddress, Templates, Zone,
    forms::{OneOrMany, OrderedMap, is_default},
};

/// A virtual host. Once a request matches a site, only that site's routes are tried. In contrast, a
/// request that matches no route for its `host` falls back to the routes that name no host.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    /// The host names that the site serves, in the forms that a route's `host` takes. `""` matches
    /// a request that names no host.
    ///
    /// Default: none, which makes this the default site.
    #[serde(skip_serializing_if = "is_default")]
    pub host: OneOrMany<HostPattern>,
    /// Whether the site also serves the hosts that no other site matches.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub default: bool,
    /// Restricts the site to connections to this local IP address. If an address has sites of its
    /// own, no other site is used for it.
    ///
    /// Default: any.
    pub address: Option<SourceAddress>,
    /// The value of `$site`.
    ///
    /// Default: the site's first `host`.
    pub name: Option<String>,
    /// Overrides the listener's `drop_odd_headers` for this site.
    ///
    /// Default: the listener's.
    pub drop_odd_headers: Option<DropOddHeaders>,
    /// The site's own [TLS settings](tls.md#several-sites), with the keys of
    /// [`[listener.tls]`](#listenertls). They apply when the client's server name (SNI) is one of
    /// the site's hosts.
    ///
    /// Default: the listener's.
    pub tls: Option<Box<ListenerTls>>,
    /// The site's [routes](#listenerroute).
    ///
    /// Default: none.
    #[serde(rename = "route", skip_serializing_if = "is_default")]
    pub routes: Vec<Route>,
    /// The keys that a site shares with listeners and routes.
    #[serde(rename = "*")]
    #[schemars(skip)]
    pub rules: Rules,
}

impl Site {
    pub fn is_default(&self) -> bool {
        self.default || self.host.is_empty()
    }

    /// Returns whether the site has anything but its hosts and its `tls`.
    pub fn has_http_keys(&self) -> bool {
        self.name.is_some()
            || self.drop_odd_headers.is_some()
            || !self.routes.is_empty()
            || self.rules != Rules::default()
    }

    pub fn name(&self) -> String {
        self.name.clone().or_else(|| self.host.first().map(ToString::to_string)).unwrap_or_default()
    }
}

/// A route: the conditions that traffic must match, and the rules for that traffic.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// Matches the host. It takes a name, a wildcard such as `"*.example.com"` or `"mail.*"`, `~`
    /// followed by a regex, or a list of these. For tcp, it matches the TLS server name (SNI).
    ///
    /// Default: any. Protocols: http, tcp.
    pub host: Option<OneOrMany<HostPattern>>,
    /// Matches a path prefix by whole segments, so `/v1` matches `/v1/a` but not `/v10`.
    ///
    /// Default: any. Protocols: http.
    pub path: Option<RoutePath>,
    /// Matches a path prefix as a string, so `/v1` also matches `/v10`. Use it instead of `path`.
    ///
    /// Default: any. Protocols: http.
    pub prefix: Option<RoutePath>,
    /// Whether `path` must match the whole path, and not only a prefix.
    ///
    /// Default: `false`. Protocols: http.
    #[serde(skip_serializing_if = "is_default")]
    pub exact: bool,
    /// Matches the decoded path against a regex. Use it instead of `path`.
    ///
    /// Default: any. Protocols: http.
    pub regex: Option<Pattern>,
    /// Whether this route's prefix takes precedence over the regex routes at the same level, like
    /// `^~` in nginx.
    ///
    /// Default: `false`. Protocols: http.
    #[serde(skip_serializing_if = "is_default")]
    pub r#final: bool,
    /// Matches a method, or any of a list. GET includes HEAD.
    ///
    /// Default: any. Protocols: http.
    pub methods: Option<OneOrMany<MethodName>>,
    /// Matches request headers. Each must have one of the given values:
    /// `{ X-Canary = ["1", "yes"] }`.
    ///
    /// Default: any. Protocols: http.
    #[serde(skip_serializing_if = "is_default")]
    pub headers: OrderedMap<CasedHeaderName, Templates>,
    /// Matches an ALPN protocol that the client offers in its TLS `ClientHello`.
    ///
    /// Default: any. Protocols: tcp.
    pub alpn: Option<AlpnName>,
    /// Matches a query for a name in this zone, or in any zone of a list. A zone includes its own
    /// name and all names below it.
    ///
    /// Default: any. Protocols: dns.
    pub zone: Option<OneOrMany<Zone>>,
    /// A file that [lists more zones](dns.md#block-lists), one on each line.
    ///
    /// Default: none. Protocols: dns.
    pub zones_from: Option<FilePath>,
    /// Matches the type of a query, such as `"AAAA"`, or any type of a list.
    ///
    /// Default: any. Protocols: dns.
    pub query_type: Option<OneOrMany<RecordType>>,
    /// Matches a query from a client in these networks.
    ///
    /// Default: any. Protocols: dns.
    pub client: Option<Networks>,
    /// The route matches only if this [condition](#conditions) is true.
    ///
    /// Default: always. Protocols: http, tcp, udp.
    pub when: Option<Condition>,
    /// Makes this a named route, which matches no request by itself. Rules send a request to it as
    /// `"@name"`, with the path unchanged.
    ///
    /// Default: none. Protocols: http.
    pub name: Option<Name>,
    /// Whether only internal redirects can reach this route and the routes nested in it. A client
    /// that asks for it directly gets 404.
    ///
    /// Default: `false`. Protocols: http.
    #[serde(skip_serializing_if = "is_default")]
    pub internal: bool,
    /// Once this route has matched, the PROXY header of peers in these networks is trusted to give
    /// the client's address. The peers that the listener trusts stay trusted too.
    ///
    /// Default: none. Protocols: tcp.
    pub proxy_protocol_trusted: Option<Networks>,
    /// The routes that are nested in this one. A nested route's path is written in full, not
    /// relative to this route's path.
    ///
    /// Default: none. Protocols: http, tcp, udp.
    #[serde(rename = "route", skip_serializing_if = "is_default")]
    pub routes: Vec<Self>,
    /// The keys that a route shares with listeners and sites.
    #[serde(rename = "*")]
    #[schemars(skip)]
    pub rules: Rules,
}

/// How a route matches the path of a request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathMatch {
    Exact(Vec<u8>),
    /// Matches this path and all paths below it. It is stored without a trailing slash.
    SegmentPrefix(Vec<u8>),
    /// Matches every path that starts with these bytes.
    Prefix(Vec<u8>),
    Regex(Pattern),
}

impl Route {
    /// Returns each host pattern of the route, or a single `None` if it matches any host.
    pub fn hosts(&self) -> impl Iterator<Item = Option<&HostPattern>> {
        let named = self.host.iter().flat_map(|hosts| &hosts.0).map(Some);
        named.chain(self.host.is_none().then_some(None))
    }

    /// Combines `path`, `prefix`, `regex` and `exact`. A route without them matches every path.
    pub fn path_match(&self) -> PathMatch {
        if let Some(regex) = &self.regex {
            return PathMatch::Regex(regex.clone());
        }
        let Some(RoutePath(path)) = self.prefix.as_ref().or(self.path.as_ref()) else {
            return PathMatch::SegmentPrefix(Vec::new());
        };
        if self.exact {
            PathMatch::Exact(path.clone())
        } else if self.prefix.is_some() {
            PathMatch::Prefix(path.clone())
        } else {
            PathMatch::SegmentPrefix(path.strip_suffix(b"/").unwrap_or(path).to_vec())
        }
    }

    /// Returns what logs call the route: its label, or else the methods, the host and the path that
    /// it matches, with the path as a `location` of nginx has it. Returns `None` if it has none of
    /// these.
    pub fn display_name(&self) -> Option<String> {
        if let Some(label) = &self.rules.label {
            return Some(label.0.to_string());
        }
        let methods = self.methods.as_ref().map(|methods| {
            methods.iter().map(|method| method.0.as_str()).collect::<Vec<_>>().join(",")
        });
        let host = self.host.as_ref().and_then(|hosts| hosts.first()).map(ToString::to_string);
        let zone =
            self.zone.as_ref().and_then(|zones| zones.first()).map(|zone| zone.0.to_string());
        let path = match (&self.name, &self.regex, self.prefix.as_ref().or(self.path.as_ref())) {
            (Some(name), ..) => Some(format!("@{name}")),
            (_, Some(regex), _) => Some(format!("~ {}", regex.as_str())),
            (.., Some(path)) if self.exact => Some(format!("= {path}")),
            (.., Some(path)) if self.r#final => Some(format!("^~ {path}")),
            (.., path) => path.map(ToString::to_string),
        };
        let parts: Vec<_> = [methods, host, zone, path].into_iter().flatten().collect();
        if parts.is_empty() { None } else { Some(parts.join(" ")) }
    }

    /// Returns whether the route matches on methods, headers, a query's type or client, or a `when`
    /// condition.
    pub fn has_conditions(&self) -> bool {
        self.methods.is_some()
            || !self.headers.is_empty()
            || self.query_type.is_some()
            || self.client.is_some()
            || self.when.is_some()
    }
}

/// The path of a route. It is normalised like the path of a request, so that the two can be
/// compared: it is percent-decoded, and repeated slashes are merged.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct RoutePath(pub Vec<u8>);

impl TryFrom<String> for RoutePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let mut path: Vec<u8> = percent_encoding::percent_decode_str(text).collect();
        path.dedup_by(|a, b| *a == b'/' && *b == b'/');
        let has_dots = path
            .split_inclusive(|&byte| byte == b'/')
            .any(|segment| matches!(segment, b"./" | b"../"));
        if !text.starts_with('/') || text.contains(['?', '#']) || has_dots {
            return Err(Self::EXPECTED);
        }
        if path.len() > Self::MAX_LENGTH {
            return Err("expected a path of at most 2,048 bytes");
        }
        if text.ends_with('*') {
            return Err(
                "expected no `*` at the end; remove it, since a path already matches everything below it",
            );
        }
        Ok(Self(path))
    }
}

impl fmt::Display for RoutePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SPECIAL: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#').add(b'*');
        percent_encode(&self.0, SPECIAL).fmt(f)
    }
}

impl RoutePath {
    /// The longest path of a route, in bytes.
    pub const MAX_LENGTH: usize = 2048;

    pub(super) const EXPECTED: &str =
        r#"expected a path such as "/v1/", with no query and no "." or ".." in it"#;

    /// Returns whether the last segment is `.` or `..`. That is valid in `prefix`, where `/.`
    /// matches hidden files, but as a `path` it could never match.
    pub(super) fn ends_in_dots(&self) -> bool {
        self.0.ends_with(b"/.") || self.0.ends_with(b"/..")
    }
}
