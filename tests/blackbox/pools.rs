use crate::kit::*;

#[test]
fn four_in_a_row_take_turns_whichever_worker_serves_them() {
    let (a, b, http) = (HttpUpstream::named("a"), HttpUpstream::named("b"), free_address());
    let (c, d, tcp) = (TcpUpstream::named("c"), TcpUpstream::named("d"), free_address());
    let config = listener("http", http, &[a.address, b.address])
        + &listener("tcp", tcp, &[c.address, d.address]);
    let _balancer = Launch { workers: 4, ..Launch::new() }.start(&config);
    for _ in 0..5 {
        assert_eq!([(); 4].map(|()| get(http, "/").text()), ["a", "b", "a", "b"]);
        assert_eq!([(); 4].map(|()| greeting(tcp)), ["c", "d", "c", "d"]);
    }
}

#[test]
fn weights_are_honoured_smoothly_and_a_backup_waits_until_it_is_needed() {
    let [a, b, spare] = ["a", "b", "s"].map(TcpUpstream::named);
    let (front, first) = (free_address(), a.address);
    let upstreams = format!(
        "[pool.main]\nupstreams = [{{ address = '{}', weight = 3 }}, '{}', {{ address = '{}', backup = true }}]\n\
         health.interval = '50ms'",
        a.address, b.address, spare.address
    );
    let balancer = Balancer::start(&(pooled_listener("tcp", front) + &upstreams));
    let eight = || [(); 8].map(|()| greeting(front)).concat();
    assert_eq!(eight(), "aabaaaba");

    drop((a, b));
    assert_eq!(eight(), "ssssssss");

    balancer.await_state(first, "down");
    let _a = TcpUpstream::named_at(first, "a");
    balancer.await_state(first, "up");
    assert_eq!(eight(), "aaaaaaaa");
}

#[test]
fn a_failed_connect_moves_on_unseen_even_with_a_body_to_send() {
    let (hole, refusing, mirror, named) =
        (BlackHole::new(), free_address(), HttpUpstream::mirror(), TcpUpstream::named("c"));
    for (protocol, good) in [("http", mirror.address), ("tcp", named.address)] {
        let front = free_address();
        let config = pooled_listener(protocol, front)
            + "connect_timeout = '500ms'"
            + &pool(&[refusing, hole.address, good])
            + "health.check = 'none'\npassive.failures = 0";
        let balancer = Balancer::start(&config);
        for _ in 0..3 {
            if protocol == "tcp" {
                assert_eq!(greeting(front), "c");
            } else {
                let post = "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nbody";
                assert_eq!(HttpClient::connect(front).request(post).mirrored().body, b"body");
            }
        }
        for failing in [refusing, hole.address] {
            assert!(
                balancer.metric(&format!(
                    r#"evenkeel_upstream_failures_total{{upstream="{failing}"}}"#
                )) > 0
            );
            assert_eq!(balancer.upstream(failing)["state"], "up");
        }
    }
}

#[test]
fn a_host_name_stands_for_its_addresses() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let upstreams = format!("[pool.main]\nupstreams = ['LocalHost:{}']", upstream.address.port());
    let balancer = Balancer::start(&(pooled_listener("tcp", front) + &upstreams));
    balancer.await_state(upstream.address, "up");
    assert_eq!([(); 4].map(|()| greeting(front)), ["a"; 4]);
    assert_eq!(balancer.upstream(upstream.address)["host"], "localhost");
}
