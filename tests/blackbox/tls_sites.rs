//! Each site has its own TLS config, which the client's server name chooses.

use std::{
    fs,
    io::{BufReader, Read, Write},
    net::SocketAddr,
};

use rustls::{
    ALL_VERSIONS, AlertDescription, CipherSuite, HandshakeKind, NamedGroup,
    version::{TLS12, TLS13},
};

use crate::{
    kit::{
        tls::{Authority, ClientStream, KEYS, Pair},
        *,
    },
    nginx_tls::start_nginx_conf,
};

pub fn ask_host(stream: &mut ClientStream, host: &str) -> Message {
    write!(stream, "GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
    Message::read(&mut BufReader::new(stream)).unwrap()
}

fn presents(stream: &ClientStream, pair: &Pair) -> bool {
    stream.conn.peer_certificates().unwrap()[0] == pair.chain()[0]
}

fn responding(protocol: &str, front: SocketAddr) -> String {
    format!("[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\nrespond.body = 'served'\n")
}

#[test]
fn a_site_presents_its_own_certificate_though_another_has_its_name_too() {
    let authority = Authority::new();
    let (older, own) =
        (authority.issue("shop.test blog.test other.test"), authority.issue("blog.test"));
    let sites = "tls = {}\nsite = [\n\
        { host = 'shop.test', default = true, tls = { cert = 'older.crt', key = 'older.key' } },\n\
        { host = '~^bl.g[.]test$', tls = { cert = 'own.crt', key = 'own.key' } }]";
    for form in ["http", "tcp", "nginx http", "nginx stream"] {
        let (launch, front) = (Launch::new(), free_address());
        older.write(launch.directory.path(), "older");
        own.write(launch.directory.path(), "own");
        let server = |name, stem| {
            format!(
                "server {{ listen {front} ssl; server_name {name}; return 200;
                    ssl_certificate {stem}.crt; ssl_certificate_key {stem}.key; }}"
            )
        };
        let servers = server("shop.test", "older") + &server("blog.test", "own");
        let _balancer = match form.strip_prefix("nginx") {
            Some(block) => start_nginx_conf(launch, &format!("{block} {{ {servers} }}")),
            None => launch.start(&(responding(form, front) + sites)),
        };
        for (name, expected) in [("shop.test", &older), ("blog.test", &own), ("other.test", &older)]
        {
            assert!(
                presents(&authority.client().connect(front, name).unwrap(), expected),
                "{form} {name}"
            );
        }
    }
}

#[test]
fn versions_suites_groups_and_alpn_belong_to_a_site_which_inherits_the_rest() {
    let (authority, front) = (Authority::new(), free_address());
    let launch = authority.launch();
    authority.issue("new.test old.test").write(launch.directory.path(), "tls");
    let config = responding("http", front)
        + KEYS
        + "tls.groups = ['P-384']\n\
           [[listener.site]]\nhost = 'new.test'\ntls.min_version = '1.3'\n\
           [[listener.site]]\nhost = 'old.test'\ntls.max_version = '1.2'\ntls.alpn = ['http/1.1']\n\
           tls.ciphers = ['ECDHE-ECDSA-CHACHA20-POLY1305', 'ECDHE-ECDSA-AES256-GCM-SHA384']\n\
           tls.prefer_server_ciphers = true";
    let _balancer = launch.start(&config);
    let connect = |name, versions: &[_]| {
        authority.client_with(versions, None).offering(&["h2", "http/1.1"]).connect(front, name)
    };
    assert!(connect("new.test", &[&TLS12]).is_err());
    assert!(connect("old.test", &[&TLS13]).is_err());
    let new = connect("new.test", ALL_VERSIONS).unwrap().conn;
    assert_eq!(new.alpn_protocol(), Some(&b"h2"[..]));
    assert_eq!(new.negotiated_key_exchange_group().unwrap().name(), NamedGroup::secp384r1);
    let old = connect("old.test", ALL_VERSIONS).unwrap().conn;
    assert_eq!(old.alpn_protocol(), Some(&b"http/1.1"[..]));
    assert_eq!(
        old.negotiated_cipher_suite().unwrap().suite(),
        CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256
    );
}

#[test]
fn a_rejecting_default_server_refuses_the_handshake_of_every_unknown_name() {
    for block in ["http", "stream"] {
        let (authority, front) = (Authority::new(), free_address());
        let config = format!(
            "{block} {{
                server {{ listen {front} ssl; ssl_reject_handshake on; return 200; }}
                server {{ listen {front} ssl; server_name localhost; return 200;
                    ssl_certificate tls.crt; ssl_certificate_key tls.key; }} }}"
        );
        let _balancer = start_nginx_conf(authority.launch(), &config);
        assert!(authority.client().connect(front, "localhost").is_ok());
        // A client sends no server name for an IP address.
        for name in ["unknown.test", "127.0.0.1"] {
            let error = authority.client().connect(front, name).unwrap_err();
            let alert = rustls::Error::AlertReceived(AlertDescription::UnrecognisedName);
            assert_eq!(error.downcast::<rustls::Error>().unwrap(), alert);
        }
    }
}

