//! Sends the queued spans to the collector, from the control thread.

mod collector;

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use tokio::sync::{Mutex, Notify};

use self::collector::{Collector, Connection, ExportError};
use crate::{
    loader::LoadedConfig,
    observe::{SpanQueue, SpanResult, warn_throttled},
    runtime::{LONG_RESTART_DELAY, Task, restart_on_panic},
    upstream::{Resolver, UrlDialler},
};

/// It has no task until a config has `[tracing]`.
pub struct SpanExporter {
    queue: Arc<SpanQueue>,
    running: Option<(Rc<Sender>, Task)>,
}

struct Sender {
    queue: Arc<SpanQueue>,
    /// The collector of the last config that had one. Requests that began under that config may
    /// still end.
    collector: RefCell<Rc<Collector>>,
    reconfigured: Notify,
    /// This is held while spans are being sent, so that none is sent twice.
    export_lock: Mutex<()>,
}

impl SpanExporter {
    pub fn new(queue: Arc<SpanQueue>) -> Self {
        Self { queue, running: None }
    }

    pub fn configure(&mut self, loaded: &LoadedConfig, resolver: &Resolver) {
        let Some(settings) = &loaded.config.tracing else { return };
        self.queue.resize(settings.queue_size(), settings.batch_size());
        let dialler = UrlDialler::new(loaded.credentials.collector.clone(), resolver.on_demand());
        let collector = Rc::new(Collector::new(settings, dialler));
        if let Some((sender, _)) = &self.running {
            sender.collector.replace(collector);
            sender.reconfigured.notify_one();
            return;
        }
        let sender = Rc::new(Sender {
            queue: self.queue.clone(),
            collector: collector.into(),
            reconfigured: Notify::new(),
            export_lock: Mutex::default(),
        });
        let own = sender.clone();
        let task = Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || own.run().await));
        self.running = Some((sender, task));
    }

    /// Sends the spans that are left, unless that takes too long.
    pub async fn finish(&self) {
        if let Some((sender, _)) = &self.running {
            let _ = tokio::time::timeout(FINISH_TIMEOUT, sender.send_queued()).await;
        }
    }
}

impl Sender {
    async fn run(&self) {
        let mut has_failed = false;
        loop {
            let interval = self.collector.borrow().settings.interval();
            tokio::select! {
                () = tokio::time::sleep(interval) => {}
                () = self.queue.has_batch.notified(), if !has_failed => {}
                () = self.reconfigured.notified() => {}
            }
            has_failed = self.send_queued().await.is_err();
        }
    }

    /// Sends the spans that are in the queue now, on one connection. After an error, those that the
    /// collector has not seen are still in the queue.
    async fn send_queued(&self) -> Result<(), ExportError> {
        let _exporting = self.export_lock.lock().await;
        let collector = self.collector.borrow().clone();
        let result = self.send_batches(&collector).await;
        if let Err(error) = &result {
            warn_throttled!(collector = %collector.address(), "cannot export spans: {error}");
        }
        result
    }

    async fn send_batches(&self, collector: &Collector) -> Result<(), ExportError> {
        let mut left = self.queue.length();
        if left == 0 {
            return Ok(());
        }
        let mut connection = collector.connect().await?;
        while left > 0 {
            let batch = self.queue.oldest_batch();
            left = left.saturating_sub(batch.len());
            self.send_batch(collector, &mut connection, batch).await?;
        }
        Ok(())
    }

    async fn send_batch(
        &self,
        collector: &Collector,
        connection: &mut Connection,
        batch: Vec<Vec<u8>>,
    ) -> Result<(), ExportError> {
        let count = batch.len();
        let (rejected, reason) = match collector.export(connection, batch).await {
            Ok(partial) => (partial.rejected_spans.min(count as u64), partial.error_message),
            Err(ExportError::Rejected(reason)) => (count as u64, reason),
            Err(temporary) => return Err(temporary),
        };
        if rejected > 0 {
            warn_throttled!(collector = %collector.address(), reason, "the collector has rejected {rejected} spans");
        }
        self.queue.remove(count);
        self.queue.count(SpanResult::Rejected, rejected);
        self.queue.count(SpanResult::Exported, count as u64 - rejected);
        Ok(())
    }
}

/// A collector that is down must not hold up a shutdown.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
