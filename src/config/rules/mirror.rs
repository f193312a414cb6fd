//! `mirror`: copies of a request, whose responses are discarded.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::InternalTarget;
use crate::config::{Bounded, forms::FromShorthand};

/// One entry of `mirror`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mirror {
    /// Where the copy is sent: the `"@name"` of a route, or a path.
    pub to: InternalTarget,
    /// The percentage of requests that are copied.
    ///
    /// Default: `100`.
    pub percent: Option<Bounded<0, 100>>,
    /// Whether the copy has the request's body.
    ///
    /// Default: `true`.
    pub body: Option<bool>,
}

impl FromShorthand for Mirror {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { to: text.try_into()?, percent: None, body: None })
    }
}
