//! `listen … quic` in an nginx.conf.

use std::{fs, os::unix::process::CommandExt};

use rustix::process::Signal;

use super::{
    client::{Connector, NO_ERROR, close_code},
    lifecycle::Upload,
};
use crate::kit::{http2::run, *};

const CERTIFICATE: &str = "ssl_certificate tls.crt; ssl_certificate_key tls.key;";

#[test]
fn a_quic_port_has_its_own_servers_and_variables_and_imports_to_the_same() {
    let authority = tls::Authority::new();
    let [front, quic_only] = [(); 2].map(|()| free_address());
    let config = format!(
        "http {{ {CERTIFICATE} quic_retry on; http3_max_concurrent_streams 7;\n\
         server {{ listen {front} ssl; server_name tcp.test; return 200 tcp; }}\n\
         server {{ listen {front} ssl; listen {front} quic reuseport rcvbuf=128k; listen {quic_only} quic;\n\
         server_name localhost; return 200 '$server_protocol [$http3] [$ssl_early_data] $https'; }} }}"
    );
    let check = |balancer: Balancer| {
        run(async {
            for address in [front, quic_only] {
                let client = Connector::new(authority.client()).connect(address).await.unwrap();
                let got = client.send(http::Request::get("https://tcp.test/"), b"").await;
                assert_eq!(got.text(), "HTTP/3.0 [h3] [] on");
                assert!(!got.head.headers.contains_key("alt-svc"));
            }
        });
        assert!(balancer.metric("evenkeel_listener_quic_retries_total") >= 2);
        let mut stream = authority.client().connect(front, "localhost").unwrap();
        let got = tls::get(&mut stream, "/").unwrap();
        assert_eq!((got.status(), got.header("alt-svc")), (200, None));
        assert!(is_refused(quic_only));
    };
    let launch = authority.launch();
    let original = launch.directory.path().join("nginx.conf");
    fs::write(&original, &config).unwrap();
    let imported = Process::run(evenkeel().arg("import").arg(original)).output();
    // The test's own preamble has the number of workers.
    let imported = &imported[imported.find("\n[").unwrap()..];
    for setting in ["max_streams = 7", "receive_buffer = \"128KiB\""] {
        assert!(imported.contains(setting), "{imported}");
    }
    check(launch.start(imported));
    check(authority.launch().start_nginx_conf(&config));
}

#[test]
fn what_cannot_be_done_with_quic_is_named() {
    let directory = tls::Authority::new().launch().directory;
    for (servers, expected) in [
        ("server { listen 443 quic ssl; }", "incompatible with \"quic\""),
        ("server { listen 443 quic; http3 off; } server { listen 80; }", "nothing listens on UDP"),
        ("server { listen 443 quic; } server { listen 443 quic; http3 off; }", "cannot exclude"),
        (
            "server { listen 443 quic; } server { listen 443 quic; ssl_early_data on; }",
            "every server",
        ),
        ("server { listen 443 ssl; ssl_early_data on; }", "only over HTTP/3"),
        ("server { listen 443 quic; quic_host_key a.key; }", "after a restart"),
    ] {
        let path = directory.path().join("nginx.conf");
        fs::write(&path, format!("http {{ {CERTIFICATE} {servers} }}")).unwrap();
        let finished = Process::run(evenkeel().args(["check", "-c"]).arg(path));
        let report = finished.stdout + &finished.stderr;
        assert!(report.contains(expected), "{servers}: {report}");
    }
}

#[test]
fn both_processes_keep_their_connections_through_an_upgrade_and_its_rollback() {
    let upstream = HttpUpstream::mirror();
    let authority = tls::Authority::new();
    let front = free_address();
    let directory = authority.launch().directory;
    let read = |name| fs::read_to_string(directory.path().join(name)).unwrap_or_default();
    let config = format!(
        "pid run.pid; error_log error.log info; worker_processes 2;\n\
         http {{ access_log off; {CERTIFICATE} server {{ listen {front} quic; add_header x-pid $pid;\n\
         location / {{ proxy_pass http://{}; }} }} }}",
        upstream.address
    );
    fs::write(directory.path().join("nginx.conf"), config).unwrap();
    let binary = Binary::new();
    let mut command = binary.command();
    command.arg0("nginx").env("EVENKEEL_TEMPLATES", "off");
    Process::run(command.arg("-p").arg(directory.path()).args(["-c", "nginx.conf"])).output();
    let main_process = || Descendant::new(read("run.pid").trim().parse().unwrap());
    let old = main_process();
    run(async {
        let connector = Connector::new(authority.client());
        let serving = async || {
            let got = connector.connect(front).await.unwrap().get("/").await;
            got.head.headers["x-pid"].to_str().unwrap().parse::<u32>().unwrap()
        };
        let with_old = Upload::begin(&connector, front).await;
        old.signal(Signal::USR2);
        until("the new process serves", || read("error.log").contains("new process is serving"));
        let new = main_process();
        assert_eq!(serving().await, new.pid);
        let with_old = with_old.finish().await;

        let with_new = Upload::begin(&connector, front).await;
        new.signal(Signal::QUIT);
        until("the old process serves", || read("error.log").contains("this one serves again"));
        assert_eq!(serving().await, old.pid);
        assert_eq!(close_code(&with_new.finish().await.quic).await, NO_ERROR);
        new.await_exit();
        assert_eq!(with_old.get("/").await.head.status, 200);
    });
}
