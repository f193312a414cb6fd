//! Translates `listen … quic`. Such a port has servers of its own, as in nginx, and so becomes a
//! listener that serves only HTTP/3.

use crate::{
    config::{Http3, Listener, OrFalse, Shorthand},
    nginx::{
        listen::Port,
        origin::{Located, set},
        translator::Translator,
    },
};

impl Translator {
    /// Returns whether `port` is for QUIC, and its default server has `http3 off`. nginx completes
    /// no handshake there.
    pub(super) fn has_http3_off(&self, port: &Port<'_>) -> bool {
        let is_off = port.options.udp && port.default_server().is_off("http3");
        if is_off {
            let message = format!(
                "nothing listens on UDP {}, because its default server has `http3 off`",
                port.listen
            );
            self.warn_at(port.span, message);
        }
        is_off
    }

    /// Sets `http3` if `port` is for QUIC.
    pub(super) fn http3(&self, port: &Port<'_>, listener: &mut Located<Listener>) {
        if !port.options.udp {
            return self.warn_of_early_data_over_tcp(port);
        }
        let server = port.default_server();
        let http3 = Http3 {
            // nginx leaves `Alt-Svc` to `add_header`.
            alt_svc: Some(false),
            always_retry: server.is_on("quic_retry"),
            // A server that has not asked for early data must get none.
            early_data: port.bindings.iter().all(|binding| binding.server.is_on("ssl_early_data")),
            only: true,
            receive_buffer: listener.value.receive_buffer.take(),
            send_buffer: listener.value.send_buffer.take(),
            ..Http3::default()
        };
        set!(listener.http3 = Some(OrFalse(Some(Shorthand(http3)))), port.span);
        self.warn_of_port_settings(port, &["http3_max_concurrent_streams", "quic_retry"]);
        for binding in &port.bindings {
            let server = binding.server;
            if server.is_off("http3") {
                let message = format!(
                    "`http3 off` cannot exclude one server from {}; remove that server's `listen … quic`",
                    port.listen
                );
                self.error_at(server.span_of("http3"), message);
            }
            if server.is_on("ssl_early_data") && !http3.early_data {
                let message = format!(
                    "`ssl_early_data` has no effect on UDP {}, unless every server there has it",
                    port.listen
                );
                self.warn_at(server.span_of("ssl_early_data"), message);
            }
        }
    }

    fn warn_of_early_data_over_tcp(&self, port: &Port<'_>) {
        for server in port.bindings.iter().map(|binding| binding.server) {
            let has_quic = server.own("listen").iter().any(|listen| listen.has_arg("quic"));
            if port.options.ssl && server.is_on("ssl_early_data") && !has_quic {
                self.warn_at(
                    server.span_of("ssl_early_data"),
                    "`ssl_early_data` works only over HTTP/3: over TCP, a client sends its request after the handshake",
                );
            }
        }
    }
}
