//! The spans that wait to be sent to the collector. Workers add to the queue, and never wait for
//! the collector.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::Notify;

/// A span in protobuf's encoding.
pub type EncodedSpan = Vec<u8>;

#[derive(Default)]
pub struct SpanQueue {
    state: Mutex<State>,
    /// Signalled when there is a full batch.
    pub has_batch: Notify,
    counts: [AtomicU64; SpanResult::LABELS.len()],
}

#[derive(Default)]
struct State {
    spans: VecDeque<EncodedSpan>,
    capacity: usize,
    batch_size: usize,
}

/// What has become of a span.
#[derive(Clone, Copy)]
pub enum SpanResult {
    Exported,
    /// The queue was full.
    Dropped,
    /// The collector would not take it.
    Rejected,
}

impl SpanResult {
    pub const LABELS: [&str; 3] = ["exported", "dropped", "rejected"];
}

impl SpanQueue {
    pub fn resize(&self, capacity: usize, batch_size: usize) {
        let mut state = self.state();
        state.capacity = capacity;
        state.batch_size = batch_size;
    }

    /// Adds the spans of one request. They are all dropped if they do not all fit.
    pub fn push(&self, spans: Vec<EncodedSpan>) {
        let mut state = self.state();
        if state.spans.len() + spans.len() > state.capacity {
            return self.count(SpanResult::Dropped, spans.len() as u64);
        }
        state.spans.extend(spans);
        if state.spans.len() >= state.batch_size {
            self.has_batch.notify_one();
        }
    }

    /// Returns a copy of the oldest batch. It stays in the queue until it is [removed](Self::remove).
    pub fn oldest_batch(&self) -> Vec<EncodedSpan> {
        let state = self.state();
        let mut size = 0;
        let fits = |span: &&EncodedSpan| {
            let has_room = size < MAX_BATCH_BYTES;
            size += span.len();
            has_room
        };
        state.spans.iter().take(state.batch_size).take_while(fits).cloned().collect()
    }

    /// Removes the `count` oldest spans.
    pub fn remove(&self, count: usize) {
        let spans = &mut self.state().spans;
        spans.drain(..count.min(spans.len()));
    }

    pub fn length(&self) -> usize {
        self.state().spans.len()
    }

    pub fn count(&self, result: SpanResult, spans: u64) {
        self.counts[result as usize].fetch_add(spans, Relaxed);
    }

    /// Returns the count for each of [`SpanResult::LABELS`].
    pub fn counts(&self) -> [u64; 3] {
        self.counts.each_ref().map(|count| count.load(Relaxed))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// By default, a gRPC server refuses a message of more than 4 MiB.
const MAX_BATCH_BYTES: usize = 3 << 20;
