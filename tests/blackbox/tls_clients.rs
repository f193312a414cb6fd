//! What becomes of a client whose certificate is missing, invalid or revoked.

use std::{fs, net::SocketAddr};

use rcgen::date_time_ymd;
use rustls::{ALL_VERSIONS, HandshakeKind};

use crate::{
    kit::{
        tls::{Authority, KEYS},
        *,
    },
    nginx_tls::start_nginx_conf,
    tls_sites::ask_host,
    tls_trust::{Certificate, https_upstream},
};

/// Returns the status and the text of the response, or `None` if the handshake fails.
fn outcome(site: &Authority, front: SocketAddr, chain: &[&Certificate]) -> Option<String> {
    let identity = chain.split_first().map(|(leaf, issuers)| leaf.with_chain(issuers));
    let mut stream =
        site.client_with(ALL_VERSIONS, identity.as_ref()).connect(front, "localhost").ok()?;
    let response = tls::get(&mut stream, "/").ok()?;
    Some(format!("{} {}", response.status(), response.text()))
}

fn start_verifying(
    site: &Authority,
    root: &Certificate,
    directives: &str,
) -> (Balancer, SocketAddr) {
    let (launch, front) = (site.launch(), free_address());
    fs::write(launch.directory.path().join("clients.crt"), &root.pem).unwrap();
    let config = format!(
        "http {{ server {{ listen {front} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
            ssl_client_certificate clients.crt; {directives}
            location / {{ return 200 $ssl_client_verify; }}
            location /invalid {{ return 403 'invalid $ssl_client_verify'; }}
            location /missing {{ return 401 missing; }} }} }}"
    );
    (start_nginx_conf(launch, &config), front)
}

#[test]
fn under_an_nginx_conf_a_bad_certificate_gets_400_or_the_page_for_495_or_496() {
    let (site, root) = (Authority::new(), Certificate::authority(None, |_| {}));
    let valid = Certificate::leaf(Some(&root), |_| {});
    let expire =
        |params: &mut rcgen::CertificateParams| params.not_after = date_time_ymd(2001, 1, 1);
    let expired = Certificate::leaf(Some(&root), expire);
    let stranger = Certificate::leaf(Some(&Certificate::authority(None, |_| {})), |_| {});
    let expired_stranger = Certificate::leaf(None, expire);
    let unknown = "FAILED:unable to get local issuer certificate";
    let too_old = "403 invalid FAILED:certificate has expired";
    let invalid = format!("403 invalid {unknown}");
    for (mode, expected) in [
        ("on", ["401 missing", "200 SUCCESS", too_old, &invalid, too_old]),
        ("optional", ["200 NONE", "200 SUCCESS", too_old, &invalid, too_old]),
        (
            "optional_no_ca",
            ["200 NONE", "200 SUCCESS", too_old, &format!("200 {unknown}"), too_old],
        ),
    ] {
        let directives = format!(
            "ssl_verify_client {mode}; error_page 495 = /invalid; error_page 496 = /missing;"
        );
        let (_balancer, front) = start_verifying(&site, &root, &directives);
        let chains: [&[&Certificate]; 5] =
            [&[], &[&valid], &[&expired], &[&stranger], &[&expired_stranger]];
        assert_eq!(chains.map(|chain| outcome(&site, front, chain).unwrap()), expected, "{mode}");
    }
    let (_balancer, front) = start_verifying(&site, &root, "ssl_verify_client on;");
    assert!(outcome(&site, front, &[]).unwrap().starts_with("400 "));
    assert!(outcome(&site, front, &[&stranger]).unwrap().starts_with("400 "));
}

#[test]
fn a_session_whose_certificate_failed_is_never_resumed_as_a_verified_one() {
    let (site, root) = (Authority::new(), Certificate::authority(None, |_| {}));
    let stranger = Certificate::leaf(None, |_| {}).with_chain(&[]);
    for mode in ["on", "optional_no_ca"] {
        let directives = format!("ssl_verify_client {mode}; ssl_session_cache shared:a:1m;");
        let (_balancer, front) = start_verifying(&site, &root, &directives);
        for version in ALL_VERSIONS {
            let client = site.client_with(&[version], Some(&stranger));
            for _ in 0..2 {
                let mut stream = client.connect(front, "localhost").unwrap();
                assert_ne!(ask_host(&mut stream, "a").text(), "SUCCESS");
                assert_eq!(stream.conn.handshake_kind(), Some(HandshakeKind::Full));
            }
        }
    }
}

