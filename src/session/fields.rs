//! Reads headers, cookies, query parameters and Basic credentials for variables.

use super::{
    Session,
    pairs::{Matching, cookie_value, query_value, set_cookie_value},
};
use crate::{
    config::{FieldName, FieldSource},
    wire::http::{Field, Header, Headers, Name},
};
use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::NO_PAD},
};

impl Session {
    /// Appends the value of a header, cookie or query parameter. Returns `None` if it is absent.
    pub(super) fn write_field(
        &self,
        source: FieldSource,
        name: &FieldName,
        into: &mut Vec<u8>,
    ) -> Option<()> {
        let request = self.request.as_ref()?;
        let headers = match source {
            FieldSource::Header | FieldSource::Cookie | FieldSource::Param => &request.head.headers,
            FieldSource::ResponseHeader => &request.response_headers,
            FieldSource::UpstreamHeader | FieldSource::UpstreamCookie => &request.upstream_headers,
        };
        let value = match name {
            FieldName::Header(name) => return write_lines(headers, name.into(), into),
            FieldName::NginxHeader(name) => return write_any_spelling(headers, name, into),
            FieldName::NginxCookie(name) => cookie_value(headers, name, Matching::Nginx),
            FieldName::Exact(name) => match source {
                FieldSource::Param => query_value(request.query(), name, Matching::IgnoreCase),
                FieldSource::UpstreamCookie => set_cookie_value(headers, name, Matching::Nginx),
                _ => cookie_value(headers, name, Matching::IgnoreCase),
            },
        };
        into.extend_from_slice(value?);
        Some(())
    }

    /// Records the trailers that the client is to get, if a template reads any.
    pub fn record_response_trailers(&self, trailers: &Headers) {
        if self.needs().trailers {
            self.details().response_trailers.replace(Some(trailers.clone()));
        }
    }

    /// Appends a trailer of the client's response. Unless the route adds any, the client gets those
    /// of the upstream.
    pub(super) fn write_response_trailer(&self, name: &str, into: &mut Vec<u8>) -> Option<()> {
        match &*self.details().response_trailers.borrow() {
            Some(trailers) => write_any_spelling(trailers, &name.to_ascii_lowercase(), into),
            None => self.write_upstream_trailer(name, into),
        }
    }

    pub(super) fn write_upstream_trailer(&self, name: &str, into: &mut Vec<u8>) -> Option<()> {
        let attempts = self.attempts.borrow();
        let trailers = attempts.last()?.download.as_ref()?.trailers.get()?;
        write_any_spelling(trailers, &name.to_ascii_lowercase(), into)
    }
}

/// Appends all lines of one header, joined into one value. Returns `None` if the header is absent.
pub(super) fn write_lines(headers: &Headers, name: Name<'_>, into: &mut Vec<u8>) -> Option<()> {
    let separator = if name.is(Header::Cookie) { b"; " } else { b", " };
    join(headers.get_all(name), separator, into)
}

/// Like [`write_lines`], for every header whose name equals `name` when `-` is read as `_`. That is
/// how nginx finds `$http_NAME`.
fn write_any_spelling(headers: &Headers, name: &str, into: &mut Vec<u8>) -> Option<()> {
    let normalise = |byte: &u8| if *byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    let is_same = |field: &Field<'_>| {
        field.name().len() == name.len() && field.name().iter().map(normalise).eq(name.bytes())
    };
    join(headers.iter().filter(is_same).map(Field::value), b", ", into)
}

/// Appends `lines` with `separator` between them. Returns `None` if there are no lines.
fn join<'a>(
    mut lines: impl Iterator<Item = &'a [u8]>,
    separator: &[u8],
    into: &mut Vec<u8>,
) -> Option<()> {
    into.extend_from_slice(lines.next()?);
    for line in lines {
        into.extend_from_slice(separator);
        into.extend_from_slice(line);
    }
    Some(())
}

/// Returns the user name and password of Basic authentication (RFC 7617). Returns `None` if the
/// `Authorization` header is absent, repeated or malformed.
pub fn basic_credentials(headers: &Headers) -> Option<(Vec<u8>, Vec<u8>)> {
    // If there were two lines, the upstream might trust the one that we did not check.
    let mut lines = headers.get_all(Header::Authorization);
    let (scheme, encoded) = lines.next()?.split_at_checked("Basic ".len())?;
    if lines.next().is_some() || !scheme.eq_ignore_ascii_case(b"Basic ") {
        return None;
    }
    // nginx and most upstreams ignore the padding. A rule on `$user` must see the same user as they
    // do.
    let unpadded = encoded.trim_ascii().split(|&byte| byte == b'=').next()?;
    let mut user = LENIENT_BASE64.decode(unpadded).ok()?;
    let colon = user.iter().position(|&byte| byte == b':').filter(|&colon| colon > 0)?;
    let password = user.split_off(colon + 1);
    user.pop();
    Some((user, password))
}

/// Decodes base64 that has no padding, and ignores stray bits in its last character.
const LENIENT_BASE64: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));
