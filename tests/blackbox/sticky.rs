//! Session affinity by nginx's methods. `balancing.rs` tests evenkeel's own cookie.

use std::net::SocketAddr;

use md5::{Digest, Md5};

use crate::kit::*;

/// Starts an nginx.conf whose `/` leads to an `upstream` block with these directives.
fn start(upstream: &str, locations: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Launch::new().start_nginx_conf(&config(front, upstream, locations)), front)
}

fn config(front: SocketAddr, upstream: &str, locations: &str) -> String {
    format!(
        "http {{ upstream app {{ {upstream} }}
           server {{ listen {front}; location / {{ proxy_pass http://app; }} {locations} }} }}"
    )
}

/// Returns the bodies of four responses to the same request.
fn four(front: SocketAddr, target: &str, cookie: &str) -> String {
    let one = |_| ask(front, &format!("GET {target}"), &format!("Cookie: {cookie}\r\n")).text();
    (0..4).map(one).collect()
}

#[test]
fn a_cookie_that_nginx_has_set_leads_to_the_same_upstream_and_is_set_again() {
    let [a, b] = ["a", "b"].map(HttpUpstream::named);
    let (_balancer, front) = start(
        &format!(
            "server {}; server {}; sticky cookie srv expires=1h domain=$arg_domain path=/app \
             httponly secure samesite=$arg_site;",
            a.address, b.address
        ),
        "",
    );
    let cookie = format!("srv={}", hex::encode(Md5::digest(b.address.to_string())));
    assert_eq!(four(front, "/", &cookie), "bbbb");
    assert_eq!(four(front, "/", "srv=unknown"), "abab");

    let set_cookie = |target: &str| {
        let response = ask(front, &format!("GET {target}"), &format!("Cookie: {cookie}\r\n"));
        response.header("set-cookie").unwrap().strip_prefix(&cookie).unwrap().to_owned()
    };
    assert_eq!(set_cookie("/"), "; Path=/app; HttpOnly; Max-Age=3600; Secure");
    assert_eq!(
        set_cookie("/?domain=a.test;Path=/&site=other"),
        "; Domain=a.test%3BPath=/; Path=/app; HttpOnly; SameSite=strict; Max-Age=3600; Secure"
    );
}

#[test]
fn a_route_stays_on_a_draining_server_but_not_on_one_that_is_down_or_a_backup() {
    let [a, b, c, d] = ["a", "b", "c", "d"].map(HttpUpstream::named);
    for method in ["", "hash $uri;"] {
        let (_balancer, front) = start(
            &format!(
                "{method} server {} route=a; server {} route=b drain; server {} route=c down; \
                 server {} route=d backup; sticky route $arg_route $cookie_route;",
                a.address, b.address, c.address, d.address
            ),
            "",
        );
        let answers = ["", "b", "c", "d"].map(|route| four(front, "/", &format!("route={route}")));
        assert_eq!(answers, ["aaaa", "bbbb", "aaaa", "aaaa"]);
        assert_eq!(four(front, "/?route=a", "route=b"), "aaaa");
    }
}

#[test]
fn a_route_chooses_among_the_backups_once_the_others_have_failed() {
    let [a, b] = ["a", "b"].map(HttpUpstream::named);
    let (_balancer, front) = start(
        &format!(
            "server {}; server {} route=a backup; server {} route=b backup; sticky route $cookie_r;",
            free_address(),
            a.address,
            b.address
        ),
        "",
    );
    assert_eq!(four(front, "/", "r=b"), "bbbb");
}

#[test]
fn a_learned_session_holds_in_every_location_and_across_a_reload() {
    let [a, b] = ["a", "b"].map(|name| {
        HttpUpstream::scripted(move |request| match request.second_word() {
            "/login" => {
                format!("HTTP/1.1 200 OK\r\nSet-Cookie: sid={name}1\r\nContent-Length: 0\r\n\r\n")
                    .into()
            }
            _ => response(200, name),
        })
    });
    let upstream = format!(
        "server {}; server {}; \
         sticky learn create=$upstream_cookie_sid lookup=$cookie_sid zone=sessions:1m;",
        a.address, b.address
    );
    // With other options, this location gets a pool of its own.
    let login = "location /login { proxy_pass http://app; proxy_socket_keepalive on; }";
    let (balancer, front) = start(&upstream, login);
    assert_eq!(four(front, "/", "sid=b1"), "abab");
    four(front, "/login", "");
    let sessions = || ["sid=a1", "sid=b1"].map(|cookie| four(front, "/", cookie));
    assert_eq!(sessions(), ["aaaa", "bbbb"]);

    balancer.replace_file(config(front, &upstream, "location /new { return 200 new; }"));
    until("the edit applies", || get(front, "/new").text() == "new");
    assert_eq!(sessions(), ["aaaa", "bbbb"]);
}

#[test]
fn a_method_is_refused_without_its_keys_or_with_those_of_another() {
    for (keys, message) in [
        ("cookie = 'a'", "needs `secret`"),
        ("method = 'route'", "needs `lookup`"),
        ("method = 'learn', lookup = '$cookie_a'", "needs `create`"),
        ("method = 'route', lookup = '$cookie_a', path = '/'", "`path` has no effect"),
        ("method = 'route', lookup = '$cokie'", "unknown variable"),
        ("method = 'nginx-cookie', same_site = 'sometimes'", "\"Strict\", \"Lax\" or"),
    ] {
        let pool = pool(&[free_address()]) + &format!("sticky = {{ {keys} }}");
        let error = config_error(&(pool + &pooled_listener("http", free_address())));
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn pools_that_share_a_zone_must_agree_on_its_size() {
    let learn = "method = 'learn', lookup = '$cookie_a', create = '$upstream_cookie_a', zone = 'z'";
    let upstream = free_address();
    let pool = |name, size| {
        format!(
            "[[listener]]\nprotocol = 'http'\nlisten = '{}'\npool = '{name}'\n\
             [pool.{name}]\nupstreams = ['{upstream}']\nsticky = {{ {learn}, max_sessions = {size} }}\n",
            free_address()
        )
    };
    let error = config_error(&(pool("a", 10) + &pool("b", 20)));
    assert!(error.contains("`a` and `b` share the zone `z`"), "{error}");
}

#[test]
fn a_request_whose_upstream_is_at_max_conns_goes_to_another_without_a_retry() {
    let (full, release) = HttpUpstream::gated(response(200, "full"));
    let other = HttpUpstream::named("other");
    let (_balancer, front) = start(
        &format!(
            "server {} max_conns=1 route=full; server {}; sticky route $cookie_route;",
            full.address, other.address
        ),
        "proxy_next_upstream off;",
    );
    let mut first = HttpClient::connect(front);
    first.write("GET / HTTP/1.1\r\nHost: a\r\nCookie: route=full\r\n\r\n");
    until("the first request is under way", || full.requests() == 1);
    assert_eq!(ask(front, "GET /", "Cookie: route=full\r\n").text(), "other");
    release.send(()).unwrap();
    assert_eq!(first.response().text(), "full");
}
