//! The headers of a message: the bytes as they were read, and an index of the lines in them.
//!
//! So letter case and order are kept at no cost. Removing a header changes only the index, and
//! adding one appends to the bytes.

use percent_encoding::percent_encode_byte;

use super::name::{Header, Kind, Kinds, Name};
use crate::wire::scan::any_byte;

/// Headers or trailers. Every name is a token, and no value has a CR, an LF or a NUL byte.
#[derive(Clone, Default)]
pub struct Headers {
    bytes: Vec<u8>,
    index: Vec<Entry>,
    /// The kinds of the names in `index`.
    kinds: Kinds,
}

/// One header line.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    bytes: &'a [u8],
    entry: &'a Entry,
}

#[derive(Clone, Copy)]
struct Entry {
    name: Span,
    value: Span,
    kind: Kind,
    is_never_indexed: bool,
}

/// A range of the bytes of a [`Headers`].
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

impl Headers {
    #[inline]
    pub fn with_capacity(lines: usize, bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(bytes),
            index: Vec::with_capacity(lines),
            kinds: Kinds::NONE,
        }
    }

    /// Returns the size of all lines in HTTP/1.1.
    pub fn encoded_size(&self) -> usize {
        self.iter().map(Field::encoded_size).sum()
    }

    /// Returns the size of all stored bytes, which is a quick estimate of the head's size.
    pub fn stored_size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns whether a header of one of these kinds has more than one line.
    pub fn repeats_any(&self, kinds: Kinds) -> bool {
        let mut seen = Kinds::NONE;
        let mut lines = self.index.iter().filter(|entry| kinds.contains(entry.kind));
        self.contains_any(kinds)
            && lines.any(|entry| {
                let is_repeat = seen.contains(entry.kind);
                seen = seen.with(entry.kind);
                is_repeat
            })
    }

    /// Returns whether any header is of one of these kinds.
    #[inline]
    pub fn contains_any(&self, kinds: Kinds) -> bool {
        self.kinds.intersects(kinds)
    }

    #[inline]
    pub fn contains<'n>(&self, name: impl Into<Name<'n>>) -> bool {
        let name = name.into();
        self.kinds.contains(name.kind) && (name.kind.is_known() || self.get(name).is_some())
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Field<'_>> + Clone {
        self.index.iter().map(|entry| Field { bytes: &self.bytes, entry })
    }

    /// Returns the value of the first line called `name`.
    #[inline]
    pub fn get<'n>(&self, name: impl Into<Name<'n>>) -> Option<&[u8]> {
        self.get_all(name.into()).next()
    }

    /// Returns the value of each line called `name`.
    #[inline]
    pub fn get_all<'n>(
        &self,
        name: impl Into<Name<'n>>,
    ) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        let name = name.into();
        let entries = if self.kinds.contains(name.kind) { &self.index[..] } else { &[] };
        let fields = entries.iter().map(|entry| Field { bytes: &self.bytes, entry });
        fields.filter(move |field| field.is(name)).map(Field::value)
    }

    /// Returns the items of a comma-separated header, over all its lines.
    #[inline]
    pub fn tokens<'n>(&self, name: impl Into<Name<'n>>) -> impl Iterator<Item = &[u8]> {
        let items = self.get_all(name).flat_map(|line| line.split(|&byte| byte == b','));
        items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
    }

    /// Returns whether a comma-separated header has the item `wanted`, in any case.
    #[inline]
    pub fn has_token<'n>(&self, name: impl Into<Name<'n>>, wanted: &[u8]) -> bool {
        let name = name.into();
        self.kinds.contains(name.kind) && self.search_for_token(name, wanted)
    }

    fn search_for_token(&self, name: Name<'_>, wanted: &[u8]) -> bool {
        let is_wanted = |item: &[u8]| item.trim_ascii().eq_ignore_ascii_case(wanted);
        self.get_all(name).any(|line| {
            // Most lines have only one item.
            is_wanted(line)
                || (any_byte(line, |byte| byte == b',')
                    && line.split(|&byte| byte == b',').any(is_wanted))
        })
    }

    /// Adds a line. A CR, an LF or a NUL byte in `value` is percent-encoded.
    pub fn append<'n>(&mut self, name: impl Into<Name<'n>>, value: impl AsRef<[u8]>) {
        let name = name.into();
        let name_span = self.begin_line(name);
        self.bytes.extend_from_slice(value.as_ref());
        let value = self.end_value(name_span);
        self.index_line(name_span, value, name.kind);
    }

    /// Like [`Self::append`], but `write` appends the value. The line is left out if that is blank.
    pub fn append_with<'n>(&mut self, name: impl Into<Name<'n>>, write: impl FnOnce(&mut Vec<u8>)) {
        let name = name.into();
        let name_span = self.begin_line(name);
        write(&mut self.bytes);
        let value = self.end_value(name_span);
        if value.start < value.end {
            self.index_line(name_span, value, name.kind);
        }
    }

    /// Keeps the line that was added last out of every HPACK table (RFC 9204, section 7.1.3).
    pub fn mark_last_never_indexed(&mut self) {
        if let Some(entry) = self.index.last_mut() {
            entry.is_never_indexed = true;
        }
    }

    /// Replaces all lines called `name` by one.
    pub fn set<'n>(&mut self, name: impl Into<Name<'n>>, value: impl AsRef<[u8]>) {
        let name = name.into();
        self.remove(name);
        self.append(name, value);
    }

    /// Gives each line called `name` the value that `replace` returns for it, if any. The lines
    /// keep their places.
    pub fn replace<'n>(
        &mut self,
        name: impl Into<Name<'n>>,
        mut replace: impl FnMut(&[u8]) -> Option<Vec<u8>>,
    ) {
        let name = name.into();
        if !self.kinds.contains(name.kind) {
            return;
        }
        for position in 0..self.index.len() {
            let field = Field { bytes: &self.bytes, entry: &self.index[position] };
            if field.is(name)
                && let Some(value) = replace(field.value())
            {
                let spelling = field.name().to_vec();
                self.append(Name { text: &spelling, ..name }, value);
                self.index.swap_remove(position);
            }
        }
    }

    #[inline]
    /// Like [`Self::set`], and also takes `name` out of `Connection`. A client could otherwise have
    /// the header dropped as a hop-by-hop one.
    pub fn set_end_to_end<'n>(&mut self, name: impl Into<Name<'n>>, value: impl AsRef<[u8]>) {
        let name = name.into();
        self.set(name, value);
        if self.has_token(Header::Connection, name.text) {
            let others = self
                .tokens(Header::Connection)
                .filter(|token| !token.eq_ignore_ascii_case(name.text));
            let others = others.collect::<Vec<_>>().join(&b", "[..]);
            self.set(Header::Connection, others);
        }
    }

    pub fn remove<'n>(&mut self, name: impl Into<Name<'n>>) {
        let name = name.into();
        self.remove_if(Kinds::NONE.with(name.kind), |field| field.is(name));
    }

    /// Removes the lines that are of one of these `kinds`, and for which `is_unwanted` is true.
    #[inline]
    pub fn remove_if(&mut self, kinds: Kinds, is_unwanted: impl Fn(Field<'_>) -> bool) {
        if !self.contains_any(kinds) {
            return;
        }
        let mut kept = Kinds::NONE;
        self.index.retain(|entry| {
            if kinds.contains(entry.kind) && is_unwanted(Field { bytes: &self.bytes, entry }) {
                return false;
            }
            kept = kept.with(entry.kind);
            true
        });
        self.kinds = kept;
    }

    /// Returns a copy of the lines that are of one of these `kinds`.
    pub fn select(&self, kinds: Kinds) -> Self {
        self.iter().filter(|field| kinds.contains(field.kind())).collect()
    }

    /// Stores bytes that are no header line, such as a request's target.
    pub(super) fn store(&mut self, text: &[u8]) -> Span {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(text);
        Span::new(start, self.bytes.len())
    }

    pub(super) fn slice(&self, span: Span) -> &[u8] {
        span.of(&self.bytes)
    }

    /// Indexes a line that has been stored and checked already.
    #[inline]
    pub(super) fn index_line(&mut self, name: Span, value: Span, kind: Kind) {
        self.index.push(Entry { name, value, kind, is_never_indexed: false });
        self.kinds = self.kinds.with(kind);
    }

    #[inline]
    fn begin_line(&mut self, name: Name<'_>) -> Span {
        let span = self.store(name.text);
        self.bytes.extend_from_slice(SEPARATOR);
        span
    }

    /// Returns the value that follows `name` and its separator, without the blanks around it.
    #[inline]
    fn end_value(&mut self, name: Span) -> Span {
        let start = name.end as usize + SEPARATOR.len();
        if any_byte(&self.bytes[start..], |byte| byte <= b' ') {
            return self.clean_value(start);
        }
        Span::new(start, self.bytes.len())
    }

    /// Like [`Self::end_value`], for a value that has a space or a control byte.
    fn clean_value(&mut self, start: usize) -> Span {
        if any_byte(&self.bytes[start..], |byte| byte <= b'\r') {
            for byte in self.bytes.split_off(start) {
                match byte {
                    b'\r' | b'\n' | 0 => self.bytes.extend(percent_encode_byte(byte).bytes()),
                    _ => self.bytes.push(byte),
                }
            }
        }
        Span::within(&self.bytes, trim_blanks(&self.bytes[start..]))
    }
}

