//! An entry's `config`, which is TOML that a tenant writes.

use serde_json::{Value, json};

use crate::{
    kit::*,
    resources::{objects, refusal, render, resource, serve},
};

fn with_fragment(fragment: &str) -> Value {
    let entry = json!({ "protocol": "HTTP", "port": 443, "upstreams": ["a:1"], "tls": { "secretName": "a" }, "config": fragment });
    resource("lb", &json!([entry]))
}

/// Returns TOML that stays within the parser's limits on keys and on brackets, and is 6,000 deep.
fn deeply_nested() -> String {
    let level = format!("{{{}=", ["a"; 78].join("."));
    format!("[listener]\nx={}1{}", level.repeat(78), "}".repeat(78))
}

#[test]
fn a_config_that_would_overflow_the_stack_is_refused_too() {
    assert!(config_error(&deeply_nested()).contains("nested more than 100 deep"));
}

#[test]
fn a_fragment_that_takes_the_clients_address_from_a_header_draws_a_warning_beside_allowed_sources()
{
    let mut lb = with_fragment("listener.real_ip.from = ['0.0.0.0/0']");
    assert!(!render(&lb, &[]).stderr.contains("real_ip"));
    lb["spec"]["loadbalancers"][0]["allowedSources"] = json!(["192.0.2.0/24"]);
    assert!(render(&lb, &[]).stderr.contains("holds only if `real_ip.from`"));
}

#[test]
fn a_fragment_adds_to_the_fields_and_replaces_the_defaults() {
    let ([upstream, api], other) =
        ([(); 2].map(|()| HttpUpstream::mirror()), HttpUpstream::named("other"));
    let front = free_address();
    let fragment = format!(
        "[listener]
         request_headers.set.X-Zone = '$zone'
         access_log = 'json'
         route = [{{ path = '/other', pool = 'other', limits = ['once'] }}, {{ path = '/a' }}, {{ path = '/b', response_headers.set.X-B = '1' }}]
         [pool.other]
         upstreams = ['{}']
         [pool.http-{}]
         health.check = 'none'
         [limit.once]
         rate = '1/m'
         [variable]
         zone = 'a'",
        other.address,
        front.port()
    );
    let entry = json!({
        "protocol": "HTTP", "port": front.port(), "upstreams": [upstream.address], "config": fragment, "upstreamHost": "own",
        "routes": [{ "path": "/api", "upstreams": [api.address], "upstreamHost": "api" }, { "path": "/b", "upstreams": [api.address] }],
    });
    let balancer = serve(Launch::new(), &resource("lb", &json!([entry])));

    for (path, host) in [("/", "own"), ("/a", "own"), ("/api", "api"), ("/b", "client")] {
        let response = ask(front, &format!("GET {path}"), "Host: client\r\n");
        let seen = response.mirrored();
        assert_eq!(
            ["host", "x-zone"].map(|name| seen.header(name)),
            [Some(host), Some("a")],
            "{path}"
        );
        assert_eq!(response.header("x-b").is_some(), path == "/b");
    }
    assert_eq!([&upstream, &api].map(HttpUpstream::requests), [2; 2]);
    assert_eq!([(); 2].map(|()| get(front, "/other").status()), [200, 429]);
    until("it is logged as JSON", || balancer.process.stdout().starts_with('{'));
    until("the route's upstream is checked", || {
        balancer.upstream(api.address)["has_passed_check"] == true
    });
    assert_eq!(balancer.upstream(upstream.address)["has_passed_check"], false);
}

#[test]
fn a_fragment_is_read_however_it_is_typed() {
    let rendered = |fragment| render(&with_fragment(fragment), &[]).output();
    let clean = rendered("[listener]\nmax_body_size = '1MiB'\n");
    assert!(clean.contains("max_body_size"));
    for typed in [
        "[[listener]]\nmax_body_size = '1MiB'",
        "\u{feff}  [listener]\r\n  max_body_size = \" 1MiB\" # big\r\n",
        "listener.max_body_size='1MiB'",
    ] {
        assert_eq!(rendered(typed), clean);
    }
}

