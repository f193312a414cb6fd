//! The handshake: TLS for each site, address validation and early data.

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};

use super::{
    Edge,
    client::{Client, Connector, reply, request},
    eventually,
};
use crate::kit::{http2::run, *};

const RETRIES: &str = "evenkeel_listener_quic_retries_total";

#[test]
fn the_server_name_chooses_the_sites_certificate_and_its_rules_for_clients() {
    let authority = tls::Authority::new();
    let front = free_address();
    let launch = authority.launch();
    authority.issue("staff.test").write(launch.directory.path(), "staff");
    authority.issue("any.test").write(launch.directory.path(), "any");
    for extension in ["crt", "key"] {
        let path = |stem| launch.directory.path().join(format!("{stem}.{extension}"));
        std::fs::rename(path("any"), path("any.test")).unwrap();
    }
    let _balancer = launch.start(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nhttp3 = true\ntls.reject_handshake = true\n\
         [[listener.site]]\nhost = 'localhost'\nrespond.body = '$tls_version $tls_alpn'\n{}\
         [[listener.site]]\nhost = 'staff.test'\nrespond.body = '$tls_client_verify'\n\
         tls = {{ cert = 'staff.crt', key = 'staff.key', client_ca = 'ca.crt' }}\n\
         [[listener.site]]\nhost = 'any.test'\nrespond.body = 'any'\n\
         tls.dynamic_certificates = [{{ cert = '$tls_server_name.crt', key = '$tls_server_name.key' }}]",
        tls::KEYS
    ));
    let named = |server_name, client| Connector { server_name, ..Connector::new(client) };
    let to = |host: &str| http::Request::get(format!("https://{host}/"));
    run(async {
        let public = named("localhost", authority.client()).connect(front).await.unwrap();
        assert_eq!(public.get("/").await.text(), "TLSv1.3 h3");
        assert_eq!(public.send(to("staff.test"), b"").await.head.status, 421);

        let member = authority.client_with(rustls::ALL_VERSIONS, Some(&authority.issue("ada")));
        let member = named("staff.test", member).connect(front).await.unwrap();
        assert_eq!(member.send(to("staff.test"), b"").await.text(), "SUCCESS");
        let stranger = named("staff.test", authority.client()).raw(front).await;
        assert!(stranger.closed().await.to_string().contains("no certificates"));

        let any = named("any.test", authority.client()).connect(front).await.unwrap();
        assert_eq!(any.send(to("any.test"), b"").await.text(), "any");
        let unknown = named("other.test", authority.client()).connect(front).await.err().unwrap();
        assert!(unknown.to_string().contains("error 112"), "{unknown}");
    });
}

#[test]
fn always_retry_costs_a_client_one_retry_and_its_next_connection_none() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3.always_retry = true");
    run(async {
        let connector = edge.connector();
        let first = connector.connect(edge.front).await.unwrap();
        assert_eq!(first.get("/").await.text(), "a");
        eventually("the client has a token", || first.quic.stats().frame_rx.new_token > 0).await;
        let retries = edge.balancer.metric(RETRIES);
        assert!(retries > 0);
        assert_eq!(connector.connect(edge.front).await.unwrap().get("/").await.text(), "a");
        assert_eq!(edge.balancer.metric(RETRIES), retries);
    });
}

#[test]
fn handshakes_that_never_validate_their_address_are_bounded_and_use_up_no_limit() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::with_workers(1, upstream.address, "http3 = true\nmax_connections = 1");
    let deaf = Relay::new(edge.front, |direction| direction == Direction::ToClient);
    run(async {
        let connector = edge.connector();
        let (endpoint, _first) = connector.begin(deaf.address);
        let begin = |_| endpoint.connect_with(connector.config.clone(), deaf.address, "localhost");
        let _others: Vec<_> = (0..110).map(begin).collect();
        eventually("a client is told to retry", || edge.balancer.metric(RETRIES) > 0).await;
        assert_eq!(edge.open_connections(), 100);
        assert_eq!(edge.connect().await.get("/").await.text(), "a");
    });
}

