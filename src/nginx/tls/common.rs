//! The TLS directives that have the same form for clients and for upstreams.

use crate::{
    config::{Bounded, FilePath},
    nginx::{diagnostic::quote, scope::Scope, syntax::Directive, translator::Translator},
};

impl Translator {
    /// Returns the absolute path of the file that the directive `name` gives in `scope`. An empty
    /// argument means no file.
    pub(super) fn file_setting(&self, scope: &Scope<'_>, name: &str) -> Option<FilePath> {
        let directive = scope.get(name)?;
        if directive.arg(0).is_empty() { None } else { self.pem_file(directive) }
    }

    /// Returns the absolute path of the file that `directive` names.
    pub(super) fn pem_file(&self, directive: &Directive) -> Option<FilePath> {
        let path = self.file_argument(directive)?;
        if path.contains('$') {
            self.error(directive, "needs the path of a file, without variables");
            return None;
        }
        self.parse(directive.span, &self.relative_to_config(path))
    }

    /// Returns the first argument of `directive`. It is an error if that names anything but a file.
    pub(super) fn file_argument<'a>(&self, directive: &'a Directive) -> Option<&'a str> {
        let path = directive.arg(0);
        if ["data:", "engine:", "store:"].iter().any(|other| path.starts_with(other)) {
            // The argument is not quoted, because `data:` is followed by the key itself.
            self.error(directive, "needs the path of a file");
            return None;
        }
        Some(path)
    }

    /// Reads the directive `name`, which is `ssl_verify_depth` or its counterpart for upstreams.
    pub(super) fn verify_depth(&self, scope: &Scope<'_>, name: &str) -> Bounded<0, 100> {
        Bounded::clamped(self.number(scope, name).unwrap_or(1))
    }

    /// Reports `ssl_conf_command` directives that evenkeel cannot carry out, which are all but
    /// those for cipher suites and groups.
    ///
    /// A command that only tunes the cryptography causes a warning. Any other may decide who is let
    /// in, and is an error.
    pub(super) fn check_conf_commands(&self, commands: &[&Directive]) {
        for command in commands {
            let value = command.arg(1).to_ascii_lowercase();
            match command.arg(0).to_ascii_lowercase().as_str() {
                // These two exclude neither TLS 1.2 nor TLS 1.3.
                "minprotocol" if value != "tlsv1.3" => {}
                "maxprotocol" if value == "tlsv1.3" || value == "none" => {}
                "minprotocol" | "maxprotocol" | "protocol" => self.error(
                    command,
                    "cannot choose versions of TLS; use `ssl_protocols`, `proxy_ssl_protocols` or `grpc_ssl_protocols`",
                ),
                "options" if value.contains("-sessionticket") => self.error(
                    command,
                    "cannot turn tickets off; use `ssl_session_tickets` or `proxy_ssl_session_reuse`",
                ),
                "ciphersuites" | "cipherstring" => {}
                "curves" | "groups" if command.name == "ssl_conf_command" => {}
                "curves" | "groups" | "ecdhparameters" | "dhparameters" | "signaturealgorithms" => self.warn(
                    command,
                    "has no effect: a peer may use any group and signature algorithm that evenkeel supports, and no other",
                ),
                "options" | "recordpadding" | "numtickets" => self.warn(
                    command,
                    "has no effect: evenkeel does not use OpenSSL, so there is no kernel TLS, record padding or renegotiation, and the number of tickets is fixed",
                ),
                _ => self.error(command, format!(
                    "has the command {}, which may decide who is let in, but evenkeel does not use OpenSSL; use nginx's own directive for that setting",
                    quote(command.arg(0))
                )),
            }
        }
    }
}
