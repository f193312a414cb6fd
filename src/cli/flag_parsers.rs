//! Helpers for declaring flags: the parsers of their values, and the examples in `--help`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, de::IntoDeserializer};
use tracing::{Level, level_filters::LevelFilter};

use crate::config::{ErrorLogFormat, Listen, ListenAddress, LogLevel, Protocol, UpstreamAddress};

type ParseError = serde::de::value::Error;

/// Formats the examples at the end of a command's help.
pub fn examples(lines: &[&str]) -> String {
    format!("Examples:\n  {}", lines.join("\n  "))
}

/// Parses a flag's value with the same rules as the same value in a config.
pub fn parse<T: for<'de> Deserialize<'de>>(text: &str) -> Result<T, ParseError> {
    T::deserialize(text.into_deserializer())
}

/// Parses the value of `--listen`, such as `tcp://:5432`.
pub fn listener(text: &str) -> Result<(Protocol, Listen), ParseError> {
    let (protocol, address) = text.split_once("://").ok_or_else(|| {
        serde::de::Error::custom("expected a protocol and an address, such as tcp://:5432")
    })?;
    Ok((parse(&protocol.to_ascii_lowercase())?, parse(address)?))
}

/// Parses the address of an admin listener to connect to. It may be `host:port`, a listen address
/// such as `:9900`, or a URL such as `http://host:9900/`.
pub fn admin_address(text: &str) -> Result<UpstreamAddress, ParseError> {
    let text = text.strip_prefix("http://").map_or(text, |rest| rest.trim_end_matches('/'));
    parse(text).map(|address| local_address(&address)).or_else(|_| parse(text))
}

/// Returns the address at which a listener on `address` is reached from its own host. A wildcard
/// address becomes loopback.
pub fn local_address(address: &ListenAddress) -> UpstreamAddress {
    let ip: IpAddr = match address {
        ListenAddress::Unix(path) => return UpstreamAddress::Unix(path.clone()),
        ListenAddress::Ip(at) if !at.ip().is_unspecified() => return UpstreamAddress::Ip(*at),
        ListenAddress::Ip(at) if at.is_ipv6() => Ipv6Addr::LOCALHOST.into(),
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    UpstreamAddress::Ip((ip, address.port()).into())
}

/// Parses one of nginx's levels, or one of tracing's, such as `trace` or `off`.
pub fn log_level(text: &str) -> Result<LogLevel, &'static str> {
    text.parse().or_else(|error| {
        let filter: LevelFilter = text.parse().map_err(|_| error)?;
        Ok(match filter.into_level() {
            // Our own formats have no line at this level.
            None => LogLevel::Emerg,
            Some(Level::ERROR) => LogLevel::Error,
            Some(Level::WARN) => LogLevel::Warn,
            Some(Level::INFO) => LogLevel::Info,
            Some(_) => LogLevel::Debug,
        })
    })
}

pub fn log_format(text: &str) -> Result<ErrorLogFormat, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "text" => Ok(ErrorLogFormat::Text),
        "json" => Ok(ErrorLogFormat::Json),
        "nginx" => Ok(ErrorLogFormat::Nginx),
        _ => Err("expected text, json or nginx"),
    }
}
