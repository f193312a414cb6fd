//! Checks the `tls` tables of listeners, sites, pools and health checks.

use std::collections::HashSet;

use super::{Validator, pools::has_unix_upstream};
use crate::config::{
    ClientAuth, ClientErrors, KeyPath, Listener, ListenerTls, Pool, Protocol, TlsBlock, TlsSetting,
    TlsVersion,
};

impl Validator<'_> {
    pub(super) fn tls_blocks(&mut self, path: &KeyPath, listener: &Listener) {
        if listener.tls.is_none()
            && let Some(index) = listener.sites.iter().position(|site| site.tls.is_some())
        {
            self.reject(
                path.key("site").index(index).key("tls"),
                "a site's `tls` needs a listener that terminates TLS; add `tls = {}` to the listener",
            );
        }
        // The sites that have no table of their own share the listener's, which is checked once.
        let mut checked = HashSet::new();
        let blocks = listener.tls_blocks(path);
        let any_verifies = blocks.iter().any(|block| block.settings.verifies_clients());
        for block in blocks {
            self.acme_certificate(&block);
            if checked.insert(block.path.clone()) {
                self.server_certificates(&block, listener.protocol);
                self.client_verification(&block.path, &block.settings, listener.protocol);
                // The listener may hold these keys for those of its sites that verify clients.
                match block.site.and_then(|site| site.tls.as_deref()) {
                    _ if block.settings.verifies_clients() => {}
                    Some(own) => self.no_client_keys(&block.path, own),
                    None if any_verifies && block.settings.client_auth.is_none() => {}
                    None => self.no_client_keys(&block.path, &block.settings),
                }
                self.handshake_settings(&block.path, &block.settings, listener);
            }
        }
    }

    fn server_certificates(&mut self, block: &TlsBlock<'_>, protocol: Protocol) {
        let TlsBlock { path, settings: tls, .. } = block;
        let needs_certificate = !tls.has_certificate() && !tls.rejects_handshakes();
        if needs_certificate || (tls.cert.is_none() && tls.key.is_some()) {
            let message = match block.site {
                Some(site) if site.tls.is_none() => {
                    "`tls` needs `cert`, a PEM file with the certificate chain, \
                     unless every site has a `tls` of its own"
                }
                _ => "`tls` needs `cert`: a PEM file with the certificate chain",
            };
            self.reject(path.clone(), message);
        }
        if tls.cert.is_none() && tls.ocsp_response.is_some() {
            self.reject(
                path.key("ocsp_response"),
                "`ocsp_response` needs `cert`; in a list of `certificates`, each has its own",
            );
        }
        for (index, certificate) in tls.dynamic_certificates.iter().enumerate() {
            let path = path.key("dynamic_certificates").index(index);
            for template in certificate.templates() {
                self.template(&path, template, &[protocol]);
            }
        }
    }

    fn client_verification(&mut self, path: &KeyPath, tls: &ListenerTls, protocol: Protocol) {
        if tls.client_errors == Some(ClientErrors::Http) && protocol != Protocol::Http {
            self.reject(
                path.key("client_errors"),
                "`client_errors = \"http\"` needs protocol `http`; remove it",
            );
        }
    }

    /// Refuses the keys for client certificates in a table that has no CA to verify them against.
    fn no_client_keys(&mut self, path: &KeyPath, tls: &ListenerTls) {
        if tls.client_auth == Some(ClientAuth::Off) {
            return;
        }
        for (key, is_set) in [
            ("client_auth", tls.client_auth.is_some()),
            ("client_crl", tls.client_crl.is_some()),
            ("client_depth", tls.client_depth.is_some()),
            ("client_errors", tls.client_errors.is_some()),
            ("client_partial_chain", tls.client_partial_chain.is_some()),
            ("client_strict", tls.client_strict.is_some()),
        ] {
            if is_set {
                let message = format!(
                    "`{key}` needs `client_ca`: a PEM file with the CAs of client certificates"
                );
                self.reject(path.key(key), message);
            }
        }
    }

    fn handshake_settings(&mut self, path: &KeyPath, tls: &ListenerTls, listener: &Listener) {
        self.tls_versions(path, tls.min_version, tls.max_version);
        self.not_empty(path, "ciphers", tls.ciphers.as_deref());
        self.not_empty(path, "groups", tls.groups.as_deref());
        self.not_empty(path, "session_ticket_keys", tls.session_ticket_keys.as_deref());
        let Some(alpn) = &tls.alpn else { return };
        let spoken = listener.alpn_protocols();
        let is_spoken = |name: &[u8]| spoken.iter().any(|own| own.as_bytes() == name);
        if listener.protocol != Protocol::Tcp && !alpn.iter().all(|name| is_spoken(&name.0)) {
            let message = format!(
                "`alpn` has a protocol that this listener does not speak; it speaks {}",
                spoken.join(", ")
            );
            self.reject(path.key("alpn"), message);
        }
    }

    /// Checks the `tls` of a pool or of its health check.
    pub(super) fn upstream_tls(
        &mut self,
        path: &KeyPath,
        setting: Option<&TlsSetting>,
        pool: &Pool,
    ) {
        let Some(tls) = setting.and_then(TlsSetting::settings) else { return };
        if tls.key.is_some() && tls.cert.is_none() {
            self.reject(
                path.key("key"),
                "`key` needs `cert`: a PEM file with the client certificate",
            );
        }
        for (key, is_set) in
            [("ca", tls.ca.is_some()), ("crl", tls.crl.is_some()), ("depth", tls.depth.is_some())]
        {
            if is_set && !tls.verify {
                let message =
                    format!("`{key}` has no effect with `verify = false`; remove one of the two");
                self.reject(path.key(key), message);
            }
        }
        self.tls_versions(path, tls.min_version, tls.max_version);
        self.not_empty(path, "ciphers", tls.ciphers.as_deref());
        if has_unix_upstream(pool) && tls.verify && tls.server_name.is_none() {
            self.reject(
                path.key("server_name"),
                "an upstream is a Unix socket, which has no name to verify; set `tls.server_name`",
            );
        }
    }

    fn tls_versions(&mut self, path: &KeyPath, min: Option<TlsVersion>, max: Option<TlsVersion>) {
        if TlsVersion::is_empty_range(min, max) {
            self.reject(
                path.key("max_version"),
                "`max_version` is below `min_version`, so no TLS version is left; change one of them",
            );
        }
    }

    fn not_empty<T>(&mut self, path: &KeyPath, key: &str, list: Option<&[T]>) {
        if list.is_some_and(<[T]>::is_empty) {
            let message = format!("`{key}` is empty; to use the default, remove it");
            self.reject(path.key(key), message);
        }
    }
}
