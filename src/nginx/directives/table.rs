//! The directives that are supported, and those that are errors. `ignored` has the rest.
//!
//! `docs/nginx-directives.md` is generated from both files.

use super::spec::{
    ANY_ARGS, ANYWHERE, BOTH, BOTH_SERVERS, BOTH_TOPS,
    Context::{Http, If, LimitExcept, Location, Main, Server, Stream, StreamServer, Upstream},
    HTTP, HTTP_IF, HTTP_LIMIT_EXCEPT, HTTP_SERVERS, ONE, ONE_OR_MORE, REWRITE, STREAM, Spec,
    Support::{self, Supported, Unsupported, UnsupportedUnless},
    Syntax::{Block, Entries, Flag, Keyword, Simple},
    TUNING, UPSTREAMS, cgi_names, spec, upstream_names,
};

#[rustfmt::skip]
pub const TABLE: &[Spec] = &[
    spec("events http stream", &[Main], Block(0..=0), Supported),
    spec("daemon", &[Main], Flag, Supported),
    spec("pid worker_processes worker_shutdown_timeout", &[Main], ONE, Supported),
    spec("user", &[Main], Simple(1..=2), Supported),
    spec("error_log", &[Main, Http, Server, Location, Stream, StreamServer], ONE_OR_MORE, Supported),
    spec("log_not_found", HTTP, Flag, Supported),
    spec("limit_req_log_level limit_conn_log_level", BOTH, Keyword(&["info", "notice", "warn", "error"]), Supported),
    spec("status_zone", &[Server, Location, StreamServer], ONE, Supported),

    spec("server", BOTH_TOPS, Block(0..=0), Supported),
    spec("upstream", BOTH_TOPS, Block(1..=1), Supported),
    spec("map split_clients", BOTH_TOPS, Entries(2..=2), Supported),
    spec("geo", BOTH_TOPS, Entries(1..=2), Supported),
    spec("match", BOTH_TOPS, Entries(1..=1), Supported),
    spec("log_format limit_conn_zone", BOTH_TOPS, Simple(2..=usize::MAX), Supported),
    spec("limit_req_zone", &[Http], Simple(3..=4), Supported),
    spec("listen server_name", &[Server, StreamServer], ONE_OR_MORE, Supported),

    spec("server resolver", UPSTREAMS, ONE_OR_MORE, Supported),
    spec("keepalive", &[Upstream], Simple(1..=2), Supported),
    spec("keepalive_timeout keepalive_time keepalive_requests", &[Upstream], ONE, Supported),
    spec("sticky", &[Upstream], Simple(2..=usize::MAX), Supported),
    spec("ntlm", &[Upstream], Simple(0..=0), Supported),
    spec("zone", UPSTREAMS, Simple(1..=2), Supported),
    spec("hash", UPSTREAMS, Simple(1..=2), Supported),
    spec("least_conn", UPSTREAMS, Simple(0..=0), Supported),
    spec("random least_time", UPSTREAMS, Simple(0..=2), Supported),
    spec("ip_hash", &[Upstream], Simple(0..=0), Supported),
    spec("health_check", &[Location, StreamServer], ANY_ARGS, Supported),
    spec("health_check_timeout", STREAM, ONE, Supported),

    spec("ssl_certificate ssl_certificate_key ssl_client_certificate ssl_trusted_certificate ssl_verify_depth", BOTH_SERVERS, ONE, Supported),
    spec("ssl_verify_client", BOTH_SERVERS, Keyword(&["on", "off", "optional", "optional_no_ca"]), Supported),
    spec("ssl_password_file ssl_crl ssl_ciphers ssl_ecdh_curve ssl_stapling_file ssl_session_ticket_key", BOTH_SERVERS, ONE, Supported),
    spec("ssl_prefer_server_ciphers ssl_reject_handshake ssl_stapling", BOTH_SERVERS, Flag, Supported),
    spec("ssl_buffer_size", HTTP_SERVERS, ONE, Supported),
    spec("acme_issuer", &[Http], Entries(1..=1), Supported),
    spec("otel_exporter", &[Http], Entries(0..=0), Supported),
    spec("otel_service_name", &[Http], ONE, Supported),
    spec("otel_resource_attr", &[Http], Simple(2..=2), Supported),
    spec("otel_trace otel_span_name", HTTP, ONE, Supported),
    spec("otel_trace_context", HTTP, Keyword(&["extract", "inject", "propagate", "ignore"]), Supported),
    spec("otel_span_attr", HTTP, Simple(2..=2), Supported),
    spec("acme_certificate", &[Server], ONE_OR_MORE, Supported),
    spec("proxy_ssl_ciphers proxy_ssl_crl proxy_ssl_password_file", BOTH, ONE, Supported),
    spec("grpc_ssl_ciphers grpc_ssl_crl grpc_ssl_password_file uwsgi_ssl_ciphers uwsgi_ssl_crl uwsgi_ssl_password_file", HTTP, ONE, Supported),
    spec("ssl_protocols ssl_session_cache", BOTH_SERVERS, ONE_OR_MORE, Supported),
    spec("ssl_session_tickets", BOTH_SERVERS, Flag, Supported),
    spec("ssl_session_timeout", BOTH_SERVERS, ONE, Supported),
    spec("ssl_conf_command", BOTH_SERVERS, Simple(2..=2), Supported),
    spec("proxy_ssl_protocols", BOTH, ONE_OR_MORE, Supported),
    spec("proxy_ssl_verify_depth", BOTH, ONE, Supported),
    spec("proxy_ssl_conf_command", BOTH, Simple(2..=2), Supported),
    spec("grpc_ssl_protocols", HTTP, ONE_OR_MORE, Supported),
    spec("grpc_ssl_verify_depth", HTTP, ONE, Supported),
    spec("grpc_ssl_conf_command", HTTP, Simple(2..=2), Supported),
    spec("http2 underscores_in_headers ignore_invalid_headers", HTTP_SERVERS, Flag, Supported),
    spec("http3 quic_retry ssl_early_data", HTTP_SERVERS, Flag, Supported),
    spec("http3_max_concurrent_streams", HTTP_SERVERS, ONE, Supported),
    spec("client_header_timeout client_header_buffer_size http2_max_concurrent_streams", HTTP_SERVERS, ONE, Supported),
    spec("large_client_header_buffers", HTTP_SERVERS, Simple(2..=2), Supported),

    spec("allow deny", &[Http, Server, Location, LimitExcept, Stream, StreamServer], ONE, Supported),
    spec("access_log", &[Http, Server, Location, If, LimitExcept, Stream, StreamServer], ONE_OR_MORE, Supported),
    spec("set_real_ip_from proxy_connect_timeout proxy_next_upstream_tries proxy_ssl_name proxy_ssl_trusted_certificate \
         proxy_ssl_certificate proxy_ssl_certificate_key", BOTH, ONE, Supported),
    spec("proxy_ssl_verify proxy_ssl_server_name proxy_ssl_session_reuse proxy_socket_keepalive limit_conn_dry_run", BOTH, Flag, Supported),
    spec("proxy_bind", BOTH, Simple(1..=2), Supported),
    spec("limit_conn", BOTH, Simple(2..=2), Supported),
    spec("resolver", BOTH, ONE_OR_MORE, Supported),
    spec("resolver_timeout", BOTH, ONE, Supported),

    spec("proxy_pass return", &[StreamServer], ONE, Supported),
    spec("set", &[StreamServer], Simple(2..=2), Supported),
    spec("proxy_timeout proxy_responses proxy_requests preread_timeout ssl_handshake_timeout proxy_protocol_timeout", STREAM, ONE, Supported),
    spec("proxy_half_close proxy_next_upstream proxy_ssl ssl_preread", STREAM, Flag, Supported),
    spec("proxy_protocol", STREAM, Keyword(&["on", "off", "v2"]), Supported),
    spec("ssl_alpn", STREAM, ONE_OR_MORE, Supported),

    spec("location", &[Server, Location], Block(1..=2), Supported),
    spec("if", &[Server, Location], Block(1..=usize::MAX), Supported),
    spec("limit_except", &[Location], Block(1..=usize::MAX), Supported),
    spec("set", REWRITE, Simple(2..=2), Supported),
    spec("return", REWRITE, Simple(1..=2), Supported),
    spec("rewrite", REWRITE, Simple(2..=3), Supported),
    spec("break", REWRITE, Simple(0..=0), Supported),
    spec("internal", &[Location], Simple(0..=0), Supported),
    spec("stub_status", &[Server, Location], Simple(0..=1), Supported),
    spec("proxy_pass", &[Location, If, LimitExcept], ONE, Supported),
    spec("grpc_pass", &[Location, If], ONE, Supported),
    spec("alias", &[Location], ONE, Supported),
    spec("try_files", &[Server, Location], Simple(2..=usize::MAX), Supported),
    spec("types", HTTP, Entries(0..=0), Supported),
    spec("root charset", HTTP_IF, ONE, Supported),
    spec("gzip", HTTP_IF, Flag, Supported),
    spec("expires", HTTP_IF, Simple(1..=2), Supported),
    spec("add_header add_trailer", HTTP_IF, Simple(2..=3), Supported),
    spec("add_header_inherit add_trailer_inherit", HTTP_IF, Keyword(&["on", "off", "merge"]), Supported),
    spec("error_page", HTTP_IF, Simple(2..=usize::MAX), Supported),
    spec("auth_basic auth_basic_user_file", HTTP_LIMIT_EXCEPT, ONE, Supported),
    spec("satisfy", HTTP, Keyword(&["all", "any"]), Supported),
    spec("proxy_http_version", HTTP, Keyword(&["1.0", "1.1", "2"]), Supported),
    spec("gzip_http_version", HTTP, Keyword(&["1.0", "1.1"]), Supported),
    spec("auth_request real_ip_header default_type client_max_body_size client_body_buffer_size client_body_timeout send_timeout \
         keepalive_requests limit_req_status limit_conn_status gzip_comp_level gzip_min_length proxy_method \
         proxy_read_timeout proxy_hide_header proxy_pass_header grpc_connect_timeout grpc_read_timeout grpc_hide_header \
         grpc_pass_header grpc_next_upstream_tries grpc_ssl_name grpc_ssl_trusted_certificate grpc_ssl_certificate \
         grpc_ssl_certificate_key", HTTP, ONE, Supported),
    spec("real_ip_recursive etag absolute_redirect port_in_redirect server_name_in_redirect recursive_error_pages gzip_vary \
         limit_req_dry_run proxy_intercept_errors proxy_request_buffering proxy_pass_request_body proxy_pass_request_headers \
         grpc_intercept_errors grpc_socket_keepalive grpc_ssl_verify grpc_ssl_server_name grpc_ssl_session_reuse", HTTP, Flag, Supported),
    spec("auth_delay keepalive_time lingering_time lingering_timeout proxy_send_timeout grpc_send_timeout", HTTP, ONE, Supported),
    spec("proxy_buffering", HTTP, Flag, Supported),
    spec("proxy_buffers", HTTP, Simple(2..=2), Supported),
    spec("proxy_buffer_size grpc_buffer_size proxy_max_temp_file_size", HTTP, ONE, Supported),
    spec("proxy_temp_path", HTTP, Simple(1..=4), Supported),
    spec("client_body_in_file_only", HTTP, Keyword(&["on", "off", "clean"]), Supported),
    spec("lingering_close", HTTP, Keyword(&["on", "off", "always"]), Supported),
    spec("proxy_set_header grpc_set_header auth_request_set", HTTP, Simple(2..=2), Supported),
    spec("keepalive_timeout proxy_redirect proxy_cookie_domain proxy_cookie_path grpc_bind", HTTP, Simple(1..=2), Supported),
    spec("index charset_types gzip_types gzip_proxied gzip_disable limit_req client_body_temp_path proxy_next_upstream \
         grpc_next_upstream proxy_ignore_headers grpc_ignore_headers proxy_cookie_flags", HTTP, ONE_OR_MORE, Supported),

    spec(cgi_names!(pass), &[Location, If], ONE, Supported),
    spec(cgi_names!(param), HTTP, Simple(2..=3), Supported),
    spec(cgi_names!(connect_timeout send_timeout read_timeout hide_header pass_header next_upstream_tries buffer_size max_temp_file_size), HTTP, ONE, Supported),
    spec(cgi_names!(buffering request_buffering intercept_errors pass_request_body pass_request_headers socket_keepalive), HTTP, Flag, Supported),
    spec(cgi_names!(next_upstream ignore_headers), HTTP, ONE_OR_MORE, Supported),
    spec(cgi_names!(buffers), HTTP, Simple(2..=2), Supported),
    spec(cgi_names!(bind), HTTP, Simple(1..=2), Supported),
    spec(cgi_names!(temp_path), HTTP, Simple(1..=4), Supported),
    spec("fastcgi_index fastcgi_split_path_info fastcgi_catch_stderr uwsgi_modifier1 uwsgi_modifier2 uwsgi_ssl_name \
         uwsgi_ssl_trusted_certificate uwsgi_ssl_certificate uwsgi_ssl_certificate_key uwsgi_ssl_verify_depth", HTTP, ONE, Supported),
    spec("fastcgi_keep_conn uwsgi_ssl_verify uwsgi_ssl_server_name uwsgi_ssl_session_reuse", HTTP, Flag, Supported),
    spec("uwsgi_ssl_protocols", HTTP, ONE_OR_MORE, Supported),
    spec("uwsgi_ssl_conf_command", HTTP, Simple(2..=2), Supported),

    spec(upstream_names!(cache_path), &[Http], Simple(2..=usize::MAX), Supported),
    spec(upstream_names!(cache cache_key cache_min_uses cache_lock_timeout cache_lock_age cache_max_range_offset limit_rate), HTTP, ONE, Supported),
    spec(upstream_names!(cache_valid cache_methods cache_bypass cache_use_stale no_cache), HTTP, ONE_OR_MORE, Supported),
    spec(upstream_names!(cache_lock cache_revalidate cache_background_update force_ranges ignore_client_abort), HTTP, Flag, Supported),

    spec("slice mirror max_ranges proxy_set_body secure_link secure_link_md5 secure_link_secret brotli_comp_level brotli_min_length \
         zstd_comp_level zstd_min_length", HTTP, ONE, Supported),
    spec("proxy_cache_convert_head mirror_request_body gunzip sub_filter_once sub_filter_last_modified ssi_silent_errors \
         ssi_last_modified autoindex autoindex_exact_size autoindex_localtime", HTTP, Flag, Supported),
    spec("sub_filter_types ssi_types brotli_types zstd_types", HTTP, ONE_OR_MORE, Supported),
    spec("ssi brotli zstd override_charset", HTTP_IF, Flag, Supported),
    spec("limit_rate limit_rate_after", HTTP_IF, ONE, Supported),
    spec("proxy_download_rate proxy_upload_rate", STREAM, ONE, Supported),
    spec("gzip_static brotli_static zstd_static", HTTP, Keyword(&["on", "off", "always"]), Supported),
    spec("autoindex_format", HTTP, Keyword(&["html", "json", "jsonp", "xml"]), Supported),
    spec("early_hints", HTTP, ONE_OR_MORE, Supported),
    spec("sub_filter", HTTP, Simple(2..=2), Supported),
    spec("valid_referers", &[Server, Location], ONE_OR_MORE, Supported),
    spec("empty_gif", &[Location], Simple(0..=0), Supported),

    spec(upstream_names!(store), HTTP, ONE, UnsupportedUnless(&["off"], "use a cache instead")),
    spec("memcached_pass", ANYWHERE, ANY_ARGS, Unsupported("have an application read from memcached, and use `proxy_pass`")),
    spec("add_before_body add_after_body image_filter xslt_stylesheet", ANYWHERE, ANY_ARGS, Unsupported("do this in the application")),
    spec("disable_symlinks", HTTP, ONE_OR_MORE, UnsupportedUnless(&["off"], "convert the config with `evenkeel import`, and set `files.symlinks` in the TOML")),
    spec("merge_slashes", HTTP_SERVERS, ONE, UnsupportedUnless(&["on"], "repeated slashes are always merged for matching, but a `proxy_pass` without a URI passes them on unchanged")),
    spec("userid dav_methods ssl_ocsp", ANYWHERE, ONE_OR_MORE, UnsupportedUnless(&["off"], REMOVE)),
    spec("ssl", HTTP_SERVERS, ONE, UnsupportedUnless(&["off"], "write `listen … ssl`, as nginx has required since 1.25.1")),
    spec("post_action", ANYWHERE, ANY_ARGS, Unsupported("use `mirror` instead")),
    spec("mail pass queue state mp4 flv random_index proxy_ssl_alpn", ANYWHERE, ANY_ARGS, Unsupported(REMOVE)),
];

/// Patterns for whole families of directives. They apply in every context, but only to names that
/// have no row.
pub const WILDCARDS: &[(&str, Support)] = &[
    ("*_by_lua*", Unsupported(NO_SCRIPTS)),
    ("lua_*", Unsupported(NO_SCRIPTS)),
    ("js_*", Unsupported(NO_SCRIPTS)),
    ("perl*", Unsupported(NO_SCRIPTS)),
    ("*_hash_max_size", TUNING),
    ("*_hash_bucket_size", TUNING),
    ("*_temp_path", TUNING),
];

// Advice that several unsupported directives share.
const NO_SCRIPTS: &str =
    "move the script into an upstream, or into a service that `auth_request` calls";
pub const REMOVE: &str = "remove it, or keep nginx for this part of the config";
