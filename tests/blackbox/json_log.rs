//! The JSON access log, request IDs, and `evenkeel tail`, which prints the same fields.

use std::{fs, io::Write, net::SocketAddr};

use serde_json::{Value, json};

use crate::kit::*;

fn first_line(balancer: &Balancer) -> Value {
    until("a line is logged", || balancer.process.stdout().contains('\n'));
    serde_json::from_str(balancer.process.stdout().lines().next().unwrap()).unwrap()
}

fn start_with_token(config: &str) -> Balancer {
    let launch = Launch::new();
    fs::write(launch.directory.path().join("token"), "0123456789abcdef").unwrap();
    launch.start(&format!("admin.token_file = 'token'\n{config}"))
}

fn attach(balancer: &Balancer, flags: &[&str]) -> Process {
    let tail = Process::spawn(balancer.command(&["tail"]).args(flags));
    until("the tail is attached", || tail.stderr().contains("waiting for traffic"));
    tail
}

fn two_routes(front: SocketAddr) -> String {
    format!(
        "[[listener]]\nname = 'web'\nprotocol = 'http'\nlisten = '{front}'\nrespond.body = 'ok'\n\
         route = [{{ path = '/api', label = 'api' }}, {{ path = '/gone', respond.status = 410 }}]\n"
    )
}

#[test]
fn a_line_has_the_route_each_attempt_and_the_extra_fields() {
    let (front, dead, live) = (free_address(), free_address(), HttpUpstream::named("a"));
    let balancer = Balancer::start(&format!(
        "{}access_log = {{ format = 'json', fields.tenant = '$header_x_tenant' }}\nroute = [{{ path = '/api', label = 'api' }}]\n\
         [pool.main]\nupstreams = ['{dead}', {{ address = '{}', backup = true }}]\nhealth.check = 'none'",
        pooled_listener("http", front),
        live.address
    ));
    assert_eq!(ask(front, "GET /api/a", "X-Tenant: \"blue\"\r\n").status(), 200);
    let line = first_line(&balancer);
    assert_eq!((&line["route"], &line["tenant"]), (&json!("api"), &json!("\"blue\"")));
    assert_eq!(line["request_id"].as_str().unwrap().len(), 32);
    let attempts = line["attempts"].as_array().unwrap().iter();
    let attempts: Vec<_> = attempts
        .map(|one| json!([one["upstream"], one["status"], one["error"], one["seconds"].is_f64()]))
        .collect();
    assert_eq!(
        attempts,
        [json!([dead, null, "connection_refused", true]), json!([live.address, 200, null, true])]
    );
}

#[test]
fn an_extra_field_needs_json_and_a_name_of_its_own() {
    let with = |log: &str| config_error(&(listener("http", ":80", &[free_address()]) + log));
    assert!(with("access_log = { format = 'json', fields.status = 'a' }").contains("status"));
    assert!(with("access_log = { format = 'combined', fields.a = 'a' }").contains("json"));
}

#[test]
fn a_request_id_is_kept_or_made_and_reaches_the_upstream_the_client_and_the_log() {
    let (front, upstream) = (free_address(), HttpUpstream::mirror());
    let config =
        |keys: &str| listener("http", front, &[upstream.address]) + "access_log = 'json'\n" + keys;
    let balancer = Balancer::start(&config("request_id = true"));
    let id_for = |headers: &str| {
        let response = ask(front, "GET /", headers);
        assert_eq!(response.header("x-request-id"), response.mirrored().header("x-request-id"));
        response.header("x-request-id").unwrap().to_owned()
    };
    assert_eq!(id_for("X-Request-Id: abc-1\r\nConnection: x-request-id\r\n"), "abc-1");
    assert_eq!(first_line(&balancer)["request_id"], "abc-1");
    for headers in ["", "X-Request-Id: <b>\r\n", &format!("X-Request-Id: {}\r\n", "a".repeat(129))]
    {
        assert_eq!(id_for(headers).len(), 32, "{headers}");
    }
    assert_ne!(id_for(""), id_for(""));
    balancer.reload(&config("request_id.keep_from = ['10.0.0.0/8']"));
    assert_eq!(id_for("X-Request-Id: abc-1\r\n").len(), 32);
}

