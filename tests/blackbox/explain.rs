//! `evenkeel explain`: the way that it finds, the lines that it names, and that it sends nothing.

use std::{fs, net::TcpListener};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kit::*;

/// A directory with a config in it.
struct Home(TempDir, &'static str);

impl Home {
    fn new(name: &'static str, config: &str) -> Self {
        let home = Self(tempfile::tempdir().unwrap(), name);
        home.write(name, config);
        home
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn run(&self, arguments: &[&str]) -> Finished {
        Process::run(
            evenkeel().current_dir(&self.0).args(["explain", "-c", self.1]).args(arguments),
        )
    }

    #[track_caller]
    fn explain(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).output()).unwrap()
    }
}

/// Returns each step that has a line, as `STAGE LINE`.
fn lines(explanation: &Value) -> String {
    let steps =
        explanation["steps"].as_array().unwrap().iter().filter(|step| !step["line"].is_null());
    let steps: Vec<_> =
        steps.map(|step| format!("{} {}", step["stage"].as_str().unwrap(), step["line"])).collect();
    steps.join(", ")
}

const NGINX_CONF: &str = r"http {
    upstream app {
        server 127.0.0.1:3000;
        server app-2:3000 backup;
    }
    server {
        listen 8080;
        server_name shop.test;
        proxy_set_header X-Real-IP $remote_addr;
        location /old/ {
            rewrite ^/old/(.*) /api/$1 last;
        }
        location /api/ {
            deny 10.0.0.0/8;
            if ($http_x_canary) {
                proxy_pass http://127.0.0.1:3001;
            }
            proxy_pass http://app;
        }
        location /assets/ {
            alias /no/such/;
            error_page 404 = /app.php;
        }
        location ~ \.php$ {
            fastcgi_pass 127.0.0.1:9000;
            fastcgi_param SCRIPT_FILENAME /srv$uri;
        }
    }
}";

#[test]
fn each_step_in_an_nginx_conf_has_the_line_of_its_directive() {
    let home = Home::new("nginx.conf", NGINX_CONF);
    let rewritten = home.explain(&["http://shop.test:8080/old/a?b=1"]);
    assert_eq!(
        lines(&rewritten),
        "listener 7, site 6, route 10, rewrite 11, route 13, guard 14, handler 18, pool 18, upstream 3, upstream 4, header 18, header 9"
    );
    assert_eq!(rewritten["upstreams"], json!(["127.0.0.1:3000", "app-2:3000"]));
    let request = &rewritten["request"];
    assert_eq!(
        (&request["target"], &request["headers"]),
        (&json!("/api/a?b=1"), &json!({"host": "app", "x-real-ip": "192.0.2.1"}))
    );

    let canary = home.explain(&["http://shop.test:8080/api/", "-H", "X-Canary: 1"]);
    assert!(lines(&canary).contains("step 15, guard 14, handler 16, pool 16"), "{canary}");

    let fallback = home.explain(&["http://shop.test:8080/assets/a.css"]);
    assert!(
        lines(&fallback)
            .contains("route 20, handler 21, file 21, rewrite 22, route 24, handler 25"),
        "{fallback}"
    );
    assert!(lines(&fallback).ends_with("parameter 26"), "{fallback}");
    assert_eq!(fallback["request"]["parameters"]["SCRIPT_FILENAME"], "/srv/app.php");
}

#[test]
fn a_setting_in_an_included_file_is_named_with_that_file() {
    let home = Home::new("nginx.conf", "http { server { listen 80; include a.conf; } }");
    home.write("a.conf", "\nlocation / { return 301 /new; }");
    let table = home.run(&["http://localhost/"]).output();
    assert!(
        table.lines().any(|line| line.starts_with("route") && line.contains("a.conf:2")),
        "{table}"
    );
}

