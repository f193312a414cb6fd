//! The objects of a resource that has a shared Service, labels and annotations, or the host's network.

use serde_json::{Value, json};

use crate::{
    kit::*,
    resources::{objects, refusal, render, resource},
};

/// Returns a resource for DNS and HTTP that also has the `fields` of the spec, and of the HTTP `entry`.
fn with(fields: &Value, entry: &Value) -> Value {
    let entries = json!([
        { "protocol": "DNS", "port": 53, "upstreams": ["a"] },
        { "protocol": "HTTP", "port": 80, "upstreams": ["a"], "hostname": "a.example" },
    ]);
    let mut lb = resource("lb", &entries);
    let extend = |object: &mut Value, more: &Value| {
        object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone())
    };
    extend(&mut lb["spec"], fields);
    extend(&mut lb["spec"]["loadbalancers"][1], entry);
    lb
}

fn names(objects: &[Value]) -> Vec<String> {
    let name = |object: &Value| {
        format!(
            "{} {}",
            object["kind"].as_str().unwrap(),
            object["metadata"]["name"].as_str().unwrap()
        )
    };
    objects.iter().map(name).collect()
}

#[test]
fn one_service_has_every_port_and_is_the_backend_of_the_ingress() {
    let service = json!({ "service": { "loadBalancerIP": "192.0.2.1", "ipFamilyPolicy": "PreferDualStack", "annotations": { "a": "1" } } });
    let objects =
        objects(&with(&service, &json!({ "nodeport": 30080, "serviceAnnotations": { "b": "2" } })));
    assert_eq!(names(&objects)[3..], ["Service lb-evenkeel", "Ingress lb-80-ingress"]);
    let (service, spec) = (&objects[3], &objects[3]["spec"]);
    assert_eq!(service["metadata"]["annotations"], json!({ "a": "1", "b": "2" }));
    assert_eq!(
        [0, 1, 2].map(|index| &spec["ports"][index]["name"]),
        ["udp-53", "tcp-53", "http-80"]
    );
    assert_eq!(
        ["type", "ipFamilyPolicy", "externalTrafficPolicy"].map(|key| &spec[key]),
        ["LoadBalancer", "PreferDualStack", "Local"]
    );
    assert_eq!(spec["ports"][2]["nodePort"], 30080);
    assert_eq!(
        objects[4]["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"],
        "lb-evenkeel"
    );
}

#[test]
fn a_shared_service_warns_of_what_it_exposes_and_of_addresses_that_it_hides() {
    let warnings = |service: Value, entry: Value| {
        render(&with(&json!({ "service": service }), &entry), &[]).stderr
    };
    assert_eq!(warnings(json!({ "type": "LoadBalancer" }), json!({})), "");
    assert!(
        warnings(json!({}), json!({ "nodeport": 30080 })).contains("DNS 53: this entry is exposed")
    );
    let masqueraded = json!({ "externalIPs": ["192.0.2.1"], "externalTrafficPolicy": "Cluster" });
    assert!(
        warnings(masqueraded, json!({}))
            .contains("DNS 53: the limit to private addresses cannot be enforced")
    );
}

#[test]
fn entries_that_share_a_service_cannot_ask_for_different_traffic_policies() {
    let mut lb = with(
        &json!({ "service": { "type": "NodePort" } }),
        &json!({ "externalTrafficPolicy": "Local" }),
    );
    lb["spec"]["loadbalancers"][0]["externalTrafficPolicy"] = "Cluster".into();
    assert!(refusal(&lb).contains("differ in their externalTrafficPolicy"));
    lb["spec"]["service"]["externalTrafficPolicy"] = "Local".into();
    assert_eq!(objects(&lb)[3]["spec"]["externalTrafficPolicy"], "Local");
}

#[test]
fn labels_annotations_the_account_and_log_settings_reach_their_objects() {
    let fields = json!({
        "commonLabels": { "team": "net" }, "podLabels": { "tier": "edge" }, "podAnnotations": { "a": "1" },
        "serviceAccountName": "lb", "log": { "level": "warn", "access": "none" },
    });
    let lb = with(
        &fields,
        &json!({ "ingressAnnotations": { "b": "2" }, "routeAnnotations": { "c": "3" } }),
    );
    let objects = objects(&lb);
    assert!(objects.iter().all(|object| object["metadata"]["labels"]["team"] == "net"));
    assert!(!objects[0]["data"].to_string().contains("access_log"));
    let pod = &objects[1]["spec"]["template"];
    assert_eq!(
        [
            &pod["metadata"]["labels"]["team"],
            &pod["metadata"]["labels"]["tier"],
            &pod["metadata"]["annotations"]["a"]
        ],
        ["net", "edge", "1"]
    );
    assert_eq!(objects[1]["spec"]["selector"], json!({ "matchLabels": { "nginxlb": "lb" } }));
    assert_eq!(
        (&pod["spec"]["serviceAccountName"], &pod["spec"]["automountServiceAccountToken"]),
        (&"lb".into(), &false.into())
    );
    assert_eq!(
        pod["spec"]["containers"][0]["env"][1],
        json!({ "name": "EVENKEEL_LOG_LEVEL", "value": "warn" })
    );
    assert_eq!(objects[5]["metadata"]["annotations"], json!({ "b": "2" }));
    let with_routes: Vec<Value> =
        serde_saphyr::from_multiple(&render(&lb, &["--manifests", "--routes"]).output()).unwrap();
    assert_eq!(with_routes[5]["metadata"]["annotations"], json!({ "c": "3" }));
}

