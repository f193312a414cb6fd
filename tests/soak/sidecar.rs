//! The scenario `sidecar`: the balancer stands in front of one application, under a memory limit.

use std::{
    env,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use fastrand::Rng;

use crate::{
    cgroup::Cgroup,
    clients::{self, Clients, Route, Shared},
    config::Frontends,
    disruptions::Disruptions,
    farm::Farm,
    kit::*,
    network::Network,
    upstream::Service,
    usage,
};

pub fn run(time: Duration, random: &mut Rng) {
    let limit = env::var("SOAK_MEMORY").map_or(ByteSize::mib(64), |size| size.parse().unwrap());
    let cgroup = Cgroup::new(limit.as_u64());
    let network = Network::Loopback;
    let disruptions = Arc::new(Disruptions::default());
    let farm = Farm::start(&network, &disruptions);
    let frontends = Frontends::new(&network);
    let config = config(&frontends, farm.addresses()[0]);

    let authority = tls::Authority::new();
    let launch = Launch::by(cgroup.command(crate::binary()));
    authority.issue("localhost").write(launch.directory.path(), "tls");
    let balancer = launch.start(&config);
    let pid = balancer.process.id();
    assert!(cgroup.contains(pid));

    let routes = &[Route::Http1, Route::Http2, Route::Buffered];
    let shared = Shared::new(&frontends, authority.client(), disruptions.clone(), routes);
    let clients = Clients::start(clients::OF_A_SIDECAR, &shared, &network, random);
    let began = Instant::now();
    let mut next_report = Duration::ZERO;
    let mut most_kib = 0;
    while began.elapsed() < time {
        let_pass(500);
        assert_eq!(cgroup.oom_kills(), 0, "the balancer has run out of memory");
        clients.await_progress();
        // The kubelet probes a sidecar and updates its ConfigMap, and Prometheus scrapes it.
        assert_eq!(get(balancer.admin, "/readyz").status(), 200);
        balancer.reload(&format!("# {}\n{config}", random.u64(..)));
        let connections = balancer.metric("evenkeel_listener_open_connections");
        let kib = usage::resident_kib(pid);
        most_kib = most_kib.max(kib);
        if began.elapsed() >= next_report {
            next_report += (time / 20).max(Duration::from_secs(2));
            println!("{:5} s: {kib} KiB, {connections} connections", began.elapsed().as_secs());
        }
    }
    clients.finish();
    println!("the highest sample of anonymous memory was {most_kib} KiB");
    farm.assert_no_post_was_repeated();
    assert_eq!(cgroup.oom_kills(), 0, "the balancer has run out of memory");
    assert_eq!(balancer.metric("evenkeel_process_panics_total"), 0);
}

/// Returns a config that leaves every limit on memory at its default.
fn config(frontends: &Frontends, application: SocketAddr) -> String {
    let listeners = [(frontends.http, ""), (frontends.https, tls::KEYS)].map(|(address, tls)| {
        format!(
            "[[listener]]\nprotocol = 'http'\nlisten = '{address}'\npool = 'app'\n{tls}\
             gzip = true\nrequest_id = true\naccess_log = {{ format = 'json', path = '/dev/null' }}\n\
             route = [{{ path = '/http2', pool = 'grpc' }}, \
             {{ path = '/buffered', pool = 'app', buffer_body = true, buffer_response = true }}]\n"
        )
    });
    format!(
        "{}[pool.app]\nupstreams = ['{}']\nhealth = {{ check = 'http', path = '/healthz' }}\n\
         [pool.grpc]\nupstreams = ['{}']\nprotocol = 'http2'\n",
        listeners.concat(),
        Service::Http1.at(application),
        Service::Http2.at(application),
    )
}
