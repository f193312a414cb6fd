//! Tests the Helm chart, the OLM bundle, and the two images without a controller. All other tests
//! install with kustomize.

use std::fs;

use serde_json::{Value, json};

use crate::{kit::*, rig::*};

/// A Helm release. Dropping it uninstalls it, because it has roles that deleting the namespace
/// would leave behind.
struct Release(String);

impl Release {
    fn helm(&self, arguments: &str, values: &str) -> Result<String, String> {
        run(
            "helm",
            &["-n", &self.0].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>(),
            values,
        )
    }

    /// Installs or upgrades the release, waits until it is ready, and rolls it back if it is not.
    fn upgrade(&self, flags: &str, values: &str) -> Result<String, String> {
        self.upgrade_with_flags(&format!("--wait --rollback-on-failure {flags}"), values)
    }

    fn upgrade_with_flags(&self, flags: &str, values: &str) -> Result<String, String> {
        let (name, tag) = image();
        let image = format!("--set-string image.repository={name},image.tag={tag}");
        self.helm(
            &format!("upgrade --install ek {ROOT}/config/helm/evenkeel {image} {flags} -f -"),
            values,
        )
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let _ = self.helm("uninstall ek --ignore-not-found", "");
    }
}

fn file(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

#[test]
fn helm_installs_with_a_balancer_rolls_back_upgrades_the_crd_and_leaves_traffic_running() {
    let (rig, upstream) = (Rig::empty(), named_upstream("a"));
    let (release, values) = (
        Release(rig.namespace.clone()),
        format!("balancers: {{lb: {{{}}}}}", web(upstream.address)),
    );
    assert!(release.upgrade("--timeout 2m", "imaeg: {}").unwrap_err().contains("imaeg"));
    release.upgrade("--timeout 2m", &values).unwrap();
    rig.ready("lb");
    let load = load_on(rig.node_port("lb-80-nginx-service"));

    assert!(
        release
            .upgrade("--timeout 15s --set nodeSelector.no=node", &values)
            .unwrap_err()
            .contains("rolled back")
    );
    rig.rolled_out("ek-controller");

    let field =
        "              newField:\n                type: string\n              nodeSelector:\n";
    let crd = release
        .helm(&format!("show crds {ROOT}/config/helm/evenkeel"), "")
        .unwrap()
        .replace("              nodeSelector:\n", field);
    rig.kubectl_with("apply --server-side --force-conflicts --field-manager helm -f -", &crd)
        .unwrap();
    eventually("the new field is stored", || {
        rig.kubectl(r#"patch nginxlb/lb --type merge -p {"spec":{"newField":"x"}}"#);
        rig.get("nginxlb/lb")["spec"]["newField"] == "x"
    });
    rig.ready("lb");

    rig.kubectl("create rolebinding editor --clusterrole edit --user editor");
    rig.kubectl("create rolebinding viewer --clusterrole view --user viewer");
    let may = |what: &str| rig.kubectl_with(&format!("auth can-i {what}"), "").is_ok();
    assert_eq!(
        [
            "create nginxlbs --as editor",
            "list nginxlbs --as editor",
            "list nginxlbs --as viewer",
            "create nginxlbs --as viewer"
        ]
        .map(may),
        [true, true, true, false]
    );

    release.helm("uninstall ek --wait", "").unwrap();
    assert!(
        !rig.exists("deployment/ek-controller")
            && rig.exists("nginxlb/lb")
            && rig.pods("nginxlb=lb").len() == 1
    );
    load.await_more(100);
    load.finish();
}

#[test]
fn helm_can_keep_to_one_namespace_and_follow_the_earlier_operators_crd() {
    let (mut rig, upstream) = (Rig::empty(), named_upstream("a"));
    rig.install_crd(
        "monitoring.coreos.com_servicemonitors.yaml",
        "monitoring.coreos.com/v1",
        "ServiceMonitor",
    );
    rig.apply(&schemaless("fcloudy.com", "v1alpha1", "NginxLB"));
    rig.established(CRD);
    rig.apply(&resource("old", &web(upstream.address)));
    let (release, uid) =
        (Release(rig.namespace.clone()), rig.get("nginxlb/old")["metadata"]["uid"].take());

    rig.kubectl_with(
        "apply --server-side --force-conflicts --field-manager helm -f -",
        &release.helm(&format!("show crds {ROOT}/config/helm/evenkeel"), "").unwrap(),
    )
    .unwrap();
    release
        .upgrade(
            "--timeout 2m",
            &format!(
                "{{watchNamespace: {}, aggregateRoles: false, serviceMonitor: {{enabled: true}}}}",
                rig.namespace
            ),
        )
        .unwrap();
    rig.ready("old");
    assert_eq!(
        (
            get(rig.node_port("old-80-nginx-service"), "/").text(),
            rig.get("nginxlb/old")["metadata"]["uid"].take()
        ),
        ("a".into(), uid)
    );
    assert!(
        rig.exists("servicemonitor/ek-controller")
            && !release.helm("get manifest ek", "").unwrap().contains("ClusterRole")
    );
    assert!(rig.kubectl_with("apply -f -", &resource("bad", "size: -1")).is_err());
}

/// Returns a policy that refuses every object without the label `team` in `namespace`, and a quota
/// that refuses every pod without requests and a memory limit.
fn label_policy_and_quota(namespace: &str) -> String {
    // Helm keeps its record of a release in a Secret, and Kubernetes labels the rest by itself.
    let kinds = "pods, services, configmaps, serviceaccounts, deployments, poddisruptionbudgets, ingresses, leases, roles, rolebindings, nginxlbs";
    format!(
        "---
{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {{name: team}}, spec: {{
  matchConstraints: {{resourceRules: [{{apiGroups: ['*'], apiVersions: ['*'], operations: [CREATE], scope: Namespaced, resources: [{kinds}]}}]}},
  validations: [{{expression: \"has(object.metadata.labels) && 'team' in object.metadata.labels\", message: the label team is required}}]}}}}
---
{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {{name: team}}, spec: {{policyName: team,
  validationActions: [Deny], matchResources: {{namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}}}}}}}
---
{{apiVersion: v1, kind: ResourceQuota, metadata: {{name: quota}}, spec: {{hard: {{requests.cpu: 1, requests.memory: 1Gi, limits.memory: 2Gi}}}}}}"
    )
}

#[test]
fn helm_installs_and_serves_where_a_label_is_required_and_there_is_a_quota() {
    let (mut rig, upstream) = (Rig::empty(), named_upstream("a"));
    eventually("the namespace has its CA", || rig.exists("configmap/kube-root-ca.crt"));
    rig.install(&label_policy_and_quota(&rig.namespace));
    eventually("the policy is in force", || {
        rig.kubectl_with("create configmap bare --dry-run=server", "").is_err()
    });
    let release = Release(rig.namespace.clone());
    let entries = web(upstream.address).replace("port: 80", "port: 80, hostname: a.example");
    let values = format!("commonLabels: {{team: platform}}\nbalancers: {{lb: {{{entries}}}}}\n");
    // The quota refuses the balancer's pods, so Helm would wait in vain for it to be ready.
    release.upgrade_with_flags("--timeout 2m", &values).unwrap();
    assert!(rig.await_reason("lb", "Ready", "PodsRefused").contains("must specify"));

    let defaults = "balancerDefaults: {resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 256Mi}}}";
    release.upgrade("--timeout 2m", &(values + defaults)).unwrap();
    rig.ready("lb");
    assert_eq!(get(rig.node_port("lb-80-nginx-service"), "/").text(), "a");

    let own = r#"{"spec":{"commonLabels":{"team":"shop"},"podLabels":{"tier":"edge"},"log":{"format":"json"}}}"#;
    rig.kubectl(&format!("patch nginxlb/lb --type merge -p {own}"));
    rig.ready("lb");
    assert_eq!(rig.pods("team=shop,tier=edge").len(), 1);
    assert_eq!(rig.kubectl("get configmaps,deployments,poddisruptionbudgets,services,ingresses -l team=shop -o name").lines().count(), 5);
    assert!(rig.kubectl("logs -l tier=edge").starts_with('{'));
}

#[test]
fn helm_takes_a_number_for_an_images_tag() {
    let chart = format!("{ROOT}/config/helm/evenkeel");
    let objects = run("helm", &["template", &chart, "-f", "-"], "image: {tag: 20260101}").unwrap();
    assert_eq!(objects.matches("evenkeel:20260101\"").count(), 2, "{objects}");
}

#[test]
fn the_bundles_objects_are_accepted_and_its_deployment_runs_on_its_permissions() {
    let (mut rig, upstream) = (Rig::empty(), named_upstream("a"));
    for (version, kind) in [
        ("v1alpha1", "ClusterServiceVersion"),
        ("v1alpha1", "CatalogSource"),
        ("v1", "OperatorGroup"),
        ("v1alpha1", "Subscription"),
    ] {
        rig.install_crd(
            &format!("operators.coreos.com_{}s.yaml", kind.to_lowercase()),
            &format!("operators.coreos.com/{version}"),
            kind,
        );
    }
    rig.install(&file("config/olm/bundle/manifests/nginxlbs.yaml"));
    rig.apply(&file("config/olm/subscription.yaml").replace("evenkeel-system", &rig.namespace));
    rig.apply(
        &file("config/olm/bundle/manifests/evenkeel.clusterserviceversion.yaml")
            .replace("evenkeel:0.1.0", &setting("EVENKEEL_IMAGE")),
    );

    // Do what OLM would do for an OperatorGroup that targets only this namespace.
    let csv = rig.get("clusterserviceversion/evenkeel.v0.1.0");
    let (permissions, mut deployment) = (
        &csv["spec"]["install"]["spec"]["permissions"][0],
        csv["spec"]["install"]["spec"]["deployments"][0].clone(),
    );
    let account = permissions["serviceAccountName"].as_str().unwrap();
    rig.kubectl(&format!("create serviceaccount {account}"));
    rig.apply(&json!({ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": { "name": "csv" }, "rules": permissions["rules"] }).to_string());
    rig.kubectl(&format!(
        "create rolebinding csv --role csv --serviceaccount {}:{account}",
        rig.namespace
    ));
    deployment["spec"]["template"]["metadata"]["annotations"]["olm.targetNamespaces"] =
        rig.namespace.as_str().into();
    rig.apply(&json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": deployment["name"] }, "spec": deployment["spec"] }).to_string());

    rig.serve("lb", &web(upstream.address));
    assert_eq!(get(rig.node_port("lb-80-nginx-service"), "/").text(), "a");
    let examples: Vec<Value> =
        serde_json::from_str(csv["metadata"]["annotations"]["alm-examples"].as_str().unwrap())
            .unwrap();
    rig.kubectl_with("apply --dry-run=server -f -", &examples[0].to_string()).unwrap();
}

#[test]
fn the_sample_sidecar_follows_its_config_map() {
    let (rig, image) = (Rig::empty(), setting("EVENKEEL_IMAGE"));
    let app = format!(
        "'{}'\n          securityContext: {{runAsUser: 4711, ",
        setting("EVENKEEL_NGINX_IMAGE")
    );
    let sample = file("config/samples/sidecar.yaml")
        .replace("evenkeel:0.1.0", &image)
        .replace("your-app:1.0\n          securityContext: {", &app);
    let sample = sample.replace("127.0.0.1:3000", "127.0.0.1:80").replace("        runAsNonRoot: true\n", "        runAsNonRoot: true\n        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: '0'}]\n");
    rig.apply(&sample);
    rig.rolled_out("app");
    let pod = rig.pods("app=app").remove(0);
    let (front, name) = (pod_address(&pod, 8080), pod["metadata"]["name"].as_str().unwrap());
    eventually("the stock page of the other image is served", || {
        get(front, "/").text().contains("in place of nginx")
    });

    rig.apply(&sample.replace("gzip = true", "response_headers.set.X-New = '1'"));
    eventually("the edit applies", || {
        rig.kubectl(&format!("annotate --overwrite pod/{name} refresh={}", fastrand::u32(..)));
        get(front, "/").header("x-new").is_some()
    });
    assert_eq!(rig.pods("app=app")[0]["status"]["initContainerStatuses"][0]["restartCount"], 0);
}

#[test]
fn the_nginx_image_runs_scripts_expands_templates_and_takes_nginxs_commands() {
    let (rig, upstream) = (Rig::empty(), named_upstream("a"));
    rig.enforce("baseline");
    let files = json!({ "10-port.envsh": "export PORT=8080", "default.conf.template": "server { listen $PORT; location / { proxy_pass http://${APP}; } }" });
    rig.apply(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "files" }, "data": files }).to_string());
    rig.apply(&format!(
        "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: nginx, labels: {{app: nginx}}}}, spec: {{volumes: [{{name: files, configMap: {{name: files, defaultMode: 0755}}}}],
         containers: [{{name: nginx, image: '{}', env: [{{name: APP, value: '{}'}}], readinessProbe: {{periodSeconds: 1, exec: {{command: [wget, -qO-, '127.0.0.1:8080']}}}},
         volumeMounts: [{{name: files, mountPath: /docker-entrypoint.d}}, {{name: files, mountPath: /etc/nginx/templates}}]}}]}}}}",
        setting("EVENKEEL_NGINX_IMAGE"),
        upstream.address
    ));
    rig.kubectl("wait pod/nginx --for condition=Ready --timeout 120s");
    assert_eq!(get(pod_address(&rig.pods("app=nginx")[0], 8080), "/seen").text(), "a");
    rig.kubectl("exec nginx -- nginx -t");
    rig.kubectl("exec nginx -- nginx -s reload");
    eventually("both are logged", || {
        ["\"GET /seen HTTP/1.1\" 200", "already running"]
            .iter()
            .all(|line| rig.kubectl("logs nginx").contains(line))
    });
    assert!(rig.kubectl("exec nginx -- cat /proc/1/status").contains("Uid:\t101\t"));
}
