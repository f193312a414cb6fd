//! What the certificates in a CA file vouch for, towards clients, upstreams and health checks.

use std::{
    fs,
    io::{BufReader, Write},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CustomExtension, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints, RevokedCertParams, SanType, date_time_ymd,
};

use crate::{
    kit::{
        tls::{Authority, KEYS, Pair},
        *,
    },
    nginx_tls::start_nginx_conf,
};

/// A certificate with its key, which can sign others whatever it says of itself.
pub struct Certificate {
    params: CertificateParams,
    key: KeyPair,
    pub pem: String,
}

impl Certificate {
    /// It is self-signed if there is no `issuer`.
    fn new(mut params: CertificateParams, issuer: Option<&Self>) -> Self {
        params.serial_number = Some(fastrand::u64(1..).into());
        let key = KeyPair::generate().unwrap();
        let signed = match issuer {
            Some(issuer) => {
                params.signed_by(&key, &Issuer::from_params(&issuer.params, &issuer.key))
            }
            None => params.self_signed(&key),
        };
        Self { params, key, pem: signed.unwrap().pem() }
    }

    pub fn authority(issuer: Option<&Self>, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u64(..)));
        edit(&mut params);
        Self::new(params, issuer)
    }

    /// It is made out to `app.test`.
    pub fn leaf(issuer: Option<&Self>, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::new(["app.test".to_owned()]).unwrap();
        params.is_ca = IsCa::ExplicitNoCa;
        params.distinguished_name.push(DnType::CommonName, format!("peer {}", fastrand::u64(..)));
        edit(&mut params);
        Self::new(params, issuer)
    }

    /// Returns a list, in PEM, that is due to be replaced in the year `next_update`.
    pub fn revocation_list(&self, revoked: &[&Self], next_update: i32) -> String {
        let long_ago = date_time_ymd(2000, 1, 1);
        let entry = |certificate: &&Self| RevokedCertParams {
            serial_number: certificate.params.serial_number.clone().unwrap(),
            revocation_time: long_ago,
            reason_code: None,
            invalidity_date: None,
        };
        let params = CertificateRevocationListParams {
            this_update: long_ago,
            next_update: date_time_ymd(next_update, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.iter().map(entry).collect(),
            key_identifier_method: self.params.key_identifier_method.clone(),
        };
        params.signed_by(&Issuer::from_params(&self.params, &self.key)).unwrap().pem().unwrap()
    }

    pub fn with_chain(&self, issuers: &[&Self]) -> Pair {
        Pair { cert: self.pem.clone() + &bundle(issuers), key: self.key.serialize_pem() }
    }
}

fn bundle(certificates: &[&Certificate]) -> String {
    certificates.iter().map(|certificate| certificate.pem.as_str()).collect()
}

struct Case {
    name: &'static str,
    ca_file: String,
    peer: Pair,
    is_accepted: bool,
}

/// The peer has a leaf from `issuer`, and sends `sent` after it.
fn case(
    name: &'static str,
    ca_file: &[&Certificate],
    issuer: &Certificate,
    sent: &[&Certificate],
    is_accepted: bool,
) -> Case {
    let peer = Certificate::leaf(Some(issuer), |_| {}).with_chain(sent);
    Case { name, ca_file: bundle(ca_file), peer, is_accepted }
}

fn under_root(
    name: &'static str,
    is_accepted: bool,
    edit: impl FnOnce(&mut CertificateParams),
) -> Case {
    let root = Certificate::authority(None, edit);
    case(name, &[&root], &root, &[], is_accepted)
}

fn pinned(
    name: &'static str,
    is_accepted: bool,
    edit: impl FnOnce(&mut CertificateParams),
) -> Case {
    let leaf = Certificate::leaf(None, edit);
    Case { name, ca_file: leaf.pem.clone(), peer: leaf.with_chain(&[]), is_accepted }
}

fn expire(params: &mut CertificateParams) {
    params.not_after = date_time_ymd(2001, 1, 1);
}

fn permit(domain: &'static str) -> impl FnOnce(&mut CertificateParams) {
    move |params| {
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(domain.to_owned())],
            excluded_subtrees: Vec::new(),
        })
    }
}

fn for_mail_only(params: &mut CertificateParams) {
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::EmailProtection];
}

