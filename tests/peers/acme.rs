//! Obtains and renews certificates from pebble, Let's Encrypt's test authority, on loopback.

use std::{
    collections::HashSet,
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kit::{tls::Authority, *};

struct Pebble {
    server: Server,
    /// It signs the certificate of pebble's own HTTPS port.
    authority: Authority,
    /// A client that trusts the certificates which pebble issues.
    client: tls::Client,
    /// The ports on which pebble validates HTTP-01 and TLS-ALPN-01.
    http: SocketAddr,
    https: SocketAddr,
    state: TempDir,
    _names: NameServer,
}

impl Pebble {
    /// `settings` are added to pebble's config.
    fn start(settings: &Value) -> Self {
        let [address, management, http, https] = [(); 4].map(|()| free_address());
        let (authority, names) = (Authority::new(), NameServer::new());
        for host in ["a.test", "b.test"] {
            names.point(host, &[http.ip()]);
        }
        let pair = authority.issue("localhost 127.0.0.1");
        let mut config = json!({
            "listenAddress": address, "managementListenAddress": management, "certificate": "tls.crt",
            "privateKey": "tls.key", "httpPort": http.port(), "tlsPort": https.port(),
        });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        let config = json!({ "pebble": config }).to_string();
        let files = [("tls.crt", &pair.cert), ("tls.key", &pair.key), ("config", &config)];
        let mut command = tool("pebble");
        command.args(["-config", "config", "-dnsserver", &names.address.to_string()]);
        command.env("PEBBLE_VA_NOSLEEP", "1").env("PEBBLE_AUTHZREUSE", "0");
        let server = Server::spawn(
            &mut command,
            address,
            &files.map(|(name, text)| (name, text.as_bytes())),
        )
        .accepting()
        .ready_when(|_| !is_refused(management));
        let mut stream = authority.client().connect(management, "localhost").unwrap();
        let client = tls::Client::trusting(&tls::get(&mut stream, "/roots/0").unwrap().text());
        Self {
            server,
            authority,
            client,
            http,
            https,
            state: tempfile::tempdir().unwrap(),
            _names: names,
        }
    }

    /// Returns an `[acme]` table. The caller may append more keys.
    fn issuer(&self) -> String {
        format!(
            "[acme.pebble]\ndirectory = 'https://localhost:{}/dir'\nca = 'ca.crt'\ncontact = 'ops@example.com'\n\
             accept_terms = true\nstate_directory = '{}'\n",
            self.server.address.port(),
            self.state.path().display()
        )
    }

    fn start_balancer(&self, config: &str) -> Balancer {
        self.authority.launch().start(config)
    }

    fn issued(&self) -> usize {
        self.server.process.stdout().matches("Issued certificate serial").count()
    }
}

fn secure_listener(address: SocketAddr, keys: &str) -> String {
    format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{address}'\nrespond.body = 'served'\n{keys}\n"
    )
}

/// Returns a listener that sends every request elsewhere, as port 80 usually does.
fn redirecting_listener(address: SocketAddr) -> String {
    format!("[[listener]]\nprotocol = 'http'\nlisten = '{address}'\nredirect = '/elsewhere'\n")
}

/// Makes a verified request in a full handshake, and returns the certificate.
fn certificate_at(client: &tls::Client, address: SocketAddr, host: &str) -> Vec<u8> {
    let mut stream = client.clone().forgetful().connect(address, host).unwrap();
    assert_eq!(tls::get(&mut stream, "/").unwrap().text(), "served");
    stream.conn.peer_certificates().unwrap()[0].to_vec()
}

#[track_caller]
fn await_state(balancer: &Balancer, state: &str) {
    until(&format!("every certificate is {state}"), || {
        balancer.status()["certificates"]
            .as_array()
            .unwrap()
            .iter()
            .all(|own| own["state"] == state)
    });
}

#[test]
fn a_certificate_is_issued_and_renewed_twice_under_load_with_no_failed_request() {
    for challenge in ["http-01", "tls-alpn-01"] {
        let pebble = Pebble::start(&json!({ "certificateValidityPeriod": 16 }));
        let config = pebble.issuer()
            + &format!("challenge = '{challenge}'\n")
            + &secure_listener(pebble.https, "tls.acme.hosts = ['a.test', 'b.test']")
            + &redirecting_listener(pebble.http);
        let balancer = pebble.start_balancer(&config);
        await_state(&balancer, "valid");
        let seen = Arc::new(Mutex::new(HashSet::new()));
        let loads = ["a.test", "b.test"].map(|host| {
            let (client, address, seen) = (pebble.client.clone(), pebble.https, seen.clone());
            Load::start(move || {
                let certificate = certificate_at(&client, address, host);
                seen.lock().unwrap().insert(certificate);
            })
        });
        for count in 2..=3 {
            until("the certificate is renewed", || seen.lock().unwrap().len() >= count);
        }
        loads.into_iter().for_each(Load::finish);
        assert_eq!(balancer.generation(), 1);
        assert_eq!(
            get(pebble.http, "/.well-known/acme-challenge/other").header("location"),
            Some("/elsewhere")
        );
    }
}

