//! Tests HTTP/2, gRPC and WebSocket against independent implementations.

use std::{fs, process::Command};

use crate::{
    browser::{Browser, trust_flag},
    kit::{
        tls::{Authority, KEYS},
        *,
    },
    namespaces::is_inside,
    traffic::curl,
};

/// Returns a command that runs `script` with Debian's Python, which is the one that finds Debian's
/// packages.
pub fn python(script: &str) -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.arg(format!("{}/tests/peers/scripts/{script}.py", env!("CARGO_MANIFEST_DIR")));
    command
}

#[test]
fn curl_nghttp_and_h2load_reach_nginx_in_every_mix_of_versions() {
    let [one, two, plain, secure] = [(); 4].map(|()| free_address());
    // nginx ends an HTTP/2 connection every 1,000 requests, as it does by default.
    let server = format!(
        "server {{ listen {one}; listen {two} http2; keepalive_requests 1000; root .; dav_methods PUT; client_max_body_size 0; location = / {{ return 200 '$server_protocol $http_x_forwarded_proto;'; }} }}"
    );
    let nginx = Server::nginx_http(one, &server);
    let [up, down, small] =
        ["up", "down", "small"].map(|name| nginx.directory.path().join(name).display().to_string());
    fs::write(&up, noise(20 << 20)).and(fs::write(&small, "small")).unwrap();

    for (upstream, protocol, spoken) in [(one, "http1", "HTTP/1.1"), (two, "http2", "HTTP/2.0")] {
        let config = pool(&[upstream])
            + &format!("protocol = '{protocol}'")
            + &pooled_listener("http", plain)
            + &pooled_listener("http", secure)
            + KEYS;
        let balancer = Authority::new().launch().start(&config);
        let authority = balancer.directory.path().join("ca.crt").display().to_string();
        let (http, https) = (format!("http://{plain}/"), format!("https://{secure}/"));
        for (flag, url, expected) in [
            ("--http1.0", &https, "https;1.1"),
            ("--http1.1", &https, "https;1.1"),
            ("--http2", &https, "https;2"),
            ("--http2-prior-knowledge", &http, "http;2"),
            // Without TLS, `--http2` asks for an upgrade to h2c.
            ("--http2", &http, "http;1.1"),
        ] {
            let curl =
                |arguments: &[&str]| curl(&[&["--cacert", &authority, flag], arguments].concat());
            assert_eq!(
                curl(&["--write-out", "%{http_version}", url]),
                format!("{spoken} {expected}")
            );
            curl(&["--upload-file", &up, &format!("{url}copy")]);
            curl(&["--output", &down, &format!("{url}copy")]);
            assert!(fs::read(&down).unwrap() == noise(20 << 20), "{flag} {url}");
        }
        for (url, scheme) in [(&http, "http"), (&https, "https")] {
            let output =
                Process::run(tool("nghttp").args(["--multiply=3", "--no-verify-peer", url]))
                    .output();
            assert_eq!(output, format!("{spoken} {scheme};").repeat(3));
            let report = Process::run(
                tool("h2load").args(["-n", "5000", "-c", "8", "-m", "8", "-d", &small, url]),
            )
            .output();
            assert!(
                report.contains("5000 succeeded, 0 failed") && report.contains("5000 2xx"),
                "{report}"
            );
        }
        assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    }
}

