//! `access_log`: a line for each request, connection, flow or query.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::IntoDeserializer};

use super::{FilePath, forms::TextOrTable};

/// Written as the format alone, or as a table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccessLog {
    pub format: LogFormat,
    /// `None` is stdout.
    pub path: Option<FilePath>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Off,
    Combined,
    Json,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AccessLogTable {
    format: Option<LogFormat>,
    path: Option<FilePath>,
}

impl<'de> Deserialize<'de> for AccessLog {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Text(text) => {
                let format =
                    LogFormat::deserialize(text.trim().to_ascii_lowercase().into_deserializer())?;
                Ok(Self { format, path: None })
            }
            TextOrTable::Table(AccessLogTable { format, path }) => {
                // Opening this anew would fail for a socket or for another user's pipe, as in a container.
                let path = path.filter(|path| path.as_path() != "/dev/stdout");
                Ok(Self { format: format.unwrap_or(LogFormat::Combined), path })
            }
        }
    }
}
