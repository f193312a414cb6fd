//! Each proxy with one worker: the peers tuned for the workload, evenkeel on its defaults.

use std::net::SocketAddr;

use crate::{
    kit::{Server, dns, evenkeel, find_tool, free_address, ntp, pool, pooled_listener, tool},
    workloads::Workload,
};

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Contender {
    Evenkeel,
    Nginx,
    Haproxy,
    Dnsdist,
}

impl Contender {
    /// evenkeel, and then each peer that can do the work and is installed.
    pub fn all_for(workload: Workload) -> Vec<Self> {
        let able: &[Self] = match workload {
            Workload::Dns => &[Self::Nginx, Self::Dnsdist],
            Workload::Ntp => &[Self::Nginx],
            _ => &[Self::Nginx, Self::Haproxy],
        };
        let peers = able.iter().copied().filter(|peer| find_tool(peer.name()).is_some());
        [Self::Evenkeel].into_iter().chain(peers).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Nginx => "nginx",
            Self::Haproxy => "haproxy",
            Self::Dnsdist => "dnsdist",
        }
    }

    pub fn start(self, workload: Workload, upstream: SocketAddr) -> Server {
        let start = match self {
            Self::Evenkeel => start_evenkeel,
            Self::Nginx => start_nginx,
            Self::Haproxy => start_haproxy,
            Self::Dnsdist => start_dnsdist,
        };
        start(workload, free_address(), upstream)
    }
}

fn start_evenkeel(workload: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    let (protocol, settings) = match workload {
        Workload::Http => ("http", ""),
        Workload::TcpExchange | Workload::TcpConnect => ("tcp", ""),
        Workload::Dns => ("dns", ""),
        Workload::Ntp => ("ntp", ""),
        // iperf3 would take a health check for a client.
        Workload::TcpBulk => ("tcp", "health.check = 'none'"),
    };
    let config = format!(
        "workers = 1\nadmin.listen = '{}'{}{}{settings}",
        free_address(),
        pooled_listener(protocol, front),
        pool(&[upstream])
    );
    Server::spawn(
        evenkeel().args(["run", "-c", "lb.toml"]),
        front,
        &[("lb.toml", config.as_bytes())],
    )
    .ready_when(|server| server.process.stderr().contains("config applied"))
}

fn start_nginx(workload: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    let stream = |tuning: &str| {
        Server::nginx_stream(
            front,
            &format!("server {{ listen {front} backlog=4096; proxy_pass {upstream}; {tuning} }}"),
        )
        .accepting()
    };
    let datagrams = |balance: &str, tuning: &str, probe: &[u8]| {
        let server = format!(
            "server {{ listen {front} udp reuseport rcvbuf=4m; proxy_pass app; {tuning} }}"
        );
        Server::nginx_stream(
            front,
            &format!("upstream app {{ {balance} server {upstream}; }} {server}"),
        )
        .answering(probe)
    };
    match workload {
        Workload::Http => Server::nginx_http(
            front,
            &format!(
                "upstream app {{ server {upstream}; keepalive 128; keepalive_requests 100000000; }}
                 server {{ listen {front} backlog=4096; location / {{
                     proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';
                     proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $remote_addr;
                     proxy_set_header X-Forwarded-Proto $scheme;
                 }} }}"
            ),
        ),
        Workload::TcpExchange | Workload::TcpConnect => stream(""),
        Workload::TcpBulk => stream("proxy_buffer_size 256k;"),
        // Keeping a session for each client is its cheapest way, though it balances no single query.
        Workload::Dns => datagrams("", "", &dns::query(1, "test", dns::A)),
        Workload::Ntp => datagrams("hash $remote_addr consistent;", "proxy_responses 1; proxy_timeout 1s;", &ntp::request(1)),
    }
}

fn start_haproxy(workload: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    let (global, tuning) = match workload {
        Workload::Http => (
            "",
            "mode http\n http-reuse always\n option forwardfor\n http-request set-header X-Forwarded-Proto http",
        ),
        Workload::TcpExchange | Workload::TcpConnect => ("", "mode tcp"),
        Workload::Dns | Workload::Ntp => unreachable!("HAProxy does not pass on UDP"),
        Workload::TcpBulk => {
            ("tune.pipesize 524288", "mode tcp\n option splice-request\n option splice-response")
        }
    };
    Server::haproxy(
        front,
        &format!(
            "global\n {global}\nlisten bench\n bind {front}\n {tuning}\n server app {upstream}"
        ),
    )
}

fn start_dnsdist(_: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    // Without the first line, dnsdist asks its makers' name servers about its version.
    let config = format!(
        "setSecurityPollSuffix('')
         setLocal('{front}')
         setUDPMultipleMessagesVectorSize(32)
         newServer({{ address = '{upstream}', checkName = 'www.test.' }})"
    );
    let arguments = ["--supervised", "--disable-syslog", "-C", "dnsdist.conf"];
    Server::spawn(tool("dnsdist").args(arguments), front, &[("dnsdist.conf", config.as_bytes())])
        .answering(&dns::query(1, "test", dns::A))
}