#[test]
fn an_inherited_setting_in_toml_has_the_line_of_the_table_that_sets_it() {
    let home = Home::new(
        "lb.toml",
        "\u{feff}[[listener]]\r\nprotocol = 'http'\r\nlisten = ':80'\r\npool = 'app'\r\nrequest_headers.set.X-A = '1'\r\n\
         [[listener.route]]\r\npath = '/v1'\r\nreplace_prefix = '/'\r\nrequest_headers.set.X-B = '2'\r\n\
         [pool.app]\r\nupstreams = [\r\n'a:1',\r\n'b:1']",
    );
    let explanation = home.explain(&["http://a.test/v1/users"]);
    assert_eq!(
        lines(&explanation),
        "listener 1, route 6, handler 4, pool 4, upstream 12, upstream 13, request 8, header 5, header 9"
    );
    assert_eq!(explanation["request"]["target"], "/users");
}

#[test]
fn the_explained_request_is_the_one_that_the_upstream_gets() {
    let (front, upstream) = (free_address(), HttpUpstream::mirror());
    let config = listener("http", front, &[upstream.address])
        + "request_headers = { remove = 'Cookie', set.X-User = '$cookie_user' }\n\
           route = [{ path = '/a', replace_prefix = '/b/' }, { regex = '^/r/(.*)', steps = [{ rewrite = '/a/$1?r=1', then = 'route' }] }]";
    let (_balancer, home) = (Balancer::start(&config), Home::new("lb.toml", &config));
    for target in ["/", "/a/x%20y?q=%2F", "/r/z?old=1", "//a/./x"] {
        let real = ask(
            front,
            &format!("PUT {target}"),
            "Host: a.test\r\nCookie: user=ann\r\nX-Forwarded-For: 1.1.1.1\r\n",
        );
        let url = format!("http://{front}{target}");
        let headers =
            ["-H", "Host: a.test", "-H", "Cookie: user=ann", "-H", "X-Forwarded-For: 1.1.1.1"];
        let explained = home.explain(
            &[&[url.as_str(), "-X", "PUT", "--client", "127.0.0.1"], &headers[..]].concat(),
        );
        if real.status() != 200 {
            assert_eq!(explained["response"]["status"], real.status(), "{target}");
            continue;
        }
        let real = real.mirrored();
        let headers: Value =
            real.headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
        let expected = json!({"method": "PUT", "target": real.second_word(), "headers": headers, "parameters": {}});
        assert_eq!(explained["request"], expected);
    }
}

#[test]
fn guards_refuse_and_admit_as_they_would_in_traffic() {
    let home = Home::new(
        "lb.toml",
        "[[listener]]\nprotocol = 'http'\nlisten = ':80'\nupstreams = ['a:1']\ndeny = ['10.9.0.0/16']\nmax_body_size = '1KiB'\n\
         route = [{ path = '/office', allow = ['10.0.0.0/8'] }, { path = '/admin', basic_auth = 'users' },\
         { path = '/lost', basic_auth = 'missing' }, { path = '/inner', internal = true }]",
    );
    home.write("users", "ann:{PLAIN}right");
    for (path, flags, status) in [
        ("/office", &[][..], json!(403)),
        ("/office", &["--client", "10.1.1.1"], Value::Null),
        ("/office", &["--client", "10.9.1.1"], json!(403)),
        ("/admin", &["-u", "ann:wrong"], json!(401)),
        ("/admin", &["-u", "ann:right"], Value::Null),
        ("/lost", &["-u", "ann:right"], json!(401)),
        ("/inner", &[], json!(404)),
        ("/", &["-H", "Content-Length: 1025"], json!(413)),
        ("/", &["-H", "Content-Length: 1024"], Value::Null),
    ] {
        let explanation =
            home.explain(&[&[format!("http://a.test{path}").as_str()], flags].concat());
        let outcome = if status.is_null() { "forwarded" } else { "answered" };
        assert_eq!(
            (&explanation["response"]["status"], &explanation["outcome"]),
            (&status, &json!(outcome)),
            "{path} {flags:?}"
        );
    }
}

