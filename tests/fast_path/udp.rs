//! UDP flows.

use std::time::Duration;

use crate::{kit::*, rig::*};

pub fn echo(rig: &Rig, index: u16) -> UdpUpstream {
    let script = |request: Request| request.reply(&request.payload);
    rig.upstreams.run(|| UdpUpstream::scripted_at(rig.upstream(index), script))
}

fn named(rig: &Rig, index: u16) -> UdpUpstream {
    let script = move |request: Request| request.reply(index.to_string().as_bytes());
    rig.upstreams.run(|| UdpUpstream::scripted_at(rig.upstream(index), script))
}

/// Starts an upstream that replies with the source address, which identifies the flow.
fn mirror(rig: &Rig) -> UdpUpstream {
    let script = |request: Request| request.reply(request.from.to_string().as_bytes());
    rig.upstreams.run(|| UdpUpstream::scripted_at(rig.upstream(0), script))
}

#[test]
fn datagrams_of_every_size_pass_whole_and_are_counted_exactly() {
    on_both_paths(|rig| {
        let _upstream = echo(rig, 0);
        let balancer = rig.start("udp", "", 1, NO_CHECKS);
        let client = rig.client(2);
        let mut bytes = rig.warm_up(&balancer, || assert_eq!(client.ask(), "?"));
        rig.assert_uses_path(&balancer, || {
            for length in (0..70).chain(1400..1500).chain([9000, 65_507]) {
                assert_eq!(client.exchange(&noise(length)), noise(length));
                bytes += length as u64;
            }
        });
        for name in ["evenkeel_listener_bytes_total", "evenkeel_upstream_bytes_total"] {
            for direction in ["received", "sent"] {
                let series = format!(r#"{name}{{direction="{direction}"}}"#);
                assert_eq!(balancer.metric(&series), bytes, "{series}");
            }
        }
        assert_eq!(balancer.metric("evenkeel_listener_flows_total"), 1);
    });
}

#[test]
fn a_datagram_that_is_too_large_for_the_other_link_is_fragmented() {
    on_both_paths(|rig| {
        shell("ip link set upstreams mtu 1280");
        rig.upstreams.run(|| shell("ip link set eth0 mtu 1280"));
        let _upstream = echo(rig, 0);
        let balancer = rig.start("udp", "", 1, NO_CHECKS);
        let client = rig.client(2);
        rig.warm_up(&balancer, || assert_eq!(client.ask(), "?"));
        for length in 1220..1260 {
            assert_eq!(client.exchange(&noise(length)), noise(length));
        }
    });
}

#[test]
fn an_offloaded_flow_goes_on_while_the_process_is_stopped() {
    on_path(Path::Kernel, |rig| {
        let _upstream = mirror(rig);
        let balancer = rig.start("udp", "", 1, NO_CHECKS);
        let client = rig.client(2);
        let source = client.ask();
        rig.warm_up(&balancer, || assert_eq!(client.ask(), source));
        balancer.process.while_frozen(|| (0..100).for_each(|_| assert_eq!(client.ask(), source)));
    });
}

#[test]
fn a_busy_flow_outlives_its_idle_timeout_and_an_idle_one_ends() {
    on_both_paths(|rig| {
        let _upstream = mirror(rig);
        let balancer = rig.start("udp", "idle_timeout = '2s'", 1, NO_CHECKS);
        let client = rig.client(2);
        let source = client.ask();
        rig.assert_uses_path(&balancer, || {
            for _ in 0..30 {
                let_pass(100);
                assert_eq!(client.ask(), source);
            }
        });
        until("the flow ends", || balancer.metric("evenkeel_listener_open_flows") == 0);
        assert_ne!(client.ask(), source);
    });
}

#[test]
fn the_flow_that_has_been_idle_longest_is_evicted() {
    on_both_paths(|rig| {
        let _upstream = mirror(rig);
        let balancer = rig.start("udp", "max_flows = 2", 1, NO_CHECKS);
        let [busy, idle, new] = [2, 3, 4].map(|number| rig.client(number));
        let sources = [&busy, &idle].map(|client| {
            rig.warm_up(&balancer, || drop(client.ask()));
            client.ask()
        });
        // The order of use is known only to within the time that events take to arrive.
        let_pass(500);
        rig.assert_uses_path(&balancer, || busy.ask());
        let_pass(500);
        new.ask();
        until("a flow is evicted", || balancer.metric("evenkeel_listener_open_flows") == 2);
        assert_eq!(busy.ask(), sources[0]);
        assert_ne!(idle.ask(), sources[1]);
    });
}

#[test]
fn the_next_datagram_after_an_upstream_goes_down_reaches_another() {
    on_both_paths(|rig| {
        let mut upstreams = vec![named(rig, 0), named(rig, 1)];
        let check =
            "health = { check = 'udp', send = '?', interval = '50ms', timeout = '5s', fall = 1 }";
        let balancer = rig.start("udp", "", 2, check);
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(client.ask()));
        let first: u16 = client.ask().parse().unwrap();
        drop(upstreams.remove(first.into()));
        balancer.await_state(rig.upstream(first), "down");
        let other = (1 - first).to_string();
        rig.warm_up(&balancer, || assert_eq!(client.ask(), other));
    });
}

