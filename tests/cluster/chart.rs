//! Tests what the Helm chart renders. These tests need `helm`, but no cluster.

use std::fs;

use serde_json::{Value, json};

use crate::rig::{ROOT, run};

/// Values that turn on every kind of object.
const ALL_OBJECTS: &str = "
serviceMonitor: {enabled: true}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
balancers: {lb: {loadbalancers: []}}
";

/// The objects that the chart renders for the release `ek` in the namespace `system`.
#[derive(Debug, PartialEq)]
struct Rendered(Vec<Value>);

impl Rendered {
    #[track_caller]
    fn new(values: &str) -> Self {
        Self::with_flags(values, &[]).unwrap()
    }

    fn with_flags(values: &str, flags: &[&str]) -> Result<Self, String> {
        let chart = format!("{ROOT}/config/helm/evenkeel");
        let arguments = ["template", "ek", chart.as_str(), "-n", "system", "-f", "-"];
        let text = run("helm", &[arguments.as_slice(), flags].concat(), values)?;
        Ok(Self(serde_saphyr::from_multiple(&text).unwrap()))
    }

    fn all(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|object| object["kind"] == kind).collect()
    }

    #[track_caller]
    fn one(&self, kind: &str) -> &Value {
        let found = self.all(kind);
        assert_eq!(found.len(), 1, "{kind}");
        found[0]
    }

    fn pod(&self) -> &Value {
        &self.one("Deployment")["spec"]["template"]
    }

    /// Returns the controller's arguments that start with `prefix`.
    fn arguments(&self, prefix: &str) -> Vec<&str> {
        let all = self.pod()["spec"]["containers"][0]["args"].as_array().unwrap();
        all.iter()
            .map(|flag| flag.as_str().unwrap())
            .filter(|flag| flag.starts_with(prefix))
            .collect()
    }
}

fn yaml(path: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(format!("{ROOT}/{path}")).unwrap()).unwrap()
}

#[test]
fn the_defaults_allow_nothing_and_add_no_labels_and_no_monitoring() {
    let chart = Rendered::new("");
    assert_eq!(
        chart.arguments(""),
        [
            "controller",
            "--admin=:9900",
            "--image=evenkeel:0.1.0",
            "--image-pull-policy=IfNotPresent"
        ]
    );
    let selector = &chart.one("Deployment")["spec"]["selector"]["matchLabels"];
    assert_eq!(chart.pod()["metadata"], json!({ "labels": selector }));
    assert_eq!(
        chart.one("ServiceAccount")["metadata"],
        json!({ "name": "ek-controller", "namespace": "system" })
    );
    for kind in ["ServiceMonitor", "PodMonitor", "PrometheusRule"] {
        assert!(chart.all(kind).is_empty(), "{kind}");
    }
}

/// `helm upgrade --reuse-values` renders without the keys that the installed chart lacked. A null
/// removes a key in the same way.
#[test]
fn values_that_lack_the_optional_keys_render_like_the_defaults() {
    let missing = "
image: {digest: null}
allowHostNetwork: null
allowDaemonSet: null
allowFastPath: null
commonLabels: null
balancerDefaults: null
podMonitor: null
prometheusRule: null
serviceAccount: null
log: null
podLabels: null
podAnnotations: null
priorityClassName: null
";
    assert_eq!(Rendered::new(missing), Rendered::new(""));
    let partial = Rendered::new(
        "serviceAccount: {create: null, name: own}\nbalancerDefaults: {resources: null, labels: {a: b}}",
    );
    assert_eq!(partial.one("ServiceAccount")["metadata"]["name"], "own");
    assert_eq!(partial.arguments("--default"), ["--default-label=a=b"]);
}

#[test]
fn common_labels_are_on_every_object_and_on_the_pods_but_in_no_selector() {
    for scope in ["", "watchNamespace: shop\n"] {
        let plain = Rendered::new(&format!("{ALL_OBJECTS}{scope}"));
        let labelled = Rendered::new(&format!("{ALL_OBJECTS}{scope}commonLabels: {{team: edge}}"));
        assert_eq!((plain.0.len(), labelled.0.len()), (13, 13));
        for (before, after) in plain.0.iter().zip(&labelled.0) {
            let mut labels = before["metadata"]["labels"].clone();
            labels["team"] = "edge".into();
            assert_eq!(after["metadata"]["labels"], labels, "{after}");
            assert_eq!(after["spec"]["selector"], before["spec"]["selector"]);
        }
        assert_eq!(labelled.pod()["metadata"]["labels"]["team"], "edge");
    }
}

#[test]
fn the_more_specific_labels_override_the_common_ones() {
    let chart = Rendered::new(
        "
commonLabels: {team: edge, tier: common}
podLabels: {tier: pod}
balancerDefaults: {labels: {tier: '', app.kubernetes.io/name: balancer}}
podMonitor: {enabled: true, labels: {tier: monitor}}
",
    );
    assert_eq!(chart.pod()["metadata"]["labels"]["tier"], "pod");
    assert_eq!(chart.one("Deployment")["metadata"]["labels"]["tier"], "common");
    assert_eq!(chart.one("PodMonitor")["metadata"]["labels"]["tier"], "monitor");
    assert_eq!(
        chart.arguments("--default"),
        [
            "--default-label=app.kubernetes.io/name=balancer",
            "--default-label=team=edge",
            "--default-label=tier="
        ]
    );
}

