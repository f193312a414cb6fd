//! The config of each proxy. The peers are tuned for the workload, and evenkeel's TOML keeps the
//! defaults.

use std::{net::SocketAddr, path::Path};

use crate::{
    kit::{free_port, pool, pooled_listener},
    workloads::{ACCESS_LOG, Metric, Workload},
};

/// What the configs are made from.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub workload: Workload,
    /// The address that the proxy listens on.
    pub front: SocketAddr,
    pub upstream: SocketAddr,
    /// The workloads between namespaces have two upstreams.
    pub second_upstream: Option<SocketAddr>,
    /// A file with a certificate and its key.
    pub pem: &'a Path,
    /// The directory with the static file and the PHP script.
    pub root: &'a Path,
}

impl Setup<'_> {
    fn upstreams(self) -> Vec<SocketAddr> {
        [self.upstream].into_iter().chain(self.second_upstream).collect()
    }

    pub fn toml(self) -> String {
        let Self { workload, front, pem, .. } = self;
        let mut lines = vec![
            format!("workers = {}", workload.workers()),
            pooled_listener(workload.protocol(), front),
        ];
        if workload.has_tls() {
            lines.push(format!("tls.cert = '{}'", pem.display()));
        }
        if workload.has_access_log() {
            lines.push(format!("access_log.path = '{ACCESS_LOG}'"));
        }
        if workload == Workload::DnsCacheHit {
            lines.push("answer_cache = true".to_owned());
        }
        lines.push(pool(&self.upstreams()));
        // iperf3 would mistake a health check for a client. Instructions are compared with those
        // from the nginx.conf, which has no checks.
        if workload == Workload::TcpBulk || workload.metric() == Metric::Instructions {
            lines.push("health.check = 'none'".to_owned());
        }
        lines.join("\n")
    }

    /// Returns the file that both nginx and evenkeel run.
    pub fn nginx_conf(self) -> String {
        let workers = self.workload.workers();
        // nginx allocates memory for this many connections when it starts.
        let connections = if self.workload == Workload::IdleTcp { 17_500 } else { 9000 };
        let block = if self.workload.is_http() { self.nginx_http() } else { self.nginx_stream() };
        format!(
            "worker_processes {workers}; pid nginx.pid; error_log stderr crit;
             events {{ worker_connections {connections}; multi_accept on; }}
             {block}"
        )
    }

    fn nginx_http(self) -> String {
        let Self { workload, upstream, .. } = self;
        let listen = self.nginx_listen();
        let access_log = if workload.has_access_log() { ACCESS_LOG } else { "off" };
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path .;"))
            .concat();
        let tuning = match workload {
            // With the default buffers, nginx would put part of each response into a file.
            Workload::Download => "proxy_buffers 16 64k;",
            // With the default buffer, nginx would put each body into a file.
            Workload::Post => "client_body_buffer_size 32k;",
            Workload::PausedUpload => "client_max_body_size 100m;",
            Workload::CacheHit => "proxy_cache pages; proxy_cache_valid 1h;",
            _ => "",
        };
        let root = self.root.display();
        // The caches of open files are nginx's best settings for a static file and for a cache hit.
        let (top, location) = match workload {
            Workload::StaticFile => (
                "sendfile on; tcp_nopush on; open_file_cache max=100;",
                format!("root {root}; try_files /file.html =404;"),
            ),
            Workload::Fastcgi => (
                "",
                format!("root {root}; fastcgi_pass app; fastcgi_keep_conn on; {FASTCGI_PARAMS}"),
            ),
            Workload::CacheHit => (
                "proxy_cache_path cache keys_zone=pages:1m; open_file_cache max=100;",
                format!("{PROXY_PASS} {tuning}"),
            ),
            _ => ("", format!("{PROXY_PASS} {tuning}")),
        };
        format!(
            "http {{
                 access_log {access_log}; keepalive_requests 100000000; {temp_paths}
                 upstream app {{ server {upstream}; keepalive 128; keepalive_requests 100000000; }}
                 {top} server {{ {listen} location / {{ {location} }} }}
             }}"
        )
    }

    fn nginx_stream(self) -> String {
        let (balance, tuning) = match self.workload {
            Workload::TcpBulk => ("", "proxy_buffer_size 256k;"),
            Workload::Ntp => {
                ("hash $remote_addr consistent;", "proxy_responses 1; proxy_timeout 1s;")
            }
            // For DNS, one session for each client is nginx's cheapest mode, although it does not
            // balance single queries.
            _ => ("", ""),
        };
        let servers = self.upstreams().into_iter().map(|upstream| format!("server {upstream};"));
        let servers = servers.collect::<Vec<_>>().concat();
        let listen = self.nginx_listen();
        format!(
            "stream {{
                 upstream app {{ {balance} {servers} }}
                 server {{ {listen} proxy_pass app; {tuning} }}
             }}"
        )
    }

    fn nginx_listen(self) -> String {
        let options = match self.workload {
            Workload::Dns | Workload::Udp | Workload::Ntp => "udp reuseport rcvbuf=4m",
            Workload::Https | Workload::TlsConnect => "backlog=4096 ssl",
            Workload::Http2 => "backlog=4096 ssl http2",
            Workload::TwoWorkers => "backlog=4096 reuseport",
            _ => "backlog=4096",
        };
        let listen = format!("listen {} {options};", self.front);
        if !self.workload.has_tls() {
            return listen;
        }
        let pem = self.pem.display();
        format!("{listen} ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_protocols TLSv1.3;")
    }

    /// Returns HAProxy's config. Its access log goes to stdout, since it cannot open a file for it.
    pub fn haproxy_cfg(self) -> String {
        let Self { workload, front, upstream, pem, .. } = self;
        let threads = workload.workers();
        let global =
            if workload == Workload::TcpBulk { "tune.pipesize 524288" } else { "maxconn 8200" };
        let mode = match workload {
            Workload::TcpBulk => "mode tcp\n option splice-request\n option splice-response",
            _ if workload.is_http() => {
                "mode http\n http-reuse always\n option forwardfor
                 http-request set-header X-Forwarded-Proto http"
            }
            _ => "mode tcp",
        };
        let mut bind = format!("bind {front}");
        if workload.has_tls() {
            bind = format!("{bind} ssl crt {} ssl-min-ver TLSv1.3", pem.display());
        }
        if workload == Workload::Http2 {
            bind += " alpn h2";
        }
        let log = if workload.has_access_log() { HAPROXY_COMBINED_LOG } else { "" };
        format!(
            "global\n nbthread {threads}\n {global}
             defaults\n timeout connect 5s\n timeout client 60s\n timeout server 60s
             listen bench\n {bind}\n {mode}\n {log}\n server app {upstream}\n"
        )
    }

    pub fn dnsdist_conf(self) -> String {
        let Self { workload, front, pem, .. } = self;
        let pem = pem.display();
        let new_server = |upstream| {
            format!(
                "newServer({{ address = '{upstream}', checkName = 'www.test.', maxInFlight = 256 }})"
            )
        };
        let servers = self.upstreams().into_iter().map(new_server).collect::<Vec<_>>().join("\n");
        // `maxInFlight` lets dnsdist pipeline queries, from clients and to its upstream.
        let listen = match workload {
            Workload::DnsTls => format!(
                "setLocal('127.0.0.1:{}') setMaxTCPClientThreads(1)
                 addTLSLocal('{front}', '{pem}', '{pem}', {{ maxInFlight = 256, minTLSVersion = 'tls1.3' }})",
                free_port()
            ),
            _ => format!("setLocal('{front}')"),
        };
        let cache = match workload {
            Workload::DnsCacheHit => "getPool(''):setCache(newPacketCache(100000))",
            _ => "",
        };
        // Without the first line, dnsdist would query its vendor's name servers for security
        // notices.
        format!(
            "setSecurityPollSuffix('')
             {listen}
             setUDPMultipleMessagesVectorSize(32)
             {servers}
             {cache}"
        )
    }
}

