//! `mirror`, and the settings that change the body which an upstream gets.

use std::sync::mpsc;

use crate::{kit::*, nginx_upstreams::start_nginx};

const POST: &str = "POST /order?1 HTTP/1.1\r\nHost: test\r\nContent-Length: 5\r\n\r\nhello";

#[test]
fn a_mirror_gets_a_copy_and_one_that_stalls_or_is_down_delays_nothing() {
    let real = HttpUpstream::named("real");
    let (report, copies) = mpsc::channel();
    let recorder = HttpUpstream::scripted(move |request| {
        report.send(format!("{} {}", request.second_word(), request.text())).unwrap();
        response(500, "")
    });
    let (stalled, _gate) = HttpUpstream::gated(response(200, ""));
    let front = free_address();
    let mirrors =
        [("stalled", stalled.address), ("down", free_address()), ("recorder", recorder.address)];
    let routes =
        mirrors.map(|(name, _)| format!("[[listener.route]]\nname = '{name}'\npool = '{name}'\n"));
    let pools = mirrors.map(|(name, address)| {
        format!("[pool.{name}]\nupstreams = ['{address}']\nhealth.check = 'none'\n")
    });
    let _balancer = Balancer::start(&format!(
        "{}mirror = ['@stalled', '@down', '@recorder']\n{}{}",
        listener("http", front, &[real.address]),
        routes.concat(),
        pools.concat()
    ));
    let mut client = HttpClient::connect(front);
    for _ in 0..3 {
        assert_eq!(client.request(POST).text(), "real");
        assert_eq!(copies.recv_timeout(PATIENCE).unwrap(), "/order?1 hello");
    }
}

#[test]
fn proxy_set_body_replaces_the_body_and_its_length() {
    let (upstream, front) = (HttpUpstream::mirror(), free_address());
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; location / {{ proxy_set_body '$args:$request_body'; proxy_pass http://{}; }} }}",
        upstream.address
    ));
    let seen = HttpClient::connect(front).request(POST).mirrored();
    assert_eq!((seen.header("content-length"), &*seen.text()), (Some("7"), "1:hello"));
}
