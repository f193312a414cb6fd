//! Certificates and keys as OpenSSL's commands and the usual tutorials make them.

use std::{fs, net::SocketAddr};

use crate::{
    kit::*,
    tls::{s_client, shell},
};

/// Shell functions that make `NAME.key` and `NAME.crt`. `issue` takes further arguments for
/// `openssl x509`.
const FUNCTIONS: &str = r#"
    key() { [ -e $1.key ] || openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out $1.key; }
    self_signed() { key $1; openssl req -x509 -key $1.key -subj /CN=${2:-$1} -out $1.crt; }
    issue() {
        name=$1 issuer=$2; shift 2; key $name
        openssl req -new -key $name.key -subj /CN=$name | openssl x509 -req -CA $issuer.crt -CAkey $issuer.key -out $name.crt "$@"
    }
"#;

fn launch_after(script: &str) -> Launch {
    let launch = Launch::new();
    shell(launch.directory.path(), &format!("{FUNCTIONS}{script}")).output();
    launch
}

fn serving(front: SocketAddr, tls: &str) -> String {
    format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond.body = 'served'\ntls = {{ {tls} }}\n"
    )
}

#[test]
fn a_key_serves_in_every_form_that_openssl_writes_with_or_without_a_passphrase() {
    let launch = launch_after(
        r#"
        openssl genrsa -out rsa.key 2048
        openssl genpkey -algorithm rsa-pss -pkeyopt rsa_keygen_bits:2048 -out pss.key
        openssl genpkey -algorithm rsa-pss -pkeyopt rsa_keygen_bits:2048 -pkeyopt rsa_pss_keygen_md:sha384 \
            -pkeyopt rsa_pss_keygen_mgf1_md:sha384 -pkeyopt rsa_pss_keygen_saltlen:48 -out pss384.key
        openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-521 -out p521.key
        for name in ec rsa pss pss384 p521; do self_signed $name; done
        form() { name=$1 base=$2; shift 2; openssl "$@" -in $base.key -out $name.part; cat $name.part $base.crt > $name.pem; }
        form pbes2 rsa pkey -aes256 -passout pass:secret
        form des3 ec pkcs8 -topk8 -v2 des3 -passout pass:secret
        form pkcs12 ec pkcs8 -topk8 -v1 PBE-SHA1-3DES -passout pass:secret
        form traditional rsa rsa -traditional -aes128 -passout pass:secret
        form sec1 ec ec -des3 -passout pass:secret
        form text rsa pkey -text
        form explicit ec ec -param_enc explicit
        form compressed ec ec -conv_form compressed
        form private ec ec -no_public
        for name in pss pss384 p521; do form $name $name pkey; done
        openssl x509 -in ec.crt -trustout -addtrust serverAuth -setalias a -text | cat - ec.key > trusted.pem
        openssl pkcs12 -export -in ec.crt -inkey ec.key -passout pass: | openssl pkcs12 -passin pass: -passout pass:secret > bag.pem
        sed 's/^/  /; s/$/\r/' traditional.pem > untidy.pem
        printf '\357\273\277wrong\r\nsecret\r\n' > passphrases
        echo wrong > wrong
    "#,
    );
    let front = free_address();
    let forms = "pbes2 des3 pkcs12 traditional sec1 text explicit compressed private pss pss384 p521 trusted bag untidy";
    let site = |form| format!("[[listener.site]]\nhost = '{form}'\ntls.cert = '{form}.pem'\n");
    let config = serving(front, "passphrase_file = 'passphrases'")
        + &forms.split(' ').map(site).collect::<String>();
    let balancer = launch.start(&config);
    for form in forms.split(' ') {
        let versions: &[_] =
            if form.starts_with("pss") { &["-tls1_3"] } else { &["-tls1_2", "-tls1_3"] };
        for version in versions {
            let said = s_client(
                balancer.directory.path(),
                front,
                &format!("-servername {form} {version}"),
            );
            assert!(said.contains("served"), "{form} {version}\n{said}");
        }
    }
    let wrong = balancer.preamble.clone() + &config.replace("'passphrases'", "'wrong'");
    let error = balancer.rejection_of(|| balancer.replace_file(wrong));
    assert!(
        error.contains("pbes2.pem holds an encrypted key that none of the passphrases decrypts"),
        "{error}"
    );
}

