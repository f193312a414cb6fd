//! An upstream's `103 Early Hints` reach the clients that can use them.

use std::{
    future::poll_fn,
    io::{BufReader, Write},
    sync::{Mutex, mpsc},
};

use crate::kit::{
    http2::{Client, Upstream, reply, request, run},
    *,
};

const HINTS: &str = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\nX-Secret: 1\r\nConnection: x-hop\r\nX-Hop: 1\r\n\r\n";

#[test]
fn an_http2_client_gets_the_hints_while_the_upstream_is_still_working() {
    let (finish, may_finish) = mpsc::channel();
    let may_finish = Mutex::new(may_finish);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read(&mut BufReader::new(&stream))?;
        stream.write_all(HINTS.as_bytes())?;
        may_finish.lock().unwrap().recv().unwrap();
        stream.write_all(&response(200, "page"))
    });
    let front = free_address();
    let _balancer = Balancer::start(
        &(listener("http", front, &[upstream.address]) + "hide_headers = 'X-Secret'"),
    );
    run(async {
        let mut response = Client::connect(front).await.ask(request("GET", "/"));
        let hints = poll_fn(|cx| response.poll_informational(cx)).await.unwrap().unwrap();
        assert_eq!(
            (hints.status().as_u16(), hints.headers()),
            (103, &http2::fields("link", "</a.css>"))
        );
        finish.send(()).unwrap();
        assert_eq!(reply(response).await.unwrap().text(), "page");
    });
}

#[test]
fn an_http1_client_gets_hints_only_on_request_and_never_without_bound() {
    let upstream = HttpUpstream::scripted(|_| {
        [HINTS.repeat(10_000).into_bytes(), response(200, "page")].concat()
    });
    let (plain, asking) = (free_address(), free_address());
    let config = listener("http", plain, &[upstream.address])
        + &listener("http", asking, &[upstream.address])
        + "early_hints = '$param_hints'";
    let _balancer = Balancer::start(&config);
    assert_eq!(get(plain, "/?hints=1").text(), "page");
    assert_eq!(get(asking, "/").text(), "page");
    assert_eq!(
        HttpClient::connect(asking).request("GET /?hints=1 HTTP/1.0\r\n\r\n").text(),
        "page"
    );

    let mut client = HttpClient::connect(asking);
    client.write("GET /?hints=1 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n");
    let all = client.rest().unwrap();
    assert!(
        all.starts_with("HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\nx-secret: 1\r\n\r\n"),
        "{all}"
    );
    assert!(all.ends_with("page") && all.len() < 20_000, "{}", all.len());
}

#[test]
fn nginxs_early_hints_passes_on_those_of_an_http2_upstream() {
    let upstream = Upstream::scripted(|_, mut reply| async move {
        let mut hints = http2::head(103);
        *hints.headers_mut() = http2::fields("link", "</a.css>");
        reply.send_informational(hints)?;
        http2::answer(&mut reply, "page")
    });
    let (front, address) = (free_address(), upstream.address);
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "http {{ server {{ listen {front}; proxy_http_version 2;
            location /on {{ early_hints $arg_a $arg_b; proxy_pass http://{address}; }}
            location /off {{ proxy_pass http://{address}; }} }} }}"
    ));
    for (target, status) in [("/on?b=1", "103"), ("/on?a=0", "200"), ("/off?b=1", "200")] {
        let mut client = HttpClient::connect(front);
        client.write(format!("GET {target} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"));
        let all = client.rest().unwrap();
        assert!(all.starts_with(&format!("HTTP/1.1 {status}")) && all.contains("page"), "{all}");
    }
}