#[test]
fn no_key_of_a_fragment_reaches_a_file_or_a_unix_socket() {
    let rules = [
        "files = '/etc/evenkeel-tls'",
        "files.alias = '/etc'",
        "php = '/etc'",
        "try_files.root = '/etc'",
        "basic_auth = '/etc/passwd'",
        "access_log.path = '/dev/stdout'",
        "access_log = ['json', { syslog = 'unix:/dev/log' }]",
        "error_log = '/tmp/a'",
        "error_log.syslog.server = 'UNIX:/dev/log'",
        "buffer_body.directory = '/etc'",
        "buffer_response.directory = '/etc'",
        "steps = [{ steps = [{ unless.exists = '/etc/a', respond = 404 }] }]",
    ];
    let places = [
        "[listener]",
        "[[listener.site]]",
        "[[listener.route]]\n[[listener.route.route]]",
        "[[listener.steps]]\n[listener.steps.apply]",
    ];
    let listener_tls = [
        "cert = 'a'",
        "key = 'a'",
        "ocsp_response = 'a'",
        "certificates = [{ cert = 'a' }]",
        "dynamic_certificates = [{ cert = '$host' }]",
        "acme = 'a.example'",
        "passphrase_file = 'a'",
        "client_ca = 'a'",
        "client_trusted_ca = 'a'",
        "client_crl = 'a'",
        "session_ticket_keys = ['a']",
    ];
    let upstream_tls =
        ["ca = 'a'", "crl = 'a'", "cert = 'a'", "key = 'a'", "passphrase_file = 'a'"];
    let groups: [(&[&str], &[&str]); 6] = [
        (&places, &rules),
        (&["[listener.tls]", "[[listener.site]]\n[listener.site.tls]"], &listener_tls),
        (&["[pool.http-443.tls]", "[pool.other.health.tls]"], &upstream_tls),
        (
            &["[pool.other]"],
            &[
                "upstreams = ['unix:/run/a']",
                "upstreams = [{ address = ' unix:/a' }]",
                "upstreams_from = 'a'",
            ],
        ),
        (&["[cache.a]"], &["directory = '/tmp'"]),
        (&["[[listener.route]]"], &["zones_from = 'a'"]),
    ];
    for (tables, keys) in groups {
        for (table, key) in tables.iter().flat_map(|table| keys.iter().map(move |key| (table, key)))
        {
            let error = refusal(&with_fragment(&format!("{table}\n{key}")));
            assert!(
                error.contains("files, directories and Unix sockets cannot be used here"),
                "{table} {key}: {error}"
            );
        }
    }
    for fragment in [
        "[[listener.route]]\nwhen.exists = '/etc/a'",
        "[listener]\ngzip.if.not.exists = '/etc/a'",
        "[listener]\nsteps = [{ if.any = [{ exists = '/etc/a' }], respond = 404 }]",
        "[variable.a]\ncases = [{ if.exists = '/etc/a', value = 'b' }]",
    ] {
        assert!(refusal(&with_fragment(fragment)).contains("`exists`"), "{fragment}");
    }
}

#[test]
fn a_fragment_that_oversteps_or_is_mistyped_is_refused_with_the_cause() {
    let regex = |index| format!("[[listener.route]]\nregex = 'a{index}'\nhost = '~b{index}'\n");
    let many_regexes = (0..51).map(regex).collect::<Vec<_>>().concat();
    for (fragment, cause) in [
        ("[listener]\nrespond.body = '${HOME}'", "environment variables cannot be used"),
        ("[listener]\nrespond.body = \"\\u0024{HOME:-a}\"", "environment variables cannot be used"),
        ("[admin]\ntoken_file = 'a'", r#"but found "admin""#),
        ("max_body_size = '1MiB'", "below a line `[listener]`"),
        ("[[listener]]\n[[listener]]", "expected one `[listener]` table"),
        ("[listener]\nlisten = 'unix:/a'", "use the entry's field `port`"),
        ("[listener]\nallow = ['::1']", "use the entry's field `allowedSources`"),
        ("[listener]\n'*' = { files = '/' }", "unknown key"),
        ("[listener]\npool = 'a'", "listener.pool: a field of the entry sets this key too"),
        ("[pool.http-443]\ntransparent = true", "the pods lack the capability"),
        ("[listener]\n\nmax_body_size = ", "config: invalid TOML at line 3"),
        ("[listener]\nmax_body_sise = '1MiB'", "did you mean `max_body_size`?"),
        (
            "[[listener.route]]\npath = '/a'\npool = 'none'",
            "(HTTP 443): listener.route[0].pool: no pool is named `none`",
        ),
        (&deeply_nested(), "nested too deeply"),
        (&many_regexes, "more than 100 regexes"),
        (&"#".repeat(20_000), "at most 16384 characters"),
    ] {
        let error = refusal(&with_fragment(fragment));
        assert!(error.contains(cause), "{fragment}: {error}");
    }
}

#[test]
fn entries_may_define_one_name_only_with_the_same_settings() {
    let with_rates = |rates: [&str; 2]| {
        let entry = |port: u16, rate: &str| {
            let fragment = format!("listener.limits = ['a']\nlimit.a.rate = '{rate}'");
            json!({ "protocol": "TCP", "port": port, "upstreams": ["a:1"], "config": fragment })
        };
        resource("lb", &json!([entry(1, rates[0]), entry(2, rates[1])]))
    };
    let rendered = render(&with_rates(["1/s"; 2]), &[]).output();
    assert_eq!(
        (rendered.matches("[limit.a]").count(), rendered.matches("check = \"none\"").count()),
        (1, 2)
    );
    assert!(
        refusal(&with_rates(["1/s", "2/s"]))
            .contains("another entry has a different limit named `a`")
    );
}

#[test]
fn the_objects_provide_what_a_fragment_needs() {
    let mut lb = with_fragment(
        "[listener]\nbuffer_body = true\nroute = [{ path = '/admin', allow = ['10.0.0.0/8'] }]",
    );
    lb["spec"]["loadbalancers"][0]["serviceType"] = "NodePort".into();
    let objects = objects(&lb);
    assert!(objects[1]["spec"]["template"]["spec"]["volumes"][2]["emptyDir"].is_object());
    assert_eq!(objects[3]["spec"]["externalTrafficPolicy"], "Local");
}
