//! Opens the destinations of the main error log, and makes a record of each tracing event.
//!
//! Each destination is written by its own thread, so a slow reader never blocks a worker.

use std::{
    fmt,
    io::{self, IsTerminal, Write},
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span,
};

use super::panic::log_panics;
use crate::{
    config::{ErrorLog, ErrorLogFormat, LogLevel, Report, Style},
    observe::{
        DROPPED_DIAGNOSTIC_LINES, ErrorLogger, FAULT_TARGET, FieldValue, LogSink, LogSinkHandle,
        LogTarget, Record, Severity, process_log, set_process_log,
    },
};

/// Opens `logs`, and installs the global tracing subscriber and the panic hook.
pub fn install(logs: &[ErrorLog]) {
    // This fails only if there is a subscriber already, and nothing else installs one.
    let _ = tracing::subscriber::set_global_default(ProcessLog);
    configure(logs);
    log_panics(flush);
}

/// Replaces the destinations of the log. If a destination cannot be opened, its lines go to stderr.
pub fn configure(logs: &[ErrorLog]) {
    let mut open = process_log().to_vec();
    let mut loggers = Vec::new();
    let mut failures = Vec::new();
    for log in logs {
        let logger = open_logger(log, &open).or_else(|error| {
            failures.push((LogTarget::of_main_error_log(log), error));
            open_logger(&ErrorLog { path: None, syslog: None, ..log.clone() }, &open)
        });
        if let Ok(logger) = logger {
            open.push(logger.clone());
            loggers.push(logger);
        }
    }
    set_process_log(loggers);
    for (target, error) in failures {
        tracing::error!("cannot open {target}, so the log goes to stderr: {error}");
    }
}

/// Reopens the log's files, for log rotation.
pub fn reopen() {
    for logger in process_log().iter() {
        logger.sink.handle().reopen();
    }
}

/// Returns whether a warning appears on stderr.
pub fn shows_warnings_on_stderr() -> bool {
    let warning = Severity::from(LogLevel::Warn);
    stderr_logger().is_some_and(|logger| logger.accepts(warning))
}

/// Logs why a reload was rejected. In nginx's format, each problem is an `[emerg]` line.
pub fn rejected_config(report: &Report) {
    for logger in process_log().iter() {
        let write = |message| logger.write(&Record::new(LogLevel::Emerg.into(), message));
        if logger.format() == ErrorLogFormat::Nginx {
            report.nginx_messages().for_each(write);
        } else {
            write(format!(
                "config rejected; the old one keeps serving\n{}",
                report.render(Style::Plain)
            ));
        }
    }
}

/// Logs the error that has ended the command to every destination except stderr. The caller prints
/// the error to stderr.
pub fn log_fatal_error(error: &dyn fmt::Display) {
    let record = Record::new(LogLevel::Emerg.into(), error.to_string());
    for logger in process_log().iter().filter(|logger| !is_on_stderr(logger)) {
        logger.write(&record);
    }
}

/// Prints the error that has ended the command to stderr, after the lines that are queued for it.
/// For an error in a config, this prints `report`, which quotes the config's lines.
pub fn print_final_error(error: &dyn fmt::Display, report: Option<&Report>) {
    let message = match report {
        Some(report) => report.render(style()) + "\n",
        None => format!("error: {error}\n"),
    };
    match stderr_logger() {
        Some(logger) if logger.format() == ErrorLogFormat::Json => tracing::error!("{error}"),
        Some(logger) => logger.sink.push(|buffer| buffer.extend(message.bytes())),
        None => drop(io::stderr().write_all(message.as_bytes())),
    }
}

/// Waits for the queued lines to be written, before the process exits.
pub fn finish() {
    flush(EXIT_FLUSH_TIMEOUT);
}

fn flush(timeout: Duration) {
    let handles: Vec<_> = process_log().iter().map(|logger| logger.sink.handle()).collect();
    LogSinkHandle::flush_all(&handles, Instant::now() + timeout);
}

/// Returns the logger for `log`. If a logger in `open` has the same destination, the two loggers
/// share a sink.
fn open_logger(log: &ErrorLog, open: &[ErrorLogger]) -> io::Result<ErrorLogger> {
    let target = LogTarget::of_main_error_log(log);
    let style = if target == LogTarget::Stderr { style() } else { Style::Plain };
    let sink = match open.iter().find(|other| LogTarget::of_main_error_log(&other.config) == target)
    {
        Some(other) => other.sink.clone(),
        // All threads share one buffer, which keeps the lines in order.
        None => {
            Arc::new(LogSink::open(target, NonZeroUsize::MIN, DROPPED_DIAGNOSTIC_LINES.clone())?)
        }
    };
    Ok(ErrorLogger { sink, config: log.clone(), style })
}

fn stderr_logger() -> Option<ErrorLogger> {
    process_log().iter().find(|logger| is_on_stderr(logger)).cloned()
}

fn is_on_stderr(logger: &ErrorLogger) -> bool {
    LogTarget::of_main_error_log(&logger.config) == LogTarget::Stderr
}

/// Colours are used only on a terminal, and only if `NO_COLOR` is not set.
fn style() -> Style {
    let wanted = io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if wanted { Style::Coloured } else { Style::Plain }
}

/// The tracing subscriber that writes to the main error log. It ignores spans.
struct ProcessLog;

impl Subscriber for ProcessLog {
    /// Ignores the events of other crates. Those crates log single frames and packets, at any level
    /// and without a rate limit.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && metadata.target().starts_with("evenkeel")
            && process_log().iter().any(|logger| logger.accepts(severity(metadata)))
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        let has_debug = process_log().iter().any(|logger| logger.accepts(Severity::DEBUG));
        Some(if has_debug { LevelFilter::DEBUG } else { LevelFilter::INFO })
    }

    fn event(&self, event: &Event<'_>) {
        let mut visitor = RecordVisitor(Record::new(severity(event.metadata()), String::new()));
        event.record(&mut visitor);
        for logger in process_log().iter() {
            logger.write(&visitor.0);
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

fn severity(metadata: &Metadata<'_>) -> Severity {
    let native = *metadata.level();
    let nginx = match native {
        Level::ERROR => LogLevel::Crit,
        Level::WARN if metadata.target() == FAULT_TARGET => LogLevel::Error,
        Level::WARN => LogLevel::Warn,
        Level::INFO => LogLevel::Notice,
        _ => LogLevel::Debug,
    };
    Severity { native, nginx }
}

/// Copies the message and the fields of an event into a record.
struct RecordVisitor(Record);

impl Visit for RecordVisitor {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.0.message = format!("{value:?}"),
            name => self.0.fields.push((name, FieldValue::Word(format!("{value:?}")))),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.fields.push((field.name(), FieldValue::Text(value.to_owned())));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.fields.push((field.name(), FieldValue::Scalar(value.into())));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.fields.push((field.name(), FieldValue::Scalar(value.into())));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.fields.push((field.name(), FieldValue::Scalar(value.into())));
    }
}

/// Bounds how long a stalled reader of the log can delay the exit.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
