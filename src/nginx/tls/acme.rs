//! Translates `acme_issuer` and `acme_certificate`, the directives of nginx's ACME module.

use crate::{
    config::{
        AcmeCertificate, AcmeChallenge, AcmeIssuer, AcmeKeyType, FilePath, HostPattern, OrFalse,
        Shorthand,
    },
    nginx::{
        diagnostic::quote,
        scope::{Scope, Subsystem},
        syntax::Directive,
        translator::Translator,
    },
};

impl Translator {
    /// Adds the issuers of an `http` block to the output.
    pub fn define_acme_issuers(&self, http: &Scope<'_>) {
        for block in http.own("acme_issuer") {
            let Some(name) = self.parse(block.span, block.arg(0)) else { continue };
            let mut issuer = AcmeIssuer {
                accept_terms: Some(false),
                challenge: Some(AcmeChallenge::Http01),
                state_directory: Some(self.state_directory(block, &format!("acme_{name}"))),
                ..AcmeIssuer::default()
            };
            for directive in block.block.iter().flatten() {
                self.issuer_setting(directive, &mut issuer);
            }
            if issuer.verify == Some(false) {
                issuer.ca = None;
            }
            self.require(
                issuer.directory.as_ref(),
                block,
                "the URL of an ACME directory; add `uri`",
            );
            if !self.output.borrow_mut().add_acme_issuer(name, issuer, block.span) {
                self.error(block, "repeats the name of another issuer");
            }
        }
    }

    /// Translates the `acme_certificate` of `server`, to which the directive `user` refers.
    pub(super) fn acme_certificate(
        &self,
        server: &Scope<'_>,
        user: &Directive,
    ) -> Option<Shorthand<AcmeCertificate>> {
        let directive = self.require(
            server.get("acme_certificate"),
            user,
            "an `acme_certificate` in this server",
        )?;
        let issuer = self.parse(directive.span, directive.arg(0));
        let mut certificate = AcmeCertificate { issuer, ..AcmeCertificate::default() };
        for arg in &directive.args[1..] {
            match arg.strip_prefix("key=") {
                Some(kind) => {
                    let expected =
                        "ecdsa:256, ecdsa:384, ecdsa:521, rsa:2048, rsa:3072 or rsa:4096";
                    certificate.key_type = self.parse_arg(directive, kind, key_type, expected);
                }
                None => certificate.hosts.0.extend(self.parse(directive.span, arg)),
            }
        }
        if certificate.hosts.is_empty() {
            for name in self.server_names(server, Subsystem::Http) {
                match name {
                    HostPattern::Exact(name) if name == "_" => {}
                    HostPattern::Exact(name) => certificate.hosts.0.extend(name.try_into().ok()),
                    other => {
                        let name = quote(&other.to_string());
                        self.warn(directive, format!("leaves out the server name {name}, because a wildcard or a regex cannot be ordered"));
                    }
                }
            }
        }
        self.require(
            certificate.hosts.first(),
            directive,
            "a host name, here or in `server_name`",
        )?;
        Some(Shorthand(certificate))
    }

    /// Translates one directive inside `acme_issuer`.
    fn issuer_setting(&self, directive: &Directive, issuer: &mut AcmeIssuer) {
        let span = directive.span;
        let args: Vec<_> = directive.args.iter().map(String::as_str).collect();
        match (directive.name.as_str(), &args[..]) {
            ("uri", [url]) => issuer.directory = self.parse(span, url),
            ("contact", [contact]) => issuer.contact.0.extend(self.parse(span, contact)),
            ("accept_terms_of_service", []) => issuer.accept_terms = Some(true),
            ("challenge", ["http" | "http-01"]) => issuer.challenge = Some(AcmeChallenge::Http01),
            ("challenge", ["tls-alpn" | "tls-alpn-01"]) => {
                issuer.challenge = Some(AcmeChallenge::TlsAlpn01)
            }
            ("state_path", ["off"]) => issuer.state_directory = Some(OrFalse(None)),
            ("state_path", [path]) => {
                issuer.state_directory = Some(self.state_directory(directive, path))
            }
            ("profile", [name] | [name, "require"]) => issuer.profile = self.parse(span, name),
            ("ssl_trusted_certificate", [_]) => issuer.ca = self.pem_file(directive),
            ("ssl_verify", [flag @ ("on" | "off")]) => issuer.verify = Some(*flag == "on"),
            ("external_account_key", [_, key]) if key.starts_with("data:") => {
                self.error(directive, "needs the path of a file; move the key into one");
            }
            ("external_account_key", [id, file]) => {
                issuer.external_account_id = Some((*id).to_owned());
                issuer.external_account_key = self.parse(span, &self.relative_to_config(file));
            }
            ("account_key", ["ecdsa" | "ecdsa:256"]) | ("common_name_in_csr", ["off"]) => {}
            ("account_key", [_]) => self.warn(
                directive,
                "has no effect: evenkeel registers an account of its own, with an ECDSA P-256 key",
            ),
            ("common_name_in_csr", ["on"]) => self.warn(
                directive,
                "has no effect: the authority decides whether a certificate has a common name",
            ),
            ("preferred_chain", [_]) => {
                self.warn(directive, "has no effect: clients get the authority's default chain")
            }
            _ => self
                .error(directive, "is not a setting of `acme_issuer`, or has the wrong arguments"),
        }
    }

    /// Resolves a relative `state_path`. nginx's packages, whose prefix is `/etc/nginx`, keep the
    /// state in their cache directory.
    fn state_directory(&self, directive: &Directive, path: &str) -> OrFalse<FilePath> {
        let resolved = self.relative_to_prefix(path);
        let resolved = match resolved.strip_prefix("/etc/nginx/") {
            Some(relative) if !path.starts_with('/') => format!("/var/cache/nginx/{relative}"),
            _ => resolved,
        };
        OrFalse(self.parse(directive.span, &resolved))
    }
}

fn key_type(text: &str) -> Option<AcmeKeyType> {
    Some(match text {
        "ecdsa" | "ecdsa:256" => AcmeKeyType::P256,
        "ecdsa:384" => AcmeKeyType::P384,
        "ecdsa:521" => AcmeKeyType::P521,
        "rsa" | "rsa:2048" => AcmeKeyType::Rsa2048,
        "rsa:3072" => AcmeKeyType::Rsa3072,
        "rsa:4096" => AcmeKeyType::Rsa4096,
        _ => return None,
    })
}
