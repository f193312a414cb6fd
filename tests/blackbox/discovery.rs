//! Upstreams by name. Only a scripted name server is ever asked.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufReader, Write},
    net::{IpAddr, SocketAddr},
};

use crate::kit::{dns::Mood, *};

fn ip(host: u8) -> IpAddr {
    [127, 0, 0, host].into()
}

fn by_name(protocol: &str, front: SocketAddr, upstream: &str) -> String {
    format!(
        "\n[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\nupstreams = ['{upstream}']\n"
    )
}

fn web_at(address: SocketAddr, name: &'static str) -> TcpUpstream {
    TcpUpstream::scripted_at(address, move |stream| {
        let mut reader = BufReader::new(&stream);
        loop {
            Message::read(&mut reader)?;
            (&stream).write_all(&response(200, name))?;
        }
    })
}

#[test]
fn a_name_is_followed_from_missing_through_a_move_to_silence_and_until_it_is_gone() {
    let (names, port, other, [front, beside]) = (
        NameServer::new(),
        free_port(),
        TcpUpstream::named("other"),
        [(); 2].map(|()| free_address()),
    );
    let _upstreams = [(2, "a"), (3, "b")].map(|(host, name)| web_at((ip(host), port).into(), name));
    let name = format!("app.test:{port}");
    let balancer = Balancer::start(
        &(names.config()
            + &by_name("http", front, &name)
            + &listener("tcp", beside, &[other.address])),
    );
    let mut client = HttpClient::connect(front);
    assert_eq!((greeting(beside).as_str(), client.get("/").status()), ("other", 502));
    until("the reason is known", || {
        balancer.upstream(&name)["reason"]
            .as_str()
            .unwrap()
            .starts_with("the name does not resolve")
    });

    names.point("app.test", &[ip(2)]);
    until("a is used", || client.get("/").text() == "a");
    names.point("app.test", &[ip(3)]);
    until("b is used", || {
        let response = client.get("/");
        assert_eq!(response.status(), 200);
        response.text() == "b"
    });
    balancer.await_log(r#"added="127.0.0.3" removed="127.0.0.2""#);
    for mood in [Mood::Failing(dns::SERVFAIL), Mood::Silent] {
        names.set(mood);
        names.await_more_questions(3);
        assert_eq!([client.get("/").text(), get(front, "/").text()], ["b", "b"]);
    }
    assert_eq!(balancer.times_logged_at_least_once("its last addresses stay"), 1);

    names.point("app.test", &[]);
    names.set(Mood::Answering);
    until("it is gone", || client.get("/").status() == 502);
    assert_eq!(balancer.generation(), 1);
}

#[test]
fn a_short_name_is_found_by_the_search_domains_and_each_of_its_addresses_is_an_upstream() {
    let (names, port, front, launch) =
        (NameServer::new(), free_port(), free_address(), Launch::new());
    let _upstreams = [(2, "a"), (3, "b")]
        .map(|(host, name)| TcpUpstream::named_at((ip(host), port).into(), name));
    names.point("app.svc.cluster.test", &[ip(2), ip(3)]);
    names.set_ttl(3600);
    fs::write(
        launch.directory.path().join("resolv.conf"),
        "search shop.svc.cluster.test svc.cluster.test\noptions ndots:5\n",
    )
    .unwrap();
    let resolver = names.config().replacen("'/dev/null'", "'resolv.conf'", 1);
    let balancer = launch.start(&(resolver + &by_name("tcp", front, &format!("app:{port}"))));
    balancer.await_state((ip(3), port).into(), "up");
    assert_eq!(
        BTreeSet::from([greeting(front), greeting(front)]),
        BTreeSet::from(["a".into(), "b".into()])
    );
    // The TTL is far from over.
    let_pass(1500);
    let mut asked = names.asked();
    asked.dedup();
    assert_eq!(asked, ["app.shop.svc.cluster.test", "app.svc.cluster.test"]);
}

#[test]
fn the_hosts_file_comes_first_and_is_read_again() {
    let (names, upstream, front, launch) =
        (NameServer::new(), TcpUpstream::named("a"), free_address(), Launch::new());
    let hosts = launch.directory.path().join("hosts");
    fs::write(&hosts, "127.0.0.1 early.test").unwrap();
    let [early, late] =
        ["early", "late"].map(|name| format!("{name}.test:{}", upstream.address.port()));
    let resolver = names.config().replace("hosts = '/dev/null'", "hosts = 'hosts'");
    let _balancer = launch.start(
        &(resolver + &by_name("tcp", free_address(), &early) + &by_name("tcp", front, &late)),
    );
    assert_eq!(greeting(front), "");
    fs::write(&hosts, "127.0.0.1 early.test late.test").unwrap();
    until("the name is served", || greeting(front) == "a");
    assert!(!names.asked().contains(&"early.test".to_owned()));
}

#[test]
fn srv_records_give_ports_weights_and_priorities() {
    let (names, [a, b, spare], front) =
        (NameServer::new(), ["a", "b", "s"].map(TcpUpstream::named), free_address());
    names.point("pod.test", &[ip(1)]);
    let record = |priority, weight, upstream: &TcpUpstream| {
        (priority, weight, upstream.address.port(), "pod.test")
    };
    names.serve(
        "_app._tcp.svc.test",
        &[
            record(20, 0, &spare),
            record(10, 30, &a),
            record(10, 10, &b),
            (10, 5, 80, "missing.test"),
        ],
    );
    let balancer = Balancer::start(
        &(names.config() + "search = ['test']" + &by_name("tcp", front, "srv:_app._tcp.svc")),
    );
    balancer.await_state(spare.address, "up");
    let eight = || {
        let mut names = [(); 8].map(|()| greeting(front));
        names.sort();
        names.concat()
    };
    assert_eq!(eight(), "aaaaaabb");
    assert_eq!(
        (&balancer.upstream(spare.address)["priority"], &balancer.upstream(spare.address)["host"]),
        (&20.into(), &"pod.test".into())
    );
    drop((a, b));
    assert_eq!(eight(), "ssssssss");
}

#[test]
fn a_server_that_never_answers_for_ipv6_or_at_all_holds_nothing_up() {
    let ([names, mute], upstream, front) =
        ([(); 2].map(|()| NameServer::new()), TcpUpstream::named("a"), free_address());
    names.point("app.test", &[ip(1)]);
    names.ignore_ipv6();
    mute.set(Mood::Silent);
    let listener = by_name("tcp", front, &format!("app.test:{}", upstream.address.port()));
    let balancer = Balancer::start(&(mute.config() + &listener));
    assert_eq!(greeting(front), "");
    balancer
        .reload(&(mute.config().replace("']", &format!("', '{}']", names.address)) + &listener));
    until("the second server is heard", || greeting(front) == "a");
}

#[test]
fn a_server_is_asked_only_once_the_one_before_it_answers_with_an_error() {
    let ([first, second], port, front) =
        ([(); 2].map(|()| NameServer::new()), free_port(), free_address());
    let _upstreams = [(2, "a"), (3, "b")]
        .map(|(host, name)| TcpUpstream::named_at((ip(host), port).into(), name));
    first.point("app.test", &[ip(2)]);
    second.point("app.test", &[ip(3)]);
    let servers = first.config().replace("']", &format!("', '{}']", second.address));
    let _balancer =
        Balancer::start(&(servers + &by_name("tcp", front, &format!("app.test:{port}"))));
    until("the first server is heard", || greeting(front) == "a");
    assert_eq!(second.asked(), [""; 0]);
    first.set(Mood::Failing(dns::REFUSED));
    until("the second server is heard", || greeting(front) == "b");
}

#[test]
fn what_is_said_of_the_domain_that_a_name_was_found_in_outweighs_the_other_domains() {
    let (names, port, front) = (NameServer::new(), free_port(), free_address());
    let _upstreams = [(2, "ours"), (3, "theirs")]
        .map(|(host, name)| TcpUpstream::named_at((ip(host), port).into(), name));
    names.point("app.ours.test", &[ip(2)]);
    names.point("app.theirs.test", &[ip(3)]);
    names.ignore_ipv6();
    let search = "search = ['none.test', 'ours.test', 'theirs.test']";
    let balancer = Balancer::start(
        &(names.config() + search + &by_name("tcp", front, &format!("app:{port}"))),
    );
    until("the name is found", || greeting(front) == "ours");

    names.fail_for("app.ours.test");
    balancer.await_log("its last addresses stay");
    assert_eq!(greeting(front), "ours");

    names.point("app.ours.test", &[]);
    names.fail_for("app.theirs.test");
    until("it is gone", || greeting(front).is_empty());
}

#[test]
fn an_address_that_is_spelt_out_outranks_a_name_and_the_listeners_own_is_left_out() {
    let (names, front) = (NameServer::new(), free_address());
    names.point("app.test", &[front.ip(), ip(202), ip(203)]);
    let [spelt, found] = [202, 203].map(|host| SocketAddr::from((ip(host), front.port())));
    let upstreams = format!(
        "[pool.main]\nupstreams = ['app.test:{}', {{ address = '{spelt}', weight = 7 }}]",
        front.port()
    );
    let balancer = Balancer::start(&(names.config() + &pooled_listener("tcp", front) + &upstreams));
    until("the name is found", || balancer.upstream(found)["weight"] == 1);
    assert_eq!(balancer.upstream(spelt)["weight"], 7);
    assert!(balancer.upstream(front).is_null());
}