#[test]
fn a_client_certificate_from_a_tutorial_is_accepted_and_a_weak_one_is_not() {
    let launch = launch_after(
        r"
        openssl genrsa -out root.key 2048; openssl genrsa -out small.key 1024; openssl genrsa -out weak.key 1024
        openssl genpkey -algorithm rsa-pss -pkeyopt rsa_keygen_bits:2048 -out pss.key
        openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-521 -out p521.key
        openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:secp256k1 -out koblitz.key
        for name in site root small mail koblitz; do self_signed $name; done
        for name in v1 pss p521 weak; do issue $name root; done
        issue sha1 root -sha1; issue of-small small; issue of-koblitz koblitz
        issue of-mail mail; issue of-v1 v1; cat v1.crt >> of-v1.crt
        echo basicConstraints=CA:TRUE > authority; issue ca root -extfile authority
        openssl x509 -in mail.crt -trustout -addreject clientAuth | cat - root.crt small.crt koblitz.crt > clients.crt
    ",
    );
    let [strict, loose] = [free_address(), free_address()];
    let keys = "cert = 'site.crt', key = 'site.key', client_ca = 'clients.crt'";
    let balancer = launch.start(
        &(serving(strict, keys) + &serving(loose, &format!("{keys}, client_strict = false"))),
    );
    for (name, version, expected) in [
        ("v1", "-tls1_2", [true, true]),
        ("v1", "-tls1_3", [true, true]),
        ("p521", "-tls1_2", [true, true]),
        ("pss", "-tls1_3", [true, true]),
        ("ca", "", [false, true]),
        ("weak", "", [false, false]),
        ("sha1", "", [false, false]),
        ("of-small", "", [false, false]),
        ("of-koblitz", "", [false, false]),
        ("of-mail", "", [false, false]),
        ("of-v1", "", [false, false]),
    ] {
        let arguments = format!(
            "-cipher DEFAULT@SECLEVEL=0 {version} -cert {name}.crt -cert_chain {name}.crt -key {name}.key"
        );
        let said =
            [strict, loose].map(|front| s_client(balancer.directory.path(), front, &arguments));
        assert!(said[0].contains("CONNECTED"), "{}", said[0]);
        assert_eq!(
            said.each_ref().map(|said| said.contains("served")),
            expected,
            "{name} {version}\n{}",
            said[0]
        );
    }
}

#[test]
fn an_upstream_is_known_by_its_common_name_only_if_it_is_pinned_or_the_rules_are_loose() {
    let launch = launch_after(
        "openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-521 -out appliance.key
         self_signed appliance app.test; self_signed root; issue app.test root",
    );
    let files = launch.directory.path().display().to_string();
    let [appliance, issued] = [free_address(), free_address()];
    let server = |address, stem| {
        format!(
            "server {{ listen {address} ssl; ssl_protocols TLSv1.2; return 200;
                ssl_certificate {files}/{stem}.crt; ssl_certificate_key {files}/{stem}.key; }}"
        )
    };
    let _nginx = Server::nginx_http(
        appliance,
        &(server(appliance, "appliance") + &server(issued, "app.test")),
    );
    let front = free_address();
    let balancer = launch.start(&listener("http", front, &[appliance]));
    for (upstream, keys, status) in [
        (appliance, "ca = 'appliance.crt', server_name = 'app.test'", 200),
        (appliance, "ca = 'appliance.crt', server_name = 'other.test'", 502),
        (issued, "ca = 'root.crt', server_name = 'app.test'", 502),
        (issued, "ca = 'root.crt', server_name = 'app.test', strict = false", 200),
        (issued, "ca = 'root.crt', server_name = 'other.test', strict = false", 502),
    ] {
        balancer.reload(
            &(pooled_listener("http", front) + &pool(&[upstream]) + &format!("tls = {{ {keys} }}")),
        );
        assert_eq!(get(front, "/").status(), status, "{keys}");
    }
}

