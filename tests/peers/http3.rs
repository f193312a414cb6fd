//! Chromium and ngtcp2's client download and upload over HTTP/3, also with 2% of the datagrams lost
//! in each direction.

use std::{fs, net::SocketAddr, sync::mpsc};

use serde_json::json;

use crate::{
    browser::{Browser, trust_flag},
    kit::*,
    namespaces::is_inside,
};

const SIZE: usize = 2_000_000;

/// Starts an upstream that answers `/file` with [`noise`], and anything else with a page. It passes
/// on the body of each POST.
fn upstream() -> (HttpUpstream, mpsc::Receiver<Vec<u8>>) {
    let (uploaded, uploads) = mpsc::channel();
    let upstream = HttpUpstream::scripted(move |request| {
        if request.first_line.starts_with("POST") {
            uploaded.send(request.body.clone()).unwrap();
        }
        response(200, if request.second_word() == "/file" { noise(SIZE) } else { b"page".into() })
    });
    (upstream, uploads)
}

fn config(front: SocketAddr, upstream: &HttpUpstream, http3: &str) -> String {
    listener("http", front, &[upstream.address])
        + tls::KEYS
        + "response_headers.set.x-version = '$version'\n"
        + http3
}

#[test]
fn ngtcp2_downloads_and_uploads_with_loss_retry_a_new_address_and_new_keys() {
    let (upstream, uploads) = upstream();
    let front = free_address();
    let balancer = tls::Authority::new().launch().start(&config(front, &upstream, "http3 = true"));
    let directory = balancer.directory.path();
    fs::write(directory.join("upload"), noise(SIZE + 1)).unwrap();
    let transfer = |address: SocketAddr, options: &[&str]| {
        let mut client = tool("gtlsclient");
        client.current_dir(directory).args(options);
        client.args(["--quiet", "--exit-on-all-streams-close", "--handshake-timeout=30s"]);
        client.args(["--http-method=POST", "--data=upload", "--download=."]);
        client.args(["127.0.0.1", &address.port().to_string(), "https://localhost/file"]);
        Process::run(&mut client).output();
        assert!(uploads.try_recv().unwrap() == noise(SIZE + 1), "{options:?}");
        assert!(fs::read(directory.join("file")).unwrap() == noise(SIZE), "{options:?}");
        fs::remove_file(directory.join("file")).unwrap();
    };
    transfer(front, &[]);
    transfer(front, &["--change-local-addr=20ms", "--key-update=40ms", "--delay-stream=30ms"]);

    let relay = Relay::lossy(front, 2);
    transfer(relay.address, &[]);
    balancer.reload(&config(front, &upstream, "http3.always_retry = true"));
    transfer(relay.address, &[]);
    assert!(relay.lost() > 50);
    assert!(balancer.metric("evenkeel_listener_quic_retries_total") > 0);
}

#[test]
fn chromium_follows_alt_svc_and_then_downloads_and_uploads_also_with_loss() {
    if !is_inside(
        "http3::chromium_follows_alt_svc_and_then_downloads_and_uploads_also_with_loss",
        "true",
    ) {
        return;
    }
    let (upstream, uploads) = upstream();
    let [direct, lossy] = [(); 2].map(|()| free_address());
    let relay = Relay::lossy(lossy, 2);
    let authority = tls::Authority::new();
    let pair = authority.issue("localhost");
    let launch = Launch::new();
    pair.write(launch.directory.path(), "tls");
    let _balancer = launch.start(
        &(config(direct, &upstream, "http3 = true")
            + &config(lossy, &upstream, &format!("http3.alt_svc_port = {}", relay.address.port()))),
    );
    let browser = Browser::start_with(&[
        &trust_flag(&pair),
        "--host-resolver-rules=MAP localhost 127.0.0.1",
        // QUIC takes a private authority only for the hosts in this list. Port 1 is never asked.
        "--origin-to-force-quic-on=localhost:1",
    ]);

    for front in [direct, lossy] {
        browser.post("/url", &json!({ "url": format!("https://localhost:{}/", front.port()) }));
        let version = "fetch('/').then(got => got.headers.get('x-version'))";
        until("Chromium uses HTTP/3", || browser.evaluate(version) == "HTTP/3.0");
        let versions = browser.evaluate(
            "(async () => {
                const file = await fetch('/file');
                const sent = await fetch('/', { method: 'POST', body: await file.arrayBuffer() });
                return [file, sent].map(got => got.headers.get('x-version'));
            })()",
        );
        assert_eq!(versions, json!(["HTTP/3.0", "HTTP/3.0"]));
        assert!(uploads.try_recv().unwrap() == noise(SIZE));
    }
    assert!(relay.lost() > 20);
}
