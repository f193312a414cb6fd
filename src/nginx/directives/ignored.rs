//! The directives that are accepted but have no effect.
//!
//! A directive is `Harmless` only if ignoring it can change nothing but speed or memory use. Every
//! other one causes a warning that states the consequence.

use super::spec::{
    BOTH, BOTH_SERVERS,
    Context::{Events, Http, If, Main, ServerIf, Stream},
    HTTP, HTTP_ANY_IF, HTTP_IF, HTTP_SERVERS, ONE, ONE_OR_MORE, STREAM, Spec,
    Support::{Harmless, Ignored, IgnoredUnless},
    Syntax::{Entries, Flag, Simple},
    TUNING, UNUSED, UPSTREAMS, cgi_names, spec, upstream_names,
};

#[rustfmt::skip]
pub const IGNORED: &[Spec] = &[
    spec("timer_resolution pcre_jit lock_file", &[Main], ONE, TUNING),
    spec("thread_pool", &[Main], Simple(2..=3), TUNING),
    spec("use multi_accept accept_mutex accept_mutex_delay epoll_events worker_aio_requests", &[Events], ONE, TUNING),
    spec("sendfile sendfile_max_chunk tcp_nopush aio aio_write directio directio_alignment read_ahead postpone_output send_lowat \
         connection_pool_size request_pool_size client_body_in_single_buffer proxy_send_lowat", HTTP_IF, ONE, TUNING),
    spec("output_buffers gzip_buffers gunzip_buffers brotli_buffers zstd_buffers", HTTP, Simple(2..=2), TUNING),
    spec("ssl_object_cache_inheritable", &[Main], Flag, TUNING),
    spec("open_log_file_cache", BOTH, Simple(1..=4), TUNING),
    spec("http2_recv_buffer_size http2_pool_size http2_body_preread_size http2_streams_index_size http2_chunk_size", HTTP, ONE, TUNING),
    spec("open_file_cache_valid open_file_cache_min_uses open_file_cache_errors subrequest_output_buffer_size", HTTP, ONE, TUNING),
    spec("brotli_window gzip_window gzip_hash ssi_min_file_chunk ssi_value_length ssi_ignore_recycled_buffers fastcgi_send_lowat", HTTP, ONE, TUNING),
    spec(upstream_names!(store_access), HTTP, Simple(1..=3), UNUSED),
    spec("quic_bpf", &[Main], Flag, Harmless("has no effect: a QUIC connection always follows its client to another address, without privileges")),
    spec("quic_gso http3_stream_buffer_size quic_active_connection_id_limit", HTTP_SERVERS, ONE, TUNING),
    spec("http2_max_concurrent_pushes http2_max_requests http2_max_field_size http2_max_header_size http2_recv_timeout \
         http2_idle_timeout http2_push_preload http2_push", HTTP, ONE, Harmless("is obsolete, and has no effect in nginx either")),
    spec("load_module", &[Main], ONE, Harmless("has no effect: evenkeel loads no modules, and reports each of a module's directives that it does not know")),

    spec("master_process", &[Main], Flag, IgnoredUnless(&["off"], "has no effect: evenkeel is one process, and its workers are threads")),
    spec("worker_rlimit_nofile", &[Main], ONE, Ignored("has no effect: evenkeel raises its limit on open files to the hard limit that it is started with")),
    spec("worker_rlimit_core working_directory debug_points", &[Main], ONE, Ignored("has no effect: core dumps follow the limits and the directory that evenkeel is started with")),
    spec("worker_priority", &[Main], ONE, IgnoredUnless(&["0"], "has no effect: workers keep the priority that evenkeel is started with; use `nice`")),
    spec("worker_cpu_affinity", &[Main], ONE_OR_MORE, Ignored("has no effect: workers run on any CPU that the process may use; use `taskset` or a cpuset")),
    spec("env", &[Main], ONE, Ignored("has no effect: evenkeel keeps the environment that it is started with, so set TZ there")),
    spec("worker_connections", &[Events], ONE, Ignored("has no effect: connections are limited only by the number of open files")),
    spec("debug_connection", &[Events], ONE, Ignored("has no effect: the error log has one level for all clients")),

    spec("log_subrequest", HTTP, Flag, IgnoredUnless(&["off"], "has no effect: subrequests are not logged")),
    spec("rewrite_log uninitialized_variable_warn", HTTP_ANY_IF, Flag, IgnoredUnless(&["off"], "has no effect: rewrites and variables are not logged")),

    spec("status_zone", &[Http, If, ServerIf, Stream], ONE, Ignored("has no effect directly in `http`, `stream` or an `if`; put it into a `server` or a `location`")),
    spec("tcp_nodelay", BOTH, Flag, IgnoredUnless(&["on"], "has no effect: TCP_NODELAY is always on")),
    spec("reset_timedout_connection", HTTP, Flag, IgnoredUnless(&["off"], "has no effect: an idle connection that times out is closed, not reset")),
    spec("keepalive_disable", HTTP, Simple(1..=2), IgnoredUnless(&["none"], "has no effect: keep-alive is offered to every browser")),
    spec("keepalive_min_timeout", HTTP, ONE, IgnoredUnless(&["1s"], "has no effect: during a graceful shutdown, an idle connection stays open for 1 s")),
    spec("preread_buffer_size", STREAM, ONE, IgnoredUnless(&["32k"], "has no effect: a TLS ClientHello may be up to 32 KiB long")),
    spec("server_tokens", HTTP, ONE, IgnoredUnless(&["off"], "has no effect: the `Server` header is `evenkeel`, with no version")),
    spec("msie_padding", HTTP, Flag, IgnoredUnless(&["off"], "has no effect: error pages are not padded")),
    spec("msie_refresh", HTTP, Flag, IgnoredUnless(&["off"], "has no effect: Internet Explorer gets ordinary redirects")),
    spec("chunked_transfer_encoding", HTTP, Flag, IgnoredUnless(&["on"], "has no effect: HTTP/1.1 clients always get chunked encoding when the length is unknown")),
    spec("source_charset", HTTP_IF, ONE, Ignored("has no effect: bodies are never converted to another character set")),

    spec("charset_map", &[Http], Entries(2..=2), Ignored("has no effect: bodies are never converted to another character set")),
    spec("proxy_pass_trailers", HTTP, Flag, IgnoredUnless(&["on"], "has no effect: an upstream's trailers are always passed on")),
    spec("max_headers", HTTP_SERVERS, ONE, Ignored("has no effect: a request's header is limited by its size, in `large_client_header_buffers`")),
    spec("open_file_cache", HTTP, Simple(1..=2), Harmless("has no effect: evenkeel always keeps files open, and notices a change to one at once")),
    spec("if_modified_since", HTTP, ONE, IgnoredUnless(&["exact"], "has no effect: a client gets 304 only if it sends the file's exact date")),

    spec(upstream_names!(busy_buffers_size temp_file_write_size), HTTP, ONE, TUNING),
    spec("proxy_buffer_size", STREAM, ONE, Harmless("is tuning in `stream`, and has no effect there")),
    spec(concat!("proxy_next_upstream_timeout grpc_next_upstream_timeout", cgi_names!(next_upstream_timeout)), BOTH, ONE, IgnoredUnless(&["0"], "has no effect: each attempt gets its full timeouts, however long the earlier ones took")),
    spec("resolver_timeout", UPSTREAMS, ONE, Ignored("has no effect in an `upstream`: each name server has 2 s to answer, and the last known addresses are kept if none does")),

    spec("ssl_certificate_cache proxy_ssl_certificate_cache grpc_ssl_certificate_cache uwsgi_ssl_certificate_cache", BOTH, Simple(1..=3), TUNING),
    spec("acme_shared_zone", &[Http], ONE, TUNING),
    spec("ssl_dhparam", BOTH, ONE, Ignored("has no effect: there are no DHE cipher suites, so a client without ECDHE cannot connect")),
    spec("http3_hq", HTTP_SERVERS, Flag, IgnoredUnless(&["off"], "has no effect: HTTP/0.9 is not offered over QUIC")),
    spec("quic_host_key", HTTP_SERVERS, ONE, Ignored("has no effect: each process generates its own keys, so after a restart a client's old connection times out instead of being reset")),
    spec("ssl_early_data", STREAM, Flag, IgnoredUnless(&["off"], "has no effect in `stream`, where early data is not accepted, so a client sends its request after the handshake")),
    spec("ssl_certificate_compression", BOTH_SERVERS, Flag, IgnoredUnless(&["off"], "has no effect: certificates are sent uncompressed")),
    spec("ssl_ocsp_cache ssl_ocsp_responder", BOTH_SERVERS, ONE, UNUSED),
    spec("ssl_stapling_verify ssl_stapling_responder", BOTH_SERVERS, ONE, UNUSED),
];
