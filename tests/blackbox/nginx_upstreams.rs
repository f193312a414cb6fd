//! Under an nginx.conf: how an upstream's name is found, and which headers pass to it and from it.

use crate::kit::{dns::Mood, *};

/// Serves the inside of an `http` block with one worker, so that all requests share their connections to upstreams.
pub fn start_nginx(http: &str) -> Balancer {
    Launch::new()
        .start_nginx_conf(&format!("worker_processes 1;\nhttp {{ access_log off; {http} }}"))
}

#[test]
fn a_variable_anywhere_in_proxy_pass_has_the_name_found_by_resolver() {
    let upstream = HttpUpstream::mirror();
    let names = NameServer::new();
    names.point("app.test", &[upstream.address.ip()]);
    let front = free_address();
    let host = format!("app.test:{}", upstream.address.port());
    let _balancer = start_nginx(&format!(
        "resolver {}; server {{ listen {front};
            location /a {{ proxy_pass http://{host}$request_uri; }}
            location /b {{ proxy_pass http://{host}/x?to=$arg_to; }} }}",
        names.address
    ));
    for (asked, passed) in [("/a?1", "/a?1"), ("/b?to=2", "/x?to=2")] {
        let seen = get(front, asked).mirrored();
        assert_eq!((seen.second_word(), seen.header("host")), (passed, Some(host.as_str())));
    }
}

#[test]
fn a_name_that_a_plain_proxy_pass_has_too_is_not_asked_of_resolver() {
    let upstream = HttpUpstream::named("a");
    let names = NameServer::new();
    let front = free_address();
    let balancer = start_nginx(&format!(
        "resolver {0}; server {{ listen {front};
            location /a {{ proxy_pass http://localhost:{1}$request_uri; }}
            location /b {{ proxy_pass http://localhost:{1}; }} }}",
        names.address,
        upstream.address.port()
    ));
    assert_eq!(get(front, "/a").text(), "a");
    assert_eq!(balancer.status()["pools"].as_array().unwrap().len(), 1);
}

#[test]
fn a_known_name_is_served_while_its_resolver_is_silent_and_follows_it_afterwards() {
    let old = HttpUpstream::named("old");
    let new = HttpUpstream::scripted_at(([127, 0, 0, 2], old.address.port()).into(), |_| {
        response(200, "new")
    });
    let names = NameServer::new();
    names.point("app.test", &[old.address.ip()]);
    names.set_ttl(3600);
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "resolver {} valid=1s; server {{ listen {front};
            location / {{ proxy_connect_timeout 1s; proxy_pass http://app.test:{}$uri; }} }}",
        names.address,
        old.address.port()
    ));
    assert_eq!(get(front, "/").text(), "old");

    names.set(Mood::Silent);
    let asked = names.asked().len();
    let_pass(1100);
    assert_eq!(get(front, "/").text(), "old");
    until("the name is asked for again", || names.asked().len() > asked);

    names.point("app.test", &[new.address.ip()]);
    names.set(Mood::Answering);
    until("the new address is used", || get(front, "/").text() == "new");
}

#[test]
fn resolver_timeout_ends_the_wait_for_an_unknown_name() {
    let names = NameServer::new();
    names.set(Mood::Silent);
    let front = free_address();
    let balancer = start_nginx(&format!(
        "resolver {}; resolver_timeout 50ms;
         server {{ listen {front}; location / {{ proxy_pass http://app.test$uri; }} }}",
        names.address
    ));
    assert_eq!(get(front, "/").status(), 502);
    balancer.await_log("no answer in time");
}

#[test]
fn proxy_authentication_passes_both_ways_and_reaches_auth_request() {
    let gate = HttpUpstream::scripted(|request| match request.header("proxy-authorization") {
        Some("Bearer pass") => response(200, "in"),
        _ => b"HTTP/1.1 407 No\r\nProxy-Authenticate: Bearer\r\nContent-Length: 0\r\n\r\n".to_vec(),
    });
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; location /gate {{ proxy_pass http://{0}; }}
            location /app {{ auth_request /gate; proxy_pass http://{0}; }} }}",
        gate.address
    ));
    assert_eq!(get(front, "/gate").header("proxy-authenticate"), Some("Bearer"));
    for start in ["GET /gate", "GET /app"] {
        assert_eq!(ask(front, start, "Proxy-Authorization: Bearer pass\r\n").text(), "in");
    }
}

#[test]
fn the_edits_to_a_response_apply_to_a_101() {
    let upstream = HttpUpstream::scripted(|_| {
        b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\nX-Secret: 1\r\nX-Accel-Expires: 1\r\n\
          Set-Cookie: a=1; Path=/in\r\n\r\n"
            .to_vec()
    });
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; location / {{ proxy_pass http://{};
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
            proxy_hide_header X-Secret; proxy_cookie_flags a httponly; proxy_cookie_path /in /out;
            add_header X-Always 1 always; }} }}",
        upstream.address
    ));
    let head = ask(front, "GET /", "Connection: upgrade\r\nUpgrade: websocket\r\n");
    assert_eq!(head.status(), 101);
    assert_eq!(
        ["upgrade", "x-secret", "x-accel-expires", "set-cookie", "x-always"]
            .map(|name| head.header(name)),
        [Some("websocket"), None, None, Some("a=1; Path=/out; HttpOnly"), Some("1")]
    );
}

#[test]
fn the_upstream_gets_the_upgrade_that_the_config_gives() {
    let upstream = HttpUpstream::mirror();
    let front = free_address();
    let location = |path: &str, upgrade: &str, connection: &str| {
        format!(
            "location {path} {{ proxy_pass http://{};
                proxy_set_header Upgrade {upgrade}; proxy_set_header Connection {connection}; }}",
            upstream.address
        )
    };
    let locations = [
        location("/any", "$http_upgrade", "upgrade"),
        location("/fixed", "websocket", "upgrade"),
        location("/mapped", "$only_websocket", "upgrade"),
        location("/closed", "$http_upgrade", "$connection_upgrade"),
    ];
    let _balancer = start_nginx(&format!(
        "map $http_upgrade $only_websocket {{ websocket websocket; }}
         map $http_upgrade $connection_upgrade {{ websocket upgrade; default close; }}
         server {{ listen {front}; {} }}",
        locations.concat()
    ));
    for (path, expected) in [
        ("/any", ["websocket", "spdy", ""]),
        ("/fixed", ["websocket"; 3]),
        ("/mapped", ["websocket", "", ""]),
        ("/closed", ["websocket", "", ""]),
    ] {
        let passed = ["websocket", "spdy", "h2c"].map(|protocol| {
            let headers = format!("Connection: upgrade\r\nUpgrade: {protocol}\r\n");
            let seen = ask(front, &format!("GET {path}"), &headers).mirrored();
            seen.header("upgrade").unwrap_or_default().to_owned()
        });
        assert_eq!(passed, expected, "{path}");
    }
}

#[test]
fn each_upstream_block_asks_its_own_resolver_as_often_as_valid_says() {
    let [one, two] = [(); 2].map(|()| NameServer::new());
    let [a, b] = ["a", "b"].map(HttpUpstream::named);
    let serve = |server: &NameServer, upstream: &HttpUpstream| {
        server.set_ttl(3600);
        server.point("host.test", &[upstream.address.ip()]);
        server.serve("_http._tcp.app.test", &[(0, 1, upstream.address.port(), "host.test")]);
    };
    serve(&one, &a);
    serve(&two, &b);
    let front = free_address();
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "http {{ resolver {} valid=1s;
           upstream one {{ server app.test. service=http resolve; }}
           upstream two {{ server app.test. service=http resolve; resolver {}; }}
           server {{ listen {front};
             location /one {{ proxy_pass http://one; }} location /two {{ proxy_pass http://two; }} }} }}",
        one.address, two.address
    ));
    let answers = || ["/one", "/two"].map(|path| get(front, path).text());
    until("both names resolve", || answers() == ["a", "b"]);
    serve(&one, &b);
    until("the name is resolved again before its TTL", || answers() == ["b", "b"]);
}
