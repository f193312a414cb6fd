//! Evaluates the conditions `referer` and `secure_link`.

use std::time::UNIX_EPOCH;

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use md5::{Digest, Md5};

use super::Session;
use crate::{
    config::{Referer, SecureLink},
    wire::http::Header,
};

impl Session {
    /// Returns whether the request's `Referer` is one of `valid`.
    pub(super) fn has_referer(&self, valid: &[Referer]) -> bool {
        let Some(referer) = self.request().head.headers.get(Header::Referer) else {
            return valid.contains(&Referer::None);
        };
        let after_scheme = |scheme: &[u8]| {
            let (start, rest) = referer.split_at_checked(scheme.len())?;
            start.eq_ignore_ascii_case(scheme).then_some(rest)
        };
        let url = after_scheme(b"http://").or(after_scheme(b"https://"));
        let Some(url) = url.filter(|_| referer.len() >= SHORTEST_URL.len()) else {
            return valid.contains(&Referer::Blocked);
        };
        let until = |ends: &[u8]| url.iter().position(|byte| ends.contains(byte));
        let name = url[..until(b"/:").unwrap_or(url.len())].to_ascii_lowercase();
        let rest = &url[until(b"/").unwrap_or(url.len())..];
        // As in nginx, only the most specific host counts, even if the path then differs.
        let sites = valid.iter().filter_map(|referer| match referer {
            Referer::Site { host, path } => Some((specificity(host, &name)?, path)),
            _ => None,
        });
        if let Some((best, _)) = sites.clone().max() {
            let mut paths = sites.filter(|&(rank, _)| rank == best);
            return paths.any(|(_, path)| rest.starts_with(path.as_bytes()));
        }
        valid.iter().any(|referer| match referer {
            Referer::Regex(regex) => self.text_matches(regex, url),
            Referer::HostRegex(regex) => self.text_matches(regex, &name),
            _ => false,
        })
    }

    /// Returns whether the request has the right signature, and has not expired.
    pub(super) fn has_secure_link(&self, link: &SecureLink) -> bool {
        let expires = link.expires.as_ref().map(|time| self.text(time)).unwrap_or_default();
        let expected = match (&link.secret, &link.md5) {
            (Some(secret), _) => {
                let message = match &link.message {
                    Some(message) => self.text(message).into_owned(),
                    None => [&expires, self.request().path()].concat(),
                };
                let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
                hmac::sign(&key, &message).as_ref().to_vec()
            }
            (None, Some(message)) => Md5::digest(self.text(message)).to_vec(),
            (None, None) => return false,
        };
        let signature = self.text(&link.signature);
        let decoded = if signature.len() == 2 * expected.len() {
            hex::decode(&signature).ok()
        } else {
            let unpadded = signature.split(|&byte| byte == b'=').next().unwrap_or_default();
            base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(unpadded).ok()
        };
        let is_signed = decoded
            .is_some_and(|sent| constant_time::verify_slices_are_equal(&sent, &expected).is_ok());
        is_signed && (expires.is_empty() || is_in_future(&expires))
    }
}

/// Ranks how well the host `pattern` matches `name`. An exact name is best, then the longest `*.`
/// pattern, and then the longest `.*` pattern.
fn specificity(pattern: &str, name: &[u8]) -> Option<(u8, usize)> {
    let (rank, matches) = match pattern.as_bytes() {
        [b'*', domain @ ..] => (1, name.ends_with(domain)),
        [start @ .., b'*'] => (0, name.starts_with(start)),
        exact => (2, name == exact),
    };
    matches.then_some((rank, pattern.len()))
}

fn is_in_future(unix_time: &[u8]) -> bool {
    let time = str::from_utf8(unix_time).ok().and_then(|text| text.parse::<u64>().ok());
    time.zip(UNIX_EPOCH.elapsed().ok()).is_some_and(|(time, now)| time >= now.as_secs())
}

/// nginx takes anything shorter for a `Referer` that a proxy has overwritten.
const SHORTEST_URL: &str = "http://a.bc";