fn may_not_sign(params: &mut CertificateParams) {
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
}

fn add_critical(params: &mut CertificateParams, oid: &[u64], content: &[u8]) {
    let mut extension = CustomExtension::from_oid_content(oid, content.to_vec());
    extension.set_criticality(true);
    params.custom_extensions.push(extension);
}

/// Adds critical certificate policies, with the one policy 1.2.3.4.
fn with_policies(params: &mut CertificateParams) {
    add_critical(params, &[2, 5, 29, 32], &[0x30, 7, 0x30, 5, 6, 3, 0x2a, 3, 4]);
}

/// Each has the same outcome for a client and for an upstream, in TOML and in nginx.
fn cases() -> Vec<Case> {
    let no_intermediates =
        |params: &mut CertificateParams| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let mut cases = vec![
        under_root("a plain root", true, |_| {}),
        under_root("signed by CA:FALSE", false, |params| params.is_ca = IsCa::ExplicitNoCa),
        under_root("signed without basicConstraints", false, |params| {
            params.is_ca = IsCa::NoCa;
            params.use_authority_key_identifier_extension = true;
        }),
        under_root("signed without keyCertSign", false, may_not_sign),
        under_root("an expired root", false, expire),
        under_root("a future root", false, |params| params.not_before = date_time_ymd(2200, 1, 1)),
        under_root("a root for mail", false, for_mail_only),
        under_root("within name constraints", true, permit("test")),
        under_root("outside name constraints", false, permit("other.test")),
        under_root("directly under pathlen:0", true, no_intermediates),
        under_root("an unknown critical extension", false, |params| {
            add_critical(params, &[1, 2, 3, 4], &[5, 0])
        }),
        pinned("a pinned leaf", true, |_| {}),
        pinned("a pinned CA:TRUE", true, no_intermediates),
        pinned("an expired pinned leaf", false, expire),
        pinned("a pinned leaf for mail", false, for_mail_only),
        pinned("a pinned key that may not sign handshakes", false, |params| {
            params.key_usages = vec![KeyUsagePurpose::CrlSign]
        }),
    ];
    for (name, root, is_accepted) in [
        ("an intermediate", Certificate::authority(None, |_| {}), true),
        ("an intermediate under pathlen:0", Certificate::authority(None, no_intermediates), false),
        ("an intermediate of an expired root", Certificate::authority(None, expire), false),
        ("an intermediate of a constrained root", Certificate::authority(None, permit("a")), false),
    ] {
        let intermediate = Certificate::authority(Some(&root), |_| {});
        cases.push(case(name, &[&root], &intermediate, &[&intermediate], is_accepted));
        cases.push(case(name, &[&intermediate, &root], &intermediate, &[], is_accepted));
        let with_policies = Certificate::authority(Some(&root), with_policies);
        cases.push(case(name, &[&with_policies, &root], &with_policies, &[], is_accepted));
        cases.push(case(name, &[&root], &with_policies, &[&with_policies], is_accepted));
    }

    let old = Certificate::authority(None, expire);
    let mut params = old.params.clone();
    params.not_after = date_time_ymd(2200, 1, 1);
    let renewed = params.self_signed(&old.key).unwrap().pem();
    let before_renewal = case("a renewed root after the old one", &[&old], &old, &[], true);
    cases.push(Case { ca_file: old.pem.clone() + &renewed, ..before_renewal });

    let root = Certificate::authority(None, |_| {});
    let signer = Certificate::authority(Some(&root), may_not_sign);
    cases.push(case("an intermediate without keyCertSign", &[&root], &signer, &[&signer], false));
    cases
}

pub fn https_upstream(pair: &Pair) -> TcpUpstream {
    tls::upstream(pair.server(None), |stream| {
        Message::read(&mut BufReader::new(&mut *stream))?;
        let kind = format!("{:?}", stream.conn.handshake_kind().unwrap());
        let length = kind.len();
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{kind}"
        )
    })
}

