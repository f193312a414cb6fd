//! TLS to upstreams.

use std::io::{BufReader, Write};

use crate::kit::{tls::Authority, *};

/// Answers with the server name that it was asked for.
fn https_upstream(pair: &tls::Pair, clients: Option<&Authority>) -> TcpUpstream {
    tls::upstream(pair.server(clients), |stream| {
        loop {
            Message::read(&mut BufReader::new(&mut *stream))?;
            let answer = response(200, stream.conn.server_name().unwrap_or("no name"));
            stream.write_all(&answer)?;
        }
    })
}

fn config(front: std::net::SocketAddr, host: &str, upstream: &TcpUpstream, keys: &str) -> String {
    let pool = format!(
        "[pool.main]\nupstreams = ['{host}:{}']\nhealth.check = 'none'\npassive.failures = 0\n{keys}\n",
        upstream.address.port()
    );
    format!("resolver.hosts = '/dev/null'{}{pool}", pooled_listener("http", front))
}

#[test]
fn an_upstream_is_verified_against_its_host_as_written_unless_the_config_says_otherwise() {
    let (authority, front) = (Authority::new(), free_address());
    let upstream = https_upstream(&authority.issue("localhost api.test"), None);
    let mut launch = Launch { workers: 1, ..authority.launch() };
    let system = launch.directory.path().join("system.crt");
    std::fs::write(&system, Authority::new().pem()).unwrap();
    launch.command.env("SSL_CERT_FILE", &system).env_remove("SSL_CERT_DIR");
    let balancer = launch.start(&config(front, "localhost", &upstream, ""));
    // One process throughout: a connection that is kept under one setting must not serve another.
    for (host, keys, expected) in [
        ("localhost", "tls.verify = false", "localhost"),
        ("localhost", "tls = true", "502 Bad Gateway\n"),
        ("localhost", "tls.ca = 'ca.crt'", "localhost"),
        ("127.0.0.1", "tls.ca = 'ca.crt'", "502 Bad Gateway\n"),
        ("127.0.0.1", "tls = { ca = 'ca.crt', server_name = 'api.test' }", "api.test"),
        ("127.0.0.1", "tls = { ca = 'ca.crt', server_name = 'other.test' }", "502 Bad Gateway\n"),
        ("127.0.0.1", "tls.verify = false", "no name"),
    ] {
        balancer.reload(&config(front, host, &upstream, keys));
        assert_eq!(get(front, "/").text(), expected, "{host} {keys}");
    }
    balancer.await_log("TLS handshake failed: invalid peer certificate: UnknownIssuer");

    std::fs::write(&system, authority.pem()).unwrap();
    balancer.reload(&config(front, "localhost", &upstream, "tls = true"));
    assert_eq!(get(front, "/").text(), "localhost");
}

#[test]
fn a_client_certificate_is_presented_and_a_new_one_takes_over_from_kept_connections() {
    let (authority, front) = (Authority::new(), free_address());
    let upstream = https_upstream(&authority.issue("localhost"), Some(&authority));
    let balancer = Launch { workers: 1, ..authority.launch() }.start(&config(
        front,
        "localhost",
        &upstream,
        "tls.ca = 'ca.crt'",
    ));
    assert_eq!(get(front, "/").status(), 502);
    balancer.reload(&config(
        front,
        "localhost",
        &upstream,
        "tls = { ca = 'ca.crt', cert = 'tls.crt', key = 'tls.key' }",
    ));
    assert_eq!(get(front, "/").status(), 200);
    Authority::new().issue("stranger").write(balancer.directory.path(), "tls");
    balancer.await_generation(3);
    assert_eq!(get(front, "/").status(), 502);
}

#[test]
fn http2_is_agreed_by_alpn_for_traffic_and_for_checks() {
    let (authority, front) = (Authority::new(), free_address());
    let settings =
        http2::Settings { tls: Some(authority.issue("127.0.0.1").server(None)), max_streams: None };
    let (upstream, seen) = http2::Upstream::recording(settings);
    let keys = "protocol = 'http2'\ntls.ca = 'ca.crt'\nhealth = { check = 'http', path = '/healthz', interval = '1h', timeout = '20s' }";
    let _balancer = authority
        .launch()
        .start(&(pool(&[upstream.address]) + keys + &pooled_listener("http", front)));
    until("the check has run", || seen.lock().unwrap().len() == 1);
    assert_eq!(get(front, "/a").status(), 200);
    let urls: Vec<_> =
        seen.lock().unwrap().iter().map(|request| request.head.uri.to_string()).collect();
    assert_eq!(urls, [format!("https://{}/healthz", upstream.address), "https://test/a".into()]);
}

#[test]
fn a_self_signed_certificate_can_be_its_own_authority_for_its_name_and_its_time() {
    for (name, year, status) in
        [("localhost", 2100, 200), ("other", 2100, 502), ("localhost", 2001, 502)]
    {
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = rcgen::KeyPair::generate().unwrap();
        let pair =
            tls::Pair { cert: params.self_signed(&key).unwrap().pem(), key: key.serialize_pem() };
        let (upstream, launch, front) =
            (https_upstream(&pair, None), Launch::new(), free_address());
        pair.write(launch.directory.path(), "own");
        let _balancer = launch.start(&config(front, "localhost", &upstream, "tls.ca = 'own.crt'"));
        assert_eq!(get(front, "/").status(), status, "{name} {year}");
    }
}