#[test]
fn numbers_and_booleans_become_the_strings_that_were_typed() {
    let values = "
commonLabels: {cost-center: 20260101}
podAnnotations: {prometheus.io/scrape: true}
nodeSelector: {edge: true}
balancerDefaults: {resources: {requests: {cpu: 0.5, memory: 134217728}, limits: {cpu: 1}}}
";
    let chart = Rendered::with_flags(values, &["--set", "podLabels.tier=1"]).unwrap();
    let pod = chart.pod();
    assert_eq!(pod["metadata"]["labels"]["tier"], "1");
    assert_eq!(pod["metadata"]["annotations"], json!({ "prometheus.io/scrape": "true" }));
    assert_eq!(pod["spec"]["nodeSelector"], json!({ "edge": "true" }));
    assert_eq!(
        chart.arguments("--default"),
        [
            "--default-label=cost-center=20260101",
            "--default-limit=cpu=1",
            "--default-request=cpu=0.5",
            "--default-request=memory=134217728"
        ]
    );
}

#[test]
fn a_value_that_cannot_work_is_refused_with_the_reason() {
    for (values, reason) in [
        ("commonLabels: {app.kubernetes.io/name: a}", "selects the controller's pods"),
        ("podLabels: {app.kubernetes.io/instance: a}", "selects the controller's pods"),
        ("commonLabels: {app.kubernetes.io/managed-by: a}", "selects the balancers' objects"),
        ("podLabels: {nginxlb: a}", "selects a balancer's pods"),
        ("balancerDefaults: {labels: {nginxlb: a}}", "selects a balancer's pods"),
        ("podLabels: {pod-template-hash: a}", "selects the pods of one revision"),
        ("commonLabels: {rbac.authorization.k8s.io/aggregate-to-view: true}", "selects the roles"),
        ("commonLabels: {'cost center': a}", "is not a label key"),
        ("commonLabels: {owner: a@example.com}", "a label's value is at most 63"),
        ("podLabels: {version: 1.10}", "put the value of version in quotes"),
        ("balancerDefaults: {resources: {limits: {memory: 64MB}}}", "is not a quantity"),
        ("image: {digest: abc}", "is not a digest"),
        ("podMonitor: {interval: 30}", "is not a duration"),
        ("serviceAccount: {create: false}", "serviceAccount.name is required"),
        ("log: {level: loud}", "debug"),
    ] {
        let error = Rendered::with_flags(values, &[]).unwrap_err();
        assert!(error.contains(reason), "{values}: {error}");
    }
}

#[test]
fn each_setting_of_the_controller_becomes_its_flag_or_field() {
    for (value, flag) in [
        ("allowHostNetwork", "--allow-host-network"),
        ("allowDaemonSet", "--allow-daemon-set"),
        ("allowFastPath", "--allow-fast-path"),
    ] {
        assert_eq!(Rendered::new(&format!("{value}: true")).arguments("--allow"), [flag]);
    }
    let chart = Rendered::new("log: {level: debug, format: json}\npriorityClassName: high");
    assert_eq!(chart.arguments("--log"), ["--log-level=debug", "--log-format=json"]);
    assert_eq!(chart.pod()["spec"]["priorityClassName"], "high");
}

#[test]
fn a_digest_pins_the_image_of_the_controller_and_of_the_balancers() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let chart = Rendered::new(&format!("image: {{tag: unused, digest: '{digest}'}}"));
    assert_eq!(chart.pod()["spec"]["containers"][0]["image"], format!("evenkeel@{digest}"));
    assert_eq!(chart.arguments("--image="), [format!("--image=evenkeel@{digest}")]);
}

#[test]
fn the_pods_and_the_bindings_use_the_named_service_account() {
    let created = Rendered::new("serviceAccount: {name: own, annotations: {a: b}}");
    assert_eq!(
        created.one("ServiceAccount")["metadata"],
        json!({ "name": "own", "namespace": "system", "annotations": { "a": "b" } })
    );
    let existing = Rendered::new("serviceAccount: {name: own, create: false}");
    assert!(existing.all("ServiceAccount").is_empty());
    for chart in [created, existing] {
        assert_eq!(chart.pod()["spec"]["serviceAccountName"], "own");
        for kind in ["ClusterRoleBinding", "RoleBinding"] {
            assert_eq!(chart.one(kind)["subjects"][0]["name"], "own");
        }
    }
}

#[test]
fn the_monitoring_objects_are_those_of_kustomize_for_the_watched_namespaces() {
    let chart = Rendered::new(ALL_OBJECTS);
    assert_eq!(chart.one("PrometheusRule")["spec"], yaml("config/monitoring/alerts.yaml"));
    assert_eq!(chart.one("PodMonitor")["spec"], yaml("config/monitoring/pod-monitor.yaml")["spec"]);

    let chart = Rendered::new("watchNamespace: shop\npodMonitor: {enabled: true, interval: 15s}");
    let spec = &chart.one("PodMonitor")["spec"];
    assert_eq!(spec["namespaceSelector"], json!({ "matchNames": ["shop"] }));
    assert_eq!(spec["podMetricsEndpoints"], json!([{ "port": "admin", "interval": "15s" }]));
}
