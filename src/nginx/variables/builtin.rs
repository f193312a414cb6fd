//! The tables of nginx's built-in variables, and the evenkeel template that each one becomes.

use crate::nginx::{scope::Subsystem, version::VERSION};

/// Whether a config may define a variable with the name of a built-in one.
pub enum Mutability {
    ReadOnly,
    Changeable,
    /// `set` changes the request's query string, and no other directive may define the variable.
    QueryString,
}

/// The built-in variables of `http` that a config may set or define.
const CHANGEABLE_HTTP: [&str; 10] = [
    "invalid_referer",
    "limit_rate",
    "proxy_host",
    "proxy_port",
    "secure_link",
    "secure_link_expires",
    // These two belong to modules that nginx is often built without.
    "http3",
    "slice_range",
    // A config for an nginx older than 1.29.3 may define these two itself.
    "is_request_port",
    "request_port",
];

/// Returns `None` if `name` is not a built-in variable.
pub fn mutability(name: &str, subsystem: Subsystem) -> Option<Mutability> {
    let is_http = subsystem == Subsystem::Http;
    let computed = if is_http { COMPUTED_HTTP } else { COMPUTED_STREAM };
    let is_listed = equivalent(name, subsystem).is_some()
        || computed.contains(&name)
        || COMPUTED_BOTH.contains(&name);
    match name {
        "args" | "query_string" if is_http => Some(Mutability::QueryString),
        _ if is_http && CHANGEABLE_HTTP.contains(&name) => Some(Mutability::Changeable),
        _ if is_listed && (name.starts_with("ssl_") || name.starts_with("otel_")) => {
            Some(Mutability::Changeable)
        }
        _ if is_listed => Some(Mutability::ReadOnly),
        _ if is_http && split_prefix(name).is_some() => Some(Mutability::Changeable),
        _ => None,
    }
}

/// Returns the template for a built-in variable that has a direct equivalent in evenkeel.
pub fn equivalent(name: &str, subsystem: Subsystem) -> Option<&'static str> {
    let specific = match subsystem {
        Subsystem::Http => HTTP,
        Subsystem::Stream => STREAM,
    };
    let (_, template) = specific.iter().chain(BOTH).find(|(listed, _)| *listed == name)?;
    Some(template)
}

/// Returns the template for one of nginx's built-in HTTP variables whose meaning does not depend on
/// a config. Server-side includes name variables as nginx does.
pub fn builtin_template(name: &str) -> Option<String> {
    let prefixed = || split_prefix(name).map(|(family, field)| format!("${family}_{field}"));
    equivalent(name, Subsystem::Http).map(str::to_owned).or_else(prefixed)
}

/// Splits a name such as `http_accept` into evenkeel's family of variables (`header`) and the field
/// (`accept`).
pub fn split_prefix(name: &str) -> Option<(&'static str, &str)> {
    let (prefix, family) = PREFIXES.into_iter().find(|(prefix, _)| name.starts_with(prefix))?;
    let field = &name[prefix.len()..];
    if field.is_empty() { None } else { Some((family, field)) }
}

/// Returns nginx's names for all the built-in variables that evenkeel supports, for the manual.
#[cfg(test)]
pub fn builtin_names() -> std::collections::BTreeSet<String> {
    let listed = [BOTH, HTTP, STREAM].concat().into_iter().map(|(name, _)| name);
    let computed = [COMPUTED_BOTH, COMPUTED_HTTP, COMPUTED_STREAM].concat();
    let prefixed = PREFIXES.map(|(prefix, _)| format!("{prefix}*"));
    listed
        .chain(computed)
        .chain(["proxy_protocol_tlv_*"])
        .map(str::to_owned)
        .chain(prefixed)
        .collect()
}

/// nginx's prefixes for variables that name a header, a cookie or an argument, each with
/// evenkeel's.
const PREFIXES: [(&str, &str); 8] = [
    ("http_", "header"),
    ("cookie_", "cookie"),
    ("arg_", "param"),
    ("sent_http_", "response_header"),
    ("upstream_http_", "upstream_header"),
    ("upstream_cookie_", "upstream_cookie"),
    ("sent_trailer_", "response_trailer"),
    ("upstream_trailer_", "upstream_trailer"),
];

// The variables without a direct equivalent. `Translator::builtin_variable` builds a template for
// each.
const COMPUTED_BOTH: &[&str] = &["ssl_session_reused", "ssl_cipher"];
const COMPUTED_STREAM: &[&str] = &["protocol", "server_name"];
#[rustfmt::skip]
const COMPUTED_HTTP: &[&str] = &[
    "https", "http2", "proxy_host", "proxy_port", "gzip_ratio", "http3", "limit_rate",
    "document_root", "realpath_root", "request_filename", "fastcgi_script_name", "fastcgi_path_info",
    "invalid_referer", "secure_link", "secure_link_expires", "request_port", "is_request_port",
];

