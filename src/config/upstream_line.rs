//! Parses an upstream that is written on one line, as after nginx's `server`: an address, and then
//! parameters. `NginxLB` resources and the files of `upstreams_from` have this form.

use std::fmt::Display;

use super::{Bounded, Upstream, UpstreamAddress};

impl Upstream {
    /// Parses `text`, whose address may lack its port if there is a `default_port`. The error does
    /// not quote the text.
    pub fn from_line(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let address = parse_address(words.next().unwrap_or_default(), default_port)
            .ok_or("expected host:port, such as 192.0.2.1:8080")?;
        let mut upstream = Self::from(address);
        for word in words {
            upstream.set_parameter(word)?;
        }
        Ok(upstream)
    }

    fn set_parameter(&mut self, parameter: &str) -> Result<(), String> {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        match (name, value.parse::<u32>()) {
            // These are the defaults.
            ("weight", Ok(1)) | ("max_conns", Ok(0)) | ("resolve", _) => {}
            ("weight", Ok(weight)) => self.weight = convert(name, weight)?,
            ("max_conns", Ok(max)) => self.max_conns = Some(convert(name, max)?),
            // nginx has no upper limit.
            ("max_fails", Ok(max)) => self.failures = Some(Bounded::clamped(max)),
            ("fail_timeout", _) if matches!(value, "0" | "0s") => {
                self.failures = Some(Bounded::of::<0>())
            }
            ("fail_timeout", Ok(seconds)) => {
                self.eject_for = Some(convert(name, format!("{seconds}s"))?)
            }
            ("fail_timeout", _) => self.eject_for = Some(convert(name, value.to_owned())?),
            ("backup", _) => self.backup = true,
            ("down", _) => self.drain = true,
            _ => {
                return Err(
                    "invalid parameter; expected only weight=N, backup, down, max_conns=N, \
                            max_fails=N and fail_timeout=TIME after the address"
                        .to_owned(),
                );
            }
        }
        Ok(())
    }
}

fn convert<V, T: TryFrom<V, Error: Display>>(parameter: &str, value: V) -> Result<T, String> {
    T::try_from(value).map_err(|error| format!("{parameter}: {error}"))
}

/// Parses `host:port`, or a host alone if there is a `default_port`.
fn parse_address(text: &str, default_port: Option<u16>) -> Option<UpstreamAddress> {
    // Unix sockets are refused, because whoever writes the line may not be trusted with them.
    let host_and_port = |text: String| {
        UpstreamAddress::try_from(text)
            .ok()
            .filter(|address| matches!(address, UpstreamAddress::Ip(_) | UpstreamAddress::Host(..)))
    };
    host_and_port(text.to_owned()).or_else(|| host_and_port(format!("{text}:{}", default_port?)))
}
