//! Translates the URL of a `proxy_pass`, or of its like in another module, into a pool and the URI
//! that is sent to it.

use std::collections::HashSet;

use super::{
    cgi::{cgi_protocol, set_cgi_protocol},
    url::{has_only_host_variables, has_uri, origin_of, split_authority},
};
use crate::{
    config::{OrFalse, Replacement, Rules, Template, UpstreamAddress, UpstreamProtocol},
    nginx::{
        location_match::{LocationMatch, encode_path},
        origin::{Located, set},
        pools::{ConnectOptions, PassDirective, Scheme, VariableTarget},
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::parse_address,
    },
};

/// The directives that pass a request to an upstream.
pub const PASS_DIRECTIVES: [&str; 5] =
    ["proxy_pass", "grpc_pass", "fastcgi_pass", "uwsgi_pass", "scgi_pass"];

/// One of the [`PASS_DIRECTIVES`], translated.
#[derive(Default)]
pub struct ProxyAction<'a> {
    /// The module, such as `proxy` or `fastcgi`, which is how the names of the related directives
    /// begin.
    pub module: &'a str,
    /// The route's keys that choose the pool and the URI.
    pub rules: Located<Rules>,
    /// The templates for `$proxy_host` and `$proxy_port`.
    pub host: String,
    pub port: String,
    /// The rule that `proxy_redirect default` means. There is none for gRPC, or for a URL with
    /// variables.
    pub default_redirect: Option<Replacement>,
}

/// Returns the one of the [`PASS_DIRECTIVES`] that applies in `scope`.
///
/// A location does not inherit these directives, but an `if` or a `limit_except` does.
pub fn effective_pass<'a>(scope: &Scope<'a>) -> Option<&'a Directive> {
    let own_pass =
        |scope: &Scope<'a>| PASS_DIRECTIVES.iter().find_map(|name| scope.own(name).last().copied());
    match scope.block.name.as_str() {
        "if" | "limit_except" => own_pass(scope).or_else(|| own_pass(scope.parent?)),
        _ => own_pass(scope),
    }
}