#[test]
fn the_revocation_list_and_the_ocsp_response_of_openssl_ca_are_used() {
    let launch = launch_after(
        r"
        self_signed root; for name in site kept lost; do issue $name root; done
        printf '[ca]\ndefault_ca=a\n[a]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=1\n' > ca.cnf; touch index
        ca='openssl ca -config ca.cnf -cert root.crt -keyfile root.key'
        $ca -valid site.crt; $ca -revoke lost.crt; $ca -gencrl | openssl crl -outform der -out root.crl
        openssl ocsp -index index -CA root.crt -rsigner root.crt -rkey root.key -issuer root.crt -cert site.crt -respout site.ocsp -noverify
    ",
    );
    let front = free_address();
    let balancer = launch.start_nginx_conf(&format!(
        "http {{ server {{ listen {front} ssl; ssl_certificate site.crt; ssl_certificate_key site.key;
            ssl_stapling on; ssl_stapling_file site.ocsp; return 200 served;
            ssl_verify_client on; ssl_client_certificate root.crt; ssl_crl root.crl; }} }}"
    ));
    let directory = balancer.directory.path();
    for version in ["-tls1_2", "-tls1_3"] {
        let said =
            s_client(directory, front, &format!("{version} -status -cert kept.crt -key kept.key"));
        assert!(said.contains("Cert Status: good") && said.contains("served"), "{said}");
    }
    let said = s_client(directory, front, "-cert lost.crt -key lost.key");
    assert!(said.contains("400 Bad Request") && said.contains("certificate revoked"), "{said}");
    let error = balancer.rejection_of(|| fs::write(directory.join("site.ocsp"), "<html>").unwrap());
    assert!(error.contains("is not an OCSP response"), "{error}");
}

#[test]
fn a_cipher_string_selects_the_suites_that_openssl_selects_in_the_same_order() {
    let directory = tempfile::tempdir().unwrap();
    for string in [
        "HIGH:!aNULL:!MD5",
        "EECDH+AESGCM:EDH+AESGCM:AES256+EECDH",
        "EECDH+CHACHA20:EECDH+AES128:RSA+AES128:EECDH+AES256:!MD5",
        "ECDH+AESGCM:ECDH+CHACHA20:!ECDSA",
        "ALL:!SHA256:!SHA384:!RSA:+AES256:-CHACHA20:aECDSA",
        "AES128:aRSA:@STRENGTH",
        "DEFAULT:!AES:@SECLEVEL=1",
        "EECDH+RSA:kEECDH+ECDSA+AES128",
    ] {
        let config = format!(
            "http {{ server {{ listen 443 ssl; ssl_certificate a; ssl_certificate_key a; ssl_ciphers {string}; }} }}"
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let imported =
            Process::run(evenkeel().args(["import", "nginx.conf"]).current_dir(&directory))
                .output();
        let by_openssl = shell(directory.path(), &format!("openssl ciphers '{string}'")).output();
        let supported = |text: &str| {
            let is_supported = |name: &&str| {
                name.starts_with("ECDHE-")
                    && (name.contains("AES") && name.contains("GCM") || name.contains("CHACHA"))
                    && !name.contains("PSK")
            };
            text.split(['"', ':', '\n']).filter(is_supported).map(str::to_owned).collect::<Vec<_>>()
        };
        assert_eq!(supported(&imported), supported(&by_openssl), "{string}");
    }
}