const PROXY_PASS: &str =
    "proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';
    proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $remote_addr;
    proxy_set_header X-Forwarded-Proto $scheme;";

/// The parameters of the stock `fastcgi.conf`, for one script.
const FASTCGI_PARAMS: &str = "fastcgi_param SCRIPT_FILENAME $document_root/index.php;
    fastcgi_param QUERY_STRING $query_string; fastcgi_param REQUEST_METHOD $request_method;
    fastcgi_param CONTENT_TYPE $content_type; fastcgi_param CONTENT_LENGTH $content_length;
    fastcgi_param SCRIPT_NAME $fastcgi_script_name; fastcgi_param REQUEST_URI $request_uri;
    fastcgi_param DOCUMENT_URI $document_uri; fastcgi_param DOCUMENT_ROOT $document_root;
    fastcgi_param SERVER_PROTOCOL $server_protocol; fastcgi_param REQUEST_SCHEME $scheme;
    fastcgi_param HTTPS $https if_not_empty; fastcgi_param GATEWAY_INTERFACE CGI/1.1;
    fastcgi_param SERVER_SOFTWARE nginx/$nginx_version; fastcgi_param REMOTE_ADDR $remote_addr;
    fastcgi_param REMOTE_PORT $remote_port; fastcgi_param SERVER_ADDR $server_addr;
    fastcgi_param SERVER_PORT $server_port; fastcgi_param SERVER_NAME $server_name;
    fastcgi_param REDIRECT_STATUS 200;";

const HAPROXY_COMBINED_LOG: &str = r#"log stdout format raw local0
    capture request header Referer len 128
    capture request header User-Agent len 128
    log-format '%ci - - [%trl] "%r" %ST %B "%[capture.req.hdr(0)]" "%[capture.req.hdr(1)]"'"#;