#[test]
fn a_grpc_client_gets_what_it_would_directly_and_each_call_is_balanced_among_the_healthy() {
    let [a, b] = ["a", "b"].map(|name| {
        let address = free_address();
        Server::spawn(python("grpc_peer").args(["serve", &address.to_string(), name]), address, &[])
            .accepting()
    });
    let (authority, [plain, secure]) = (Authority::new(), [(); 2].map(|()| free_address()));
    let keys =
        "protocol = 'http2'\nhealth = { check = 'grpc', interval = '200ms', timeout = '20s' }";
    let balancer = authority.launch().start(
        &(pool(&[a.address, b.address])
            + keys
            + &pooled_listener("http", plain)
            + &pooled_listener("http", secure)
            + KEYS),
    );
    let run = |mode: &str, address: std::net::SocketAddr, authority: &str| {
        Process::run(python("grpc_peer").args([mode, &address.to_string(), authority])).output()
    };

    let [by_a, by_b] = ["a", "b"].map(|name| format!("{name} {{'served-by': '{name}'}}\n"));
    let rest =
        "NOT_FOUND no such thing\nUNIMPLEMENTED Method not found!\n[]\nTrue\nTrue\nTrue\n[] OK\n";
    assert_eq!(run("call", a.address, ""), format!("{by_a}{by_a}{rest}"));
    assert_eq!(run("call", plain, ""), format!("{by_a}{by_b}{rest}"));
    assert_eq!(run("call", secure, &authority.pem()), format!("{by_a}{by_b}{rest}"));

    run("sicken", a.address, "");
    assert_eq!(
        balancer.await_state(a.address, "down"),
        "grpc check failed: the server says NOT_SERVING"
    );
    assert_eq!(run("call", plain, ""), format!("{by_b}{by_b}{rest}"));
}

#[test]
fn a_websocket_client_and_server_talk_through_it_with_no_configuration() {
    let (authority, [address, plain, secure]) =
        (Authority::new(), [(); 3].map(|()| free_address()));
    let _server = Server::spawn(
        python("websocket_peer").args(["serve", &address.port().to_string()]),
        address,
        &[],
    )
    .accepting();
    let _balancer = authority.launch().start(
        &(listener("http", plain, &[address]) + &listener("http", secure, &[address]) + KEYS),
    );
    for url in [format!("ws://{plain}/"), format!("wss://{secure}/")] {
        let output =
            Process::run(python("websocket_peer").args(["call", &url, &authority.pem()])).output();
        assert_eq!(output, "chat ['permessage-deflate'] hello\nTrue\nTrue\n4000\n");
    }
}

#[test]
fn chromium_opens_a_websocket_on_its_http2_connection() {
    if !is_inside("http2::chromium_opens_a_websocket_on_its_http2_connection", "true") {
        return;
    }
    let [address, front] = [(); 2].map(|()| free_address());
    let arguments = ["serve", &address.port().to_string()];
    let _server = Server::spawn(python("websocket_peer").args(arguments), address, &[]).accepting();
    let (launch, pair) = (Launch::new(), Authority::new().issue("127.0.0.1"));
    pair.write(launch.directory.path(), "tls");
    let keys = "access_log = 'combined'\nroute = [{ path = '/page', respond.body = 'a page' }]";
    let balancer = launch.start(&(listener("http", front, &[address]) + KEYS + keys));
    let browser = Browser::start_with(&[&trust_flag(&pair)]);
    browser.post("/url", &serde_json::json!({ "url": format!("https://{front}/page") }));
    let seen = browser.evaluate(
        "new Promise(done => {
            const socket = new WebSocket(`wss://${location.host}/chat`, 'chat');
            const seen = [];
            socket.onopen = () => socket.send('x'.repeat(1000000));
            socket.onmessage = message => seen.push(message.data.length) == 2 && socket.close(4000);
            socket.onclose = end => done([socket.protocol, ...seen, end.code]);
        })",
    );
    assert_eq!(seen, serde_json::json!(["chat", 5, 1_000_000, 4000]));
    until("the handshake is logged", || {
        balancer.process.stdout().contains("GET /chat HTTP/2.0\" 101")
    });
}

#[test]
fn curl_sees_the_refusal_of_an_upload_that_it_is_still_sending() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let balancer =
        Balancer::start(&(listener("http", front, &[upstream.address]) + "max_body_size = '1KiB'"));
    let file = balancer.directory.path().join("upload").display().to_string();
    fs::write(&file, noise(20 << 20)).unwrap();
    for _ in 0..10 {
        let arguments =
            ["--no-fail", "--http2-prior-knowledge", "-T", &file, &format!("http://{front}/")];
        assert!(curl(&arguments).starts_with("413 "));
    }
}
