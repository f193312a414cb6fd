//! The body of a FastCGI request, and the records of its response.

use std::{
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use super::message::CgiRequest;
use crate::{
    config::Cgi,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        error::TransferError,
        transport::http1_reader::Reader,
    },
    session::{ErrorContext, ErrorEntry, ErrorKind},
    upstream::Upstream,
    wire::{
        fastcgi::{self, Decoder, Event},
        http::{Framing, ParseError, ResponseHead, parse},
    },
};

/// Returns `body` as stdin records. A body that is in memory is appended to `head` instead.
pub fn stdin(body: Body, head: &mut Vec<u8>) -> Body {
    let Body::Bytes(bytes) = &body else { return Body::stream(Stdin(Some(body))) };
    fastcgi::stdin(bytes, head);
    head.extend(fastcgi::STDIN_END);
    Body::default()
}

/// It holds `None` once the last record has been returned.
struct Stdin(Option<Body>);

impl BodyStream for Stdin {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let Some(source) = &mut self.0 else { return Poll::Ready(None) };
        let mut records = Vec::new();
        let is_last = match ready!(source.poll_frame(cx)).transpose()? {
            Some(Frame::Data(data)) => {
                fastcgi::stdin(&data, &mut records);
                source.is_end()
            }
            _ => true,
        };
        if is_last {
            self.0 = None;
            records.extend(fastcgi::STDIN_END);
        }
        Poll::Ready(Some(Ok(Frame::Data(records.into()))))
    }

    fn is_end(&self) -> bool {
        self.0.is_none()
    }
}

/// Reads the response to one request. What comes on stderr goes to the log.
pub struct ResponseReader {
    decoder: Decoder,
    /// The stdout that has been decoded but not yet returned.
    stdout: Vec<u8>,
    /// How much of `stdout` is known not to hold a whole head.
    searched: usize,
    has_output: bool,
    progress: Progress,
    /// The point at which a body without a length ends.
    end_of_body: Progress,
    /// How much of the `Content-Length` has yet to be returned.
    remaining: Option<u64>,
    /// Its `fail_on_stderr` applies until the head has been read.
    settings: Option<Arc<Cgi>>,
    upstream: Arc<Upstream>,
    error_context: Rc<ErrorContext>,
    logged_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Open,
    StdoutEnded,
    RequestEnded,
}

impl ResponseReader {
    pub fn new(
        CgiRequest { settings, error_context, .. }: &CgiRequest,
        upstream: &Arc<Upstream>,
    ) -> Self {
        Self {
            decoder: Decoder::default(),
            stdout: Vec::new(),
            searched: 0,
            has_output: false,
            progress: Progress::Open,
            end_of_body: Progress::StdoutEnded,
            remaining: None,
            settings: (!settings.fail_on_stderr.is_empty()).then(|| settings.clone()),
            upstream: upstream.clone(),
            error_context: error_context.clone(),
            logged_bytes: 0,
        }
    }

    /// Ends the body only with the request, so that the connection is free by the time the client
    /// sends its next one.
    pub fn wait_for_end_of_request(&mut self) {
        self.end_of_body = Progress::RequestEnded;
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut Reader,
        max_size: usize,
    ) -> Poll<Result<Box<ResponseHead>, TransferError>> {
        loop {
            let window = &self.stdout[..self.stdout.len().min(max_size)];
            let searched = std::mem::replace(&mut self.searched, window.len());
            if parse::may_be_complete(window, searched)
                && let Some(head) = parse::cgi_response(window)?
            {
                self.stdout.drain(..head.size);
                self.settings = None;
                return Poll::Ready(Ok(Box::new(head)));
            }
            if window.len() == max_size {
                return Poll::Ready(Err(ParseError::HeadTooLarge.into()));
            }
            if self.progress > Progress::Open {
                return Poll::Ready(Err(ParseError::IncompleteCgiHead.into()));
            }
            ready!(self.poll_records(cx, reader))?;
        }
    }

    /// Starts on the body. Any bytes beyond its length are dropped.
    pub fn begin_body(&mut self, framing: Framing) {
        if let Framing::Length(length) = framing {
            self.remaining = Some(length);
        }
    }

