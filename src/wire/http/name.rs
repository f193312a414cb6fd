//! Header names. Each name is classified once, when it is read. After that, finding or dropping a
//! header that the proxy knows is a test of one bit.

use std::ops::BitOr;

use http::HeaderName;

macro_rules! known_headers {
    ($($header:ident $name:literal)*) => {
        /// The headers that the proxy acts on, and those that an nginx.conf hides by default.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Header { $($header,)* }

        impl Header {
            pub(super) const ALL: &[Self] = &[$(Self::$header,)*];
            const NAMES: &[&str] = &[$($name,)*];
        }
    };
}

known_headers! {
    AcceptEncoding "Accept-Encoding"  AcceptRanges "Accept-Ranges"  Age "Age"  Allow "Allow"
    Authorization "Authorization"  CacheControl "Cache-Control"  Connection "Connection"
    ContentDisposition "Content-Disposition"  ContentEncoding "Content-Encoding"
    ContentLength "Content-Length"  ContentRange "Content-Range"  ContentType "Content-Type"
    Cookie "Cookie"  Date "Date"  Etag "ETag"  Expect "Expect"  Expires "Expires"
    Forwarded "Forwarded"  Host "Host"  IfMatch "If-Match"  IfModifiedSince "If-Modified-Since"
    IfNoneMatch "If-None-Match"  IfRange "If-Range"  IfUnmodifiedSince "If-Unmodified-Since"
    KeepAlive "Keep-Alive"  LastModified "Last-Modified"  Location "Location"
    MaxForwards "Max-Forwards"  Origin "Origin"
    ProxyAuthenticate "Proxy-Authenticate"  ProxyAuthorization "Proxy-Authorization"
    ProxyConnection "Proxy-Connection"  Range "Range"  Referer "Referer"  Refresh "Refresh"
    Server "Server"  SetCookie "Set-Cookie"  Status "Status"  Te "TE"  Trailer "Trailer"
    TransferEncoding "Transfer-Encoding"  Upgrade "Upgrade"  UserAgent "User-Agent"  Vary "Vary"
    WwwAuthenticate "WWW-Authenticate"  XAccelBuffering "X-Accel-Buffering"
    XAccelCharset "X-Accel-Charset"  XAccelExpires "X-Accel-Expires"
    XAccelLimitRate "X-Accel-Limit-Rate"  XAccelRedirect "X-Accel-Redirect"
    XForwardedFor "X-Forwarded-For"  XForwardedProto "X-Forwarded-Proto"  XPad "X-Pad"
    XRealIp "X-Real-IP"  Traceparent "traceparent"  Tracestate "tracestate"
}

/// The class of a name: one [`Header`], [`Kind::OTHER`] or [`Kind::ODD`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind(u8);

/// A set of [`Kind`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kinds(u64);

/// A header name in its original letter case, with its class.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub(super) text: &'a [u8],
    pub(super) kind: Kind,
}

/// A [`Name`] that owns its text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OwnedName {
    text: Box<[u8]>,
    kind: Kind,
}

impl Header {
    /// Returns the name in its usual letter case.
    pub const fn as_bytes(self) -> &'static [u8] {
        Self::NAMES[self as usize].as_bytes()
    }

    pub const fn kind(self) -> Kind {
        Kind(self as u8)
    }
}

impl Kind {
    /// Any other name that has only letters, digits and `-`.
    pub const OTHER: Self = Self(62);
    /// A name with some other byte in it, such as `_`.
    pub const ODD: Self = Self(63);

    /// Classifies `name`, which must be a token.
    pub(super) fn of(name: &[u8]) -> Self {
        let [first, .., last] = *name else { return Self::of_unknown(name) };
        let mut candidates = CANDIDATES.length.get(name.len()).map_or(0, |&same_length| {
            same_length
                & CANDIDATES.first_letter[letter_number(first)]
                & CANDIDATES.last_letter[letter_number(last)]
        });
        while let Some(header) = Header::ALL.get(candidates.trailing_zeros() as usize) {
            if equals_known_name(name, header.as_bytes()) {
                return header.kind();
            }
            candidates &= candidates - 1;
        }
        Self::of_unknown(name)
    }

    fn of_unknown(name: &[u8]) -> Self {
        let is_usual = name.iter().all(|&byte| IS_USUAL_IN_NAME[usize::from(byte)]);
        if is_usual { Self::OTHER } else { Self::ODD }
    }

