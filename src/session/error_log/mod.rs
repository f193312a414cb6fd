//! Writes the error log's lines about traffic: failed attempts, refusals and missing files.
//!
//! The code that notices an error makes an [`ErrorEntry`]. The session or the listener adds the
//! client, the request and the route. The line goes to the route's own error logs if it has any,
//! and otherwise to the main error log.

mod context;
mod entry;
mod throttle;

use std::{cell::RefCell, net::IpAddr, sync::Arc, time::Instant};

use self::{context::Fields, throttle::Throttle};
pub use self::{
    context::{ErrorContext, Escaped},
    entry::{ErrorEntry, ErrorKind, NginxErrno, NginxMessage},
};
use super::{ListenerContext, RouteContext, Session};
use crate::{
    config::{Endpoint, Name},
    observe::{ErrorLogger, Record, Severity, process_log},
};

/// The lines with the same key are throttled together.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    listener: Name,
    upstream: Option<Endpoint>,
    kind: ErrorKind,
    severity: Severity,
    /// Tells apart the routes that have error logs of their own, so that each log gets its share.
    destination: Option<usize>,
}

/// What is needed to report how many lines of one key were suppressed.
type SummaryContext = (Key, Arc<RouteContext>);

thread_local! {
    /// Each worker has its own, so an error takes no lock that workers share.
    static THROTTLE: RefCell<Throttle<Key, SummaryContext>> = RefCell::new(Throttle::new());
}

impl Session {
    #[cold]
    pub fn log_error(&self, entry: ErrorEntry<'_>) {
        if self.is_explained() {
            return self.explain(|explanation| entry.explain(explanation));
        }
        if entry.kind == ErrorKind::MissingFile && !self.route_context().logs_missing_files {
            return;
        }
        let client = Some(self.connection.client.ip());
        if admit(&self.listener_context.listener, self.route_context(), client, &entry) {
            self.error_context().write(&entry);
        }
    }
}

impl ListenerContext {
    /// Logs an error of traffic that has no session. `client` is `None` if the traffic of many
    /// clients is affected.
    #[cold]
    pub fn log_error(&self, client: Option<IpAddr>, entry: ErrorEntry<'_>) {
        if admit(&self.listener, self.root_route(), client, &entry) {
            ErrorContext::new(&self.listener, self.root_route(), client).write(&entry);
        }
    }
}

impl ErrorContext {
    #[cold]
    pub fn log_error(&self, entry: ErrorEntry<'_>) {
        if admit(&self.listener, &self.route, self.client, &entry) {
            self.write(&entry);
        }
    }

    fn write(&self, entry: &ErrorEntry<'_>) {
        let record = Record {
            severity: entry.severity,
            message: entry.message(),
            fields: Vec::new(),
            nginx_text: self.nginx_text(entry).ok(),
        };
        write(&self.route, record, self.fields(entry));
    }
}

/// Logs how many lines this worker has suppressed in the periods that have ended. A worker calls this
/// once a second.
pub fn log_suppressed_counts(now: Instant) {
    for ((key, route), count) in THROTTLE.with_borrow_mut(|throttle| throttle.close_windows(now)) {
        let noun = if count == 1 { "line" } else { "lines" };
        let record = Record::new(key.severity, format!("suppressed {count} similar {noun}"));
        let fields = Fields {
            listener: Some(key.listener.to_string()),
            upstream: key.upstream.map(|upstream| upstream.to_string()),
            kind: Some(key.kind.label().to_owned()),
            similar: Some(count),
            ..Fields::default()
        };
        write(&route, record, fields);
    }
}

/// Like [`log_suppressed_counts`], for a worker that is about to stop.
pub fn log_final_suppressed_counts() {
    log_suppressed_counts(Instant::now() + throttle::WINDOW);
}

/// Returns whether the entry's level is high enough, and the throttle lets it pass.
fn admit(
    listener: &Name,
    route: &Arc<RouteContext>,
    client: Option<IpAddr>,
    entry: &ErrorEntry<'_>,
) -> bool {
    let is_wanted = with_loggers(route, |loggers| match loggers {
        [] => entry.severity.native <= tracing::level_filters::LevelFilter::current(),
        _ => loggers.iter().any(|logger| logger.accepts(entry.severity)),
    });
    // FastCGI's stderr is the application's own log, and has a limit for each request instead.
    if !is_wanted || entry.kind == ErrorKind::ApplicationOutput {
        return is_wanted;
    }
    let key = Key {
        listener: listener.clone(),
        upstream: entry.upstream.cloned(),
        kind: entry.kind,
        severity: entry.severity,
        destination: route.error_logs.first().map(|logger| Arc::as_ptr(&logger.sink).addr()),
    };
    let is_about_pool = entry.pool.is_some() || entry.upstream.is_some();
    let client = if is_about_pool { None } else { client };
    THROTTLE.with_borrow_mut(|throttle| {
        throttle.admit(key.clone(), client, Instant::now(), || (key, route.clone()))
    })
}

fn write(route: &RouteContext, mut record: Record, fields: Fields) {
    with_loggers(route, |loggers| {
        if loggers.is_empty() {
            return fields.emit_event(&record);
        }
        record.fields = fields.into_record_fields();
        for logger in loggers {
            logger.write(&record);
        }
    });
}

fn with_loggers<T>(route: &RouteContext, access: impl FnOnce(&[ErrorLogger]) -> T) -> T {
    if route.error_logs.is_empty() { access(&process_log()) } else { access(&route.error_logs) }
}
