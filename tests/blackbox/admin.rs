use sha2::{Digest, Sha256};

use crate::kit::*;

#[test]
fn status_names_the_file_its_listeners_and_its_pools() {
    let (upstream, port) = (HttpUpstream::named("a"), free_port());
    let balancer = Balancer::start(&listener("http", port, &[upstream.address]));
    until("the upstream is checked", || {
        balancer.upstream(upstream.address)["has_passed_check"] == true
    });
    let mut status = balancer.status();
    assert!(status["pools"][0]["upstreams"][0]["seconds_in_state"].take().as_u64().unwrap() < 30);
    let sha256 = hex::encode(Sha256::digest(std::fs::read(&balancer.path).unwrap()));
    let name = format!("http-{port}");
    let expected = serde_json::json!({
        "version": env!("CARGO_PKG_VERSION"),
        "draining": false,
        "config": { "generation": 1, "sha256": sha256, "error": null, "needs_restart": [] },
        "listeners": [{ "name": name, "protocol": "http", "listen": format!("[::]:{port}"), "pool": name, "active": 0, "total": 0, "errors": 0 }],
        "pools": [{ "name": name, "upstreams": [
            { "address": upstream.address, "state": "up", "reason": null, "weight": 1, "backup": false,
              "active": 0, "total": 0, "failures": 0, "has_passed_check": true, "seconds_in_state": null },
        ]}],
        "reloads": [],
    });
    assert_eq!(status, expected);
}

#[test]
fn names_stay_text_in_the_page_and_the_metrics() {
    let name = r#"<b>café "x" \ &"#;
    let balancer = Balancer::start(
        &(listener("tcp", free_address(), &[free_address()]) + &format!("name = '{name}'")),
    );
    assert_eq!(balancer.status()["listeners"][0]["name"], name);
    let page = get(balancer.admin, "/").text();
    assert!(page.contains(r"<td>&#60;b&#62;café &#34;x&#34; \ &#38; ") && !page.contains("<b>caf"));
    assert!(
        get(balancer.admin, "/metrics").text().contains(r#"{listener="<b>café \"x\" \\ &"} 0"#)
    );
}

#[test]
fn series_of_a_removed_upstream_go_away() {
    let [front, old, new] = [(); 3].map(|()| free_address());
    let balancer = Balancer::start(&listener("tcp", front, &[old]));
    balancer.reload(&listener("tcp", front, &[new]));
    let metrics = get(balancer.admin, "/metrics").text();
    assert!(metrics.contains(&new.to_string()) && !metrics.contains(&old.to_string()), "{metrics}");
}

#[test]
fn other_paths_and_methods_are_refused() {
    let balancer = Balancer::start(&listener("tcp", free_address(), &[free_address()]));
    assert_eq!(get(balancer.admin, "/nothing").status(), 404);
    assert_eq!(
        HttpClient::connect(balancer.admin)
            .request("POST /status HTTP/1.1\r\nHost: x\r\n\r\n")
            .status(),
        405
    );
}
