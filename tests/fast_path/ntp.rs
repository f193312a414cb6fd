//! NTP.

use std::{collections::HashSet, sync::mpsc, time::Duration};

use crate::{
    kit::{
        ntp::{self, Clock, NtpUpstream},
        *,
    },
    rig::*,
};

pub fn upstream(rig: &Rig, index: u16) -> NtpUpstream {
    rig.upstreams.run(|| NtpUpstream::at(rig.upstream(index), Clock::good(&index.to_string())))
}

/// Starts a balancer whose only upstream leaves the requests to the test, and returns a client
/// whose requests take the rig's path.
fn with_held_requests(
    rig: &Rig,
    keys: &str,
) -> (Balancer, UdpClient, mpsc::Receiver<Request>, UdpUpstream) {
    let (hold, held) = mpsc::channel();
    let script = move |request| drop(hold.send(request));
    let upstream = rig.upstreams.run(|| UdpUpstream::scripted_at(rig.upstream(0), script));
    let balancer = rig.start("ntp", keys, 1, NO_CHECKS);
    let client = rig.client(2);
    rig.warm_up(&balancer, || {
        client.send(&ntp::request(fastrand::u64(..)));
        let request: Request = held.recv_timeout(PATIENCE).unwrap();
        request.reply(&Clock::good("a").reply(&request.payload));
        client.receive();
    });
    (balancer, client, held, upstream)
}

#[test]
fn each_client_has_the_same_server_on_both_paths_and_keeps_it_when_another_fails() {
    on_path(Path::Kernel, |rig| {
        let upstreams = [0, 1, 2].map(|index| upstream(rig, index));
        let clients: Vec<_> = (2..=40).map(|number| rig.client(number)).collect();
        let poll_all = || clients.iter().map(ntp::poll).collect::<Vec<_>>();
        let config = rig.config("ntp", "", 3, "health = { interval = '1s', timeout = '5s' }");
        let on_sockets = {
            let _balancer = Balancer::start(config.split_once('\n').unwrap().1);
            poll_all()
        };
        assert_eq!(on_sockets.iter().collect::<HashSet<_>>().len(), 3);

        let balancer = Balancer::start(&config);
        rig.warm_up(&balancer, || drop(ntp::poll(&clients[0])));
        assert_eq!(rig.assert_uses_path(&balancer, poll_all), on_sockets);

        upstreams[0].set(Clock { leap: 3, ..Clock::good("0") });
        balancer.await_state(rig.upstream(0), "down");
        let at_once = poll_all();
        rig.warm_up(&balancer, || drop(ntp::poll(&clients[0])));
        assert_eq!(rig.assert_uses_path(&balancer, poll_all), at_once);
        for (before, after) in on_sockets.iter().zip(&at_once) {
            assert_eq!(before == after, before != "0");
        }
    });
}

#[test]
fn no_byte_changes_and_a_request_gets_one_reply() {
    on_both_paths(|rig| {
        let (balancer, client, held, _upstream) = with_held_requests(rig, "");
        let request = [ntp::request(77), noise(700)].concat();
        let reply = Clock::good("a").reply(&request);
        rig.assert_uses_path(&balancer, || {
            client.send(&request);
            let forwarded = held.recv_timeout(PATIENCE).unwrap();
            assert_eq!(forwarded.payload, request);
            // The first reply is in symmetric passive mode, which cannot answer a client.
            forwarded.reply(&[&[0x22], &reply[1..]].concat());
            until("it is dropped", || balancer.drops("unmatched_reply") == 1);
            forwarded.reply(&reply);
            forwarded.reply(&reply);
        });
        assert_eq!(client.receive(), reply);
        until("the copy is dropped", || balancer.drops("unmatched_reply") == 2);
    });
}

#[test]
fn an_interleaved_request_takes_either_origin_but_only_once() {
    on_both_paths(|rig| {
        let (balancer, client, held, _upstream) = with_held_requests(rig, "");
        for (round, order) in [(1, [32, 40]), (2, [40, 32])] {
            let mut request = ntp::request(round);
            request[32..40].copy_from_slice(&(round + 100).to_be_bytes());
            let [first, second] = order.map(|at| {
                let mut reply = Clock::good("a").reply(&request);
                reply[24..32].copy_from_slice(&request[at..at + 8]);
                reply
            });
            client.send(&request);
            let forwarded = held.recv_timeout(PATIENCE).unwrap();
            rig.assert_uses_path(&balancer, || {
                forwarded.reply(&first);
                assert_eq!(client.receive(), first);
            });
            forwarded.reply(&second);
            until("the second is dropped", || balancer.drops("unmatched_reply") == round);
        }
    });
}

#[test]
fn clients_with_equal_timestamps_get_their_own_replies() {
    on_both_paths(|rig| {
        let (balancer, _, held, _upstream) = with_held_requests(rig, "");
        let clients: Vec<_> = (2..=20).map(|number| (rig.client(number), number)).collect();
        rig.assert_uses_path(&balancer, || {
            for (client, number) in &clients {
                client.send(&[ntp::request(0), vec![*number]].concat());
            }
            let requests: Vec<_> =
                clients.iter().map(|_| held.recv_timeout(PATIENCE).unwrap()).collect();
            for request in requests.iter().rev() {
                request.reply(&Clock::good("a").reply(&request.payload));
            }
        });
        for (client, number) in &clients {
            assert_eq!(client.receive()[48], *number);
        }
    });
}

#[test]
fn kisses_timeouts_and_other_modes_are_counted() {
    on_both_paths(|rig| {
        let (balancer, client, held, _upstream) =
            with_held_requests(rig, "response_timeout = '5s'");
        let [kissed, _unanswered] = rig.assert_uses_path(&balancer, || {
            [1, 2].map(|transmit| {
                client.send(&ntp::request(transmit));
                held.recv_timeout(PATIENCE).unwrap()
            })
        });
        let kiss = Clock { stratum: 0, ..Clock::good("RATE") }.reply(&kissed.payload);
        kissed.reply(&kiss);
        assert_eq!(client.receive(), kiss);
        assert_eq!(balancer.metric("evenkeel_upstream_ntp_kisses_total"), 1);

        for first_byte in [0x20, 0x22, 0x24, 0x25, 0x26, 0x27, 0x03, 0x2b] {
            client.send(&[&[first_byte], &ntp::request(3)[1..]].concat());
        }
        client.send(&ntp::request(4)[..47]);
        until("all are counted", || {
            ["timed_out", "not_a_request", "malformed"].map(|reason| balancer.drops(reason))
                == [1, 6, 3]
        });
        assert!(held.recv_timeout(Duration::ZERO).is_err());
    });
}
