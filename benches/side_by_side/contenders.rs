//! Each proxy with one worker: the peers tuned for the workload, evenkeel on its defaults.

use std::net::SocketAddr;

use crate::{
    kit::{Server, evenkeel, find_tool, free_address, pool, pooled_listener},
    workloads::Workload,
};

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Contender {
    Evenkeel,
    Nginx,
    Haproxy,
}

impl Contender {
    /// evenkeel, and then each peer that is installed.
    pub fn all() -> Vec<Self> {
        let peers = [Self::Nginx, Self::Haproxy]
            .into_iter()
            .filter(|peer| find_tool(peer.name()).is_some());
        [Self::Evenkeel].into_iter().chain(peers).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Nginx => "nginx",
            Self::Haproxy => "haproxy",
        }
    }

    pub fn start(self, workload: Workload, upstream: SocketAddr) -> Server {
        let start = match self {
            Self::Evenkeel => start_evenkeel,
            Self::Nginx => start_nginx,
            Self::Haproxy => start_haproxy,
        };
        start(workload, free_address(), upstream)
    }
}

fn start_evenkeel(workload: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    let (protocol, settings) = match workload {
        Workload::Http => ("http", ""),
        Workload::TcpExchange | Workload::TcpConnect => ("tcp", ""),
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
    }
}

fn start_haproxy(workload: Workload, front: SocketAddr, upstream: SocketAddr) -> Server {
    let (global, tuning) = match workload {
        Workload::Http => (
            "",
            "mode http\n http-reuse always\n option forwardfor\n http-request set-header X-Forwarded-Proto http",
        ),
        Workload::TcpExchange | Workload::TcpConnect => ("", "mode tcp"),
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
