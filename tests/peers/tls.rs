//! Tests keys that OpenSSL generates, and handshakes with OpenSSL.

use std::{net::SocketAddr, path::Path};

use crate::{
    kit::{
        tls::{Authority, KEYS},
        *,
    },
    traffic::dig,
};

pub fn shell(directory: &Path, script: &str) -> Finished {
    tool("openssl");
    Process::run(tool("sh").args(["-ec", script]).current_dir(directory))
}

/// Sends one request with `openssl s_client`, and returns its output.
pub fn s_client(directory: &Path, front: SocketAddr, arguments: &str) -> String {
    let finished = shell(
        directory,
        &format!(
            "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | openssl s_client -connect {front} -ign_eof {arguments}"
        ),
    );
    finished.stdout + &finished.stderr
}

#[test]
fn every_form_of_key_serves_and_each_client_gets_a_kind_that_it_can_check() {
    let (launch, upstream, front) = (Launch::new(), Server::web("served"), free_address());
    let script = "
        openssl genrsa -traditional -out pkcs1.key 2048
        openssl ecparam -genkey -name prime256v1 -out sec1.key
        openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-384 -out pkcs8.key
        openssl genpkey -algorithm ed25519 -out ed.key
        for form in pkcs1 sec1 pkcs8; do
            openssl req -x509 -key $form.key -subj /CN=$form -addext subjectAltName=DNS:$form.test,DNS:both.test -out $form.crt
        done
        openssl req -new -key ed.key -subj /CN=ed.test | openssl x509 -req -signkey ed.key -out ed.crt
        openssl rsa -in pkcs1.key -traditional -aes128 -passout pass:secret -out locked.key
    ";
    shell(launch.directory.path(), script).output();
    let pairs = ["sec1", "pkcs1", "pkcs8", "ed"]
        .map(|form| format!("{{ cert = '{form}.crt', key = '{form}.key' }},"))
        .concat();
    let config =
        listener("http", front, &[upstream.address]) + &format!("tls.certificates = [{pairs}]");
    let balancer = launch.start(&config);
    for (arguments, subject) in [
        ("-servername pkcs1.test -tls1_2", "pkcs1"),
        ("-servername pkcs1.test -tls1_3", "pkcs1"),
        ("-servername pkcs8.test", "pkcs8"),
        ("-servername ed.test", "ed.test"),
        ("-noservername", "sec1"),
        ("-servername both.test", "sec1"),
        ("-servername both.test -sigalgs RSA-PSS+SHA256", "pkcs1"),
        ("-servername both.test -tls1_2 -cipher aRSA", "pkcs1"),
    ] {
        let said = s_client(balancer.directory.path(), front, arguments);
        assert!(
            said.contains(&format!("subject=CN = {subject}\n"))
                && said.contains("served")
                && !said.contains("unexpected eof"),
            "{arguments}\n{said}"
        );
    }
    let error = balancer.rejection_of(|| {
        balancer
            .replace_file(balancer.preamble.clone() + &config.replace("pkcs1.key", "locked.key"))
    });
    assert!(error.contains("locked.key holds an encrypted key"), "{error}");
}

#[test]
fn s_client_verifies_authenticates_and_resumes_after_a_reload_by_ticket_or_by_id() {
    let (upstream, front) = (Server::web("served"), free_address());
    let config = listener("http", front, &[upstream.address]) + KEYS + "tls.client_ca = 'ca.crt'\n";
    let balancer = Authority::new().launch().start(&config);
    let connect = |arguments: &str| {
        s_client(
            balancer.directory.path(),
            front,
            &format!("-CAfile ca.crt -verify_return_error -alpn http/1.1 {arguments}"),
        )
    };
    assert!(!connect("").contains("served"));
    for (round, version) in ["-tls1_3", "-tls1_2", "-tls1_2 -no_ticket"].into_iter().enumerate() {
        let first = connect(&format!("{version} -cert tls.crt -key tls.key -sess_out session"));
        assert!(
            first.contains("\nNew, ")
                && first.contains("ALPN protocol: http/1.1")
                && first.contains("served"),
            "{first}"
        );
        balancer.reload(&format!("{config}max_streams = {}", round + 1));
        let second = connect(&format!("{version} -sess_in session"));
        assert!(second.contains("\nReused, ") && second.contains("served"), "{version}\n{second}");
    }
}

#[test]
fn dig_reaches_nsd_by_dns_over_tls() {
    let (nsd, front) = (Server::nsd("a"), free_address());
    let balancer =
        Authority::new().launch().start(&(listener("dns", front, &[nsd.address]) + KEYS));
    let authority = balancer.directory.path().join("ca.crt");
    let arguments = format!(
        "+tls-ca={} +tls-hostname=localhost +short +keepopen who.test TXT x.test A",
        authority.display()
    );
    assert_eq!(dig(front, &arguments), "\"a\"\n192.0.2.1\n");
}

#[test]
fn nginx_sees_the_server_name_and_the_client_certificate_and_curl_is_routed_to_it_unopened() {
    let (authority, [address, ended, passed]) =
        (Authority::new(), [(); 3].map(|()| free_address()));
    let launch = authority.launch();
    let files = launch.directory.path().display().to_string();
    let tls = format!(
        "ssl_certificate {files}/tls.crt; ssl_certificate_key {files}/tls.key; ssl_client_certificate {files}/ca.crt; ssl_verify_client optional;"
    );
    let _nginx = Server::nginx_http(
        address,
        &format!(
            "server {{ listen {address} ssl http2; {tls} return 200 '$ssl_server_name $ssl_client_verify $server_protocol'; }}"
        ),
    );
    let keys = "protocol = 'http2'\ntls = { ca = 'ca.crt', server_name = 'localhost', cert = 'tls.crt', key = 'tls.key' }";
    let passing = format!(
        "[pool.raw]\nupstreams = ['{address}']\n[[listener]]\nprotocol = 'tcp'\nlisten = '{passed}'\nroute = [{{ host = 'localhost', alpn = 'h2', pool = 'raw' }}]"
    );
    let _balancer =
        launch.start(&(pool(&[address]) + keys + &pooled_listener("http", ended) + &passing));
    assert_eq!(get(ended, "/").text(), "localhost SUCCESS HTTP/2.0");
    let url = format!("https://localhost:{}/", passed.port());
    assert_eq!(
        crate::traffic::curl(&["--ipv4", "--cacert", &format!("{files}/ca.crt"), &url]),
        "localhost NONE HTTP/2.0"
    );
}
