//! `run`, `check` and `import` on an nginx.conf. `tests/peers/nginx/` holds its meaning against
//! nginx itself.

use std::{fs, net::SocketAddr, path::Path};

use crate::kit::*;

fn server(front: SocketAddr, inside: &str) -> String {
    format!("server {{ listen {front}; {inside} }}\n")
}

fn command(name: &str, files: &[(&str, &[u8])]) -> Finished {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(directory.path().join(name), content).unwrap();
    }
    let flag: &[_] = if name == "import" { &[] } else { &["-c"] };
    Process::run(evenkeel().current_dir(&directory).arg(name).args(flag).arg(files[0].0))
}

#[test]
fn included_files_are_followed_as_they_come_change_and_break() {
    let (launch, front) = (Launch::new(), free_address());
    let parts = launch.directory.path().join("conf.d");
    fs::create_dir(&parts).unwrap();
    fs::write(parts.join(".hidden.conf"), "nonsense").unwrap();
    let balancer = launch.start_nginx_conf(&format!(
        "http {{\n{}}}",
        server(front, "include conf.d/*.conf; location / { return 200 none; }")
    ));
    let put = |text: &str| {
        fs::write(parts.join("new"), text).unwrap();
        fs::rename(parts.join("new"), parts.join("a.conf")).unwrap();
    };
    assert_eq!(get(front, "/a").text(), "none");
    put("location /a { return 200 one; }");
    until("the new file applies", || get(front, "/a").text() == "one");
    let error = balancer.rejection_of(|| put("\nlocation /a { retrun 200 secret; }"));
    assert!(
        error.contains("a.conf:2: unknown directive \"retrun\"; did you mean `return`?")
            && !error.contains("secret"),
        "{error}"
    );
    assert_eq!(get(front, "/a").text(), "one");
    fs::remove_file(parts.join("a.conf")).unwrap();
    until("the file is gone", || get(front, "/a").text() == "none");
}

#[test]
fn all_that_cannot_be_done_is_named_in_one_run_with_its_line_and_a_way_out() {
    let config = "http {\n server {\n  userid on;\n  location / { content_by_lua_block { print('}') } }\n  location /a { memcached_pass a:9000; }\n  \
        listen 443 quic http2;\n  include more;\n }\n}";
    let finished = command(
        "check",
        &[
            ("nginx.conf", config.as_bytes()),
            ("more", b"proxy_store on;\nssl_ocsp on;\nreturn 200 $nope;"),
        ],
    );
    assert_eq!(finished.status.code(), Some(1));
    for text in [
        "nginx.conf:3",
        "nginx.conf:4",
        "`auth_request`",
        "nginx.conf:5",
        "use `proxy_pass`",
        "nginx.conf:6",
        "a `listen` of its own",
        "more:1",
        "use a cache",
        "more:2",
        "more:3",
    ] {
        assert!(finished.stderr.contains(text), "{text}: {}", finished.stderr);
    }
}

#[test]
fn broken_syntax_loops_and_deep_nesting_are_refused_with_their_cause() {
    for (config, cause) in [
        ("include nginx.conf;".to_owned(), "includes itself"),
        ("include missing;".into(), "missing: cannot read the file"),
        (format!("http {{ server {{ {}", "location / { ".repeat(100_000)), "more than 32 deep"),
        ("http { server { listen 80 } }".into(), "not terminated by \";\""),
        ("http { server { return 200 \"a; } }".into(), "never closed"),
        ("http { server { listen 80; }".into(), "expecting \"}\""),
        ("http { server { location / { proxy_pass app; } } }".into(), "begins with http://"),
        ("http { server { location / { limit_req zone=a; } } }".into(), "no limit is named `a`"),
        ("http { server { auth_basic a; } }".into(), "`auth_basic_user_file`"),
    ] {
        let said = command("check", &[("nginx.conf", config.as_bytes())]).stderr;
        assert!(said.contains(cause) && said.contains("nginx.conf:1"), "{said:.500}");
    }
}