#[test]
fn a_tail_gets_only_what_its_filter_matches() {
    let (front, names) = (free_address(), free_address());
    let dns = format!(
        "[[listener]]\nname = 'names'\nprotocol = 'dns'\nlisten = '{names}'\nanswer = 'NXDOMAIN'\n"
    );
    let balancer = start_with_token(&(two_routes(front) + &dns));
    let mut tails = [
        (["--route", "api"], "GET test/api/a 200"),
        (["--status", "4xx"], "GET test/gone 410"),
        (["--client", "127.0.0.2"], "127.0.0.2 GET test/other"),
        (["--listener", "names"], "A a.test. NXDOMAIN"),
        (["--status", "nxdomain"], "A a.test. NXDOMAIN"),
    ]
    .map(|([flag, value], wanted)| (attach(&balancer, &[flag, value, "-n", "1"]), wanted));
    for path in ["/", "/gone", "/api/a"] {
        get(front, path);
    }
    HttpClient(std::io::BufReader::new(connect_from([127, 0, 0, 2], front))).get("/other");
    UdpClient::to(names).exchange(&dns::query(1, "a.test", dns::A));
    for (tail, wanted) in &mut tails {
        let output = tail.finish().output();
        assert!(output.contains(*wanted) && output.lines().count() == 1, "{output}");
    }
}

#[test]
fn a_tail_shows_no_credential_and_goes_on_through_a_reload() {
    let front = free_address();
    let balancer = start_with_token(&two_routes(front));
    let mut tail = attach(&balancer, &["--json", "-n", "1"]);
    balancer.reload(&format!("admin.token_file = 'token'\n{}max_requests = 9", two_routes(front)));
    let headers =
        "Authorization: Basic c2VjcmV0OnNlY3JldA==\r\nCookie: a=secret\r\nReferer: /?a=secret\r\n";
    ask(front, "GET /api/a?key=secret", headers);
    let output = tail.finish().output();
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["target"], "/api/a");
    assert!(!output.contains("secret") && !output.contains("c2VjcmV0"), "{output}");
}

#[test]
fn a_tail_needs_the_token_and_names_that_exist() {
    let balancer = start_with_token(&two_routes(free_address()));
    assert_eq!(get(balancer.admin, "/tail").status(), 401);
    for (flags, message) in [
        (["--route", "apy"], "did you mean `api`?"),
        (["--listener", "x"], "no listener"),
        (["--status", "9"], "invalid `status`"),
        (["--status", "nxdomian"], "invalid `status`"),
    ] {
        let finished = Process::run(balancer.command(&["tail"]).args(flags));
        assert!(
            finished.status.code() == Some(1) && finished.stderr.contains(message),
            "{finished:?}"
        );
    }
}

#[test]
fn a_tail_ends_when_the_token_changes() {
    let balancer = start_with_token(&two_routes(free_address()));
    let mut tail = attach(&balancer, &[]);
    fs::write(balancer.directory.path().join("token"), "fedcba9876543210").unwrap();
    assert!(tail.finish().stderr.contains("its admin token has changed"));
}

/// Returns the upstream and the error of each attempt in the first line.
fn first_attempts(balancer: &Balancer) -> Value {
    let line = first_line(balancer);
    line["attempts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["upstream"], one["error"]]))
        .collect()
}

#[test]
fn a_resent_query_has_each_attempt_and_a_line_that_names_the_silent_upstream() {
    let (front, silent, live) =
        (free_address(), UdpUpstream::scripted(|_| {}), dns::DnsUpstream::named("a"));
    let balancer = Balancer::start(&format!(
        "{}access_log = 'json'\nresend_after = '50ms'\n\
         [pool.main]\nupstreams = ['{}', {{ address = '{}', backup = true }}]\nhealth.check = 'none'",
        pooled_listener("dns", front),
        silent.address,
        live.address
    ));
    assert_eq!(dns::ask(&UdpClient::to(front), "slow.test"), "a");
    assert_eq!(
        first_attempts(&balancer),
        json!([[silent.address, "no_reply"], [live.address, null]])
    );
    balancer.await_log("so the query was resent");
    let log = balancer.process.stderr();
    let line = log.lines().find(|line| line.contains("was resent")).unwrap();
    assert!(line.contains("slow.test") && line.contains(&silent.address.to_string()), "{line}");
}

#[test]
fn an_attempt_whose_body_is_truncated_has_that_error() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        while !read_line(&stream).trim().is_empty() {}
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nab")
    });
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "{}access_log = 'json'\n{}health.check = 'none'",
        pooled_listener("http", front),
        pool(&[upstream.address])
    ));
    let mut client = connect(front);
    client.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    assert_eq!(first_attempts(&balancer), json!([[upstream.address, "incomplete_response"]]));
}
