//! Checks each `[acme.NAME]`, and the certificates that are ordered from it.

use super::Validator;
use crate::config::{KeyPath, TlsBlock};

impl Validator<'_> {
    pub(super) fn acme_issuers(&mut self) {
        for (name, issuer) in &self.config.acme_issuers {
            let path = KeyPath::of("acme").key(name.as_str());
            if !cfg!(feature = "acme") {
                self.reject(
                    path.clone(),
                    "this build has no ACME; build it with the feature `acme`",
                );
            }
            if issuer.accept_terms.is_none() {
                self.reject(
                    path.clone(),
                    "an ACME account needs `accept_terms`; \
                     read the authority's terms of service, and set it to `true` if you agree",
                );
            }
            if issuer.external_account_id.is_some() != issuer.external_account_key.is_some() {
                self.reject(
                    path.clone(),
                    "an external account binding needs both `external_account_id` \
                     and `external_account_key`",
                );
            }
            if issuer.ca.is_some() && issuer.verify == Some(false) {
                self.reject(
                    path.key("ca"),
                    "`ca` has no effect with `verify = false`; remove one of the two",
                );
            }
        }
    }

    pub(super) fn acme_certificate(&mut self, block: &TlsBlock<'_>) {
        let Some(certificate) = &block.settings.acme else { return };
        if block.settings.rejects_handshakes() {
            return;
        }
        let path = block.path.key("acme");
        if self.config.acme_issuer(certificate).is_none() {
            let message = match &certificate.issuer {
                Some(name) => {
                    format!("no issuer is named `{name}`; define it in an `[acme.NAME]` table")
                }
                None if self.config.acme_issuers.is_empty() => {
                    "`acme` needs an issuer; add an `[acme.NAME]` table with `accept_terms`"
                        .to_owned()
                }
                None => {
                    "there are several `[acme.NAME]` tables; choose one with `issuer`".to_owned()
                }
            };
            self.reject(path.clone(), message);
        }
        if certificate.hosts.is_empty() {
            let message = match block.site {
                None => "`acme` needs `hosts`: the names that the certificate is for",
                Some(_) => {
                    "`acme` applies to a site that has no exact `host`, and a wildcard cannot be \
                     ordered; set `acme.hosts`, or give that site `tls.cert` or `tls.reject_handshake`"
                }
            };
            self.reject(path, message);
        } else if certificate.hosts.len() > MAX_HOSTS {
            let message =
                format!("a certificate can have at most {MAX_HOSTS} hosts; split them among sites");
            self.reject(path, message);
        }
    }
}

/// The most names that Let's Encrypt puts into one certificate.
const MAX_HOSTS: usize = 100;
