//! A request's path as routes see it.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::config::DotSegments;

/// The decoded path, or `None` if an upstream might take it for one under another route.
pub fn decode(raw: &str, dots: DotSegments) -> Option<Cow<'_, [u8]>> {
    let path = Cow::from(percent_decode_str(raw));
    if path.contains(&0) {
        return None;
    }
    // Windows servers also split at backslashes, and servlet containers cut a segment at a semicolon.
    let mut segments = path.split(|byte| b"/\\".contains(byte));
    if !segments
        .any(|segment| matches!(segment, b"." | b".." | [b'.', b';', ..] | [b'.', b'.', b';', ..]))
    {
        return Some(path);
    }
    match dots {
        DotSegments::Refuse => None,
        DotSegments::Resolve => resolve(&path).map(Cow::Owned),
    }
}

/// Slashes in a row count as one. A path that ends in a slash has an empty last segment.
pub fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let named = path.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty());
    named.chain(path.ends_with(b"/").then_some(&[][..]))
}

/// `None` for a path that climbs above the root.
fn resolve(path: &[u8]) -> Option<Vec<u8>> {
    let (mut kept, mut is_directory) = (vec![&[][..]], false);
    for segment in segments(path) {
        is_directory = matches!(segment, b"" | b"." | b"..");
        match segment {
            b".." => drop(kept.pop().filter(|parent| !parent.is_empty())?),
            _ => kept.extend((!is_directory).then_some(segment)),
        }
    }
    kept.extend(is_directory.then_some(&[][..]));
    Some(kept.join(&b'/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(raw: &str, dots: DotSegments) -> Option<String> {
        decode(raw, dots).map(|path| String::from_utf8_lossy(&path).into_owned())
    }

    #[test]
    fn dot_segments_are_refused_in_every_spelling() {
        for raw in r"/. /.. /a/./b /a/../b /a/%2e%2E/b /a/.%2e /a%2f..%2Fb /a\..\b /a%5c..%5cb /a/..;x/b /a/.;/b /a/..%3b/b /a%00".split(' ') {
            assert_eq!(decoded(raw, DotSegments::Refuse), None, "{raw}");
        }
        for raw in ["/.well-known/a", "/a..b/...", "/a./..b", "/a;../b", "/%zz%"] {
            assert_eq!(decoded(raw, DotSegments::Refuse).unwrap(), raw);
        }
    }

    #[test]
    fn resolving_stops_at_the_root() {
        for (raw, resolved) in [
            ("/a/../b", "/b"),
            ("/a//b/%2e%2e", "/a/"),
            ("/a/./b/", "/a/b/"),
            ("/a/..", "/"),
            ("/.", "/"),
        ] {
            assert_eq!(decoded(raw, DotSegments::Resolve).unwrap(), resolved);
        }
        assert_eq!(
            ["/..", "/a/../../b"].map(|raw| decoded(raw, DotSegments::Resolve)),
            [None, None]
        );
    }
}
