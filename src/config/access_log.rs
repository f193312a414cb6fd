//! `access_log`: the log that has a line for each request, connection, flow or query.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IntoDeserializer};

use super::{
    Condition, FilePath, OrderedMap, Shorthand, Syslog, Template,
    forms::{FromShorthand, is_default},
};

/// The settings of one access log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AccessLog {
    /// A predefined format: `"combined"` or `"json"`. `"off"` turns the log off.
    ///
    /// Default: `"combined"`.
    pub format: Option<LogFormat>,
    /// A template for each line. Use it instead of `format`.
    pub template: Option<Template>,
    /// How the values of variables are escaped in `template`. `"hex"` writes unsafe bytes as
    /// `\xHH`, and a missing value as `-`. `"json"` is for use inside JSON strings. `"none"`
    /// escapes nothing.
    ///
    /// Default: `"hex"`.
    pub escape: Option<LogEscape>,
    /// More fields for the format `"json"`, each with a template for its value:
    /// `{ tenant = "$header_x_tenant" }`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub fields: OrderedMap<String, Template>,
    /// The file to append to, or `"/dev/stderr"`.
    ///
    /// Default: stdout.
    pub path: Option<FilePath>,
    /// Sends the lines to syslog instead of a file. It takes the server's address or a
    /// [table](#syslog).
    ///
    /// Default: off.
    pub syslog: Option<Shorthand<Syslog>>,
    /// A line is written only if this [condition](#conditions) is true.
    ///
    /// Default: always.
    pub r#if: Option<Condition>,
}

impl AccessLog {
    pub fn is_on(&self) -> bool {
        self.format != Some(LogFormat::Off)
    }
}

impl FromShorthand for AccessLog {
    fn from_shorthand(text: String) -> Result<Self, String> {
        let format = LogFormat::deserialize(text.trim().to_ascii_lowercase().into_deserializer())
            .map_err(|_: serde::de::value::Error| "expected `off`, `combined` or `json`, or a table with a `template`")?;
        Ok(Self { format: Some(format), ..Self::default() })
    }
}

/// The fields that the JSON format may write by itself.
#[rustfmt::skip]
pub(super) const JSON_FIELDS: &[&str] = &[
    "time", "listener", "protocol", "client", "client_port", "method", "host", "target", "version",
    "referer", "user_agent", "status", "name", "type", "outcome", "bytes_received", "bytes_sent",
    "seconds", "pool", "upstream", "request_id", "route", "attempts", "trace_id",
];

/// A predefined log format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Off,
    Combined,
    Json,
}

/// How the values of variables are escaped in a log line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogEscape {
    #[default]
    Hex,
    Json,
    None,
}
