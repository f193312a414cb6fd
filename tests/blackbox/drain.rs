//! Draining and restoring an upstream at run time, and who may.

use std::{fs, io::Write, os::unix::fs::PermissionsExt};

use crate::kit::*;

const TOKEN: &str = "a-token-of-some-length";

fn with_token(config: &str) -> Balancer {
    let launch = Launch::new();
    fs::write(launch.directory.path().join("token"), format!("{TOKEN}\n")).unwrap();
    launch.start(&format!("admin.token_file = 'token'\n{config}"))
}

fn post(balancer: &Balancer, target: &str, token: &str) -> u16 {
    let request =
        format!("POST {target} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n");
    HttpClient::connect(balancer.admin).request(request).status()
}

#[test]
fn a_drained_upstream_finishes_its_work_gets_no_more_and_stays_so_through_a_reload() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let config = listener("tcp", front, &[a.address, b.address]);
    let (balancer, address) = (with_token(&config), a.address.to_string());
    let mut held = connect(front);
    assert_eq!(read_line(&held), "a");

    let impatient = Process::run(&mut balancer.command(&["drain", &address, "--wait", "100ms"]));
    assert!(
        impatient.status.code() == Some(1) && impatient.stderr.contains("still active"),
        "{impatient:?}"
    );
    let mut patient = Process::spawn(&mut balancer.command(&["drain", &address, "--wait", "1h"]));
    balancer.reload(&format!("admin.token_file = 'token'\n{config}name = 'renamed'"));
    assert_eq!([(); 4].map(|()| greeting(front)), ["b"; 4]);
    held.write_all(b"alive\n").unwrap();
    assert_eq!(read_line(&held), "alive");
    let_pass(500);
    assert!(patient.is_running());
    drop(held);
    assert!(patient.finish().output().contains(" draining "));

    Process::run(&mut balancer.command(&["restore", &address])).output();
    assert!((0..2).any(|_| greeting(front) == "a"));
}

#[test]
fn a_drain_by_name_outlasts_the_name_and_its_address() {
    let (names, port) = (NameServer::new(), free_port());
    let at = |host| std::net::SocketAddr::from(([127, 0, 0, host], port));
    names.point("app.test", &[at(2).ip()]);
    let pool = format!("[pool.main]\nupstreams = ['app.test:{port}']");
    let balancer = with_token(&(names.config() + &pooled_listener("udp", free_address()) + &pool));
    balancer.await_state(at(2), "up");
    Process::run(&mut balancer.command(&["drain", "App.test"])).output();
    names.point("app.test", &[]);
    until("the name is gone", || balancer.upstream(at(2)).is_null());
    names.point("app.test", &[at(3).ip()]);
    balancer.await_state(at(3), "draining");
    Process::run(&mut balancer.command(&["restore", &at(3).to_string()])).output();
    names.point("app.test", &[at(4).ip()]);
    balancer.await_state(at(4), "up");
}

#[test]
fn a_given_unix_socket_that_is_open_to_everyone_is_no_proof_of_anything() {
    let (directory, upstream) = (tempfile::tempdir().unwrap(), free_address());
    let path = directory.path().join("admin.sock");
    let socket = std::os::unix::net::UnixListener::bind(&path).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
    let admin = format!("unix:{}", path.display());
    let config = evenkeel::Config::builder()
        .set("admin.listen", admin.as_str())
        .listener(evenkeel::Listener::udp("127.0.0.1:0").upstream(upstream));
    let _server =
        evenkeel::Server::builder(config.build().unwrap()).unix_listener(socket).start().unwrap();
    let finished =
        Process::run(evenkeel().args(["drain", "--admin", &admin, &upstream.to_string()]));
    assert!(finished.stderr.contains("403"), "{finished:?}");
}

#[test]
fn a_port_takes_an_order_only_with_the_token_that_its_file_holds_now() {
    let (upstream, front) = (free_address(), free_address());
    let (config, order) =
        (listener("udp", front, &[upstream]), format!("/drain?upstream={upstream}"));
    assert_eq!(
        post(&Balancer::start(&listener("udp", free_address(), &[upstream])), &order, ""),
        403
    );

    let balancer = with_token(&config);
    assert_eq!(["", "wrong", &TOKEN[1..]].map(|token| post(&balancer, &order, token)), [401; 3]);
    assert_eq!(get(balancer.admin, &order).status(), 405);
    assert_eq!(post(&balancer, &format!("{order}&pol=x"), TOKEN), 400);
    assert_eq!(post(&balancer, "/drain?upstream=other", TOKEN), 404);
    assert_eq!(balancer.upstream(upstream)["state"], "up");

    fs::write(balancer.directory.path().join("token"), "another-token-of-some-length").unwrap();
    until("the new token works", || post(&balancer, &order, "another-token-of-some-length") == 200);
    assert_eq!(post(&balancer, &order, TOKEN), 401);
    assert_eq!(balancer.upstream(upstream)["state"], "draining");
}

#[test]
fn a_unix_socket_is_its_owners_alone_and_needs_no_token() {
    let (launch, upstream) = (Launch::new(), free_address());
    let socket = launch.directory.path().join("admin.sock");
    let admin = format!("admin.listen = ['{}', 'unix:{}']", launch.admin, socket.display());
    fs::write(launch.path(), admin + &listener("udp", free_address(), &[upstream])).unwrap();
    let balancer = launch.start_on_existing_file();
    assert_eq!(fs::metadata(socket).unwrap().permissions().mode() & 0o777, 0o600);
    Process::run(&mut balancer.command(&["drain", &upstream.to_string()])).output();
    assert_eq!(balancer.upstream(upstream)["state"], "draining");
}

#[test]
fn no_page_shows_a_secret_even_from_the_line_that_a_reload_fails_on() {
    let config = pooled_listener("http", free_address()) + &pool(&[free_address()]);
    let mut launch = Launch::new();
    launch.command.env("SECRET", TOKEN);
    let balancer = launch.start(&format!("{config}sticky.secret = '{TOKEN}'"));
    for keys in [
        format!("sticky = {{ secret = '{TOKEN}', typo = 1 }}"),
        format!("sticky.secret = '{TOKEN}"),
        format!("[admin]\nlisten = 1\ntoken_file = '{TOKEN}'"),
        "tls.ca = '${SECRET}'".into(),
    ] {
        balancer.rejection_of(|| balancer.replace_file(config.clone() + &keys));
        for path in ["/", "/status", "/metrics"] {
            assert!(!get(balancer.admin, path).text().contains(TOKEN), "{path}");
        }
    }
}
