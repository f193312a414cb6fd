//! What the pipeline tells the client's connection before it has a response.

use std::cell::{Cell, RefCell};

use http::StatusCode;

use crate::wire::http::{Header, Headers, ListedNames, NameSet, ResponseHead};

/// The connection looks at this each time that it has polled the pipeline.
#[derive(Default)]
pub struct Feedback {
    /// Whether the request is to go on if its client leaves.
    pub ignores_client_abort: Cell<bool>,
    early_hints: RefCell<Vec<ResponseHead>>,
    /// The size of all the early hints so far, in bytes.
    early_hints_size: Cell<usize>,
}

/// Passes an upstream's `103 Early Hints` (RFC 8297) on to the client.
#[derive(Clone, Copy)]
pub struct EarlyHints<'a> {
    pub feedback: &'a Feedback,
    /// The hop-by-hop headers, and those of `hide_headers`.
    pub dropped: &'a NameSet,
}

impl Feedback {
    /// Calls `send` with each 103 response that has not been sent yet.
    #[inline]
    pub fn send_early_hints(&self, send: impl FnMut(&ResponseHead)) {
        if self.early_hints_size.get() > 0 {
            self.early_hints.take().iter().for_each(send);
        }
    }
}

impl EarlyHints<'_> {
    pub fn pass_on(self, headers: &Headers) {
        let named = ListedNames::in_connection(headers);
        let kept = headers.iter().filter(|&field| {
            !self.dropped.contains(field)
                && !named.contains(field)
                && !field.is(Header::ContentLength)
        });
        let head = ResponseHead::new(StatusCode::EARLY_HINTS, kept.collect());
        let size = self.feedback.early_hints_size.get() + head.encoded_size();
        if size <= MAX_EARLY_HINTS_SIZE && head.headers.iter().next().is_some() {
            self.feedback.early_hints_size.set(size);
            self.feedback.early_hints.borrow_mut().push(*head);
        }
    }
}

/// The most that one request's early hints may take together. They wait in memory for a client
/// that does not read, and further ones are dropped.
const MAX_EARLY_HINTS_SIZE: usize = 16 << 10;
