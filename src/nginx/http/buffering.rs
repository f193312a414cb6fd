//! Translates the buffering of request bodies and of upstreams' responses.

use std::sync::Arc;

use super::headers::ignores_header;
use crate::{
    config::{BodyFile, BufferBody, BufferResponse, FilePath, OrFalse, Rules, Shorthand, Size},
    nginx::{
        origin::{Located, set},
        scope::Scope,
        translator::Translator,
    },
};

impl Translator {
    /// Adds the settings for buffering. The module `grpc` buffers nothing.
    pub(super) fn buffering(&self, module: &str, scope: &Scope<'_>, settings: &mut Located<Rules>) {
        let buffers_body = match module {
            "grpc" => false,
            _ => !scope.is_off(&format!("{module}_request_buffering")),
        };
        let body = buffers_body.then_some(Shorthand(self.body_buffer(scope)));
        set!(settings.buffer_body = Some(OrFalse(body.map(Arc::new))), scope.span());

        let response = if module == "grpc" { None } else { self.response_buffer(module, scope) };
        set!(
            settings.buffer_response = Some(OrFalse(response.map(Shorthand).map(Arc::new))),
            scope.span()
        );

        // nginx reads a response's header into one buffer. A small one does not lower our limit.
        let name = format!("{module}_buffer_size");
        let size = Size::clamped(self.size(scope, &name, 0).max(DEFAULT_RESPONSE_HEADER_SIZE));
        set!(settings.max_response_header_size = Some(size), scope.span_of(&name));
    }

    /// Translates `client_body_buffer_size`, `client_body_temp_path` and `client_body_in_file_only`.
    fn body_buffer(&self, scope: &Scope<'_>) -> BufferBody {
        let memory = self.size(scope, "client_body_buffer_size", 0).max(MIN_BODY_MEMORY);
        BufferBody {
            memory: Some(Size::clamped(memory)),
            directory: self.temp_path(scope, "client_body_temp_path", DEFAULT_BODY_DIRECTORY),
            file: match scope.value("client_body_in_file_only") {
                Some("on") => Some(BodyFile::Keep),
                Some("clean") => Some(BodyFile::Delete),
                _ => None,
            },
        }
    }

    /// Translates `proxy_buffering` and its sizes. Returns `None` if no response is buffered.
    fn response_buffer(&self, module: &str, scope: &Scope<'_>) -> Option<BufferResponse> {
        let named = |suffix: &str| format!("{module}_{suffix}");
        let default_directory = format!("{DEFAULT_TEMP_PREFIX}/{module}_temp");
        let (count, size) = self.buffers(scope, &named("buffers")).unwrap_or((8, 4 << 10));
        let first_size = self.size(scope, &named("buffer_size"), 4 << 10);
        let memory = count.saturating_mul(size).max(first_size);
        let max_file_size =
            scope.get(&named("max_temp_file_size")).map(|limit| self.size(scope, &limit.name, 0));

        // With `proxy_buffering off`, an upstream can still turn buffering on for one response.
        let is_off = scope.is_off(&named("buffering"));
        let ignores_upstream = ignores_header(scope, module, "X-Accel-Buffering");
        if is_off && ignores_upstream {
            return None;
        }
        Some(BufferResponse {
            memory: Some(Size::clamped(memory)),
            max_file_size: max_file_size.map(Size::clamped),
            directory: self.temp_path(scope, &named("temp_path"), &default_directory),
            x_accel_buffering: ignores_upstream.then_some(false),
            by_default: is_off.then_some(false),
        })
    }

    fn temp_path(&self, scope: &Scope<'_>, name: &str, default: &str) -> Option<FilePath> {
        let path = self.relative_to_prefix(scope.value(name).unwrap_or(default));
        self.parse(scope.span_of(name), &path)
    }
}

/// The default of `max_response_header_size`.
pub const DEFAULT_RESPONSE_HEADER_SIZE: u64 = 64 << 10;

/// A body of up to this size stays in memory, even if nginx would write it to a file. That bounds
/// `$request_body` too.
const MIN_BODY_MEMORY: u64 = 64 << 10;

// Where nginx's official packages and image keep their temporary files.
const DEFAULT_BODY_DIRECTORY: &str = "/var/cache/nginx/client_temp";
const DEFAULT_TEMP_PREFIX: &str = "/var/cache/nginx";
