//! Tests the takeover of the nginx-based operator's objects. That operator's pods run our
//! replacement for the nginx image.

use std::net::SocketAddr;

use serde_json::Value;

use crate::{kit::*, rig::*};

/// Returns the objects that the nginx-based operator makes for a resource with a TCP, a UDP and an
/// HTTP entry. Port 99 is left over from a removed entry.
fn legacy_objects(name: &str, uid: &Value, node_port: u16) -> String {
    let metadata = |own: &str, more: &str| {
        let owner = format!(
            "{{apiVersion: fcloudy.com/v1alpha1, kind: NginxLB, name: {name}, uid: {uid}}}"
        );
        format!("metadata: {{name: {own}, ownerReferences: [{owner}]{more}}}")
    };
    let (labels, image) =
        (format!("labels: {{nginxlb: {name}, app: {name}}}"), setting("EVENKEEL_NGINX_IMAGE"));
    let mount = "{name: nginx-config, mountPath: /etc/nginx/nginx.conf, subPath: nginx.conf, readOnly: true}";
    let deployment = format!(
        "apiVersion: apps/v1, kind: Deployment, {}, spec: {{replicas: 2, selector: {{matchLabels: {{nginxlb: {name}}}}}, template: {{metadata: {{labels: {{nginxlb: {name}}}}},
         spec: {{containers: [{{name: nginx, image: '{image}', volumeMounts: [{mount}]}}], volumes: [{{name: nginx-config, configMap: {{name: nginx}}}}]}}}}}}",
        metadata(name, &format!(", {labels}"))
    );
    let service = |(port, kind, keys): (u16, &str, String)| {
        let metadata = metadata(&format!("{name}-{port}-nginx-service"), "");
        format!(
            "apiVersion: v1, kind: Service, {metadata}, spec: {{type: {kind}, selector: {{nginxlb: {name}}}, ports: [{{port: {port}, {keys}}}]}}"
        )
    };
    let services = [
        (53, "NodePort", format!("name: tcp-53, protocol: TCP, nodePort: {node_port}")),
        (123, "ClusterIP", "name: udp-123, protocol: UDP".into()),
        (80, "ClusterIP", "name: http-80, protocol: TCP".into()),
        (99, "ClusterIP", "name: tcp-99, protocol: TCP".into()),
    ];
    let route = format!(
        "apiVersion: route.openshift.io/v1, kind: Route, {}, spec: {{host: {name}.example.com, port: {{targetPort: http-80}}, to: {{kind: Service, name: {name}-80-nginx-service}}}}",
        metadata(&format!("{name}-80-nginx-route"), "")
    );
    services
        .map(service)
        .into_iter()
        .chain([deployment, route])
        .map(|object| format!("---\n{{{object}}}\n"))
        .collect::<Vec<_>>()
        .concat()
}

fn shared_config(owner: &Value, [tcp, udp, http]: [SocketAddr; 3]) -> String {
    let config = include_str!("../peers/nginx/operator.conf")
        .replace("127.0.0.1:@PORT_0@", "80")
        .replace("127.0.0.1:@PORT_1@ udp", "123 udp")
        .replace("127.0.0.1:@PORT_1@", "53");
    let config =
        [("@TCP_A@", tcp), ("@TCP_B@", tcp), ("@UDP_A@", udp), ("@UDP_B@", udp), ("@A@", http)]
            .iter()
            .fold(config, |config, (name, address)| config.replace(name, &address.to_string()));
    let config = config
        .replace("_log access", "_log /var/log/nginx/access")
        .replace("_log error", "_log /var/log/nginx/error")
        .replace("pid nginx", "pid /var/run/nginx");
    let owner = serde_json::json!({ "apiVersion": "fcloudy.com/v1alpha1", "kind": "NginxLB", "name": owner["name"], "uid": owner["uid"] });
    serde_json::json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "nginx", "ownerReferences": [owner] }, "data": { "nginx.conf": config } }).to_string()
}