#[test]
fn a_refusal_moves_a_flow_without_any_health_check() {
    on_both_paths(|rig| {
        let mut upstreams = vec![named(rig, 0), named(rig, 1)];
        let balancer = rig.start("udp", "", 2, NO_CHECKS);
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(client.ask()));
        let first: u16 = client.ask().parse().unwrap();
        drop(upstreams.remove(first.into()));
        client.send(b"?");
        until("the refusal is seen", || balancer.drops("refused") == 1);
        assert_eq!(client.ask(), (1 - first).to_string());
    });
}

#[test]
fn a_reload_keeps_a_flow_unless_it_removes_its_upstream_or_its_listener() {
    on_both_paths(|rig| {
        let _upstreams = [mirror(rig), named(rig, 1)];
        let balancer = rig.start("udp", "", 1, NO_CHECKS);
        let client = rig.client(2);
        let source = client.ask();
        rig.warm_up(&balancer, || assert_eq!(client.ask(), source));

        let config = rig.config("udp", "idle_timeout = '1h'", 1, NO_CHECKS);
        balancer.reload(&config);
        rig.warm_up(&balancer, || assert_eq!(client.ask(), source));

        let config = config.replace(":6000", ":6001");
        balancer.reload(&config);
        rig.warm_up(&balancer, || assert_eq!(client.ask(), "1"));

        balancer.reload(&config.replace(&format!(":{PORT}"), ":5301"));
        client.send(b"?");
        assert_eq!(client.receive_within(Duration::from_millis(300)), None);
    });
}

#[test]
fn upgrades_under_load_keep_every_flow_and_lose_nothing() {
    on_both_paths(|rig| {
        let _upstream = mirror(rig);
        let mut upgradable = Upgradable::start(&rig.config("udp", "", 1, NO_CHECKS));
        let [loaded, client] = [2, 3].map(|number| rig.client(number));
        let sources = [loaded.ask(), client.ask()];
        let [loaded_source, source] = sources;
        let load = Load::start(move || assert_eq!(loaded.ask(), loaded_source));
        for _ in 0..3 {
            rig.await_path(&upgradable.balancer);
            upgradable.upgrade();
            assert_eq!(client.ask(), source);
        }
        load.finish();
        upgradable.await_old_processes();
        rig.warm_up(&upgradable.balancer, || assert_eq!(client.ask(), source));
    });
}

#[test]
fn a_datagram_at_the_moment_of_the_idle_timeout_gets_its_reply() {
    on_both_paths(|rig| {
        let script = |request: Request| {
            let_pass(20);
            request.reply(b"!");
        };
        let _upstream = rig.upstreams.run(|| UdpUpstream::scripted_at(rig.upstream(0), script));
        let balancer = rig.start("udp", "idle_timeout = '1s'", 1, NO_CHECKS);
        let client = rig.client(2);
        for gap in [1003, 1007] {
            rig.warm_up(&balancer, || drop(client.ask()));
            client.ask();
            let_pass(gap);
            assert_eq!(client.ask(), "!");
        }
    });
}
