//! Serves DNS and NTP on one address: that of a shared Service, and that of the node.

use std::net::{IpAddr, SocketAddr};

use crate::{kit::*, rig::*};

/// A DNS server and an NTP server outside the cluster.
struct Servers {
    names: dns::DnsUpstream,
    clock: UdpUpstream,
}

impl Servers {
    fn start() -> Self {
        Self { names: dns::DnsUpstream::named_at(outside(), "dns"), clock: clock_upstream("ntp") }
    }

    fn spec(&self, fields: &str) -> String {
        let (names, clock) = (self.names.address, self.clock.address);
        format!(
            "{fields}, loadbalancers: [{{protocol: DNS, port: 53, upstreams: ['{names}']}}, {{protocol: NTP, port: 123, upstreams: ['{clock}']}}]"
        )
    }
}

#[track_caller]
fn assert_serves_both(ip: IpAddr) {
    let (names, clock) = (SocketAddr::new(ip, 53), SocketAddr::new(ip, 123));
    eventually("the address answers", || answers_dns(names));
    assert_eq!(dns::ask(&udp_client(names), "a.test"), "dns");
    assert_eq!(ntp::poll(&udp_client(clock)), "ntp");
    assert!(is_open(names));
}

#[test]
fn dns_and_ntp_share_one_service_whose_address_is_in_the_status() {
    let (rig, servers) = (Rig::with_controller(), Servers::start());
    let service = "service: {clusterIP: 10.96.0.53, loadBalancerIP: 192.0.2.53, loadBalancerClass: example.com/lb, ipFamilies: [IPv4]}";
    rig.serve("lb", &servers.spec(service));
    assert_eq!(rig.kubectl("get services -o name"), "service/lb-evenkeel\n");
    let spec = rig.get("service/lb-evenkeel")["spec"].take();
    assert_eq!(
        ["type", "loadBalancerIP", "loadBalancerClass", "externalTrafficPolicy"]
            .map(|key| spec[key].as_str().unwrap()),
        ["LoadBalancer", "192.0.2.53", "example.com/lb", "Local"]
    );
    assert_serves_both([10, 96, 0, 53].into());

    rig.await_reason("lb", "Exposed", "NoAddress");
    assert!(rig.get("nginxlb/lb")["status"]["address"].is_null());
    rig.assign_address("service/lb-evenkeel", "192.0.2.53");
    rig.await_reason("lb", "Exposed", "LoadBalancer");
    assert!(rig.kubectl("get nginxlb/lb").contains(" 192.0.2.53 "));

    rig.serve(
        "lb",
        &servers.spec(&format!("service: {{clusterIP: 10.96.0.53, externalIPs: [{}]}}", node_ip())),
    );
    assert_serves_both(node_ip());
    rig.await_reason("lb", "SourcesEnforced", "ClientAddressKept");
    assert_eq!(
        rig.get("nginxlb/lb")["status"]["addresses"],
        serde_json::json!([node_ip(), "10.96.0.53"])
    );
}

#[test]
fn dns_and_ntp_are_served_on_the_hosts_network_only_if_the_controller_allows_it() {
    let (rig, servers) = (Rig::with_controller(), Servers::start());
    let on_every_node =
        servers.spec("hostNetwork: true, daemonSet: true, fastPath: {interfaces: [node0]}");
    rig.apply(&resource("lb", &on_every_node));
    let message = rig.await_reason("lb", "Ready", "InvalidSpec");
    for flag in ["--allow-host-network", "--allow-daemon-set", "--allow-fast-path"] {
        assert!(message.contains(flag), "{message}");
    }
    assert!(!rig.exists("configmaps,daemonsets,services -l nginxlb"));

    rig.enforce("privileged");
    rig.kubectl(
        "set env deployment/evenkeel-controller EVENKEEL_ALLOW_HOST_NETWORK=true EVENKEEL_ALLOW_DAEMON_SET=true EVENKEEL_ALLOW_FAST_PATH=true",
    );
    rig.ready("lb");
    assert_serves_both(node_ip());
    rig.await_reason("lb", "FastPathActive", "InKernel");
    assert_eq!(rig.get("nginxlb/lb")["status"]["address"], node_ip().to_string());

    // A second resource shares the node, and the first becomes a Deployment on the same ports.
    let (upstream, port) = (named_upstream("a"), free_port());
    let other = web(upstream.address).replace("port: 80", &format!("port: {port}"));
    rig.serve("other", &format!("hostNetwork: true, {other}"));
    assert_eq!(get(SocketAddr::new(node_ip(), port), "/").text(), "a");
    rig.serve("lb", &servers.spec("hostNetwork: true"));
    assert!(rig.exists("deployment/lb") && !rig.exists("daemonset/lb"));
    assert_serves_both(node_ip());
    rig.kubectl("delete nginxlbs --all");
    rig.await_pod_count("nginxlb", 0);
}

#[test]
fn a_pod_serves_until_a_replacement_on_the_hosts_network_or_in_a_daemon_set_is_ready() {
    let (rig, upstream) = (Rig::with_controller(), named_upstream("a"));
    rig.kubectl("set env deployment/evenkeel-controller EVENKEEL_ALLOW_DAEMON_SET=true EVENKEEL_ALLOW_HOST_NETWORK=true");
    rig.rolled_out("evenkeel-controller");
    let entries = web(upstream.address);
    rig.serve("lb", &entries);
    let load = load_on(rig.node_port("lb-80-nginx-service"));

    rig.apply(&resource("lb", &format!("hostNetwork: true, {entries}")));
    assert!(rig.await_reason("lb", "Ready", "PodsRefused").contains("PodSecurity"));
    assert_eq!(rig.pods("nginxlb=lb").len(), 1);
    rig.serve("lb", &entries);

    rig.apply(&resource(
        "lb",
        &format!("daemonSet: true, nodeSelector: {{role: none}}, {entries}"),
    ));
    rig.await_reason("lb", "Ready", "NoNodes");
    assert!(rig.exists("deployment/lb"));
    rig.serve("lb", &format!("daemonSet: true, {entries}"));
    rig.await_pod_count("nginxlb=lb", 1);
    assert!(!rig.exists("deployments,poddisruptionbudgets -l nginxlb"));
    load.finish();
}
