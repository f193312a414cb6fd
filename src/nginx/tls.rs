//! `ssl_*` towards clients, and `proxy_ssl_*` and `grpc_ssl_*` towards upstreams.

use std::collections::HashSet;

use super::{
    listen::Port,
    lowering::Lowering,
    output::{Value, is, table},
    scope::Scope,
    syntax::Directive,
};
use crate::config::ServerName;

impl Lowering {
    /// All servers on a port share one, in which each certificate serves the names that it is made out to.
    pub fn listener_tls(&self, port: &Port<'_>) -> Option<Value> {
        if !port.flags.ssl {
            return None;
        }
        let mut servers = [port.default_server()]
            .into_iter()
            .chain(port.members.iter().map(|member| member.server))
            .filter(|server| !server.is_on("ssl_reject_handshake"))
            .peekable();
        let default = servers.peek().copied().unwrap_or(port.default_server());
        let (mut pairs, mut seen) = (Vec::new(), HashSet::new());
        for server in servers {
            let (certificates, keys) =
                (server.all("ssl_certificate"), server.all("ssl_certificate_key"));
            for (index, certificate) in certificates.iter().enumerate() {
                let key = self.require(
                    keys.get(index),
                    certificate,
                    "an `ssl_certificate_key` beside it",
                );
                let pair = table([
                    ("cert", self.pem_file(certificate)),
                    ("key", key.and_then(|key| self.pem_file(key))),
                ]);
                pairs.extend(seen.insert(pair.to_string()).then_some(pair));
            }
            if self.client_rules(server) != self.client_rules(default) {
                let message = "the servers on this port differ in `ssl_verify_client`, its CA or its depth; give those that verify clients a port of their own";
                self.refuse_at(server.origin_of("ssl_verify_client"), message);
            }
        }
        if pairs.is_empty() {
            self.refuse_at(port.origin, "`listen … ssl` needs `ssl_certificate`");
        }
        let mut tls = if let [Value::Table(only)] = &pairs[..] {
            only.clone()
        } else {
            toml::Table::from_iter([("certificates".to_owned(), pairs.into())])
        };
        tls.extend(
            self.client_rules(default)
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value?))),
        );
        if let Some(protocols) = default.get("ssl_protocols") {
            match ["tlsv1.2", "tlsv1.3"].map(|version| protocols.has_word(version)) {
                [false, false] => self.refuse(protocols, "has neither TLSv1.2 nor TLSv1.3, the only versions that evenkeel speaks"),
                [false, true] => drop(tls.insert("min_version".to_owned(), "1.3".into())),
                [true, true] if protocols.args.len() == 2 => {}
                [true, _] => self.note(protocols, "becomes TLSv1.2 and TLSv1.3: nothing older is spoken, and 1.3 is always offered"),
            }
        }
        tls.extend(
            default.get("ssl_alpn").map(|alpn| ("alpn".to_owned(), alpn.args.clone().into())),
        );
        Some(tls.into())
    }

    fn client_rules(&self, server: &Scope<'_>) -> Vec<(&'static str, Option<Value>)> {
        let Some(verify) = server.get("ssl_verify_client").filter(|verify| verify.arg(0) != "off")
        else {
            return Vec::new();
        };
        let authorities =
            server.get("ssl_client_certificate").or(server.get("ssl_trusted_certificate"));
        if let (Some(_), Some(more)) =
            (server.get("ssl_client_certificate"), server.get("ssl_trusted_certificate"))
        {
            self.note(
                more,
                "has no effect: only the authorities in `ssl_client_certificate` vouch for clients",
            );
        }
        vec![
            (
                "client_ca",
                self.require(authorities, verify, "`ssl_client_certificate`")
                    .and_then(|file| self.pem_file(file)),
            ),
            ("client_auth", (verify.arg(0) == "optional").then(|| "optional".into())),
            ("client_depth", is(self.number(server, "ssl_verify_depth").unwrap_or(1))),
        ]
    }

    /// `module` is `proxy` or `grpc`, and `host` the name in its `_pass`, if that has no variables.
    pub fn upstream_tls(&self, scope: &Scope<'_>, module: &str, host: Option<&str>) -> Value {
        let named = |setting: &str| format!("{module}_ssl_{setting}");
        let (verify, sni) = (scope.is_on(&named("verify")), scope.is_on(&named("server_name")));
        let name = match scope
            .get(&named("name"))
            .filter(|name| (verify || sni) && name.arg(0) != "$proxy_host")
        {
            Some(name) => self.require(
                Some(name.arg(0)).filter(|name| !name.contains('$')),
                name,
                "a fixed name, or `$proxy_host`",
            ),
            None => host.filter(|_| verify || sni),
        };
        let name = name
            .map(|name| name.split(':').next().unwrap_or_default())
            .filter(|name| ServerName::try_from((*name).to_owned()).is_ok());
        let file = |setting| scope.get(&named(setting)).and_then(|file| self.pem_file(file));
        if let Some(verify) = scope.get(&named("verify")).filter(|_| verify) {
            self.require(
                file("trusted_certificate"),
                verify,
                &format!("`{}`", named("trusted_certificate")),
            );
        }
        table([
            ("verify", (!verify).then_some(false.into())),
            ("ca", file("trusted_certificate").filter(|_| verify)),
            ("server_name", name.map(Value::from)),
            ("sni", (!sni).then_some(false.into())),
            ("resume", scope.is_off(&named("session_reuse")).then_some(false.into())),
            ("cert", file("certificate")),
            ("key", file("certificate_key")),
        ])
    }

    fn pem_file(&self, directive: &Directive) -> Option<Value> {
        let path = directive.arg(0);
        let is_file = !path.contains('$')
            && !["data:", "engine:", "store:"].iter().any(|prefix| path.starts_with(prefix));
        self.require(is_file.then(|| self.beside_config(path).into()), directive, "the path of a file, with no variables; list each certificate, and the right one is chosen by its names")
    }
}
