//! `[pool.NAME.health]` and `[pool.NAME.passive]`: how an upstream's health is judged.

use std::{fmt, time::Duration};

use http::uri::PathAndQuery;
use serde::{Deserialize, Deserializer, de};

use super::{
    DomainName, Protocol, RecordType, ResponseCode,
    text_or_table::TextOrTable,
    units::{Bounded, Period},
};

/// Active checks.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    pub check: Option<Check>,
    pub interval: Option<Period>,
    pub timeout: Option<Period>,
    pub fall: Option<Bounded<1, 1000>>,
    pub rise: Option<Bounded<1, 1000>>,

    pub path: Option<RequestPath>,

    pub send: Option<Payload>,
    pub expect: Option<Payload>,

    pub query_name: Option<DomainName>,
    pub query_type: Option<RecordType>,
    pub accept_codes: Option<Vec<ResponseCode>>,

    pub max_stratum: Option<Bounded<1, 15>>,
    pub max_offset: Option<Period>,
}

impl Health {
    /// The check for a pool behind a listener of `protocol`, or behind none.
    pub fn check(&self, protocol: Option<Protocol>) -> Check {
        self.check.or(protocol.map(Protocol::default_check)).unwrap_or(Check::None)
    }

    pub fn interval(&self, check: Check) -> Duration {
        // NTP servers take more frequent polls for abuse.
        let default = if check == Check::Ntp { 16 } else { 2 };
        self.interval.map_or(Duration::from_secs(default), Period::get)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(1), Period::get)
    }

    pub fn fall(&self) -> u32 {
        self.fall.map_or(2, Bounded::get)
    }

    pub fn rise(&self) -> u32 {
        self.rise.map_or(2, Bounded::get)
    }

    pub fn path(&self) -> PathAndQuery {
        self.path.as_ref().map_or(PathAndQuery::from_static("/"), |path| path.0.clone())
    }

    pub fn query_type(&self) -> RecordType {
        self.query_type.unwrap_or(RecordType::NS)
    }

    pub fn accepts(&self, code: ResponseCode) -> bool {
        self.accept_codes
            .as_ref()
            .map_or(code != ResponseCode::SERVFAIL, |codes| codes.contains(&code))
    }

    pub fn max_stratum(&self) -> u32 {
        self.max_stratum.map_or(15, Bounded::get)
    }

    pub fn max_offset(&self) -> Duration {
        self.max_offset.map_or(Duration::from_millis(100), Period::get)
    }

    /// The keys that are set but belong to one kind of check, each with that kind.
    pub(super) fn check_keys(&self) -> impl Iterator<Item = (&'static str, Check)> {
        let keys = [
            ("path", self.path.is_some(), Check::Http),
            ("send", self.send.is_some(), Check::Udp),
            ("expect", self.expect.is_some(), Check::Udp),
            ("query_name", self.query_name.is_some(), Check::Dns),
            ("query_type", self.query_type.is_some(), Check::Dns),
            ("accept_codes", self.accept_codes.is_some(), Check::Dns),
            ("max_stratum", self.max_stratum.is_some(), Check::Ntp),
            ("max_offset", self.max_offset.is_some(), Check::Ntp),
        ];
        keys.into_iter().filter_map(|(key, set, check)| set.then_some((key, check)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    None,
    Tcp,
    Http,
    Udp,
    Dns,
    Ntp,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Tcp => "tcp",
            Self::Http => "http",
            Self::Udp => "udp",
            Self::Dns => "dns",
            Self::Ntp => "ntp",
        })
    }
}

/// Bytes, written as text or as `{ hex = "…" }`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Payload(pub Vec<u8>);

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            hex: String,
        }

        let bytes = match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Text(text) => text.into_bytes(),
            TextOrTable::Table(Table { hex }) => hex::decode(hex.replace(char::is_whitespace, ""))
                .map_err(|_| {
                    de::Error::custom(r#"expected pairs of hex digits, such as "00 ff 1a""#)
                })?,
        };
        if bytes.len() > 65_000 {
            return Err(de::Error::custom("expected at most 65,000 bytes"));
        }
        Ok(Self(bytes))
    }
}

/// A path, with or without a query, that can stand in a request line.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct RequestPath(PathAndQuery);

impl TryFrom<String> for RequestPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        match text.parse() {
            Ok(path) if text.starts_with('/') && text.is_ascii() => Ok(Self(path)),
            _ => Err(
                r#"expected a path such as "/healthz", with spaces and accents percent-encoded"#,
            ),
        }
    }
}

/// Ejection by what real traffic sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passive {
    pub failures: Option<Bounded<0, 1000>>,
    pub eject_for: Option<Period>,
}

impl Passive {
    /// How many failures in a row eject an upstream. Zero turns ejection off.
    pub fn failures(self) -> u32 {
        self.failures.map_or(3, Bounded::get)
    }

    pub fn eject_for(self) -> Duration {
        self.eject_for.map_or(Duration::from_secs(10), Period::get)
    }
}
