//! Translates strings with nginx's variables into templates.
//!
//! `root` and `alias` are resolved here too. They may contain variables, and `$document_root` in
//! turn expands to them.

use super::builtin::{self};
use crate::{
    config::{CipherSuite, Map, OrderedMap, Step, Template, UnreservedBuiltin},
    nginx::{
        diagnostic::{Span, quote},
        location_match::LocationMatch,
        regex,
        scope::{Scope, Subsystem},
        server_name::primary_name,
        syntax::Directive,
        template::{Segment, TemplateContext, append, escape_dollars, segments},
        translator::Translator,
    },
};

/// The `root` or `alias` that is in effect in a block.
pub struct DocumentRoot<'a> {
    pub template: String,
    /// For an `alias`, the location whose path it replaces. `None` for a `root`.
    pub alias_for: Option<LocationMatch<'a>>,
}

impl Translator {
    /// Translates `text`, which is part of `directive`. An unknown variable is an error.
    pub fn template(
        &self,
        directive: &Directive,
        text: &str,
        context: TemplateContext<'_>,
    ) -> Template {
        self.parse_template(directive.span, &self.template_text(directive, text, context))
    }

    /// Parses the text of a template. If that fails, this records an error at `span`.
    pub fn parse_template(&self, span: Span, text: &str) -> Template {
        self.accept(span, Template::parse(text)).unwrap_or_default()
    }

    /// Like [`Self::template`], but returns the template's text, which can be joined with more.
    pub fn template_text(
        &self,
        directive: &Directive,
        text: &str,
        context: TemplateContext<'_>,
    ) -> String {
        let mut template = String::new();
        for segment in segments(text) {
            match segment {
                Segment::Text(text) => append(&mut template, text),
                Segment::Variable(name) => match self.variable(&name, directive.span, context) {
                    Some(variable) => append(&mut template, &variable),
                    None => self.unknown_variable(directive, &name),
                },
            }
        }
        template
    }

    /// Like [`Self::template_text`], but for a file or a directory. A relative path starts at
    /// nginx's prefix.
    pub fn path_template(
        &self,
        directive: &Directive,
        text: &str,
        context: TemplateContext<'_>,
    ) -> String {
        let template = self.template_text(directive, text, context);
        if text.starts_with(['/', '$']) {
            template
        } else {
            escape_dollars(&self.relative_to_prefix("")) + &template
        }
    }

    /// Translates a `set` directive into a step.
    pub fn set_step(&self, set: &Directive, context: TemplateContext<'_>) -> Step {
        let value = self.template(set, set.arg(1), context);
        let name = set.arg(0).to_ascii_lowercase();
        if context.subsystem == Subsystem::Http && (name == "$args" || name == "$query_string") {
            return Step { query: Some(value), ..Step::default() };
        }
        if !name.starts_with('$') {
            self.error(set, "has an invalid variable name; begin the name with `$`");
        }
        let translated_name = self.variables.borrow().translated_name(context.subsystem, &name);
        let assignment =
            translated_name.and_then(|name| self.parse(set.span, &name)).map(|name| (name, value));
        Step { set: OrderedMap(Vec::from_iter(assignment)), ..Step::default() }
    }

    /// Returns a step that stores the block's document root or server name in variables, if any
    /// `map` or limit zone reads them. Those are defined outside the servers, but nginx evaluates
    /// them for the block that serves the request.
    pub fn block_variables_step(&self, context: TemplateContext<'_>) -> Option<Step> {
        let variables = match context.subsystem {
            Subsystem::Stream if self.variables.borrow().is_server_name_read_at_top => {
                vec![(SERVER_NAME, escape_dollars(&primary_name(context.scope)))]
            }
            Subsystem::Http if self.variables.borrow().is_root_read_by_map => {
                let owner = context.scope.nearest_with(&["root", "alias"]);
                let has_alias = owner.is_some_and(|owner| owner.has_own("alias"));
                let file = if has_alias { self.request_filename(context)? } else { String::new() };
                let root = self.document_root(context)?.template;
                vec![(DOCUMENT_ROOT, root), (ALIAS_FILE, file)]
            }
            _ => return None,
        };
        let span = context.scope.span();
        let mut step = Step::default();
        for (name, value) in variables {
            step.set.0.push((self.parse(span, name)?, self.parse_template(span, &value)));
        }
        Some(step)
    }

