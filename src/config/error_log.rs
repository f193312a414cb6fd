//! `error_log`: the log that has a line for each failed attempt, refusal and missing file.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FilePath, Name, Shorthand, Syslog, forms::FromShorthand};

/// The settings of one error log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ErrorLog {
    /// The file to append to.
    ///
    /// Default: stderr.
    pub path: Option<FilePath>,
    /// Sends the lines to syslog instead of a file. It takes the server's address or a
    /// [table](#syslog).
    ///
    /// Default: off.
    pub syslog: Option<Shorthand<Syslog>>,
    /// The lowest [level](logs.md#levels) that is written.
    ///
    /// Default: `"info"`.
    pub level: Option<LogLevel>,
    /// The format of the lines: `"text"`, `"json"` or `"nginx"`.
    ///
    /// Default: `"text"`.
    pub format: Option<ErrorLogFormat>,
}

impl ErrorLog {
    /// Parses a destination as nginx writes it: `stderr`, `syslog:` with parameters, or a path.
    pub fn for_destination(text: &str) -> Result<Self, String> {
        match text.strip_prefix("syslog:") {
            Some(parameters) => {
                let syslog = Shorthand(Syslog::from_parameters(parameters)?);
                Ok(Self { syslog: Some(syslog), ..Self::default() })
            }
            None if text == "stderr" => Ok(Self::default()),
            None => Ok(Self { path: Some(text.to_owned().try_into()?), ..Self::default() }),
        }
    }

    pub fn level(&self) -> LogLevel {
        self.level.unwrap_or(LogLevel::Info)
    }
}

impl FromShorthand for ErrorLog {
    fn from_shorthand(text: String) -> Result<Self, String> {
        let text = text.trim();
        // `off` would otherwise create a file of that name, as it does in nginx.
        if ["off", "false", "true"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            return Err(
                r#"expected the path of a file; to discard the lines, write "/dev/null""#.into()
            );
        }
        Self::for_destination(text)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ErrorLogFormat {
    #[default]
    Text,
    Json,
    Nginx,
}

/// The levels of syslog and nginx, from the least severe to the most severe.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Notice,
    Warn,
    Error,
    Crit,
    Alert,
    Emerg,
}

impl LogLevel {
    /// Every level with its name, in the order of the variants.
    pub const ALL: [(Self, &str); 8] = [
        (Self::Debug, "debug"),
        (Self::Info, "info"),
        (Self::Notice, "notice"),
        (Self::Warn, "warn"),
        (Self::Error, "error"),
        (Self::Crit, "crit"),
        (Self::Alert, "alert"),
        (Self::Emerg, "emerg"),
    ];

    /// Returns the next less severe level, if there is one.
    #[must_use]
    pub fn lower(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)].0
    }
}

impl FromStr for LogLevel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        let expected =
            "expected one of the levels debug, info, notice, warn, error, crit, alert and emerg";
        known.map(|(level, _)| level).ok_or(expected)
    }
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].1)
    }
}

/// The name that logs and metrics give to a route.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, JsonSchema,
)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Label(pub Name);
