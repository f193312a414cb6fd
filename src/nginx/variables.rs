//! From nginx's variables to ours.

use std::collections::{BTreeSet, HashMap};

use super::{
    lowering::{Lowering, Side},
    output::{Keys, is, table},
    regex,
    scope::Scope,
    syntax::{Directive, Origin},
    unique::Unique,
};
use crate::config::VariableName;

/// The variables that the config defines itself.
#[derive(Default)]
pub struct Names {
    own: HashMap<(Side, String), Own>,
    taken: Unique,
}

struct Own {
    /// Its name in the TOML.
    name: String,
    /// All that it can be set to, as nginx's templates. `None` if a request can make it anything.
    values: Option<Vec<String>>,
}

/// Where a template stands, which decides what some variables are.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub side: Side,
    pub scope: &'a Scope<'a>,
    /// `$proxy_host` and `$proxy_port`, as our templates.
    pub proxy: Option<(&'a str, &'a str)>,
    pub is_log: bool,
}

pub enum Piece<'a> {
    Text(&'a str),
    Variable(String),
}

impl<'a> Setting<'a> {
    pub fn new(side: Side, scope: &'a Scope<'a>) -> Self {
        Self { side, scope, proxy: None, is_log: false }
    }
}

impl Names {
    /// Finds all that `block` defines, however deep inside it.
    pub fn gather(&mut self, side: Side, block: &Directive) {
        block.walk(&mut |directive| {
            let entries = || {
                directive
                    .inside()
                    .iter()
                    .filter(|entry| !entry.args.is_empty())
                    .map(|entry| entry.arg(0).to_owned())
            };
            match directive.name.as_str() {
                "set" => {
                    self.define(side, directive.arg(0), Some(vec![directive.arg(1).to_owned()]))
                }
                "map" | "geo" | "split_clients" if directive.block.is_some() => {
                    self.define(
                        side,
                        directive.args.last().map_or("", String::as_str),
                        Some(entries().collect()),
                    );
                }
                "auth_request_set" => self.define(side, directive.arg(0), None),
                _ => {}
            }
            for word in
                directive.args.iter().chain([&directive.name]).filter(|word| word.contains("(?"))
            {
                for name in regex::group_names(word) {
                    self.define(side, &name, None);
                }
            }
        });
    }

    fn define(&mut self, side: Side, name: &str, values: Option<Vec<String>>) {
        let name = name.trim_start_matches('$').to_ascii_lowercase();
        if let Some(own) = self.own.get_mut(&(side, name.clone())) {
            own.values = own.values.take().zip(values).map(|(mut all, more)| {
                all.extend(more);
                all
            });
        } else if !["args", "query_string"].contains(&name.as_str()) {
            let own = Own { name: self.fresh(&name), values };
            self.own.insert((side, name), own);
        }
    }

    /// A name like `wish` that nothing else has.
    pub fn fresh(&mut self, wish: &str) -> String {
        let wish: String = wish
            .chars()
            .filter(|letter| letter.is_ascii_alphanumeric() || *letter == '_')
            .take(100)
            .collect();
        let wish =
            if VariableName::try_from(wish.clone()).is_ok() { wish } else { format!("my_{wish}") };
        self.taken.name(&wish, '_')
    }

    pub fn own(&self, side: Side, name: &str) -> Option<String> {
        self.own
            .get(&(side, name.trim_start_matches('$').to_ascii_lowercase()))
            .map(|own| own.name.clone())
    }

    /// Every text that `template` can come out as, if the config spells them all out and they are few.
    pub fn possibilities(
        &self,
        setting: Setting<'_>,
        template: &str,
        depth: usize,
    ) -> Option<Vec<String>> {
        pieces(template).into_iter().try_fold(vec![String::new()], |starts, piece| {
            let ends = match piece {
                Piece::Text(text) => vec![text.to_owned()],
                Piece::Variable(name) if name == "scheme" => {
                    vec!["http".to_owned(), "https".to_owned()]
                }
                Piece::Variable(name) => {
                    let everywhere =
                        self.own.get(&(setting.side, name.clone()))?.values.as_ref()?;
                    let near = set_around(setting.scope, &name);
                    let values = Some(near.unwrap_or(everywhere))
                        .filter(|values| depth < 3 && values.len() <= MAX_POSSIBILITIES)?;
                    let mut all = values
                        .iter()
                        .collect::<BTreeSet<_>>()
                        .into_iter()
                        .map(|value| self.possibilities(setting, value, depth + 1))
                        .collect::<Option<Vec<_>>>()?
                        .concat();
                    all.sort_unstable();
                    all.dedup();
                    all
                }
            };
            (starts.len() * ends.len() <= MAX_POSSIBILITIES).then(|| {
                starts
                    .iter()
                    .flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")))
                    .collect()
            })
        })
    }