impl Translator {
    /// Translates `directive`, which is one of the [`PASS_DIRECTIVES`], for the block of
    /// `context`.
    pub(super) fn proxy_action<'a>(
        &self,
        directive: &'a Directive,
        context: TemplateContext<'_>,
    ) -> ProxyAction<'a> {
        let module = directive.name.trim_end_matches("_pass");
        let options = self.http_connect_options(directive, module, context.scope);
        let pass = PassDirective { directive, module, options: &options, context };
        if cgi_protocol(module).is_some() {
            let rules = self.cgi_pools(pass);
            return ProxyAction { module, rules, ..ProxyAction::default() };
        }
        let schemes = if module == "grpc" { &GRPC_SCHEMES } else { &HTTP_SCHEMES };
        let mut url = directive.arg(0).to_owned();
        if module == "grpc" && !self.may_have_scheme(&url, context) {
            url.insert_str(0, "grpc://");
        }

        let has_scheme = |scheme: &&Scheme| {
            url.get(..scheme.prefix.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(scheme.prefix))
        };
        let mut action = ProxyAction { module, ..ProxyAction::default() };
        if let Some(scheme) = schemes.iter().find(has_scheme) {
            let (authority, uri) = split_authority(&url[scheme.prefix.len()..]);
            if authority.contains('$') {
                self.pass_to_variable_host(pass, &url, std::slice::from_ref(scheme), &mut action);
            } else {
                self.pass_to_fixed_host(pass, scheme, authority, uri, &mut action);
            }
        } else if url.contains('$') {
            self.pass_to_variable_host(pass, &url, schemes, &mut action);
        } else {
            let [cleartext, tls] = schemes;
            let predicate = format!(
                "has an invalid URL prefix; write a URL that begins with {} or {}",
                cleartext.prefix, tls.prefix
            );
            self.error(directive, predicate);
        }
        action
    }

    /// Returns the keys that choose the pool of a `fastcgi_pass`, a `uwsgi_pass` or an `scgi_pass`.
    /// Each has an address or the name of an upstream, and no URI.
    fn cgi_pools(&self, pass: PassDirective<'_>) -> Located<Rules> {
        let PassDirective { directive, context, .. } = pass;
        let url = directive.arg(0);
        let (is_tls, address) = match (pass.module, url.split_once("://")) {
            ("uwsgi", Some(("uwsgi", address))) => (false, address),
            ("uwsgi", Some(("suwsgi", address))) => (true, address),
            _ => (false, url),
        };
        let scheme = Scheme { prefix: "", default_port: None, is_tls };
        if address.contains('$') {
            let template = self.template_text(directive, address, context);
            let known_origins = self.variables.borrow().possible_values(context, address);
            let target = VariableTarget {
                schemes: &[scheme],
                origin: &template,
                authority: &template,
                known_origins,
            };
            return self.variable_pools(pass, target);
        }
        let pool = self.fixed_pool(pass, &scheme, address);
        let needed = "the name of an upstream, a host with a port, or `unix:` and a path";
        let mut rules = Located::<Rules>::default();
        set!(rules.pool = self.require(pool, directive, needed), directive.span);
        rules
    }

    fn http_connect_options(
        &self,
        pass: &Directive,
        module: &str,
        scope: &Scope<'_>,
    ) -> ConnectOptions {
        let mut failure_statuses = self.retried_statuses(scope, module);
        // nginx can retry after these two statuses, but never counts them as failures of the
        // upstream.
        failure_statuses.retain(|status| ![403, 404].contains(status));
        let mut pool = self.socket_options(module, scope);
        if module == "grpc" || (module == "proxy" && scope.value("proxy_http_version") == Some("2"))
        {
            set!(pool.protocol = Some(UpstreamProtocol::Http2), pass.span);
        }
        set_cgi_protocol(&mut pool, pass, scope);
        if module == "proxy" {
            let asks_to_close = |header: &&&Directive| {
                header.arg(0).eq_ignore_ascii_case("connection")
                    && header.arg(1).eq_ignore_ascii_case("close")
            };
            if let Some(version) = scope.get("proxy_http_version")
                && version.arg(0) == "1.0"
            {
                self.warn(version, "asks for HTTP/1.0, but HTTP/1.1 is sent, with a new connection for each request");
                set!(pool.keep_alive = Some(OrFalse(None)), version.span);
            } else if let Some(header) = scope.all("proxy_set_header").iter().find(asks_to_close) {
                set!(pool.keep_alive = Some(OrFalse(None)), header.span);
            }
        }
        ConnectOptions { pool, is_udp: false, failure_statuses }
    }

    /// Returns whether the argument of a `grpc_pass` has a scheme, or can get one from its
    /// variables.
    fn may_have_scheme(&self, url: &str, context: TemplateContext<'_>) -> bool {
        if url.contains("://") {
            return true;
        }
        match self.variables.borrow().possible_values(context, url) {
            Some(urls) => urls.iter().any(|url| url.contains("://")),
            None => url.starts_with('$') && !url.contains(':'),
        }
    }

    /// Fills `action` for a URL whose scheme and authority have no variables. Its `uri` may have
    /// some.
    fn pass_to_fixed_host(
        &self,
        pass: PassDirective<'_>,
        scheme: &Scheme,
        authority: &str,
        uri: &str,
        action: &mut ProxyAction<'_>,
    ) {
        let PassDirective { directive, context, .. } = pass;
        let has_variables = uri.contains('$');
        let pool = if has_variables && self.needs_resolver(context.scope, scheme, authority) {
            Some(self.resolving_pool(pass, scheme, authority))
        } else {
            self.fixed_pool(pass, scheme, authority)
        };
        let needed = "the name of an upstream in its URL, or a host with an optional port";
        let rules = &mut action.rules;
        set!(rules.pool = self.require(pool, directive, needed), directive.span);

        // `$proxy_host` has the port only if that is not the scheme's default.
        let default_port = scheme.default_port.unwrap_or_default().to_string();
        let (name, port) = match authority.rsplit_once(':') {
            Some((name, port)) if port.parse::<u16>().is_ok() => (name, port),
            _ => (authority, default_port.as_str()),
        };
        let host = if authority.starts_with("unix:") {
            "localhost"
        } else if port == default_port {
            name
        } else {
            authority
        };
        action.host = host.into();
        action.port = port.into();

        // A URI with variables replaces the whole request target. One without replaces only the
        // location's path.
        if has_variables {
            let target = self.template(directive, uri, context);
            set!(rules.upstream_target = Some(target), directive.span);
            return;
        }
        let (upstream_prefix, client_prefix) = if uri.is_empty() {
            ("/", "/")
        } else {
            set!(rules.replace_prefix = Some(Template::literal(uri)), directive.span);
            (uri, self.replaced_prefix(directive, context.scope).unwrap_or("/"))
        };
        if pass.module == "proxy" {
            let from = Template::literal(&format!("{}{authority}{upstream_prefix}", scheme.prefix));
            let to = Template::literal(&encode_path(client_prefix));
            action.default_redirect = Some(Replacement { from: Some(from), regex: None, to });
        }
    }

    /// Returns the location's path, which the URI in `pass` replaces. If there is no such path,
    /// this records an error.
    fn replaced_prefix<'a>(&self, pass: &Directive, scope: &Scope<'a>) -> Option<&'a str> {
        let belongs_to_location = scope.block.name == "location" || !scope.has_own(&pass.name);
        if belongs_to_location
            && let Some(path) = LocationMatch::innermost(scope).and_then(LocationMatch::path)
        {
            return Some(path);
        }
        self.error(pass, "cannot have a URI part in a regex or named location, an `if` or a `limit_except`; remove the path from the URL, and use `rewrite`");
        None
    }

    /// Returns whether nginx asks `resolver` for `authority`, in a URL that has a variable
    /// somewhere.
    ///
    /// nginx first looks among its upstreams, and each `proxy_pass` or `grpc_pass` without
    /// variables defines one.
    fn needs_resolver(&self, scope: &Scope<'_>, scheme: &Scheme, authority: &str) -> bool {
        let top = scope.top();
        let Some(host @ UpstreamAddress::Host(..)) = parse_address(authority, scheme.default_port)
        else {
            return false;
        };
        let is_upstream_block =
            top.find_labelled("upstream", &authority.to_ascii_lowercase()).is_some();
        if is_upstream_block || scope.get("resolver").is_none() {
            return false;
        }
        let mut pools = self.pools.borrow_mut();
        let implicit =
            pools.implicit_upstreams.get_or_insert_with(|| implicit_upstreams(top.block));
        !implicit.contains(&host)
    }

    /// Fills `action` for a `url` whose scheme or authority has variables. `schemes` are those that
    /// it can have.
    fn pass_to_variable_host(
        &self,
        pass: PassDirective<'_>,
        url: &str,
        schemes: &[Scheme],
        action: &mut ProxyAction<'_>,
    ) {
        let PassDirective { directive, context, .. } = pass;
        let scheme_length = url.find("://").map_or(0, |at| at + "://".len());
        let (authority, uri) = split_authority(&url[scheme_length..]);
        let origin = if scheme_length == 0 { url } else { &url[..scheme_length + authority.len()] };
        let known_values = self.variables.borrow().possible_values(context, origin);
        let may_hide_uri = match &known_values {
            Some(values) => values.iter().any(|value| has_uri(value)),
            None => !has_only_host_variables(authority),
        };

        // If a variable can hold the scheme or a part of the URI, the URL can be split only when a
        // request expands it.
        let is_split_known = scheme_length > 0 && !may_hide_uri;
        let template = |text| self.template_text(directive, text, context);
        let [origin_template, authority_template, uri_template] = if is_split_known {
            [origin, authority, uri].map(template)
        } else {
            let whole = template(url);
            URL_PARTS
                .map(|(name, regex)| self.capture_variable(name, directive.span, &whole, regex))
        };
        let target = VariableTarget {
            schemes,
            origin: &origin_template,
            authority: &authority_template,
            known_origins: known_values
                .map(|urls| urls.iter().filter_map(|url| origin_of(url)).collect()),
        };
        let mut rules = self.variable_pools(pass, target);
        if !uri_template.is_empty() {
            let target = self.parse_template(directive.span, &uri_template);
            set!(rules.upstream_target = Some(target), directive.span);
        }
        action.rules = rules;

        action.port = match authority.rsplit_once(':') {
            Some((_, port)) if is_split_known => template(port),
            _ => schemes[0].default_port.unwrap_or_default().to_string(),
        };
        let may_be_tls = schemes.iter().any(|scheme| scheme.is_tls);
        action.host = match authority_template.strip_suffix(":80") {
            Some(host) if !may_be_tls => host.to_owned(),
            _ => authority_template,
        };
    }
}

