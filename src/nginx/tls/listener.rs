//! Builds the `tls` tables of a listener and its sites from the `ssl_*` directives of each server.

use crate::{
    config::{AlpnName, ClientAuth, ClientErrors, ListenerTls, Size},
    nginx::{
        listen::{Binding, Port},
        scope::{Scope, Subsystem},
        translator::Translator,
    },
};

/// The TLS settings of the servers on one port.
#[derive(Default)]
pub struct PortTls {
    /// The listener's table. It is empty if the servers differ, and `None` if the port has no TLS.
    pub listener: Option<ListenerTls>,
    /// The table of each of the port's bindings. There are none if the servers all agree.
    by_binding: Vec<ListenerTls>,
}

impl PortTls {
    /// Returns the table for the site of the binding at `index`, if it needs one.
    pub fn of_site(&self, index: usize) -> Option<Box<ListenerTls>> {
        self.by_binding.get(index).cloned().map(Box::new)
    }
}

impl Translator {
    pub fn port_tls(&self, port: &Port<'_>, subsystem: Subsystem) -> PortTls {
        if !port.options.ssl {
            return PortTls::default();
        }
        let mut servers = port.bindings.iter().map(|binding| binding.server);
        let first_certified = servers.find(|server| has_handshake_settings(server));
        if first_certified.is_none() {
            let message = format!(
                "no \"ssl_certificate\" is defined for the \"listen ... ssl\" directive; add one to a server on {}",
                port.listen
            );
            self.error_at(port.span, message);
        }
        let has_http2 = port.allows_http2();
        let translate = |binding: &Binding<'_>| {
            let default = port.default_server_for(binding);
            // A server without a certificate leaves the handshake to the default server.
            let handshaking =
                [binding.server, default].into_iter().find(|server| has_handshake_settings(server));
            let handshaking = handshaking.or(first_certified).unwrap_or(default);
            let mut tls = self.handshake_settings(handshaking, subsystem);
            self.client_verification(binding.server, subsystem, &mut tls);
            self.session_resumption(handshaking, default, &mut tls);
            // Early data needs the session cache here, whereas nginx can use tickets for it.
            let has_early_data = port.options.udp && binding.server.is_on("ssl_early_data");
            if has_early_data && tls.session_tickets.is_none() {
                tls.session_cache.take_if(|size| size.get() == 0);
            }
            if has_http2 && !port.options.http2 && !binding.server.is_on("http2") {
                tls.alpn = Some(["http/1.1", "http/1.0"].map(|name| AlpnName(name.into())).into());
            }
            tls
        };
        let mut by_binding: Vec<_> = port.bindings.iter().map(translate).collect();
        if by_binding.iter().all(|tls| *tls == by_binding[0]) {
            return PortTls { listener: by_binding.pop(), by_binding: Vec::new() };
        }
        PortTls { listener: Some(ListenerTls::default()), by_binding }
    }

    /// Returns a table with all but the settings for client certificates and for resumption.
    fn handshake_settings(&self, server: &Scope<'_>, subsystem: Subsystem) -> ListenerTls {
        if server.is_on("ssl_reject_handshake") {
            return ListenerTls { reject_handshake: Some(true), ..ListenerTls::default() };
        }
        self.check_conf_commands(server.all("ssl_conf_command"));
        let versions = self.versions(server, "ssl_protocols");
        let ciphers = self.cipher_suites(server, "ssl");
        let prefers_own = server.is_on("ssl_prefer_server_ciphers");
        let record_size = self.size(server, "ssl_buffer_size", MAX_RECORD_SIZE);
        let alpn = server
            .get("ssl_alpn")
            .map(|alpn| alpn.args.iter().filter_map(|name| self.parse(alpn.span, name)).collect());
        ListenerTls {
            passphrase_file: self.file_setting(server, "ssl_password_file"),
            min_version: versions.min(),
            max_version: versions.max(),
            ciphers,
            prefer_server_ciphers: prefers_own.then_some(true),
            groups: self.groups(server),
            record_size: (record_size < MAX_RECORD_SIZE).then(|| Size::clamped(record_size)),
            alpn,
            ..self.certificates(server, subsystem)
        }
    }

    /// Adds a server's settings for client certificates (mTLS), if it asks for any.
    fn client_verification(&self, server: &Scope<'_>, subsystem: Subsystem, tls: &mut ListenerTls) {
        let Some(verify) = server.get_unless_off("ssl_verify_client") else { return };
        tls.client_auth = match verify.arg(0) {
            "optional" => Some(ClientAuth::Optional),
            "optional_no_ca" => Some(ClientAuth::OptionalNoCa),
            _ => None,
        };
        tls.client_ca = self.file_setting(server, "ssl_client_certificate");
        tls.client_trusted_ca = self.file_setting(server, "ssl_trusted_certificate");
        tls.client_crl = self.file_setting(server, "ssl_crl");
        tls.client_depth = Some(self.verify_depth(server, "ssl_verify_depth"));
        tls.client_partial_chain = Some(false);
        tls.client_strict = Some(false);
        if subsystem == Subsystem::Http {
            tls.client_errors = Some(ClientErrors::Http);
        }
        if tls.verifies_clients() {
            return;
        }
        // nginx loads no TLS settings for a server without a certificate, so it does not report a
        // missing CA there.
        if subsystem == Subsystem::Http && !has_handshake_settings(server) {
            tls.client_auth.get_or_insert(ClientAuth::Required);
            self.warn(
                verify,
                "has no CA, so no client certificate is accepted; add `ssl_client_certificate`",
            );
        } else {
            self.require::<()>(None, verify, "a CA; add `ssl_client_certificate`");
        }
    }
}

fn has_handshake_settings(server: &Scope<'_>) -> bool {
    server.get("ssl_certificate").is_some() || server.is_on("ssl_reject_handshake")
}

/// The most data that a TLS record can hold, which is also the default of `ssl_buffer_size`.
const MAX_RECORD_SIZE: u64 = 16 << 10;
