//! Which pool a request or a TLS connection goes to.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr},
};

use crate::kit::*;

/// A listener with `keys` and no pool of its own, and a pool for each upstream, named `a`, `b` and so on.
fn routed(protocol: &str, front: SocketAddr, keys: &str, upstreams: &[SocketAddr]) -> String {
    let pools = ('a'..)
        .zip(upstreams)
        .map(|(name, address)| format!("pool.{name}.upstreams = ['{address}']\n"));
    format!(
        "{}[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\n{keys}\n",
        pools.collect::<Vec<_>>().concat()
    )
}

#[test]
fn the_most_specific_route_wins_in_every_version_and_a_stray_request_gets_404() {
    let (upstreams, front) = (["a", "b", "c"].map(HttpUpstream::named), free_address());
    let keys = "route = [{ path = '/v1/', pool = 'a' }, { host = '*.example.com', pool = 'b' }, { host = 'api.example.com', path = '/v1', pool = 'c' }]";
    let _balancer = Balancer::start(&routed(
        "http",
        front,
        keys,
        &upstreams.each_ref().map(|upstream| upstream.address),
    ));
    for (host, path, expected) in [
        ("other", "/v1/x", "a"),
        ("other", "/%76%31?q", "a"),
        ("www.example.com", "/v1/x", "b"),
        ("api.example.com", "/v10", "b"),
        ("API.example.com.:8080", "//v1%2Fx", "c"),
        ("other", "/v10", "404 Not Found\n"),
    ] {
        let mut client = HttpClient::connect(front);
        assert_eq!(
            client.request(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n")).text(),
            expected
        );
        assert_eq!(
            client.request(format!("GET http://{host}{path} HTTP/1.1\r\nHost: x\r\n\r\n")).text(),
            expected
        );
        let request = http::Request::get(format!("http://{host}{path}"));
        let reply = http2::run(async {
            http2::reply(http2::Client::connect(front).await.ask(request)).await
        });
        assert_eq!(reply.unwrap().text(), expected);
    }
}

#[test]
fn dot_segments_get_400_unless_they_are_to_be_resolved_and_the_original_bytes_go_on() {
    let (public, private, front) =
        (HttpUpstream::named("public"), HttpUpstream::mirror(), free_address());
    let config = |keys| {
        let keys = format!("{keys}\npool = 'a'\nroute = [{{ path = '/private', pool = 'b' }}]");
        routed("http", front, &keys, &[public.address, private.address])
    };
    let balancer = Balancer::start(&config(""));
    let paths = ["/x/../private", "/x/%2e%2E/private", "/x%2f..%2fprivate", "/./private"];
    for path in paths.into_iter().chain(["/x/..;/private", "/x\\..\\private"]) {
        assert_eq!(get(front, path).status(), 400, "{path}");
    }
    assert_eq!(
        (public.requests(), private.requests(), get(front, "/x?a=/../b").status()),
        (0, 0, 200)
    );

    balancer.reload(&config("dot_segments = 'resolve'"));
    for path in paths {
        assert_eq!(get(front, path).mirrored().second_word(), path);
    }
    assert_eq!(
        (get(front, "/private/..").text().as_str(), get(front, "/..").status()),
        ("public", 400)
    );
}

#[test]
fn any_of_ten_thousand_routes_is_found() {
    let (upstreams, front) = (["a", "b"].map(HttpUpstream::named), free_address());
    let route = |n: usize| {
        format!(
            "[[listener.route]]\nhost = 'h{}'\npath = '/p{n}'\npool = '{}'\n",
            n % 100,
            ["a", "b"][n % 2]
        )
    };
    let routes = (0..10_000).map(route).collect::<Vec<_>>().concat();
    let _balancer = Balancer::start(&routed(
        "http",
        front,
        &routes,
        &upstreams.each_ref().map(|upstream| upstream.address),
    ));
    let mut client = HttpClient::connect(front);
    for n in (0..10_000).step_by(99) {
        assert_eq!(
            client.request(format!("GET /p{n}/x HTTP/1.1\r\nHost: h{}\r\n\r\n", n % 100)).text(),
            ["a", "b"][n % 2]
        );
    }
}

/// A real hello of over 2 KiB.
fn hello(name: &str, alpn: &str) -> Vec<u8> {
    let (padding, mut bytes) = ("x".repeat(250), Vec::new());
    let client = tls::Authority::new().client().offering(&[&padding, &padding, &padding, alpn]);
    client.begin(name).write_tls(&mut bytes).unwrap();
    assert!(bytes.len() > 2048);
    bytes
}

/// The upstream that gets `writes`, which has to get every byte of them.
fn passed_through(front: SocketAddr, writes: &[&[u8]]) -> String {
    let (mut stream, mut echo) = (connect(front), Vec::new());
    for (index, bytes) in writes.iter().enumerate() {
        let_pass(if index == 0 { 0 } else { 100 });
        stream.write_all(bytes).unwrap();
    }
    let name = read_line(&stream);
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut echo).unwrap();
    assert!(echo == writes.concat());
    name
}

