//! Runs real servers, such as nginx, HAProxy and nsd, each with its files in a temporary directory.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use tempfile::TempDir;

use super::{Process, UdpClient, dns, free_address, is_refused, until};

/// Looks for a program on `PATH`, and then in `/usr/sbin`, which is not on every user's `PATH`.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|path| path.is_file())
}

#[track_caller]
pub fn tool(name: &str) -> Command {
    Command::new(
        find_tool(name)
            .unwrap_or_else(|| panic!("{name} is not installed; .ci/run lists the packages")),
    )
}

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    pub directory: TempDir,
}

impl Server {
    /// Writes `files` to a temporary directory, and runs `command` there.
    pub fn spawn(command: &mut Command, address: SocketAddr, files: &[(&str, &[u8])]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(directory.path().join(name), content).unwrap();
        }
        Self { process: Process::spawn(command.current_dir(&directory)), address, directory }
    }

    #[track_caller]
    pub fn ready_when(mut self, mut ready: impl FnMut(&Self) -> bool) -> Self {
        until("the server is ready", || {
            assert!(self.process.is_running(), "the server has exited: {}", self.process.stdout());
            ready(&self)
        });
        self
    }

    #[track_caller]
    pub fn accepting(self) -> Self {
        self.ready_when(|server| !is_refused(server.address))
    }

    #[track_caller]
    pub fn answering(self, datagram: &[u8]) -> Self {
        let client = UdpClient::to(self.address);
        self.ready_when(|_| {
            client.send(datagram);
            client.receive_within(Duration::from_millis(100)).is_some()
        })
    }

    /// Starts nginx with `body` inside its `http` block.
    pub fn nginx_http(address: SocketAddr, body: &str) -> Self {
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let http =
            format!("http {{ access_log off; keepalive_requests 100000000; {temporary} {body} }}");
        Self::nginx(address, "", &http).accepting()
    }

    /// Starts php-fpm with `settings` in its only pool.
    pub fn php_fpm(settings: &str) -> Self {
        let address = free_address();
        let config = format!(
            "[global]\nerror_log = error.log\n[www]\nlisten = {address}\npm = static\n{settings}\n"
        );
        // Debian puts the version of PHP into the program's name.
        let program = (0..10).find_map(|minor| find_tool(&format!("php-fpm8.{minor}")));
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$0" --nodaemonize -R --prefix "$PWD" -y "$PWD/fpm.conf""#]);
        command.arg(program.expect("php-fpm is not installed"));
        Self::spawn(&mut command, address, &[("fpm.conf", config.as_bytes())]).accepting()
    }

    /// Starts nginx with `body` inside its `stream` block.
    pub fn nginx_stream(address: SocketAddr, body: &str) -> Self {
        let module = Path::new("/usr/lib/nginx/modules/ngx_stream_module.so");
        let load = if module.exists() {
            format!("load_module {};", module.display())
        } else {
            String::new()
        };
        Self::nginx(address, &load, &format!("stream {{ {body} }}"))
    }

    fn nginx(address: SocketAddr, modules: &str, blocks: &str) -> Self {
        let config = format!(
            "{modules} daemon off; master_process off; pid nginx.pid; error_log stderr crit; \
             events {{ worker_connections 9000; multi_accept on; }} {blocks}"
        );
        let arguments = ["-p", "./", "-c", "nginx.conf", "-e", "stderr"];
        Self::spawn(tool("nginx").args(arguments), address, &[("nginx.conf", config.as_bytes())])
    }

    /// Starts an nginx that answers every request with `text`.
    pub fn web(text: &str) -> Self {
        let address = free_address();
        Self::nginx_http(
            address,
            &format!("server {{ listen {address} backlog=4096; return 200 '{text}'; }}"),
        )
    }

    /// Starts HAProxy with one thread, and with `sections` after its `defaults`.
    pub fn haproxy(address: SocketAddr, sections: &str) -> Self {
        let config = format!(
            "global\n nbthread 1\n\
             defaults\n timeout connect 5s\n timeout client 60s\n timeout server 60s\n{sections}\n"
        );
        Self::spawn(
            tool("haproxy").args(["-db", "-f", "haproxy.cfg"]),
            address,
            &[("haproxy.cfg", config.as_bytes())],
        )
        .accepting()
    }

    /// Starts an iperf3 server, which takes one client at a time.
    pub fn iperf3() -> Self {
        let address = free_address();
        let arguments =
            format!("--server --bind {} --port {} --forceflush", address.ip(), address.port());
        Self::spawn(tool("iperf3").args(arguments.split(' ')), address, &[])
            .ready_when(|server| server.process.stdout().contains("listening"))
    }

    /// Starts nsd for the zone `test.`. There, `who` is a TXT record that holds `name`, `big` is
    /// one that is too large for UDP without EDNS, and every other name has the address 192.0.2.1.
    pub fn nsd(name: &str) -> Self {
        Self::nsd_at(free_address(), name)
    }

    pub fn nsd_at(address: SocketAddr, name: &str) -> Self {
        let config = format!(
            "server:\n ip-address: {}@{}\n server-count: 1\n username: \"\"\n zonesdir: \".\"\n database: \"\"\n \
             pidfile: \"\"\n zonelistfile: \"zones\"\n xfrdfile: \"\"\n xfrdir: \".\"\n rrl-ratelimit: 0\n\
             remote-control:\n control-enable: no\n\
             key:\n name: key\n algorithm: hmac-sha256\n secret: \"{NSD_KEY}\"\n\
             zone:\n name: test\n zonefile: test.zone\n provide-xfr: 127.0.0.1 NOKEY\n",
            address.ip(),
            address.port()
        );
        let big = format!(" \"{}\"", "x".repeat(250)).repeat(8);
        let zone = format!(
            "$ORIGIN test.\n$TTL 60\n@ SOA ns admin 1 60 60 60 60\n@ NS ns\n* A 192.0.2.1\nwho TXT \"{name}\"\nbig TXT{big}\n"
        );
        let files = [("nsd.conf", config.as_bytes()), ("test.zone", zone.as_bytes())];
        Self::spawn(tool("nsd").args(["-d", "-c", "nsd.conf"]), address, &files)
            .answering(&dns::query(1, "test", dns::A))
    }
}