impl<'a> Extend<Field<'a>> for Headers {
    fn extend<I: IntoIterator<Item = Field<'a>>>(&mut self, fields: I) {
        for field in fields {
            self.append(field, field.value());
            if field.is_never_indexed() {
                self.mark_last_never_indexed();
            }
        }
    }
}

impl<'a> FromIterator<Field<'a>> for Headers {
    fn from_iter<I: IntoIterator<Item = Field<'a>>>(fields: I) -> Self {
        let mut headers = Self::default();
        headers.extend(fields);
        headers
    }
}

impl<'a> Field<'a> {
    #[inline]
    pub fn name(self) -> &'a [u8] {
        self.entry.name.of(self.bytes)
    }

    #[inline]
    pub fn value(self) -> &'a [u8] {
        self.entry.value.of(self.bytes)
    }

    #[inline]
    pub fn kind(self) -> Kind {
        self.entry.kind
    }

    #[inline]
    pub fn is<'n>(self, name: impl Into<Name<'n>>) -> bool {
        let name = name.into();
        self.kind() == name.kind
            && (name.kind.is_known() || self.name().eq_ignore_ascii_case(name.text))
    }

    /// Returns whether the sender has asked to keep the line out of every compression table.
    #[inline]
    pub fn is_never_indexed(self) -> bool {
        self.entry.is_never_indexed
    }

    /// Returns the size of the line in HTTP/1.1.
    pub fn encoded_size(self) -> usize {
        self.name().len() + self.value().len() + ": \r\n".len()
    }

    /// Returns the line without its end, if exactly `: ` stands between its name and its value.
    #[inline]
    pub(super) fn as_canonical_line(self) -> Option<&'a [u8]> {
        let Entry { name, value, .. } = *self.entry;
        let separator = Span { start: name.end, end: value.start }.of(self.bytes);
        (separator == SEPARATOR).then(|| Span { start: name.start, end: value.end }.of(self.bytes))
    }
}

