use std::io::Write;

use rustix::process::Signal;

use crate::kit::*;

#[test]
fn work_in_flight_finishes_while_new_clients_are_refused() {
    let (web, release) = HttpUpstream::gated(response(200, noise(4 << 20)));
    let (stream, http, tcp) = (TcpUpstream::named("a"), free_address(), free_address());
    let mut balancer = Balancer::start(
        &(listener("http", http, &[web.address]) + &listener("tcp", tcp, &[stream.address])),
    );
    let (mut waiting, mut held) = (HttpClient::connect(http), connect(tcp));
    read_line(&held);
    waiting.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    until("the request is in flight", || web.requests() == 1);

    balancer.process.signal(Signal::TERM);
    until("new clients are refused", || (0..20).all(|_| is_refused(http) && is_refused(tcp)));
    assert_eq!(
        (get(balancer.admin, "/readyz").status(), get(balancer.admin, "/healthz").status()),
        (503, 200)
    );
    drop(release);
    let response = waiting.response();
    assert!(response.body == noise(4 << 20));
    assert_eq!(response.header("connection"), Some("close"));
    held.write_all(b"bye\n").unwrap();
    assert_eq!(read_line(&held), "bye");
    drop(held);
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn a_slow_reader_gets_the_end_of_its_response() {
    let (web, front) = (HttpUpstream::scripted(|_| response(200, noise(16 << 20))), free_address());
    let mut balancer = Balancer::start(&listener("http", front, &[web.address]));
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    let mut response = Message::read_head(&mut client.0).unwrap();
    balancer.process.signal(Signal::TERM);
    // Longer than an idle connection is given.
    let_pass(1500);
    response.read_body(&mut client.0).unwrap();
    assert!(response.body == noise(16 << 20));
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn a_reply_on_its_way_still_reaches_a_udp_client() {
    let ((upstream, held), front) = (UdpUpstream::holding(), free_address());
    let mut balancer = Balancer::start(&listener("udp", front, &[upstream.address]));
    let client = UdpClient::to(front);
    client.send(b"?");
    let request = held.recv_timeout(PATIENCE).unwrap();
    balancer.process.signal(Signal::TERM);
    balancer.await_log("shutting down");
    let_pass(100);
    request.reply(b"late");
    assert_eq!(client.receive(), b"late");
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn idle_clients_and_flows_do_not_hold_up_the_exit_on_any_stop_signal() {
    let (web, echo) = (HttpUpstream::named("a"), UdpUpstream::echo());
    for signal in [Signal::TERM, Signal::INT, Signal::QUIT] {
        let front = free_address();
        let config =
            listener("http", front, &[web.address]) + &listener("udp", front, &[echo.address]);
        let mut balancer = Balancer::start(&(config + "[shutdown]\ntimeout = '1h'"));
        let (_silent, mut idle) = (connect(front), HttpClient::connect(front));
        balancer.process.signal(Signal::USR1);
        assert_eq!((idle.get("/").text(), UdpClient::to(front).ask()), ("a".into(), "?".into()));
        balancer.process.signal(signal);
        assert_eq!(balancer.process.finish().status.code(), Some(0));
    }
}

#[test]
fn during_the_delay_readiness_fails_and_traffic_flows_until_a_second_signal() {
    let (stream, echo, front) = (TcpUpstream::named("a"), UdpUpstream::echo(), free_address());
    let config =
        listener("tcp", front, &[stream.address]) + &listener("udp", front, &[echo.address]);
    let mut balancer = Balancer::start(&(config + "[shutdown]\ndelay = '1h'"));
    assert_eq!(get(balancer.admin, "/readyz").status(), 200);
    balancer.process.signal(Signal::TERM);
    until("readiness fails", || get(balancer.admin, "/readyz").status() == 503);
    assert_eq!((greeting(front), UdpClient::to(front).ask()), ("a".into(), "?".into()));
    balancer.process.signal(Signal::INT);
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn the_timeout_resets_what_is_left_so_that_it_cannot_pass_for_complete() {
    let endless = HttpUpstream::scripted(|_| b"HTTP/1.1 200 OK\r\n\r\nhi".to_vec());
    let (stream, [tcp, http]) = (TcpUpstream::named("a"), [(); 2].map(|()| free_address()));
    let config =
        listener("tcp", tcp, &[stream.address]) + &listener("http", http, &[endless.address]);
    let mut balancer = Balancer::start(&(config + "[shutdown]\ntimeout = '200ms'"));
    let [mut held, mut reading] = [tcp, http].map(HttpClient::connect);
    read_line(held.0.get_ref());
    reading.request("GET / HTTP/1.0\r\n\r\n");
    balancer.process.signal(Signal::TERM);
    let finished = balancer.process.finish();
    assert!(finished.status.success() && finished.stderr.contains("shutdown.timeout has passed"));
    assert_eq!(
        [held.rest(), reading.rest()].map(|rest| rest.unwrap_err().kind()),
        [std::io::ErrorKind::ConnectionReset; 2]
    );
}

#[test]
fn a_pipelined_request_that_is_never_served_does_not_cut_the_response_before_it() {
    let (web, release) = HttpUpstream::gated(response(200, noise(1 << 20)));
    let front = free_address();
    let balancer = Balancer::start(&listener("http", front, &[web.address]));
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    until("the request is in flight", || web.requests() == 1);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    balancer.process.signal(Signal::TERM);
    until("the port is closed", || (0..20).all(|_| is_refused(front)));
    drop(release);
    let_pass(500);
    assert!(client.response().body == noise(1 << 20));
}
