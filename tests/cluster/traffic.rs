//! Sends real traffic through the pods that the controller makes for a resource.

use std::time::Instant;

use serde_json::Value;

use crate::{kit::*, rig::*};

#[test]
fn every_protocol_passes_through_pods_and_node_ports_and_all_goes_with_the_resource() {
    let rig = Rig::with_controller();
    let (web, tcp, names) = (
        named_upstream("web"),
        TcpUpstream::named_at(outside(), "tcp"),
        dns::DnsUpstream::named_at(outside(), "dns"),
    );
    let udp = UdpUpstream::scripted_at(outside(), |request| request.reply(b"udp"));
    let clock = clock_upstream("ntp");
    let entries = [("HTTP", 80, web.address), ("TCP", 5432, tcp.address), ("UDP", 514, udp.address), ("DNS", 53, names.address), ("NTP", 123, clock.address)]
        .map(|(protocol, port, upstream)| format!("{{protocol: {protocol}, port: {port}, serviceType: NodePort, upstreams: ['{upstream}']}}"));
    rig.serve(
        "lb",
        &format!("nginx_image: nginx, size: 2, loadbalancers: [{}]", entries.join(", ")),
    );
    rig.await_event("NginxImageUnused");

    let node_ports =
        [80, 5432, 514, 53].map(|port| rig.node_port(&format!("lb-{port}-nginx-service")));
    let pods = rig.pods("nginxlb=lb");
    assert_eq!(pods.len(), 2);
    for [http, tcp, udp, dns] in pods
        .iter()
        .map(|pod| [80, 5432, 514, 53].map(|port| pod_address(pod, port)))
        .chain([node_ports])
    {
        assert_eq!(
            [
                get(http, "/").text(),
                greeting(tcp),
                udp_client(udp).ask(),
                dns::ask(&udp_client(dns), "a.test")
            ],
            ["web", "tcp", "udp", "dns"]
        );
    }
    assert_eq!(ntp::poll(&udp_client(pod_address(&pods[0], 123))), "ntp");
    assert_eq!(rig.get("service/lb-123-nginx-service")["spec"]["externalTrafficPolicy"], "Local");

    rig.kubectl("scale nginxlb/lb --replicas 1");
    rig.ready("lb");
    assert_eq!(rig.pods("nginxlb=lb").len(), 1);
    eventually("the upstreams of TCP and UDP, which have no check, are counted apart", || {
        let status = rig.get("nginxlb/lb")["status"].take();
        ["replicas", "upstreams", "healthyUpstreams", "uncheckedUpstreams"]
            .map(|key| status[key].as_u64())
            == [1, 5, 3, 2].map(Some)
    });
    assert!(rig.await_reason("lb", "UpstreamsHealthy", "Unchecked").contains("of tcp-5432"));
    eventually("the last pod may be evicted", || {
        rig.get("poddisruptionbudget/lb")["status"]["disruptionsAllowed"] == 1
    });

    let address = web.address;
    drop(web);
    assert_eq!(
        rig.await_reason("lb", "UpstreamsHealthy", "UpstreamsDown"),
        format!("down: {address} of http-80")
    );
    rig.await_reason("lb", "Ready", "Serving");

    rig.kubectl("delete nginxlb/lb");
    eventually("its objects are gone", || {
        !rig.exists("configmaps,deployments,services,poddisruptionbudgets -l nginxlb=lb")
    });
}

#[test]
fn an_edit_restarts_no_pod_and_neither_it_nor_a_rolling_restart_loses_a_request() {
    let (rig, upstreams) = (Rig::with_controller(), ["a", "b", "c"].map(named_upstream));
    rig.serve("lb", &format!("size: 2, {}", web(upstreams[0].address)));
    let front = rig.node_port("lb-80-nginx-service");
    let lives = || {
        rig.pods("nginxlb=lb")
            .iter()
            .map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone())
            .collect::<Vec<Value>>()
    };
    let (load, before) = (load_on(front), lives());

    for (upstream, name, port) in [(&upstreams[1], "b", 81), (&upstreams[2], "c", 82)] {
        let (began, address) = (Instant::now(), upstream.address);
        let another = format!(", {{protocol: HTTP, port: {port}, upstreams: ['{address}']}}]");
        rig.serve("lb", &format!("size: 2, {}{another}", web(address).strip_suffix(']').unwrap()));
        println!("the edit was live after {:.1?}", began.elapsed());
        // `Ready` means that every pod serves the new config, so there is no need to wait.
        for pod in rig.pods("nginxlb=lb") {
            assert_eq!([80, port].map(|port| get(pod_address(&pod, port), "/").text()), [name; 2]);
        }
    }
    assert_eq!(lives(), before);
    assert!(
        rig.pods("nginxlb=lb")
            .iter()
            .all(|pod| pod["metadata"]["annotations"]["fcloudy.com/config"].is_string())
    );

    // Set an arbitrary UID, as OpenShift does. This also replaces every pod.
    rig.kubectl(r#"patch deployment/lb -p {"spec":{"template":{"spec":{"securityContext":{"runAsUser":1000680000}}}}}"#);
    rig.rolled_out("lb");
    rig.await_pod_count("nginxlb=lb", 2);
    load.finish();
    assert!(
        rig.pods("nginxlb=lb")
            .iter()
            .all(|pod| pod["spec"]["securityContext"]["runAsUser"] == 1_000_680_000)
    );
}

#[test]
fn a_missing_secret_is_named_and_tls_works_once_it_is_there() {
    let (rig, upstream, authority) =
        (Rig::with_controller(), named_upstream("a"), tls::Authority::new());
    rig.apply(&resource("lb", &format!("loadbalancers: [{{protocol: HTTP, port: 443, tls: {{secretName: shop.tls}}, upstreams: ['{}']}}]", upstream.address)));
    let message = rig.await_reason("lb", "Ready", "CrashLoopBackOff");
    assert!(message.contains("shop.tls/tls.crt"), "{message}");
    rig.await_event("ForwardingHeadersUnset");

    let pair = authority.issue("shop.test");
    let secret = serde_json::json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": "shop.tls" }, "stringData": { "tls.crt": pair.cert, "tls.key": pair.key } });
    rig.apply(&secret.to_string());
    rig.ready("lb");
    let mut stream = authority
        .client()
        .connect(pod_address(&rig.pods("nginxlb=lb")[0], 443), "shop.test")
        .unwrap();
    assert_eq!(tls::get(&mut stream, "/").unwrap().text(), "a");
}
