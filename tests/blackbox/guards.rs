//! `real_ip`, `allow` and `deny` on routes, limits, and both kinds of auth.

use std::{
    fs,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    http::in_front_of,
    kit::*,
    rules::{ruled, ruled_in},
};

fn basic(credentials: &str) -> String {
    format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credentials))
}

#[test]
fn the_real_client_is_the_last_hop_that_is_not_trusted_and_counts_for_every_rule() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(
        upstream.address,
        "real_ip.from = ['127.0.0.1', '10.0.0.0/8']\ndeny = ['192.0.2.66']
        route = [{ path = '/office', allow = ['192.0.2.0/24'], deny = ['192.0.2.7'] }]",
    );
    let via = |path: &str, chain: &str| {
        ask(front, &format!("GET {path}"), &format!("X-Forwarded-For: {chain}\r\n"))
    };
    for (chain, client) in [
        ("198.51.100.1, 192.0.2.1, 10.1.1.1", "192.0.2.1"),
        ("[2001:db8::1]:80", "2001:db8::1"),
        ("192.0.2.1, junk", "127.0.0.1"),
    ] {
        assert_eq!(via("/", chain).mirrored().header("x-forwarded-for"), Some(client));
    }
    let statuses = ["192.0.2.1", "192.0.2.7", "192.0.2.66", "192.0.2.1, 198.51.100.1"]
        .map(|chain| via("/office", chain).status());
    assert_eq!(statuses, [200, 403, 403, 403]);
    let mut stranger = HttpClient(std::io::BufReader::new(connect_from([127, 0, 0, 2], front)));
    assert_eq!(
        stranger
            .request("GET /office HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n")
            .status(),
        403
    );
}

