//! What an embedding program adds to a server: a hook, upstreams, drains and certificates.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex, OnceLock, Weak, mpsc},
    task::{Context, Waker},
};

use evenkeel::{
    Certificate, Config, ErrorKind, Listener, Pool, Route, Server, Value,
    hook::{self, Action, Hook, Request, Response},
};
use http::HeaderValue;

use crate::kit::*;

/// Does what the path of each request asks for.
struct Scripted;

#[derive(Clone)]
struct Mark(HeaderValue);

impl Hook for Scripted {
    async fn on_request(&self, request: &mut Request<'_>) -> Action {
        tokio::task::yield_now().await;
        let answer = |text: String| Action::Respond(http::Response::new(text.into()));
        match request.path() {
            b"/change" => {
                let client = HeaderValue::from_str(&request.client().ip().to_string()).unwrap();
                request.set_header("X-User", &client).unwrap();
                request.remove_header("cookie").unwrap();
                request.set_target("/other/a%20b?new=1").unwrap();
                request.extensions_mut().insert(Mark(client));
            }
            b"/inner" => request.set_target("/internal").unwrap(),
            b"/answer" => {
                let response = http::Response::builder()
                    .status(418)
                    .header("content-length", "999")
                    .header("x-a", "1");
                return Action::Respond(response.body("tea".into()).unwrap());
            }
            b"/body" => match request.body(5).await {
                Ok(body) => {
                    request.set_header("x-body", &HeaderValue::from_bytes(&body).unwrap()).unwrap()
                }
                Err(error) => return answer(format!("{error:?}")),
            },
            b"/refused" => {
                let value = HeaderValue::from_static("1");
                let results = [
                    request.set_header("Content-Length", &value),
                    request.remove_header("host"),
                    request.set_header("a\r\nb", &value),
                    request.set_target("/a/../b"),
                    request.set_target("a"),
                ];
                return answer(format!("{:?}", results.map(Result::unwrap_err)));
            }
            b"/panic" => panic!("the hook fails on purpose"),
            _ => {}
        }
        Action::Continue
    }

    fn on_response(&self, request: &Request<'_>, response: &mut Response<'_>) {
        if let Some(Mark(value)) = request.extensions().get() {
            response.set_header("x-mark", value).unwrap();
        }
        match request.path() {
            b"/replace" => {
                response.replace(http::Response::new(response.status().to_string().into()))
            }
            b"/cookies" => {
                for cookie in ["a=1", "b=2"] {
                    let value = HeaderValue::from_static(cookie);
                    response.append_header("Set-Cookie", &value).unwrap();
                }
            }
            b"/late-panic" => panic!("the hook fails on purpose"),
            _ => assert_eq!(
                response.remove_header("transfer-encoding"),
                Err(hook::Error::ProtectedHeader)
            ),
        }
    }
}

/// Starts a server with the hook. Its two upstreams mirror the request.
fn hooked() -> (SocketAddr, [HttpUpstream; 2], Server) {
    let upstreams = [(); 2].map(|()| HttpUpstream::mirror());
    let listener = Listener::http("127.0.0.1:0")
        .upstream(upstreams[0].address)
        .route(Route::to("other").path("/other"))
        .route(Route::to("other").path("/internal").set("internal", true));
    let config = || {
        Config::builder()
            .listener(listener.clone())
            .pool("other", Pool::new().upstream(upstreams[1].address))
            .build()
            .unwrap()
    };
    let server = Server::builder(config()).hook(Scripted).start().unwrap();
    // The hook outlasts a reload.
    server.apply(config()).unwrap();
    (server.addresses()[0], upstreams, server)
}

fn pooled(pool: Pool) -> Config {
    let listener = Listener::tcp("127.0.0.1:0").pool("app");
    Config::builder()
        .listener(listener)
        .pool("app", pool.set("health.check", "none"))
        .build()
        .unwrap()
}

#[test]
fn a_hook_changes_a_request_before_it_is_routed_and_marks_its_response() {
    let (front, upstreams, _server) = hooked();
    let response =
        ask(front, "GET /change?old=1", "Cookie: a=1\r\nX-User: forged\r\nConnection: x-user\r\n");
    let seen = response.mirrored();
    assert_eq!(
        (seen.second_word(), seen.header("x-user"), seen.header("cookie")),
        ("/other/a%20b?new=1", Some("127.0.0.1"), None)
    );
    assert_eq!((response.header("x-mark"), upstreams[1].requests()), (Some("127.0.0.1"), 1));
    assert_eq!(get(front, "/inner").status(), 404);
}

