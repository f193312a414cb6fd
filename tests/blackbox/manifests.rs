//! Holds the chart, the bundle and the kustomize files to their one source.

use std::fs;

use serde_json::Value;

use crate::kit::*;

pub fn file(path: &str) -> String {
    fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn yaml(path: &str) -> Value {
    serde_saphyr::from_str(&file(path)).unwrap()
}

pub const CSV: &str = "config/olm/bundle/manifests/evenkeel.clusterserviceversion.yaml";

#[test]
fn every_copy_of_the_crd_is_the_generated_one() {
    let printed = Process::run(evenkeel().arg("crd")).output();
    for directory in ["config/crd", "config/helm/evenkeel/crds", "config/olm/bundle/manifests"] {
        assert!(file(&format!("{directory}/nginxlbs.yaml")) == printed, "run `config/generate`");
    }
}

#[test]
fn every_field_of_the_crd_is_explained() {
    fn unexplained(schema: &Value) -> Vec<String> {
        let fields =
            schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten();
        fields
            .flat_map(|(name, field)| {
                unexplained(field)
                    .into_iter()
                    .chain(field["description"].is_null().then(|| name.clone()))
            })
            .collect()
    }
    let schema =
        yaml("config/crd/nginxlbs.yaml")["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    assert_eq!(unexplained(&schema), [""; 0]);
    let (spec, manual) = (&schema["properties"]["spec"]["properties"], file("docs/kubernetes.md"));
    for name in [spec, &spec["loadbalancers"]["items"]["properties"]]
        .into_iter()
        .flat_map(|fields| fields.as_object().unwrap().keys())
    {
        assert!(
            manual.contains(&format!("`{name}")) || manual.contains(&format!("{name}:")),
            "{name}"
        );
    }
}

#[test]
fn every_copy_of_the_roles_is_the_same_and_has_no_wildcard_and_no_secrets() {
    for name in ["controller", "leader", "tenants"] {
        assert!(
            file(&format!("config/helm/evenkeel/rbac/{name}.yaml"))
                == file(&format!("config/rbac/{name}.yaml")),
            "run `config/generate`"
        );
    }
    let rules = ["controller", "leader"]
        .map(|name| yaml(&format!("config/rbac/{name}.yaml"))["rules"].as_array().unwrap().clone());
    let rules = Value::from(rules.concat());
    assert_eq!(
        yaml(CSV)["spec"]["install"]["spec"]["permissions"][0]["rules"],
        rules,
        "copy the rules into {CSV}"
    );
    assert!(!rules.to_string().contains('*') && !rules.to_string().contains("secrets"));
}

#[test]
fn every_copy_of_the_alerts_is_the_same() {
    let alerts = "config/monitoring/alerts.yaml";
    assert!(
        file("config/helm/evenkeel/monitoring/alerts.yaml") == file(alerts)
            && yaml("config/monitoring/prometheus-rule.yaml")["spec"] == yaml(alerts),
        "run `config/generate`"
    );
}

#[test]
fn the_pod_monitor_and_the_network_policy_select_a_balancers_pods_and_their_admin_port() {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/config/samples/dns.yaml");
    let printed = Process::run(evenkeel().args(["render", "--manifests", sample])).output();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&printed).unwrap();
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let pod = &deployment["spec"]["template"];
    let (monitor, policy) = (
        yaml("config/monitoring/pod-monitor.yaml")["spec"].take(),
        yaml("config/samples/network-policy.yaml")["spec"].take(),
    );
    let assert_selects = |selector: &Value, pod: &Value| {
        for (key, value) in selector["matchLabels"].as_object().unwrap() {
            assert_eq!(&pod["metadata"]["labels"][key], value, "{key}");
        }
    };
    assert_selects(&monitor["selector"], pod);
    assert_selects(&policy["podSelector"], pod);
    assert_selects(
        &policy["ingress"][1]["from"][0]["podSelector"],
        &yaml("config/manager/deployment.yaml")["spec"]["template"],
    );
    assert_eq!(pod["metadata"]["labels"][monitor["podTargetLabels"][0].as_str().unwrap()], "dns");

    let ports = pod["spec"]["containers"][0]["ports"].as_array().unwrap();
    for name in
        [&monitor["podMetricsEndpoints"][0]["port"], &policy["ingress"][1]["ports"][0]["port"]]
    {
        assert!(ports.iter().any(|port| port["name"] == *name), "{name}");
    }
}

#[test]
fn the_bundle_runs_what_kustomize_does_and_all_have_this_version() {
    let mut pods = [
        yaml(CSV)["spec"]["install"]["spec"]["deployments"][0]["spec"].take(),
        yaml("config/manager/deployment.yaml")["spec"].take(),
    ];
    for pod in &mut pods {
        assert_eq!(
            pod["template"]["spec"]["containers"][0]["env"][1].take()["name"],
            "WATCH_NAMESPACE"
        );
    }
    assert_eq!(pods[0], pods[1]);
    let (version, image) =
        (env!("CARGO_PKG_VERSION"), concat!("evenkeel:", env!("CARGO_PKG_VERSION")));
    assert_eq!(
        [
            &pods[0]["template"]["spec"]["containers"][0]["image"],
            &yaml(CSV)["spec"]["relatedImages"][0]["image"]
        ],
        [image; 2]
    );
    assert_eq!(
        [&yaml(CSV)["spec"]["version"], &yaml("config/helm/evenkeel/Chart.yaml")["appVersion"]],
        [version; 2]
    );
    assert!(
        file("config/olm/catalog/evenkeel/catalog.yaml")
            .contains(&format!("name: evenkeel.v{version}\n"))
    );
}
