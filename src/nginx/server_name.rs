//! Translates `server_name` into host patterns.

use super::{
    diagnostic::quote,
    regex::{self, Case},
    scope::{Scope, Subsystem},
    syntax::Directive,
    translator::Translator,
};
use crate::config::HostPattern;

/// Returns the first name of `server`, in the form that nginx gives to `$server_name`.
pub fn primary_name(server: &Scope<'_>) -> String {
    let first = server.own("server_name").first();
    let name = first.map_or("", |directive| directive.arg(0).trim_start_matches('.'));
    if name.starts_with('~') { name.to_owned() } else { name.to_ascii_lowercase() }
}

impl Translator {
    /// Returns the host patterns of `server`. A name that no request can have is left out.
    ///
    /// A server without `server_name` has the empty name, as in nginx.
    pub fn server_names(&self, server: &Scope<'_>, subsystem: Subsystem) -> Vec<HostPattern> {
        if !server.has_own("server_name") {
            return vec![HostPattern::Exact(String::new())];
        }
        let mut patterns = Vec::new();
        for directive in server.own("server_name") {
            for arg in &directive.args {
                let name = match arg.as_str() {
                    "$hostname" => {
                        rustix::system::uname().nodename().to_string_lossy().into_owned()
                    }
                    name => name.to_owned(),
                };
                patterns.extend(self.host_patterns(directive, &name, subsystem));
            }
        }
        patterns
    }

    /// Translates one name. It gives two patterns for `.example.com`, and none if the name is
    /// invalid.
    fn host_patterns(
        &self,
        directive: &Directive,
        name: &str,
        subsystem: Subsystem,
    ) -> Vec<HostPattern> {
        if let Some(pcre) = name.strip_prefix('~') {
            let regex = self.regex(directive, subsystem, Case::Insensitive, pcre);
            return Vec::from_iter(regex.map(HostPattern::Regex));
        }
        if name.contains('$') {
            self.warn(directive, "has a name with a variable, which matches no request, as in nginx; only `$hostname` is expanded");
            return Vec::new();
        }
        if let Some(domain) = name.strip_prefix('.') {
            let names = [domain, &format!("*.{domain}")];
            return names.iter().filter_map(|name| self.parse(directive.span, name)).collect();
        }
        // nginx drops the trailing dot of a request's host, but not that of a server name, so such
        // a name never matches.
        let has_trailing_dot = name.ends_with('.');
        if !has_trailing_dot {
            if let Ok(pattern) = HostPattern::try_from(name.to_owned()) {
                return vec![pattern];
            }
            // A request can name a host that is not a valid DNS name, such as `10.0.1`.
            if name.trim_matches('*').chars().all(is_allowed_in_host) {
                let regex = self.parse(directive.span, &regex::for_host_name(name));
                return Vec::from_iter(regex.map(HostPattern::Regex));
            }
        }
        // A name without letters or digits, such as `!@#`, is a customary way to match nothing.
        if has_trailing_dot || name.contains(char::is_alphanumeric) {
            let message = format!(
                "server name {} is ignored, because no host can have it; separate names by spaces, \
                 leave out any port or trailing dot, and write an internationalised name in its `xn--` form",
                quote(name)
            );
            self.warn_at(directive.span, message);
        }
        Vec::new()
    }
}

/// Returns whether `pattern` is the empty name, which matches a request that names no host.
pub fn is_empty_name(pattern: &HostPattern) -> bool {
    matches!(pattern, HostPattern::Exact(name) if name.is_empty())
}

fn is_allowed_in_host(character: char) -> bool {
    character.is_ascii_alphanumeric() || ".-_~".contains(character)
}