    /// Returns the whole body, if the request has ended.
    pub fn take_whole(&mut self) -> Option<Bytes> {
        let is_whole = self.progress == Progress::RequestEnded
            && self.remaining.is_none_or(|length| length <= self.stdout.len() as u64);
        is_whole.then(|| self.take_data())
    }

    /// Returns whether all of the response has been read and returned.
    pub fn is_end(&self) -> bool {
        self.progress == Progress::RequestEnded && self.is_body_complete()
    }

    /// Returns whether all of the body has been returned. The application may still be at work.
    pub fn is_body_complete(&self) -> bool {
        match self.remaining {
            Some(length) => length == 0,
            None => self.progress >= self.end_of_body && self.stdout.is_empty(),
        }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>, reader: &mut Reader) -> PolledFrame {
        while !self.is_body_complete() {
            if !self.stdout.is_empty() {
                return Poll::Ready(Some(Ok(Frame::Data(self.take_data()))));
            }
            if self.progress > Progress::Open && self.remaining.is_some() {
                return Poll::Ready(Some(Err(TransferError::Closed)));
            }
            ready!(self.poll_records(cx, reader))?;
        }
        Poll::Ready(None)
    }

    /// Discards all until the end of the request.
    pub fn poll_end(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut Reader,
    ) -> Poll<Result<(), TransferError>> {
        while self.progress < Progress::RequestEnded {
            self.stdout.clear();
            ready!(self.poll_records(cx, reader))?;
        }
        Poll::Ready(Ok(()))
    }

    fn take_data(&mut self) -> Bytes {
        let mut data = std::mem::take(&mut self.stdout);
        if let Some(remaining) = &mut self.remaining {
            data.truncate((*remaining).try_into().unwrap_or(usize::MAX));
            *remaining -= data.len() as u64;
        }
        data.into()
    }

    /// Decodes the input, after reading some if there is none.
    fn poll_records(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut Reader,
    ) -> Poll<Result<(), TransferError>> {
        if reader.input().is_empty() && ready!(reader.poll_fill(cx))? == 0 {
            return Poll::Ready(Err(TransferError::Closed));
        }
        let mut input = reader.input();
        while self.progress < Progress::RequestEnded
            && let Some(event) = self.decoder.next(&mut input)?
        {
            match event {
                Event::Stdout(data) => {
                    self.has_output = true;
                    self.stdout.extend_from_slice(data);
                }
                Event::StdoutEnd => self.progress = Progress::StdoutEnded,
                Event::Stderr(text) => self.read_stderr(text)?,
                // An application that has sent output has run the request, whatever it says.
                Event::Refusal if !self.has_output => {
                    return Poll::Ready(Err(TransferError::Refused));
                }
                Event::RequestEnd | Event::Refusal => self.progress = Progress::RequestEnded,
            }
        }
        reader.consume(reader.input().len() - input.len());
        Poll::Ready(Ok(()))
    }

    fn read_stderr(&mut self, text: &[u8]) -> Result<(), TransferError> {
        let text = String::from_utf8_lossy(text.trim_ascii());
        if self.logged_bytes < MAX_LOGGED_STDERR {
            let shown = &text[..text.floor_char_boundary(MAX_LOGGED_STDERR - self.logged_bytes)];
            self.logged_bytes += text.len().max(MIN_COUNTED_LINE);
            let message = format_args!("FastCGI sent in stderr: {shown:?}");
            let entry = ErrorEntry::new(ErrorKind::ApplicationOutput, &message).nginx(&message);
            self.error_context.log_error(entry.upstream(&self.upstream.address));
        }
        let mut patterns = self.settings.iter().flat_map(|settings| settings.fail_on_stderr.iter());
        if patterns.any(|pattern| text.contains(pattern)) {
            return Err(ParseError::CaughtStderr.into());
        }
        Ok(())
    }
}

/// How much of one request's stderr is logged. It holds a few stack traces.
const MAX_LOGGED_STDERR: usize = 16 << 10;

/// A shorter record counts as this long, which limits the lines of one request too.
const MIN_COUNTED_LINE: usize = 256;
