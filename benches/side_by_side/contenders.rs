//! The proxies that are compared, and how each one is started.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    configs::Setup,
    instructions::under_callgrind,
    kit::{Server, dns, find_tool, free_address, ntp},
    namespaces::INTERFACES,
    workloads::{ACCESS_LOG, Format, Metric, Workload},
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    /// evenkeel, from TOML
    EvenkeelToml,
    /// evenkeel, from the same nginx.conf as nginx
    EvenkeelConf,
    /// evenkeel, from TOML with `fast_path`
    FastPath,
    /// No proxy: the clients reach an upstream through the kernel's IP forwarding
    Routing,
    /// The build of evenkeel that --against names
    OtherBuild,
    /// The system's nginx
    Nginx,
    /// The nginx that .ci/run installs
    #[value(name = "nginx-1.31")]
    #[serde(rename = "nginx-1.31")]
    CurrentNginx,
    Haproxy,
    Dnsdist,
}

impl Contender {
    /// Returns evenkeel, and then each peer that supports the workload and is installed.
    pub fn all_for(workload: Workload) -> Vec<Self> {
        if workload.metric() == Metric::CoreTime {
            let on_sockets = Self::all_for(workload.on_loopback());
            return [vec![Self::FastPath], on_sockets, vec![Self::Routing]].concat();
        }
        let ours = workload.formats().iter().map(|format| match format {
            Format::Toml => Self::EvenkeelToml,
            Format::NginxConf => Self::EvenkeelConf,
        });
        // nginx has no DNS cache, and cannot balance the queries of a connection.
        if matches!(workload, Workload::DnsTls | Workload::DnsCacheHit) {
            return ours.chain(Self::Dnsdist.installed_at().map(|_| Self::Dnsdist)).collect();
        }
        let third_peer = match workload {
            _ if workload.metric() == Metric::Instructions => None,
            Workload::Ntp
            | Workload::Udp
            | Workload::StaticFile
            | Workload::CacheHit
            | Workload::Fastcgi => None,
            Workload::Dns => Some(Self::Dnsdist),
            _ => Some(Self::Haproxy),
        };
        // conda-forge builds nginx without TLS in `stream`.
        let second_peer = (workload != Workload::TlsConnect).then_some(Self::CurrentNginx);
        let peers = [Some(Self::Nginx), second_peer, third_peer].into_iter().flatten();
        ours.chain(peers.filter(|peer| peer.installed_at().is_some())).collect()
    }

    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).unwrap().get_name().to_owned()
    }

    pub fn is_peer(self) -> bool {
        matches!(self, Self::Nginx | Self::CurrentNginx | Self::Haproxy | Self::Dnsdist)
    }

    /// Returns the program of a peer.
    pub fn installed_at(self) -> Option<PathBuf> {
        match self {
            Self::CurrentNginx => {
                Some(Path::new(CURRENT_NGINX).join("sbin/nginx")).filter(|path| path.is_file())
            }
            _ => find_tool(&self.name()),
        }
    }

    /// Starts `program` as this contender, and waits until it serves.
    pub fn start(self, program: &Path, setup: Setup<'_>) -> Server {
        let Setup { workload, front, .. } = setup;
        let command = match workload.metric() {
            Metric::Instructions => under_callgrind(program),
            _ => Command::new(program),
        };
        let evenkeel = |command, format| match format {
            Format::Toml => start_evenkeel(command, front, &setup.toml()),
            Format::NginxConf => start_evenkeel(command, front, &setup.nginx_conf()),
        };
        let server = match self {
            Self::EvenkeelToml => return evenkeel(command, Format::Toml),
            Self::EvenkeelConf => return evenkeel(command, Format::NginxConf),
            Self::FastPath => return start_on_fast_path(command, setup),
            Self::Routing => unreachable!("the kernel routes without a process"),
            Self::OtherBuild => return evenkeel(command, workload.formats()[0]),
            Self::Nginx => start_nginx(command, Path::new("/usr"), setup),
            Self::CurrentNginx => start_nginx(command, Path::new(CURRENT_NGINX), setup),
            Self::Haproxy => start_haproxy(program, setup),
            Self::Dnsdist => start_dnsdist(command, setup),
        };
        match workload {
            Workload::Dns | Workload::DnsCacheHit | Workload::Udp => {
                server.answering(&dns::query(1, "test", dns::A))
            }
            Workload::Ntp => server.answering(&ntp::request(1)),
            _ => server.accepting(),
        }
    }
}

pub fn start_evenkeel(mut command: Command, front: SocketAddr, config: &str) -> Server {
    command.args(["run", "-c", "config", "--admin", &free_address().to_string()]);
    Server::spawn(&mut command, front, &[("config", config.as_bytes())])
        .ready_when(|server| server.process.stderr().contains("config applied"))
}

fn start_on_fast_path(command: Command, setup: Setup<'_>) -> Server {
    let config = format!("fast_path.interfaces = {INTERFACES:?}\n{}", setup.toml());
    let server = start_evenkeel(command, setup.front, &config);
    let log = server.process.stderr();
    assert!(!log.contains("stays on sockets"), "{log}");
    server
}

/// Starts the nginx that is installed under `prefix`.
fn start_nginx(mut command: Command, prefix: &Path, setup: Setup<'_>) -> Server {
    let mut directives = vec!["daemon off;".to_owned()];
    if setup.workload.workers() == 1 {
        directives.push("master_process off;".to_owned());
    }
    // As root, conda-forge's nginx would look for the group "nobody", which Debian does not have.
    if rustix::process::geteuid().is_root() {
        directives.push("user root;".to_owned());
    }
    let stream_module = prefix.join("lib/nginx/modules/ngx_stream_module.so");
    if !setup.workload.is_http() && stream_module.exists() {
        directives.push(format!("load_module {};", stream_module.display()));
    }
    command.args(["-p", "./", "-c", "nginx.conf", "-e", "stderr", "-g", &directives.concat()]);
    Server::spawn(&mut command, setup.front, &[("nginx.conf", setup.nginx_conf().as_bytes())])
}

fn start_haproxy(program: &Path, setup: Setup<'_>) -> Server {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("exec \"$0\" -db -f haproxy.cfg >> {ACCESS_LOG}")).arg(program);
    Server::spawn(&mut command, setup.front, &[("haproxy.cfg", setup.haproxy_cfg().as_bytes())])
}

fn start_dnsdist(mut command: Command, setup: Setup<'_>) -> Server {
    command.args(["--supervised", "--disable-syslog", "-C", "dnsdist.conf"]);
    Server::spawn(&mut command, setup.front, &[("dnsdist.conf", setup.dnsdist_conf().as_bytes())])
}

/// The prefix under which `.ci/run` installs the version of nginx whose defaults evenkeel follows.
const CURRENT_NGINX: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/nginx");