#[test]
fn a_hook_adds_several_lines_of_one_header_to_a_response() {
    let (front, _upstreams, _server) = hooked();
    let response = get(front, "/cookies");
    let cookies = response.headers.iter().filter(|(name, _)| name == "set-cookie");
    let values: Vec<_> = cookies.map(|(_, value)| value.as_str()).collect();
    assert_eq!(values, ["a=1", "b=2"]);
}

#[test]
fn a_hook_answers_or_replaces_a_response_and_cannot_break_its_framing() {
    let (front, upstreams, _server) = hooked();
    let mut client = HttpClient::connect(front);
    let answer = client.get("/answer");
    assert_eq!(
        (answer.status(), answer.text().as_str(), answer.header("x-a")),
        (418, "tea", Some("1"))
    );
    assert_eq!(
        client.get("/refused").text(),
        "[ProtectedHeader, ProtectedHeader, InvalidHeaderName, InvalidTarget, InvalidTarget]"
    );
    assert_eq!(upstreams[0].requests(), 0);
    assert_eq!(client.get("/replace").text(), "200 OK");
    assert_eq!(client.get("/").mirrored().second_word(), "/");
}

#[test]
fn a_body_that_a_hook_has_read_still_reaches_the_upstream() {
    let (front, _upstreams, _server) = hooked();
    let post = |rest: &str| {
        HttpClient::connect(front).request(format!("POST /body HTTP/1.1\r\nHost: a\r\n{rest}"))
    };
    for rest in [
        "Content-Length: 5\r\n\r\nhello",
        "Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
    ] {
        let seen = post(rest).mirrored();
        assert_eq!((seen.header("x-body"), seen.text().as_str()), (Some("hello"), "hello"));
    }
    for rest in [
        "Content-Length: 6\r\n\r\nhello!",
        "Transfer-Encoding: chunked\r\n\r\n6\r\nhello!\r\n0\r\n\r\n",
    ] {
        assert_eq!(post(rest).text(), "BodyTooLarge");
    }
}

