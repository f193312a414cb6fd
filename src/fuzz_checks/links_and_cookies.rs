//! Checks for the signature of a secure link, and for the rewriting of `Set-Cookie`.

use std::sync::LazyLock;

use serde_json::json;

use crate::{
    config::{Condition, CookieRules},
    proxy::http::rewrite_cookie,
    session::Session,
    wire::http::Header,
};

/// Checks that only the right hash, in hex or in base64url, passes as a link's signature.
pub(super) fn secure_link(session: &mut Session, value: &[u8]) {
    static SIGNED: LazyLock<Condition> = LazyLock::new(|| {
        let link = json!({ "signature": "$header_authorization", "md5": "secret" });
        Condition::SecureLink(serde_json::from_value(link).unwrap())
    });
    session.request_mut().head.headers.set(Header::Authorization, value);
    let is_right = if value.len() == HASH_IN_HEX.len() {
        value.eq_ignore_ascii_case(HASH_IN_HEX)
    } else {
        // As in nginx, the first `=` ends the signature.
        matches!(value.strip_prefix(HASH_IN_BASE64), Some([] | [b'=', ..]))
    };
    assert_eq!(session.holds(&SIGNED), is_right);
}

/// Checks that a browser finds the same cookie after the rewriting, with every flag that the rules
/// set, and with nothing that they remove or replace.
pub(super) fn set_cookie(session: &Session, value: &[u8]) {
    static RULES: LazyLock<CookieRules> = LazyLock::new(|| {
        let rules = json!({
            "domain": [{ "from": "inner.example", "to": "outer.example" }],
            "path": [{ "from": "/inner", "to": "/outer" }],
            "flags": [{ "set": ["Secure"], "remove": ["SameSite"] }],
        });
        serde_json::from_value(rules).unwrap()
    });
    let rewritten = rewrite_cookie(&RULES, value, session);
    let (before, after) = (parts(value), parts(&rewritten));
    if !before[0].is_empty() {
        assert_eq!(after[0], before[0]);
    }
    assert_eq!(after.last(), Some(&&b"Secure"[..]));
    for attribute in &after[1..] {
        let mut halves = attribute.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        let name = halves.next().unwrap().to_ascii_lowercase();
        let text = halves.next().unwrap_or_default();
        assert_ne!(name, b"samesite");
        assert!(name != b"domain" || !text.eq_ignore_ascii_case(b"inner.example"));
        assert!(name != b"path" || !text.starts_with(b"/inner"));
    }
}

/// Splits a `Set-Cookie` as RFC 6265, section 5.2 does.
fn parts(cookie: &[u8]) -> Vec<&[u8]> {
    cookie.split(|&byte| byte == b';').map(<[u8]>::trim_ascii).collect()
}

// The MD5 hash of `secret`.
const HASH_IN_HEX: &[u8] = b"5ebe2294ecd0e0f08eab7690d2a6ee69";
const HASH_IN_BASE64: &[u8] = b"Xr4ilOzQ4PCOq3aQ0qbuaQ";