/// Returns the address of each `proxy_pass` and `grpc_pass` in `http` that has no variables.
fn implicit_upstreams(http: &Directive) -> HashSet<UpstreamAddress> {
    let mut addresses = HashSet::new();
    http.walk(&mut |directive| {
        let url = directive.arg(0);
        if ["proxy_pass", "grpc_pass"].contains(&directive.name.as_str()) && !url.contains('$') {
            let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
            let default_port = if scheme.ends_with(['s', 'S']) { 443 } else { 80 };
            let (authority, _) = split_authority(rest);
            addresses.extend(parse_address(authority, Some(default_port)));
        }
    });
    addresses
}

/// The regexes that capture the origin, the authority and the URI of an expanded URL, each with a
/// name for its variable.
const URL_PARTS: [(&str, &str); 3] = [
    ("origin", r"^(\w+://(?:unix:[^:]*:?|[^/?]*))"),
    ("authority", r"^\w+://([^/?]*)"),
    ("target", r"^\w+://(?:unix:[^:]*:?|[^/?]*)(.*)"),
];

const HTTP_SCHEMES: [Scheme; 2] = [
    Scheme { prefix: "http://", default_port: Some(80), is_tls: false },
    Scheme { prefix: "https://", default_port: Some(443), is_tls: true },
];

const GRPC_SCHEMES: [Scheme; 2] = [
    Scheme { prefix: "grpc://", default_port: Some(80), is_tls: false },
    Scheme { prefix: "grpcs://", default_port: Some(443), is_tls: true },
];
