//! From the head of a message to its bytes.

use std::io::Write;

use http::{
    HeaderName, HeaderValue, Method, StatusCode,
    header::{CONNECTION, CONTENT_LENGTH, DATE, EXPECT, TRAILER, TRANSFER_ENCODING, UPGRADE},
    request, response,
};
use hyper::ext::ReasonPhrase;

use super::{Case, Then, date, number, spelling::Speller};

/// The head of a request whose body has `length` bytes. `None` unless it is plain.
pub fn request(head: &request::Parts, length: u64, case: Case) -> Option<(Vec<u8>, Then)> {
    let target = head.uri.path_and_query().filter(|_| head.uri.authority().is_none())?;
    let mut text = Vec::with_capacity(FIRST_ROOM);
    for word in [head.method.as_str(), " ", target.as_str(), " HTTP/1.1\r\n"] {
        text.extend_from_slice(word.as_bytes());
    }
    let (mut speller, mut stated, mut then) =
        (Speller::new(case, &head.extensions), None, Then::GoOn);
    for (name, value) in &head.headers {
        match *name {
            CONTENT_LENGTH if stated.is_none() => stated = Some(number(value.as_bytes())?),
            CONTENT_LENGTH | TRANSFER_ENCODING | EXPECT | UPGRADE => return None,
            CONNECTION => then = then.and(said_by(value)),
            _ => {}
        }
        speller.write(name, &mut text);
        if value.is_empty() && case == Case::Kept {
            text.extend_from_slice(b":\r\n");
        } else {
            end_line(value.as_bytes(), &mut text);
        }
    }
    text.extend_from_slice(b"\r\n");
    (stated.unwrap_or(0) == length).then_some((text, then))
}

/// What is known of a response's body before it is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Nothing,
    Exact(u64),
    Unknown,
}

/// How the body is to follow its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunks,
}

/// What a client's request means for the head of its response.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub method: &'a Method,
    pub then: Then,
    pub case: Case,
}

/// The head of any response to a plain request. It has no `Transfer-Encoding`, and one `Content-Length` at most.
pub fn response(head: &response::Parts, size: Size, asked: Asked<'_>) -> (Vec<u8>, Framing, Then) {
    let (status, is_head) = (head.status, asked.method == Method::HEAD);
    let is_switch = status == StatusCode::SWITCHING_PROTOCOLS;
    let has_content = !status.is_informational()
        && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    let has_body = has_content && !is_head;
    let reason = match head.extensions.get::<ReasonPhrase>() {
        Some(reason) => reason.as_bytes(),
        None => status.canonical_reason().unwrap_or("<none>").as_bytes(),
    };
    let mut text = Vec::with_capacity(FIRST_ROOM);
    for word in [b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", reason, b"\r\n"] {
        text.extend_from_slice(word);
    }

    let mut speller = Speller::new(asked.case, &head.extensions);
    let mut line = |name: &HeaderName, value: &[u8], text: &mut Vec<u8>| {
        speller.write(name, text);
        end_line(value, text);
    };
    let (mut stated, mut said, mut has_date, mut last) = (None, Then::GoOn, false, None);
    for (name, value) in &head.headers {
        match *name {
            CONTENT_LENGTH if stated.is_some() || (size == Size::Nothing && !is_head) => continue,
            CONTENT_LENGTH => match number(value.as_bytes()) {
                None => continue,
                length => stated = length,
            },
            TRANSFER_ENCODING => continue,
            TRAILER if !has_body => continue,
            CONNECTION => said = said.and(said_by(value)),
            DATE => has_date = true,
            _ => {}
        }
        // hyper puts all the values of these two on one line.
        if last.replace(name) == Some(name) && matches!(*name, CONNECTION | TRAILER) {
            text.splice(text.len() - 2.., [b", ", value.as_bytes(), b"\r\n"].concat());
        } else {
            line(name, value.as_bytes(), &mut text);
        }
    }
    let mut line = |name, value: &[u8]| line(&name, value, &mut text);
    if asked.then == Then::Close && said == Then::GoOn && !is_switch {
        line(CONNECTION, b"close");
    }
    match (stated, size) {
        (None, Size::Unknown) if has_body => line(TRANSFER_ENCODING, b"chunked"),
        (None, Size::Nothing | Size::Exact(0)) if has_body => line(CONTENT_LENGTH, b"0"),
        (None, Size::Exact(length @ 1..)) if has_content => {
            line(CONTENT_LENGTH, length.to_string().as_bytes())
        }
        _ => {}
    }
    if !has_date {
        line(DATE, date().as_bytes());
    }
    text.extend_from_slice(b"\r\n");

    let framing = match (stated, size) {
        _ if !has_body => Framing::Length(0),
        (Some(length), _) | (None, Size::Exact(length)) => Framing::Length(length),
        (None, Size::Nothing) => Framing::Length(0),
        (None, Size::Unknown) => Framing::Chunks,
    };
    (text, framing, if is_switch { Then::Close } else { asked.then.and(said) })
}

/// No `data` makes the last chunk.
pub fn chunk(data: &[u8], into: &mut Vec<u8>) {
    // Writing to memory does not fail.
    let _ = write!(into, "{:X}\r\n", data.len());
    into.extend_from_slice(data);
    into.extend_from_slice(b"\r\n");
}

fn end_line(value: &[u8], into: &mut Vec<u8>) {
    into.extend_from_slice(b": ");
    into.extend_from_slice(value);
    into.extend_from_slice(b"\r\n");
}

fn said_by(connection: &HeaderValue) -> Then {
    let mut options = connection.as_bytes().split(|&byte| byte == b',');
    if options.any(|option| option.trim_ascii().eq_ignore_ascii_case(b"close")) {
        Then::Close
    } else {
        Then::GoOn
    }
}

/// Holds most heads, with a small body.
const FIRST_ROOM: usize = 1024;
