//! Lists of listen addresses, `probe --pool`, and the configs in which `transparent` is
//! refused. What needs a network namespace is in `tests/peers/host.rs`.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    os::unix::net::UnixStream,
};

use crate::kit::*;

fn on_addresses(protocol: &str, addresses: &[SocketAddr], upstream: SocketAddr) -> String {
    let list: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    format!(
        "[[listener]]\nprotocol = '{protocol}'\nlisten = {list:?}\nupstreams = ['{upstream}']\n"
    )
}

#[test]
fn a_list_of_addresses_is_one_listener_for_tcp_and_for_udp() {
    let (tcp, udp) = (TcpUpstream::named("a"), UdpUpstream::named("b"));
    let first = free_address();
    let fronts = [first, ([127, 0, 0, 2], first.port()).into(), free_address()];
    let balancer = Balancer::start(
        &(on_addresses("tcp", &fronts, tcp.address) + &on_addresses("udp", &fronts, udp.address)),
    );
    for front in fronts {
        assert_eq!(greeting(front), "a");
        assert_eq!(UdpClient::to(front).ask(), "b");
    }
    let status = balancer.status();
    let listener = &status["listeners"][0];
    assert_eq!(listener["name"], format!("tcp-{}", first.port()));
    assert_eq!(listener["listen"], fronts.map(|front| front.to_string()).join(", "));
    assert_eq!(listener["total"], 3);
}

#[test]
fn a_reload_adds_and_removes_one_address_and_keeps_the_flows_of_the_others() {
    let upstream = UdpUpstream::mirror();
    let [kept, removed, added] = [(); 3].map(|()| free_address());
    let config = |fronts: &[SocketAddr]| {
        on_addresses("udp", fronts, upstream.address)
            + "name = 'flows'\n"
            + &on_addresses("tcp", fronts, upstream.address)
    };
    let balancer = Balancer::start(&config(&[removed, kept]));
    let client = UdpClient::to(kept);
    let flow = client.ask();

    balancer.reload(&config(&[kept, added]));
    assert_eq!(client.ask(), flow);
    assert_ne!(UdpClient::to(added).ask(), flow);
    assert!(is_refused(removed));
    assert!(!is_refused(added));
}

#[test]
fn a_list_may_mix_a_unix_socket_with_a_port_and_each_client_keeps_its_address() {
    let launch = Launch::new();
    let path = launch.directory.path().join("front.sock");
    let front = free_address();
    let _balancer = launch.start(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = ['unix:{}', '{front}']\nunix_client = 'unix'\n\
         respond = {{ body = '$client_ip $listener_port' }}",
        path.display()
    ));
    assert_eq!(get(front, "/").text(), format!("127.0.0.1 {}", front.port()));

    let mut stream = UnixStream::connect(path).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.contains("\r\n\r\nunix: "), "{response}");
}

#[test]
fn every_entry_of_a_list_is_validated() {
    for (protocol, list, cause) in [
        ("tcp", "[]", "expected at least one address"),
        ("tcp", "[':81', 'nowhere']", "expected a port or an IP address"),
        ("tcp", "[':81', '127.0.0.1:81']", "already listens on TCP :81"),
        ("tcp", "[':81', ':0']", "expected a port from 1 to 65535"),
        ("tcp", "[':81', ':82']", "is this listener itself"),
        ("udp", "[':81', 'unix:/run/a']", "cannot receive datagrams"),
    ] {
        let report = config_error(&format!(
            "[[listener]]\nprotocol = '{protocol}'\nlisten = {list}\nupstreams = ['127.0.0.1:82']"
        ));
        assert!(report.contains(cause), "{report}");
    }
}

