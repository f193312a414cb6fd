//! Checks `[tracing]`, and that every `trace` has one.

use super::Validator;
use crate::config::{KeyPath, OtlpProtocol, enabled};

impl Validator<'_> {
    pub(super) fn tracing(&mut self) {
        let Some(tracing) = &self.config.tracing else {
            let blocks = self.config.rule_blocks();
            for block in blocks.filter(|block| enabled(block.rules.trace.as_ref()).is_some()) {
                let message = "`trace` needs a collector; add `[tracing]` with an `endpoint`";
                self.reject(block.path.key("trace"), message);
            }
            return;
        };
        let path = KeyPath::of("tracing");
        if tracing.ca.is_some() && !tracing.uses_tls() {
            self.reject(path.key("ca"), "`ca` needs an `endpoint` that begins with https://");
        }
        if tracing.protocol() == OtlpProtocol::Grpc && tracing.endpoint.0.path() != "/" {
            let message =
                r#"an endpoint for gRPC has no path; remove it, or set `protocol = "http"`"#;
            self.reject(path.key("endpoint"), message);
        }
    }
}