/// The secret of the TSIG key named `key`.
pub const NSD_KEY: &str = "ZXZlbmtlZWwgdGVzdCBrZXksIG5vIHNlY3JldA==";

/// Returns the number of queries in a dnsperf report, or the report as an error if any was lost or
/// failed.
pub fn dnsperf_queries(report: &str) -> Result<u64, String> {
    let number_after =
        |label: &str| report.split(label).nth(1)?.split_whitespace().next()?.parse().ok();
    let sent = number_after("Queries sent:")
        .filter(|&sent| sent > 0 && number_after("NOERROR") == Some(sent));
    sent.ok_or_else(|| report.to_owned())
}

/// Returns the number of requests in a wrk report, or the report as an error if any failed.
pub fn wrk_requests(report: &str) -> Result<u64, String> {
    let count = report
        .split(" requests in")
        .next()
        .and_then(|before| before.rsplit(' ').next()?.parse().ok());
    count
        .filter(|&count| {
            count > 0 && !report.contains("Socket errors") && !report.contains("Non-2xx")
        })
        .ok_or_else(|| report.to_owned())
}

/// Returns the bytes received, according to iperf3's JSON report.
pub fn iperf3_bytes(report: &str) -> Result<u64, String> {
    let report: serde_json::Value =
        serde_json::from_str(report).map_err(|error| error.to_string())?;
    report["end"]["sum_received"]["bytes"].as_u64().ok_or_else(|| report["error"].to_string())
}