#[test]
fn two_resources_of_one_namespace_are_taken_over_in_place_and_no_request_is_lost() {
    let mut rig = Rig::empty();
    let (tcp, udp) = (
        TcpUpstream::named_at(outside(), "tcp"),
        UdpUpstream::scripted_at(outside(), |request| request.reply(b"udp")),
    );
    let http = HttpUpstream::scripted_at(outside(), |request| {
        response(
            200,
            format!("{:?} {:?}", request.header("host"), request.header("x-forwarded-for")),
        )
    });
    let controller = rig.kustomized().replace("enforce: restricted", "enforce: baseline");
    rig.enforce("baseline");
    rig.install_crd("routes.crd.yaml", "route.openshift.io/v1", "Route");
    rig.install(&schemaless("fcloudy.com", "v1alpha1", "NginxLB"));
    rig.established(CRD);

    let resources = [("one", 32287), ("two", 32288)];
    for (name, node_port) in resources {
        let [tcp, udp, http] = [tcp.address, udp.address, http.address];
        rig.apply(&resource(name, &format!(
            "nginx_image: 'nginx:alpine', size: 2, loadbalancers: [{{protocol: TCP, port: 53, nodeport: {node_port}, upstreams: ['{tcp} weight=2']}},
             {{protocol: UDP, port: 123, upstreams: ['{udp}']}}, {{protocol: HTTP, port: 80, hostname: {name}.example.com, upstreams: ['{http}']}}]"
        )));
        let status = r#"{"status":{"conditions":[{"type":"Running","status":"True","reason":"Successful","ansibleResult":{"ok":5}}]}}"#;
        rig.kubectl(&format!("patch nginxlb/{name} --subresource status --type merge -p {status}"));
        let metadata = rig.get(&format!("nginxlb/{name}"))["metadata"].take();
        rig.apply(&shared_config(&metadata, [tcp, udp, http]));
        rig.kubectl_with("create -f -", &legacy_objects(name, &metadata["uid"], node_port))
            .unwrap();
        rig.rolled_out(name);
    }
    rig.kubectl(
        r#"patch route/one-80-nginx-route --type merge -p {"spec":{"tls":{"termination":"edge"}}}"#,
    );
    rig.kubectl("create deployment stranger --image none");
    rig.kubectl(r#"patch deployment/stranger -p {"spec":{"template":{"spec":{"volumes":[{"name":"a","configMap":{"name":"nginx"}}]}}}}"#);

    let (front, stream, datagrams) = (
        rig.cluster_ip("one-80-nginx-service", 80),
        rig.node_port("two-53-nginx-service"),
        rig.cluster_ip("two-123-nginx-service", 123),
    );
    eventually("every old pod serves", || {
        rig.pods("nginxlb").iter().all(|pod| is_open(pod_address(pod, 80))) && is_open(front)
    });
    let seen = || ask(front, "GET /", "Host: client\r\nX-Forwarded-For: router\r\n").text();
    assert_eq!(seen(), r#"Some("example-nginxlb-HTTP-80") Some("router")"#);
    let identities = |rig: &Rig| {
        rig.kubectl("get services,routes -o jsonpath={range.items[*]}{.metadata.name},{.metadata.uid},{.spec.clusterIP},{.spec.ports[0].nodePort};{end}")
    };
    let before: String =
        identities(&rig).split_inclusive(';').filter(|service| !service.contains("-99-")).collect();

    let load = load_on(front);
    rig.install(&controller);
    for (name, _) in resources {
        rig.await_reason(name, "Ready", "Serving");
        let resource = rig.get(&format!("nginxlb/{name}"));
        assert!(!resource["status"].to_string().contains("Running"));
        for pod in rig.pods(&format!("nginxlb={name}")) {
            assert_eq!(
                ["containers", "volumes"].map(|list| pod["spec"][list].as_array().unwrap().len()),
                [1, 1]
            );
            assert_eq!(pod["spec"]["containers"][0]["name"], "evenkeel");
        }
    }
    assert_eq!(identities(&rig), before);
    assert_eq!(rig.get("route/one-80-nginx-route")["spec"]["tls"]["termination"], "edge");
    rig.await_pod_count("nginxlb", 4);
    load.finish();
    assert_eq!(
        rig.get("service/one-80-nginx-service")["spec"]["selector"],
        serde_json::json!({ "nginxlb": "one" })
    );
    assert!(rig.get("deployment/one")["spec"]["minReadySeconds"].is_null());
    assert_eq!(
        [seen(), greeting(stream), udp_client(datagrams).ask()],
        [r#"Some("client") Some("router")"#, "tcp", "udp"]
    );

    assert!(rig.exists("configmap/nginx"));
    rig.kubectl("delete deployment/stranger");
    eventually("the shared ConfigMap is gone", || !rig.exists("configmap/nginx"));
    rig.kubectl(r#"patch nginxlb/one --type json -p [{"op":"add","path":"/spec/loadbalancers/2/upstreamHost","value":"example-nginxlb-HTTP-80"}]"#);
    rig.ready("one");
    assert_eq!(seen(), r#"Some("example-nginxlb-HTTP-80") Some("router")"#);
}
