//! `ssi`: runs the server-side includes of a page as it streams. An include is fetched once the
//! text before it has been sent.

mod commands;
mod values;

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use commands::{Action, Include, Interpreter};

use crate::{
    config::Ssi,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        context::RequestContext,
        error::TransferError,
        response::Response,
        subrequest::SubrequestFuture,
        transaction::Transaction,
    },
    runtime::{Budget, Timer},
    session::{ErrorEntry, ErrorKind},
    wire::ssi::{Token, next_token},
};

pub fn apply(settings: &Ssi, context: &RequestContext<'_>, response: &mut Response) {
    response.mark_as_rewritten(settings.keep_validators);
    response.body = Body::stream(Page {
        source: Some(std::mem::take(&mut response.body)),
        input: BytesMut::new(),
        interpreter: Interpreter::new(settings, context),
        included: None,
        budget: Budget::default(),
    });
}

struct Page {
    /// `None` once it has ended.
    source: Option<Body>,
    input: BytesMut,
    interpreter: Interpreter,
    included: Option<Box<Included>>,
    budget: Budget<TOKENS_PER_POLL>,
}

/// An `include` that is under way.
struct Included {
    include: Include,
    fetch: Option<SubrequestFuture>,
    body: Body,
    /// All of the body if it goes into a variable.
    captured: Vec<u8>,
    is_empty: bool,
    /// The subrequest holds its limits until its body has ended.
    transaction: Option<Transaction>,
}

impl Page {
    /// Returns the next piece of the current include, which may be empty.
    fn poll_included(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, TransferError>> {
        let Some(included) = &mut self.included else { return Poll::Ready(Ok(Bytes::new())) };
        if let Some(fetch) = &mut included.fetch {
            let (transaction, response) = ready!(fetch.as_mut().poll(cx));
            included.fetch = None;
            included.transaction = Some(transaction);
            let needs_success = included.include.stub.is_some() || included.include.set.is_some();
            let response =
                response.filter(|response| !needs_success || response.head.status.is_success());
            included.body = response.map(|response| response.body).unwrap_or_default();
        }
        if let Some(Frame::Data(data)) = ready!(included.body.poll_frame(cx)).transpose()? {
            included.is_empty = false;
            if included.include.set.is_none() {
                return Poll::Ready(Ok(data));
            }
            included.captured.extend_from_slice(&data);
            if included.captured.len() <= values::MAX_VALUE {
                return Poll::Ready(Ok(Bytes::new()));
            }
        }
        let Some(included) = self.included.take() else { return Poll::Ready(Ok(Bytes::new())) };
        let Included { include, captured, is_empty, .. } = *included;
        if let Some(name) = include.set {
            let result = self.interpreter.set_variable(&name, captured);
            return Poll::Ready(
                Ok(result.map_or_else(|error| self.fail(error), |()| Bytes::new())),
            );
        }
        if let Some(stub) = include.stub.filter(|_| is_empty) {
            self.input = [&stub[..], &self.input].concat()[..].into();
        }
        Poll::Ready(Ok(Bytes::new()))
    }

    /// Deals with the next token, or reads more of the page. Returns what that adds to the output,
    /// or `None` at the end.
    fn poll_token(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, TransferError>> {
        let Some((token, length)) = next_token(&self.input) else {
            let Some(source) = &mut self.source else {
                return Poll::Ready(Ok(self.take_rest()));
            };
            match ready!(source.poll_frame(cx)).transpose()? {
                Some(Frame::Data(data)) => self.input.extend_from_slice(&data),
                Some(Frame::Trailers(_)) | None => self.source = None,
            }
            return Poll::Ready(Ok(Some(Bytes::new())));
        };
        if let Token::Command(command) = &token {
            self.budget.spend(if command.param("expr").is_some() { REGEX_COST } else { 0 });
        }
        let action = self.interpreter.run(&token, &self.input[..length]);
        let output = match action {
            Ok(Action::Keep) => return Poll::Ready(Ok(Some(self.input.split_to(length).freeze()))),
            Ok(Action::Drop) => Bytes::new(),
            Ok(Action::Write(text)) => text.into(),
            Ok(Action::Include(include)) => {
                let fetch = self.interpreter.fetch(&include, &Timer::default());
                self.included = Some(Box::new(Included {
                    include,
                    fetch: Some(fetch),
                    body: Body::default(),
                    captured: Vec::new(),
                    is_empty: true,
                    transaction: None,
                }));
                Bytes::new()
            }
            Err(error) => self.fail(error),
        };
        self.input.advance(length);
        Poll::Ready(Ok(Some(output)))
    }

    /// Returns what is left once the page has ended. It looked like the start of a command, but it
    /// is text after all, and so is hidden wherever other text would be.
    fn take_rest(&mut self) -> Option<Bytes> {
        let rest = self.input.split().freeze();
        let action = self.interpreter.run(&Token::Text(&rest), &rest);
        let is_shown = matches!(action, Ok(Action::Keep));
        (is_shown && !rest.is_empty()).then_some(rest)
    }

    /// Logs why a command has failed, and returns the text that takes its place.
    fn fail(&self, error: &str) -> Bytes {
        let message = format_args!("a server-side include failed: {error}");
        self.interpreter.session().log_error(ErrorEntry::new(ErrorKind::Internal, &message));
        self.interpreter.error_text()
    }
}

impl BodyStream for Page {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        loop {
            ready!(self.budget.poll_proceed(cx));
            self.budget.spend(1);
            let output = if self.included.is_some() {
                Some(ready!(self.poll_included(cx))?)
            } else {
                ready!(self.poll_token(cx))?
            };
            if output.as_ref().is_none_or(|data| !data.is_empty()) {
                return Poll::Ready(output.map(Frame::Data).map(Ok));
            }
        }
    }

    fn is_end(&self) -> bool {
        false
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        let included = self.included.as_mut().map(|included| &mut included.body);
        self.source.iter_mut().chain(included).for_each(|body| body.read_ahead(cx));
    }
}

/// After this many tokens, the worker polls its other sockets.
const TOKENS_PER_POLL: u16 = 1024;

/// A condition may compile a regex, which takes as long as this many other tokens.
const REGEX_COST: usize = 128;
