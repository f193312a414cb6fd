//! Tests NTP with chrony as both client and upstream.

use std::{fs, net::SocketAddr, path::Path};

use tempfile::TempDir;

use crate::kit::*;

const KEYS: &[u8] = b"1 SHA256 HEX:0123456789abcdef0123456789abcdef01234567\n2 SHA256 HEX:76543210fedcba9876543210fedcba9876543210\n";

/// Starts chronyd with only the time sources in `config`. `mode` is `-x` or `-Q`, so it never sets
/// the clock.
fn chronyd(mode: &str, address: SocketAddr, config: &str, keys: &[u8]) -> Server {
    let config =
        format!("cmdport 0\nbindcmdaddress /\npidfile chronyd.pid\nkeyfile keys\n{config}\n");
    let files = [("chrony.conf", config.as_bytes()), ("keys", keys)];
    Server::spawn(
        tool("chronyd").args([mode, "-d", "-U", "-4", "-f", "chrony.conf"]),
        address,
        &files,
    )
}

fn server(reference: &str) -> Server {
    let address = free_address();
    let config = format!(
        "bindaddress {}\nport {}\nallow 127.0.0.0/8\n{reference}",
        address.ip(),
        address.port()
    );
    // The server gets only the first key.
    let keys = KEYS.split_inclusive(|&byte| byte == b'\n').next().unwrap();
    chronyd("-x", address, &config, keys).answering(&ntp::request(1))
}

/// Has a chrony client measure the time through `front`, and returns its output.
fn measure(front: SocketAddr, options: &str) -> String {
    let source = format!(
        "server {} port {} minpoll -3 maxpoll -3 maxsamples 4 {options}",
        front.ip(),
        front.port()
    );
    chronyd("-Q", front, &source, KEYS).process.finish().stderr
}

#[track_caller]
fn assert_has_the_time(report: &str) {
    let error = report
        .split("System clock wrong by ")
        .nth(1)
        .and_then(|rest| rest.split(' ').next()?.parse::<f64>().ok());
    assert!(error.is_some_and(|seconds| seconds.abs() < 0.5), "{report}");
}

#[test]
fn chrony_takes_its_time_from_chrony_plainly_with_a_key_and_interleaved() {
    let ([a, b, adrift], front) =
        (["local stratum 3", "local stratum 3", ""].map(server), free_address());
    let balancer =
        Balancer::start(&listener("ntp", front, &[a.address, b.address, adrift.address]));
    assert_eq!(
        balancer.await_state(adrift.address, "down"),
        "ntp check failed: the server is unsynchronised"
    );
    for good in [&a, &b] {
        until("its stratum is known", || balancer.upstream(good.address)["stratum"] == 3);
    }
    for options in ["", "key 1", "xleave", "xleave key 1"] {
        assert_has_the_time(&measure(front, options));
    }
    // The server lacks key 2, so this shows that it verifies the MAC.
    assert!(measure(front, "key 2").contains("No suitable source"));
}

#[test]
fn chrony_answers_a_request_in_symmetric_active_mode() {
    let upstream = server("local stratum 3");
    let front = free_address();
    let _balancer = Balancer::start(&listener("ntp", front, &[upstream.address]));

    // Windows sends version 3 in mode 1.
    let mut request = ntp::request(7);
    request[0] = 3 << 3 | 1;
    let reply = UdpClient::to(front).exchange(&request);
    assert_eq!(reply[..2], [3 << 3 | 2, 3], "expected mode 2 and stratum 3");
    assert_eq!(reply[24..32], request[40..48]);
}

/// A chrony server that also serves NTS key exchange.
struct NtsServer {
    server: Server,
    key_exchange: SocketAddr,
    cookie_keys: TempDir,
}

impl NtsServer {
    /// Starts a server that takes its cookie keys from `source`, or else makes its own.
    ///
    /// The server names its own port to clients, so it listens on the port of `front`.
    fn start(host: u8, front: SocketAddr, certificates: &Path, source: Option<&Self>) -> Self {
        let address = SocketAddr::from(([127, 0, 0, host], front.port()));
        let key_exchange = SocketAddr::new(address.ip(), free_port());
        let cookie_keys = tempfile::tempdir().unwrap();
        let key_file = cookie_keys.path().join("ntskeys");
        let mut config = format!(
            "bindaddress {}\nport {}\nntsport {}\nallow 127.0.0.0/8\nlocal stratum 3\n\
             ntsservercert {certificates}/tls.crt\nntsserverkey {certificates}/tls.key\n\
             ntsprocesses 0\nntsdumpdir {}\n{KEEP_USER}\n",
            address.ip(),
            address.port(),
            key_exchange.port(),
            cookie_keys.path().display(),
            certificates = certificates.display(),
        );
        if let Some(source) = source {
            fs::copy(source.cookie_keys.path().join("ntskeys"), &key_file).unwrap();
            config += "ntsrotate 0";
        }
        let server = chronyd("-x", address, &config, b"").answering(&ntp::request(1));
        until("it accepts key exchanges", || key_file.exists() && !is_refused(key_exchange));
        Self { server, key_exchange, cookie_keys }
    }
}

/// Started as root, chronyd would switch to a user that cannot read the test's files.
const KEEP_USER: &str = "user root";

#[test]
fn nts_works_with_the_key_exchange_on_one_server_and_the_polls_on_another() {
    let launch = tls::Authority::new().launch();
    let certificates = launch.directory.path().to_owned();
    let [front, key_exchange] = [(); 2].map(|()| free_address());
    let a = NtsServer::start(2, front, &certificates, None);
    let b = NtsServer::start(3, front, &certificates, Some(&a));
    let stranger = NtsServer::start(4, front, &certificates, None);
    let config = |polled: &NtsServer| {
        listener("tcp", key_exchange, &[a.key_exchange])
            + &listener("ntp", front, &[polled.server.address])
    };
    let options = format!(
        "nts ntsport {}\nnosystemcert\nntstrustedcerts {}/ca.crt\n{KEEP_USER}",
        key_exchange.port(),
        certificates.display()
    );

    let balancer = launch.start(&config(&b));
    assert_has_the_time(&measure(front, &options));
    assert!(balancer.upstream(a.key_exchange)["total"].as_u64().unwrap() >= 1);
    assert!(balancer.upstream(b.server.address)["total"].as_u64().unwrap() >= 3);

    // This server cannot read the cookies, which shows that the polls are authenticated.
    balancer.reload(&config(&stranger));
    let report = measure(front, &options);
    assert!(!report.contains("System clock wrong"), "{report}");
    assert!(balancer.upstream(stranger.server.address)["total"].as_u64().unwrap() >= 1);
}
