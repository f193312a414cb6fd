//! TLS from clients.

use std::{
    fs,
    io::{self, Read, Write},
    net::SocketAddr,
    os::unix::fs::symlink,
    path::Path,
};

use rustls::{
    HandshakeKind,
    version::{TLS12, TLS13},
};

use crate::kit::{
    tls::{Authority, KEYS, Pair},
    *,
};

fn https(front: SocketAddr, upstream: &HttpUpstream, keys: &str) -> String {
    listener("http", front, &[upstream.address]) + keys
}

fn is_served_with(stream: &tls::ClientStream, pair: &Pair) -> bool {
    stream.conn.peer_certificates().unwrap() == pair.chain()
}

#[test]
fn a_certificate_is_picked_by_exact_name_then_by_wildcard_then_as_the_first() {
    let (root, upstream, front) = (Authority::new(), HttpUpstream::mirror(), free_address());
    let pairs = [
        root.issue("first.test 127.0.0.1"),
        root.intermediate().issue("*.shop.test"),
        root.issue("api.shop.test"),
    ];
    let launch = Launch::new();
    pairs[0].write(launch.directory.path(), "tls");
    pairs[1].write(launch.directory.path(), "wild");
    fs::write(launch.directory.path().join("both.pem"), pairs[2].key.clone() + &pairs[2].cert)
        .unwrap();
    let more =
        "tls.certificates = [{ cert = 'wild.crt', key = 'wild.key' }, { cert = 'both.pem' }]";
    let _balancer = launch.start(&(https(front, &upstream, KEYS) + more));
    for (name, pair) in
        [("first.test", 0), ("127.0.0.1", 0), ("WWW.shop.test", 1), ("api.shop.test", 2)]
    {
        let mut stream = root.client().connect(front, name).unwrap();
        assert!(is_served_with(&stream, &pairs[pair]), "{name}");
        assert_eq!(
            tls::get(&mut stream, "/").unwrap().mirrored().header("x-forwarded-proto"),
            Some("https")
        );
    }
    let error = root.client().connect(front, "a.b.shop.test").unwrap_err().to_string();
    assert!(error.contains("first.test"), "{error}");
}

/// As the kubelet updates a mounted Secret.
fn swap_secret(secret: &Path, version: usize, pair: &Pair) {
    fs::create_dir_all(secret.join(format!("..{version}"))).unwrap();
    pair.write(&secret.join(format!("..{version}")), "tls");
    symlink(format!("..{version}"), secret.join("..data_tmp")).unwrap();
    fs::rename(secret.join("..data_tmp"), secret.join("..data")).unwrap();
    match version {
        0 => ["tls.crt", "tls.key"]
            .into_iter()
            .for_each(|key| symlink(format!("..data/{key}"), secret.join(key)).unwrap()),
        _ => fs::remove_dir_all(secret.join(format!("..{}", version - 1))).unwrap(),
    }
}

#[test]
fn a_renewed_secret_applies_by_itself_and_a_key_that_does_not_match_changes_nothing() {
    const EXPIRY: &str = "evenkeel_tls_certificate_expiry_timestamp_seconds";
    let (authority, upstream, front) = (Authority::new(), HttpUpstream::named("a"), free_address());
    let [old, new, newest] =
        [2100, 2101, 2102].map(|year| authority.issue_until("localhost", year));
    let (secret, client) = (tempfile::tempdir().unwrap(), authority.client().forgetful());
    swap_secret(secret.path(), 0, &old);
    let keys =
        format!("tls = {{ cert = '{0}/tls.crt', key = '{0}/tls.key' }}", secret.path().display());
    let balancer = Balancer::start(&https(front, &upstream, &keys));
    let mut open = client.connect(front, "localhost").unwrap();
    assert_eq!(balancer.metric(EXPIRY), 4_102_444_800);

    swap_secret(secret.path(), 1, &new);
    balancer.await_generation(2);
    assert!(is_served_with(&client.connect(front, "localhost").unwrap(), &new));
    assert_eq!(balancer.metric(EXPIRY), 4_133_980_800);

    let error = balancer.rejection_of(|| {
        swap_secret(secret.path(), 2, &Pair { cert: newest.cert.clone(), key: new.key.clone() })
    });
    assert!(error.contains("tls.key holds a key that does not match the certificate"), "{error}");
    assert!(is_served_with(&client.connect(front, "localhost").unwrap(), &new));

    // Written in place, as a renewal script does.
    fs::write(secret.path().join("tls.key"), &newest.key).unwrap();
    balancer.await_generation(3);
    assert!(is_served_with(&client.connect(front, "localhost").unwrap(), &newest));
    assert_eq!(tls::get(&mut open, "/").unwrap().text(), "a");
}

