//! Warns of the defaults of nginx that evenkeel lacks. Each warning is given once, and only if the
//! config is affected.

use crate::nginx::{scope::Scope, translator::Translator};

impl Translator {
    /// Warns for a block that proxies. `module` is its module, such as `proxy` or `fastcgi`.
    pub(super) fn warn_of_proxy_defaults(&self, module: &str, scope: &Scope<'_>) {
        let send_name = format!("{module}_send_timeout");
        let read_name = format!("{module}_read_timeout");
        if self.time(scope, &send_name, 60) == self.time(scope, &read_name, 60) {
            return;
        }
        match (scope.get(&send_name), scope.get(&read_name)) {
            (Some(send), _) => self.warn(send, SEND_TIMEOUT),
            (None, Some(read)) => self.warn_once(read, DEFAULT_SEND_TIMEOUT),
            (None, None) => {}
        }
    }
}

const SEND_TIMEOUT: &str =
    "has no effect: the read timeout also applies to an upstream that stops reading a request";

const DEFAULT_SEND_TIMEOUT: &str = "also replaces nginx's default send timeout of 60 s: it applies to an upstream that \
    stops reading a request too";