#[test]
fn connections_queries_and_flows_are_routed_by_their_own_facts() {
    let home = Home::new(
        "lb.toml",
        "[pool]\nany.upstreams = ['a:1']\ndb.upstreams = ['b:1']\nh2.upstreams = ['c:1']\ncorp.upstreams = ['d:53']\n\
         [[listener]]\nprotocol = 'tcp'\nlisten = ':443'\npool = 'any'\ndeny = ['10.0.0.0/8']\n\
         route = [{ host = 'db.test', pool = 'db' }, { alpn = 'h2', pool = 'h2' }]\n\
         [[listener]]\nprotocol = 'dns'\nlisten = ':53'\nanswer = 'NXDOMAIN'\nallow = ['192.0.2.0/24']\n\
         route = [{ zone = 'corp.test', query_type = 'AAAA', pool = 'corp' }]\n\
         [[listener]]\nname = 'logs'\nprotocol = 'udp'\nlisten = ':514'\nupstreams = ['e:514']\n\
         [[listener]]\nname = 'time'\nprotocol = 'ntp'\nlisten = ':123'\nupstreams = ['f:123']\nallow = ['192.0.2.0/24']",
    );
    for (arguments, outcome, pool) in [
        (&["tcp://db.test:443"][..], "forwarded", json!("any")),
        (&["tls://db.test"], "forwarded", json!("db")),
        (&["https://192.0.2.9/", "--sni", "DB.test"], "forwarded", json!("db")),
        (&["tls://a.test", "--alpn", "h2"], "forwarded", json!("h2")),
        (&["tls://db.test", "--client", "10.0.0.1"], "dropped", Value::Null),
        (&["dns:a.corp.test", "--type", "aaaa"], "forwarded", json!("corp")),
        (&["dns://localhost/a.corp.test"], "answered", Value::Null),
        (&["dns:a.corp.test", "--client", "198.51.100.1"], "dropped", Value::Null),
        (&["udp://localhost:514"], "forwarded", json!("logs")),
        (&["ntp://localhost"], "forwarded", json!("time")),
    ] {
        let explanation = home.explain(arguments);
        assert_eq!(
            (&explanation["outcome"], &explanation["pool"]),
            (&json!(outcome), &pool),
            "{arguments:?}"
        );
    }
    assert_eq!(home.explain(&["dns:a.test"])["response"]["status"], "NXDOMAIN");
}

#[test]
fn it_needs_no_certificate_and_neither_sends_nor_writes_anything() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = listener("http", ":443", &[upstream.local_addr().unwrap()])
        + "tls.cert = 'missing.pem'\naccess_log = { format = 'json', path = 'access.log' }\nerror_log = 'error.log'\n\
           auth_request = '/auth'\nmirror = '/copy'\ncache = 'pages'\n[cache.pages]\ndirectory = 'cache'";
    let home = Home::new("lb.toml", &config);
    assert_eq!(
        home.explain(&["https://a.test/"])["request"]["headers"]["x-forwarded-proto"],
        "https"
    );
    assert_eq!(home.explain(&["http://a.test:443/"])["response"]["status"], 400);
    upstream.set_nonblocking(true).unwrap();
    assert!(upstream.accept().is_err());
    assert_eq!(fs::read_dir(&home.0).unwrap().count(), 1);
}

#[test]
fn a_random_split_is_always_explained_by_its_largest_share() {
    let home = Home::new(
        "lb.toml",
        "pool.a.upstreams = ['a:1']\npool.b.upstreams = ['b:1']\n[[listener]]\nprotocol = 'http'\nlisten = ':80'\nsplit = { a = 49, b = 51 }",
    );
    for _ in 0..8 {
        assert_eq!(home.explain(&["http://a.test/"])["pool"], "b");
    }
}

#[test]
fn a_url_that_fits_no_listener_or_several_is_an_error_that_lists_them() {
    let on = |name: &str, listen: &str| {
        format!(
            "[[listener]]\nname = '{name}'\nprotocol = 'http'\nlisten = '{listen}'\nrespond.body = 'ok'\n"
        )
    };
    let home = Home::new(
        "lb.toml",
        &(on("one", "192.0.2.7:80")
            + &on("two", "192.0.2.8:80")
            + &on("local", "unix:/run/a.sock")),
    );
    assert_eq!(home.explain(&["http://192.0.2.8/"])["listener"], "two");
    assert_eq!(home.explain(&["http://a.test/", "--listener", "local"])["listener"], "local");
    for (url, code, message) in [
        ("http://a.test/", 1, "several listeners"),
        ("http://a.test:81/", 1, "one: http on 192.0.2.7:80"),
        ("http://192.0.2.9/", 1, "no listener"),
        ("https://192.0.2.7:80/", 1, "has no `tls`"),
        ("/only/a/path", 2, "expected a URL"),
        ("ftp://a.test/", 2, "schemes"),
    ] {
        let finished = home.run(&[url]);
        assert!(
            finished.status.code() == Some(code) && finished.stderr.contains(message),
            "{url}: {finished:?}"
        );
    }
}