#[test]
fn the_library_chooses_a_port_for_each_entry_that_asks_for_one() {
    let upstream = TcpUpstream::named("a");
    let config = || {
        let listener = evenkeel::Listener::tcp(["127.0.0.1:0"; 2]).upstream(upstream.address);
        evenkeel::Config::builder().listener(listener).build().unwrap()
    };
    let server = evenkeel::Server::start(config()).unwrap();
    let listen = server.status().listeners[0].listen.clone();
    let fronts: Vec<SocketAddr> = listen.split(", ").map(|text| text.parse().unwrap()).collect();
    assert_ne!(fronts[0], fronts[1]);
    assert_eq!(server.addresses(), [fronts[0]]);

    server.apply(config()).unwrap();
    assert_eq!([greeting(fronts[0]), greeting(fronts[1])], ["a", "a"]);
}

#[test]
fn a_probe_for_a_pool_succeeds_only_while_one_of_its_upstreams_is_up() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let address = upstream.address;
    let config = pooled_listener("tcp", front)
        + &pool(&[address, free_address()])
        + "health = { mandatory = true, interval = '20ms', timeout = '20s' }\n"
        + &format!("[pool.spare]\nupstreams = [{{ address = '{address}', drain = true }}]");
    let balancer = Balancer::start(&config);
    let probe = |arguments: &str| {
        let finished =
            Process::run(balancer.command(&["probe"]).args(arguments.split_whitespace()));
        (finished.status.code().unwrap(), finished.stderr)
    };
    until("it is ready", || probe("").0 == 0);
    assert_eq!(probe("--pool main"), (0, String::new()));
    assert_eq!(probe("--pool main --live").0, 2);
    for (arguments, cause) in [
        ("--pool main --pool spare", r#"the pool "spare" has no upstream that is up"#),
        ("--pool maim", r#"did you mean "main"?"#),
        ("--pool other", r#"no pool is named "other""#),
    ] {
        let (status, stderr) = probe(arguments);
        assert!(status == 1 && stderr.contains(cause), "{status} {stderr}");
    }

    drop(upstream);
    balancer.await_state(address, "down");
    assert_eq!(probe("--pool main").0, 1);
    assert_eq!(probe("").0, 0);
}

#[test]
fn transparent_is_refused_wherever_an_upstream_would_see_another_address() {
    let tcp = pooled_listener("tcp", 81);
    let upstreams = "upstreams = ['192.0.2.2:82']";
    for (listener, keys, cause) in [
        (pooled_listener("http", 81), upstreams, "share kept upstream connections"),
        (pooled_listener("dns", 81), upstreams, "share upstream sockets"),
        (pooled_listener("ntp", 81), upstreams, "share upstream sockets"),
        (pooled_listener("udp", 81) + "replies = 0", upstreams, "remove `replies = 0`"),
        (pooled_listener("tcp", "unix:/run/a"), upstreams, "have no IP address"),
        (tcp.clone(), "upstreams = ['unix:/run/a']", "an upstream that is a Unix socket"),
        (tcp, "upstreams = ['192.0.2.2:82']\nsource_address = '192.0.2.1'", "not both"),
    ] {
        let report = config_error(&format!("{listener}\n[pool.main]\ntransparent = true\n{keys}"));
        assert!(report.contains(cause), "{report}");
    }
}

#[test]
fn proxy_bind_takes_the_clients_address_only_in_the_form_that_is_honoured() {
    let stream = |directives: &str| {
        format!("stream {{ server {{ listen 81 udp; proxy_pass 192.0.2.2:82; {directives}; }} }}")
    };
    check_nginx_conf(&stream("proxy_bind $remote_addr transparent")).output();
    let in_http = "http { proxy_bind $remote_addr transparent; \
                   server { location / { proxy_pass http://192.0.2.2; } } }";
    for (config, cause) in [
        (stream("proxy_bind $remote_addr"), "exactly `$remote_addr transparent`"),
        (stream("proxy_bind $remote_addr:$remote_port transparent"), "exactly `$remote_addr"),
        (stream("proxy_bind 192.0.2.1 transparent"), "without `transparent`"),
        (stream("proxy_bind $remote_addr transparent; proxy_responses 0"), "`proxy_responses 0`"),
        (in_http.to_owned(), "share kept upstream connections"),
    ] {
        let finished = check_nginx_conf(&config);
        assert!(!finished.status.success() && finished.stderr.contains(cause), "{finished:?}");
    }
}
