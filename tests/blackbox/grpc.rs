//! What gRPC needs of HTTP/2.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::SeqCst},
};

use h2::Reason;

use crate::{
    http2::in_front_of_http2,
    kit::{
        http2::{Client, Settings, Upstream, Whole, fields, head, next, reply, request, run},
        *,
    },
};

fn call(method: &str) -> http::request::Builder {
    request("POST", method).header("content-type", "application/grpc").header("te", "trailers")
}

#[test]
fn every_way_in_which_a_call_ends_looks_as_it_does_without_the_balancer() {
    let upstream = Upstream::scripted(async |request, mut reply| {
        assert_eq!(request.headers()["te"], "trailers");
        let request = Whole::read(request.into_parts()).await?;
        match request.head.uri.path() {
            "/error" => {
                let mut head = head(200);
                *head.headers_mut() = fields("grpc-status", "5");
                reply.send_response(head, true).map(drop)
            }
            "/empty" => {
                reply.send_response(head(200), false)?.send_trailers(fields("grpc-status", "0"))
            }
            _ => {
                let mut stream = reply.send_response(head(200), false)?;
                stream.send_data(request.body.into(), false)?;
                stream.send_trailers(fields("grpc-status", "9"))
            }
        }
    });
    let (_balancer, front) = in_front_of_http2(&[upstream.address], "");
    let outcome = async |address, method| {
        let client = Client::connect(address).await;
        let (response, mut stream) = client.open(call(method));
        stream.send_data("message".into(), true).unwrap();
        let (head, body) = response.await.unwrap().into_parts();
        // An error is a head that ends the stream. A frame after it would be a fault to the client.
        let is_head_alone = body.is_end_stream();
        let whole = Whole::read((head.headers.get("grpc-status").cloned(), body)).await.unwrap();
        (is_head_alone, whole.head, whole.body, whole.trailers)
    };
    run(async {
        for method in ["/unary", "/error", "/empty"] {
            let through = outcome(front, method).await;
            assert_eq!(through.0, method == "/error");
            assert_eq!(through, outcome(upstream.address, method).await);
        }
    });
}

#[test]
fn a_two_way_stream_holds_no_message_back_and_outlasts_the_timeouts_while_it_moves() {
    let upstream = Upstream::echo();
    let (_balancer, front) = in_front_of_http2(&[upstream.address], "idle_timeout = '2s'");
    run(async {
        let client = Client::connect(front).await;
        let (response, mut stream) = client.open(call("/chat"));
        let mut answers = response.await.unwrap().into_body();
        for number in 0..30 {
            let_pass(100);
            stream.send_data(number.to_string().into(), false).unwrap();
            assert_eq!(next(&mut answers).await.unwrap().unwrap(), number.to_string());
        }
        stream.send_data("".into(), true).unwrap();
        assert_eq!(
            Whole::read(((), answers)).await.unwrap().trailers,
            Some(fields("grpc-status", "0"))
        );
    });
}

#[test]
fn the_calls_of_one_connection_are_balanced_one_by_one() {
    let upstreams = ["a", "b"].map(Upstream::named);
    let (_balancer, front) =
        in_front_of_http2(&upstreams.each_ref().map(|upstream| upstream.address), "");
    run(async {
        let client = Client::connect(front).await;
        for expected in ["a", "b", "a", "b"] {
            assert_eq!(client.send(call("/who"), "?").await.unwrap().text(), expected);
        }
    });
    assert_eq!(upstreams.map(|upstream| upstream.connections()), [1, 1]);
}

#[test]
fn an_upstream_that_keeps_going_away_costs_no_call_and_sees_none_twice() {
    let (upstream, seen) = Upstream::recording(Settings::default());
    let (balancer, front) = in_front_of_http2(&[upstream.address], "");
    run(async {
        let client = Client::connect(front).await;
        for round in 0..30 {
            let calls: Vec<_> = (0..20)
                .map(|_| client.open(call("/pay")))
                .map(|(response, mut stream)| {
                    stream.send_data("coin".into(), true).map(|()| response).unwrap()
                })
                .collect();
            for (number, response) in calls.into_iter().enumerate() {
                if number == round % 20 {
                    upstream.go_away();
                }
                assert_eq!(reply(response).await.unwrap().text(), "coin");
            }
        }
    });
    assert_eq!(
        (seen.lock().unwrap().len(), balancer.metric("evenkeel_upstream_failures_total")),
        (600, 0)
    );
    assert!(upstream.connections() > 10);
}

#[test]
fn a_refused_stream_goes_elsewhere_whatever_its_method_but_a_reset_one_does_not() {
    for (reason, expected) in
        [(Reason::REFUSED_STREAM, "coin"), (Reason::INTERNAL_ERROR, "502 Bad Gateway\n")]
    {
        let resetting = Upstream::scripted(move |request, mut reply| async move {
            let mut body = request.into_body();
            next(&mut body).await;
            reply.send_reset(reason);
            Ok(())
        });
        let (other, _) = Upstream::recording(Settings::default());
        let (_balancer, front) = in_front_of_http2(&[resetting.address, other.address], "");
        let got = run(async { Client::connect(front).await.send(call("/pay"), "coin").await });
        assert_eq!(got.unwrap().text(), expected);
    }
}

#[test]
fn the_grpc_check_follows_what_the_health_service_says() {
    let status = Arc::new(AtomicU8::new(1));
    let said = status.clone();
    let upstream = Upstream::scripted(move |request, mut reply| {
        let status = said.load(SeqCst);
        async move {
            let request = Whole::read(request.into_parts()).await?;
            assert_eq!(
                (request.head.uri.path(), &request.body[..]),
                ("/grpc.health.v1.Health/Check", &b"\0\0\0\0\x06\x0a\x04shop"[..])
            );
            let mut stream = reply.send_response(head(200), false)?;
            stream.send_data(vec![0, 0, 0, 0, 2, 8, status].into(), false)?;
            stream.send_trailers(fields("grpc-status", if status == 0 { "12" } else { "0" }))
        }
    });
    let health =
        "health = { check = 'grpc', service = 'shop', interval = '20ms', timeout = '20s' }";
    let balancer = Balancer::start(
        &(pool(&[upstream.address]) + health + &pooled_listener("http", free_address())),
    );
    for (code, reason) in
        [(2, "the server says NOT_SERVING"), (0, "the server has no health service")]
    {
        status.store(code, SeqCst);
        assert_eq!(
            balancer.await_state(upstream.address, "down"),
            format!("grpc check failed: {reason}")
        );
        status.store(1, SeqCst);
        balancer.await_state(upstream.address, "up");
    }
}