#[test]
fn a_rate_is_shared_by_the_workers_kept_through_a_reload_and_not_used_up_by_refusals() {
    let front = free_address();
    let config = |body| {
        format!("limit.key = {{ key = '$query', rate = '1/m', burst = 3 }}\nlimit.all = {{ rate = '1/m', burst = 7, status = 503 }}
        [[listener]]\nprotocol = 'http'\nlisten = '{front}'\nlimits = ['all', 'key']\nrespond.body = '{body}'")
    };
    let balancer = Balancer::start(&config("one"));
    let statuses = |query: &str| [(); 5].map(|()| get(front, &format!("/{query}")).status());
    assert_eq!(statuses("?a"), [200, 200, 200, 429, 429]);
    balancer.reload(&config("two"));
    assert_eq!(statuses("?a"), [429; 5]);
    assert_eq!(statuses(""), [200, 200, 200, 200, 503]);
    assert_eq!(balancer.drops("rate_limited"), 8);
}

#[test]
fn a_burst_can_be_made_to_wait_for_its_turn_and_a_dry_run_refuses_nothing() {
    let (balancer, front) = ruled(
        "respond = 204\nlimits = [{ name = 'slow', delay_after = 1 }, 'trial']
        [limit]\nslow = { rate = '10/s' }\ntrial = { rate = '1/m', dry_run = true }",
    );
    let began = Instant::now();
    assert_eq!([(); 4].map(|()| get(front, "/").status()), [204; 4]);
    assert!(began.elapsed() >= Duration::from_millis(299));
    balancer.await_log("a dry run would have refused");
}

#[test]
fn a_request_holds_its_place_among_the_concurrent_until_it_ends() {
    let (upstream, release) = HttpUpstream::gated(response(200, ""));
    let (_balancer, front) =
        in_front_of(upstream.address, "limits = 'one'\n[limit.one]\nconcurrent = 1");
    let mut first = HttpClient::connect(front);
    first.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    until("the first is under way", || upstream.requests() == 1);
    assert_eq!(get(front, "/").status(), 429);
    drop(release);
    assert_eq!([first.response().status(), first.get("/").status()], [200; 2]);
}

#[test]
fn every_kind_of_hash_is_checked_and_a_change_to_the_file_applies_by_itself() {
    let launch = Launch::new();
    let file = launch.directory.path().join("users");
    fs::write(
        &file,
        format!(
            "\u{feff}# all are sésame\r\n{}\r\nlocked:!\r\n",
            HASHES.map(|(user, hash)| format!("{user}:{hash}")).join("\r\n")
        ),
    )
    .unwrap();
    let (balancer, front) = ruled_in(launch, "basic_auth = { file = 'users', realm = 'a \"b\"' }\nrespond.body = '$user'\naccess_log = 'combined'
        route = [{ path = '/open', basic_auth = false }, { path = '/any', require = 'any', allow = ['127.0.0.1'] }, { path = '/far', require = 'any', allow = [] }]");
    let status = |credentials: &str| ask(front, "GET /", &basic(credentials)).status();
    for (user, _) in HASHES {
        assert_eq!(
            ["sésame", "sésame", "sesame", ""]
                .map(|password| status(&format!("{user}:{password}"))),
            [200, 200, 401, 401],
            "{user}"
        );
    }
    assert_eq!(["nobody:sésame", "locked:!", "plain"].map(status), [401; 3]);
    assert_eq!(get(front, "/").header("www-authenticate"), Some(r#"Basic realm="a \"b\"""#));
    assert_eq!(["/open", "/any", "/far"].map(|path| get(front, path).status()), [200, 200, 401]);
    until("the user is logged", || balancer.process.stdout().contains("127.0.0.1 - plain ["));

    let error = balancer.rejection_of(|| fs::write(&file, "a:{PLAIN}b\nc:hunter2").unwrap());
    assert!(
        error.contains("line 2 has an incomplete hash") && !error.contains("hunter2"),
        "{error}"
    );
    fs::write(&file, "plain:{PLAIN}new").unwrap();
    until("the old password is refused", || status("plain:sésame") == 401);
    assert_eq!(status("plain:new"), 200);
}

#[test]
fn requests_that_wait_for_a_hash_together_each_get_the_verdict_on_their_own_password() {
    let launch = Launch::new();
    fs::write(launch.directory.path().join("users"), format!("a:{}", HASHES[0].1)).unwrap();
    let (balancer, front) = ruled_in(launch, "basic_auth = 'users'\nrespond = 204");
    let cases = [("a:sésame", 204), ("a:wrong", 401), ("b:sésame", 401)].repeat(20);
    let mut clients: Vec<_> = cases.iter().map(|_| HttpClient::connect(front)).collect();
    balancer.process.while_frozen(|| {
        for (client, (credentials, _)) in clients.iter_mut().zip(&cases) {
            client.write(format!("GET / HTTP/1.1\r\nHost: a\r\n{}\r\n", basic(credentials)));
        }
    });
    for (client, (credentials, status)) in clients.iter_mut().zip(cases) {
        assert_eq!(client.response().status(), status, "{credentials}");
    }
}

const HASHES: [(&str, &str); 8] = [
    ("bcrypt", "$2y$04$abcdefghijklmnopqrstuuRYHuwq6VOVEg5t5gHn6M9LpGL5NoXYi"),
    ("apache", "$apr1$abcdefgh$vq5.Nzus2YZ7OGiS4MKsa/"),
    ("sha256", "$5$abcdefgh$NCavERfmYhNzMgxG3v.xZEfF1ktu6acr2HC.KyxnBY9"),
    (
        "sha512",
        "$6$abcdefgh$rBiy.oWqKG.Y6L7IJuTD4Mnh6fiQ3JZtYW1wRpJpQywKv4pslYQScESsF/lNKyuDX8OD5w0rVwjN2Mip7aNbM/",
    ),
    ("des", "abXt5P3WjdfJE"),
    ("sha", "{SHA}i69eePmkar6dL/jZzqrSAvOgn7E="),
    ("salted", "{SSHA}yoEoJLVjKy406sp0BIUH6SeSIchzYWx0"),
    ("plain", "{PLAIN}sésame"),
];

#[test]
fn a_subrequest_decides_and_can_tell_the_upstream_who_it_is() {
    let (app, guard) = (
        HttpUpstream::mirror(),
        HttpUpstream::scripted(|request| {
            assert_eq!(
                (request.first_line.as_str(), request.header("content-length")),
                ("GET /verify HTTP/1.1", None)
            );
            let status = request.header("x-verdict").unwrap();
            format!("HTTP/1.1 {status} So\r\nX-Email: a@b\r\nWWW-Authenticate: Bearer\r\nContent-Length: 2\r\n\r\nno").into()
        }),
    );
    let (_balancer, front) = in_front_of(app.address, &format!("auth_request = {{ to = '/verify', set.email = '$upstream_header_x_email' }}
        request_headers.set.X-Email = '$email'\nroute = [{{ path = '/verify', internal = true, pool = 'main', error_pages = {{ statuses = 502, to = '/', status = 200 }} }}]{}passive.failures = 0", pool(&[guard.address])));
    let mut client = HttpClient::connect(front);
    let seen = client.request("POST /a HTTP/1.1\r\nHost: a\r\nX-Verdict: 200\r\nX-Email: forged\r\nContent-Length: 2\r\n\r\nhi").mirrored();
    assert_eq!((seen.header("x-email"), seen.text()), (Some("a@b"), "hi".into()));
    let refusals = ["401", "403", "302", "503", "junk"].map(|verdict| {
        client.request(format!("GET / HTTP/1.1\r\nHost: a\r\nX-Verdict: {verdict}\r\n\r\n"))
    });
    assert_eq!(refusals.each_ref().map(Message::status), [401, 403, 500, 500, 500]);
    assert_eq!(refusals[0].header("www-authenticate"), Some("Bearer"));
    assert_eq!(app.requests(), 1);
}

#[test]
fn a_subrequest_is_routed_as_a_get_and_knows_the_clients_method_and_the_groups() {
    let (_balancer, front) = ruled(
        r"respond = 204
        route = [{ regex = '^/t/(\w+)', auth_request = '/auth/$1/$method' }, { path = '/auth', methods = 'GET', respond = 401 }, { path = '/auth/a/PUT', respond = 200 }]",
    );
    assert_eq!(
        ["POST /t/a", "PUT /t/b", "PUT /t/a"].map(|start| ask(front, start, "").status()),
        [401, 401, 204]
    );
}

#[test]
fn guards_hold_in_nested_routes_behind_an_alias_and_against_a_password() {
    let launch = Launch::new();
    fs::create_dir_all(launch.directory.path().join("www/secret")).unwrap();
    fs::write(launch.directory.path().join("www/secret/s"), "a:{PLAIN}b").unwrap();
    let (_balancer, front) = ruled_in(launch, "respond = 204\nroute = [
        { path = '/in', internal = true, route = [{ regex = 'txt$', expires = '1h' }] },
        { prefix = '/static', files.alias = 'www' }, { path = '/static/secret', deny = ['127.0.0.1'] },
        { path = '/any', require = 'any', deny = ['127.0.0.1'], basic_auth = 'www/secret/s' },
        { path = '/waived', basic_auth = { file = 'www/secret/s', unless = '$param_open' } }]");
    let paths = ["/in/a.txt", "/static/secret/s", "/staticsecret/s", "/static./secret/s", "/any"];
    assert_eq!(
        paths.map(|path| ask(front, &format!("GET {path}"), &basic("a:b")).status()),
        [404, 403, 404, 404, 403]
    );
    assert_eq!(ask(front, "GET /waived", &(basic("a:b") + &basic("root:"))).status(), 401);
    assert_eq!(["/waived", "/waived?open=1"].map(|path| get(front, path).status()), [401, 204]);
}

#[test]
fn a_guard_that_would_not_hold_is_refused() {
    for (keys, cause) in [
        ("auth_request = 'http://127.0.0.1:1/verify'", "a path that begins with `/`"),
        ("auth_request = 'auth'", "a path that begins with `/`"),
        ("error_pages = { statuses = 404, to = '404.html' }", "a path that begins with `/`"),
        (
            "steps = [{ apply.deny = ['::1'] }, { if = '$query', apply.gzip = true }]",
            "a later `apply`",
        ),
        (
            "steps = [{ apply.deny = ['::1'] }]\nroute = [{ path = '/a', gzip = true }]",
            "would not affect the sites and routes",
        ),
        ("allow = ['::1']\nrequire = 'any'", "before any password"),
        (
            "route = [{ path = '/n', route = [{ path = '/b', deny = ['::1'] }] }]",
            "write its whole path",
        ),
    ] {
        let launch = Launch::new();
        fs::write(
            launch.path(),
            format!("[[listener]]\nprotocol = 'http'\nlisten = 80\nrespond = 204\n{keys}"),
        )
        .unwrap();
        let said = Process::run(evenkeel().args(["check", "-c"]).arg(launch.path())).stderr;
        assert!(said.contains(cause), "{keys}: {said}");
    }
}
