//! `render`, `check` and `run` on `NginxLB` resources, with no cluster.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::kit::*;

pub fn resource(name: &str, entries: &Value) -> Value {
    json!({ "apiVersion": "fcloudy.com/v1alpha1", "kind": "NginxLB", "metadata": { "name": name }, "spec": { "loadbalancers": entries } })
}

pub fn render(file: &impl ToString, flags: &[&str]) -> Finished {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("lb.yaml"), file.to_string()).unwrap();
    Process::run(evenkeel().current_dir(&directory).args(["render", "lb.yaml"]).args(flags))
}

pub fn objects(resource: &Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&render(resource, &["--manifests"]).output()).unwrap()
}

/// Serves `resource` from the directory of `launch`.
#[track_caller]
pub fn serve(mut launch: Launch, resource: &Value) -> Balancer {
    fs::write(launch.path(), resource.to_string()).unwrap();
    launch.command.args(["--format", "json", "--admin", &launch.admin.to_string()]);
    launch.start_on_existing_file()
}

/// Returns the error with which `resource` is refused.
#[track_caller]
pub fn refusal(resource: &Value) -> String {
    let finished = render(resource, &["--manifests"]);
    assert_eq!(finished.status.code(), Some(1), "{resource} was accepted");
    finished.stderr
}

#[test]
fn what_the_earlier_template_let_through_is_rendered_and_defaults_are_left_out() {
    let mut old = resource(
        "lb",
        &json!([
            { "protocol": "TCP", "port": "123", "hostname": "a.example", "upstreams": ["a:1 weight=2 backup", "a:1", " b:1 down max_fails=2 fail_timeout=30 "] },
            { "protocol": "NTP", "port": 123, "balance": "client-ip", "healthCheck": {}, "upstreams": ["c"], "colour": "red" },
        ]),
    );
    (old["spec"]["size"], old["spec"]["nginx_image"], old["status"]) =
        (0.into(), "nginx".into(), json!({ "conditions": [{ "ansibleResult": {} }] }));
    let finished = render(&old, &[]);
    for warning in [
        "`nginx_image` is not used",
        "NTP runs over UDP",
        "`hostname` is only for HTTP",
        "`spec.loadbalancers.1.colour` is unknown",
    ] {
        assert!(finished.stderr.contains(warning), "{}", finished.stderr);
    }
    let expected = r#"version = 1

[[listener]]
protocol = "tcp"
listen = ":123"
pool = "tcp-123"

[[listener]]
protocol = "ntp"
listen = ":123"
upstreams = ["c:123"]

[pool.tcp-123]
upstreams = [
  { address = "a:1", weight = 2, backup = true },
  { address = "a:1", repeat = true },
  { address = "b:1", drain = true, failures = 2, eject_for = "30s" },
]
health = { check = "none" }
"#;
    assert_eq!(finished.output(), expected);
}

#[test]
fn text_from_a_resource_stays_text_or_is_refused_at_its_field() {
    let hostile = "${HOME}\"\x27\x27\x27\n[admin]\nlisten = ':1' \\";
    let rendered = render(&resource("lb", &json!([{ "protocol": "UDP", "port": 1, "upstreams": ["a:1"], "healthCheck": { "send": hostile } }])), &[]).output();
    let config: toml::Table = rendered.parse().unwrap();
    assert!(
        !config.contains_key("admin")
            && config["pool"]["udp-1"]["health"]["send"].as_str() == Some(&format!("${hostile}")),
        "{rendered}"
    );

    for (key, value, cause) in [
        ("upstreams", json!(["a:1; }"]), "(HTTP 80): upstreams[0]: expected host:port"),
        ("upstreams", json!(["unix:/run/a"]), "upstreams[0]: expected host:port"),
        ("upstreams", json!(["a slow_start=1"]), "expected only weight=N"),
        ("upstreams", json!([]), "(HTTP 80): expected at least one address"),
        ("upstreamHost", json!("$host"), "upstreamHost: expected a host"),
        ("tls", json!({ "secretName": "../evenkeel" }), "expected the name of a Secret"),
        ("timeouts", json!({ "idle": "soon" }), "spec.loadbalancers[0] (HTTP 80): timeouts.idle: "),
        ("port", json!(70_000), "spec.loadbalancers[0].port: expected a port from 1 to 65535"),
    ] {
        let finished = render(
            &resource(
                "lb",
                &json!([{ "protocol": "HTTP", "port": 80, "upstreams": ["a"], key: value }]),
            ),
            &[],
        );
        assert!(
            finished.status.code() == Some(1) && finished.stderr.contains(cause),
            "{key}: {}",
            finished.stderr
        );
    }
}