#[test]
fn a_dual_stack_server_is_chosen_by_the_family_of_the_host_or_the_client() {
    let home = Home::new(
        "nginx.conf",
        "http {\nserver { listen 80; return 204; }\nserver { listen [::]:80; return 410; } }",
    );
    for (arguments, status) in [
        (&["http://a.test/"][..], 204),
        (&["http://a.test/", "--client", "2001:db8::1"], 410),
        (&["http://[::1]/"], 410),
    ] {
        assert_eq!(home.explain(arguments)["response"]["status"], status, "{arguments:?}");
    }
}

#[test]
fn the_line_is_that_of_the_access_rule_and_the_error_page_that_match() {
    let home = Home::new(
        "nginx.conf",
        "http { server { listen 80; location / {\ndeny 10.0.0.1;\nallow 10.0.0.0/8;\ndeny all;\n\
         error_page 403 /page;\nerror_page 500 /page;\n} location /page { return 204; } } }",
    );
    for (client, expected) in [
        ("10.0.0.1", "guard 2, rewrite 5"),
        ("10.0.0.2", "guard 3"),
        ("192.0.2.1", "guard 4, rewrite 5"),
    ] {
        let found = lines(&home.explain(&["http://a.test/", "--client", client]));
        assert!(found.contains(expected), "{client}: {found}");
    }
}

#[test]
fn a_host_that_verifies_clients_is_misdirected_after_a_handshake_for_another_site() {
    let home = Home::new(
        "nginx.conf",
        "http { ssl_certificate a.pem; ssl_certificate_key a.key;\n\
         server { listen 443 ssl; server_name open.test; return 204; }\n\
         server { listen 443 ssl; server_name staff.test; ssl_verify_client on; ssl_client_certificate ca.pem;\n\
         if ($ssl_client_verify != SUCCESS) { return 403; } return 200; } }",
    );
    let status =
        |name| home.explain(&["https://staff.test/", "--sni", name])["response"]["status"].clone();
    assert_eq!([status("staff.test"), status("open.test")], [200, 421]);
}

#[test]
fn the_upstream_s_request_has_the_changes_of_a_cache_a_slice_and_a_replaced_body() {
    let home = Home::new(
        "nginx.conf",
        "http { proxy_cache_path cache keys_zone=one:1m; server { listen 80;\n\
         location /cached { proxy_cache one; proxy_pass http://127.0.0.1:1; }\n\
         location /sliced { slice 1k; proxy_set_header Range $slice_range; proxy_pass http://127.0.0.1:1; }\n\
         location /body { proxy_set_body abc; proxy_pass http://127.0.0.1:1; } } }",
    );
    let request = |arguments: &[&str]| home.explain(arguments)["request"].clone();
    let cached = request(&["http://a.test/cached", "-X", "HEAD", "-H", "If-None-Match: \"a\""]);
    assert_eq!(
        (&cached["method"], &cached["headers"]["if-none-match"]),
        (&json!("GET"), &Value::Null)
    );
    assert_eq!(request(&["http://a.test/sliced"])["headers"]["range"], "bytes=0-1023");
    let replaced = request(&["http://a.test/body", "-X", "POST", "-H", "Content-Length: 900"]);
    assert_eq!(replaced["headers"]["content-length"], "3");
}

#[test]
fn an_address_that_its_pool_refuses_is_not_forwarded_to() {
    let home = Home::new(
        "lb.toml",
        "[[listener]]\nprotocol = 'http'\nlisten = ':80'\npool = 'any'\n\
         [pool.any]\naddress = '$header_x_to'\nallow = ['10.0.0.0/8']",
    );
    for (to, status) in [("10.0.0.1", Value::Null), ("192.0.2.9", json!(403)), ("a b", json!(502))]
    {
        let explanation = home.explain(&["http://a.test/", "-H", &format!("X-To: {to}")]);
        assert_eq!(explanation["response"]["status"], status, "{to}");
    }
}
