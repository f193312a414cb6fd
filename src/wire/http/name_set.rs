//! Sets of header names: those that a config removes, and those that a header such as `Connection`
//! lists.

use std::collections::HashSet;

use super::{
    headers::{Field, Headers},
    name::{Header, Kind, Kinds, Name, is_token},
};

/// Names and prefixes of names.
///
/// CGI and the frameworks modelled on it read `X_User` as `X-User`. So a `_` in a header's name
/// matches a `-` here, and a client cannot slip one spelling past a rule for the other.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct NameSet {
    known: Kinds,
    /// The other names, in lower case.
    others: Vec<Box<[u8]>>,
    /// The prefixes, in lower case.
    prefixes: Vec<Box<[u8]>>,
}

/// The header names that a message lists in one of its headers. A peer may list thousands.
#[derive(Clone, Default)]
#[allow(clippy::box_collection, reason = "it is nearly always empty, and is moved often")]
pub struct ListedNames(Option<Box<HashSet<Vec<u8>>>>);

impl NameSet {
    /// Returns the headers that describe one connection (RFC 9110, section 7.6.1), and `more`.
    pub fn hop_by_hop_and(more: &[Header]) -> Self {
        Self { known: HOP_BY_HOP | Kinds::of(more), ..Self::default() }
    }

    /// Adds the headers in which a proxy describes its client.
    pub fn insert_forwarding_headers(&mut self) {
        self.insert(Header::Forwarded);
        self.insert(Header::XRealIp);
        self.insert_prefix(b"x-forwarded-");
    }

    pub fn insert<'a>(&mut self, name: impl Into<Name<'a>>) {
        let Name { text, kind } = name.into();
        if kind.is_known() {
            self.known = self.known.with(kind);
        } else {
            self.others.push(text.to_ascii_lowercase().into());
        }
    }

    /// Adds every name that starts with `prefix`, except those that a message cannot do without.
    pub fn insert_prefix(&mut self, prefix: &[u8]) {
        for header in Header::ALL {
            if starts_with(header.as_bytes(), prefix) && !ESSENTIAL.contains(header.kind()) {
                self.insert(*header);
            }
        }
        self.prefixes.push(prefix.to_ascii_lowercase().into());
    }

    pub fn extend(&mut self, other: Self) {
        self.known = self.known | other.known;
        self.others.extend(other.others);
        self.prefixes.extend(other.prefixes);
    }

    /// Returns the kinds of the names that may be in this set.
    pub fn kinds(&self) -> Kinds {
        let kinds = self.known.with(Kind::ODD);
        if self.others.is_empty() && self.prefixes.is_empty() {
            kinds
        } else {
            kinds.with(Kind::OTHER)
        }
    }

    #[inline]
    pub fn contains<'a>(&self, name: impl Into<Name<'a>>) -> bool {
        let name = name.into();
        if name.kind.is_known() {
            return self.known.contains(name.kind);
        }
        self.contains_unknown(name)
    }

    fn contains_unknown(&self, Name { text, kind }: Name<'_>) -> bool {
        let is_named = |name: &[u8]| text.len() == name.len() && starts_with(text, name);
        let spells_known_name = || {
            let mut known = Header::ALL.iter().filter(|header| self.known.contains(header.kind()));
            known.any(|header| is_named(header.as_bytes()))
        };
        self.others.iter().any(|name| is_named(name))
            || self.prefixes.iter().any(|prefix| starts_with(text, prefix))
            || (kind == Kind::ODD && spells_known_name())
    }
}

impl Headers {
    /// Removes every header whose name is in `names`.
    pub fn remove_all(&mut self, names: &NameSet) {
        self.remove_if(names.kinds(), |field| names.contains(field));
    }
}

impl ListedNames {
    /// Returns the further hop-by-hop headers that `Connection` names. `Host` and `Content-Length`
    /// are kept even if it names them.
    #[inline]
    pub fn in_connection(headers: &Headers) -> Self {
        if headers.get_all(Header::Connection).all(|line| line == b"keep-alive") {
            return Self::default();
        }
        let is_exempt = |token: &[u8]| {
            let exempt: [&[u8]; _] =
                [b"keep-alive", b"close", b"upgrade", b"te", b"host", b"content-length"];
            exempt.iter().any(|name| token.eq_ignore_ascii_case(name))
        };
        Self::of(headers.tokens(Header::Connection).filter(|token| !is_exempt(token)))
    }

    /// Returns the trailers that `Trailer` announces.
    pub fn in_trailer(headers: &Headers) -> Self {
        Self::of(headers.tokens(Header::Trailer))
    }

    pub fn of<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut listed = Self::default();
        for token in tokens.filter(|token| is_token(token)) {
            listed.0.get_or_insert_default().insert(token.to_ascii_lowercase());
        }
        listed
    }

    pub fn extend(&mut self, other: Self) {
        if let Some(names) = other.0 {
            self.0.get_or_insert_default().extend(*names);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub fn contains(&self, field: Field<'_>) -> bool {
        self.0.as_ref().is_some_and(|names| names.contains(&field.name().to_ascii_lowercase()))
    }
}

/// Returns whether `name` starts with `prefix`, ignoring case and letting `_` match `-`.
fn starts_with(name: &[u8], prefix: &[u8]) -> bool {
    let matches = |(byte, wanted): (&u8, &u8)| {
        byte.eq_ignore_ascii_case(wanted) || (*byte == b'_' && *wanted == b'-')
    };
    name.len() >= prefix.len() && name.iter().zip(prefix).all(matches)
}

const HOP_BY_HOP: Kinds = {
    use Header::{Connection, KeepAlive, ProxyConnection, Te, TransferEncoding, Upgrade};
    Kinds::of(&[Connection, KeepAlive, ProxyConnection, Te, TransferEncoding, Upgrade])
};

/// No prefix matches these.
const ESSENTIAL: Kinds = {
    use Header::{Connection, ContentLength, Expect, Host, Te, TransferEncoding, Upgrade};
    Kinds::of(&[Connection, ContentLength, Expect, Host, Te, TransferEncoding, Upgrade])
};
