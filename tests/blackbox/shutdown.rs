use std::io::{Read, Write};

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

#[test]
fn a_silent_tcp_connection_is_reset_but_not_one_that_awaits_an_answer() {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        stream.write_all(b"hello\n")?;
        if stream.read(&mut [0])? == 1 {
            let _ = released.lock().unwrap().recv();
            stream.write_all(b"answer\n")?;
        }
        Ok(())
    });
    let front = free_address();
    let config =
        listener("tcp", front, &[upstream.address]) + "[shutdown]\nidle = '200ms'\ntimeout = '1h'";
    let mut balancer = Balancer::start(&config);
    let [silent, mut asking] = [(); 2].map(|()| connect(front));
    assert_eq!([&silent, &asking].map(read_line), ["hello"; 2]);
    asking.write_all(b"?").unwrap();
    balancer.process.signal(Signal::TERM);
    assert_eq!((&silent).read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    let_pass(600);
    drop(release);
    assert_eq!(read_line(&asking), "answer");
    assert!(balancer.process.finish().status.success());
}

#[test]
fn open_queries_and_streams_are_answered_and_their_idle_connections_then_closed() {
    let ([(names, queries), (clock, polls)], [web, dns, ntp]) =
        ([(); 2].map(|()| UdpUpstream::holding()), [(); 3].map(|()| free_address()));
    let (app, release) = HttpUpstream::gated(response(200, "late"));
    let unchecked = |protocol, front, upstream| {
        format!(
            "[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\npool = '{protocol}'\nresponse_timeout = '20s'\n[pool.{protocol}]\nupstreams = ['{upstream}']\nhealth.check = 'none'\n"
        )
    };
    let config = [
        unchecked("http", web, app.address),
        unchecked("dns", dns, names.address),
        unchecked("ntp", ntp, clock.address),
    ]
    .concat();
    let mut balancer = Balancer::start(&(config + "[shutdown]\ntimeout = '1h'"));
    let (_idle, [asking, polling]) = (connect(dns), [dns, ntp].map(UdpClient::to));
    let query = dns::query(7, "x.test", dns::A);
    http2::run(async {
        let client = http2::Client::connect(web).await;
        let response = client.ask(http2::request("GET", "/"));
        while app.requests() == 0 {
            tokio::task::yield_now().await;
        }
        asking.send(&query);
        polling.send(&ntp::request(1));
        let [question, poll] = [&queries, &polls].map(|held| held.recv_timeout(PATIENCE).unwrap());
        balancer.process.signal(Signal::TERM);
        until("the port is closed", || is_refused(web));

        question.reply(&dns::answer(&question.payload, "late"));
        poll.reply(&ntp::Clock::good("a").reply(&poll.payload));
        drop(release);
        assert_eq!((asking.receive(), polling.receive().len()), (dns::answer(&query, "late"), 48));
        assert_eq!(http2::reply(response).await.unwrap().text(), "late");
        client.connection.await.unwrap().unwrap();
    });
    assert!(balancer.process.finish().status.success());
}

#[test]
fn systemd_is_told_of_readiness_and_of_the_stop_and_the_descriptor_limit_is_raised() {
    let mut launch = Launch::by_shell("ulimit -n 900 && ulimit -Sn 100 && exec", "");
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let path = launch.directory.path().join("notify");
    let manager = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let told = || {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    };
    launch.command.env("NOTIFY_SOCKET", path);
    let balancer = launch.start(&listener("tcp", front, &[upstream.address]));
    assert_eq!((told(), greeting(front)), ("READY=1".into(), "a".into()));
    assert_eq!(balancer.metric("evenkeel_process_max_fds"), 900);
    balancer.process.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1");
}

#[test]
fn with_a_socket_that_outlives_the_process_a_restart_refuses_nobody() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let socket = std::net::TcpListener::bind(front).unwrap();
    let start = || {
        let mut launch = Launch::by_shell("LISTEN_FDS=1 LISTEN_PID=$$ exec", "3<&0");
        launch.input = std::os::fd::OwnedFd::from(socket.try_clone().unwrap()).into();
        launch.start(&listener("http", front, &[upstream.address]))
    };
    let mut balancer = start();
    let load = Load::start(move || assert_eq!(get(front, "/").text(), "a"));
    for _ in 0..3 {
        load.await_more(20);
        balancer.process.signal(Signal::TERM);
        assert!(balancer.process.finish().status.success());
        balancer = start();
    }
    load.await_more(20);
    load.finish();
}

#[test]
fn a_websocket_whose_client_had_the_last_word_does_not_hold_up_the_exit() {
    let upstream = crate::http_failures::stalling_after(
        "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    );
    let (mut balancer, front) =
        crate::http::in_front_of(upstream.address, "[shutdown]\nidle = '200ms'\ntimeout = '1h'");
    let mut client = HttpClient::connect(front);
    let upgrade = "GET / HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    assert_eq!(client.request(upgrade).status(), 101);
    client.write("pong");
    balancer.process.signal(Signal::TERM);
    assert!(balancer.process.finish().status.success());
}
