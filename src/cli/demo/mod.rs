//! `evenkeel demo`: a balancer and its upstreams in one process, on loopback.
//!
//! The balancer is the same as that of `evenkeel run`, and watches a config in a temporary
//! directory.

mod upstream;

use std::{
    io::{self, Write},
    net::{Ipv4Addr, TcpListener, UdpSocket},
};

use super::{
    error::Error,
    reload::{ReloadOn, Reloader},
    run::{Origin, Process},
    upgrade::Procedure,
};
use crate::{loader::ConfigInput, net::inherited::Inherited};

pub async fn run() -> Result<(), Error> {
    let a = upstream::start("a").await?;
    let b = upstream::start("b").await?;
    let [http, echo, admin] = free_ports([8080, 7000, 9900])?;
    let directory = tempfile::Builder::new().prefix("evenkeel-demo-").tempdir()?;
    let path = directory.path().join("evenkeel.toml");
    std::fs::write(
        &path,
        format!(
            r#"# The running demo reloads this file whenever you save it.

[admin]
listen = "127.0.0.1:{admin}"

[shutdown]
timeout = "2s"

[[listener]]
protocol = "http"
listen = "127.0.0.1:{http}"
pool = "web"

[pool.web]
upstreams = [
  {{ address = "{}", weight = 1 }},  # a
  {{ address = "{}", weight = 1 }},  # b
]
health = {{ check = "http", path = "/healthz", interval = "500ms" }}

[[listener]]
protocol = "tcp"
listen = "127.0.0.1:{echo}"
upstreams = ["{}", "{}"]

[[listener]]
protocol = "udp"
listen = "127.0.0.1:{echo}"
upstreams = ["{}", "{}"]
"#,
            a.http, b.http, a.tcp, b.tcp, a.udp, b.udp
        ),
    )?;

    let initial = Reloader::start(ConfigInput::from_path(&path), ReloadOn::FileChange)?;
    let origin = Origin::Fresh(Inherited::default());
    let process = Process::with_file(initial, origin, Procedure::Unsupported).await?;
    let path = path.display();
    let b_http = b.http;
    writeln!(
        io::stdout(),
        "
evenkeel is balancing two built-in upstreams, a and b. In another terminal:

  # HTTP requests alternate between a and b
  curl 'http://127.0.0.1:{http}/[1-4]'

  # so do TCP connections and UDP flows
  echo hello | nc -w1 127.0.0.1 {echo}
  echo hello | nc -w1 -u 127.0.0.1 {echo}

  # make b fail its health check and leave the pool; then let it recover
  curl http://{b_http}/fail
  curl http://{b_http}/recover

  # change the weights, or make a typo, while it runs
  ${{EDITOR:-vi}} {path}

  # watch the status, or open http://127.0.0.1:{admin}/ in a browser
  evenkeel status --admin 127.0.0.1:{admin} --watch
  curl http://127.0.0.1:{admin}/status

Ctrl-C stops it.
"
    )?;
    process.serve().await
}

/// Returns ports that are free for both TCP and UDP: each `preferred` one, or another if it is in
/// use.
fn free_ports<const N: usize>(mut preferred: [u16; N]) -> io::Result<[u16; N]> {
    let bind = |port| {
        let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let address = tcp.local_addr()?;
        io::Result::Ok((address.port(), tcp, UdpSocket::bind(address)?))
    };
    // The sockets stay open until every port is chosen, so that no port is chosen twice.
    let mut held = Vec::new();
    for port in &mut preferred {
        // A free TCP port may be in use for UDP, so a second one is tried.
        let sockets = bind(*port).or_else(|_| bind(0)).or_else(|_| bind(0))?;
        *port = sockets.0;
        held.push(sockets);
    }
    Ok(preferred)
}
