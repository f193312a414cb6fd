//! `[listener.http3]`: HTTP/3 from clients.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Bounded, ConfigDuration, Size,
    forms::{FromShorthand, default_if_true, is_default},
};

/// `[listener.http3]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Http3 {
    /// Whether responses announce HTTP/3 in an `Alt-Svc` header, which is how browsers find it.
    ///
    /// Default: `true`.
    pub alt_svc: Option<bool>,
    /// The UDP port in `Alt-Svc`. Set it if clients connect to a different port, as with NAT.
    ///
    /// Default: the port that the request has arrived on.
    pub alt_svc_port: Option<Bounded<1, 65_535>>,
    /// How long a client may remember `Alt-Svc`.
    ///
    /// Default: `"24h"`.
    pub alt_svc_max_age: Option<ConfigDuration>,
    /// Whether every new client's [address is validated](http3.md#address-validation) with a Retry
    /// packet, which costs a round trip. With `false`, addresses are validated this way only under
    /// load.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub always_retry: bool,
    /// Whether a client that resumes a session may send requests as [early
    /// data](http3.md#early-data) (0-RTT).
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub early_data: bool,
    /// Whether the listener serves only HTTP/3, and leaves its TCP port to another listener.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub only: bool,
    /// The size of each UDP socket's receive buffer.
    ///
    /// Default: `"4MiB"` if the kernel allows it.
    pub receive_buffer: Option<Size>,
    /// The size of each UDP socket's send buffer.
    ///
    /// Default: `"4MiB"` if the kernel allows it.
    pub send_buffer: Option<Size>,
}

impl Http3 {
    /// Returns the `Alt-Svc` for a request that has arrived on `port`, if one is to be sent.
    pub fn alt_svc(&self, port: u16) -> Option<String> {
        if self.alt_svc == Some(false) {
            return None;
        }
        let port = self.alt_svc_port.map_or(port.into(), Bounded::get);
        let max_age = self.alt_svc_max_age.map_or(Duration::from_hours(24), |age| age.0);
        Some(format!("h3=\":{port}\"; ma={}", max_age.as_secs()))
    }
}

impl FromShorthand for Http3 {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}
