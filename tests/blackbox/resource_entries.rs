//! The traffic of an entry with routes, forwarding headers, TLS to its upstreams, or a Service.

use std::{
    fs,
    io::{BufReader, Write},
};

use serde_json::{Value, json};

use crate::{
    kit::*,
    resources::{objects, refusal, render, resource, serve},
};

/// Writes `pair` where a resource in the directory of `launch` looks for the Secret `name`.
fn add_secret(launch: &Launch, name: &str, pair: &tls::Pair, authority: &tls::Authority) {
    let directory = launch.directory.path().join(name);
    fs::create_dir(&directory).unwrap();
    pair.write(&directory, "tls");
    fs::write(directory.join("ca.crt"), authority.pem()).unwrap();
}

#[test]
fn routes_choose_a_backend_by_host_path_and_zone() {
    let ([api, shop], rest) = ([(); 2].map(|()| HttpUpstream::mirror()), HttpUpstream::mirror());
    let [corp, public] = ["corp", "public"].map(dns::DnsUpstream::named);
    let (web, names) = (free_address(), free_address());
    let entries = json!([
        { "protocol": "HTTP", "port": web.port(), "upstreams": [rest.address], "upstreamHost": "rest", "routes": [
            { "name": "api", "path": "/api", "upstreams": [api.address] },
            { "host": "*.shop.test", "upstreams": [shop.address], "upstreamHost": "shop" },
        ] },
        { "protocol": "DNS", "port": names.port(), "upstreams": [public.address], "routes": [
            { "zone": "corp.test", "upstreams": [corp.address] },
        ] },
    ]);
    let balancer = serve(Launch::new(), &resource("lb", &entries));

    let host_seen = |target: &str, host: &str| {
        let seen = ask(web, &format!("GET {target}"), &format!("Host: {host}\r\n")).mirrored();
        seen.header("host").unwrap().to_owned()
    };
    assert_eq!(
        [host_seen("/api/a", "x"), host_seen("/api", "a.shop.test"), host_seen("/apis", "x")],
        ["x", "shop", "rest"]
    );
    assert_eq!([&api, &shop, &rest].map(HttpUpstream::requests), [1; 3]);
    assert_eq!(
        ["a.corp.test", "a.test"].map(|name| dns::ask(&UdpClient::to(names), name)),
        ["corp", "public"]
    );
    let status = balancer.status().to_string();
    assert!(
        ["api", "route-1"]
            .iter()
            .all(|name| status.contains(&format!("http-{}-{name}", web.port()))),
        "{status}"
    );
}

#[test]
fn forwarding_headers_are_set_on_request_and_kept_only_from_a_trusted_proxy() {
    let upstream = HttpUpstream::mirror();
    for (key, value, expected) in [
        ("forwardingHeaders", json!("pass"), ["192.0.2.9", "https"]),
        ("forwardingHeaders", json!("set"), ["127.0.0.1", "http"]),
        ("trustedProxies", json!(["10.0.0.0/8"]), ["127.0.0.1", "http"]),
        ("trustedProxies", json!(["127.0.0.1"]), ["192.0.2.9, 127.0.0.1", "https"]),
    ] {
        let front = free_address();
        let entry = json!({ "protocol": "HTTP", "port": front.port(), "upstreams": [upstream.address], key: value });
        let _balancer = serve(Launch::new(), &resource("lb", &json!([entry])));
        let seen =
            ask(front, "GET /", "X-Forwarded-For: 192.0.2.9\r\nX-Forwarded-Proto: https\r\n")
                .mirrored();
        assert_eq!(
            ["x-forwarded-for", "x-forwarded-proto"].map(|name| seen.header(name).unwrap()),
            expected,
            "{entry}"
        );
    }
}

#[test]
fn tls_without_a_word_on_forwarding_headers_draws_a_warning() {
    for (choice, is_warned) in [(Value::Null, true), (json!("pass"), false), (json!("set"), false)]
    {
        let entry = json!({ "protocol": "HTTP", "port": 443, "upstreams": ["a"], "tls": { "secretName": "a" }, "forwardingHeaders": choice });
        assert_eq!(
            render(&resource("lb", &json!([entry])), &[]).stderr.contains("X-Forwarded-Proto"),
            is_warned
        );
    }
}

