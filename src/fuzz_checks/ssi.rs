//! Checks for server-side includes: the commands of a page, their variables and their conditions.
//! `responses.rs` checks how the commands are found in a page.

use std::cell::Cell;

use http::StatusCode;

use super::{bodies, requests};
use crate::{
    config::{InternalTarget, Ssi},
    proxy::http::{RequestContext, Response, Subrequest, SubrequestFuture, apply_ssi},
    runtime::Timer,
};

/// Checks that a page is the same however it is split, and that none of it is shown in a branch
/// that is not taken. The start of the input is also tried as a value, as an operand and as a name.
pub fn ssi(bytes: &[u8]) {
    let client = requests::client();
    let listener = client.listener.get();
    let mut transaction = requests::transaction(&client);
    let timer = Timer::default();
    let context = RequestContext::new(&client, &listener, &mut transaction, &timer, include);

    in_any_pieces(&context, bytes);
    hidden(&context, bytes);
    let text = &bytes[..bytes.len().min(MAX_TEXT)];
    value(&context, text);
    let unquoted = text.split(|&byte| byte == b'"').next().unwrap();
    comparison(&context, unquoted);
    unknown_variable(&context, unquoted);
}

fn in_any_pieces(context: &RequestContext<'_>, page: &[u8]) {
    let settings = Ssi::default();
    let whole = run_with(&settings, context, page, usize::MAX);
    assert!(whole == page || mentions(page, &["<!--#"]));
    if !mentions(page, CLOCKS) {
        let piece_size = 1 + page.len() / MAX_PIECES;
        assert!(run_with(&settings, context, page, piece_size) == whole);
    }
}

/// Checks that only `elif`, `else` or its own `endif` ends a branch that is not taken.
fn hidden(context: &RequestContext<'_>, page: &[u8]) {
    if mentions(page, &["elif", "else", "endif"]) {
        return;
    }
    let depth = page.len() % MAX_DEPTH;
    let nested = "<!--#if expr='a' -->".repeat(depth) + &"<!--#endif -->".repeat(depth);
    let output = run(context, &[b"<!--#if expr='' -->", nested.as_bytes(), page]);
    assert_eq!(output, b"");
}

/// Checks that any text survives being quoted, that it equals itself, and that `echo` lets it open
/// no tag.
fn value(context: &RequestContext<'_>, text: &[u8]) {
    // A comparison ignores the spaces around its operand.
    let text = text.trim_ascii();
    let mut quoted = Vec::new();
    for &byte in text {
        if b"\\$\"".contains(&byte) {
            quoted.push(b'\\');
        }
        quoted.push(byte);
    }
    let set = [b"<!--#set var='a' value=\"", &quoted[..], b"\" -->"].concat();
    assert_eq!(run(context, &[&set, b"<!--#echo var='A' encoding='none' -->"]), text);
    let escaped =
        run(context, &[&set, b"<!--#echo var='a' --><!--#echo var='a' encoding='url' -->"]);
    assert!(!escaped.iter().any(|byte| b"<>\"".contains(byte)));

    // An operand that begins with a slash is a regex, unless a backslash comes first.
    if text.starts_with(b"/") {
        quoted.insert(0, b'\\');
    }
    assert_eq!(run(context, &[&set, &branches(b"$a = ", &quoted)]), b"yes");
}

/// Checks that `!=` is the opposite of `=`, and that an invalid operand takes no branch with either.
fn comparison(context: &RequestContext<'_>, operand: &[u8]) {
    if mentions(operand, CLOCKS) {
        return;
    }
    let equal = run(context, &[&branches(b"$uri = ", operand)]);
    let unequal = run(context, &[&branches(b"$uri != ", operand)]);
    assert!(matches!((&equal[..], &unequal[..]), (b"yes", b"no") | (b"no", b"yes") | (b"", b"")));
}

/// Checks that a name stands for one variable, whatever characters it has.
fn unknown_variable(context: &RequestContext<'_>, name_end: &[u8]) {
    for start in ["unknown", "cookie_unknown"] {
        let echo = format!("<!--#echo var=\"{start}");
        assert_eq!(run(context, &[echo.as_bytes(), name_end, b"_\" -->"]), b"(none)");
    }
}

/// Returns a page that says whether a condition holds.
fn branches(start: &[u8], operand: &[u8]) -> Vec<u8> {
    // The space keeps a backslash at the end of the operand from escaping the quote.
    [b"<!--#if expr=\"", start, operand, b" \" -->yes<!--#else -->no<!--#endif -->"].concat()
}

/// Runs the page that consists of `parts`. A command that fails leaves no text.
fn run(context: &RequestContext<'_>, parts: &[&[u8]]) -> Vec<u8> {
    let settings = Ssi { silent_errors: true, ..Ssi::default() };
    run_with(&settings, context, &parts.concat(), usize::MAX)
}

fn run_with(
    settings: &Ssi,
    context: &RequestContext<'_>,
    page: &[u8],
    piece_size: usize,
) -> Vec<u8> {
    FAILED_INCLUDES.set(0);
    let mut response = bodies::in_pieces(page, piece_size);
    apply_ssi(settings, context, &mut response);
    let output = bodies::read(response.body);
    assert!(!output.has_failed);
    output.data
}

/// Answers an include with its own target, after checking that this could be in a request line.
fn include(Subrequest { request, target, .. }: Subrequest) -> SubrequestFuture {
    let InternalTarget::Target(template) = target else { panic!("an include names a path") };
    let target = template.as_literal().unwrap().to_owned();
    assert!(target.starts_with('/') && target.bytes().all(|byte| byte.is_ascii_graphic()));
    let mut status = StatusCode::OK;
    if target.contains("missing") && FAILED_INCLUDES.get() < MAX_FAILED_INCLUDES {
        FAILED_INCLUDES.set(FAILED_INCLUDES.get() + 1);
        status = StatusCode::NOT_FOUND;
    }
    let response = Response::local(status, None, target);
    Box::pin(std::future::ready((request.transaction, Some(response))))
}

fn mentions(page: &[u8], words: &[&str]) -> bool {
    let page = page.to_ascii_lowercase();
    words.iter().any(|word| memchr::memmem::find(&page, word.as_bytes()).is_some())
}

thread_local! {
    /// How many includes of the current page have failed.
    static FAILED_INCLUDES: Cell<u8> = const { Cell::new(0) };
}

/// A failed include runs its stub, which may include again. A thousand rounds would take seconds.
const MAX_FAILED_INCLUDES: u8 = 3;

/// Each variable whose value changes with the time has one of these in its name.
const CLOCKS: &[&str] = &["date", "time", "msec"];

/// This much text fits into a command even if it is all quoted. It exceeds the limit on a regex.
const MAX_TEXT: usize = 300;

/// This is deeper than `if` may be nested.
const MAX_DEPTH: usize = 20;

/// An incomplete command is parsed again after each piece, so more pieces would take quadratic time.
const MAX_PIECES: usize = 128;