#[test]
fn a_pod_on_the_hosts_network_leaves_root_and_has_only_the_capabilities_that_it_needs() {
    let capabilities = |objects: &[Value]| {
        objects[1]["spec"]["template"]["spec"]["containers"][0]["securityContext"]["capabilities"]["add"].clone()
    };
    let plain = objects(&with(&json!({ "hostNetwork": true, "adminPort": 9000 }), &json!({})));
    assert_eq!(capabilities(&plain), json!(["NET_BIND_SERVICE", "SETGID", "SETUID"]));
    let config = plain[0]["data"]["evenkeel.toml"].as_str().unwrap();
    assert!(config.contains("user = \"65532:65532\"") && config.contains(":9000"), "{config}");

    let fast = objects(&with(
        &json!({ "hostNetwork": true, "daemonSet": true, "fastPath": { "interfaces": ["eth0"] } }),
        &json!({}),
    ));
    assert_eq!(
        names(&fast)[..3],
        ["ConfigMap lb-evenkeel", "DaemonSet lb", "Service lb-53-nginx-service"]
    );
    assert_eq!(
        capabilities(&fast),
        json!(["NET_BIND_SERVICE", "SETGID", "SETUID", "BPF", "NET_ADMIN"])
    );
}

#[test]
fn fields_that_contradict_each_other_or_the_controller_are_refused() {
    let none = json!({});
    let allow_list = json!({ "allowedSources": ["::1"], "ingressAnnotations": { "nginx.ingress.kubernetes.io/allowlist-source-range": "::/0" } });
    for (fields, entry, cause) in [
        (
            json!({ "podLabels": { "nginxlb": "other" } }),
            &none,
            "spec.podLabels: the controller finds its objects by the label nginxlb",
        ),
        (json!({ "commonLabels": { "team": "two words" } }), &none, "is not a valid label"),
        (
            json!({ "podAnnotations": { "fcloudy.com/nginxlb": "other" } }),
            &none,
            "only the controller may set",
        ),
        (json!({ "fastPath": { "interfaces": ["eth0"] } }), &none, "needs `hostNetwork: true`"),
        (
            json!({ "hostNetwork": true, "fastPath": { "interfaces": ["eth0, eth1"] } }),
            &none,
            "spec.fastPath.interfaces[0]: expected",
        ),
        (json!({ "adminPort": 80 }), &none, "an entry listens on port 80"),
        (
            json!({ "service": { "type": "NodePort", "loadBalancerIP": "192.0.2.1" } }),
            &none,
            "need type LoadBalancer",
        ),
        (
            json!({ "service": { "type": "ClusterIP" } }),
            &json!({ "nodeport": 30080 }),
            "needs a Service of type NodePort, but spec.service.type is ClusterIP",
        ),
        (
            json!({ "service": { "externalIPs": ["192.0.2.300"] } }),
            &none,
            "spec.service.externalIPs: expected an IP address",
        ),
        (json!({}), &allow_list, "would conflict with allowedSources"),
    ] {
        let error = refusal(&with(&fields, entry));
        assert!(error.contains(cause), "{fields}: {error}");
    }
}

#[test]
fn the_controller_refuses_a_default_that_kubernetes_would() {
    for (flag, cause) in [
        ("--default-label=team", "expected KEY=VALUE"),
        ("--default-label=team=two words", "up to 63 letters"),
        ("--default-label=nginxlb=a", "cannot be set"),
        ("--default-request=memory=64MB", "expected NAME=QUANTITY"),
        ("--default-limit=cpu=-1", "expected NAME=QUANTITY"),
    ] {
        let finished =
            Process::run(evenkeel().args(["controller", "--image=a", flag, "--namespace=?"]));
        assert!(
            finished.status.code() == Some(2) && finished.stderr.contains(cause),
            "{flag}: {}",
            finished.stderr
        );
    }
}