    /// The values without variables that those of `template` can have.
    pub fn plain_values(&self, side: Side, template: &str) -> Vec<String> {
        let own = pieces(template).into_iter().filter_map(|piece| {
            if let Piece::Variable(name) = piece { self.own.get(&(side, name)) } else { None }
        });
        own.filter_map(|own| own.values.as_ref())
            .flatten()
            .filter(|value| !value.contains('$'))
            .take(MAX_POSSIBILITIES)
            .cloned()
            .collect()
    }
}

/// The values that the nearest block which always sets `name` can give it. Those of other servers cannot get here.
fn set_around<'a>(scope: &'a Scope<'_>, name: &str) -> Option<&'a [String]> {
    scope
        .outwards()
        .filter(|scope| scope.block.name != "if")
        .find_map(|scope| scope.assignments(name))
}

/// A variable's name is in lower case, and empty if nothing that can be one follows the `$`.
pub fn pieces(mut text: &str) -> Vec<Piece<'_>> {
    let mut all = Vec::new();
    while let Some((before, after)) = text.split_once('$') {
        let (name, rest) = match after.as_bytes() {
            [b'{', ..] => after[1..].split_once('}').unwrap_or(("", "")),
            [b'1'..=b'9', ..] => after.split_at(1),
            _ => after.split_at(
                after
                    .find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
                    .unwrap_or(after.len()),
            ),
        };
        all.extend([Piece::Text(before), Piece::Variable(name.to_ascii_lowercase())]);
        text = rest;
    }
    all.push(Piece::Text(text));
    all.retain(|piece| !matches!(piece, Piece::Text("")));
    all
}

/// As one of our templates.
pub fn plain(text: &str) -> String {
    text.replace('$', "$$")
}

/// Appends one template to another, in such a way that a name at the end of the first does not run on.
pub fn append(template: &mut String, more: &str) {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let before = template.trim_end_matches(is_in_name);
    let is_variable = (before.len() - before.trim_end_matches('$').len()) % 2 == 1;
    if is_variable
        && more.starts_with(is_in_name)
        && !template[before.len()..].starts_with(|first: char| first.is_ascii_digit())
    {
        template.insert(before.len(), '(');
        template.push(')');
    }
    template.push_str(more);
}

impl Lowering {
    pub fn template(&self, directive: &Directive, text: &str, setting: Setting<'_>) -> String {
        pieces(text).into_iter().fold(String::new(), |mut template, piece| {
            let more = match piece {
                Piece::Text(text) => text.to_owned(),
                Piece::Variable(name) => self.variable(&name, directive.origin, setting).unwrap_or_else(|| {
                    let name: String = name.escape_debug().take(64).collect();
                    self.refuse(directive, format!("uses `${name}`, which is no variable that evenkeel has or this config defines"));
                    String::new()
                }),
            };
            append(&mut template, &more);
            template
        })
    }

    /// For a file or a directory, which starts at the prefix unless it is absolute.
    pub fn path_template(&self, directive: &Directive, text: &str, setting: Setting<'_>) -> String {
        let template = self.template(directive, text, setting);
        if text.starts_with(['/', '$']) {
            template
        } else {
            plain(&self.under_prefix("")) + &template
        }
    }

