//! `/log-level`, which shows and changes the level of the error logs.

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::{
    config::LogLevel,
    observe::{overridden_level, override_level, process_log},
};

#[derive(Serialize, Deserialize)]
pub struct LogLevelStatus {
    /// The lowest level that the main error log writes now.
    pub level: LogLevel,
    /// The level from the command line or the config.
    pub configured: LogLevel,
}

#[derive(Debug, thiserror::Error)]
pub enum LogLevelError {
    #[error("expected a query such as ?level=debug, or ?level=configured to undo a change")]
    BadQuery,
    #[error("the program that embeds evenkeel chooses the level, in its tracing subscriber")]
    Embedded,
}

impl LogLevelError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadQuery => StatusCode::BAD_REQUEST,
            Self::Embedded => StatusCode::NOT_FOUND,
        }
    }
}

pub fn status() -> Result<LogLevelStatus, LogLevelError> {
    let configured = process_log().iter().map(|logger| logger.config.level()).min();
    let configured = configured.ok_or(LogLevelError::Embedded)?;
    Ok(LogLevelStatus { level: overridden_level().unwrap_or(configured), configured })
}

/// Sets the level that `query` names, and returns the new status.
pub fn change(query: &str) -> Result<LogLevelStatus, LogLevelError> {
    let before = status()?;
    let level = parse_query(query)?;
    let after = level.unwrap_or(before.configured);
    // The line is written under the lower of the two levels.
    override_level(Some(after.min(before.level)));
    let verb = if level.is_some() { "set" } else { "reset" };
    tracing::warn!("an operator has {verb} the log level to {after}");
    override_level(level);
    status()
}

/// Returns the level that `query` names, or `None` for the configured one.
pub fn parse_query(query: &str) -> Result<Option<LogLevel>, LogLevelError> {
    match query.strip_prefix("level=").ok_or(LogLevelError::BadQuery)? {
        "configured" => Ok(None),
        name => name.parse().map(Some).map_err(|_| LogLevelError::BadQuery),
    }
}