    /// Translates the `root` or `alias` that is in effect. Returns `None`, and records an error, if
    /// it refers to itself.
    pub fn document_root<'a>(&self, context: TemplateContext<'a>) -> Option<DocumentRoot<'a>> {
        let Some(owner) = context.scope.nearest_with(&["root", "alias"]) else {
            let template = escape_dollars(&self.relative_to_prefix("html"));
            return Some(DocumentRoot { template, alias_for: None });
        };
        let directive = owner.own("alias").last().or(owner.own("root").last())?;
        let mut path = directive.arg(0);
        let circular = ["document_root", "realpath_root", "request_filename"]
            .into_iter()
            .find(|name| path.contains('$') && path.to_ascii_lowercase().contains(name));
        if let Some(name) = circular {
            self.error(
                directive,
                format!("cannot use \"${name}\", which depends on this directive"),
            );
            return None;
        }
        let alias_for =
            if directive.name == "alias" { LocationMatch::of(owner.block) } else { None };
        if alias_for.is_none() && path != "/" {
            path = path.trim_end_matches('/');
        }
        Some(DocumentRoot { template: self.path_template(directive, path, context), alias_for })
    }

    /// Returns the template for `$request_filename`.
    fn request_filename(&self, context: TemplateContext<'_>) -> Option<String> {
        let DocumentRoot { mut template, alias_for } = self.document_root(context)?;
        match alias_for {
            None => append(&mut template, "$path"),
            // In a regex location, the `alias` is the whole file name. Elsewhere, it replaces the
            // location's path.
            Some(location) => {
                if let Some(prefix) = location.path() {
                    let regex = format!("^{}(.*)", regex::escape(prefix));
                    let rest = self.capture_variable("rest", context.scope.span(), "$path", &regex);
                    append(&mut template, &rest);
                }
            }
        }
        Some(template)
    }

    fn unknown_variable(&self, directive: &Directive, name: &str) {
        let message = if name.is_empty() {
            "invalid variable name: a `$` must be followed by a name".to_owned()
        } else {
            format!(
                "unknown {} variable: evenkeel has no such built-in variable; correct the name, or define it with `set` or `map`",
                quote(name)
            )
        };
        self.error_in(directive, message);
    }

    /// Returns the template for the variable `name`, or `None` if there is no such variable.
    fn variable(&self, name: &str, span: Span, context: TemplateContext<'_>) -> Option<String> {
        if let [b'1'..=b'9'] = name.as_bytes() {
            return Some(format!("${name}"));
        }
        let translated_name = self.variables.borrow().translated_name(context.subsystem, name);
        let Some(translated_name) = translated_name else {
            return self.builtin_variable(name, span, context);
        };

        // Until `set` has run, a built-in variable of the same name keeps its value.
        let is_only_set = self.variables.borrow().is_only_set(context.subsystem, name);
        if is_only_set && let Some(builtin) = self.builtin_variable(name, span, context) {
            // These differ from block to block, so no single default would do.
            if name.starts_with("proxy_") || name == "limit_rate" || source_of(name).is_some() {
                return Some(self.fallback_variable(&translated_name, span, &builtin));
            }
            self.define_variable(&translated_name, span, || Map {
                default: self.parse_template(span, &builtin),
                cache: Some(false),
                ..Map::default()
            });
        }
        Some(format!("${translated_name}"))
    }

    /// Returns the template for the built-in variable `name`, or `None` if there is no such
    /// variable.
    fn builtin_variable(
        &self,
        name: &str,
        span: Span,
        context: TemplateContext<'_>,
    ) -> Option<String> {
        let missing = if context.is_log { "-" } else { "" };
        let map = |from, values: &[(&str, &str)], default| {
            self.mapped_variable(name, span, from, values, default)
        };
        // Only a `map` or a limit zone is translated in the scope of `http` or `stream` itself.
        let is_at_top = context.scope.parent.is_none();
        if is_at_top && context.subsystem == Subsystem::Http {
            self.check_is_known_at_top(name, span, context.scope);
        }
        Some(match (name, context.subsystem) {
            ("ssl_session_reused", _) => map("$tls_resumed", &[("1", "r"), ("0", ".")], ""),
            ("ssl_cipher", _) => {
                let suites = CipherSuite::ALL.map(|suite| (suite.iana_name, suite.openssl_name));
                map("$tls_cipher", &suites, "")
            }

            _ if matches!(
                UnreservedBuiltin::named(name),
                Some(UnreservedBuiltin::ProxyProtocolTlv(_))
            ) =>
            {
                format!("${name}")
            }
            ("protocol", Subsystem::Stream) => map("$protocol", &[("udp", "UDP")], "TCP"),
            ("server_name", Subsystem::Stream) if is_at_top => {
                self.variables.borrow_mut().is_server_name_read_at_top = true;
                format!("${SERVER_NAME}")
            }
            ("server_name", Subsystem::Stream) => escape_dollars(&primary_name(context.scope)),
            (_, Subsystem::Stream) => builtin::equivalent(name, Subsystem::Stream)?.to_owned(),

            ("https", _) => map("$scheme", &[("https", "on")], ""),
            ("http2", _) => {
                map("$scheme $version", &[("https HTTP/2.0", "h2"), ("http HTTP/2.0", "h2c")], "")
            }
            ("proxy_host" | "proxy_port", _) if is_at_top => {
                self.warn_at(
                    span,
                    format!("\"${name}\" is always empty in a `map` or a limit zone"),
                );
                missing.to_owned()
            }
            ("proxy_host", _) => context.proxy_host.unwrap_or(missing).to_owned(),
            ("proxy_port", _) => context.proxy_port.unwrap_or(missing).to_owned(),
            ("http3", _) => map("$version", &[("HTTP/3.0", "h3")], ""),
            ("request_port", _) => self.capture_variable(name, span, "$header_host", r":(\d+)\z"),
            ("is_request_port", _) => {
                self.capture_variable(name, span, "$header_host", r"(:)\d+\z")
            }
            ("gzip_ratio", _) => missing.to_owned(),
            ("limit_rate", _) => "0".to_owned(),
            ("fastcgi_script_name", _) => self.script_name(context.scope),
            ("fastcgi_path_info", _) => self.path_info(context.scope),
            ("invalid_referer", _) => self.invalid_referer(context),
            ("secure_link", _) => self.secure_link(context)?,
            ("secure_link_expires", _) => self.secure_link_expires(context),
            ("realpath_root", _) => {
                self.warn_at(span, "\"$realpath_root\" is the same as `$document_root`: symbolic links in it are not resolved");
                self.builtin_variable("document_root", span, context)?
            }
            ("document_root", _) if is_at_top => {
                self.variables.borrow_mut().is_root_read_by_map = true;
                format!("${DOCUMENT_ROOT}")
            }
            ("request_filename", _) if is_at_top => {
                self.variables.borrow_mut().is_root_read_by_map = true;
                self.fallback_variable(ALIAS_FILE, span, &format!("$({DOCUMENT_ROOT})$path"))
            }
            ("document_root", _) => self.document_root(context)?.template,
            ("request_filename", _) => self.request_filename(context)?,
            _ => match builtin::equivalent(name, Subsystem::Http) {
                Some(template) => template.to_owned(),
                None => self.prefixed_variable(name)?,
            },
        })
    }

    /// Records an error if a `map` or a limit zone reads the variable `name`, whose value depends
    /// on a directive in a server. They have one definition for all servers.
    fn check_is_known_at_top(&self, name: &str, span: Span, http: &Scope<'_>) {
        let Some(source) = source_of(name) else { return };
        let mut differs = false;
        for server in http.own("server") {
            server.walk(&mut |directive| differs |= directive.name.starts_with(source));
        }
        if differs {
            let message = format!(
                "\"${name}\" depends on the `{source}` of each block, so a `map` or a limit zone cannot read it; \
                 copy it to another variable with `set` in that block, and read that one"
            );
            self.error_at(span, message);
        }
    }

    /// Translates a variable whose name ends in that of a header, a cookie or an argument, such as
    /// `$http_accept`.
    fn prefixed_variable(&self, name: &str) -> Option<String> {
        let (family, field) = builtin::split_prefix(name)?;
        // To nginx, a `_` in the variable's name matches both `-` and `_` in the header's name.
        let has_other_spellings = field.contains('_');
        let needs_nginx_lookup = match family {
            "cookie" => true,
            // nginx finds these two by their exact names.
            "header" if ["user_agent", "x_forwarded_for"].contains(&field) => false,
            "header" => has_other_spellings && self.variables.borrow().keeps_underscores,
            "response_header" | "upstream_header" => has_other_spellings,
            _ => false,
        };
        Some(if needs_nginx_lookup {
            format!("$({family}~{field})")
        } else {
            format!("${family}_{field}")
        })
    }
}

/// Returns how the names of the directives begin that give the built-in variable `name` its value.
fn source_of(name: &str) -> Option<&'static str> {
    match name {
        "invalid_referer" => Some("valid_referers"),
        "secure_link" | "secure_link_expires" => Some("secure_link"),
        "fastcgi_script_name" | "fastcgi_path_info" => Some("fastcgi_split_path_info"),
        _ => None,
    }
}

// The variables that `Translator::block_variables_step` sets.
const SERVER_NAME: &str = "nginx_server_name";
const DOCUMENT_ROOT: &str = "nginx_document_root";
/// Holds `$request_filename` under an `alias`, and is empty under a `root`.
const ALIAS_FILE: &str = "nginx_alias_file";