#[test]
fn a_resource_without_a_name_is_told_so() {
    let mut nameless = resource("lb", &json!([]));
    for metadata in [Value::Null, json!({ "name": null })] {
        nameless["metadata"] = metadata;
        assert!(render(&nameless, &[]).stderr.contains("metadata.name: expected a name"));
    }
}

#[test]
fn only_a_secret_or_the_admin_port_changes_the_pods() {
    let pods = |entry: Value| {
        objects(&resource("lb", &json!([entry]))).remove(1)["spec"]["template"].take()
    };
    let plain = pods(json!({ "protocol": "HTTP", "port": 8080, "upstreams": ["a"] }));
    assert_eq!(
        pods(json!({ "protocol": "UDP", "port": 9900, "nodeport": 30053, "upstreams": ["b:1"] })),
        plain
    );
    assert!(!plain.to_string().contains("subPath") && !plain.to_string().contains("runAsUser"));
    assert_eq!(
        pods(json!({ "protocol": "TCP", "port": 9900, "upstreams": ["b:1"] }))["spec"]["containers"]
            [0]["readinessProbe"]["httpGet"]["port"],
        9901
    );
    assert_eq!(
        pods(
            json!({ "protocol": "DNS", "port": 853, "tls": { "secretName": "a" }, "upstreams": ["b"] })
        )["spec"]["volumes"][1]["secret"]["secretName"],
        "a"
    );
}

#[test]
fn the_pods_have_no_label_that_an_applications_service_would_select() {
    let entries = json!([{ "protocol": "TCP", "port": 5432, "upstreams": ["a:1"] }]);
    assert_eq!(
        objects(&resource("postgres", &entries))[1]["spec"]["template"]["metadata"]["labels"],
        json!({ "nginxlb": "postgres", "app.kubernetes.io/managed-by": "evenkeel" })
    );
}

#[test]
fn a_list_of_resources_is_served_with_the_headers_and_the_log_that_nginx_had() {
    let (web, tcp, ports) =
        (HttpUpstream::mirror(), TcpUpstream::named("a"), [free_address(), free_address()]);
    let items = [
        resource(
            "one",
            &json!([{ "protocol": "HTTP", "port": ports[0].port(), "upstreams": [web.address] }]),
        ),
        json!({ "apiVersion": "v1", "kind": "ConfigMap" }),
        resource(
            "two",
            &json!([{ "protocol": "TCP", "port": ports[1].port(), "allowedSources": ["127.0.0.1"], "upstreams": [tcp.address] }]),
        ),
    ];
    let balancer =
        serve(Launch::new(), &json!({ "apiVersion": "v1", "kind": "List", "items": items }));

    let seen =
        ask(ports[0], "GET /a/../b", "Host: shop\r\nX-Forwarded-Proto: https\r\n").mirrored();
    assert_eq!(
        (
            seen.second_word(),
            ["host", "x-forwarded-proto", "x-forwarded-for"].map(|name| seen.header(name))
        ),
        ("/a/../b", [Some("shop"), Some("https"), None])
    );
    until("it is logged", || balancer.process.stdout().contains("\"GET /a/../b HTTP/1.1\" 200"));
    assert_eq!(
        (greeting(ports[1]), balancer.status()["listeners"][1]["name"].take()),
        ("a".into(), format!("two-tcp-{}", ports[1].port()).into())
    );
}

#[test]
fn the_samples_and_the_manuals_resource_are_valid_together_with_other_objects() {
    let read =
        |path: &str| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
    let samples = ["dns", "sidecar", "ntp", "http"]
        .map(|name| read(&format!("config/samples/{name}.yaml")))
        .join("---\n");
    assert_eq!(render(&samples, &[]).output().matches("[[listener]]").count(), 3);
    for page in ["kubernetes", "kubernetes-backends", "kubernetes-exposing"] {
        let manual = read(&format!("docs/{page}.md"));
        let blocks = manual.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
        let examples: Vec<_> = blocks.filter(|block| block.starts_with("apiVersion")).collect();
        assert!(!examples.is_empty(), "{page}");
        for example in examples {
            let finished = render(&example, &["--manifests", "--routes"]);
            assert_eq!(finished.stderr, "", "{example}");
            assert!(finished.output().contains("kind: Service"));
        }
    }
}
