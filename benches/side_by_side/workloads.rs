//! What is measured: for each workload, its upstream and one second of its load.

use std::{
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use crate::kit::{
    Crowd, Process, Script, Server, answer_ntp, answer_quickly, dnsperf_queries, free_address,
    iperf3_bytes, tool, wrk_requests,
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// HTTP/1.1 keep-alive, 64 connections, 600-byte responses
    Http,
    /// The same traffic, passed on as TCP
    TcpExchange,
    /// A new TCP connection for each exchange
    TcpConnect,
    /// One TCP stream at full speed
    TcpBulk,
    /// DNS over UDP, 32 clients, 100 queries in flight
    Dns,
    /// NTP, with a new client for each request
    Ntp,
}

/// Serves for as long as it is kept.
pub struct Upstream {
    pub address: SocketAddr,
    server: Option<Server>,
}

impl Workload {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).unwrap().get_name().to_owned()
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Http | Self::Ntp => "request",
            Self::Dns => "query",
            Self::TcpExchange => "exchange",
            Self::TcpConnect => "connection",
            Self::TcpBulk => "MiB",
        }
    }

    pub fn upstream(self) -> Upstream {
        let server = match self {
            Self::Http | Self::TcpExchange | Self::TcpConnect => Server::web(&"x".repeat(600)),
            Self::TcpBulk => Server::iperf3(),
            Self::Dns => Server::nsd("a"),
            // A real server would cost the load's core more than a request costs the proxy.
            Self::Ntp => {
                let address = free_address();
                answer_quickly(UdpSocket::bind(address).unwrap(), answer_ntp);
                return Upstream { address, server: None };
            }
        };
        Upstream { address: server.address, server: Some(server) }
    }

    /// The units of work done, or why the round does not count.
    pub fn load(
        self,
        target: SocketAddr,
        upstream: &Upstream,
        crowd: &mut Crowd,
    ) -> Result<f64, String> {
        match self {
            Self::Http | Self::TcpExchange => wrk(target, &[]),
            Self::TcpConnect => wrk(target, &["-H", "Connection: close"]),
            Self::Dns => {
                let queries = upstream.server.as_ref().unwrap().directory.path().join("queries");
                std::fs::write(&queries, "www.example.test A\nwho.test TXT\n").unwrap();
                let arguments =
                    format!("-s {} -p {} -c 32 -q 100 -l 1 -d", target.ip(), target.port());
                Ok(dnsperf_queries(
                    &Process::run(tool("dnsperf").args(arguments.split(' ')).arg(queries)).stdout,
                )? as f64)
            }
            Self::Ntp => {
                crowd.run(target, Script::NTP, 1_000_000, Duration::from_secs(1)).map(f64::from)
            }
            Self::TcpBulk => {
                let arguments =
                    format!("--json --time 1 --client {} --port {}", target.ip(), target.port());
                let report = Process::run(tool("iperf3").args(arguments.split(' '))).stdout;
                Ok(iperf3_bytes(&report)? as f64 / f64::from(1 << 20))
            }
        }
    }
}

fn wrk(target: SocketAddr, arguments: &[&str]) -> Result<f64, String> {
    let report = Process::run(
        tool("wrk").args(["-t1", "-c64", "-d1s"]).args(arguments).arg(format!("http://{target}/")),
    );
    Ok(wrk_requests(&report.stdout)? as f64)
}