/// Whether the peer is accepted as a client, and whether as an upstream.
fn accepted_by_toml(case: &Case, client_keys: &str, upstream_keys: &str) -> [bool; 2] {
    let site = Authority::new();
    let launch = site.launch();
    fs::write(launch.directory.path().join("trusted.crt"), &case.ca_file).unwrap();
    let (plain, secure) = (HttpUpstream::named("a"), https_upstream(&case.peer));
    let [for_client, for_upstream] = [free_address(), free_address()];
    let config = listener("http", for_client, &[plain.address])
        + KEYS
        + &format!("tls.client_ca = 'trusted.crt'\n{client_keys}")
        + &pooled_listener("http", for_upstream)
        + &pool(&[secure.address])
        + &format!("tls.ca = 'trusted.crt'\ntls.server_name = 'app.test'\n{upstream_keys}");
    let _balancer = launch.start(&config);
    [is_served(&site, for_client, &case.peer), get(for_upstream, "/").status() == 200]
}

/// `directives` stand in the `http` block.
fn accepted_by_nginx_conf(case: &Case, directives: &str) -> [bool; 2] {
    let site = Authority::new();
    let launch = site.launch();
    fs::write(launch.directory.path().join("trusted.crt"), &case.ca_file).unwrap();
    let secure = https_upstream(&case.peer);
    let [for_client, for_upstream] = [free_address(), free_address()];
    let config = format!(
        "http {{ {directives}
            server {{ listen {for_client} ssl; ssl_verify_client on; return 200;
                ssl_certificate tls.crt; ssl_certificate_key tls.key; }}
            server {{ listen {for_upstream}; location / {{ proxy_pass https://{};
                proxy_ssl_verify on; proxy_ssl_name app.test; proxy_ssl_trusted_certificate trusted.crt; }} }}
        }}",
        secure.address
    );
    let _balancer = start_nginx_conf(launch, &config);
    [is_served(&site, for_client, &case.peer), get(for_upstream, "/").status() == 200]
}

const CLIENT_CA: &str = "ssl_client_certificate trusted.crt;";

fn is_served(site: &Authority, front: std::net::SocketAddr, identity: &Pair) -> bool {
    let client = site.client_with(rustls::ALL_VERSIONS, Some(identity));
    let response =
        client.connect(front, "localhost").and_then(|mut stream| tls::get(&mut stream, "/"));
    response.is_ok_and(|response| response.status() == 200)
}

#[test]
fn a_leaf_vouches_only_for_itself_and_an_authority_only_within_its_constraints() {
    for case in cases() {
        assert_eq!(accepted_by_toml(&case, "", ""), [case.is_accepted; 2], "{}", case.name);
        let by_nginx_conf = accepted_by_nginx_conf(&case, CLIENT_CA);
        assert_eq!(by_nginx_conf, [case.is_accepted; 2], "nginx.conf: {}", case.name);
    }
}

#[test]
fn a_chain_may_end_below_its_root_in_toml_but_not_in_an_nginx_conf() {
    let root = Certificate::authority(None, |_| {});
    let intermediate = Certificate::authority(Some(&root), |_| {});
    let leaf = Certificate::leaf(Some(&root), |_| {});
    let peer = leaf.with_chain(&[]);
    for case in [
        case("an intermediate alone", &[&intermediate], &intermediate, &[], true),
        Case { name: "an issued leaf alone", ca_file: leaf.pem, peer, is_accepted: true },
    ] {
        assert_eq!(accepted_by_toml(&case, "", ""), [true; 2], "{}", case.name);
        assert_eq!(accepted_by_nginx_conf(&case, CLIENT_CA), [false; 2], "{}", case.name);
    }
}

#[test]
fn depth_counts_intermediates_and_in_an_nginx_conf_also_those_in_the_file() {
    let root = Certificate::authority(None, |_| {});
    let upper = Certificate::authority(Some(&root), |_| {});
    let lower = Certificate::authority(Some(&upper), |_| {});
    let sent = case("sent", &[&root], &lower, &[&lower, &upper], true);
    let listed = case("listed", &[&root, &upper, &lower], &lower, &[], true);
    let toml = |case, depth| {
        accepted_by_toml(
            case,
            &format!("tls.client_depth = {depth}"),
            &format!("tls.depth = {depth}"),
        )
    };
    assert_eq!(toml(&sent, 1), [false; 2]);
    assert_eq!(toml(&sent, 2), [true; 2]);
    assert_eq!(toml(&listed, 0), [true; 2]);
    let deeper = format!("{CLIENT_CA} ssl_verify_depth 2; proxy_ssl_verify_depth 2;");
    for case in [&sent, &listed] {
        assert_eq!(accepted_by_nginx_conf(case, CLIENT_CA), [false; 2], "{}", case.name);
        assert_eq!(accepted_by_nginx_conf(case, &deeper), [true; 2], "{}", case.name);
    }
}

