//! The settings for buffering the bodies of requests and responses.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{
    FilePath, Size,
    forms::{FromShorthand, default_if_true},
};

/// `buffer_body`: where a request body is held until it is complete.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BufferBody {
    /// How much of a body is kept in memory. The rest goes to a temporary file.
    ///
    /// Default: `"64KiB"`.
    pub memory: Option<Size<1, { 64 << 20 }>>,
    /// The directory for temporary files. The default is also used if this directory is unusable.
    ///
    /// Default: `$TMPDIR` or `/tmp`.
    pub directory: Option<FilePath>,
    /// Writes every body to a file whose path is `$request_body_file`. With `"delete"`, the file is
    /// deleted when the request ends. With `"keep"`, deleting it is up to the upstream.
    ///
    /// Default: none.
    pub file: Option<BodyFile>,
}

/// What becomes of the file in `$request_body_file` when its request ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BodyFile {
    Delete,
    Keep,
}

impl BufferBody {
    pub fn memory(&self) -> usize {
        self.memory.map_or(64 << 10, Size::bytes)
    }
}

impl FromShorthand for BufferBody {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// `buffer_response`: where an upstream's response is held while the client is slow to read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BufferResponse {
    /// How much of a response is kept in memory. The rest goes to a temporary file.
    ///
    /// Default: `"32KiB"`.
    pub memory: Option<Size<1, { 64 << 20 }>>,
    /// The maximum size of the temporary file. The rest of a longer response is read from the
    /// upstream at the client's pace. With `"0B"`, no file is used.
    ///
    /// Default: `"1GiB"`.
    pub max_file_size: Option<Size<0, { 1 << 50 }>>,
    /// The directory for temporary files. The default is also used if this directory is unusable.
    ///
    /// Default: `$TMPDIR` or `/tmp`.
    pub directory: Option<FilePath>,
    /// Whether the upstream can turn buffering on or off for one response, with the header
    /// `X-Accel-Buffering: yes` or `no`.
    ///
    /// Default: `true`.
    pub x_accel_buffering: Option<bool>,
    /// Whether a response without an `X-Accel-Buffering` header is buffered.
    ///
    /// Default: `true`.
    pub by_default: Option<bool>,
}

impl BufferResponse {
    pub fn memory(&self) -> usize {
        self.memory.map_or(32 << 10, Size::bytes)
    }

    pub fn max_file_size(&self) -> u64 {
        self.max_file_size.map_or(1 << 30, |size| size.0)
    }
}

impl FromShorthand for BufferResponse {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// `[response_buffers]`: the limits for all buffered responses together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResponseBuffers {
    /// The total memory for [buffered responses](#buffer_response). When it is used up, responses
    /// are buffered in temporary files.
    ///
    /// Default: `"32MiB"`.
    pub memory: Size<0, { 1 << 50 }>,
    /// The total disk space for the temporary files of buffered responses. When it is used up, a
    /// response is read from the upstream only as fast as the client takes it.
    ///
    /// Default: `"4GiB"`.
    pub disk: Size<0, { 1 << 50 }>,
}

impl Default for ResponseBuffers {
    fn default() -> Self {
        Self { memory: Size(32 << 20), disk: Size(4 << 30) }
    }
}
