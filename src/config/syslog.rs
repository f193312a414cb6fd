//! `syslog`: sends the lines of a log to a syslog server, in the format of RFC 3164.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IntoDeserializer};

use super::{LogLevel, UpstreamAddress, forms::FromShorthand};

/// The settings for sending a log to syslog.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Syslog {
    /// The address of the server: `"unix:/dev/log"`, or a host with a UDP port. The default port is
    /// 514.
    pub server: SyslogServer,
    /// The facility, such as `"daemon"`, or one from `"local0"` to `"local7"`.
    ///
    /// Default: `"local7"`.
    pub facility: Option<Facility>,
    /// The severity of an access log's lines. The lines of an error log each have their own
    /// severity.
    ///
    /// Default: `"info"`.
    pub severity: Option<LogLevel>,
    /// The program name in each message. It has up to 32 letters, digits, `_`, `-` and `.`.
    ///
    /// Default: `"evenkeel"`.
    pub tag: Option<SyslogTag>,
    /// Whether each message includes this machine's host name.
    ///
    /// Default: `true`.
    pub hostname: Option<bool>,
}

impl Syslog {
    /// Parses what follows `syslog:` in an nginx.conf, such as `server=unix:/dev/log,tag=web`.
    pub fn from_parameters(text: &str) -> Result<Self, String> {
        let parameters = || text.split(',').map(|part| part.split_once('=').unwrap_or((part, "")));
        let (_, server) = parameters()
            .find(|&(name, _)| name == "server")
            .ok_or("expected the parameter `server=ADDRESS` after `syslog:`")?;
        let mut syslog = Self::from_shorthand(server.to_owned())?;
        for (name, value) in parameters() {
            match name {
                "server" => {}
                "facility" => syslog.facility = Some(value.parse()?),
                "severity" => syslog.severity = Some(value.parse()?),
                "tag" => syslog.tag = Some(value.to_owned().try_into()?),
                "nohostname" if value.is_empty() => syslog.hostname = Some(false),
                _ => return Err(format!("unknown syslog parameter `{}`", name.escape_debug())),
            }
        }
        Ok(syslog)
    }

    /// Returns the number that begins a message of this `severity`.
    pub fn priority(&self, severity: LogLevel) -> u8 {
        let facility = self.facility.unwrap_or(Facility::Local7) as u8;
        facility * 8 + (LogLevel::Emerg as u8 - severity as u8)
    }

    pub fn tag(&self) -> &str {
        self.tag.as_ref().map_or("evenkeel", |tag| &tag.0)
    }
}

impl FromShorthand for Syslog {
    fn from_shorthand(text: String) -> Result<Self, String> {
        let server = text.try_into()?;
        Ok(Self { server, facility: None, severity: None, tag: None, hostname: None })
    }
}

/// The address of a syslog server. It is never an SRV name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct SyslogServer(pub UpstreamAddress);

impl TryFrom<String> for SyslogServer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self(UpstreamAddress::Ip((ip, DEFAULT_PORT).into())));
        }
        let has_port_or_path = text.contains(':');
        let address =
            if has_port_or_path { text.to_owned() } else { format!("{text}:{DEFAULT_PORT}") };
        match UpstreamAddress::try_from(address) {
            Ok(UpstreamAddress::Srv(_)) | Err(_) => {
                Err(r#"expected a syslog server such as "unix:/dev/log" or "192.0.2.9:514""#)
            }
            Ok(address) => Ok(Self(address)),
        }
    }
}

/// The facilities in the order of their numbers, with the names that nginx gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Facility {
    Kern,
    User,
    Mail,
    Daemon,
    Auth,
    #[serde(alias = "syslog")]
    Intern,
    Lpr,
    News,
    Uucp,
    Clock,
    Authpriv,
    Ftp,
    Ntp,
    Audit,
    Alert,
    Cron,
    Local0,
    Local1,
    Local2,
    Local3,
    Local4,
    Local5,
    Local6,
    Local7,
}

impl std::str::FromStr for Facility {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.into_deserializer()).map_err(
            |_: serde::de::value::Error| "expected a syslog facility such as `daemon` or `local7`",
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct SyslogTag(String);

impl TryFrom<String> for SyslogTag {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        if !(1..=MAX_TAG_LENGTH).contains(&text.len()) || !text.bytes().all(is_allowed) {
            return Err("expected a syslog tag of 1 to 32 letters, digits, `_`, `-` and `.`");
        }
        Ok(Self(text.to_owned()))
    }
}

const DEFAULT_PORT: u16 = 514;

/// RFC 3164, section 4.1.3, sets this limit.
const MAX_TAG_LENGTH: usize = 32;
