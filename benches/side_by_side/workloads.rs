//! The workloads: what each one sends, what it measures, and what evenkeel aims for in it.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// HTTP/1.1 keep-alive, 64 connections, 600-byte responses
    Http,
    /// The same over TLS
    Https,
    /// HTTP/2 over TLS to HTTP/1.1, 8 connections with 8 streams each
    Http2,
    /// A browser's 13 headers, a chunked response and an access log
    Browser,
    /// A POST with a body of 16 KiB
    Post,
    /// A response of 1 MiB, 16 connections
    Download,
    /// A static file of 20 KB
    StaticFile,
    /// A cached response of 600 bytes
    CacheHit,
    /// A page of 600 bytes from php-fpm, on kept connections
    Fastcgi,
    /// The traffic of `http`, with two workers
    TwoWorkers,
    /// The 99th percentile of HTTP's latency, at half of what the slowest proxy can carry
    Latency,
    /// The traffic of `http`, passed on as TCP
    TcpExchange,
    /// A new TCP connection for each exchange
    TcpConnect,
    /// A full TLS handshake for each exchange
    TlsConnect,
    /// One TCP stream at full speed
    TcpBulk,
    /// DNS over UDP, 32 clients, 100 queries in flight
    Dns,
    /// The same queries over TLS, to an upstream over TCP
    DnsTls,
    /// The same queries over UDP, answered from the cache
    DnsCacheHit,
    /// The traffic of `dns`, passed on as plain UDP flows
    Udp,
    /// NTP, with a new client for each request
    Ntp,
    /// DNS between namespaces, with names of mixed length, counting all of the balancer's core
    CoreDns,
    /// The same at a fixed pace
    CoreDnsPaced,
    /// The traffic of `core-dns`, passed on as plain UDP flows
    CoreUdp,
    /// The same at a fixed pace
    CoreUdpPaced,
    /// NTP between namespaces, with a new client for each request
    CoreNtp,
    /// The same at a fixed pace
    CoreNtpPaced,
    /// Instructions for a request with one header, and a 600-byte response with a length
    InstructionsPlain,
    /// The same with an access log
    InstructionsLogged,
    /// Instructions for a request with one header, and a chunked response
    InstructionsChunked,
    /// Instructions for a request with a browser's 13 headers, and a response with a length
    InstructionsBrowser,
    /// Memory with 8,000 idle TCP connections
    IdleTcp,
    /// Memory with 8,000 idle HTTP clients, each after one request
    IdleHttp,
    /// The memory that each of those clients adds
    IdleClient,
    /// The memory that each upload adds, when it pauses after 512 KiB
    PausedUpload,
    /// The memory that each download of 1 MiB adds, when its client stops reading
    SlowDownload,
}

/// What a workload measures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    CpuTime,
    /// All the time that the balancer's core is busy, also with interrupts and BPF.
    CoreTime,
    Latency,
    Instructions,
    Memory,
}

/// The format of the config that evenkeel runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Toml,
    NginxConf,
}