#[test]
fn a_new_revocation_list_applies_by_itself_to_handshakes_sessions_and_open_connections() {
    let (site, root) = (Authority::new(), Certificate::authority(None, |_| {}));
    let [kept, lost] = [(); 2].map(|()| Certificate::leaf(Some(&root), |_| {}));
    let (launch, front) = (site.launch(), free_address());
    let list = launch.directory.path().join("clients.crl");
    // The file also pins the lost certificate, which must not save it.
    fs::write(launch.directory.path().join("clients.crt"), root.pem.clone() + &lost.pem).unwrap();
    fs::write(&list, root.revocation_list(&[], 2200)).unwrap();
    let upstream = HttpUpstream::named("a");
    let keys = "tls.client_ca = 'clients.crt'\ntls.client_crl = 'clients.crl'";
    let balancer = launch.start(&(listener("http", front, &[upstream.address]) + KEYS + keys));
    let clients =
        [&kept, &lost].map(|leaf| site.client_with(ALL_VERSIONS, Some(&leaf.with_chain(&[]))));
    let mut open = clients.each_ref().map(|client| client.connect(front, "localhost").unwrap());
    assert_eq!(open.each_mut().map(|stream| ask_host(stream, "a").status()), [200, 200]);

    fs::write(&list, root.revocation_list(&[&lost], 2200)).unwrap();
    balancer.await_generation(2);
    assert_eq!(open.each_mut().map(|stream| ask_host(stream, "a").status()), [200, 421]);
    let is_served = |client: &tls::Client| {
        tls::get(&mut client.connect(front, "localhost").unwrap(), "/").is_ok()
    };
    assert_eq!(clients.each_ref().map(is_served), [true, false]);
    balancer.await_log("Revoked");

    let error = balancer.rejection_of(|| fs::write(&list, &root.pem).unwrap());
    assert!(error.contains("holds no CRL"), "{error}");
}

#[test]
fn a_site_with_a_ca_of_its_own_inherits_the_listeners_crl() {
    let (site, root) = (Authority::new(), Certificate::authority(None, |_| {}));
    let [kept, lost] = [(); 2].map(|()| Certificate::leaf(Some(&root), |_| {}));
    let (launch, front) = (site.launch(), free_address());
    let expired = Certificate::authority(None, |_| {}).revocation_list(&[], 2001);
    fs::write(launch.directory.path().join("clients.crt"), &root.pem).unwrap();
    fs::write(
        launch.directory.path().join("all.crl"),
        root.revocation_list(&[&lost], 2200) + &expired,
    )
    .unwrap();
    let config = format!("[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond = 200\n")
        + KEYS
        + "tls.client_crl = 'all.crl'\nsite = [{ tls.client_ca = 'clients.crt' }]";
    let balancer = launch.start(&config);
    assert_eq!([&kept, &lost].map(|leaf| outcome(&site, front, &[leaf]).is_some()), [true, false]);
    balancer.await_log("a CRL in all.crl has expired");
}

#[test]
fn every_issuer_of_a_chain_needs_a_current_revocation_list_for_clients_and_upstreams() {
    let (site, root) = (Authority::new(), Certificate::authority(None, |_| {}));
    let issuing = Certificate::authority(Some(&root), |_| {});
    let leaf = Certificate::leaf(Some(&issuing), |_| {});
    let upstream = https_upstream(&leaf.with_chain(&[&issuing]));
    let [of_root, of_issuing] = [&root, &issuing].map(|issuer| issuer.revocation_list(&[], 2200));
    for (trusted, lists, is_accepted) in [
        (&root, of_root.clone() + &of_issuing, true),
        (&issuing, of_issuing.clone(), true),
        (&issuing, of_root.clone() + &of_issuing, true),
        (&issuing, of_root.clone(), false),
        (&root, of_issuing.clone(), false),
        (&root, of_root.clone(), false),
        (&root, of_root.clone() + &issuing.revocation_list(&[], 2001), false),
        (&root, of_root.clone() + &issuing.revocation_list(&[&leaf], 2200), false),
        (&root, root.revocation_list(&[&issuing], 2200) + &of_issuing, false),
    ] {
        let (launch, [for_client, for_upstream]) =
            (site.launch(), [free_address(), free_address()]);
        fs::write(launch.directory.path().join("trusted.crt"), &trusted.pem).unwrap();
        fs::write(launch.directory.path().join("all.crl"), &lists).unwrap();
        let config =
            format!("[[listener]]\nprotocol = 'http'\nlisten = '{for_client}'\nrespond = 200\n")
                + KEYS
                + "tls.client_ca = 'trusted.crt'\ntls.client_crl = 'all.crl'"
                + &pooled_listener("http", for_upstream)
                + &pool(&[upstream.address])
                + "tls = { ca = 'trusted.crt', crl = 'all.crl', server_name = 'app.test' }";
        let _balancer = launch.start(&config);
        assert_eq!(
            outcome(&site, for_client, &[&leaf, &issuing]).is_some(),
            is_accepted,
            "{lists}"
        );
        assert_eq!(get(for_upstream, "/").status() == 200, is_accepted, "{lists}");
    }
}