    /// Returns whether this kind stands for one name, so that the text need not be compared.
    pub(super) fn is_known(self) -> bool {
        self.0 < Self::OTHER.0
    }
}

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    pub const fn of(headers: &[Header]) -> Self {
        match headers {
            [] => Self::NONE,
            [first, rest @ ..] => Self::of(rest).with(first.kind()),
        }
    }

    #[must_use]
    pub const fn with(self, kind: Kind) -> Self {
        Self(self.0 | 1 << kind.0)
    }

    pub fn contains(self, kind: Kind) -> bool {
        self.0 & 1 << kind.0 != 0
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl<'a> Name<'a> {
    /// Classifies `text`, which must be a token.
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, kind: Kind::of(text) }
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    pub fn is(self, header: Header) -> bool {
        self.kind == header.kind()
    }

    pub fn to_owned(self) -> OwnedName {
        OwnedName { text: self.text.into(), kind: self.kind }
    }
}

impl OwnedName {
    pub fn is(&self, header: Header) -> bool {
        self.kind == header.kind()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.text
    }
}

impl From<Header> for Name<'_> {
    fn from(header: Header) -> Self {
        Self { text: header.as_bytes(), kind: header.kind() }
    }
}

impl<'a> From<&'a HeaderName> for Name<'a> {
    fn from(name: &'a HeaderName) -> Self {
        Self::new(name.as_str().as_bytes())
    }
}

impl<'a> From<&'a OwnedName> for Name<'a> {
    fn from(name: &'a OwnedName) -> Self {
        Self { text: &name.text, kind: name.kind }
    }
}

/// Returns whether `text` is a token (RFC 9110, section 5.6.2).
pub(super) fn is_token(text: &[u8]) -> bool {
    let is_in_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    !text.is_empty() && text.iter().all(is_in_token)
}

/// Compares a token with a known name of the same length, ignoring case, eight bytes at a time.
///
/// Setting bit 5 turns a letter to lower case, and turns no other byte of a token into a letter or
/// a `-`.
fn equals_known_name(name: &[u8], known: &[u8]) -> bool {
    let fold = |word: Option<&[u8; 8]>| {
        word.map(|word| u64::from_ne_bytes(*word) | u64::from_ne_bytes([0x20; 8]))
    };
    if name.len() < 8 {
        return name.iter().zip(known).all(|(byte, other)| byte | 0x20 == other | 0x20);
    }
    // No known name is longer than these three words together.
    fold(name.first_chunk()) == fold(known.first_chunk())
        && fold(name[8..].first_chunk()) == fold(known[8..].first_chunk())
        && fold(name.last_chunk()) == fold(known.last_chunk())
}

/// Three ways to narrow down the known names. Each entry has one bit for each [`Header`].
struct Candidates {
    length: [u64; 24],
    first_letter: [u64; 32],
    last_letter: [u64; 32],
}

static CANDIDATES: Candidates = {
    let mut table = Candidates { length: [0; 24], first_letter: [0; 32], last_letter: [0; 32] };
    assert!(Header::ALL.len() <= Kind::OTHER.0 as usize);
    let mut index = 0;
    while index < Header::ALL.len() {
        let name = Header::ALL[index].as_bytes();
        table.length[name.len()] |= 1 << index;
        table.first_letter[letter_number(name[0])] |= 1 << index;
        table.last_letter[letter_number(name[name.len() - 1])] |= 1 << index;
        index += 1;
    }
    table
};

/// Returns a letter's position in the alphabet, in either case.
const fn letter_number(letter: u8) -> usize {
    letter as usize % 32
}

static IS_USUAL_IN_NAME: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0_u8;
    while byte.is_ascii() {
        table[byte as usize] = byte.is_ascii_alphanumeric() || byte == b'-';
        byte += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_name_is_recognised_in_any_case_and_not_with_any_other_byte_in_it() {
        for &header in Header::ALL {
            let name = header.as_bytes();
            for (index, byte) in (0..name.len()).flat_map(|i| (0..=255).map(move |b| (i, b))) {
                let mut changed = name.to_ascii_uppercase();
                changed[index] = byte;
                if is_token(&changed) {
                    let is_same = changed.eq_ignore_ascii_case(name);
                    assert_eq!(Kind::of(&changed) == header.kind(), is_same, "{changed:?}");
                }
            }
        }
        assert_eq!([Kind::of(b"X-Mine2"), Kind::of(b"X_Real_IP")], [Kind::OTHER, Kind::ODD]);
    }
}
