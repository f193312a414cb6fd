//! The error log: its destinations, its levels and its formats.
//!
//! The process has one list of destinations, which the binary installs. A route may have a list of
//! its own. `session/error_log/` makes the records about traffic, and `cli/log.rs` makes the others
//! from tracing's events.

mod format;
mod level;

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use arc_swap::{ArcSwap, Guard};
pub use level::{Severity, overridden_level, override_level};

use super::{LogSink, LogTarget, log::syslog};
use crate::config::{ErrorLog, ErrorLogFormat, LogLevel, Style};

/// One `error_log` setting, with the open destination that it writes to.
#[derive(Clone)]
pub struct ErrorLogger {
    pub sink: Arc<LogSink>,
    pub config: ErrorLog,
    pub style: Style,
}

/// One line of the error log, before it has a format.
pub struct Record {
    pub severity: Severity,
    pub message: String,
    pub fields: Vec<(&'static str, FieldValue)>,
    /// What nginx would write in place of the message and the fields. It is `None` if nginx has no
    /// such line.
    pub nginx_text: Option<String>,
}

pub enum FieldValue {
    /// A name or an address, which the text format shows without quotes.
    Word(String),
    Text(String),
    /// A number or a boolean.
    Scalar(serde_json::Value),
}

impl Record {
    /// Returns a record without fields, for which nginx has no wording of its own.
    pub fn new(severity: Severity, message: String) -> Self {
        Self { severity, message, fields: Vec::new(), nginx_text: None }
    }
}

impl ErrorLogger {
    /// Returns whether a record of this severity is written.
    pub fn accepts(&self, severity: Severity) -> bool {
        severity.in_format(self.format()) >= self.level()
    }

    /// Returns the lowest level that is written now.
    pub fn level(&self) -> LogLevel {
        overridden_level().unwrap_or(self.config.level())
    }

    /// Queues the line for `record`, unless its level is too low.
    pub fn write(&self, record: &Record) {
        if !self.accepts(record.severity) {
            return;
        }
        let write = |line: &mut Vec<u8>| format::write(record, self.format(), self.style, line);
        self.sink.push(|line| {
            match &self.config.syslog {
                Some(settings) => {
                    let severity = record.severity.in_format(self.format());
                    syslog::write_message(settings, severity, line, write);
                }
                None => write(line),
            }
            line.push(b'\n');
        });
    }

    pub fn format(&self) -> ErrorLogFormat {
        self.config.format.unwrap_or_default()
    }
}

impl LogTarget {
    /// Returns where `log` is written. A relative path starts in `directory`.
    pub fn of_error_log(log: &ErrorLog, directory: &Path) -> Self {
        match (&log.syslog, &log.path) {
            (Some(syslog), _) => Self::Syslog(syslog.server.clone()),
            (None, Some(path)) => Self::at(&directory.join(path.as_path())),
            (None, None) => Self::Stderr,
        }
    }

    /// Like [`Self::of_error_log`], for the main error log. A relative path starts in the working
    /// directory.
    pub fn of_main_error_log(log: &ErrorLog) -> Self {
        Self::of_error_log(log, Path::new(""))
    }
}

/// Returns the destinations of the main error log. There are none in a program that embeds the
/// library, whose lines go to its own tracing subscriber.
pub fn process_log() -> Guard<Arc<Vec<ErrorLogger>>> {
    PROCESS_LOG.load()
}

#[cfg(feature = "cli")]
pub fn set_process_log(loggers: Vec<ErrorLogger>) {
    PROCESS_LOG.store(Arc::new(loggers));
    tracing::callsite::rebuild_interest_cache();
}

static PROCESS_LOG: LazyLock<ArcSwap<Vec<ErrorLogger>>> = LazyLock::new(ArcSwap::default);
