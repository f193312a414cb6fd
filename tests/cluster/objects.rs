//! Tests the CRD's validation, and the objects that the controller makes for a resource. These
//! tests need no pods.

use crate::rig::*;

fn spec(entries: &[&str]) -> String {
    let entry = |keys: &&str| {
        format!(
            "{{{keys}{}}}",
            if keys.contains("upstreams") { "" } else { ", upstreams: ['192.0.2.1:53']" }
        )
    };
    format!(
        "size: 0, loadbalancers: [{}]",
        entries.iter().map(entry).collect::<Vec<_>>().join(", ")
    )
}

#[test]
fn mistakes_are_refused_at_apply_and_what_the_earlier_operator_took_is_not() {
    let mut rig = Rig::empty();
    rig.install(&std::fs::read_to_string(format!("{ROOT}/config/crd/nginxlbs.yaml")).unwrap());
    rig.established(CRD);
    let apply = |entries: &[&str]| {
        rig.kubectl_with("apply --dry-run=server -f -", &resource("lb", &spec(entries)))
    };
    for (entries, cause) in [
        (&["protocol: TCP, port: 70000"][..], "less than or equal to 65535"),
        (&["protocol: TCP, port: 0"], "greater than or equal to 1"),
        (&["protocol: SCTP, port: 1"], "supported values"),
        (&["protocol: TCP, port: 1, upstreams: []"], "at least 1 items"),
        (&["protocol: TCP, port: 1, upstreams: [db]"], "needs a port"),
        (&["protocol: TCP, port: 1, upstreams: ['db:65536']"], "an upstream must be host:port"),
        (&["protocol: TCP, port: 1, upstreams: ['db:1; }']"], "an upstream must be host:port"),
        (&["protocol: HTTP, port: 1, upstreams: [a, 'http://b']"], "with no scheme"),
        (&["protocol: TCP, port: 80", "protocol: HTTP, port: 80"], "the same port"),
        (&["protocol: UDP, port: 53", "protocol: DNS, port: 53"], "the same port"),
        (
            &["protocol: TCP, port: 1, nodeport: 30001", "protocol: TCP, port: 2, nodeport: 30001"],
            "the same nodeport",
        ),
        (&["protocol: UDP, port: 1, tls: {secretName: a}"], "tls needs"),
        (&["protocol: TCP, port: 1, timeouts: {idle: '5'}"], "should match"),
    ] {
        let error = apply(entries).unwrap_err();
        assert!(error.contains(cause) && !error.contains("A-Za-z"), "{entries:?}: {error}");
    }
    let without_backend = resource("lb", "loadbalancers: [{protocol: TCP, port: 1}]");
    assert!(
        rig.kubectl_with("apply -f -", &without_backend).unwrap_err().contains("needs upstreams")
    );
    apply(&[
        "protocol: TCP, port: 53, nodeport: 30053, hostname: a.example, upstreams: ['a:53 weight=2 backup', '[::1]:53 max_fails=3 fail_timeout=30s']",
        "protocol: UDP, port: 53, nodeport: 30053",
        "protocol: HTTP, port: 80, upstreams: [app_1]",
    ])
    .unwrap();
    for sample in ["dns", "ntp", "http", "services", "bare-metal"] {
        rig.kubectl(&format!("apply --dry-run=server -f {ROOT}/config/samples/{sample}.yaml"));
    }
    eventually("it is explained", || {
        rig.kubectl_with("explain nginxlb.spec.loadbalancers.nodeport", "")
            .is_ok_and(|text| text.contains("on every node"))
    });
}