// The variables with a direct equivalent: the name in nginx, and the template.
#[rustfmt::skip]
const BOTH: &[(&str, &str)] = &[
    ("remote_addr", "$client_ip"), ("binary_remote_addr", "$client_ip_bytes"), ("remote_port", "$client_port"),
    ("realip_remote_addr", "$peer_ip"), ("realip_remote_port", "$peer_port"),
    ("server_addr", "$listener_ip"), ("server_port", "$listener_port"),
    ("proxy_protocol_addr", "$proxy_protocol_ip"), ("proxy_protocol_port", "$proxy_protocol_port"),
    ("proxy_protocol_server_addr", "$proxy_protocol_listener_ip"), ("proxy_protocol_server_port", "$proxy_protocol_listener_port"),
    ("connection", "$connection_id"), ("limit_conn_status", "$limit_conn_status"),
    ("hostname", "$hostname"), ("pid", "$pid"), ("status", "$status"),
    ("nginx_version", VERSION),
    ("msec", "$time_unix"), ("time_iso8601", "$time"), ("time_local", "$time_clf"),
    ("upstream_addr", "$upstream"), ("upstream_connect_time", "$upstream_connect_time"),
    ("upstream_bytes_sent", "$upstream_bytes_sent"), ("upstream_bytes_received", "$upstream_bytes_received"),
    ("ssl_protocol", "$tls_version"), ("ssl_server_name", "$tls_server_name"), ("ssl_alpn_protocol", "$tls_alpn"),
    ("ssl_client_s_dn", "$tls_client_subject"), ("ssl_client_i_dn", "$tls_client_issuer"), ("ssl_client_serial", "$tls_client_serial"),
    ("ssl_client_fingerprint", "$tls_client_sha1"), ("ssl_client_escaped_cert", "$tls_client_cert"),
    ("ssl_client_verify", "$tls_client_verify"), ("ssl_client_raw_cert", "$tls_client_pem"), ("ssl_client_cert", "$tls_client_pem_one_line"),
    ("ssl_client_s_dn_legacy", "$tls_client_subject_legacy"), ("ssl_client_i_dn_legacy", "$tls_client_issuer_legacy"),
    ("ssl_client_v_start", "$tls_client_not_before"), ("ssl_client_v_end", "$tls_client_not_after"),
    ("ssl_client_v_remain", "$tls_client_days_left"), ("ssl_client_sigalg", "$tls_client_signature_scheme"),
    ("ssl_curve", "$tls_group"), ("ssl_curves", "$tls_offered_groups"), ("ssl_ciphers", "$tls_offered_ciphers"),
    ("ssl_sigalg", "$tls_signature_scheme"), ("ssl_sigalgs", "$tls_offered_signature_schemes"), ("ssl_session_id", "$tls_session_id"),
    ("ssl_ech_status", ""), ("ssl_ech_outer_server_name", ""),
];

#[rustfmt::skip]
const HTTP: &[(&str, &str)] = &[
    ("scheme", "$scheme"), ("request_method", "$method"), ("server_protocol", "$version"), ("host", "$host"), ("server_name", "$site"),
    ("uri", "$path"), ("document_uri", "$path"), ("args", "$query"), ("query_string", "$query"), ("is_args", "$query_mark"),
    ("request_uri", "$target"), ("request", "$request_line"), ("remote_user", "$user"), ("request_id", "$request_id"),
    ("request_body", "$request_body"),
    ("request_body_file", "$request_body_file"),
    ("request_completion", "$request_completion"),
    ("connection_time", "$connection_time"),
    ("limit_req_status", "$limit_req_status"), ("date_gmt", "$time_http"),
    ("upstream_cache_status", "$cache_status"), ("slice_range", "$slice_range"),
    ("ssl_early_data", "$early_data"),
    ("otel_trace_id", "$trace_id"), ("otel_span_id", "$span_id"), ("otel_parent_id", "$parent_span_id"),
    ("otel_parent_sampled", "$parent_sampled"),
    ("content_length", "$body_length"), ("content_type", "$header_content_type"),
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
    ("upstream_first_byte_time", "$upstream_first_byte_time"),
    ("upstream_session_time", "$upstream_time"), ("ssl_preread_server_name", "$tls_server_name"),
    ("ssl_preread_alpn_protocols", "$tls_alpn"), ("ssl_preread_protocol", "$tls_version"),
];
