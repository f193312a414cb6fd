//! nginx's TLS directives: each is honoured, refused, or warned of with its consequence.

use std::fs;

use rustls::version::{TLS12, TLS13};

use crate::kit::{tls::Authority, *};

pub fn start_nginx_conf(mut launch: Launch, config: &str) -> Balancer {
    fs::write(launch.path(), config).unwrap();
    launch.command.env("EVENKEEL_ADMIN", launch.admin.to_string());
    launch.start_on_existing_file()
}

/// A `block` with two servers on one port. `first` stands in the default server, and `second` in the other.
fn two_servers(block: &str, listen: &str, first: &str, second: &str) -> String {
    format!(
        "{block} {{ ssl_certificate tls.crt; ssl_certificate_key tls.key;
            server {{ listen {listen} ssl; server_name other.test; return 200; {first} }}
            server {{ listen {listen} ssl; server_name localhost; return 200; {second} }}
        }}"
    )
}

fn check(config: &str) -> Finished {
    let launch = Authority::new().launch();
    fs::write(launch.directory.path().join("nginx.conf"), config).unwrap();
    Process::run(evenkeel().current_dir(&launch.directory).args(["check", "-c", "nginx.conf"]))
}

#[test]
fn no_server_is_reached_by_a_version_that_its_ssl_protocols_leaves_out() {
    for block in ["http", "stream"] {
        for (first, second, expected) in [
            ("", "ssl_protocols TLSv1 TLSv1.2; ssl_protocols TLSv1.3;", [true, true]),
            ("ssl_protocols TLSv1.3;", "ssl_protocols TLSv1.3;", [false, true]),
            ("ssl_protocols TLSv1.2;", "ssl_protocols TLSv1.2;", [true, false]),
            ("", "ssl_protocols TLSv1.2;", [true, false]),
            ("", "ssl_protocols TLSv1.3;", [false, true]),
            ("ssl_protocols TLSv1.3;", "", [true, true]),
            ("ssl_protocols TLSv1.3;", "ssl_protocols TLSv1.2;", [true, false]),
        ] {
            let (site, front) = (Authority::new(), free_address());
            let config = two_servers(block, &front.to_string(), first, second);
            let _balancer = start_nginx_conf(site.launch(), &config);
            let spoken = [&TLS12, &TLS13].map(|version| {
                site.client_with(&[version], None).connect(front, "localhost").is_ok()
            });
            assert_eq!(spoken, expected, "{config}");
        }
    }
}

#[test]
fn an_upstream_is_offered_only_the_versions_in_proxy_ssl_protocols() {
    let upstream = tls::upstream(Authority::new().issue("a").server(None), |stream| {
        let version = format!("{:?}\n", stream.conn.protocol_version().unwrap());
        std::io::Write::write_all(stream, version.as_bytes())
    });
    for (protocols, expected) in [("TLSv1.2", "TLSv1_2\n"), ("TLSv1.2 TLSv1.3", "TLSv1_3\n")] {
        let front = free_address();
        let config = format!(
            "stream {{ server {{ listen {front}; proxy_pass {}; proxy_ssl on; proxy_ssl_protocols {protocols}; }} }}",
            upstream.address
        );
        let _balancer = start_nginx_conf(Launch::new(), &config);
        assert_eq!(std::io::read_to_string(connect(front)).unwrap(), expected);
    }
}

#[test]
fn a_guard_that_cannot_be_honoured_is_refused() {
    let pass = "location / { proxy_pass https://a; proxy_ssl_server_name on;";
    for (block, first, second, cause) in [
        ("http", "ssl_protocols TLSv1.2 TLSv1.4;", "", "it is unknown"),
        ("stream", "", "ssl_verify_client on;", "needs a CA"),
        ("http", "", "ssl_certificate data:$a; ssl_certificate_key a;", "needs the path of a file"),
        ("http", "", "ssl_conf_command MinProtocol TLSv1.3;", "cannot choose versions"),
        ("http", "", "ssl_conf_command VerifyMode Require;", "may decide who is let in"),
        ("http", "", "ssl_conf_command Options -SessionTicket;", "cannot turn tickets off"),
        ("http", "ssl_session_cache shared:SSL;", "", "has a bad value"),
        ("http", "", &format!("{pass} proxy_ssl_protocols TLSv1; }}"), "has neither"),
        ("http", "", &format!("{pass} proxy_ssl_name *.a; }}"), "a fixed host name"),
    ] {
        let finished = check(&two_servers(block, "443", first, second));
        assert!(!finished.status.success() && finished.stderr.contains(cause), "{finished:?}");
    }
}

#[test]
fn a_setting_that_cannot_apply_but_lets_nobody_in_is_a_warning_with_its_consequence() {
    for (directive, consequence) in [
        ("ssl_ciphers RC4:AES256-SHA;", "leaves no cipher suite that evenkeel supports"),
        ("ssl_conf_command Ciphersuites TLS_AES_128_CCM_SHA256;", "leaves no suite of TLS 1.3"),
        ("ssl_ciphers aRSA;", "is not served over TLS 1.2"),
        ("ssl_ecdh_curve X448;", "leaves no group that evenkeel supports"),
        ("ssl_stapling on;", "fetches no OCSP response"),
        ("ssl_conf_command Options KTLS;", "no kernel TLS"),
    ] {
        let finished = check(&two_servers("http", "443", directive, ""));
        let said = finished.stdout + &finished.stderr;
        assert!(finished.status.success() && said.contains(consequence), "{said}");
    }
}
