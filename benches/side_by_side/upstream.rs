//! Starts the upstream of each workload.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
};

use tempfile::TempDir;

use crate::{
    kit::{Server, answer_ntp, answer_quickly, free_address},
    workloads::Workload,
};

/// A workload's upstream. It serves until it is dropped.
pub struct Upstream {
    pub address: SocketAddr,
    /// The directory with the static file and the PHP script.
    pub root: TempDir,
    _server: Option<Server>,
}

impl Upstream {
    pub fn start(workload: Workload) -> Self {
        let page = format!("return 200 '{}';", "x".repeat(PAGE_SIZE));
        let root = tempfile::tempdir().unwrap();
        let server = match workload {
            Workload::StaticFile => {
                fs::write(root.path().join("file.html"), vec![b'x'; FILE_SIZE]).unwrap();
                nginx(&page)
            }
            Workload::Fastcgi => {
                fs::write(root.path().join("index.php"), "x".repeat(PAGE_SIZE)).unwrap();
                Server::php_fpm(&format!("pm.max_children = {PHP_PROCESSES}"))
            }
            Workload::TcpBulk => Server::iperf3(),
            Workload::Dns | Workload::DnsTls | Workload::DnsCacheHit | Workload::Udp => {
                Server::nsd("a")
            }
            // A real NTP server would use more CPU for each request than the proxy does, and limit
            // the load.
            Workload::Ntp => {
                let address = free_address();
                answer_quickly(UdpSocket::bind(address).unwrap(), answer_ntp);
                return Self { address, root, _server: None };
            }
            // SSI could change the length, so nginx sends the response chunked.
            Workload::Browser | Workload::InstructionsChunked => {
                nginx(&format!("ssi on; ssi_types *; {page}"))
            }
            // `return` alone would answer before the body has arrived. `mirror` reads it first.
            Workload::Post | Workload::PausedUpload => nginx(&format!(
                "client_max_body_size 0; client_body_buffer_size 64k;
                 location / {{ mirror /mirror; try_files /none @page; }}
                 location = /mirror {{ return 204; }}
                 location @page {{ {page} }}"
            )),
            Workload::Download | Workload::SlowDownload => {
                let server = nginx("root .; sendfile on; location / { try_files /file =404; }");
                fs::write(server.directory.path().join("file"), vec![b'x'; 1 << 20]).unwrap();
                server
            }
            _ => nginx(&page),
        };
        Self { address: server.address, root, _server: Some(server) }
    }
}

/// Starts an nginx with `directives` in its only `server` block.
fn nginx(directives: &str) -> Server {
    let address = free_address();
    let server = format!("server {{ listen {address} backlog=4096; {directives} }}");
    Server::nginx_http(address, &server)
}

const FILE_SIZE: usize = 20_000;

/// Each kept connection holds a process, and every proxy keeps one for each of its 16 clients.
const PHP_PROCESSES: usize = 100;

/// The length of an ordinary response's body.
pub const PAGE_SIZE: usize = 600;