#[test]
fn tcp_and_udp_share_a_service_whose_ports_are_just_those_wanted() {
    let rig = Rig::with_controller();
    let ports = |entries: &[&str]| {
        rig.serve("lb", &spec(entries));
        let services = rig.get("services -l nginxlb=lb")["items"].as_array().unwrap().clone();
        let ports =
            services.iter().flat_map(|service| service["spec"]["ports"].as_array().unwrap());
        ports
            .map(|port| {
                format!(
                    "{} {} {}",
                    port["name"].as_str().unwrap(),
                    port["targetPort"],
                    port["nodePort"]
                )
            })
            .collect::<Vec<_>>()
    };
    let [udp, tcp] = [
        "protocol: UDP, port: 53, serviceType: NodePort",
        "protocol: TCP, port: 53, serviceType: NodePort",
    ];
    let (first, both) = (ports(&[udp]), ports(&[udp, tcp]));
    assert!(
        first.len() == 1
            && first[0].starts_with("udp-53 53 3")
            && both.len() == 2
            && both[0] == first[0],
        "{first:?} {both:?}"
    );
    assert_eq!(ports(&[tcp]), [both[1].clone()]);
    assert_eq!(
        ports(&["protocol: DNS, port: 53, nodeport: 30053"]),
        ["udp-53 53 30053", "tcp-53 53 30053"]
    );
    assert_eq!(ports(&["protocol: TCP, port: 54, nodeport: 30053"]), ["tcp-54 54 30053"]);
    assert_eq!(ports(&["protocol: TCP, port: 54"]), ["tcp-54 54 null"]);
}

