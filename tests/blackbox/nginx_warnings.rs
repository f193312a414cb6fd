//! A directive of nginx's either takes effect, or is tuning, or draws a warning that gives the
//! consequence.

use std::io::Write;

use crate::kit::*;

fn warnings(config: &str) -> Vec<String> {
    let listed = check_nginx_conf(config).output();
    listed.lines().filter(|line| line.starts_with("warning: ")).map(str::to_owned).collect()
}

#[test]
fn tuning_and_what_evenkeel_does_anyway_draw_no_warning() {
    let config = "server { sendfile on; tcp_nodelay on; server_tokens off; gzip_static off; proxy_busy_buffers_size 8k;
        proxy_read_timeout 5m; proxy_send_timeout 300; location / { proxy_pass http://a; } }";
    assert_eq!(warnings(config), [""; 0]);
}

#[test]
fn an_ignored_directive_that_someone_could_notice_draws_a_warning() {
    for (directive, consequence) in [
        ("if_modified_since before;", "exact date"),
        ("log_subrequest on;", "not logged"),
        ("listen 80 fastopen=8;", "Fast Open"),
        ("keepalive_timeout 60 50;", "`Keep-Alive` header"),
        ("location /a { lingering_time 1s; return 204; }", "whole port"),
        ("charset $arg_c;", "no charset"),
        (
            "location /a { proxy_read_timeout 1m; proxy_next_upstream invalid_header; proxy_pass http://a; }",
            "invalid response",
        ),
        ("location a { return 204; }", "left out"),
    ] {
        let warnings = warnings(&format!("server {{\n{directive}\nreturn 204; }}"));
        let [warning] = &warnings[..] else { panic!("{directive}: {warnings:?}") };
        assert!(warning.contains("nginx.conf:2: ") && warning.contains(consequence), "{warning}");
    }
}

#[test]
fn a_missing_default_draws_one_warning() {
    let locations = "location /a { proxy_pass http://a; } location /b { proxy_pass http://b; }";
    let warnings = warnings(&format!("server {{ proxy_read_timeout 5m; root /a; {locations} }}"));
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.contains("nginx's default send timeout"), "{warning}");
}

#[test]
fn the_log_has_each_warning_once_and_no_tuning() {
    let locations = "location /a { log_subrequest on; } location /b { log_subrequest on; }";
    let config = format!("server {{ listen {}; sendfile on; {locations} }}", free_address());
    let balancer = Launch::new().start_nginx_conf(&config);
    balancer.await_log("subrequests are not logged (and 1 more");
    assert_eq!(balancer.times_logged("\"log_subrequest\""), 1);
    assert_eq!(balancer.times_logged("\"sendfile\""), 0);
}

#[test]
fn a_client_connection_ends_with_the_first_response_after_keepalive_time() {
    let front = free_address();
    let config = format!(
        "server {{ listen {front}; keepalive_requests 100000000; keepalive_time 200ms; return 200 a; }}"
    );
    let _balancer = Launch::new().start_nginx_conf(&config);
    let mut client = HttpClient::connect(front);
    until("the connection is old", || client.get("/").header("connection") == Some("close"));
    assert_eq!(client.rest().unwrap(), "");
}

#[test]
fn a_refused_upload_is_read_for_the_lingering_time() {
    let front = free_address();
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "server {{ listen {front}; lingering_time 10m; lingering_timeout 10m; location / {{ return 204; }} }}"
    ));
    let mut client = HttpClient::connect(front);
    let head = "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 100000000\r\n\r\n";
    assert_eq!(client.request(head).status(), 413);
    // Without the setting, the socket is closed after 2 s, and a write would then fail.
    let_pass(2500);
    client.0.get_mut().write_all(&vec![0; 16 << 20]).unwrap();
}
