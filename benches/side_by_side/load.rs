//! Puts one round of load on one proxy, and measures its CPU time or its latency.

use std::{fs, net::SocketAddr, process::Command, time::Duration};

use tempfile::TempDir;

use crate::{
    kit::{
        Crowd, Process, Script, Server, dnsperf_queries, iperf3_bytes, let_pass, tool, wrk_requests,
    },
    workloads::Workload,
};

pub struct Load {
    workload: Workload,
    crowd: Crowd,
    files: TempDir,
    /// The requests per second of the `latency` workload.
    request_rate: f64,
}

impl Load {
    pub fn new(workload: Workload, proxies: &[Server]) -> Self {
        let rates = proxies
            .iter()
            .filter(|_| workload == Workload::Latency)
            .map(|proxy| wrk("http", proxy.address, &[]).unwrap());
        Self {
            workload,
            crowd: Crowd::new(),
            files: tempfile::tempdir().unwrap(),
            request_rate: rates.fold(f64::INFINITY, f64::min) / 2.0,
        }
    }

    /// Runs one round. Returns the cost in the workload's unit, or the reason why the round is
    /// void.
    pub fn cost(&mut self, proxy: &Server) -> Result<f64, String> {
        if self.workload == Workload::Latency {
            return self.latency(proxy.address);
        }
        let before = proxy.process.cpu_time();
        let units = self.work(proxy.address)?;
        // Wait for the load's connections to close, so that this round pays for that and not the
        // next.
        let_pass(50);
        Ok(proxy.process.cpu_time().saturating_sub(before).as_secs_f64() * 1e6 / units)
    }

    /// Loads `target` for about a second, and returns the units of work done.
    fn work(&mut self, target: SocketAddr) -> Result<f64, String> {
        let (ip, port) = (target.ip(), target.port());
        match self.workload {
            Workload::Https => wrk("https", target, &[]),
            Workload::Http2 => {
                h2load(&format!("-c8 -m8 -D1 --tls13-ciphers={CIPHER} https://{target}/"))
            }
            Workload::Post => {
                let script = self.files.path().join("post.lua");
                fs::write(&script, "wrk.method = 'POST'\nwrk.body = string.rep('x', 16384)\n")
                    .unwrap();
                wrk("http", target, &["--script", script.to_str().unwrap()])
            }
            // wrk does not count the responses that are unfinished at the end, so they must be few.
            Workload::Download | Workload::Fastcgi => wrk("http", target, &["-c16"]),
            Workload::TlsConnect => {
                let report = run(
                    "openssl",
                    &format!("s_time -new -time 1 -www / -ciphersuites {CIPHER} -connect {target}"),
                );
                let count = report
                    .split(" connections in")
                    .next()
                    .and_then(|before| before.rsplit('\n').next()?.parse().ok());
                count.filter(|&count| count > 0.0 && !report.contains("bytes read 0")).ok_or(report)
            }
            Workload::Dns | Workload::DnsTls | Workload::DnsCacheHit | Workload::Udp => {
                let mode = if self.workload.has_tls() { "dot" } else { "udp" };
                let queries = self.files.path().join("queries");
                fs::write(&queries, "www.example.test A\nwho.test TXT\n").unwrap();
                Ok(dnsperf_queries(&run(
                    "dnsperf",
                    &format!(
                        "-m {mode} -s {ip} -p {port} -c 32 -q 100 -l 1 -d {}",
                        queries.display()
                    ),
                ))? as f64)
            }
            Workload::Ntp => self
                .crowd
                .run(target, Script::NTP, 1_000_000, Duration::from_secs(1))
                .map(f64::from),
            Workload::TcpBulk => Ok(iperf3_bytes(&run(
                "iperf3",
                &format!("--json --time 1 --client {ip} --port {port}"),
            ))? as f64
                / f64::from(1 << 20)),
            workload => {
                let headers = workload.request_headers().iter();
                let arguments: Vec<_> = headers.flat_map(|&header| ["-H", header]).collect();
                wrk("http", target, &arguments)
            }
        }
    }

    fn latency(&self, target: SocketAddr) -> Result<f64, String> {
        let log = self.files.path().join("times");
        fs::write(&log, "").unwrap();
        h2load(&format!(
            "--h1 -c64 -D1 --warm-up-time=200ms --rps={:.0} --log-file={} http://{target}/",
            self.request_rate / 64.0,
            log.display()
        ))?;
        let mut times: Vec<u32> = fs::read_to_string(log)
            .unwrap()
            .lines()
            .filter_map(|line| line.rsplit('\t').next()?.parse().ok())
            .collect();
        times.sort_unstable();
        times
            .get(times.len() * 99 / 100)
            .map(|&time| f64::from(time))
            .ok_or("h2load has logged no request".to_owned())
    }
}

fn wrk(scheme: &str, target: SocketAddr, arguments: &[&str]) -> Result<f64, String> {
    let report = Process::run(
        client("wrk")
            .args(["-t1", "-c64", "-d1s"])
            .args(arguments)
            .arg(format!("{scheme}://{target}/")),
    );
    Ok(wrk_requests(&report.stdout)? as f64)
}

fn h2load(arguments: &str) -> Result<f64, String> {
    let report = run("h2load", arguments);
    let count = report
        .split(" succeeded, 0 failed, 0 errored")
        .next()
        .and_then(|before| before.rsplit(' ').next()?.parse().ok());
    count
        .filter(|&count| {
            count > 0.0 && (arguments.contains("--h1") || report.contains("protocol: h2"))
        })
        .ok_or(report)
}

fn run(program: &str, arguments: &str) -> String {
    Process::run(client(program).args(arguments.split(' '))).stdout
}

fn client(program: &str) -> Command {
    let mut command = tool(program);
    command.env("OPENSSL_CONF", OPENSSL_CONF);
    command
}

const OPENSSL_CONF: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/side_by_side/openssl.cnf");

/// The cipher suite for all TLS clients. wrk has no option for it, and prefers this one.
const CIPHER: &str = "TLS_AES_256_GCM_SHA384";
