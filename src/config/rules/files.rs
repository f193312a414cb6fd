//! `files`: serves static files from a directory.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Coding, Condition, InternalTarget, Templates};
use crate::config::{
    RoutePath, Template,
    forms::{FromShorthand, OneOrMany, OrFalse, Shorthand, is_default},
};

/// The settings for serving static files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    /// A template for the document root. The whole request path is appended to it.
    pub root: Option<Template>,
    /// A template for the directory that replaces the route's own path. Use it instead of `root`.
    /// In a regex route, it names the file itself.
    pub alias: Option<Template>,
    /// The part at the start of the path that `alias` replaces.
    ///
    /// Default: the route's own path.
    pub prefix: Option<RoutePath>,
    /// The file names to try for a path that ends in `/`.
    ///
    /// Default: `"index.html"`.
    pub index: Option<Templates>,
    /// The paths to try in order, like `try_files` in nginx. A path that ends in `/` stands for a
    /// directory.
    ///
    /// Default: `["$path", "$path/"]` if there is a `fallback`.
    pub r#try: Option<Templates>,
    /// What to serve if none of the paths in `try` exists: a path, an `"@name"` or a status.
    ///
    /// Default: `404`.
    pub fallback: Option<InternalTarget>,
    /// Which symbolic links are followed. `"inside"` follows only relative links that stay inside
    /// the directory, and `"follow"` follows all.
    ///
    /// Default: `"inside"`.
    #[serde(skip_serializing_if = "is_default")]
    pub symlinks: Symlinks,
    /// Whether responses have an `ETag` header.
    ///
    /// Default: `true`.
    pub etag: Option<bool>,
    /// The encodings of the precompressed copies to look for, in order of preference:
    /// `["brotli", "zstd", "gzip"]`. A client that accepts one of these encodings gets the file
    /// whose name ends in `.br`, `.zst` or `.gz`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub precompressed: OneOrMany<Coding>,
    /// The encodings in `precompressed` that are served even to a client that does not accept them.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub precompressed_always: OneOrMany<Coding>,
    /// A client that accepts a precompressed file gets it only if this [condition](#conditions) is
    /// true.
    ///
    /// Default: always.
    pub precompressed_if: Option<Condition>,
    /// Lists a directory that has no index file. It takes `true`, a format, or a
    /// [table](#fileslisting).
    ///
    /// Default: none, so that such a directory gets 403.
    pub listing: Option<OrFalse<Shorthand<Listing>>>,
}

/// `files.listing`: how a directory is listed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    /// The format of the listing: `"html"`, `"json"`, `"jsonp"` or `"xml"`. Each is the same as in
    /// nginx's `autoindex_format`.
    ///
    /// Default: `"html"`.
    #[serde(skip_serializing_if = "is_default")]
    pub format: ListingFormat,
    /// Whether the HTML listing rounds sizes to KiB, MiB or GiB.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub round_sizes: bool,
    /// Whether the HTML listing shows times in the local time zone instead of UTC.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub local_time: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ListingFormat {
    #[default]
    Html,
    Json,
    Jsonp,
    Xml,
}

impl FromShorthand for Listing {
    fn from_shorthand(text: String) -> Result<Self, String> {
        let format = match text.trim().to_ascii_lowercase().as_str() {
            "true" | "html" => ListingFormat::Html,
            "json" => ListingFormat::Json,
            "jsonp" => ListingFormat::Jsonp,
            "xml" => ListingFormat::Xml,
            _ => return Err(r#"expected `true`, "html", "json", "jsonp", "xml" or a table"#.into()),
        };
        Ok(Self { format, ..Self::default() })
    }
}

impl FromShorthand for Files {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { root: Some(Template::parse(text.trim())?), ..Self::default() })
    }
}

/// Which symbolic links are followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Symlinks {
    /// Only links that stay inside the root are followed.
    #[default]
    Inside,
    Follow,
}