#[test]
fn tls_on_both_sides_uses_the_certificates_and_authorities_that_the_fields_name() {
    let (authority, stranger) = (tls::Authority::new(), tls::Authority::new());
    let upstream = tls::upstream(authority.issue("app.test").server(Some(&authority)), |stream| {
        Message::read(&mut BufReader::new(&mut *stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    });
    let (launch, front) = (Launch::new(), free_address());
    add_secret(&launch, "one", &authority.issue("one.test"), &authority);
    add_secret(&launch, "two", &authority.issue("two.test"), &stranger);
    let upstream_tls = |ca: &str| json!({ "ca": { "secretName": ca }, "serverName": "app.test", "clientSecretName": "one" });
    let entry = json!({
        "protocol": "HTTP", "port": front.port(), "upstreams": [upstream.address], "upstreamTls": upstream_tls("one"),
        "tls": { "secretName": "one", "additionalSecretNames": ["two"], "clientCa": { "configMapName": "one" } },
        "routes": [{ "path": "/untrusted", "upstreams": [upstream.address], "upstreamTls": upstream_tls("two") }],
    });
    let _balancer = serve(launch, &resource("lb", &json!([entry])));

    let client = authority.client_with(rustls::ALL_VERSIONS, Some(&authority.issue("client")));
    let status = |name, target| {
        tls::get(&mut client.connect(front, name).unwrap(), target).unwrap().status()
    };
    assert_eq!(
        [status("one.test", "/"), status("two.test", "/"), status("one.test", "/untrusted")],
        [200, 200, 502]
    );
    let anonymous = authority.client().connect(front, "one.test");
    assert!(anonymous.and_then(|mut stream| tls::get(&mut stream, "/")).is_err());
}

#[test]
fn a_service_is_a_list_in_the_config_map_and_a_dns_name_outside_a_cluster() {
    let mut lb = resource(
        "lb",
        &json!([
            { "protocol": "HTTP", "port": 80, "upstreamService": { "name": "app", "port": "https" }, "upstreamTls": {} },
            { "protocol": "DNS", "port": 53, "upstreamService": { "name": "dns", "port": "53" }, "upstreams": ["192.0.2.1 backup"] },
        ]),
    );
    lb["metadata"]["namespace"] = "shop".into();
    let data = objects(&lb).remove(0)["data"].take();
    let config: toml::Table = data["evenkeel.toml"].as_str().unwrap().parse().unwrap();
    for (pool, key) in [("http-80", "app_https_tcp.upstreams"), ("dns-53", "dns_53_udp.upstreams")]
    {
        assert!(
            config["pool"][pool]["upstreams_from"].as_str() == Some(key) && data[key].is_string(),
            "{data}"
        );
    }
    assert_eq!(config["pool"]["http-80"]["tls"]["server_name"].as_str(), Some("app.shop.svc"));

    let local = render(&lb, &[]).output();
    assert!(local.contains("\"srv:_https._tcp.app\"") && local.contains("\"dns:53\""), "{local}");
}

#[test]
fn a_mistake_in_a_backend_is_named_in_the_words_of_its_field() {
    let route = |fields: Value| json!({ "routes": [{ "path": "/a", "upstreams": ["a"] }, fields] });
    for (fields, cause) in [
        (json!({ "upstreams": null }), "an entry needs upstreams"),
        (
            json!({ "upstreams": ["http://a"] }),
            r#"expected host:port, such as 192.0.2.1:8080, but found "http://a""#,
        ),
        (
            json!({ "upstreamService": { "name": "a.b.svc", "port": 1 } }),
            "upstreamService.name: expected the name of a Service",
        ),
        (
            json!({ "upstreamService": { "name": "a", "port": 0 } }),
            "upstreamService.port: expected a port",
        ),
        (
            json!({ "upstreamService": { "name": "a", "port": "../b" } }),
            "upstreamService.port: expected a port",
        ),
        (
            json!({ "upstreamService": { "name": "lb-80-nginx-service", "port": 80 } }),
            "own Service",
        ),
        (
            json!({ "upstreamTls": { "ca": {} } }),
            "upstreamTls.ca: expected either secretName or configMapName",
        ),
        (
            json!({ "upstreamTls": { "ca": { "secretName": "a", "key": "../b/tls.key" } } }),
            "upstreamTls.ca.key: expected a key",
        ),
        (
            json!({ "upstreamTls": { "ca": { "secretName": "a" }, "insecureSkipVerify": true } }),
            "either ca or insecureSkipVerify",
        ),
        (
            json!({ "forwardingHeaders": "pass", "trustedProxies": ["::1"] }),
            "trustedProxies needs forwardingHeaders: set",
        ),
        (json!({ "protocol": "DNS", "forwardingHeaders": "set" }), "need protocol HTTP"),
        (route(json!({ "path": "/b" })), "routes[1]: a route needs upstreams"),
        (route(json!({ "upstreams": ["a"] })), "routes[1]: a route needs a host"),
        (route(json!({ "path": "b", "upstreams": ["a"] })), "routes[1]: path: expected a path"),
        (route(json!({ "path": "/a", "upstreams": ["b"] })), "(HTTP 80): routes[1]: "),
        (route(json!({ "zone": "b", "upstreams": ["b"] })), "routes[1]: `zone` needs protocol"),
        (
            route(json!({ "name": "route-0", "path": "/b", "upstreams": ["b"] })),
            "another route has the same name",
        ),
    ] {
        let mut entry = json!({ "protocol": "HTTP", "port": 80, "upstreams": ["a"] });
        entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let error = refusal(&resource("lb", &json!([entry])));
        assert!(error.contains(cause), "{fields}: {error}");
    }
}
