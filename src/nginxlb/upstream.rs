//! One of `upstreams`. The earlier operator wrote it into nginx's `server` line, so it may have that line's parameters.

use toml::{Table, Value};

use super::spec::Protocol;
use crate::config::UpstreamAddress;

/// As a config has it. `earlier` are those before it in its list.
pub fn parse(text: &str, protocol: Protocol, earlier: &[Value]) -> Result<Value, String> {
    let mut words = text.split_whitespace();
    let written = words.next().unwrap_or_default();
    let usual = match protocol {
        Protocol::Http => Some(80),
        Protocol::Dns => Some(53),
        Protocol::Ntp => Some(123),
        Protocol::Tcp | Protocol::Udp => None,
    };
    // A Unix socket would be one of the pod's own.
    let read = |text: String| {
        UpstreamAddress::try_from(text)
            .ok()
            .filter(|address| matches!(address, UpstreamAddress::Ip(_) | UpstreamAddress::Host(..)))
    };
    let address = read(written.to_owned())
        .or_else(|| read(format!("{written}:{}", usual?)))
        .ok_or("expected host:port")?;
    let address = Value::from(address.to_string());

    let mut table = Table::from_iter([("address".to_owned(), address.clone())]);
    for word in words {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let (key, value) = match (name, value.parse::<u32>()) {
            ("weight", Ok(1)) | ("max_conns", Ok(0)) | ("resolve", _) => continue,
            ("weight" | "max_conns", Ok(number)) => (name, number.into()),
            ("max_fails", Ok(number)) => ("failures", number.min(1000).into()),
            ("fail_timeout", _) if matches!(value, "0" | "0s") => ("failures", 0.into()),
            ("fail_timeout", Ok(seconds)) => ("eject_for", format!("{seconds}s").into()),
            ("fail_timeout", _) => ("eject_for", value.into()),
            ("backup", _) => (name, true.into()),
            ("down", _) => ("drain", true.into()),
            _ => return Err("expected only weight=N, backup, down, max_conns=N, max_fails=N and fail_timeout=TIME after the address".to_owned()),
        };
        table.insert(key.to_owned(), value);
    }
    if earlier.iter().any(|other| other.get("address").unwrap_or(other) == &address) {
        table.insert("repeat".to_owned(), true.into());
    }
    Ok(if table.len() == 1 { address } else { table.into() })
}