#[test]
fn a_host_whose_site_verifies_clients_differently_gets_421() {
    let (authority, staff, partners) = (Authority::new(), Authority::new(), Authority::new());
    let (launch, front) = (Launch::new(), free_address());
    let directory = launch.directory.path();
    authority
        .issue("open.test staff.test wiki.test partners.test 127.0.0.1")
        .write(directory, "tls");
    fs::write(directory.join("staff.crt"), staff.pem()).unwrap();
    fs::write(directory.join("partners.crt"), partners.pem()).unwrap();
    let config = responding("http", front)
        + KEYS
        + "site = [{ host = 'open.test', default = true },\n\
           { host = 'staff.test', tls.client_ca = 'staff.crt' },\n\
           { host = 'wiki.test', tls = { client_ca = 'staff.crt', min_version = '1.3' } },\n\
           { host = 'partners.test', tls.client_ca = 'partners.crt' }]";
    let _balancer = launch.start(&config);
    let employee = authority.client_with(ALL_VERSIONS, Some(&staff.issue("employee")));
    for (server_name, host, status) in [
        ("staff.test", "staff.test", 200),
        ("staff.test", "wiki.test", 200),
        ("staff.test", "open.test", 200),
        ("staff.test", "partners.test", 421),
        ("open.test", "staff.test", 421),
        ("open.test", "STAFF.test.:443", 421),
        ("127.0.0.1", "staff.test", 421),
    ] {
        let mut stream = employee.connect(front, server_name).unwrap();
        assert_eq!(ask_host(&mut stream, host).status(), status, "{server_name} {host}");
    }
}

#[test]
fn a_site_that_is_exempt_from_mtls_is_no_way_to_the_rest_of_its_listener() {
    let (authority, front) = (Authority::new(), free_address());
    let config = responding("http", front)
        + "tls.client_ca = 'ca.crt'\n\
           site = [{ host = 'localhost', tls = { cert = 'tls.crt', key = 'tls.key', client_auth = 'off' } }]";
    let _balancer = authority.launch().start(&config);
    let mut stream = authority.client().connect(front, "localhost").unwrap();
    assert_eq!(["localhost", "other"].map(|host| ask_host(&mut stream, host).status()), [200, 421]);
}

#[test]
fn an_open_connection_outlives_new_rules_for_clients_only_if_it_meets_them() {
    let (authority, other) = (Authority::new(), Authority::new());
    let (launch, front) = (authority.launch(), free_address());
    fs::write(launch.directory.path().join("both.crt"), authority.pem() + &other.pem()).unwrap();
    let config = |keys| responding("http", front) + KEYS + keys;
    let balancer =
        launch.start(&config("tls.client_ca = 'both.crt'\ntls.client_auth = 'optional'"));
    let mut streams = [Some(authority.issue("a")), Some(other.issue("b")), None].map(|identity| {
        authority.client_with(ALL_VERSIONS, identity.as_ref()).connect(front, "localhost").unwrap()
    });
    let mut statuses = || streams.each_mut().map(|stream| ask_host(stream, "localhost").status());
    assert_eq!(statuses(), [200, 200, 200]);
    balancer.reload(&config("tls.client_ca = 'ca.crt'"));
    assert_eq!(statuses(), [200, 421, 421]);
}

#[test]
fn a_certificate_path_with_variables_is_read_for_each_handshake() {
    let (authority, front) = (Authority::new(), free_address());
    let config = format!(
        r"http {{ server {{ listen {front} ssl; server_name ~^(?<shop>\w+)\.test$; return 200;
            ssl_certificate shops/$shop.crt; ssl_certificate_key shops/$shop.key; }} }}"
    );
    let balancer = start_nginx_conf(Launch::new(), &config);
    assert!(authority.client().connect(front, "a.test").is_err());
    balancer.await_log("shops/a.crt: No such file");
    let shops = balancer.directory.path().join("shops");
    fs::create_dir(&shops).unwrap();
    for _renewal in 0..2 {
        let pair = authority.issue("a.test");
        pair.write(&shops, "a");
        assert!(presents(&authority.client().connect(front, "a.test").unwrap(), &pair));
    }
}

#[test]
fn a_missing_dynamic_certificate_leaves_the_client_the_fixed_one() {
    let (authority, front) = (Authority::new(), free_address());
    let (launch, own) = (authority.launch(), authority.issue("a.test"));
    fs::write(launch.directory.path().join("a.test.pem"), own.cert.clone() + &own.key).unwrap();
    let keys = "tls.dynamic_certificates = [{ cert = '$(tls_server_name).pem' }]";
    let _balancer = launch.start(&(responding("tcp", front) + KEYS + keys));
    assert!(presents(&authority.client().connect(front, "a.test").unwrap(), &own));
    assert!(authority.client().connect(front, "localhost").is_ok());
}