impl<'a> From<Field<'a>> for Name<'a> {
    #[inline]
    fn from(field: Field<'a>) -> Self {
        Self { text: field.name(), kind: field.kind() }
    }
}

impl Span {
    #[allow(clippy::cast_possible_truncation, reason = "no head comes near 4 GiB")]
    fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    /// Returns where `part` lies in `whole`, of which it must be a slice unless it is empty.
    #[inline]
    pub(super) fn within(whole: &[u8], part: &[u8]) -> Self {
        let start = part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
        Self::new(start, start.wrapping_add(part.len()))
    }

    #[inline]
    fn of(self, bytes: &[u8]) -> &[u8] {
        bytes.get(self.start as usize..self.end as usize).unwrap_or_default()
    }
}

/// Removes the spaces and tabs around `text`.
pub(super) fn trim_blanks(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = text {
        text = rest;
    }
    text
}

const SEPARATOR: &[u8] = b": ";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::http::Header;

    fn shown(headers: &Headers) -> Vec<String> {
        let show = |field: Field<'_>| [field.name(), field.value()].join(&b'=');
        headers.iter().map(|field| show(field).escape_ascii().to_string()).collect()
    }

    #[test]
    fn edits_keep_the_case_and_the_order_of_the_other_lines() {
        let mut headers = Headers::default();
        for (name, value) in [("set-COOKIE", "a"), ("X-a", "1"), ("Set-Cookie", "b"), ("X-b", "2")]
        {
            headers.append(Name::new(name.as_bytes()), value);
        }
        headers.replace(Header::SetCookie, |value| Some([value, b"!"].concat()));
        headers.remove(Name::new(b"x-A"));
        assert_eq!(shown(&headers), ["set-COOKIE=a!", "Set-Cookie=b!", "X-b=2"]);
        headers.remove(Header::SetCookie);
        assert!(!headers.contains(Header::SetCookie) && headers.contains(Name::new(b"x-B")));
    }

    #[test]
    fn an_added_value_cannot_end_its_line() {
        let mut headers = Headers::default();
        headers.append(Header::Location, " /a\r\nX: \0\x01 ");
        headers.append_with(Header::Vary, |value| value.push(b' '));
        assert_eq!(shown(&headers), [r"Location=/a%0D%0AX: %00\x01"]);
    }
}