    fn variable(&self, name: &str, origin: Origin, setting: Setting<'_>) -> Option<String> {
        if let [b'1'..=b'9'] = name.as_bytes() {
            return Some(format!("${name}"));
        }
        if let Some(own) = self.names.borrow().own(setting.side, name) {
            return Some(format!("${own}"));
        }
        let find = |table: &[(&str, &str)]| {
            table.iter().find(|(theirs, _)| *theirs == name).map(|(_, ours)| (*ours).to_owned())
        };
        let missing = || Some(if setting.is_log { "-" } else { "" }.to_owned());
        let mapped = |from, values: &[(&str, &str)], default| {
            Some(self.helper(name, origin, from, values, default))
        };
        match (name, setting.side) {
            ("ssl_session_reused", _) => mapped("$tls_resumed", &[("1", "r"), ("0", ".")], ""),
            ("ssl_client_verify", _) => mapped("$tls_client_sha1", &[("", "NONE")], "SUCCESS"),
            ("ssl_cipher", _) => mapped("$tls_cipher", &OPENSSL_NAMES, "$tls_cipher"),
            ("protocol", Side::Stream) => mapped("$protocol", &[("udp", "UDP")], "TCP"),
            ("server_name", Side::Stream) => {
                Some(plain(setting.scope.word("server_name").unwrap_or_default()))
            }
            (_, Side::Stream) => find(STREAM).or(find(BOTH)),
            ("https", _) => mapped("$scheme", &[("https", "on")], ""),
            ("http2", _) => mapped(
                "$scheme $version",
                &[("https HTTP/2.0", "h2"), ("http HTTP/2.0", "h2c")],
                "",
            ),
            ("proxy_host", _) => setting.proxy.map(|(host, _)| host.to_owned()).or_else(missing),
            ("proxy_port", _) => setting.proxy.map(|(_, port)| port.to_owned()).or_else(missing),
            ("upstream_cache_status" | "gzip_ratio" | "http3" | "ssl_early_data", _) => missing(),
            ("document_root" | "realpath_root", _) => self.document_root(setting),
            ("request_filename", _) => self.request_filename(setting),
            _ => find(HTTP).or(find(BOTH)).or_else(|| field(name, setting.scope)),
        }
    }

    /// Defines one of nginx's variables by way of one of ours.
    fn helper(
        &self,
        name: &str,
        origin: Origin,
        from: &str,
        values: &[(&str, &str)],
        default: &str,
    ) -> String {
        let name = format!("nginx_{name}");
        self.define("variable", &name, origin, || {
            let mut keys = Keys::default();
            keys.set("from", from, origin);
            keys.set("values", table(values.iter().map(|&(key, value)| (key, is(value)))), origin);
            keys.set_if("default", Some(default).filter(|default| !default.is_empty()), origin);
            keys
        });
        format!("${name}")
    }

    /// A variable that is what `regex` finds in `from`, as its first group.
    pub fn extract(&self, wish: &str, origin: Origin, from: &str, regex: &str) -> String {
        let name = format!("{wish}_{:08x}", crc32fast::hash(format!("{from}\n{regex}").as_bytes()));
        self.define("variable", &name, origin, || {
            let mut keys = Keys::default();
            keys.set("from", from, origin);
            keys.set("patterns", table([(regex, is("$1"))]), origin);
            keys.set("cache", false, origin);
            keys
        });
        format!("${name}")
    }
}

fn field(name: &str, scope: &Scope<'_>) -> Option<String> {
    const FAMILIES: [(&str, &str); 6] = [
        ("http_", "header"),
        ("cookie_", "cookie"),
        ("arg_", "param"),
        ("sent_http_", "response_header"),
        ("upstream_http_", "upstream_header"),
        ("upstream_cookie_", "upstream_cookie"),
    ];
    let (family, field) = FAMILIES.iter().find_map(|(theirs, ours)| {
        Some((*ours, name.strip_prefix(theirs).filter(|field| !field.is_empty())?))
    })?;
    let may_have_underscores =
        field.contains('_') && (family == "header" && scope.is_on("underscores_in_headers"));
    Some(if may_have_underscores {
        format!("$({family}~{field})")
    } else {
        format!("${family}_{field}")
    })
}

const MAX_POSSIBILITIES: usize = 1024;