#[test]
fn no_record_is_larger_than_record_size() {
    let upstream = HttpUpstream::scripted(|_| response(200, noise(40_000)));
    let (authority, front) = (Authority::new(), free_address());
    let config = listener("http", front, &[upstream.address]) + KEYS + "tls.record_size = '1KiB'";
    let _balancer = authority.launch().start(&config);
    let mut stream = authority.client().connect(front, "localhost").unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let mut encrypted = Vec::new();
    stream.sock.read_to_end(&mut encrypted).unwrap();
    let mut lengths = Vec::new();
    while let [_, _, _, high, low, rest @ ..] = &encrypted[..] {
        let length = usize::from(u16::from_be_bytes([*high, *low]));
        lengths.push(length);
        encrypted = rest[length..].to_vec();
    }
    // TLS 1.3 adds a content type and a tag of 16 bytes.
    assert_eq!(lengths.into_iter().max(), Some(1024 + 17));
}

#[test]
fn replicas_resume_each_others_sessions_while_they_share_a_ticket_key() {
    let authority = Authority::new();
    let pair = authority.issue("localhost");
    let replica = |keys: &str| {
        let (launch, front) = (Launch::new(), free_address());
        pair.write(launch.directory.path(), "tls");
        fs::write(launch.directory.path().join("old"), [1; 48]).unwrap();
        fs::write(launch.directory.path().join("new"), [2; 80]).unwrap();
        let keys = format!("tls.session_ticket_keys = [{keys}]");
        (launch.start(&(responding("http", front) + KEYS + &keys)), front)
    };
    let [old, rotating, new] = ["'old'", "'new', 'old'", "'new'"].map(replica);
    for (from, to, expected) in [
        (&old, &rotating, HandshakeKind::Resumed),
        (&rotating, &new, HandshakeKind::Resumed),
        (&old, &new, HandshakeKind::Full),
    ] {
        let client = authority.client();
        ask_host(&mut client.connect(from.1, "localhost").unwrap(), "a");
        assert_eq!(
            client.connect(to.1, "localhost").unwrap().conn.handshake_kind(),
            Some(expected)
        );
    }
}

#[test]
fn the_handshake_and_the_client_certificate_are_in_nginxs_variables() {
    let (authority, front) = (Authority::new(), free_address());
    let config = format!(
        "http {{ server {{ listen {front} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
            ssl_verify_client on; ssl_client_certificate ca.crt; ssl_ecdh_curve prime256v1;
            return 200 '$ssl_session_id|$ssl_session_reused|$ssl_curve|$ssl_client_verify|$ssl_client_v_end|$ssl_client_s_dn_legacy|$ssl_sigalg|$ssl_ciphers|$ssl_curves|$ssl_client_raw_cert'; }} }}"
    );
    let _balancer = start_nginx_conf(authority.launch(), &config);
    let identity = authority.issue("a");
    let client = authority.client_with(&[&TLS13], Some(&identity));
    let [first, resumed] =
        [(); 2].map(|()| ask_host(&mut client.connect(front, "localhost").unwrap(), "a").text());
    let [first, resumed] = [&first, &resumed].map(|text| text.split('|').collect::<Vec<_>>());
    let subject = "/CN=rcgen self signed cert";
    assert_eq!(
        first[1..7],
        [
            ".",
            "prime256v1",
            "SUCCESS",
            "Jan  1 00:00:00 2100 GMT",
            subject,
            "ecdsa_secp256r1_sha256"
        ]
    );
    assert!(first[7].starts_with("TLS_AES_256_GCM_SHA384:TLS_AES_128_GCM_SHA256:"), "{first:?}");
    assert!(first[8].contains(":X25519:"), "{first:?}");
    assert_eq!(first[9], identity.cert);
    assert_eq!(
        (first[0].len(), resumed[0], resumed[1], resumed[3]),
        (64, first[0], "r", "SUCCESS")
    );
}

#[test]
fn a_mistake_in_the_tls_of_a_site_is_named() {
    let front = free_address();
    for (protocol, keys, expected) in [
        ("http", "site = [{ tls.cert = 'a' }]", "add `tls = {}` to the listener"),
        ("http", "tls = {}\nsite = [{ host = 'a' }]", "unless every site has a `tls` of its own"),
        ("tcp", "tls.cert = 'a'\nsite = [{ tls = {}, name = 'a' }]", "only chooses TLS settings"),
        ("http", "tls = { cert = 'a', alpn = ['dot'] }", "does not speak"),
        ("http", "tls = { cert = 'a', ciphers = ['RC4-MD5'] }", "expected a suite of TLS 1.3"),
        ("http", "tls = { cert = 'a', groups = [] }", "`groups` is empty"),
        ("http", "tls = { cert = 'a', client_crl = 'a' }", "`client_crl` needs `client_ca`"),
        (
            "tcp",
            "tls = { cert = 'a', client_ca = 'a', client_errors = 'http' }",
            "needs protocol `http`",
        ),
        ("http", "tls.dynamic_certificates = [{ cert = '$nothing' }]", "unknown variable"),
        (
            "http",
            "tls = { cert = 'a', passphrase_file = 'hunter2' }",
            "`passphrase_file`: cannot read",
        ),
    ] {
        let error = config_error(&(responding(protocol, front) + keys));
        assert!(error.contains(expected), "{keys}\n{error}");
    }
}
