//! How severe a line is, and the level that an operator has set for the running process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tracing::Level;

use crate::config::{ErrorLogFormat, LogLevel};

/// The level of a line in our own formats, and in nginx's. They differ because nginx calls a failed
/// request an error, whereas we keep that word for a fault of the process itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Severity {
    pub native: Level,
    pub nginx: LogLevel,
}

impl Severity {
    pub const DEBUG: Self = Self { native: Level::DEBUG, nginx: LogLevel::Debug };
    pub const INFO: Self = Self { native: Level::INFO, nginx: LogLevel::Info };
    /// A failure of some traffic, which nginx logs as an error.
    pub const FAILURE: Self = Self { native: Level::WARN, nginx: LogLevel::Error };
    /// A failure that nginx leaves out at its default level.
    pub const MINOR_FAILURE: Self = Self { native: Level::WARN, nginx: LogLevel::Info };

    pub(super) fn in_format(self, format: ErrorLogFormat) -> LogLevel {
        match (format, self.native) {
            (ErrorLogFormat::Nginx, _) => self.nginx,
            (_, Level::ERROR) => LogLevel::Error,
            (_, Level::WARN) => LogLevel::Warn,
            (_, Level::INFO) => LogLevel::Notice,
            _ => LogLevel::Debug,
        }
    }
}

/// A level that the config names applies in every format.
impl From<LogLevel> for Severity {
    fn from(level: LogLevel) -> Self {
        let native = match level {
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Info | LogLevel::Notice => Level::INFO,
            LogLevel::Warn => Level::WARN,
            LogLevel::Error | LogLevel::Crit | LogLevel::Alert | LogLevel::Emerg => Level::ERROR,
        };
        Self { native, nginx: level }
    }
}

/// Makes every error log of the process use `level`. With `None`, each uses its own again.
pub fn override_level(level: Option<LogLevel>) {
    OVERRIDE.store(level.map_or(usize::MAX, |level| level as usize), Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

pub fn overridden_level() -> Option<LogLevel> {
    LogLevel::ALL.get(OVERRIDE.load(Relaxed)).map(|&(level, _)| level)
}

/// An index into [`LogLevel::ALL`], which is out of range while there is no override.
static OVERRIDE: AtomicUsize = AtomicUsize::new(usize::MAX);