#[test]
fn a_hello_is_routed_by_name_or_alpn_in_however_many_writes_or_records_it_comes() {
    let (upstreams, front) = (["a", "b", "c"].map(TcpUpstream::named), free_address());
    let keys = "pool = 'a'\nroute = [{ host = '*.db.test', pool = 'b' }, { alpn = 'acme-tls/1', pool = 'c' }]";
    let _balancer = Balancer::start(&routed(
        "tcp",
        front,
        keys,
        &upstreams.each_ref().map(|upstream| upstream.address),
    ));
    for (name, alpn, expected) in
        [("x.db.test", "acme-tls/1", "b"), ("web.test", "acme-tls/1", "c"), ("web.test", "h2", "a")]
    {
        let hello = hello(name, alpn);
        let record = |part: &[u8]| {
            [&hello[..3], &u16::try_from(part.len()).unwrap().to_be_bytes(), part].concat()
        };
        let records = [record(&hello[5..40]), record(&hello[40..])];
        for writes in [
            &[&hello[..]][..],
            &[&hello[..3], &hello[3..1400], &hello[1400..]],
            &[&records[0], &records[1]],
        ] {
            assert_eq!(passed_through(front, writes), expected);
        }
    }
    assert_eq!(passed_through(front, &[b"not TLS"]), "a");
}

#[test]
fn a_connection_with_no_route_or_half_a_hello_is_closed_and_counted() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let balancer = Balancer::start(&routed(
        "tcp",
        front,
        "header_timeout = '2s'\nroute = [{ host = 'a.test', pool = 'a' }]",
        &[upstream.address],
    ));
    for (bytes, reason) in
        [(&hello("b.test", "h2")[..], "no_route"), (&hello("a.test", "h2")[..99], "handshake")]
    {
        let mut stream = connect(front);
        stream.write_all(bytes).unwrap();
        assert_eq!(
            (stream.read(&mut [0]).unwrap_or(0), balancer.drops(reason)),
            (0, 1),
            "{reason}"
        );
    }
    assert_eq!(balancer.metric("evenkeel_upstream_picks_total"), 0);
}

#[test]
fn a_listener_that_ends_tls_routes_by_what_was_agreed() {
    let (upstreams, front, authority) =
        (["a", "b", "c"].map(TcpUpstream::named), free_address(), tls::Authority::new());
    let keys = format!(
        "{}tls.alpn = ['x', 'y']\npool = 'a'\nroute = [{{ host = 'localhost', pool = 'b' }}, {{ alpn = 'y', pool = 'c' }}]",
        tls::KEYS
    );
    let _balancer = authority.launch().start(&routed(
        "tcp",
        front,
        &keys,
        &upstreams.each_ref().map(|upstream| upstream.address),
    ));
    for (name, alpn, expected) in [
        ("127.0.0.1", &["y", "x"][..], b"a"),
        ("localhost", &["y"], b"b"),
        ("127.0.0.1", &["y"], b"c"),
    ] {
        let mut greeting = [0];
        authority
            .client()
            .offering(alpn)
            .connect(front, name)
            .unwrap()
            .read_exact(&mut greeting)
            .unwrap();
        assert_eq!(&greeting, expected);
    }
}
