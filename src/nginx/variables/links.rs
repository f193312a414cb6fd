//! Defines `$invalid_referer`, `$secure_link` and `$secure_link_expires`, which depend on the
//! directives that are in effect in the block that reads them.

use crate::{
    config::{self, Condition, HostPattern, Map, Predicate, Referer, SecureLink, Template},
    nginx::{
        diagnostic::Span,
        regex::Case,
        scope::Subsystem,
        syntax::Directive,
        template::{TemplateContext, append, escape_dollars},
        translator::Translator,
    },
};

impl Translator {
    /// Returns the template for `$invalid_referer`.
    pub(super) fn invalid_referer(&self, context: TemplateContext<'_>) -> String {
        let directives = context.scope.all("valid_referers");
        let Some(first) = directives.first() else { return String::new() };
        let mut valid = Vec::new();
        for directive in directives {
            for arg in &directive.args {
                valid.extend(self.referers(directive, arg, context));
            }
        }
        let is_invalid = Condition::Referer(valid.into_iter().collect()).negated();
        self.case_variable("invalid_referer", first.span, vec![(is_invalid, "1")])
    }

    /// Translates one argument of `valid_referers`.
    fn referers(
        &self,
        directive: &Directive,
        arg: &str,
        context: TemplateContext<'_>,
    ) -> Vec<Referer> {
        if let Some(pcre) = arg.strip_prefix('~') {
            let regex = self.regex(directive, Subsystem::Http, Case::Insensitive, pcre);
            return Vec::from_iter(regex.map(Referer::Regex));
        }
        let mut referers = Vec::new();
        if arg == "server_names" {
            let server = context.scope.ancestors().find(|scope| scope.block.name == "server");
            let names = server.map(|server| self.server_names(server, Subsystem::Http));
            for name in names.unwrap_or_default() {
                match name {
                    HostPattern::Regex(regex) => referers.push(Referer::HostRegex(regex)),
                    HostPattern::Exact(name) if name.is_empty() => {}
                    name => referers.extend(self.parse(directive.span, &name.to_string())),
                }
            }
        } else if let Some(domain) = arg.strip_prefix('.') {
            referers.extend(self.parse(directive.span, domain));
            referers.extend(self.parse(directive.span, &format!("*.{domain}")));
        } else {
            referers.extend(self.parse(directive.span, arg));
        }
        referers
    }

    /// Returns the template for `$secure_link`.
    pub(super) fn secure_link(&self, context: TemplateContext<'_>) -> Option<String> {
        let scope = context.scope;
        let owner = scope.nearest_with(&["secure_link_secret", "secure_link", "secure_link_md5"]);
        if let Some(secret) = owner.and_then(|owner| owner.own("secure_link_secret").last()) {
            return Some(self.link_with_secret(secret));
        }
        let (Some(link), Some(md5)) = (scope.get("secure_link"), scope.get("secure_link_md5"))
        else {
            return Some(String::new());
        };
        let span = link.span;
        let is_circular = |directive: &Directive| {
            let text = directive.arg(0).to_ascii_lowercase();
            let text = if directive.name == "secure_link" {
                text
            } else {
                text.replace("secure_link_expires", "")
            };
            text.contains("$secure_link") || text.contains("${secure_link")
        };
        if let Some(directive) = [link, md5].into_iter().find(|directive| is_circular(directive)) {
            self.error(directive, "cannot use a variable that depends on this directive");
            return Some(String::new());
        }
        let value = self.template_text(link, link.arg(0), context);
        let signature = self.capture_variable("signature", span, &value, "^([^,]*)");
        let signed = SecureLink {
            signature: self.parse_template(span, &signature),
            md5: Some(self.template(md5, md5.arg(0), context)),
            ..SecureLink::default()
        };
        let expires = self.parse_template(span, &self.secure_link_expires(context));
        let current = SecureLink { expires: Some(expires), ..signed.clone() };
        let is_well_formed = Condition::Value(
            self.parse_template(span, &value),
            Predicate::Matches(self.parse(span, SIGNATURE_AND_TIME)?),
        );
        let cases = vec![
            (is_well_formed.negated(), ""),
            (Condition::SecureLink(Box::new(current)), "1"),
            (Condition::SecureLink(Box::new(signed)), "0"),
        ];
        Some(self.case_variable("secure_link", span, cases))
    }

    /// Returns the template for `$secure_link_expires`.
    pub(super) fn secure_link_expires(&self, context: TemplateContext<'_>) -> String {
        let Some(link) = context.scope.get("secure_link") else { return String::new() };
        if link.arg(0).to_ascii_lowercase().contains("secure_link_expires") {
            return String::new();
        }
        let value = self.template_text(link, link.arg(0), context);
        self.capture_variable("expires", link.span, &value, ",(.*)")
    }

    /// Returns the template for `$secure_link` under `secure_link_secret`. It is the last part of
    /// `/prefix/hash/link`, if the hash is right.
    fn link_with_secret(&self, secret: &Directive) -> String {
        let span = secret.span;
        let hash = self.capture_variable("hash", span, "$target", r"^/[^/]*/([^/]{32})/.");
        let link = self.capture_variable("link", span, "$target", r"^/[^/]*/[^/]{32}/(.+)");
        let mut message = link.clone();
        append(&mut message, &escape_dollars(secret.arg(0)));
        let signed = SecureLink {
            signature: self.parse_template(span, &hash),
            md5: Some(self.parse_template(span, &message)),
            ..SecureLink::default()
        };
        let is_signed = Condition::SecureLink(Box::new(signed));
        self.case_variable("secure_link", span, vec![(is_signed, &link)])
    }

    /// Defines a variable with the value of the first case whose condition is true.
    ///
    /// Blocks with equal cases share it. They are compared in full, and not by a hash, because
    /// these variables guard access.
    fn case_variable(&self, prefix: &str, span: Span, cases: Vec<(Condition, &str)>) -> String {
        let case = |(condition, value)| config::Case {
            r#if: condition,
            value: Template::parse(value).unwrap_or_default(),
        };
        let cases: Vec<_> = cases.into_iter().map(case).collect();
        let name = self.variables.borrow_mut().name_for_cases(prefix, &cases);
        self.define_variable(&name, span, || Map { cases, cache: Some(false), ..Map::default() });
        format!("${name}")
    }
}

/// Matches a value of `secure_link` that nginx accepts: a signature in base64url, and perhaps a
/// time that is not zero.
const SIGNATURE_AND_TIME: &str = r"\A[^,]{1,24}(?:,0*[1-9][0-9]{0,17})?\z";
