//! `[pool.NAME.sticky]`: session affinity.

use std::{fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Bounded, Name, Template,
    balance::CookieName,
    forms::{OneOrMany, is_default},
    units::NonZeroDuration,
};

/// `[pool.NAME.sticky]`: sends the requests of one session to the same upstream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sticky {
    /// How a request is tied to its upstream. `"cookie"` uses evenkeel's [sticky
    /// cookie](pools.md#sticky-cookies), and `"nginx-cookie"` uses nginx's. `"route"` looks for an
    /// upstream's `route` in the request. `"learn"` remembers [the application's own session
    /// IDs](pools.md#the-applications-own-sessions).
    ///
    /// Default: `"cookie"`.
    #[serde(skip_serializing_if = "is_default")]
    pub method: StickyMethod,
    /// The key that hides the upstream's address in the cookie. The method `"cookie"` requires it.
    /// It must have at least 16 characters, and be the same on every replica.
    ///
    /// Default: none.
    pub secret: Option<Secret>,
    /// The name of the cookie.
    ///
    /// Default: `ek_` followed by eight digits that differ for each pool.
    pub cookie: Option<CookieName>,
    /// The lifetime of the cookie.
    ///
    /// Default: until the browser closes.
    pub max_age: Option<NonZeroDuration>,
    /// A template for the cookie's `Domain`. An empty value leaves the attribute out.
    ///
    /// Default: none.
    pub domain: Option<Template>,
    /// A template for the cookie's `Path`. An empty value leaves the attribute out.
    ///
    /// Default: `"/"`; none for `"nginx-cookie"`.
    pub path: Option<Template>,
    /// Whether the cookie has the `Secure` attribute.
    ///
    /// Default: whether the client uses TLS; `false` for `"nginx-cookie"`.
    pub secure: Option<bool>,
    /// Whether the cookie has the `HttpOnly` attribute.
    ///
    /// Default: `true`; `false` for `"nginx-cookie"`.
    pub http_only: Option<bool>,
    /// A template for the cookie's `SameSite`: `Strict`, `Lax` or `None`. An empty value leaves the
    /// attribute out, and any other value of a variable counts as `Strict`.
    ///
    /// Default: `"Lax"`; none for `"nginx-cookie"`.
    pub same_site: Option<Template>,
    /// For `"route"` and `"learn"`: templates for the route or the session ID in a request. The
    /// first value that is not empty is used.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub lookup: OneOrMany<Template>,
    /// For `"learn"`: templates for the ID of a session that a response starts, such as
    /// `"$upstream_cookie_sid"`. The first value that is not empty is used.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub create: OneOrMany<Template>,
    /// For `"learn"`: how long a session is remembered after its last response.
    ///
    /// Default: `"10m"`.
    pub timeout: Option<NonZeroDuration>,
    /// For `"learn"`: how many sessions are remembered. Beyond that, the session that has been idle
    /// the longest is forgotten.
    ///
    /// Default: `100000`.
    pub max_sessions: Option<Bounded<1, 10_000_000>>,
    /// For `"learn"`: the name of the table of sessions. Pools with the same name here share their
    /// sessions, and must have the same `max_sessions`.
    ///
    /// Default: the pool's name.
    pub zone: Option<Name>,
    /// Whether a session stays on an upstream that is draining, as it does in nginx and HAProxy.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub while_draining: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StickyMethod {
    /// The cookie is a keyed hash. An unkeyed hash would not hide the upstream's address, because
    /// there are few enough addresses to try them all.
    #[default]
    Cookie,
    /// The cookie has the value that nginx gives it, so that replacing nginx ends no session.
    NginxCookie,
    Route,
    Learn,
}

impl Sticky {
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_mins(10), NonZeroDuration::get)
    }

    pub fn max_sessions(&self) -> usize {
        self.max_sessions.map_or(100_000, Bounded::get) as usize
    }

    /// Returns whether `value` is one that `SameSite` can have.
    pub fn is_same_site_value(value: &[u8]) -> bool {
        ["strict", "lax", "none"].iter().any(|valid| value.eq_ignore_ascii_case(valid.as_bytes()))
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &Template> {
        let attributes = [&self.domain, &self.path, &self.same_site].into_iter().flatten();
        attributes.chain(self.lookup.iter()).chain(self.create.iter())
    }

    /// Returns the keys that are set, but mean nothing for the method.
    pub(super) fn unused_keys(&self) -> impl Iterator<Item = &'static str> {
        use StickyMethod::{Cookie, Learn, NginxCookie, Route};
        let keys: [(_, _, &[StickyMethod]); _] = [
            ("secret", self.secret.is_some(), &[Cookie]),
            ("cookie", self.cookie.is_some(), &[Cookie, NginxCookie]),
            ("max_age", self.max_age.is_some(), &[Cookie, NginxCookie]),
            ("domain", self.domain.is_some(), &[Cookie, NginxCookie]),
            ("path", self.path.is_some(), &[Cookie, NginxCookie]),
            ("secure", self.secure.is_some(), &[Cookie, NginxCookie]),
            ("http_only", self.http_only.is_some(), &[Cookie, NginxCookie]),
            ("same_site", self.same_site.is_some(), &[Cookie, NginxCookie]),
            ("lookup", !self.lookup.is_empty(), &[Route, Learn]),
            ("create", !self.create.is_empty(), &[Learn]),
            ("timeout", self.timeout.is_some(), &[Learn]),
            ("max_sessions", self.max_sessions.is_some(), &[Learn]),
            ("zone", self.zone.is_some(), &[Learn]),
        ];
        let unused = keys
            .into_iter()
            .filter(|(_, is_set, methods)| *is_set && !methods.contains(&self.method));
        unused.map(|(key, ..)| key)
    }
}

impl fmt::Display for StickyMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cookie => "cookie",
            Self::NginxCookie => "nginx-cookie",
            Self::Route => "route",
            Self::Learn => "learn",
        })
    }
}

/// A secret key. Its `Debug` output does not show it.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl TryFrom<String> for Secret {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let secret = text.trim();
        (secret.len() >= MIN_SECRET_LENGTH)
            .then(|| Self(secret.to_owned()))
            .ok_or("expected at least 16 characters, such as `openssl rand -hex 16` prints")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// A client knows its own cookie, so it could find a short secret by brute force.
const MIN_SECRET_LENGTH: usize = 16;
