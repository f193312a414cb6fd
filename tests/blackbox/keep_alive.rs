//! When a connection to an upstream is used again, and when it is closed.

use std::{
    io::{BufReader, Write},
    net::SocketAddr,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{
    kit::{
        http2::{Client, reply, request, run},
        *,
    },
    nginx_upstreams::start_nginx,
};

/// Answers each request with the number of its connection. Connections that carry no request are not counted.
struct Numbering {
    address: SocketAddr,
    open: Arc<AtomicUsize>,
    _server: TcpUpstream,
}

impl Numbering {
    /// Each response has the lines in `headers`. Requests for `/together` are held until there are `crowd` of them.
    fn new(headers: &'static str, crowd: usize) -> Self {
        let open = Arc::new(AtomicUsize::new(0));
        let counted = open.clone();
        let total = AtomicUsize::new(0);
        let all_are_in = Barrier::new(crowd);
        let server = TcpUpstream::scripted(move |stream| {
            let mut reader = BufReader::new(&stream);
            let mut next = Ok(Message::read(&mut reader)?);
            let number = (total.fetch_add(1, SeqCst) + 1).to_string();
            counted.fetch_add(1, SeqCst);
            while let Ok(request) = next {
                if request.second_word() == "/together" {
                    all_are_in.wait();
                }
                let length = number.len();
                let answer =
                    format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: {length}\r\n\r\n{number}");
                next = (&stream)
                    .write_all(answer.as_bytes())
                    .and_then(|()| Message::read(&mut reader));
            }
            counted.fetch_sub(1, SeqCst);
            Ok(())
        });
        Self { address: server.address, open, _server: server }
    }

    #[track_caller]
    fn await_open(&self, count: usize) {
        until(&format!("{count} connections are open"), || self.open.load(SeqCst) == count);
    }
}

fn start(upstream: &Numbering, pool_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let config = pool(&[upstream.address]) + pool_keys + &pooled_listener("http", front);
    (Launch { workers: 1, ..Launch::new() }.start(&config), front)
}

fn start_with_upstream_block(upstream: &Numbering, directives: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let balancer = start_nginx(&format!(
        "upstream app {{ server {}; {directives} }}
         server {{ listen {front}; http2 on; location / {{ proxy_pass http://app; }} }}",
        upstream.address
    ));
    (balancer, front)
}

/// Runs `test` on the TOML `pool_keys`, and on the `directives` that mean the same in an `upstream` block.
fn in_both_forms(pool_keys: &str, directives: &str, test: impl Fn(&Numbering, SocketAddr)) {
    let upstream = Numbering::new("", 4);
    let (_balancer, front) = start(&upstream, pool_keys);
    test(&upstream, front);
    let upstream = Numbering::new("", 4);
    let (_balancer, front) = start_with_upstream_block(&upstream, directives);
    test(&upstream, front);
}

fn post(front: SocketAddr) -> String {
    ask(front, "POST /", "Content-Length: 0\r\n").text()
}

/// Sends `count` requests at once on one connection, and gives their statuses.
async fn burst(client: &Client, count: usize) -> Vec<u16> {
    let responses: Vec<_> = (0..count).map(|_| client.ask(request("GET", "/together"))).collect();
    let mut statuses = Vec::new();
    for response in responses {
        statuses.push(reply(response).await.unwrap().head.status.as_u16());
    }
    statuses
}

#[test]
fn a_connection_carries_no_more_than_its_number_of_requests() {
    in_both_forms("keep_alive.max_requests = 2", "keepalive_requests 2;", |_, front| {
        assert_eq!([(); 5].map(|()| get(front, "/").text()), ["1", "1", "2", "2", "3"]);
    });
}

#[test]
fn an_idle_connection_is_closed_after_its_timeout() {
    in_both_forms(
        "keep_alive.idle_timeout = '100ms'",
        "keepalive_timeout 100ms;",
        |upstream, front| {
            assert_eq!(get(front, "/").text(), "1");
            upstream.await_open(0);
            assert_eq!(get(front, "/").text(), "2");
        },
    );
}

#[test]
fn a_busy_connection_is_replaced_at_its_age() {
    in_both_forms("keep_alive.max_age = '200ms'", "keepalive_time 200ms;", |_, front| {
        let mut client = HttpClient::connect(front);
        until("another connection is used", || client.get("/").text() != "1");
    });
}

#[test]
fn the_command_line_gives_an_age_to_the_pools_that_have_none() {
    let upstream = Numbering::new("", 1);
    for (flag, config) in [("200ms", None), ("1h", Some("keep_alive.max_age = '200ms'"))] {
        let (front, mut launch) = (free_address(), Launch::new());
        launch.command.args(["--keep-alive-max-age", flag]);
        let _balancer = launch.start(&match config {
            None => listener("http", front, &[upstream.address]),
            Some(key) => pooled_listener("http", front) + &pool(&[upstream.address]) + key,
        });
        let mut client = HttpClient::connect(front);
        let first = client.get("/").text();
        until("another connection is used", || client.get("/").text() != first);
    }
}

#[test]
fn only_so_many_idle_connections_are_kept() {
    in_both_forms("keep_alive.max_idle = 2", "keepalive 2;", |upstream, front| {
        run(async {
            let client = Client::connect(front).await;
            assert_eq!(burst(&client, 4).await, [200; 4]);
        });
        upstream.await_open(2);
        assert_ne!(get(front, "/").text(), "5");
    });
}

#[test]
fn keep_alive_can_be_turned_off() {
    in_both_forms("keep_alive = false", "keepalive 0;", |upstream, front| {
        assert_eq!([(); 2].map(|()| get(front, "/").text()), ["1", "2"]);
        upstream.await_open(0);
    });
}

#[test]
fn a_proxy_pass_without_an_upstream_block_keeps_no_connection() {
    let upstream = Numbering::new("", 1);
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; location / {{ proxy_pass http://{0}; }}
                   location /given {{ proxy_pass http://$arg_to; }} }}",
        upstream.address
    ));
    let given = format!("/given?to={}", upstream.address);
    assert_eq!(
        ["/", "/", &given, &given].map(|path| get(front, path).text()),
        ["1", "2", "3", "4"]
    );
    upstream.await_open(0);
}

#[test]
fn a_variable_in_the_connection_header_decides_for_each_request() {
    let upstream = Numbering::new("", 1);
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "upstream app {{ server {}; }}
         server {{ listen {front}; location / {{ proxy_set_header Connection $args; proxy_pass http://app; }} }}",
        upstream.address
    ));
    let targets = ["/", "/?close", "/?keep-alive", "/?te,Close", "/"];
    assert_eq!(targets.map(|target| get(front, target).text()), ["1", "1", "2", "2", "3"]);
}

#[test]
fn by_default_a_post_avoids_a_connection_that_the_upstream_may_be_closing() {
    let upstream = Numbering::new("", 1);
    let (_balancer, front) = start(&upstream, "");
    assert_eq!(get(front, "/").text(), "1");
    let_pass(1500);
    assert_eq!(get(front, "/").text(), "1");
    let_pass(1500);
    assert_eq!(post(front), "2");
    upstream.await_open(1);
}

#[test]
fn the_upstreams_own_timeout_is_believed_and_kept_clear_of() {
    let patient = Numbering::new("Keep-Alive: timeout=600\r\n", 1);
    let (_balancer, patient_front) = start(&patient, "");
    let hasty = Numbering::new("Keep-Alive: timeout=2, max=100\r\n", 1);
    let (_balancer, hasty_front) = start(&hasty, "keep_alive.idle_timeout = '1h'");
    assert_eq!([patient_front, hasty_front].map(post), ["1", "1"]);
    let_pass(1500);
    assert_eq!([patient_front, hasty_front].map(post), ["1", "2"]);
}

#[test]
fn idle_connections_on_any_worker_give_way_when_descriptors_run_short() {
    let upstreams = [(); 2].map(|()| Numbering::new("", 70));
    let fronts = [(); 2].map(|()| free_address());
    let config = listener("http", fronts[0], &[upstreams[0].address])
        + &listener("http", fronts[1], &[upstreams[1].address]);
    let _balancer = Launch::with_descriptors(128).start(&config);
    run(async {
        // There are descriptors for one burst, but not for the next one beside what the last has left idle.
        for front in [fronts, fronts, fronts].concat() {
            let client = Client::connect(front).await;
            assert_eq!(burst(&client, 70).await, [200; 70]);
        }
    });
}
