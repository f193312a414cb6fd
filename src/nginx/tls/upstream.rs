//! Builds a pool's `tls` table from `proxy_ssl_*` or `grpc_ssl_*`.

use crate::{
    config::{ServerName, UpstreamTls},
    nginx::{scope::Scope, syntax::Directive, translator::Translator},
};

impl Translator {
    /// Returns the `tls` table of a pool. `module` is `proxy` or `grpc`. `host` is the host in the
    /// `proxy_pass` or `grpc_pass`, or `None` if that has variables.
    pub fn upstream_tls(&self, scope: &Scope<'_>, module: &str, host: Option<&str>) -> UpstreamTls {
        let named = |suffix: &str| format!("{module}_ssl_{suffix}");
        let file = |suffix| self.file_setting(scope, &named(suffix));
        let verify = scope.get_unless_off(&named("verify"));
        let sends_sni =
            scope.is_on(&named("server_name")) && scope.value(&named("name")) != Some("");
        self.check_conf_commands(scope.all(&named("conf_command")));

        let versions = self.versions(scope, &named("protocols"));
        let mut tls = UpstreamTls {
            verify: verify.is_some(),
            min_version: versions.min(),
            max_version: versions.max(),
            sni: sends_sni,
            resume: !scope.is_off(&named("session_reuse")),
            cert: file("certificate"),
            key: file("certificate_key"),
            ciphers: self.cipher_suites(scope, &format!("{module}_ssl")),
            ..UpstreamTls::default()
        };
        if tls.cert.is_some() {
            tls.passphrase_file = file("password_file");
        }
        if let Some(verify) = verify {
            let needed = format!("a CA; add `{}`", named("trusted_certificate"));
            tls.ca = self.require(file("trusted_certificate"), verify, &needed);
            tls.depth = Some(self.verify_depth(scope, &named("verify_depth")));
            tls.crl = file("crl");
            tls.partial_chain = false;
            tls.strict = false;
        }
        if verify.is_some() || sends_sni {
            tls.server_name = self.upstream_tls_name(scope.get(&named("name")), host);
        }
        tls
    }

    /// Returns the name to send as SNI and to verify, from `proxy_ssl_name` or else from `host`.
    ///
    /// With `None`, evenkeel uses each upstream's own host.
    fn upstream_tls_name(
        &self,
        directive: Option<&Directive>,
        host: Option<&str>,
    ) -> Option<ServerName> {
        match directive {
            Some(name) if name.arg(0) != "$proxy_host" => self.parse_arg(
                name,
                name.arg(0),
                server_name,
                "a fixed host name, or `$proxy_host`",
            ),
            _ => server_name(host?),
        }
    }
}

/// Returns the host in `authority`, without the port, as nginx does. Returns `None` if TLS cannot
/// use that name.
fn server_name(authority: &str) -> Option<ServerName> {
    let host = match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next()?,
        None => authority.split(':').next()?,
    };
    ServerName::try_from(host.to_owned()).ok()
}
