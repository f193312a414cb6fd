use std::{
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
    sync::mpsc,
    time::Duration,
};

use socket2::SockRef;

use crate::kit::*;

fn in_front_of(upstream: &TcpUpstream, listener_keys: &str) -> (Balancer, std::net::SocketAddr) {
    let front = free_address();
    let config = pooled_listener("tcp", front)
        + listener_keys
        + &pool(&[upstream.address])
        + "health.check = 'none'";
    (Balancer::start(&config), front)
}

fn read_all(mut stream: &std::net::TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes)
}

#[test]
fn a_server_that_speaks_first_is_heard() {
    let upstream = TcpUpstream::named("220 ready");
    let (_balancer, front) = in_front_of(&upstream, "");
    assert_eq!(greeting(front), "220 ready");
}

#[test]
fn a_client_that_has_stopped_sending_still_gets_a_late_reply() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        assert_eq!(read_all(&stream)?, b"question");
        let_pass(1000);
        stream.write_all(&noise(1 << 20))
    });
    let (_balancer, front) = in_front_of(&upstream, "");
    let mut client = connect(front);
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert!(read_all(&client).unwrap() == noise(1 << 20));
}

#[test]
fn an_upstream_that_has_stopped_sending_still_gets_a_late_upload() {
    let (report, received) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |mut stream| {
        stream.write_all(b"go on")?;
        stream.shutdown(Shutdown::Write)?;
        report.send(read_all(&stream)?).map_err(io::Error::other)
    });
    let (_balancer, front) = in_front_of(&upstream, "");
    let mut client = connect(front);
    assert_eq!(read_all(&client).unwrap(), b"go on");
    let_pass(1000);
    client.write_all(&noise(1 << 20)).unwrap();
    drop(client);
    assert!(received.recv_timeout(PATIENCE).unwrap() == noise(1 << 20));
}

#[test]
fn a_peer_that_never_closes_is_reaped_by_the_idle_timeout() {
    let (hold, _held) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |stream| hold.send(stream).map_err(io::Error::other));
    let (balancer, front) = in_front_of(&upstream, "idle_timeout = '300ms'");
    let (silent, half_closed) = (connect(front), connect(front));
    half_closed.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&silent).unwrap(), b"");
    assert_eq!(read_all(&half_closed).unwrap(), b"");
    until("both are gone", || balancer.metric("evenkeel_listener_open_connections") == 0);
}

#[test]
fn traffic_in_one_direction_keeps_a_connection_alive() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        (0..60).try_for_each(|_| {
            let_pass(50);
            stream.write_all(b".")
        })
    });
    let (_balancer, front) = in_front_of(&upstream, "idle_timeout = '2s'");
    assert_eq!(read_all(&connect(front)).unwrap().len(), 60);
}

#[test]
fn bulk_arrives_intact_through_pipes_that_the_connections_share() {
    let upstream = TcpUpstream::named("echo");
    let (balancer, front) = in_front_of(&upstream, "");
    let pipes = || {
        balancer.process.descriptors().iter().filter(|target| target.starts_with("pipe:")).count()
    };
    let pipes_at_rest = pipes();
    let data = noise(8 << 20);
    let transfer = |_| {
        let mut client = connect(front);
        read_line(&client);
        let mut echoed = vec![0; data.len()];
        std::thread::scope(|scope| {
            let mut writer = client.try_clone().unwrap();
            let data = &data;
            scope.spawn(move || writer.write_all(data).unwrap());
            client.read_exact(&mut echoed).unwrap();
        });
        assert!(echoed == data);
        client
    };
    let _still_open: Vec<_> = (0..12).map(transfer).collect();
    // Two workers with a pipe for each direction, and two descriptors for each pipe.
    assert!((2..=8).contains(&(pipes() - pipes_at_rest)), "{} pipe ends", pipes() - pipes_at_rest);
}

#[test]
fn urgent_data_does_not_stall_or_end_a_bulk_stream() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        stream.write_all(&noise(2 << 20))?;
        SockRef::from(&stream).send_out_of_band(b"!")?;
        stream.write_all(&noise(2 << 20))
    });
    let (_balancer, front) = in_front_of(&upstream, "");
    assert!(read_all(&connect(front)).unwrap() == noise(2 << 20).repeat(2));
}

#[test]
fn idle_connections_hold_no_buffers() {
    let upstream = TcpUpstream::named("echo");
    let (balancer, front) = in_front_of(&upstream, "");
    let used_once = |_| {
        let mut client = connect(front);
        read_line(&client);
        client.write_all(&[0; 12_000]).unwrap();
        client.read_exact(&mut [0; 12_000]).unwrap();
        client
    };
    let _warm_up: Vec<_> = (0..20).map(used_once).collect();
    let before = balancer.process.resident_kib();
    let _idle: Vec<_> = (0..400).map(used_once).collect();
    let grown = balancer.process.resident_kib().saturating_sub(before);
    assert!(grown < 400 * 3, "{grown} KiB for 400 connections");
}

#[test]
fn a_reset_is_passed_on_and_never_looks_like_a_clean_end() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        stream.write_all(b"half\n")?;
        stream.read_exact(&mut [0])?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))
    });
    let (_balancer, front) = in_front_of(&upstream, "");
    let mut client = connect(front);
    assert_eq!(read_line(&client), "half");
    client.write_all(b"?").unwrap();
    assert_eq!(read_all(&client).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn what_follows_urgent_data_arrives_with_no_more_to_push_it() {
    let (hand_over, streams) = mpsc::channel();
    let upstream =
        TcpUpstream::scripted(move |stream| hand_over.send(stream).map_err(io::Error::other));
    let (balancer, front) = in_front_of(&upstream, "");
    let (client, mut server) = (connect(front), streams.recv_timeout(PATIENCE).unwrap());
    balancer.process.while_frozen(|| {
        SockRef::from(&server).send_out_of_band(b"abc!").unwrap();
        server.write_all(b"def\n").unwrap();
    });
    assert_eq!(read_line(&client), "abcdef");
}

#[test]
fn the_last_words_of_an_upstream_that_hangs_up_on_an_upload_arrive() {
    let (hand_over, streams) = mpsc::channel();
    let upstream =
        TcpUpstream::scripted(move |stream| hand_over.send(stream).map_err(io::Error::other));
    let (balancer, front) = in_front_of(&upstream, "");
    let (mut client, mut server) = (connect(front), streams.recv_timeout(PATIENCE).unwrap());
    client.write_all(b"unread").unwrap();
    server.peek(&mut [0]).unwrap();
    balancer.process.while_frozen(|| {
        server.write_all(b"ERR\n").unwrap();
        drop(server);
        client.write_all(b"more").unwrap();
    });
    assert_eq!(read_line(&client), "ERR");
}
