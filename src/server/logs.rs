//! The open access logs. Listeners that name one file share it, and a reload keeps it open.

use std::{
    collections::{HashMap, HashSet},
    num::NonZeroUsize,
    sync::Arc,
    time::Instant,
};

use crate::{
    config::{self, AccessLog, Config, KeyPath, LogFormat, Name, Problem},
    observe::{Counter, Flusher, Sink, Target, access},
};

pub struct Logs {
    workers: NonZeroUsize,
    lost: Arc<Counter>,
    sinks: HashMap<Target, Arc<Sink>>,
    /// Also of sinks that only old connections still write to.
    flushers: Vec<Flusher>,
}

impl Logs {
    pub fn new(workers: NonZeroUsize, lost: Arc<Counter>) -> Self {
        Self { workers, lost, sinks: HashMap::new(), flushers: Vec::new() }
    }

    pub fn open(&mut self, config: &Config) -> Result<(), Problem> {
        for (index, listener) in config.listeners.iter().enumerate() {
            let Some(target) =
                target(&listener.access_log).filter(|target| !self.sinks.contains_key(target))
            else {
                continue;
            };
            let sink =
                Sink::open(target.clone(), self.workers, self.lost.clone()).map_err(|error| {
                    KeyPath::of("listener")
                        .index(index)
                        .key("access_log")
                        .key("path")
                        .problem(format!("cannot open the access log: {error}"))
                })?;
            self.flushers.push(sink.flusher());
            self.sinks.insert(target, Arc::new(sink));
        }
        Ok(())
    }

    pub fn close_all_but(&mut self, config: &Config) {
        let wanted: HashSet<_> =
            config.listeners.iter().filter_map(|listener| target(&listener.access_log)).collect();
        self.sinks.retain(|target, _| wanted.contains(target));
        self.flushers.retain(Flusher::is_needed);
    }

    /// For a listener of a config that has been opened.
    pub fn of(&self, name: &Name, listener: &config::Listener) -> Option<Arc<access::Log>> {
        let sink = self.sinks.get(&target(&listener.access_log)?)?.clone();
        Some(Arc::new(access::Log {
            sink,
            format: listener.access_log.format,
            listener: name.clone(),
            protocol: listener.protocol,
        }))
    }

    pub fn reopen(&self) {
        self.sinks.values().for_each(|sink| sink.reopen());
    }

    pub fn flush(&self, deadline: Instant) {
        self.flushers.iter().for_each(|flusher| flusher.flush(deadline));
    }
}

fn target(log: &AccessLog) -> Option<Target> {
    let file = log.path.as_ref().map(|path| path.as_path().components().collect());
    (log.format != LogFormat::Off).then(|| file.map_or(Target::Stdout, Target::File))
}
