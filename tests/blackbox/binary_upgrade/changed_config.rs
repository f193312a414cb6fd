//! The new process reads the config anew, and may have other workers and other listeners.

use std::{fs, net::SocketAddr, os::unix::net::UnixStream, path::Path};

use rustix::process::Signal;

use super::{Flows, Services};
use crate::kit::*;

/// Counts the unconnected sockets at `address` in a table of `/proc/net`.
fn sockets_at(table: &str, address: SocketAddr) -> usize {
    let local = format!(" 0100007F:{:04X} 00000000:0000 ", address.port());
    fs::read_to_string(format!("/proc/net/{table}")).unwrap().matches(&local).count()
}

fn greeting_at(path: &Path) -> String {
    let stream = UnixStream::connect(path).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    std::io::BufRead::lines(std::io::BufReader::new(stream)).next().unwrap().unwrap()
}

#[test]
fn another_number_of_workers_keeps_every_socket_and_flow() {
    let services = Services::new();
    let (name_server, names) = (dns::DnsUpstream::named("a"), free_address());
    let config = services.config() + &listener("dns", names, &[name_server.address]);
    let mut running = Upgradable::start(&config);
    let load = services.load();
    let flows = Flows::open(services.udp, 32);
    for (workers, sockets) in [(1, 2), (4, 4), (3, 4)] {
        let admin = running.balancer.admin;
        running
            .balancer
            .replace_file(format!("workers = {workers}\nadmin.listen = '{admin}'\n{config}"));
        running.upgrade();
        running.await_old_processes();
        until("each worker has a socket", || {
            [("tcp", services.web), ("udp", names), ("udp", services.udp)]
                .map(|(table, address)| sockets_at(table, address))
                == [sockets, sockets, 2]
        });
        flows.assert_unchanged();
        for _ in 0..32 {
            assert_eq!(get(services.web, "/").text(), "a");
            assert_eq!(dns::ask(&UdpClient::to(names), "a.test"), "a");
        }
        assert_eq!(running.balancer.status()["config"]["needs_restart"], serde_json::json!([]));
    }
    load.finish();
    running.balancer.await_log(&format!("UDP {} stays on 2 of the 4 workers", services.udp));
}

#[test]
fn listeners_are_added_removed_widened_and_narrowed() {
    let upstream = TcpUpstream::named("a");
    let [removed, added, widened, narrowed] = [(); 4].map(|()| free_address());
    let wildcard = |address: SocketAddr| SocketAddr::from(([0; 4], address.port()));
    let other_ip = |address: SocketAddr| SocketAddr::from(([127, 0, 0, 2], address.port()));
    let config = |addresses: [SocketAddr; 3]| {
        addresses.map(|address| listener("tcp", address, &[upstream.address])).concat()
    };
    let mut running = Upgradable::start(&config([removed, widened, wildcard(narrowed)]));
    let load = Load::start(move || assert_eq!([widened, narrowed].map(greeting), ["a", "a"]));
    // With fewer workers, the old sockets must not be taken for those of another program.
    let admin = free_address();
    let changed = config([added, wildcard(widened), narrowed]);
    running.balancer.replace_file(format!("workers = 1\nadmin.listen = '{admin}'\n{changed}"));
    running.upgrade();
    running.await_old_processes();
    load.finish();
    assert_eq!([added, other_ip(widened)].map(greeting), ["a", "a"]);
    assert_eq!(get(admin, "/readyz").status(), 200);
    assert_eq!([removed, other_ip(narrowed), running.balancer.admin].map(is_refused), [true; 3]);
}

#[test]
fn a_socket_file_is_removed_by_the_last_process_that_listens_on_it() {
    let upstream = TcpUpstream::named("a");
    let directory = tempfile::tempdir().unwrap();
    let [kept, removed, admin] =
        ["kept", "removed", "admin"].map(|name| directory.path().join(name));
    let table =
        |path: &Path| listener("tcp", format!("unix:{}", path.display()), &[upstream.address]);
    let mut running = Upgradable::start(&(table(&kept) + &table(&removed)));
    let preamble =
        format!("admin.listen = ['{}', 'unix:{}']\n", running.balancer.admin, admin.display());
    running.balancer.replace_file(preamble.clone() + &table(&kept));
    running.upgrade();

    // This new process has taken the sockets by the time that it finds its port in use.
    let in_use = listener("tcp", upstream.address, &[free_address()]);
    running.balancer.replace_file(preamble.clone() + &table(&kept) + &in_use);
    assert!(running.fail_to_upgrade().contains("already in use"));
    running.balancer.replace_file(preamble + &table(&kept));
    running.upgrade();
    running.await_old_processes();
    assert_eq!(greeting_at(&kept), "a");
    assert!(UnixStream::connect(&admin).is_ok() && !removed.exists());

    running.signal(Signal::TERM);
    running.successors.last().unwrap().await_exit();
    assert!(!kept.exists() && !admin.exists());
}

#[test]
fn the_new_process_reloads_and_gets_a_hup_that_came_while_it_started() {
    let services = Services::new();
    let mut running = Upgradable::start(&services.config());
    running.binary.replace_with_gate("evenkeel");
    let process = running.begin_upgrade();
    running.signal(Signal::HUP);
    running.signal(Signal::USR2);
    running.balancer.await_log("USR2 is refused");
    running.binary.open_gate();
    running.await_upgrade(process);
    running.await_old_processes();
    running.balancer.await_log("nothing to reload");

    let remaining = listener("udp", services.udp, &[services.udp_upstream.address]);
    let flows = Flows::open(services.udp, 4);
    running.balancer.replace_file(running.balancer.preamble.clone() + &remaining);
    running.signal(Signal::HUP);
    running.balancer.await_generation(2);
    assert!(is_refused(services.web));
    flows.assert_unchanged();
}