#[test]
fn a_panic_in_a_hook_ends_only_its_request() {
    let (front, _upstreams, server) = hooked();
    let mut client = HttpClient::connect(front);
    assert_eq!(
        ["/panic", "/", "/late-panic", "/"].map(|path| client.get(path).status()),
        [500, 200, 500, 200]
    );
    assert!(server.is_running());
    assert!(pin!(server.failed()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

#[test]
fn the_liveness_check_fails_while_a_worker_hangs() {
    struct Blocks(Mutex<mpsc::Receiver<()>>);
    impl Hook for Blocks {
        fn on_response(&self, _: &Request<'_>, _: &mut Response<'_>) {
            let _ = self.0.lock().unwrap().recv();
        }
    }
    let listener = Listener::http("127.0.0.1:0").set("respond.body", "ok");
    let config =
        Config::builder().set("admin.listen", "127.0.0.1:0").listener(listener).build().unwrap();
    let (release, released) = mpsc::channel();
    let server = Server::builder(config).hook(Blocks(released.into())).start().unwrap();
    // This is dropped first if the test fails, so that the server can stop.
    let release: mpsc::Sender<()> = release;
    let health = || get(server.admin_address().unwrap(), "/healthz");
    assert_eq!(health().status(), 200);
    let mut client = HttpClient::connect(server.addresses()[0]);
    client.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    until("the check fails", || health().status() == 503);
    assert!(health().text().contains("has not run its event loop"));
    drop(release);
    until("the check passes again", || health().status() == 200);
}

#[test]
fn upstreams_that_are_set_at_run_time_serve_at_once_and_outlast_a_reload() {
    let [a, b, c] = ["a", "b", "c"].map(TcpUpstream::named);
    let server = Server::start(pooled(Pool::new().set("may_be_empty", true))).unwrap();
    let front = server.addresses()[0];
    assert_eq!(greeting(front), "");
    server.set_upstreams("app", [a.address]).unwrap();
    assert_eq!(greeting(front), "a");
    let standby = Value::table([("address", Value::from(b.address)), ("backup", true.into())]);
    server.set_upstreams("app", [a.address.into(), standby]).unwrap();
    assert_eq!(
        (server.status().pools[0].upstreams[0].total, server.status().config.generation),
        (1, 1)
    );

    server.apply(pooled(Pool::new().upstream(c.address))).unwrap();
    assert_eq!(greeting(front), "a");
    server.drain("app", a.address).unwrap();
    assert_eq!(greeting(front), "b");
    server.restore("app", a.address).unwrap();
    assert_eq!(greeting(front), "a");
    server.set_upstreams("app", Vec::<SocketAddr>::new()).unwrap();
    assert_eq!(greeting(front), "");
}

#[test]
fn a_change_that_cannot_be_made_is_an_error_and_leaves_the_pool_as_it_was() {
    let upstream = TcpUpstream::named("a");
    let server = Server::start(pooled(Pool::new().upstream(upstream.address))).unwrap();
    let front = server.addresses()[0];
    for (result, kind, text) in [
        (server.set_upstreams("other", [upstream.address]), ErrorKind::NotFound, "\"other\""),
        (server.set_upstreams("app", ["no port"]), ErrorKind::Config, "expected"),
        (server.set_upstreams("app", [upstream.address; 2]), ErrorKind::Config, "listed twice"),
        (server.set_upstreams("app", [front]), ErrorKind::Config, "loop"),
        (server.drain("other", upstream.address), ErrorKind::NotFound, "no pool"),
        (server.restore("app", "127.0.0.9"), ErrorKind::NotFound, "no upstream"),
    ] {
        let error = result.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    }
    assert_eq!(greeting(front), "a");
}

#[test]
fn a_supplied_certificate_is_chosen_by_name_and_can_be_replaced_at_any_time() {
    let [old, new] = [(); 2].map(|()| tls::Authority::new());
    let issue = |authority: &tls::Authority| {
        let pair = authority.issue("localhost");
        Certificate::from_pem(pair.cert, pair.key).unwrap()
    };
    let current = Arc::new(Mutex::new(issue(&old)));
    let shared = current.clone();
    let listener = Listener::http(free_address())
        .set("respond.body", "ok")
        .set("tls.supplied", true)
        .set("http3", true);
    let config = Config::builder().listener(listener).build().unwrap();
    assert!(
        Server::start(config.clone())
            .unwrap_err()
            .to_string()
            .contains("ServerBuilder::certificates")
    );
    let choose = move |name: Option<&str>| match name? {
        "localhost" => Some(shared.lock().unwrap().clone()),
        "panic.test" => panic!("the function fails on purpose"),
        _ => None,
    };
    let server = Server::builder(config).certificates(choose).start().unwrap();
    let front = server.addresses()[0];
    let is_served = |authority: &tls::Authority, name| {
        authority
            .client()
            .connect(front, name)
            .and_then(|mut stream| tls::get(&mut stream, "/"))
            .is_ok()
    };
    assert_eq!(
        ["other.test", "panic.test", "localhost"].map(|name| is_served(&old, name)),
        [false, false, true]
    );
    *current.lock().unwrap() = issue(&new);
    assert_eq!([&old, &new].map(|authority| is_served(authority, "localhost")), [false, true]);
    http2::run(async {
        let client =
            crate::http3::client::Connector::new(new.client()).connect(front).await.unwrap();
        assert_eq!(client.get("/").await.text(), "ok");
    });
}

#[test]
fn a_certificate_needs_its_own_key_and_the_binary_takes_no_supplied_one() {
    let authority = tls::Authority::new();
    let error =
        Certificate::from_pem(authority.issue("a.test").cert, authority.issue("b.test").key)
            .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    let config = listener("http", ":443", &[free_address()]) + "tls.supplied = true";
    assert!(config_error(&config).contains("only for a program that embeds the library"));
}

/// Drains an upstream of its own server before each request is routed.
struct Draining(Arc<OnceLock<Weak<Server>>>, SocketAddr);

impl Hook for Draining {
    async fn on_request(&self, _: &mut Request<'_>) -> Action {
        let server = self.0.get().and_then(Weak::upgrade).unwrap();
        server.drain_async("app", self.1).await.unwrap();
        Action::Continue
    }
}

#[test]
fn a_hook_can_change_its_own_server_through_the_async_methods() {
    let [drained, other] = ["a", "b"].map(HttpUpstream::named);
    let pool = Pool::new().upstream(drained.address).upstream(other.address);
    let config = Config::builder()
        .listener(Listener::http("127.0.0.1:0").pool("app"))
        .pool("app", pool)
        .build()
        .unwrap();
    let slot = Arc::new(OnceLock::new());
    let hook = Draining(slot.clone(), drained.address);
    let server = Arc::new(Server::builder(config).hook(hook).start().unwrap());
    slot.set(Arc::downgrade(&server)).unwrap();
    get(server.addresses()[0], "/");
    for _ in 0..4 {
        assert_eq!(get(server.addresses()[0], "/").text(), "b");
    }
}
