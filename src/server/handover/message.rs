//! The messages of an upgrade, in the order in which they are sent.
//!
//! | From | Message | Descriptors |
//! | --- | --- | --- |
//! | old | `Sockets` | The listening sockets |
//! | new | `Ready` | |
//! | old | `Flows`, any number of times | The flows' sockets to their upstreams |
//! | old | `State` | The inboxes of the QUIC endpoints |
//! | new | `Serving` | |
//!
//! The old process closes the channel once it will never serve again. If the new process stops
//! before that, the last three messages are sent once more, in the other direction.

use std::{collections::HashSet, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    config::{Name, SocketKey, Transport},
    proxy::datagram::SavedFlow,
    server::{SavedState, SocketId, SocketRole},
};

/// The version of the handover format. A release may add a field that has a default, because
/// unknown fields are ignored. Any other change to a message, or to a type in it, needs a new
/// version.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Sockets {
        /// The `user` setting that the old process has started with.
        user: Option<Name>,
        sockets: Vec<SocketLabel>,
        /// About how many flows will follow.
        open_flows: u64,
        /// The upstreams, as the config writes them, whose host names have addresses.
        #[serde(default)]
        resolved_names: HashSet<String>,
    },
    /// The new process has applied its config, and reads no socket yet.
    Ready {
        pid: u32,
        /// The paths of its Unix sockets, which the old process must not remove.
        socket_files: Vec<PathBuf>,
    },
    Flows {
        listening_socket: SocketId,
        flows: Vec<SavedFlow>,
    },
    State(SavedState),
    Serving,
    /// The new process is about to exit with this error. It may say so in place of any message.
    Failed {
        reason: String,
    },
}

/// Says what a listening socket is for.
#[derive(Serialize, Deserialize)]
pub struct SocketLabel {
    pub role: SocketRole,
    is_udp: bool,
    /// The address as a config has it. The socket cannot tell `:80` from `0.0.0.0:80` on a host
    /// without IPv6.
    address: String,
}

impl SocketLabel {
    pub fn new(role: SocketRole, key: &SocketKey) -> Self {
        Self { role, is_udp: key.transport == Transport::Udp, address: key.address.to_string() }
    }

    pub fn key(self) -> Result<SocketKey, &'static str> {
        let transport = if self.is_udp { Transport::Udp } else { Transport::Tcp };
        Ok(SocketKey { transport, address: self.address.try_into()? })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// A released process sends these, so they never change.
    const VERSION_1: &str = include_str!("version_1.json");

    #[test]
    fn every_field_of_version_1_is_still_read_and_written() {
        assert_eq!(VERSION, 1);
        for sample in serde_json::from_str::<Vec<Value>>(VERSION_1).unwrap() {
            let message: Message = serde_json::from_value(sample.clone()).unwrap();
            assert_contains(&serde_json::to_value(message).unwrap(), &sample);
        }
    }

    fn assert_contains(written: &Value, sample: &Value) {
        match sample {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| assert_contains(&written[name], value))
            }
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(at, item)| assert_contains(&written[at], item))
            }
            _ => assert_eq!(written, sample),
        }
    }
}
