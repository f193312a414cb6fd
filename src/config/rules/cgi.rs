//! `cgi` and `php`: what a FastCGI, uwsgi or SCGI upstream is told about a request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{InternalTarget, Symlinks, Templates};
use crate::config::{
    Bounded, Template,
    forms::{FromShorthand, OneOrMany, OrFalse, OrderedMap, is_default, templated},
};

/// `cgi`: the parameters of a request to a FastCGI, uwsgi or SCGI upstream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cgi {
    /// The parameters to send, each with a template: `{ APP_ENV = "prod" }`. A parameter set here
    /// replaces a standard parameter or a header of the same name. A parameter with a list of
    /// values is sent once for each value.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub params: OrderedMap<ParamName, Templates>,
    /// The names in `params` that are not sent when their value is empty.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub omit_empty: OneOrMany<ParamName>,
    /// Whether the [standard parameters](applications.md#parameters) are sent.
    ///
    /// Default: `true`.
    pub standard_params: Option<bool>,
    /// The `modifier1` of a uwsgi request, which selects the plugin.
    ///
    /// Default: `0`.
    pub modifier1: Option<Bounded<0, 255>>,
    /// The `modifier2` of a uwsgi request.
    ///
    /// Default: `0`.
    pub modifier2: Option<Bounded<0, 255>>,
    /// A FastCGI response counts as invalid if the application writes one of these strings to
    /// stderr before the response headers.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub fail_on_stderr: OneOrMany<String>,
}

/// The name of a CGI parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct ParamName(pub String);

impl TryFrom<String> for ParamName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim();
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=') {
            return Err(r#"expected the name of a parameter, such as "SCRIPT_FILENAME""#);
        }
        Ok(Self(name.to_owned()))
    }
}

/// `php`: a PHP application, whose scripts run on a FastCGI pool.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Php {
    /// A template for the document root. The whole request path is appended to it.
    pub root: Template,
    /// A template for the document root as the upstream sees it. Set it if the upstream has that
    /// directory mounted at another path.
    ///
    /// Default: `root`.
    pub upstream_root: Option<Template>,
    /// The script that handles a path for which there is no file. With `false`, such a path gets
    /// 404.
    ///
    /// Default: `"/index.php"`.
    #[serde(default, deserialize_with = "templated")]
    pub fallback: Option<OrFalse<InternalTarget>>,
    /// Which symbolic links are followed, as in [`files`](#files).
    ///
    /// Default: `"inside"`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub symlinks: Symlinks,
}

impl FromShorthand for Php {
    fn from_shorthand(text: String) -> Result<Self, String> {
        let root = Template::parse(text.trim())?;
        Ok(Self { root, upstream_root: None, fallback: None, symlinks: Symlinks::default() })
    }
}