#[test]
fn failed_handshakes_from_unvalidated_addresses_lead_to_a_retry_too() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::with_workers(1, upstream.address, "http3 = true\nheader_timeout = '1ms'");
    let deaf = Relay::new(edge.front, |direction| direction == Direction::ToClient);
    run(async {
        let connector = edge.connector();
        let (endpoint, _first) = connector.begin(deaf.address);
        let begin = |_| endpoint.connect_with(connector.config.clone(), deaf.address, "localhost");
        let mut attempts = Vec::new();
        // Each batch has timed out before the next begins.
        while edge.balancer.metric(RETRIES) == 0 {
            assert!(attempts.len() < 2000, "no client has been told to retry");
            let lost = deaf.lost();
            attempts.extend((0..40).map(begin));
            eventually("the server has answered", || deaf.lost() >= lost + 40).await;
            eventually("the handshakes have failed", || edge.open_connections() == 0).await;
        }
    });
}

#[test]
fn a_session_is_resumed_without_early_data_by_default() {
    let edge = Edge::start(
        free_address(),
        "http3 = true\n[[listener.route]]\npath = '/'\nrespond.body = '$tls_resumed'",
    );
    run(async {
        let connector = edge.connector();
        assert_eq!(connector.connect(edge.front).await.unwrap().get("/").await.text(), "0");
        let (endpoint, connecting) = connector.begin(edge.front);
        let connecting = connecting.into_0rtt().err().unwrap();
        let client = Client::over(endpoint, connecting.await.unwrap()).await;
        assert_eq!(client.get("/").await.text(), "1");
    });
}

#[test]
fn only_a_safe_request_from_a_validated_address_is_forwarded_as_early_data() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let upstream = HttpUpstream::scripted(move |request| {
        let marks = ["early-data", "x-early"].map(|name| request.header(name).unwrap_or("-"));
        record.lock().unwrap().push(format!("{} {}", request.second_word(), marks.concat()));
        response(200, "a")
    });
    let keys = "http3.early_data = true\nrequest_headers.set.x-early = '$early_data'";
    let edge = Edge::start(upstream.address, keys);
    // While the client hears nothing, the handshake cannot complete.
    let (relay, is_deaf) = Relay::switched(edge.front, Direction::ToClient);
    run(async {
        let mut connector = edge.connector();
        let first = connector.connect(relay.address).await.unwrap();
        first.get("/first").await;
        eventually("the client has a token", || first.quic.stats().frame_rx.new_token > 0).await;

        for has_token in [true, false] {
            if !has_token {
                connector.config.token_store(Arc::new(quinn::NoneTokenStore));
            }
            is_deaf.store(true, SeqCst);
            let (endpoint, connecting) = connector.begin(relay.address);
            let client = Client::over(endpoint, connecting.into_0rtt().unwrap().0).await;
            let post = client.ask(request("POST", "/post"), b"x").await;
            let get = client.ask(request("GET", "/get"), b"").await;
            let lost = relay.lost();
            eventually("the server has answered", || relay.lost() > lost).await;
            if has_token {
                eventually("the GET is forwarded", || seen.lock().unwrap().len() > 1).await;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            is_deaf.store(false, SeqCst);
            for stream in [get, post] {
                assert_eq!(reply(stream).await.unwrap().text(), "a");
            }
        }
    });
    let mut seen = seen.lock().unwrap();
    seen[3..].sort();
    assert_eq!(*seen, ["/first --", "/get 11", "/post --", "/get --", "/post --"]);
}

#[test]
fn early_data_is_refused_after_a_reload_has_lowered_a_limit_that_the_client_remembers() {
    let upstream = HttpUpstream::named("a");
    let mut keys = "http3.early_data = true\n".to_owned();
    let edge = Edge::start(upstream.address, &keys);
    run(async {
        for (change, is_accepted) in [
            ("gzip = true\n", true),
            ("max_header_size = '4KiB'\n", false),
            ("max_streams = 7\n", false),
        ] {
            let connector = edge.connector();
            let first = connector.connect(edge.front).await.unwrap();
            first.get("/").await;
            keys += change;
            edge.balancer.reload(&super::config(edge.front, upstream.address, &keys));
            let (_endpoint, connecting) = connector.begin(edge.front);
            let (quic, accepted) = connecting.into_0rtt().unwrap();
            assert_eq!(accepted.await, is_accepted, "{change}");
            assert_eq!(quic.close_reason(), None, "{change}");
        }
    });
}
