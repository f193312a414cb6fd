//! Tests the metrics, the alert rules and the dashboard with a real Prometheus.

use std::fs;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::kit::{
    tls::{Authority, KEYS},
    *,
};

const ALERTS: &str = include_str!("../../config/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../config/monitoring/dashboard.json");

/// Starts a balancer with every protocol. Its HTTP and DNS traffic keeps failing until the second
/// value is dropped.
fn failing_balancer() -> (Balancer, impl Sized) {
    let ([web, secure, names, time, flows], dead) =
        ([(); 5].map(|()| free_address()), free_address());
    let (app, server) = (HttpUpstream::named("a"), dns::DnsUpstream::named("a"));
    let (clock, echo) = (ntp::NtpUpstream::new(ntp::Clock::good("a")), UdpUpstream::echo());
    server.set(dns::Mood::Failing(dns::SERVFAIL));
    let (authority, log) =
        (Authority::new(), "access_log = { format = 'json', path = '/dev/full' }\n");
    let launch = authority.launch();
    authority.issue_until("localhost", 2001).write(launch.directory.path(), "tls");
    let config = [
        listener("http", web, &[dead]) + log,
        listener("http", secure, &[app.address]) + KEYS,
        listener("tcp", flows, &[dead]),
        listener("udp", flows, &[echo.address]),
        listener("dns", names, &[server.address]),
        listener("ntp", time, &[clock.address]),
        listener("http", free_address(), &[app.address]) + "tls.acme = 'a.test'",
        format!(
            "\n[acme.dead]\ndirectory = 'https://{dead}'\nca = 'ca.crt'\naccept_terms = true\nstate_directory = false"
        ),
    ];
    let balancer = launch.start(&config.concat());
    balancer.rejection_of(|| balancer.replace_file("nonsense"));
    let clients = [names, time, flows].map(UdpClient::to);
    let load = Load::start(move || {
        assert_eq!(
            (get(web, "/").status(), get(secure, "/").status(), greeting(flows)),
            (502, 400, String::new())
        );
        clients[0].exchange(&dns::query(1, "x.test", dns::A));
        assert_eq!((ntp::poll(&clients[1]), clients[2].ask()), ("a".into(), "?".into()));
        let_pass(50);
    });
    load.await_more(1);
    (balancer, (load, app, server, clock, echo))
}

#[test]
fn promtool_finds_no_fault_in_the_metrics_or_the_rules() {
    let (balancer, _trouble) = failing_balancer();
    let [metrics, rules] = ["metrics", "rules"].map(|name| balancer.directory.path().join(name));
    fs::write(&metrics, get(balancer.admin, "/metrics").body)
        .and(fs::write(&rules, ALERTS))
        .unwrap();
    let input = fs::File::open(metrics).unwrap().into();
    let finished = Process::spawn_with(tool("promtool").args(["check", "metrics"]), input).finish();
    assert!(finished.status.success() && finished.stderr.trim().is_empty(), "{finished:?}");
    Process::run(tool("promtool").args(["check", "rules"]).arg(rules)).output();
}

#[test]
fn prometheus_raises_the_alerts_that_apply_and_has_data_for_every_panel() {
    let ((balancer, _trouble), address) = (failing_balancer(), free_address());
    let config = format!(
        "global: {{ scrape_interval: 1s, evaluation_interval: 1s }}\nrule_files: [alerts.yaml]\n\
         scrape_configs: [{{ job_name: evenkeel, static_configs: [{{ targets: ['{}'] }}] }}]",
        balancer.admin
    );
    let arguments = [
        "--config.file=config.yaml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ];
    let files = [("config.yaml", config.as_bytes()), ("alerts.yaml", ALERTS.as_bytes())];
    let _prometheus = Server::spawn(tool("prometheus").args(arguments), address, &files)
        .accepting()
        .ready_when(|_| get(address, "/-/ready").status() == 200);
    let ask = |target: &str| {
        let answer: Value = serde_json::from_slice(&get(address, target).body).unwrap();
        assert_eq!(answer["status"], "success", "{target}: {answer}");
        answer["data"].clone()
    };

    let quiet = || {
        let groups = ask("/api/v1/rules");
        let rules = groups["groups"][0]["rules"].as_array().unwrap().iter();
        let quiet = rules.filter(|rule| rule["health"] != "ok" || rule["state"] == "inactive");
        quiet
            .map(|rule| format!("{} {}", rule["name"].as_str().unwrap(), rule["health"]))
            .collect::<Vec<_>>()
    };
    let unstaged =
        ["UpstreamFlapping", "UnexpectedUpstreamCount", "DescriptorsRunningOut", "Panicked"];
    until("every other alert is raised", || {
        quiet() == unstaged.map(|name| format!("Evenkeel{name} \"ok\""))
    });

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets: Vec<_> =
        panels.filter_map(|panel| panel["targets"].as_array()).flatten().collect();
    assert!(targets.len() > 10);
    for target in targets {
        let query = ["$instance", "$listener", "$pool"]
            .iter()
            .fold(target["expr"].as_str().unwrap().to_owned(), |query, name| {
                query.replace(name, ".*")
            })
            .replace("$__rate_interval", "1m");
        let target =
            format!("/api/v1/query?query={}", utf8_percent_encode(&query, NON_ALPHANUMERIC));
        until(&format!("{query} has data"), || !ask(&target)["result"][0].is_null());
    }
}

#[test]
fn flapping_raises_an_alert_and_a_standby_replica_does_not() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("alerts.yaml"), ALERTS).unwrap();
    fs::write(directory.path().join("cases.yaml"), include_str!("scripts/alert_cases.yaml"))
        .unwrap();
    Process::run(tool("promtool").current_dir(&directory).args(["test", "rules", "cases.yaml"]))
        .output();
}
