//! Maps OpenSSL's lists of cipher suites and groups onto those that rustls has.

use crate::{
    config::{CipherSuite, NamedGroup, TlsVersion},
    nginx::{scope::Scope, syntax::Directive, translator::Translator},
};

impl Translator {
    /// Returns the suites that the directives of `module` allow, or `None` if they set none.
    /// `module` is `ssl`, or a prefix such as `proxy_ssl`.
    pub(super) fn cipher_suites(
        &self,
        scope: &Scope<'_>,
        module: &str,
    ) -> Option<Vec<CipherSuite>> {
        let commands = scope.all(&format!("{module}_conf_command"));
        let mut suites = Vec::new();
        if let Some((directive, list)) = conf_command(commands, &["ciphersuites"]) {
            let named =
                list.split(':').filter_map(|name| CipherSuite::try_from(name.to_owned()).ok());
            suites.extend(named.filter(|suite| suite.version() == TlsVersion::Tls13));
            if suites.is_empty() {
                self.warn(directive, "leaves no suite of TLS 1.3 that evenkeel supports, so all of those are allowed");
            }
        }
        let own =
            scope.get(&format!("{module}_ciphers")).map(|directive| (directive, directive.arg(0)));
        if let Some((directive, string)) = conf_command(commands, &["cipherstring"]).or(own) {
            let selected = evaluate(string);
            if selected.is_empty() {
                self.warn(directive, "leaves no cipher suite that evenkeel supports, so all of those are allowed: a TLS 1.2 peer needs ECDHE with AES-GCM or ChaCha20");
            }
            suites.extend(selected);
        }
        if suites.is_empty() { None } else { Some(suites) }
    }

    /// Returns the groups that `ssl_ecdh_curve` allows, or `None` for the default ones.
    pub(super) fn groups(&self, server: &Scope<'_>) -> Option<Vec<NamedGroup>> {
        let own = server.get("ssl_ecdh_curve").map(|directive| (directive, directive.arg(0)));
        let (directive, list) =
            conf_command(server.all("ssl_conf_command"), &["groups", "curves"]).or(own)?;
        // OpenSSL 3.5 separates tuples by `/`, and has the prefixes `?`, `*` and `-`.
        let mut groups = Vec::new();
        for item in list.split([':', '/']).map(|item| item.trim_start_matches(['?', '*'])) {
            let find = |name: &str| NamedGroup::try_from(name.to_owned()).ok();
            match item.strip_prefix('-') {
                Some(name) => groups.retain(|&group| Some(group) != find(name)),
                None if item == "auto" => return None,
                None if item == "DEFAULT" => groups.extend(NamedGroup::DEFAULT),
                None => groups.extend(find(item)),
            }
        }
        if groups.is_empty() {
            self.warn(directive, "leaves no group that evenkeel supports, so a client may use X25519MLKEM768, X25519, P-256, P-384 or P-521");
            return None;
        }
        Some(groups)
    }
}

/// Returns the last of `commands` that has one of `names`, with its value.
fn conf_command<'a>(
    commands: &[&'a Directive],
    names: &[&str],
) -> Option<(&'a Directive, &'a str)> {
    let has_name = |command: &&&Directive| names.contains(&&*command.arg(0).to_ascii_lowercase());
    commands.iter().rfind(has_name).map(|&command| (command, command.arg(1)))
}

/// Returns the TLS 1.2 suites that an OpenSSL cipher string selects, in its order. The manual page
/// `openssl-ciphers` has the rules.
fn evaluate(string: &str) -> Vec<CipherSuite> {
    let all = CipherSuite::ALL.into_iter();
    let mut available: Vec<_> = all.filter(|suite| suite.version() == TlsVersion::Tls12).collect();
    let mut selected: Vec<CipherSuite> = Vec::new();
    for rule in string.split([':', ',', ' ', ';']) {
        let operator = rule.chars().next().filter(|first| "!-+".contains(*first));
        let keywords = &rule[operator.map_or(0, char::len_utf8)..];
        let matches =
            |suite: &CipherSuite| keywords.split('+').all(|word| has_keyword(*suite, word));
        match operator {
            None if rule == "@STRENGTH" => {
                selected.sort_by_key(|suite| has_keyword(*suite, "AES128"))
            }
            None => {
                let added =
                    available.iter().filter(|suite| matches(suite) && !selected.contains(suite));
                selected.extend(added.copied().collect::<Vec<_>>());
            }
            // This moves the suites to the end.
            Some('+') => selected.sort_by_key(matches),
            Some(removal) => {
                selected.retain(|suite| !matches(suite));
                if removal == '!' {
                    available.retain(|suite| !matches(suite));
                }
            }
        }
    }
    selected
}

/// Returns whether a keyword or a suite's name stands for `suite`. Those for a MAC, such as
/// `SHA256`, match no AEAD suite, and `RSA` means the RSA key exchange.
fn has_keyword(suite: CipherSuite, keyword: &str) -> bool {
    let has = |part| suite.openssl_name.contains(part);
    match keyword {
        "ALL" | "DEFAULT" | "HIGH" | "TLSv1.2" | "PROFILE=SYSTEM" | "ECDH" | "ECDHE" | "EECDH"
        | "kECDHE" | "kEECDH" => true,
        "aRSA" => has("-RSA-"),
        "aECDSA" | "ECDSA" => has("-ECDSA-"),
        "AES" | "AESGCM" | "FIPS" => has("-AES"),
        "AES128" | "AES256" | "CHACHA20" => has(keyword),
        _ => keyword == suite.openssl_name || keyword == suite.iana_name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cipher_string_adds_removes_and_reorders_as_in_openssl() {
        for (string, expected) in [
            (
                "HIGH:!aNULL:!MD5",
                "ECDSA-AES256 RSA-AES256 ECDSA-CHACHA20 RSA-CHACHA20 ECDSA-AES128 RSA-AES128",
            ),
            ("EECDH+AES128:EECDH+aRSA", "ECDSA-AES128 RSA-AES128 RSA-AES256 RSA-CHACHA20"),
            ("aRSA:+AES256", "RSA-CHACHA20 RSA-AES128 RSA-AES256"),
            ("aRSA:-AES:AES128+aRSA", "RSA-CHACHA20 RSA-AES128"),
            ("!AES:aRSA:AES128", "RSA-CHACHA20"),
            (
                "ECDHE-RSA-AES128-GCM-SHA256 ECDHE-RSA-AES256-GCM-SHA384,@STRENGTH",
                "RSA-AES256 RSA-AES128",
            ),
            ("RSA:AES256-SHA:ECDHE+SHA256:DHE:@SECLEVEL=1:é", ""),
        ] {
            let short = |suite: CipherSuite| {
                suite.openssl_name.split('-').collect::<Vec<_>>()[1..3].join("-")
            };
            assert_eq!(
                evaluate(string).into_iter().map(short).collect::<Vec<_>>().join(" "),
                expected,
                "{string}"
            );
        }
    }
}
