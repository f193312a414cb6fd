//! A failure is reported in the status and in events, affects no other resource, and causes no
//! repeated writes.

use crate::{kit::*, rig::*};

/// Returns the API server's count of write requests for the kinds that the controller writes,
/// except Leases.
fn writes(rig: &Rig) -> u64 {
    let kinds =
        ["nginxlbs", "configmaps", "services", "deployments", "poddisruptionbudgets", "ingresses"]
            .map(|kind| format!("resource=\"{kind}\""));
    let is_write = |line: &&str| {
        line.starts_with("apiserver_request_total{")
            && !["GET", "LIST", "WATCH"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
            && (kinds.iter().any(|kind| line.contains(kind))
                || line.contains("group=\"events.k8s.io\"")
                || (line.contains("resource=\"pods\"") && line.contains("subresource=\"\"")))
    };
    rig.kubectl("get --raw /metrics")
        .lines()
        .filter(is_write)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

#[test]
fn a_resource_that_cannot_be_read_keeps_its_workload_and_at_rest_nothing_is_written() {
    let (mut rig, upstream) = (Rig::with_controller(), named_upstream("a"));
    rig.install(&schemaless("fcloudy.com", "v1alpha1", "NginxLB"));
    rig.serve("bad", &web(upstream.address));
    let front = rig.node_port("bad-80-nginx-service");

    rig.kubectl("scale deployment/evenkeel-controller --replicas 0");
    let bad = resource("bad", &web(upstream.address).replace("port: 80", "port: 70000"));
    eventually("the schema is gone", || rig.kubectl_with("apply -f -", &bad).is_ok());
    rig.apply(
        &(resource("good", &web(upstream.address))
            + &resource("idle", &format!("size: 0, {}", web(upstream.address)))),
    );
    rig.apply(&resource(
        "unpullable",
        &format!("imagePullPolicy: Never, image: other, {}", web(upstream.address)),
    ));
    rig.kubectl("scale deployment/evenkeel-controller --replicas 1");
    rig.ready("good");
    rig.ready("idle");
    let message = rig.await_reason("bad", "Ready", "InvalidSpec");
    assert!(
        message.starts_with("spec.loadbalancers[0].port: expected a port from 1 to 65535"),
        "{message}"
    );
    assert!(
        rig.await_reason("unpullable", "Ready", "InvalidSpec").contains("--allow-custom-image")
    );
    rig.await_event("InvalidSpec");
    assert_eq!(get(front, "/").text(), "a");

    // The objects of earlier tests may still be being deleted.
    eventually("all has settled", || {
        let before = writes(&rig);
        let_pass(6000);
        writes(&rig) == before
            && !rig.exists("namespaces --field-selector status.phase=Terminating")
    });
    // The count includes Kubernetes' own writes, such as the status of a Deployment whose pod has
    // missed a probe. A write that the controller repeats would show in every one of these minutes.
    let is_quiet_for_a_minute = |_| {
        let before = writes(&rig);
        let_pass(60_000);
        writes(&rig) == before
    };
    assert!((0..3).any(is_quiet_for_a_minute), "something is written every minute");
    let before = writes(&rig);
    rig.kubectl("delete service/good-80-nginx-service");
    eventually("it is back, which the count shows", || {
        rig.exists("service/good-80-nginx-service") && writes(&rig) >= before + 2
    });
}

#[test]
fn a_taken_name_a_taken_node_port_and_a_missing_image_show_in_status_and_events() {
    let rig = Rig::with_controller();
    let entry =
        "loadbalancers: [{protocol: TCP, port: 1, nodeport: 30001, upstreams: ['192.0.2.1:1']}]";
    rig.kubectl("create service nodeport blocker --tcp 1 --node-port 30001");
    rig.kubectl("create configmap second-evenkeel --from-literal a=b");
    let theirs = rig.get("configmap/second-evenkeel");
    rig.apply(
        &["first", "second"].map(|name| resource(name, &format!("size: 0, {entry}"))).concat(),
    );

    assert!(
        rig.await_reason("first", "Ready", "NodePortTaken").starts_with("node port 30001 is taken")
    );
    assert!(
        rig.await_reason("second", "Ready", "NameTaken")
            .starts_with("the ConfigMap second-evenkeel is not owned by this NginxLB")
    );
    assert!(rig.get("configmap/second-evenkeel") == theirs && !rig.exists("deployment/second"));
    rig.kubectl("delete service/blocker");
    rig.ready("first");

    rig.kubectl(
        "set env deployment/evenkeel-controller RELATED_IMAGE_EVENKEEL=localhost/missing:1",
    );
    rig.rolled_out("evenkeel-controller");
    rig.apply(&resource("first", entry));
    assert!(
        rig.await_reason("first", "Ready", "ImagePullBackOff")
            .starts_with("the image localhost/missing:1 cannot be pulled")
    );
    for reason in ["NodePortTaken", "NameTaken", "ImagePullBackOff"] {
        rig.await_event(reason);
    }
}

#[test]
fn two_events_with_one_reason_each_keep_their_words() {
    let rig = Rig::with_controller();
    let entries = [1, 2].map(|port| {
        format!("{{protocol: TCP, port: {port}, hostname: a, upstreams: ['192.0.2.1:1']}}")
    });
    rig.serve("lb", &format!("size: 0, loadbalancers: [{}]", entries.join(", ")));
    eventually("both entries are named", || {
        let events = rig.kubectl("get events --field-selector reason=HostnameUnused");
        events.contains("TCP 1:") && events.contains("TCP 2:")
    });
}
