//! Content codings: which of them a client accepts, and the headers of an encoded response. No I/O.

use crate::{
    config::Coding,
    wire::http::{Header, Headers},
};

/// Returns how much the client wants a coding, in thousandths, or `None` if it does not accept it.
pub fn weight(request: &Headers, coding: Coding) -> Option<u16> {
    let mut offers = request.tokens(Header::AcceptEncoding).map(|offer| {
        let mut parts = offer.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        (parts.next().unwrap_or_default(), parts.next())
    });
    let (_, parameter) =
        offers.find(|(name, _)| name.eq_ignore_ascii_case(coding.token().as_bytes()))?;
    let weight = match parameter {
        Some([b'q' | b'Q', b'=', b'0', b'.', digits @ ..]) => {
            format!("{:0<3.3}", str::from_utf8(digits).ok()?).parse().ok()?
        }
        Some([b'q' | b'Q', b'=', b'0']) => 0,
        _ => 1000,
    };
    (weight > 0).then_some(weight)
}

/// Says that a response depends on `Accept-Encoding`.
pub fn add_vary(response: &mut Headers) {
    if !response.has_token(Header::Vary, b"accept-encoding") {
        response.append(Header::Vary, "Accept-Encoding");
    }
}

/// Removes what no longer holds once a filter has changed the bytes of a body.
pub fn mark_as_changed(response: &mut Headers) {
    response.remove(Header::ContentLength);
    response.remove(Header::AcceptRanges);
    response.replace(Header::Etag, |tag| (!tag.starts_with(b"W/")).then(|| [b"W/", tag].concat()));
}
