//! `request_id`: the header that carries a request's ID to the upstream and back to the client.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CasedHeaderName, Networks, forms::FromShorthand};

/// The settings for request IDs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestId {
    /// The name of the header that carries the request ID.
    ///
    /// Default: `"X-Request-Id"`.
    pub header: Option<CasedHeaderName>,
    /// An incoming request ID is kept only if the peer is in these networks. With `[]`, every
    /// request gets a new ID.
    ///
    /// Default: everyone.
    pub keep_from: Option<Networks>,
}

impl RequestId {
    pub fn header(&self) -> &str {
        self.header.as_ref().map_or("X-Request-Id", |header| &header.written)
    }
}

impl FromShorthand for RequestId {
    fn from_shorthand(text: String) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("true") {
            return Ok(Self::default());
        }
        Ok(Self { header: Some(text.try_into()?), keep_from: None })
    }
}
