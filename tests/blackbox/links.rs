//! The guards against other sites: `cors`, `valid_referers` and `secure_link`.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use md5::{Digest, Md5};

use crate::{kit::*, nginx_upstreams::start_nginx};

#[test]
fn cors_allows_only_the_listed_origins_and_answers_their_preflights_itself() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let settings = "cors = { origins = 'https://*.example.com', credentials = true }";
    let _balancer = Balancer::start(&(listener("http", front, &[upstream.address]) + settings));
    let preflight = ask(
        front,
        "OPTIONS /",
        "Origin: https://app.example.com\r\nAccess-Control-Request-Method: PUT\r\n",
    );
    assert_eq!(preflight.header("access-control-allow-origin"), Some("https://app.example.com"));
    assert_eq!(upstream.requests(), 0);
    for origin in
        ["https://example.com.test", "http://app.example.com", "https://xexample.com", "null"]
    {
        let response = ask(front, "GET /", &format!("Origin: {origin}\r\n"));
        assert_eq!(response.header("access-control-allow-origin"), None, "{origin}");
        assert_eq!(response.header("vary"), Some("Origin"));
    }
}

#[test]
fn each_location_has_its_own_valid_referers() {
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; server_name ~^shop[0-9]$;
            location /a {{ valid_referers none *.a.test; if ($invalid_referer) {{ return 403; }} return 200; }}
            location /b {{ valid_referers server_names; if ($invalid_referer) {{ return 403; }} return 200; }} }}"
    ));
    for (target, referer, status) in [
        ("/a", "http://www.a.test/page", 200),
        ("/a", "http://www.a.test.other/", 403),
        ("/a", "http://other/www.a.test", 403),
        ("/a", "http://shop1/", 403),
        ("/b", "http://shop1/page", 200),
        ("/b", "http://www.a.test/", 403),
    ] {
        let response = ask(front, &format!("GET {target}"), &format!("Referer: {referer}\r\n"));
        assert_eq!(response.status(), status, "{target} {referer}");
    }
    assert_eq!([get(front, "/a").status(), get(front, "/b").status()], [200, 403]);
}

#[test]
fn a_secure_link_is_valid_only_for_its_path_and_until_its_time() {
    let front = free_address();
    let _balancer = start_nginx(&format!(
        r#"server {{ listen {front}; location / {{
            secure_link $arg_md5,$arg_expires;
            secure_link_md5 "$secure_link_expires$uri secret";
            return 200 "[$secure_link]"; }} }}"#
    ));
    let check = |path: &str, expires: &str| {
        let md5 = URL_SAFE_NO_PAD.encode(Md5::digest(format!("{expires}/file secret")));
        get(front, &format!("{path}?md5={md5}&expires={expires}")).text()
    };
    assert_eq!(check("/file", "99999999999"), "[1]");
    assert_eq!(check("/file", "1"), "[0]");
    assert_eq!(check("/other", "99999999999"), "[]");
    assert_eq!(check("/file", ""), "[]");
}

#[test]
fn a_map_cannot_read_a_guard_that_differs_between_locations() {
    let refused = check_nginx_conf(
        "http { map $invalid_referer $bad { 1 1; } server { listen 127.0.0.1:8080;
            location / { valid_referers none; if ($bad) { return 403; } } } }",
    );
    assert!(refused.stderr.contains("depends on the `valid_referers` of each block"));
}