#[test]
fn drift_is_repaired_and_what_others_have_added_beside_it_stays() {
    let rig = Rig::with_controller();
    let name = format!("9.{}", "long-".repeat(20) + "name");
    rig.serve(&name, &spec(&["protocol: HTTP, port: 80, hostname: a.example"]));
    let [service, map] = ["services", "configmaps"]
        .map(|kind| rig.kubectl(&format!("get {kind} -l nginxlb -o name")).trim().to_owned());
    let deployment = format!("deployment/{name}");
    let state = || {
        [
            rig.get(&service)["spec"]["ports"].take(),
            rig.get(&map)["data"].take(),
            rig.get(&deployment)["spec"]["template"].take(),
        ]
    };
    let before = state();

    rig.kubectl(&format!("annotate {service} mine=kept"));
    rig.kubectl(&format!(
        r#"patch {service} --type merge -p {{"spec":{{"ports":[{{"name":"http-80","port":81}}]}}}}"#
    ));
    rig.kubectl(&format!(r#"patch {map} -p {{"data":{{"evenkeel.toml":"","more":""}}}}"#));
    rig.kubectl(&format!("set image {deployment} evenkeel=other"));
    rig.kubectl(&format!("label {map} app.kubernetes.io/managed-by-"));
    eventually("all is as before", || {
        state() == before && rig.exists("configmaps -l app.kubernetes.io/managed-by=evenkeel")
    });
    assert_eq!(rig.get(&service)["metadata"]["annotations"]["mine"], "kept");

    rig.kubectl("delete services,ingresses -l nginxlb");
    eventually("both are back", || rig.exists(&service) && rig.exists("ingresses"));
}

#[test]
fn a_hostname_has_an_ingress_until_there_are_routes() {
    let mut rig = Rig::with_controller();
    rig.serve("lb", &spec(&["protocol: HTTP, port: 80, hostname: App.Example.com"]));
    assert!(rig.await_reason("lb", "Exposed", "NoAddress").contains("ingress controller"));
    rig.assign_address("ingress/lb-80-ingress", "192.0.2.80");
    assert!(rig.await_reason("lb", "Exposed", "Ingress").contains("no Route API"));
    assert_eq!(rig.get("nginxlb/lb")["status"]["address"], "192.0.2.80");
    assert_eq!(rig.get("ingress/lb-80-ingress")["spec"]["rules"][0]["host"], "app.example.com");

    rig.install_crd("routes.crd.yaml", "route.openshift.io/v1", "Route");
    rig.await_reason("lb", "Exposed", "NotAdmitted");
    assert_eq!(rig.get("route/lb-80-nginx-route")["spec"]["to"]["name"], "lb-80-nginx-service");
    eventually("the Ingress is gone", || !rig.exists("ingresses"));
    rig.serve("lb", &spec(&["protocol: HTTP, port: 80"]));
    assert!(!rig.exists("routes"));

    let may = |what: &str| {
        rig.kubectl_with(
            &format!(
                "auth can-i {what} --as system:serviceaccount:{}:evenkeel-controller",
                rig.namespace
            ),
            "",
        )
        .is_ok()
    };
    assert_eq!(
        [
            "create routes --subresource custom-host",
            "get secrets",
            "list secrets",
            "create pods",
            "update nginxlbs"
        ]
        .map(may),
        [true, false, false, false, false]
    );
}

#[test]
fn a_hostname_is_not_said_to_be_exposed_without_its_own_service_or_against_the_routers_word() {
    let mut rig = Rig::with_controller();
    rig.install_crd("routes.crd.yaml", "route.openshift.io/v1", "Route");
    let site = spec(&["protocol: HTTP, port: 80, hostname: a.example"]);
    rig.kubectl("create configmap first-evenkeel");
    rig.kubectl("create service clusterip second-80-nginx-service --tcp 80");
    for name in ["first", "second"] {
        rig.apply(&resource(name, &site));
        rig.await_reason(name, "Ready", "NameTaken");
        rig.await_reason(name, "Exposed", "Waiting");
    }
    assert!(!rig.exists(
        "routes,ingresses,configmaps,deployments,poddisruptionbudgets,services -l nginxlb"
    ));

    rig.kubectl("delete service/second-80-nginx-service");
    rig.await_reason("second", "Exposed", "NotAdmitted");
    let say = |admitted: &str| {
        let condition = serde_json::json!({ "type": "Admitted", "status": admitted, "reason": "HostAlreadyClaimed", "message": "taken" });
        let status = serde_json::json!({ "status": { "ingress": [{ "host": "a.example", "conditions": [condition] }] } });
        rig.kubectl(&format!(
            "patch route/second-80-nginx-route --subresource status --type merge -p {status}"
        ));
    };
    say("False");
    assert!(rig.await_reason("second", "Exposed", "RouteRejected").contains("HostAlreadyClaimed"));
    rig.await_event("RouteRejected");
    say("True");
    rig.await_reason("second", "Exposed", "Route");
}

#[test]
fn the_status_says_whether_allowed_sources_is_applied_to_the_real_client() {
    let rig = Rig::with_controller();
    for (keys, reason) in [
        ("hostname: a.example", "BehindRouter"),
        ("serviceType: NodePort, externalTrafficPolicy: Cluster", "SourceNat"),
        ("serviceType: NodePort", "ClientAddressKept"),
    ] {
        let entry = format!("protocol: HTTP, port: 80, allowedSources: [192.0.2.0/24], {keys}");
        rig.serve("lb", &spec(&[&entry]));
        assert!(rig.await_reason("lb", "SourcesEnforced", reason).starts_with("HTTP 80: "));
    }
    rig.await_event("BehindRouter");
}

#[test]
fn an_edit_that_meets_a_taken_name_creates_and_deletes_nothing() {
    let rig = Rig::with_controller();
    let entries = spec(&["protocol: TCP, port: 1"]);
    rig.serve("lb", &entries);
    rig.kubectl("create service clusterip lb-evenkeel --tcp 80");
    rig.apply(&resource("lb", &format!("service: {{}}, {entries}")));
    assert!(rig.await_reason("lb", "Ready", "NameTaken").starts_with("the Service lb-evenkeel"));
    assert!(rig.exists("service/lb-1-nginx-service"));

    rig.kubectl("delete service/lb-evenkeel");
    rig.ready("lb");
    assert_eq!(rig.kubectl("get services -o name"), "service/lb-evenkeel\n");
}

#[test]
fn a_service_stays_until_its_successor_exists_and_can_hand_over_its_cluster_ip() {
    let rig = Rig::with_controller();
    let entries = spec(&["protocol: TCP, port: 1"]);
    rig.serve("lb", &entries);
    let address = rig.cluster_ip("lb-1-nginx-service", 1);
    rig.apply(&resource("lb", &format!("service: {{clusterIP: 192.0.2.1}}, {entries}")));
    rig.await_reason("lb", "Ready", "ApplyFailed");
    assert_eq!(rig.cluster_ip("lb-1-nginx-service", 1), address);
    rig.serve("lb", &format!("service: {{clusterIP: {}}}, {entries}", address.ip()));
    assert_eq!(rig.cluster_ip("lb-evenkeel", 1), address);
}

#[test]
fn an_autoscaler_on_the_deployment_is_pointed_to_the_resource() {
    let rig = Rig::with_controller();
    rig.serve("lb", &spec(&["protocol: TCP, port: 1"]));
    rig.kubectl("autoscale deployment lb --name wrong --max 3");
    rig.await_event("AutoscalerOnDeployment");
    let events = rig.kubectl("get events --field-selector reason=AutoscalerOnDeployment");
    assert!(events.contains("wrong") && events.contains("kind: NginxLB, name: lb"), "{events}");
    assert!(rig.exists("horizontalpodautoscaler/wrong"));
}
