//! The plain values that several fields of the spec take, and how they are read.

use std::{collections::BTreeMap, num::NonZeroU16};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;

/// Labels or annotations.
pub type StringMap = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Port(NonZeroU16);

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-int-or-string" = true))]
pub struct IntOrString(pub Value);

/// Copied into the pod's spec unchanged, and validated there by the API server.
#[derive(Deserialize, Serialize, JsonSchema)]
#[schemars(extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
pub struct RawObject(Value);

impl Port {
    pub fn get(self) -> u16 {
        self.0.get()
    }
}

impl<'de> Deserialize<'de> for Port {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        number(deserializer)
            .map(Self)
            .map_err(|_| D::Error::custom("expected a port from 1 to 65535"))
    }
}

/// Reads a number that may be quoted. The earlier operator's CRD had no schema to prevent that.
pub(super) fn number<'de, D: Deserializer<'de>, T: std::str::FromStr>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    };
    text.trim().parse().map_err(|_| D::Error::custom("expected a whole number"))
}

/// Reads an explicit null as the default value.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
