//! Parses the `name=value` lists of HTTP: query strings, and the `Cookie` and `Set-Cookie` headers.
//!
//! Names and values are returned as they were sent. Only [`decode_query_value`] decodes anything.

use percent_encoding::percent_decode;

use crate::wire::http::{Header, Headers};

/// One item of a list: a query parameter, a cookie, or an attribute of a cookie.
#[derive(Clone, Copy, Default)]
pub struct Pair<'a>(pub &'a [u8]);

/// How a pair is matched against the name that is being looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Matching {
    /// Names are case-sensitive. `hash_on` and sticky cookies use this.
    Exact,
    /// Names are case-insensitive. `$cookie_NAME` and `$param_NAME` use this.
    IgnoreCase,
    /// nginx's rules for cookies, which `$(cookie~NAME)` and `$upstream_cookie_NAME` use. Names
    /// are case-insensitive, spaces may surround the `=`, and spaces at the end of the value are
    /// kept.
    Nginx,
}

/// Returns the value of the first query parameter called `name`.
pub fn query_value<'a>(query: &'a [u8], name: &str, matching: Matching) -> Option<&'a [u8]> {
    split_query(query).find_map(|pair| pair.value_if_named(name, matching))
}

/// Returns the value of the first cookie called `name` in a request's `Cookie` headers.
pub fn cookie_value<'a>(headers: &'a Headers, name: &str, matching: Matching) -> Option<&'a [u8]> {
    let mut cookies = headers.get_all(Header::Cookie).flat_map(split_cookie);
    cookies.find_map(|pair| pair.value_if_named(name, matching))
}

/// Returns the value of the first cookie called `name` in a response's `Set-Cookie` headers.
pub fn set_cookie_value<'a>(
    headers: &'a Headers,
    name: &str,
    matching: Matching,
) -> Option<&'a [u8]> {
    let lines = headers.get_all(Header::SetCookie);
    // Only the first pair of a line is a cookie. The others are its attributes.
    let mut cookies = lines.filter_map(|line| split_cookie(line).next());
    cookies.find_map(|pair| pair.value_if_named(name, matching))
}

/// Splits a query string, given without its `?`, into parameters. Empty ones are included.
pub fn split_query(query: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    query.split(|&byte| byte == b'&').map(Pair)
}

/// Splits the value of a `Cookie` or `Set-Cookie` header into pairs. Empty ones are included.
pub fn split_cookie(line: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    line.split(|&byte| byte == b';').map(Pair)
}

/// Decodes percent escapes, and reads `+` as a space, as in an HTML form.
pub fn decode_query_value(value: &[u8]) -> String {
    let spaced: Vec<_> = value.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).decode_utf8_lossy().into_owned()
}

impl<'a> Pair<'a> {
    /// Returns the whole pair without the whitespace around it.
    pub fn trimmed(self) -> &'a [u8] {
        self.0.trim_ascii()
    }

    /// Returns the trimmed text before the first `=`, or the whole pair if it has no `=`.
    pub fn name(self) -> &'a [u8] {
        let end = self.equals_sign().unwrap_or(self.0.len());
        self.0[..end].trim_ascii()
    }

    /// Returns the trimmed text after the first `=`, or `None` if the pair has no `=`.
    pub fn value(self) -> Option<&'a [u8]> {
        let start = self.equals_sign()? + 1;
        Some(self.0[start..].trim_ascii())
    }

    fn equals_sign(self) -> Option<usize> {
        self.0.iter().position(|&byte| byte == b'=')
    }

    /// Returns the value if the pair begins with `name` and an `=`.
    fn value_if_named(self, name: &str, matching: Matching) -> Option<&'a [u8]> {
        let pair = if matching == Matching::Nginx { skip_spaces(self.0) } else { self.trimmed() };
        let (found, rest) = pair.split_at_checked(name.len())?;
        let is_same_name = match matching {
            Matching::Exact => found == name.as_bytes(),
            Matching::IgnoreCase | Matching::Nginx => found.eq_ignore_ascii_case(name.as_bytes()),
        };
        if !is_same_name {
            return None;
        }
        match matching {
            Matching::Exact | Matching::IgnoreCase => rest.strip_prefix(b"="),
            Matching::Nginx => skip_spaces(rest).strip_prefix(b"=").map(skip_spaces),
        }
    }
}

/// Skips leading spaces, but not tabs, as nginx does.
fn skip_spaces(text: &[u8]) -> &[u8] {
    let spaces = text.iter().take_while(|&&byte| byte == b' ').count();
    &text[spaces..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: Header, lines: &[&str]) -> Headers {
        let mut headers = Headers::default();
        for line in lines {
            headers.append(name, line);
        }
        headers
    }

    #[test]
    fn the_kinds_of_matching_differ_only_in_case_and_whitespace() {
        for (line, expected) in [
            ("a=0; id=1; id=2", [Some("1"), Some("1"), Some("1")]),
            ("idx=0; id; id=a=b", [Some("a=b"), Some("a=b"), Some("a=b")]),
            ("id=", [Some(""), Some(""), Some("")]),
            ("ID=1", [None, Some("1"), Some("1")]),
            ("id =1", [None, None, Some("1")]),
            ("id= 1 ; a=0", [Some(" 1"), Some(" 1"), Some("1 ")]),
            ("a=0;\tid=1", [Some("1"), Some("1"), None]),
        ] {
            let headers = headers(Header::Cookie, &["other=0", line]);
            let found = [Matching::Exact, Matching::IgnoreCase, Matching::Nginx]
                .map(|matching| cookie_value(&headers, "id", matching));
            assert_eq!(found, expected.map(|value| value.map(str::as_bytes)), "{line}");
        }
    }

    #[test]
    fn an_attribute_in_set_cookie_is_not_taken_for_a_cookie() {
        let headers = headers(Header::SetCookie, &["a=1; path=/", "path=2"]);
        assert_eq!(set_cookie_value(&headers, "path", Matching::Exact).unwrap(), b"2");
    }

    #[test]
    fn a_query_value_stays_encoded_until_it_is_decoded() {
        let value = query_value(b"a&&b=x+y%2B;z&b=2", "b", Matching::Exact).unwrap();
        assert_eq!(value, b"x+y%2B;z");
        assert_eq!(decode_query_value(value), "x y+;z");
    }
}
