//! A pool's `upstreams_from`, whose file is followed without a reload.

use std::{fs, net::SocketAddr, path::Path};

use sha2::{Digest, Sha256};

use crate::kit::*;

fn config(protocol: &str, front: SocketAddr) -> String {
    format!(
        "[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\npool = 'app'\n[pool.app]\nupstreams_from = 'app.list'\n"
    )
}

fn write_list(directory: &Path, text: &str) {
    fs::write(directory.join("draft"), text).unwrap();
    fs::rename(directory.join("draft"), directory.join("app.list")).unwrap();
}

fn start(launch: Launch, config: &str, list: &str) -> Balancer {
    write_list(launch.directory.path(), list);
    launch.start(config)
}

/// Replaces the list, and waits until the balancer says that it uses it.
#[track_caller]
fn change_list(balancer: &Balancer, text: &str) {
    write_list(balancer.directory.path(), text);
    let hash = hex::encode(Sha256::digest(text));
    until("the list is in use", || {
        balancer.status()["config"]["upstream_lists"]["app.list"] == hash
    });
}

#[test]
fn a_changed_list_applies_to_open_connections_and_is_no_reload() {
    let ([a, b], front) = (["a", "b"].map(HttpUpstream::named), free_address());
    let balancer = start(Launch::new(), &config("http", front), &a.address.to_string());
    let mut client = HttpClient::connect(front);
    assert_eq!(client.get("/").text(), "a");

    change_list(&balancer, &format!("{} down\n{}\n", a.address, b.address));
    assert_eq!([(); 3].map(|()| client.get("/").text()), ["b"; 3]);
    let drained = balancer.upstream(a.address);
    assert_eq!((&drained["state"], &drained["total"]), (&"draining".into(), &1.into()));
    until("the new upstream is checked", || {
        balancer.upstream(b.address)["has_passed_check"] == true
    });

    change_list(&balancer, "# nothing is left");
    assert_eq!(client.get("/").status(), 502);
    change_list(&balancer, &format!("localhost:{}", a.address.port()));
    assert_eq!(client.get("/").text(), "a");
    assert_eq!(balancer.generation(), 1);
}

#[test]
fn the_routes_of_a_dns_listener_get_a_changed_list() {
    let ([a, b], front) = (["a", "b"].map(dns::DnsUpstream::named), free_address());
    let routed =
        config("dns", front).replace("pool = 'app'", "route = [{ zone = 'test', pool = 'app' }]");
    let balancer = start(Launch::new(), &routed, &a.address.to_string());
    let client = UdpClient::to(front);
    assert_eq!(dns::ask(&client, "x.test"), "a");
    change_list(&balancer, &b.address.to_string());
    assert_eq!(dns::ask(&client, "x.test"), "b");
}

#[test]
fn an_invalid_list_keeps_the_last_upstreams_and_a_rejected_config_keeps_following_it() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let balancer = start(Launch::new(), &config("tcp", front), &a.address.to_string());
    write_list(balancer.directory.path(), &format!("{}\nnonsense", b.address));
    balancer.await_log("line 2: expected host:port");
    assert_eq!(greeting(front), "a");

    balancer.rejection_of(|| balancer.replace_file("broken"));
    change_list(&balancer, &b.address.to_string());
    assert_eq!(greeting(front), "b");
}

#[test]
fn a_config_that_was_rejected_for_its_list_is_applied_once_the_list_is_there() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let balancer = Balancer::start(&listener("tcp", free_address(), &[upstream.address]));
    let error = balancer
        .rejection_of(|| balancer.replace_file(balancer.preamble.clone() + &config("tcp", front)));
    assert!(error.contains("app.list: cannot read the file"), "{error}");
    write_list(balancer.directory.path(), &upstream.address.to_string());
    balancer.await_generation(2);
    assert_eq!(greeting(front), "a");
}

#[test]
fn sighup_reads_the_list_again_if_files_are_not_watched() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let mut launch = Launch::new();
    launch.command.arg("--no-watch");
    let balancer = start(launch, &config("tcp", front), &a.address.to_string());
    write_list(balancer.directory.path(), &b.address.to_string());
    balancer.hang_up();
    until("the new upstream answers", || greeting(front) == "b");
}

#[test]
fn a_config_whose_port_was_taken_is_tried_again_when_it_is_saved_again() {
    let upstream = HttpUpstream::named("a");
    let [front, second] = [free_address(), free_address()];
    let first_config = config("http", front);
    let balancer = start(Launch::new(), &first_config, &upstream.address.to_string());
    let occupant = std::net::TcpListener::bind(second).unwrap();
    let second_config = first_config + &listener("http", second, &[upstream.address]);
    balancer.replace_file(&second_config);
    balancer.await_log("in use");

    drop(occupant);
    balancer.replace_file(&second_config);
    until("the second listener is open", || std::net::TcpStream::connect(second).is_ok());
}
