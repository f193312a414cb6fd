//! The nginx that evenkeel presents itself as, in `nginx -V` and `$nginx_version`.

/// The version of nginx whose defaults evenkeel follows.
pub const VERSION: &str = "1.31.0";

/// Lists the modules that evenkeel has and lacks, as the `configure` flags that tools look for in
/// `nginx -V`.
pub const CONFIGURE_ARGUMENTS: &str = "--with-http_ssl_module --with-http_v2_module --with-http_realip_module \
    --with-http_auth_request_module --with-http_stub_status_module --with-http_gunzip_module --with-http_gzip_static_module \
    --with-http_secure_link_module --with-http_slice_module --with-http_sub_module --with-stream --with-stream_ssl_module \
    --with-stream_ssl_preread_module --with-stream_realip_module --without-http_userid_module --without-http_memcached_module \
    --without-http_browser_module --without-http_tunnel_module --without-stream_pass_module";

/// The flags to add for the Cargo features of this build.
pub const FEATURE_ARGUMENTS: &str =
    if cfg!(feature = "http3") { " --with-http_v3_module" } else { "" };
