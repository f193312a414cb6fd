//! Starting the fast path, and what happens where it cannot run.

use std::fs;

use rustix::process::Signal;

use crate::{dns::upstreams, kit::*, rig::*};

/// Asserts that the listener serves on sockets, and that the log and the status say why.
#[track_caller]
fn assert_stays_on_sockets(rig: &Rig, balancer: &Balancer, reason: &str) {
    let client = rig.client(2);
    (0..5).for_each(|_| assert_eq!(dns::ask(&client, "x.test"), "a"));
    let status = &balancer.status()["listeners"][0]["fast_path"];
    assert_eq!(status["active"], false);
    assert!(status["reason"].as_str().unwrap().contains(reason), "{status}");
    balancer.await_log(reason);
    let printed = Process::run(&mut balancer.command(&["status"])).output();
    assert!(printed.contains("dns-5300 stays on sockets, because") && printed.contains(reason));
}

#[test]
fn the_committed_object_matches_its_source() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/src/fast_path/bpf");
    let built = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    shell(&format!("'{directory}/build' '{}'", built.display()));
    let committed = fs::read(format!("{directory}/fast_path.o")).unwrap();
    assert!(fs::read(&built).unwrap() == committed, "run src/fast_path/bpf/build");
}

#[test]
fn without_a_capability_or_an_interface_it_warns_and_serves_on_sockets() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let _upstreams: [_; 1] = upstreams(rig);
        let config = rig.config("dns", "", 1, "");
        for (capabilities, interface, reason) in [
            ("+net_admin", "'clients'", "lacks the capability CAP_BPF"),
            ("+bpf", "'clients'", "lacks the capability CAP_NET_ADMIN"),
            ("+bpf,+net_admin", "'eth9'", "cannot find the interface eth9"),
            ("+bpf,+net_admin", "'lo'", "lo does not carry Ethernet"),
        ] {
            let config = config.replace("'clients'", interface);
            assert_stays_on_sockets(rig, &with_capabilities(capabilities).start(&config), reason);
        }
    });
}

#[test]
fn a_setting_that_needs_user_space_keeps_its_listener_on_sockets() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let _upstreams: [_; 1] = upstreams(rig);
        let balancer = rig.start("dns", "", 1, "");
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(dns::ask(&client, "x.test")));
        let before = fast_path_datagrams(&balancer);
        for (keys, pool_keys, reason) in [
            ("access_log = 'json'", "", "an access log"),
            ("answer_cache = true", "", "`answer_cache`"),
            ("route = [{ zone = 'example', answer = 'REFUSED' }]", "", "routes"),
            ("track_busiest = true", "", "`track_busiest`"),
            ("", "balance = 'least-conn'", "a method other than"),
            ("", "slow_start = '1s'", "`slow_start`"),
        ] {
            balancer.reload(&rig.config("dns", keys, 1, pool_keys));
            assert_stays_on_sockets(rig, &balancer, reason);
        }
        assert_eq!(fast_path_datagrams(&balancer), before);
        balancer.reload(&rig.config("dns", "", 1, ""));
        rig.warm_up(&balancer, || drop(dns::ask(&client, "x.test")));
    });
}

#[test]
fn an_address_that_finds_the_map_of_sockets_full_is_served_on_sockets() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let start = |index| dns::DnsUpstream::named_at(rig.upstream(index), "a");
        let _upstreams: Vec<_> = rig.upstreams.run(|| (0..32).map(start).collect());
        let client_to_new_address = |number| {
            let local = rig.client_ip(number);
            shell(&format!("ip address add {local}/24 dev clients"));
            rig.client_to(2, (local, PORT).into())
        };
        // With 32 upstreams, the map has room for the sockets of only four addresses.
        let clients = [101, 102, 103, 104, 105].map(client_to_new_address);
        let balancer = rig.start("dns", "", 32, NO_CHECKS);
        let ask_each_address = || {
            for client in &clients {
                assert_eq!(dns::ask(client, "x.test"), "a");
            }
        };
        until("the log says that the map is full", || {
            ask_each_address();
            balancer.times_logged("map of upstream sockets is full") > 0
        });
        rig.assert_uses_path(&balancer, ask_each_address);
    });
}

#[test]
fn a_listener_beyond_the_sixteenth_stays_on_sockets() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let _upstreams: [_; 1] = upstreams(rig);
        let ports = PORT..=PORT + 16;
        let more = ports.clone().skip(1).map(|port| pooled_listener("dns", format!(":{port}")));
        let config = rig.config("dns", "", 1, NO_CHECKS) + &more.collect::<String>();
        let balancer = with_capabilities("+bpf,+net_admin").start(&config);
        balancer.await_log("map for dns and ntp listeners is full");
        let status = balancer.status();
        let listeners = status["listeners"].as_array().unwrap().iter();
        assert_eq!(listeners.filter(|each| each["fast_path"]["active"] == true).count(), 16);
        for port in ports {
            let client = rig.client_to(2, (rig.client_ip(1), port).into());
            assert_eq!(dns::ask(&client, "x.test"), "a");
        }
    });
}

#[test]
fn an_upstream_behind_an_interface_that_is_not_listed_is_served_on_sockets() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let _upstreams: [_; 1] = upstreams(rig);
        let balancer =
            Balancer::start(&rig.config("dns", "", 1, "").replace(", 'upstreams']", "]"));
        let client = rig.client(2);
        balancer.await_log("the fast path is attached");
        (0..200).for_each(|_| assert_eq!(dns::ask(&client, "x.test"), "a"));
        assert_eq!(fast_path_datagrams(&balancer), 0);
    });
}

#[test]
fn it_works_after_the_switch_to_another_user() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let _upstreams: [_; 1] = upstreams(rig);
        let balancer =
            Balancer::start(&format!("user = 'nobody'\n{}", rig.config("dns", "", 1, "")));
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(dns::ask(&client, "x.test")));
        let script = format!(
            "grep -h CapPrm $(grep -l 'Name:.\\(worker-\\|fast-path\\)' /proc/{}/task/*/status)",
            balancer.process.id()
        );
        assert_eq!(shell(&script), "CapPrm:\t0000000000000000\n".repeat(3));
    });
}

#[test]
fn a_change_of_the_interfaces_needs_a_restart() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let balancer = rig.start("udp", "", 1, "");
        balancer.reload(&rig.config("udp", "", 1, "").replace(", 'upstreams']", "]"));
        assert_eq!(balancer.status()["config"]["needs_restart"], serde_json::json!(["fast_path"]));
    });
}

#[test]
fn nothing_is_forwarded_after_a_crash_and_the_host_has_not_become_a_router() {
    on_path(Path::Kernel, |rig| {
        let routing = "cat /proc/sys/net/ipv[46]/conf/all/forwarding /proc/sys/net/ipv[46]/conf/clients/forwarding";
        let before = shell(routing);
        let _upstream = crate::udp::echo(rig, 0);
        let mut balancer = rig.start("udp", "", 1, "");
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(client.ask()));
        balancer.process.signal(Signal::KILL);
        balancer.process.finish();
        client.send(b"?");
        assert_eq!(client.receive_within(std::time::Duration::from_millis(300)), None);
        assert_eq!(shell(routing), before);
    });
}
