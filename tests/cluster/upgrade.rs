//! Upgrades the first release's controller and CRD while its balancers carry traffic.

use crate::{kit::*, rig::*};

#[test]
fn an_upgrade_from_the_first_release_keeps_every_object_and_loses_no_request() {
    let mut rig = Rig::empty();
    let released_image = setting("EVENKEEL_RELEASED_IMAGE");
    rig.install(&rig.kustomized_from(&setting("EVENKEEL_RELEASED"), &released_image));
    rig.established(CRD);
    rig.kubectl(r#"patch deployment/evenkeel-controller --type json -p [{"op":"add","path":"/spec/template/spec/containers/0/args/-","value":"--allow-custom-image"}]"#);
    rig.rolled_out("evenkeel-controller");

    let http = HttpUpstream::scripted_at(outside(), |request| {
        response(200, format!("{:?}", ["host", "x-forwarded-for"].map(|name| request.header(name))))
    });
    let tcp = TcpUpstream::named_at(outside(), "tcp");
    let names = dns::DnsUpstream::named_at(outside(), "dns");
    let entries = format!(
        "loadbalancers: [
           {{protocol: HTTP, port: 80, serviceType: NodePort, hostname: a.example, upstreamHost: inner, upstreams: ['{} weight=2']}},
           {{protocol: TCP, port: 5432, serviceType: NodePort, upstreams: ['{}']}},
           {{protocol: DNS, port: 53, nodeport: 30053, upstreams: ['{}']}}]",
        http.address, tcp.address, names.address
    );
    rig.serve("lb", &format!("size: 2, {entries}"));
    rig.serve("tls", "size: 0, loadbalancers: [{protocol: HTTP, port: 443, tls: {secretName: a}, upstreams: ['192.0.2.1']}]");
    rig.serve("pinned", &format!("image: '{released_image}', {}", web(http.address)));

    let [front, stream, resolver] =
        [80, 5432, 53].map(|port| rig.node_port(&format!("lb-{port}-nginx-service")));
    let traffic = || {
        [
            ask(front, "GET /", "X-Forwarded-For: router\r\n").text(),
            greeting(stream),
            dns::ask(&udp_client(resolver), "a.test"),
        ]
    };
    let objects = |rig: &Rig| {
        rig.kubectl(
            "get nginxlbs,configmaps,deployments,poddisruptionbudgets,services,ingresses -o \
             jsonpath={range.items[*]}{.kind},{.metadata.name},{.metadata.uid},{.spec.clusterIP},{.spec.ports},{.spec.loadbalancers};{end}",
        )
    };
    let (old_traffic, old_objects) = (traffic(), objects(&rig));
    assert_eq!(old_traffic, [r#"[Some("inner"), Some("router")]"#, "tcp", "dns"]);
    let queries = Load::start(move || {
        assert_eq!(dns::ask(&udp_client(resolver), "a.test"), "dns");
        let_pass(20);
    });
    let loads = [load_on(front), load_on(rig.node_port("pinned-80-nginx-service")), queries];

    rig.install(
        &rig.kustomized()
            .replace("- --admin=:9900", "- --admin=:9900\n        - --allow-custom-image"),
    );
    eventually("every pod is the new controller's", || {
        rig.pods("nginxlb").iter().all(|pod| pod["spec"]["containers"][0]["env"].is_array())
    });
    for name in ["lb", "pinned"] {
        rig.rolled_out(name);
        rig.await_reason(name, "Ready", "Serving");
    }
    rig.await_pod_count("nginxlb", 3);
    loads.into_iter().for_each(Load::finish);

    let image_of = |name: &str| {
        rig.pods(&format!("nginxlb={name}"))[0]["spec"]["containers"][0]["image"].clone()
    };
    assert_eq!(["lb", "pinned"].map(image_of), [setting("EVENKEEL_IMAGE"), released_image]);
    rig.await_event("ForwardingHeadersUnset");
    assert_eq!(traffic(), old_traffic);
    assert_eq!(objects(&rig), old_objects);
}
