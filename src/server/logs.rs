//! Keeps the access logs and the error logs of the config open. Listeners that name the same file
//! share one sink, and a reload does not close it.

use std::{
    collections::{HashMap, HashSet},
    io,
    num::NonZeroUsize,
    sync::Arc,
    time::Instant,
};

use crate::{
    config::{AccessLog, Config, ErrorLog, Problem, Rules, Style},
    observe::{
        Counter, DROPPED_DIAGNOSTIC_LINES, ErrorLogger, LogSink, LogSinkHandle, LogTarget,
        LogWriter,
    },
    session::AccessLogger,
};

pub struct Logs {
    access: Sinks,
    errors: Sinks,
}

/// The open logs of one kind. All their files share one writer thread.
struct Sinks {
    workers: NonZeroUsize,
    /// Counts the lines that any of the logs has dropped.
    dropped: Arc<Counter>,
    by_target: HashMap<LogTarget, Arc<LogSink>>,
    /// One for every sink, including those that only connections from an older config still write
    /// to.
    handles: Vec<LogSinkHandle>,
    /// The thread that writes the files. It starts when the first one is opened.
    file_writer: Option<LogWriter>,
}

impl Logs {
    /// `dropped` counts the lines that the access logs drop.
    pub fn new(workers: NonZeroUsize, dropped: Arc<Counter>) -> Self {
        Self {
            access: Sinks::new(workers, dropped),
            errors: Sinks::new(workers, DROPPED_DIAGNOSTIC_LINES.clone()),
        }
    }

    /// Opens every log of `config` that is not open yet. An error log that cannot be opened is no
    /// reason to reject the config, because its lines can go to the main error log.
    pub fn open(&mut self, config: &Config) -> Result<(), Problem> {
        let mut failed = HashSet::new();
        for block in config.rule_blocks() {
            for log in block.rules.logs() {
                self.access.open(access_target(log, config)).map_err(|error| {
                    let key = block.path.key("access_log").key("path");
                    key.problem(format!("cannot open the access log: {error}"))
                })?;
            }
            for log in block.rules.error_logs() {
                let target = error_target(log, config);
                if let Err(error) = self.errors.open(target.clone())
                    && failed.insert(target.clone())
                {
                    tracing::error!(
                        "cannot open the error log {target}, so its lines go here: {error}"
                    );
                }
            }
        }
        Ok(())
    }

    /// Releases the logs that `config` does not use. Each closes once its last session has ended.
    pub fn close_all_but(&mut self, config: &Config) {
        let rules: Vec<_> = config.rule_blocks().map(|block| block.rules).collect();
        let access_logs = rules.iter().flat_map(|rules| rules.logs());
        self.access.retain(&access_logs.map(|log| access_target(log, config)).collect());
        let error_logs = rules.iter().flat_map(|rules| rules.error_logs());
        self.errors.retain(&error_logs.map(|log| error_target(log, config)).collect());
    }

    /// Returns the access logs of `rules`. [`Self::open`] must have been called for `config`.
    pub fn access_loggers(&self, rules: &Rules, config: &Config) -> Arc<[AccessLogger]> {
        let logger = |log: &AccessLog| {
            let sink = self.access.by_target.get(&access_target(log, config))?;
            Some(AccessLogger { sink: sink.clone(), config: log.clone() })
        };
        rules.logs().filter_map(logger).collect()
    }

    /// Like [`Self::access_loggers`], for the error logs.
    pub fn error_loggers(&self, rules: &Rules, config: &Config) -> Arc<[ErrorLogger]> {
        let logger = |log: &ErrorLog| {
            let sink = self.errors.by_target.get(&error_target(log, config))?;
            Some(ErrorLogger { sink: sink.clone(), config: log.clone(), style: Style::Plain })
        };
        rules.error_logs().filter_map(logger).collect()
    }

    /// Reopens every log file by its path, for log rotation.
    pub fn reopen(&self) {
        self.handles().for_each(LogSinkHandle::reopen);
    }

    /// Blocks until all queued lines are written, or until `deadline`.
    pub fn flush(&self, deadline: Instant) {
        LogSinkHandle::flush_all(self.handles(), deadline);
    }

    fn handles(&self) -> impl Iterator<Item = &LogSinkHandle> {
        self.access.handles.iter().chain(&self.errors.handles)
    }
}

impl Sinks {
    fn new(workers: NonZeroUsize, dropped: Arc<Counter>) -> Self {
        Self { workers, dropped, by_target: HashMap::new(), handles: Vec::new(), file_writer: None }
    }

    fn open(&mut self, target: LogTarget) -> io::Result<()> {
        if self.by_target.contains_key(&target) {
            return Ok(());
        }
        let writer = match (&target, &self.file_writer) {
            (LogTarget::File(_), Some(writer)) => writer.clone(),
            (LogTarget::File(_), None) => self.file_writer.insert(LogWriter::start()?).clone(),
            // Other processes share stdout and stderr, so these cannot be made non-blocking, and
            // the name of a syslog server may be slow to resolve. Each gets a thread of its own,
            // where it delays no other log.
            _ => LogWriter::start()?,
        };
        let sink = LogSink::open_with(writer, target.clone(), self.workers, self.dropped.clone())?;
        self.handles.push(sink.handle());
        self.by_target.insert(target, Arc::new(sink));
        Ok(())
    }

    fn retain(&mut self, wanted: &HashSet<LogTarget>) {
        self.by_target.retain(|target, _| wanted.contains(target));
        self.handles.retain(LogSinkHandle::is_needed);
    }
}

/// Returns where `log` is written. A relative path starts in the config's directory.
fn access_target(log: &AccessLog, config: &Config) -> LogTarget {
    match (&log.syslog, &log.path) {
        (Some(syslog), _) => LogTarget::Syslog(syslog.server.clone()),
        (None, Some(path)) => LogTarget::at(&config.directory.join(path.as_path())),
        (None, None) => LogTarget::Stdout,
    }
}

fn error_target(log: &ErrorLog, config: &Config) -> LogTarget {
    LogTarget::of_error_log(log, &config.directory)
}