#[test]
fn a_config_that_arrives_before_its_certificate_applies_when_that_does() {
    let (authority, upstream, front) = (Authority::new(), HttpUpstream::named("a"), free_address());
    let balancer = Balancer::start(&https(front, &upstream, ""));
    let error = balancer.rejection_of(|| {
        balancer.replace_file(balancer.preamble.clone() + &https(front, &upstream, KEYS))
    });
    assert!(error.contains("tls.crt: cannot read the file"), "{error}");
    authority.issue("localhost").write(balancer.directory.path(), "tls");
    balancer.await_generation(2);
    assert_eq!(
        tls::get(&mut authority.client().connect(front, "localhost").unwrap(), "/").unwrap().text(),
        "a"
    );
}

#[test]
fn a_session_resumes_on_any_worker_and_after_a_reload_but_is_no_way_past_new_rules_for_clients() {
    for version in [&TLS12, &TLS13] {
        let (authority, upstream, front) =
            (Authority::new(), HttpUpstream::named("a"), free_address());
        let balancer = authority.launch().start(&https(front, &upstream, KEYS));
        let client = authority.client_with(&[version], None);
        let visit = || {
            let mut stream = client.connect(front, "localhost")?;
            tls::get(&mut stream, "/").map(|_| stream.conn.handshake_kind().unwrap())
        };
        assert_eq!(visit().unwrap(), HandshakeKind::Full);
        balancer.reload(&(https(front, &upstream, KEYS) + "idle_timeout = '1h'"));
        assert_eq!([(); 16].map(|()| visit().unwrap()), [HandshakeKind::Resumed; 16]);
        balancer.reload(&(https(front, &upstream, KEYS) + "tls.client_ca = 'ca.crt'"));
        assert!(visit().is_err());
    }
}

#[test]
fn only_clients_with_a_certificate_from_the_authority_get_in_unless_that_is_optional() {
    let (authority, upstream, front) = (Authority::new(), HttpUpstream::named("a"), free_address());
    let identities = [
        Some(authority.intermediate().issue("friend")),
        None,
        Some(Authority::new().issue("stranger")),
        Some(authority.issue_until("late", 2001)),
    ];
    for (keys, expected) in [
        ("", [true, false, false, false]),
        ("tls.client_auth = 'optional'", [true, true, false, false]),
        ("tls.client_depth = 1", [true, false, false, false]),
        ("tls.client_depth = 0", [false; 4]),
    ] {
        let balancer = authority
            .launch()
            .start(&(https(front, &upstream, KEYS) + "tls.client_ca = 'ca.crt'\n" + keys));
        let served = identities.each_ref().map(|identity| {
            let stream = authority
                .client_with(rustls::ALL_VERSIONS, identity.as_ref())
                .connect(front, "localhost");
            stream.and_then(|mut stream| tls::get(&mut stream, "/")).is_ok()
        });
        assert_eq!(served, expected);
        until("the refusals are counted", || {
            balancer.drops("handshake")
                == expected.iter().map(|&served| u64::from(!served)).sum::<u64>()
        });
    }
}

#[test]
fn versions_and_protocols_can_be_narrowed_and_plain_http_is_told_what_is_wrong() {
    let (authority, upstream, front) = (Authority::new(), HttpUpstream::named("a"), free_address());
    let balancer = authority
        .launch()
        .start(&(https(front, &upstream, KEYS) + "tls.min_version = 1.3\nhttp2 = false"));
    let stream =
        authority.client().offering(&["h2", "http/1.1"]).connect(front, "localhost").unwrap();
    assert_eq!(stream.conn.alpn_protocol(), Some(&b"http/1.1"[..]));
    drop(connect(front));
    assert_eq!(
        get(front, "/").text(),
        "400 Bad Request: this port speaks HTTPS, and the request was plain HTTP\n"
    );
    assert_eq!((upstream.requests(), balancer.drops("handshake")), (0, 0));
    assert!(authority.client_with(&[&TLS12], None).connect(front, "localhost").is_err());
}

#[test]
fn a_tcp_listener_relays_bulk_through_tls_on_both_sides_and_passes_each_end_on() {
    let (authority, front) = (Authority::new(), free_address());
    let upstream = tls::upstream(authority.issue("127.0.0.1").server(None), |stream| {
        let mut all = Vec::new();
        stream.read_to_end(&mut all)?;
        stream.write_all(&all)
    });
    let _balancer = authority.launch().start(
        &(pool(&[upstream.address]) + "tls.ca = 'ca.crt'" + &pooled_listener("tcp", front) + KEYS),
    );
    let (mut stream, mut echo) =
        (authority.client().connect(front, "localhost").unwrap(), Vec::new());
    stream.write_all(&noise(16 << 20)).unwrap();
    stream.conn.send_close_notify();
    stream.flush().unwrap();
    // Time enough for every buffer on the way back to fill.
    let_pass(300);
    stream.read_to_end(&mut echo).unwrap();
    assert!(echo == noise(16 << 20));
}