#[test]
fn ssl_trusted_certificate_vouches_for_clients_alone_or_beside_ssl_client_certificate() {
    let case = under_root("a plain root", true, |_| {});
    for other in ["", "ssl_client_certificate ca.crt;"] {
        let directives = format!("ssl_trusted_certificate trusted.crt; {other}");
        assert!(accepted_by_nginx_conf(&case, &directives)[0], "{other}");
    }
}

#[test]
fn name_constraints_hold_for_a_host_in_the_common_name_of_a_client() {
    let root = Certificate::authority(None, permit("good.test"));
    for (name, is_accepted) in
        [("a.GOOD.test", true), ("Jane Doe", true), ("notgood.test", false), ("a.bad.test", false)]
    {
        let leaf = Certificate::leaf(Some(&root), |params| {
            params.subject_alt_names.clear();
            params.distinguished_name.push(DnType::CommonName, name);
        });
        let case =
            Case { name, ca_file: root.pem.clone(), peer: leaf.with_chain(&[]), is_accepted };
        assert_eq!(accepted_by_toml(&case, "", "")[0], is_accepted, "{name}");
    }
}

#[test]
fn a_health_check_fails_under_an_expired_authority_and_says_why() {
    let case = under_root("an expired root", false, expire);
    let (upstream, launch) = (https_upstream(&case.peer), Launch::new());
    fs::write(launch.directory.path().join("trusted.crt"), &case.ca_file).unwrap();
    let keys = "tls = { ca = 'trusted.crt', server_name = 'app.test' }\n\
                health = { check = 'http', fall = 1, timeout = '20s' }";
    let balancer = launch
        .start(&(pooled_listener("http", free_address()) + &pool(&[upstream.address]) + keys));
    let reason = balancer.await_state(upstream.address, "down");
    assert!(reason.contains("certificate in the CA file has expired"), "{reason}");
}

#[test]
fn an_upstream_needs_its_name_in_the_right_kind_of_alternative_name() {
    let root = Certificate::authority(None, |_| {});
    let loopback = SanType::IpAddress([127, 0, 0, 1].into());
    let dns = |name: &str| SanType::DnsName(name.try_into().unwrap());
    for (alternative, server_name, is_accepted) in [
        (loopback.clone(), "127.0.0.1", true),
        (dns("app.test"), "app.test", true),
        (dns("127.0.0.1"), "127.0.0.1", false),
        (dns("*.0.0.1"), "127.0.0.1", false),
        (loopback, "app.test", false),
        (SanType::Rfc822Name("a@app.test".try_into().unwrap()), "app.test", false),
    ] {
        // Critical policies leave the certificate to AWS-LC.
        for edit in [|_: &mut CertificateParams| {}, with_policies] {
            let leaf = Certificate::leaf(Some(&root), |params| {
                params.subject_alt_names = vec![alternative.clone()];
                params.distinguished_name.push(DnType::CommonName, "app.test");
                edit(params);
            });
            let (upstream, launch, front) =
                (https_upstream(&leaf.with_chain(&[])), Launch::new(), free_address());
            fs::write(launch.directory.path().join("trusted.crt"), &root.pem).unwrap();
            let keys = format!("tls = {{ ca = 'trusted.crt', server_name = '{server_name}' }}");
            let _balancer = launch
                .start(&(pooled_listener("http", front) + &pool(&[upstream.address]) + &keys));
            assert_eq!(
                get(front, "/").status() == 200,
                is_accepted,
                "{alternative:?} for {server_name}"
            );
        }
    }
}

#[test]
fn a_root_that_is_commented_out_is_not_trusted() {
    let other = Certificate::authority(None, |_| {});
    let mut case = under_root("commented out", false, |_| {});
    case.ca_file = format!("#{}{}", case.ca_file, other.pem);
    assert_eq!(accepted_by_toml(&case, "", ""), [false; 2]);
}