#[test]
fn nginxs_directives_get_each_server_its_certificate_with_an_external_account() {
    let key = "test".repeat(16);
    let pebble = Pebble::start(
        &json!({ "externalAccountBindingRequired": true, "externalAccountMACKeys": { "kid": key } }),
    );
    let Pebble { http, https, .. } = pebble;
    let launch = pebble.authority.launch();
    fs::write(launch.directory.path().join("binding"), key + "\r\n").unwrap();
    let balancer = launch.start_nginx_conf(&format!(
        "http {{
            acme_issuer pebble {{ uri https://{}/dir; ssl_trusted_certificate ca.crt; contact ops@example.com;
                external_account_key kid binding; state_path off; accept_terms_of_service; }}
            acme_shared_zone zone=acme:1m;
            ssl_certificate $acme_certificate; ssl_certificate_key $acme_certificate_key;
            server {{ listen {http}; return 404; }}
            server {{ listen {https} ssl; server_name a.test; acme_certificate pebble; return 200 served; }}
            server {{ listen {https} ssl; server_name *.test; acme_certificate pebble b.test key=rsa; return 200 served; }}
        }}",
        pebble.server.address
    ));
    await_state(&balancer, "valid");
    let [ecdsa, rsa] = ["a.test", "b.test"].map(|host| certificate_at(&pebble.client, https, host));
    assert!(rsa.len() > ecdsa.len() + 150);
}

fn assert_private(path: &Path) {
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    for entry in fs::read_dir(path).into_iter().flatten() {
        assert_private(&entry.unwrap().path());
    }
}

#[test]
fn the_private_state_survives_a_kill_at_any_moment_and_a_restart_orders_nothing() {
    let pebble = Pebble::start(&json!({}));
    let config = pebble.issuer()
        + &secure_listener(pebble.https, "tls.acme = true\nsite = [{ host = 'a.test' }]");
    // A balancer is killed when it is dropped.
    for milliseconds in [0, 20, 40, 80, 160] {
        let _balancer = pebble.start_balancer(&config);
        let_pass(milliseconds);
    }
    let balancer = pebble.start_balancer(&config);
    await_state(&balancer, "valid");
    let first = certificate_at(&pebble.client, pebble.https, "a.test");
    assert_eq!(balancer.times_logged("damaged"), 0);
    assert_private(&pebble.state.path().join("v1"));
    let shown = Process::run(&mut balancer.command(&["status"])).output();
    assert!(shown.contains("NEXT ORDER") && shown.contains("valid"), "{shown}");
    drop(balancer);

    let issued = pebble.issued();
    let _balancer = pebble.start_balancer(&config);
    assert_eq!(certificate_at(&pebble.client, pebble.https, "a.test"), first);
    assert_eq!(pebble.issued(), issued);
}

#[test]
fn replicas_on_one_state_directory_answer_for_each_other_and_share_one_certificate() {
    let pebble = Pebble::start(&json!({}));
    let fronts = [free_address(), free_address()];
    let replica = |front| {
        pebble.issuer() + "challenge = 'http-01'\n" + &secure_listener(front, "tls.acme = 'a.test'")
    };
    // Only this one gets pebble's requests, and it orders nothing itself.
    let _answering = pebble.start_balancer(&(pebble.issuer() + &redirecting_listener(pebble.http)));
    let replicas = fronts.map(|front| pebble.start_balancer(&replica(front)));
    for replica in &replicas {
        await_state(replica, "valid");
    }
    let [first, second] = fronts.map(|front| certificate_at(&pebble.client, front, "a.test"));
    assert_eq!((first, pebble.issued()), (second, 1));
}

#[test]
fn the_old_certificate_is_served_while_renewal_fails_and_the_status_says_why() {
    let pebble = Pebble::start(&json!({ "certificateValidityPeriod": 30 }));
    let config = pebble.issuer()
        + "challenge = 'http-01'\n"
        + &secure_listener(pebble.https, "tls.acme = 'a.test'");
    let balancer = pebble.start_balancer(&(config.clone() + &redirecting_listener(pebble.http)));
    await_state(&balancer, "valid");
    let first = certificate_at(&pebble.client, pebble.https, "a.test");
    balancer.reload(&config);
    await_state(&balancer, "failing");
    assert_eq!(certificate_at(&pebble.client, pebble.https, "a.test"), first);
    let error = balancer.status()["certificates"][0]["error"].to_string();
    assert!(error.contains("connection refused") && error.contains("a.test"), "{error}");
    balancer.await_log("will try again in 60 s");
    assert_eq!(balancer.metric("evenkeel_acme_failed_orders"), 1);
    assert!(balancer.metric("evenkeel_acme_certificate_expiry_timestamp_seconds") > 1 << 30);
}
