//! Reports panics through the log. The standard hook writes directly to stderr, unformatted and
//! without a rate limit, so it would block a worker whenever the reader of stderr stalls.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    cell::RefCell,
    collections::HashMap,
    panic::PanicHookInfo,
    time::{Duration, Instant},
};

use crate::observe::Throttle;

/// Installs the panic hook. `flush` waits for the log, for at most the time that it is given.
pub fn log_panics(flush: fn(Duration)) {
    std::panic::set_hook(Box::new(move |panic| {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        if let Some(suppressed) = admit(&location) {
            report(panic, &location, suppressed);
            // Flush now, because a second panic during unwinding would abort the process.
            flush(FLUSH_TIMEOUT);
        }
    }));
}

/// Returns the number of panics suppressed since the last report from `location`, or `None` if this
/// one should be suppressed too. Each location has its own limit, so one bug cannot hide another.
fn admit(location: &str) -> Option<u64> {
    thread_local!(static THROTTLES: RefCell<HashMap<String, Throttle>> = RefCell::default());
    let admit = |throttles: &mut HashMap<String, Throttle>| {
        throttles.entry(location.to_owned()).or_insert(Throttle::NEW).admit(Instant::now())
    };
    // An exiting thread may have dropped its throttles already. Its panic is always reported.
    THROTTLES.try_with(|throttles| admit(&mut throttles.borrow_mut())).unwrap_or(Some(0))
}

fn report(panic: &PanicHookInfo<'_>, location: &str, suppressed: u64) {
    let backtrace = Backtrace::capture();
    tracing::error!(
        thread = std::thread::current().name(),
        cause = panic.payload_as_str(),
        similar = (suppressed > 0).then_some(suppressed),
        backtrace = (backtrace.status() == BacktraceStatus::Captured)
            .then(|| tracing::field::display(&backtrace)),
        "panicked at {location}; this is a bug"
    );
}

/// Bounds how long a panicking thread waits for a stalled log. Because of the rate limit, one bug
/// costs a thread this at most once in ten seconds.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(50);
