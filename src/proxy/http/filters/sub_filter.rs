//! `sub_filter`: replaces text in a body as it streams, wherever its pieces are split.

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};

use crate::{
    config::SubFilter,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        response::Response,
    },
    runtime::Budget,
    session::{Escape, Session},
    wire::http::{Header, Headers},
};

pub fn apply(settings: &SubFilter, session: &Session, response: &mut Response) {
    let content_type = response.head.headers.get(Header::ContentType).unwrap_or_default();
    let escape = Escape::for_body(settings.escape, content_type);
    let rules = settings.replace.iter().filter_map(|(from, to)| {
        let from = session.text(from).to_ascii_lowercase();
        let mut replacement = Vec::new();
        session.render(to, escape, &mut replacement);
        (1..=MAX_PATTERN).contains(&from.len()).then_some((from, replacement))
    });
    let replacer = Replacer::new(rules.collect(), settings.once);
    response.mark_as_rewritten(settings.keep_validators);
    response.body = Body::stream(Replacing {
        source: std::mem::take(&mut response.body),
        replacer,
        input: Bytes::new(),
        has_ended: false,
        trailers: None,
        budget: Budget::default(),
    });
}

/// Finds the patterns in a text that comes in pieces. No I/O.
pub struct Replacer {
    /// The patterns in lower case, each with its replacement.
    rules: Vec<(Vec<u8>, Vec<u8>)>,
    /// Whether a pattern begins with this byte.
    is_start: Box<[bool; 256]>,
    once: bool,
    /// The end of the text so far, which may turn out to be the start of a pattern.
    held: Vec<u8>,
}

impl Replacer {
    pub fn new(rules: Vec<(Vec<u8>, Vec<u8>)>, once: bool) -> Self {
        let mut is_start = Box::new([false; 256]);
        for first in rules.iter().filter_map(|(pattern, _)| pattern.first()) {
            is_start[usize::from(*first)] = true;
            is_start[usize::from(first.to_ascii_uppercase())] = true;
        }
        Self { rules, is_start, once, held: Vec::new() }
    }

    /// Takes the next piece, or `None` at the end, and returns the text that is certain by now.
    /// Where several patterns begin at one place, the first in the list wins.
    pub fn replace(&mut self, piece: Option<&[u8]>) -> Vec<u8> {
        let text = [&self.held, piece.unwrap_or_default()].concat();
        let mut output = Vec::with_capacity(text.len());
        let mut rest = &text[..];
        while let Some(start) = rest.iter().position(|&byte| self.is_start[usize::from(byte)]) {
            output.extend_from_slice(&rest[..start]);
            rest = &rest[start..];
            let may_match = |(pattern, _): &(Vec<u8>, _)| {
                let length = pattern.len().min(rest.len());
                rest[..length].eq_ignore_ascii_case(&pattern[..length])
                    && (length == pattern.len() || piece.is_some())
            };
            let Some(index) = self.rules.iter().position(may_match) else {
                output.extend(rest.split_off_first());
                continue;
            };
            let (pattern, replacement) = &self.rules[index];
            let Some(after) = rest.get(pattern.len()..) else {
                self.held = rest.to_vec();
                return output;
            };
            output.extend_from_slice(replacement);
            rest = after;
            if self.once {
                self.rules.remove(index);
            }
        }
        self.held.clear();
        output.extend_from_slice(rest);
        output
    }

    /// Returns how much input to take at once, so that the output of a step stays small too.
    fn step_size(&self) -> usize {
        let growth = self.rules.iter().map(|(from, to)| to.len().div_ceil(from.len())).max();
        (MAX_OUTPUT / growth.unwrap_or(1).max(MAX_OUTPUT / MAX_STEP)).max(1)
    }
}

struct Replacing {
    source: Body,
    replacer: Replacer,
    input: Bytes,
    has_ended: bool,
    trailers: Option<Box<Headers>>,
    budget: Budget<STEPS_PER_POLL>,
}

impl BodyStream for Replacing {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        while !self.has_ended {
            ready!(self.budget.poll_proceed(cx));
            if self.input.is_empty() {
                match ready!(self.source.poll_frame(cx)).transpose()? {
                    Some(Frame::Data(data)) => self.input = data,
                    Some(Frame::Trailers(trailers)) => self.trailers = Some(trailers),
                    None => self.has_ended = true,
                }
            }
            let length = self.input.len().min(self.replacer.step_size());
            let output = self.replacer.replace((!self.has_ended).then(|| &self.input[..length]));
            self.input.advance(length);
            self.budget.spend(1);
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::Data(output.into()))));
            }
        }
        Poll::Ready(self.trailers.take().map(Frame::Trailers).map(Ok))
    }

    fn is_end(&self) -> bool {
        false
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.source.read_ahead(cx);
    }
}

/// A longer pattern is skipped. It can come from a client's header, and the search takes time in
/// proportion to it.
const MAX_PATTERN: usize = 512;

// The input and the output of one step.
const MAX_STEP: usize = 16 << 10;
const MAX_OUTPUT: usize = 256 << 10;

/// This much searching takes about a millisecond, after which the worker polls its other sockets.
const STEPS_PER_POLL: u16 = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_same_however_the_text_is_split() {
        let text = b"aAab abcd ABc aab ab";
        for (once, expected) in [(false, "a1 2 3c 1 3"), (true, "a1 2 3c aab ab")] {
            for size in 1..=text.len() {
                let rules = [("aab", "1"), ("abcd", "2"), ("ab", "3")];
                let rules = rules.map(|(from, to)| (from.into(), to.into()));
                let mut replacer = Replacer::new(rules.into(), once);
                let pieces = text.chunks(size).map(Some).chain([None]);
                let output: Vec<_> = pieces.flat_map(|piece| replacer.replace(piece)).collect();
                assert_eq!(output, expected.as_bytes(), "{size}");
            }
        }
    }
}