#[rustfmt::skip]
const BOTH: &[(&str, &str)] = &[
    ("remote_addr", "$client_ip"), ("binary_remote_addr", "$client_ip_bytes"), ("remote_port", "$client_port"),
    ("realip_remote_addr", "$peer_ip"), ("realip_remote_port", "$peer_port"),
    ("server_addr", "$listener_ip"), ("server_port", "$listener_port"),
    ("proxy_protocol_addr", "$proxy_protocol_ip"), ("proxy_protocol_port", "$proxy_protocol_port"),
    ("proxy_protocol_server_addr", "$proxy_protocol_listener_ip"), ("proxy_protocol_server_port", "$proxy_protocol_listener_port"),
    ("connection", "$connection_id"), ("hostname", "$hostname"), ("pid", "$pid"), ("status", "$status"),
    ("nginx_version", super::directives::VERSION),
    ("msec", "$time_unix"), ("time_iso8601", "$time"), ("time_local", "$time_clf"),
    ("upstream_addr", "$upstream"), ("upstream_connect_time", "$upstream_connect_time"),
    ("upstream_bytes_sent", "$upstream_bytes_sent"), ("upstream_bytes_received", "$upstream_bytes_received"),
    ("ssl_protocol", "$tls_version"), ("ssl_server_name", "$tls_server_name"), ("ssl_alpn_protocol", "$tls_alpn"),
    ("ssl_client_s_dn", "$tls_client_subject"), ("ssl_client_i_dn", "$tls_client_issuer"), ("ssl_client_serial", "$tls_client_serial"),
    ("ssl_client_fingerprint", "$tls_client_sha1"), ("ssl_client_escaped_cert", "$tls_client_cert"),
];

#[rustfmt::skip]
const HTTP: &[(&str, &str)] = &[
    ("scheme", "$scheme"), ("request_method", "$method"), ("server_protocol", "$version"), ("host", "$host"), ("server_name", "$site"),
    ("uri", "$path"), ("document_uri", "$path"), ("args", "$query"), ("query_string", "$query"), ("is_args", "$query_mark"),
    ("request_uri", "$target"), ("request", "$request_line"), ("remote_user", "$user"), ("request_id", "$request_id"),
    ("request_body", "$request_body"), ("date_gmt", "$time_http"),
    ("content_length", "$header_content_length"), ("content_type", "$header_content_type"),
    ("proxy_add_x_forwarded_for", "$forwarded_for"), ("connection_requests", "$connection_requests"),
    ("request_length", "$request_size"), ("bytes_sent", "$response_size"), ("body_bytes_sent", "$bytes_sent"),
    ("request_time", "$duration"), ("pipe", "."),
    ("upstream_status", "$upstream_status"), ("upstream_header_time", "$upstream_header_time"),
    ("upstream_response_time", "$upstream_time"), ("upstream_response_length", "$upstream_body_size"),
    ("connections_active", "$open_connections"), ("connections_reading", "0"), ("connections_writing", "$open_requests"),
    ("connections_waiting", "$idle_connections"),
];

#[rustfmt::skip]
const STREAM: &[(&str, &str)] = &[
    ("bytes_sent", "$bytes_sent"), ("bytes_received", "$bytes_received"), ("session_time", "$duration"),
    ("upstream_session_time", "$upstream_time"), ("ssl_preread_server_name", "$tls_server_name"),
    ("ssl_preread_alpn_protocols", "$tls_alpn"), ("ssl_preread_protocol", "$tls_version"),
];

/// TLS 1.3's suites have the same names in both.
const OPENSSL_NAMES: [(&str, &str); 6] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "ECDHE-ECDSA-AES128-GCM-SHA256"),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "ECDHE-ECDSA-AES256-GCM-SHA384"),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", "ECDHE-ECDSA-CHACHA20-POLY1305"),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "ECDHE-RSA-AES128-GCM-SHA256"),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", "ECDHE-RSA-AES256-GCM-SHA384"),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", "ECDHE-RSA-CHACHA20-POLY1305"),
];

/// nginx's names for all the built-in variables that are known, for the manual.
#[cfg(test)]
pub fn known() -> Vec<&'static str> {
    let derived = "ssl_session_reused ssl_client_verify ssl_cipher protocol https http2 proxy_host proxy_port upstream_cache_status gzip_ratio http3 ssl_early_data \
        document_root realpath_root request_filename http_* cookie_* arg_* sent_http_* upstream_http_* upstream_cookie_*";
    let mut names: Vec<_> = [BOTH, HTTP, STREAM]
        .concat()
        .into_iter()
        .map(|(name, _)| name)
        .chain(derived.split_whitespace())
        .collect();
    names.sort_unstable();
    names.dedup();
    names
}