#[test]
fn tuning_is_listed_and_any_line_end_or_a_latin_1_comment_reads_the_same() {
    let plain = "# cafe\nhttp {\n include mime.types;\n sendfile on;\n server { return 200 'a;\\'${host}b'; }\n}\n";
    let listed = command("check", &[("nginx.conf", plain.as_bytes())]).output();
    assert!(
        listed.contains("nginx.conf:3: there is no such file, so the built-in")
            && listed.contains("nginx.conf:4: \"sendfile\" directive is tuning"),
        "{listed}"
    );
    let imported = |config: &[u8]| command("import", &[("nginx.conf", config)]).output();
    let expected = imported(plain.as_bytes());
    assert!(expected.contains("a;'$(host)b"), "{expected}");
    let latin = [b"# caf\xe9", &plain.as_bytes()[6..]].concat();
    for config in [
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        format!("\u{feff}{plain}").into(),
        latin,
    ] {
        assert_eq!(imported(&config), expected);
    }
}

#[test]
fn a_fragment_is_told_to_be_http_or_stream_and_needs_no_certificates_to_be_imported() {
    for (fragment, protocol) in [
        (
            "server { listen 443 ssl; ssl_certificate a; ssl_certificate_key b; location / { proxy_pass http://app; } }",
            "http",
        ),
        ("upstream db { server a:5432; } server { listen 5432; proxy_pass db; }", "tcp"),
        ("server { listen 53 udp; return a; }", "udp"),
    ] {
        let imported = command("import", &[("default", fragment.as_bytes())]).output();
        assert!(imported.contains(&format!("protocol = \"{protocol}\"")), "{imported}");
    }
}

#[test]
fn upstreams_are_checked_and_an_admin_port_opens_only_on_request() {
    let ([a, b], front) = (["a", "b"].map(HttpUpstream::named), free_address());
    let config = |check| {
        format!(
            "upstream app {{ server {}; server {}; }}\n{}",
            a.address,
            b.address,
            server(front, &format!("location / {{ proxy_pass http://app; {check} }}"))
        )
    };
    assert!(!command("import", &[("a.conf", config("").as_bytes())]).output().contains("admin"));
    let balancer = Launch::new().start_nginx_conf(&config(""));
    assert_eq!([a.connections(), b.connections()], [0; 2]);
    a.fail_checks();
    balancer.replace_file(config("health_check uri=/healthz interval=50ms;"));
    balancer.await_state(a.address, "down");
    assert_eq!([(); 3].map(|()| get(front, "/").text()), ["b"; 3]);
}

#[test]
fn the_resolver_is_asked_for_names_in_variables_and_for_servers_that_say_resolve() {
    let (names, upstream, front) = (NameServer::new(), HttpUpstream::mirror(), free_address());
    names.point("app.test", &[upstream.address.ip()]);
    let (resolver, port) = (names.address, upstream.address.port());
    let locations = format!(
        "location /a {{ set $to app.test; proxy_pass http://$to:{port}; }} location /b {{ proxy_pass http://pool; }}"
    );
    let _balancer = Launch::new().start_nginx_conf(&format!(
            "resolver {resolver};\nupstream pool {{ zone z 64k; server app.test.:{port} resolve; }}\n{}",
            server(front, &locations)
        ),
    );
    let host = |path| get(front, path).mirrored().header("host").unwrap().to_owned();
    assert_eq!(["/a", "/b"].map(host), [format!("app.test:{port}"), "pool".into()]);
}

#[test]
fn a_wish_for_no_keep_alive_is_honoured_and_a_server_may_proxy_to_itself() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let locations = format!(
        "location /self {{ proxy_pass http://{front}/; }} location / {{ proxy_http_version 1.0; proxy_pass http://{}; }}",
        upstream.address
    );
    let _balancer = Launch::new().start_nginx_conf(&server(front, &locations));
    let mut client = HttpClient::connect(front);
    assert_eq!(["/", "/", "/self"].map(|path| client.get(path).text()), ["a"; 3]);
    assert_eq!(upstream.connections(), 3);
}

