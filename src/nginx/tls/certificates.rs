//! Translates a server's `ssl_certificate` and `ssl_certificate_key`, and the OCSP response for
//! them.

use crate::{
    config::{CertKeyPair, DynamicCert, FilePath, ListenerTls, Template},
    nginx::{
        scope::{Scope, Subsystem},
        syntax::Directive,
        template::{TemplateContext, escape_dollars},
        translator::Translator,
    },
};

impl Translator {
    /// Returns a table with only the certificates of `server`.
    pub(super) fn certificates(&self, server: &Scope<'_>, subsystem: Subsystem) -> ListenerTls {
        let context = TemplateContext::new(subsystem, server);
        let ocsp_response = self.ocsp_response(server);
        let mut tls = ListenerTls::default();
        let keys = server.all("ssl_certificate_key");
        for (index, cert) in server.all("ssl_certificate").iter().enumerate() {
            let Some(key) = keys.get(index) else {
                self.error_in(
                    cert,
                    "no \"ssl_certificate_key\" is defined for this certificate; add one",
                );
                continue;
            };
            if is_variable(cert, "acme_certificate") && is_variable(key, "acme_certificate_key") {
                tls.acme = self.acme_certificate(server, cert);
            } else if cert.arg(0).contains('$') || key.arg(0).contains('$') {
                let key = self.certificate_path(key, context);
                let cert = self.certificate_path(cert, context);
                tls.dynamic_certificates.extend(cert.map(|cert| DynamicCert { cert, key }));
            } else {
                let key = self.pem_file(key);
                let ocsp_response = ocsp_response.clone();
                let cert = self.pem_file(cert);
                tls.certificates.extend(cert.map(|cert| CertKeyPair { cert, key, ocsp_response }));
            }
        }
        if let Some(unused) = server.get("acme_certificate")
            && tls.acme.is_none()
        {
            self.warn(unused, "orders nothing unless this server has `ssl_certificate $acme_certificate` and `ssl_certificate_key $acme_certificate_key`");
        }
        if tls.certificates.len() == 1
            && let Some(CertKeyPair { cert, key, ocsp_response }) = tls.certificates.pop()
        {
            return ListenerTls { cert: Some(cert), key, ocsp_response, ..tls };
        }
        tls
    }

    fn certificate_path(
        &self,
        directive: &Directive,
        context: TemplateContext<'_>,
    ) -> Option<Template> {
        let path = self.file_argument(directive)?;
        let template = self.template_text(directive, path, context);
        // A path that begins with a variable may be absolute, so it is resolved at the handshake.
        let directory =
            if path.starts_with(['/', '$']) { String::new() } else { self.relative_to_config("") };
        Some(self.parse_template(directive.span, &(escape_dollars(&directory) + &template)))
    }

    fn ocsp_response(&self, server: &Scope<'_>) -> Option<FilePath> {
        let stapling = server.get_unless_off("ssl_stapling")?;
        if server.get("ssl_stapling_file").is_none() {
            self.warn(stapling, "has no effect without `ssl_stapling_file`: evenkeel fetches no OCSP response, so a client that checks revocation asks the CA itself, and one that requires a staple fails");
        }
        self.file_setting(server, "ssl_stapling_file")
    }
}

/// Returns whether the argument of `directive` is just the variable `name`.
fn is_variable(directive: &Directive, name: &str) -> bool {
    [format!("${name}"), format!("${{{name}}}")].iter().any(|form| form == directive.arg(0))
}
