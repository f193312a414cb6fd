//! Sends traffic to the pods behind a Service, while they come and go.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Instant,
};

use serde_json::{Value, json};

use crate::{kit::*, rig::*};

const ENTRY: &str = "loadbalancers: [{protocol: HTTP, port: 80, serviceType: NodePort, upstreamService: {name: app, port: 80}}]";

/// Starts an app whose pods answer with their names, behind the Service `app`.
fn start_app(rig: &Rig, replicas: u32) {
    let config = "admin.listen = ':9900'\nshutdown.delay = '3s'\nworkers = 1\n\
        [[listener]]\nprotocol = 'http'\nlisten = ':8080'\nrespond.body = '$hostname'";
    let container = json!({
        "name": "app",
        "image": setting("EVENKEEL_IMAGE"),
        "ports": [{ "name": "web", "containerPort": 8080 }],
        "readinessProbe": { "httpGet": { "path": "/readyz", "port": 9900 }, "periodSeconds": 1, "timeoutSeconds": 5 },
        "volumeMounts": [{ "name": "config", "mountPath": "/etc/evenkeel" }],
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
    });
    let pod = json!({
        "containers": [container],
        "volumes": [{ "name": "config", "configMap": { "name": "app" } }],
        "securityContext": { "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } },
    });
    let (metadata, labels) = (json!({ "name": "app" }), json!({ "app": "app" }));
    let template = json!({ "metadata": { "labels": labels }, "spec": pod });
    let items = json!([
        { "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "evenkeel.toml": config } },
        { "apiVersion": "v1", "kind": "Service", "metadata": metadata,
          "spec": { "selector": labels, "ports": [{ "port": 80, "targetPort": "web" }] } },
        { "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
          "spec": { "replicas": replicas, "selector": { "matchLabels": labels }, "template": template } },
    ]);
    rig.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
    rig.rolled_out("app");
}

fn status_of(pod: &Value) -> Value {
    serde_json::from_str(&get(pod_address(pod, 9900), "/status").text()).unwrap()
}

/// Waits until the upstreams of the `balancer` pod are exactly the app's pods, and all are up.
fn await_app_pods(rig: &Rig, balancer: &Value) {
    eventually("the balancer has the app's pods", || {
        let pods = rig.pods("app=app");
        let wanted: BTreeSet<_> =
            pods.iter().map(|pod| format!("{} up", pod_address(pod, 8080))).collect();
        let status = status_of(balancer);
        let describe = |own: &Value| {
            format!("{} {}", own["address"].as_str().unwrap(), own["state"].as_str().unwrap())
        };
        status["pools"][0]["upstreams"]
            .as_array()
            .unwrap()
            .iter()
            .map(describe)
            .collect::<BTreeSet<_>>()
            == wanted
    });
}

/// Sends 100 requests on one connection, and returns how many each pod has answered.
fn spread(front: SocketAddr) -> BTreeMap<String, usize> {
    let mut client = HttpClient::connect(front);
    let mut counts = BTreeMap::new();
    for _ in 0..100 {
        *counts.entry(client.get("/").text()).or_default() += 1;
    }
    counts
}

#[test]
fn a_rolling_update_of_the_app_loses_no_request_reloads_nothing_and_spreads_evenly() {
    let rig = Rig::with_controller();
    start_app(&rig, 5);
    rig.serve("lb", ENTRY);
    let balancer = rig.pods("nginxlb=lb").remove(0);
    let front = pod_address(&balancer, 80);
    await_app_pods(&rig, &balancer);
    let before = spread(front);
    assert_eq!(before.values().collect::<Vec<_>>(), [&20; 5]);

    let mut client = HttpClient::connect(front);
    let on_one_connection = Load::start(move || {
        let response = client.request("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx");
        assert_eq!(response.status(), 200);
        let_pass(10);
    });
    let on_new_connections = load_on(rig.node_port("lb-80-nginx-service"));
    rig.kubectl("rollout restart deployment/app");
    rig.rolled_out("app");
    rig.await_pod_count("app=app", 5);
    await_app_pods(&rig, &balancer);
    on_one_connection.finish();
    on_new_connections.finish();

    let after = spread(front);
    assert_eq!(after.values().collect::<Vec<_>>(), [&20; 5]);
    assert!(after.keys().all(|name| !before.contains_key(name)), "{before:?} {after:?}");
    assert_eq!(status_of(&balancer)["config"]["generation"], 1);
    assert!(!balancer["spec"]["volumes"].to_string().contains("serviceAccountToken"));
}

#[test]
fn pods_are_followed_from_before_their_service_exists_and_while_an_edit_cannot_be_applied() {
    let rig = Rig::with_controller();
    rig.serve("lb", ENTRY);
    assert_eq!(
        rig.await_reason("lb", "UpstreamsHealthy", "NoEndpoints"),
        "the Service app does not exist"
    );
    let balancer = rig.pods("nginxlb=lb").remove(0);
    assert_eq!(get(pod_address(&balancer, 80), "/").status(), 502);
    start_app(&rig, 4);
    await_app_pods(&rig, &balancer);
    rig.await_reason("lb", "UpstreamsHealthy", "NoneDown");

    let scale_down_to = |replicas: usize| {
        let began = Instant::now();
        rig.kubectl(&format!("scale deployment/app --replicas {replicas}"));
        eventually("a pod is no longer used", || {
            let upstreams = status_of(&balancer)["pools"][0]["upstreams"].take();
            upstreams.as_array().unwrap().iter().filter(|own| own["state"] == "up").count()
                == replicas
        });
        println!("the change was live after {:.1?}", began.elapsed());
        await_app_pods(&rig, &balancer);
    };
    scale_down_to(3);
    rig.apply(&resource("lb", &format!("hostNetwork: true, {ENTRY}")));
    assert!(rig.await_reason("lb", "Ready", "InvalidSpec").contains("--allow-host-network"));
    scale_down_to(2);

    // The pod rejects this config for its missing Secret, and so still needs the list for `app`.
    let broken =
        ENTRY.replace("name: app, port: 80}", "name: other, port: 80}, tls: {secretName: missing}");
    rig.apply(&resource("lb", &broken));
    rig.await_reason("lb", "Ready", "CrashLoopBackOff");
    scale_down_to(1);
    rig.serve("lb", ENTRY);
    eventually("the list that no pod uses is gone", || {
        !rig.get("configmap/lb-evenkeel")["data"].to_string().contains("other_80")
    });
    assert_eq!(status_of(&balancer)["config"]["generation"], 1);
}

#[test]
fn connections_to_a_cluster_ip_are_replaced_so_that_requests_move_between_its_pods() {
    let rig = Rig::with_controller();
    start_app(&rig, 4);
    let cluster_ip = rig.cluster_ip("app", 80);
    eventually("the cluster IP is open", || is_open(cluster_ip));
    rig.serve("lb", &web(cluster_ip));
    // One client connection stays on one worker, which needs only one connection to its upstream.
    let mut client = HttpClient::connect(pod_address(&rig.pods("nginxlb=lb")[0], 80));
    let first = client.get("/").text();
    eventually("another pod answers", || client.get("/").text() != first);
}

#[test]
fn a_controller_that_may_not_list_endpoints_says_so_and_leaves_the_lists_as_they_are() {
    let rig = Rig::with_controller();
    start_app(&rig, 1);
    rig.serve("lb", &format!("size: 0, {ENTRY}"));
    let lists = || rig.get("configmap/lb-evenkeel")["data"]["app_80_tcp.upstreams"].take();
    eventually("the pod is listed", || lists().as_str().unwrap().contains(":8080"));
    let before = lists();

    // The first release's role has no rule for EndpointSlices, DaemonSets or autoscalers.
    rig.kubectl(&format!(
        "apply --server-side --force-conflicts -f {}/config/rbac/controller.yaml",
        setting("EVENKEEL_RELEASED")
    ));
    rig.kubectl("rollout restart deployment/evenkeel-controller");
    assert!(rig.await_reason("lb", "Ready", "EndpointsUnknown").contains("forbidden"));
    assert_eq!(lists(), before);
    rig.serve(
        "plain",
        "size: 0, loadbalancers: [{protocol: TCP, port: 1, upstreams: ['192.0.2.1:1']}]",
    );
}