#[test]
fn grpc_and_websockets_pass_where_the_config_asks_for_them() {
    let (upstream, inner, front) = (HttpUpstream::mirror(), free_address(), free_address());
    let locations = format!(
        "location /ws {{ proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; proxy_pass http://{0}; }}
         location /grpc {{ grpc_pass {inner}; }} location / {{ proxy_pass http://{0}; }}",
        upstream.address
    );
    let _balancer = Launch::new().start_nginx_conf(
        &(server(front, &locations) + &server(inner, "http2 on; return 200 $server_protocol;")),
    );
    let upgrade = |start| {
        ask(front, start, "Connection: upgrade\r\nUpgrade: websocket\r\n")
            .mirrored()
            .header("upgrade")
            .is_some()
    };
    assert_eq!(["GET /ws", "GET /"].map(upgrade), [true, false]);
    assert_eq!(get(front, "/grpc").text(), "HTTP/2.0");
}

#[test]
fn the_status_page_and_the_log_are_byte_exact() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let locations = format!(
        "access_log /dev/stdout own; location /status {{ stub_status; }} location / {{ proxy_pass http://{}; }}",
        upstream.address
    );
    let balancer = Launch::new().start_nginx_conf(&format!(
        "log_format own '$http_a|$http_b|' \"$request_body\";\n{}",
        server(front, &locations)
    ));
    let mut client = HttpClient::connect(front);
    client.request("POST / HTTP/1.1\r\nHost: a\r\nA: \"é\r\nContent-Length: 2\r\n\r\nx\n");
    until("it is logged", || balancer.process.stdout() == "\\x22\\xC3\\xA9|-|x\\x0A\n");
    assert_eq!(
        client.get("/status").text(),
        "Active connections: 1 \nserver accepts handled requests\n 1 1 2 \nReading: 0 Writing: 1 Waiting: 0 \n"
    );
}

#[test]
fn the_examples_of_the_manual_can_be_imported() {
    let page =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/nginx.md")).unwrap();
    let examples: Vec<_> =
        page.split("```nginx\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        command("import", &[("a.conf", example.as_bytes())]).output();
    }
}

#[test]
fn a_handshake_is_rejected_by_its_own_name_whatever_the_host() {
    let (authority, front) = (tls::Authority::new(), free_address());
    let launch = authority.launch();
    authority.issue("a.test z.test").write(launch.directory.path(), "tls");
    let config = format!("server {{ listen {front} ssl; ssl_reject_handshake on; }}
        server {{ listen {front} ssl; server_name a.test test; ssl_certificate tls.crt; ssl_certificate_key tls.key; return 204; }}");
    let _balancer = launch.start_nginx_conf(&config);
    let is_served = |name| {
        authority
            .client()
            .connect(front, name)
            .and_then(|mut stream| tls::get(&mut stream, "/"))
            .is_ok()
    };
    assert_eq!(["a.test", "z.test"].map(is_served), [true, false]);
}

#[test]
fn a_variable_leads_only_to_the_upstreams_that_its_own_server_sets() {
    let server = |number| {
        format!(
            "upstream u{number} {{ server a:1; }} server {{ server_name s{number}; location / {{ set $to u{number}; proxy_pass http://$to; }} }}\n"
        )
    };
    let imported =
        command("import", &[("a.conf", (0..3).map(server).collect::<String>().as_bytes())])
            .output();
    assert_eq!(imported.matches("\"http://u1\"").count(), 1, "{imported}");
}

#[test]
fn an_import_has_one_key_for_the_defaults_of_nginx_and_keeps_what_differs_from_them() {
    let config = "server { listen 8080; keepalive_timeout 5s; location / { proxy_pass http://127.0.0.1:3000; } }";
    let toml = command("import", &[("nginx.conf", config.as_bytes())]).output();
    assert!(toml.contains("defaults = \"nginx\"") && toml.contains("keep_alive_timeout = \"5s\""));
    assert!(!toml.contains("lingering_time") && !toml.contains("hide_headers"), "{toml}");
}