#[test]
fn a_response_that_ends_with_the_connection_is_vouched_for_only_if_it_is_whole() {
    let (authority, front) = (Authority::new(), free_address());
    for (answer, is_whole) in [
        ("HTTP/1.1 200 OK\r\n\r\nhi", true),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n", false),
    ] {
        let upstream = crate::http_failures::saying(answer);
        let _balancer =
            authority.launch().start(&(listener("http", front, &[upstream.address]) + KEYS));
        let mut stream = authority.client().connect(front, "localhost").unwrap();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert_eq!(io::read_to_string(stream).is_ok_and(|all| all.ends_with("hi")), is_whole);
    }
}

#[test]
fn dns_over_tls_is_served_checked_and_screened_like_dns_over_tcp_and_has_no_udp_port() {
    let (authority, front) = (Authority::new(), free_address());
    let upstream = tls::upstream(authority.issue("127.0.0.1").server(None), |stream| {
        loop {
            let answer = dns::answer(&dns::read_frame(&mut *stream)?, "secure");
            stream.write_all(&dns::framed(&answer))?;
        }
    });
    let dead = free_address();
    let config = pool(&[upstream.address, dead])
        + "tls.ca = 'ca.crt'\nhealth = { fall = 1, timeout = '20s' }"
        + &pooled_listener("dns", front)
        + KEYS
        + "allow_zone_operations = []";
    let balancer = authority.launch().start(&config);
    let mut stream = authority.client().offering(&["dot"]).connect(front, "localhost").unwrap();
    let (query, transfer) = (dns::query(1, "a.test", dns::A), dns::query(2, "test", dns::AXFR));
    stream.write_all(&dns::framed(&query)).unwrap();
    assert_eq!(dns::read_frame(&mut stream).unwrap(), dns::answer(&query, "secure"));
    stream.write_all(&dns::framed(&transfer)).unwrap();
    assert_eq!(dns::read_frame(&mut stream).unwrap()[3] & 0xf, dns::REFUSED);
    balancer.await_state(dead, "down");
    assert_eq!(balancer.upstream(upstream.address)["state"], "up");
    std::net::UdpSocket::bind(front).unwrap();
}

#[test]
fn check_says_what_is_wrong_with_a_pem_file_and_takes_the_untidy_ones() {
    let (root, launch) = (Authority::new(), Launch::new());
    let (Pair { cert, key }, chained) = (root.issue("a.test"), root.intermediate().issue("a.test"));
    let (leaf, issuer) = chained.cert.split_at(chained.cert.rfind("-----BEGIN").unwrap());
    fs::write(launch.path(), listener("http", 443, &[free_address()]) + "tls.cert = 'tls.pem'")
        .unwrap();
    for (content, complaint) in [
        (format!("\u{feff}{cert}{key}").replace('\n', "\r\n"), ""),
        (format!("subject=a.test\n{}{key}", cert.trim_end()).replace('\n', " \n    "), ""),
        (key.clone(), "holds no certificate"),
        (cert.clone(), "holds no private key"),
        (format!("{key}{}", &cert[..200]), "is cut short or damaged"),
        (cert.clone() + &key.replace("PRIVATE", "ENCRYPTED PRIVATE"), "holds an encrypted key"),
        (cert.clone() + &chained.key, "holds a key that does not match"),
        (
            format!("{issuer}{leaf}{}", chained.key),
            "does not begin with the certificate that matches",
        ),
    ] {
        fs::write(launch.directory.path().join("tls.pem"), &content).unwrap();
        let finished = Process::run(evenkeel().args(["check", "-c"]).arg(launch.path()));
        assert_eq!(finished.status.success(), complaint.is_empty(), "{}", finished.stderr);
        assert!(
            complaint.is_empty() || finished.stderr.contains(&format!("tls.pem {complaint}")),
            "{}",
            finished.stderr
        );
        assert!(!finished.stderr.contains(&key[40..60]));
    }
}

#[test]
fn a_reset_that_a_write_finds_first_is_not_vouched_for_as_an_end() {
    let (authority, front) = (Authority::new(), free_address());
    let (hand_over, streams) = std::sync::mpsc::channel();
    let upstream =
        TcpUpstream::scripted(move |stream| hand_over.send(stream).map_err(io::Error::other));
    let config = pooled_listener("tcp", front) + KEYS + &pool(&[upstream.address]);
    let balancer = authority.launch().start(&(config + "health.check = 'none'"));
    let mut client = authority.client().connect(front, "localhost").unwrap();
    client.write_all(b"unread").unwrap();
    let mut server = streams.recv_timeout(PATIENCE).unwrap();
    server.peek(&mut [0]).unwrap();
    balancer.process.while_frozen(|| {
        client.write_all(b"more").unwrap();
        server.write_all(b"half").unwrap();
        drop(server);
    });
    let mut heard = Vec::new();
    let end = client.read_to_end(&mut heard).map_err(|error| error.kind());
    assert_eq!((&heard[..], end), (&b"half"[..], Err(io::ErrorKind::ConnectionReset)));
}
