//! Translates `ssl_protocols`, `proxy_ssl_protocols` and `grpc_ssl_protocols`.

use crate::{
    config::TlsVersion,
    nginx::{scope::Scope, translator::Translator},
};

/// Which of the two TLS versions that evenkeel supports are allowed.
#[derive(Clone, Copy)]
pub struct Versions {
    tls12: bool,
    tls13: bool,
}

impl Versions {
    /// nginx's default.
    const BOTH: Self = Self { tls12: true, tls13: true };

    /// Returns the value for `min_version`.
    pub fn min(self) -> Option<TlsVersion> {
        if self.tls12 { None } else { Some(TlsVersion::Tls13) }
    }

    /// Returns the value for `max_version`.
    pub fn max(self) -> Option<TlsVersion> {
        if self.tls13 { None } else { Some(TlsVersion::Tls12) }
    }
}

impl Translator {
    /// Returns the versions that the directive `name` allows in `scope`. Several directives in one
    /// block add up.
    pub(super) fn versions(&self, scope: &Scope<'_>, name: &str) -> Versions {
        let directives = scope.all(name);
        let Some(last) = directives.last() else { return Versions::BOTH };
        let mut versions = Versions { tls12: false, tls13: false };
        for directive in directives {
            for arg in &directive.args {
                match arg.to_ascii_lowercase().as_str() {
                    "tlsv1.2" => versions.tls12 = true,
                    "tlsv1.3" => versions.tls13 = true,
                    "sslv2" | "sslv3" | "tlsv1" | "tlsv1.1" => self.warn(
                        directive,
                        "lists a version older than TLSv1.2, which evenkeel does not support; a peer without a newer version cannot connect",
                    ),
                    _ => self.invalid_parameter(directive, arg),
                }
            }
        }
        if !versions.tls12 && !versions.tls13 {
            self.error(
                last,
                "has neither TLSv1.2 nor TLSv1.3, the only versions that evenkeel supports; add one of them",
            );
            return Versions::BOTH;
        }
        versions
    }
}
