//! What is measured: for each workload, its upstream and one second of its load.

use std::net::SocketAddr;

use crate::kit::{Process, Server, iperf3_bytes, tool, wrk_requests};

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
}

impl Workload {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).unwrap().get_name().to_owned()
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Http => "request",
            Self::TcpExchange => "exchange",
            Self::TcpConnect => "connection",
            Self::TcpBulk => "MiB",
        }
    }

    pub fn upstream(self) -> Server {
        match self {
            Self::Http | Self::TcpExchange | Self::TcpConnect => Server::web(&"x".repeat(600)),
            Self::TcpBulk => Server::iperf3(),
        }
    }

    /// The units of work done, or why the round does not count.
    pub fn load(self, target: SocketAddr) -> Result<f64, String> {
        match self {
            Self::Http | Self::TcpExchange => wrk(target, &[]),
            Self::TcpConnect => wrk(target, &["-H", "Connection: close"]),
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
