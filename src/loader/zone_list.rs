//! Reads the list of zones that `zones_from` names. A hosts file is such a list too.

use std::net::IpAddr;

use super::read;
use crate::config::Zone;

#[derive(Debug, thiserror::Error)]
pub enum ZoneListError {
    #[error("the file is not UTF-8; save it as UTF-8")]
    Encoding,
    #[error(
        "the file is empty, as after a failed download; for a list without zones, write a `#` comment"
    )]
    Empty,
    #[error("line {line}: {cause}")]
    Zone { line: usize, cause: &'static str },
}

/// Returns the zones of a file. `#` starts a comment.
pub fn parse(bytes: &[u8]) -> Result<Vec<Zone>, ZoneListError> {
    let text = str::from_utf8(bytes).map_err(|_| ZoneListError::Encoding)?;
    if text.is_empty() {
        return Err(ZoneListError::Empty);
    }
    let mut zones = Vec::new();
    for (line, text) in read::lines_without_comments(text) {
        let words: Vec<_> = text.split_whitespace().collect();
        for name in names(&words).map_err(|cause| ZoneListError::Zone { line, cause })? {
            let zone = Zone::try_from(name.to_owned());
            zones.push(zone.map_err(|cause| ZoneListError::Zone { line, cause })?);
        }
    }
    Ok(zones)
}

/// Returns the names among the `words` of one line.
fn names<'a>(words: &[&'a str]) -> Result<Vec<&'a str>, &'static str> {
    match words {
        // A hosts file begins with names such as `localhost`, which are not meant to be blocked.
        [address, hosts @ ..] if is_address(address) && !hosts.is_empty() => {
            let is_domain = |host: &&str| host.contains('.') && !is_address(host);
            Ok(hosts.iter().copied().filter(is_domain).collect())
        }
        [address] if is_address(address) => Err("expected a zone, but this is an IP address"),
        [_] => Ok(words.to_vec()),
        _ => Err("expected one zone on each line, or an IP address and then host names"),
    }
}

/// A link-local address may have its interface after a `%`.
fn is_address(word: &str) -> bool {
    word.split('%').next().is_some_and(|address| address.parse::<IpAddr>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(bytes: &[u8]) -> Result<Vec<String>, String> {
        let zones = parse(bytes).map_err(|error| error.to_string())?;
        Ok(zones.iter().map(|zone| zone.0.to_string()).collect())
    }

    #[test]
    fn a_list_and_a_hosts_file_give_the_same_zones_however_they_are_saved() {
        for text in [
            "ads.test\ntrack.test\n",
            "# Blocked\rads.test\rtrack.test\r",
            "\u{feff}# Blocked\r\n\r\n  ADS.test. # since May\r\ntrack.test",
            "127.0.0.1 localhost\nfe80::1%lo0 localhost\n0.0.0.0 0.0.0.0\n0.0.0.0\tads.test track.test",
        ] {
            assert_eq!(listed(text.as_bytes()).unwrap(), ["ads.test", "track.test"]);
        }
    }

    #[test]
    fn a_line_that_is_no_zone_is_named() {
        for line in ["*.ads.test", "||ads.test^", "https://ads.test/", "a.test b.test", "192.0.2.1"]
        {
            let error = listed(format!("fine.test\n{line}").as_bytes()).unwrap_err();
            assert!(error.starts_with("line 2: expected"), "{error}");
        }
        assert!(listed(b"\xff\xfea\0").unwrap_err().contains("UTF-8"));
        assert!(listed(b"").unwrap_err().contains("empty"));
    }
}