impl Workload {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).unwrap().get_name().to_owned()
    }

    pub fn metric(self) -> Metric {
        match self {
            Self::Latency => Metric::Latency,
            _ if self.on_loopback() != self => Metric::CoreTime,
            Self::InstructionsPlain
            | Self::InstructionsLogged
            | Self::InstructionsChunked
            | Self::InstructionsBrowser => Metric::Instructions,
            Self::IdleTcp
            | Self::IdleHttp
            | Self::IdleClient
            | Self::PausedUpload
            | Self::SlowDownload => Metric::Memory,
            _ => Metric::CpuTime,
        }
    }

    /// Returns the workload whose configs this one uses. That is itself, unless it runs between
    /// namespaces.
    pub fn on_loopback(self) -> Self {
        match self {
            Self::CoreDns | Self::CoreDnsPaced => Self::Dns,
            Self::CoreUdp | Self::CoreUdpPaced => Self::Udp,
            Self::CoreNtp | Self::CoreNtpPaced => Self::Ntp,
            _ => self,
        }
    }

    pub fn is_paced(self) -> bool {
        matches!(self, Self::CoreDnsPaced | Self::CoreUdpPaced | Self::CoreNtpPaced)
    }

    pub fn unit(self) -> &'static str {
        match self.on_loopback() {
            _ if self.metric() == Metric::Instructions => "k/request",
            Self::Latency => "µs",
            Self::Dns | Self::DnsTls | Self::DnsCacheHit | Self::Udp => "µs/query",
            Self::TcpExchange => "µs/exchange",
            Self::TcpConnect | Self::TlsConnect => "µs/connection",
            Self::TcpBulk => "µs/MiB",
            Self::IdleTcp | Self::IdleHttp => "MiB",
            Self::IdleClient => "B/client",
            Self::PausedUpload | Self::SlowDownload => "KiB/client",
            _ => "µs/request",
        }
    }

    /// Returns the least that the best peer's cost over evenkeel's should be.
    pub fn aim(self) -> Option<f64> {
        Some(match self {
            Self::Post
            | Self::Download
            | Self::TwoWorkers
            | Self::CoreDnsPaced
            | Self::CoreUdpPaced
            | Self::CoreNtpPaced => return None,
            Self::CoreDns | Self::CoreUdp => 1.8,
            Self::CoreNtp => 3.5,
            Self::PausedUpload => 0.8,
            Self::InstructionsPlain
            | Self::InstructionsLogged
            | Self::InstructionsChunked
            | Self::InstructionsBrowser
            | Self::Latency
            | Self::SlowDownload => 1.0,
            Self::TcpConnect => 1.05,
            Self::Https
            | Self::Http2
            | Self::IdleHttp
            | Self::TcpExchange
            | Self::TlsConnect
            | Self::TcpBulk
            | Self::StaticFile
            | Self::Fastcgi => 1.1,
            Self::Http => 1.15,
            Self::CacheHit | Self::Dns => 1.3,
            Self::Udp | Self::DnsTls | Self::DnsCacheHit => 1.2,
            Self::Browser => 1.4,
            Self::IdleClient => 1.5,
            Self::IdleTcp => 2.0,
            Self::Ntp => 2.8,
        })
    }

    /// Returns the formats that evenkeel is measured with. The ratios are taken against the first.
    pub fn formats(self) -> &'static [Format] {
        match self {
            _ if self.metric() == Metric::Instructions => &[Format::NginxConf, Format::Toml],
            Self::Browser => &[Format::NginxConf, Format::Toml],
            Self::Http | Self::IdleClient => &[Format::Toml, Format::NginxConf],
            Self::Post
            | Self::Download
            | Self::StaticFile
            | Self::CacheHit
            | Self::Fastcgi
            | Self::TwoWorkers
            | Self::PausedUpload
            | Self::SlowDownload => &[Format::NginxConf],
            _ => &[Format::Toml],
        }
    }

    /// Returns the `protocol` of evenkeel's listener.
    pub fn protocol(self) -> &'static str {
        match self {
            Self::Dns | Self::DnsTls | Self::DnsCacheHit => "dns",
            Self::Udp => "udp",
            Self::Ntp => "ntp",
            Self::TcpExchange
            | Self::TcpConnect
            | Self::TlsConnect
            | Self::TcpBulk
            | Self::IdleTcp => "tcp",
            _ => "http",
        }
    }

    pub fn is_http(self) -> bool {
        self.protocol() == "http"
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Https | Self::Http2 | Self::TlsConnect | Self::DnsTls)
    }

    pub fn has_access_log(self) -> bool {
        matches!(self, Self::Browser | Self::InstructionsLogged)
    }

    pub fn workers(self) -> usize {
        if self == Self::TwoWorkers { 2 } else { 1 }
    }

    /// Returns the headers that each request has besides `Host`.
    pub fn request_headers(self) -> &'static [&'static str] {
        match self {
            Self::Browser | Self::InstructionsBrowser => &BROWSER_HEADERS,
            Self::TcpConnect => &["Connection: close"],
            _ => &[],
        }
    }
}

/// The name of the access log, in the proxy's directory.
pub const ACCESS_LOG: &str = "access.log";

/// What a browser sends besides `Host` when its user follows a link within a site.
const BROWSER_HEADERS: [&str; 12] = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Referer: https://www.example.com/products/index.html",
    "Connection: keep-alive",
    "Cookie: session=4f9c1b7e2a6d48f0b3c5e7a9d1f2c4b6; theme=dark; consent=necessary",
    "Upgrade-Insecure-Requests: 1",
    "Sec-Fetch-Dest: document",
    "Sec-Fetch-Mode: navigate",
    "Sec-Fetch-Site: same-origin",
    "Priority: u=0, i",
];
