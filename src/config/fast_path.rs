//! `[fast_path]`: where UDP, DNS and NTP are forwarded in the kernel.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The `[fast_path]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FastPath {
    /// The network interfaces on which `udp`, `dns` and `ntp` listeners [forward in the
    /// kernel](fast-path.md), such as `["eth0"]`. List both the client-facing and the
    /// upstream-facing interfaces. A change needs a restart.
    ///
    /// Default: none.
    pub interfaces: Vec<InterfaceName>,
}

/// The name of a network interface, such as `"eth0"`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct InterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for InterfaceName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let is_forbidden =
            |letter: char| letter.is_whitespace() || letter.is_control() || "/:".contains(letter);
        if !(1..=MAX_NAME_LENGTH).contains(&text.len()) || text.contains(is_forbidden) {
            return Err(
                r#"expected the name of one network interface, such as "eth0", of up to 15 bytes"#,
            );
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Linux's `IFNAMSIZ`, less the final zero byte.
const MAX_NAME_LENGTH: usize = 15;
