//! The parts of HTTP messages that variables are read from.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderMap, HeaderName,
    header::{AUTHORIZATION, COOKIE, SET_COOKIE},
};

use super::Visit;
use crate::config::{Family, FieldName};

impl Visit {
    pub(super) fn write_field(
        &self,
        family: Family,
        name: &FieldName,
        into: &mut Vec<u8>,
    ) -> Option<()> {
        let request = self.request.as_ref()?;
        let value = match (family, name) {
            (Family::ResponseHeader, FieldName::Header(name)) => {
                return write_lines(&self.response_headers, name, into);
            }
            (Family::UpstreamHeader, FieldName::Header(name)) => {
                return write_lines(&self.upstream_headers, name, into);
            }
            (_, FieldName::Header(name)) => return write_lines(&request.head.headers, name, into),
            (_, FieldName::EitherHeader(names)) => {
                return names
                    .iter()
                    .find_map(|name| write_lines(&request.head.headers, name, into));
            }
            (Family::Param, FieldName::Text(name)) => {
                value_of(name, request.query.split(|&byte| byte == b'&'))
            }
            (Family::UpstreamCookie, FieldName::Text(name)) => {
                let lines = self.upstream_headers.get_all(SET_COOKIE).into_iter();
                value_of(
                    name,
                    lines.filter_map(|line| line.as_bytes().split(|&byte| byte == b';').next()),
                )
            }
            (_, FieldName::Text(name)) => {
                let lines = request.head.headers.get_all(COOKIE).into_iter();
                value_of(name, lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')))
            }
        };
        into.extend_from_slice(value?);
        Some(())
    }
}

/// All the lines of one header, as one value.
pub(super) fn write_lines(
    headers: &HeaderMap,
    name: &HeaderName,
    into: &mut Vec<u8>,
) -> Option<()> {
    let mut lines = headers.get_all(name).into_iter();
    into.extend_from_slice(lines.next()?.as_bytes());
    for line in lines {
        into.extend_from_slice(if name == COOKIE { b"; " } else { b", " });
        into.extend_from_slice(line.as_bytes());
    }
    Some(())
}

fn value_of<'a>(name: &str, mut pairs: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
    pairs.find_map(|pair| {
        let (own, rest) = pair.trim_ascii().split_at_checked(name.len())?;
        rest.strip_prefix(b"=").filter(|_| own.eq_ignore_ascii_case(name.as_bytes()))
    })
}

/// The user and the password (RFC 7617).
pub fn basic_credentials(headers: &HeaderMap) -> Option<(Vec<u8>, Vec<u8>)> {
    // Of two lines, an upstream might believe the one that was not checked.
    let mut lines = headers.get_all(AUTHORIZATION).into_iter();
    let (scheme, encoded) =
        lines.next().filter(|_| lines.next().is_none())?.to_str().ok()?.split_once(' ')?;
    let mut user = BASE64_STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = user.iter().position(|&byte| byte == b':').filter(|&colon| colon > 0)?;
    let password = user.split_off(colon + 1);
    user.pop();
    Some((user, password))
}

/// What a head with these headers takes in HTTP/1.1, if its first line has `words` bytes besides the version.
pub fn head_size(words: usize, headers: &HeaderMap) -> u64 {
    let lines: usize =
        headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    (words + "HTTP/1.1  \r\n\r\n".len() + lines) as u64
}
