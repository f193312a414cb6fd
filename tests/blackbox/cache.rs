//! The response cache.

use std::{
    fs,
    io::{self, BufReader, Read, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
};

use crate::{kit::*, nginx_upstreams::start_nginx};

/// Starts an upstream whose body is the number of the request. Its response has the header line in
/// the request's `X-Send`, or else it is fresh for a minute. It confirms the tag `"1"` with a
/// 304, which has the header line in the request's `X-Confirm`.
fn counter() -> HttpUpstream {
    let count = AtomicUsize::new(1);
    HttpUpstream::scripted(move |request| {
        let number = count.fetch_add(1, Ordering::Relaxed);
        if request.header("if-none-match") == Some("\"1\"") {
            let line = request.header("x-confirm").unwrap_or("ETag: \"1\"");
            return format!("HTTP/1.1 304 Not Modified\r\n{line}\r\n\r\n").into();
        }
        let status = request.header("x-status").unwrap_or("200");
        let lines = request.header("x-send").unwrap_or("Cache-Control: max-age=60");
        let lines = lines.replace(" | ", "\r\n");
        format!("HTTP/1.1 {status} OK\r\n{lines}\r\nContent-Length: 4\r\n\r\n{number:04}").into()
    })
}

fn config(front: SocketAddr, upstream: SocketAddr, settings: &str, zone: &str) -> String {
    let listener = listener("http", front, &[upstream]);
    format!(
        "{listener}cache.name = 'pages'\nresponse_headers.set = {{ X-Cache = '$cache_status' }}\n\
         {settings}\n[cache.pages]\n{zone}\n"
    )
}

fn start(upstream: &HttpUpstream, settings: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Balancer::start(&config(front, upstream.address, settings, "")), front)
}

/// Returns the cache status and the body of a response.
fn fetch(front: SocketAddr, target: &str, headers: &str) -> String {
    let response = ask(front, &format!("GET {target}"), headers);
    format!("{} {}", response.header("x-cache").unwrap_or("-"), response.text())
}

/// Returns the complete files of a cache, which are all but those in `tmp`.
fn stored_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| !path.file_name().unwrap().to_string_lossy().starts_with("tmp"))
        .flat_map(|path| if path.is_dir() { stored_files(&path) } else { vec![path] })
        .collect()
}

#[test]
fn a_fresh_response_is_reused_also_for_a_range_and_after_a_reload() {
    let upstream = counter();
    let (balancer, front) = start(&upstream, "");
    assert_eq!(fetch(front, "/a", ""), "MISS 0001");
    assert_eq!(fetch(front, "/a", ""), "HIT 0001");
    assert_eq!(fetch(front, "/a", "Range: bytes=2-\r\n"), "HIT 01");
    assert_eq!(fetch(front, "/a", "Host: other\r\n"), "MISS 0002");
    balancer.reload(&config(front, upstream.address, "gzip = true", ""));
    assert_eq!(fetch(front, "/a", ""), "HIT 0001");
    assert_eq!(balancer.metric("evenkeel_cache_entries"), 2);
}

#[test]
fn a_response_that_may_be_for_one_client_is_never_shared() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "cache.ttl = '1m'");
    for (target, headers) in [
        ("/cookie", "X-Send: Set-Cookie: a=1 | Cache-Control: public, max-age=60\r\n"),
        ("/private", "X-Send: Cache-Control: private, max-age=60\r\n"),
        ("/no-store", "X-Send: Cache-Control: no-store\r\n"),
        ("/any", "X-Send: Vary: *\r\n"),
        ("/login", "Authorization: Bearer secret\r\n"),
    ] {
        fetch(front, target, headers);
        assert!(fetch(front, target, "").starts_with("MISS"), "{target}");
    }
}

#[test]
fn each_value_of_a_header_in_vary_has_its_own_response() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "cache.ttl = '1m'");
    let in_language = |language| {
        fetch(
            front,
            "/",
            &format!("X-Send: Vary: Accept-Language\r\nAccept-Language: {language}\r\n"),
        )
    };
    assert_eq!(
        ["en", "de", "en", "de"].map(in_language),
        ["MISS 0001", "MISS 0002", "HIT 0001", "HIT 0002"]
    );
}

#[test]
fn a_stale_response_is_revalidated_or_stands_in_for_an_error() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    fetch(front, "/a", "X-Send: Cache-Control: no-cache | ETag: \"1\"\r\n");
    assert_eq!(fetch(front, "/a", ""), "REVALIDATED 0001");
    fetch(front, "/b", "X-Send: Cache-Control: max-age=0, stale-if-error=60\r\n");
    assert_eq!(fetch(front, "/b", "X-Status: 503\r\n"), "STALE 0003");
}

#[test]
fn a_stale_response_is_served_while_it_is_updated() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    fetch(front, "/", "X-Send: Cache-Control: max-age=0, stale-while-revalidate=60\r\n");
    assert_eq!(fetch(front, "/", ""), "STALE 0001");
    until("the update is stored", || fetch(front, "/", "") == "HIT 0002");
}

#[test]
fn many_requests_for_a_missing_response_cause_one_fetch() {
    let (upstream, gate) = HttpUpstream::gated(response(200, "shared"));
    let (_balancer, front) =
        start(&upstream, "cache.ttl = '1m'\ncache.lock_timeout = '1m'\ncache.lock_age = '1m'");
    let mut clients: Vec<_> = (0..20).map(|_| HttpClient::connect(front)).collect();
    for client in &mut clients {
        client.write("GET / HTTP/1.1\r\nHost: test\r\n\r\n");
    }
    until("the fetch has begun", || upstream.connections() > 0);
    drop(gate);
    for client in &mut clients {
        assert_eq!(client.response().text(), "shared");
    }
    assert_eq!(upstream.requests(), 1);
}

#[test]
fn responses_survive_a_restart_and_a_damaged_file_is_a_miss() {
    let (upstream, front, directory) = (counter(), free_address(), tempfile::tempdir().unwrap());
    let zone = format!("directory = '{}'", directory.path().display());
    let config = config(front, upstream.address, "", &zone);
    let balancer = Balancer::start(&config);
    assert_eq!(fetch(front, "/", ""), "MISS 0001");
    until("the response is on disk", || stored_files(directory.path()).len() == 1);
    drop(balancer);

    let balancer = Balancer::start(&config);
    assert_eq!(fetch(front, "/", ""), "HIT 0001");
    drop(balancer);

    let file = stored_files(directory.path()).remove(0);
    let whole = fs::read(&file).unwrap();
    let flipped = [b"9", &whole[1..]].concat();
    for damaged in [&whole[..whole.len() / 2], &flipped, b"a file of another program"] {
        fs::write(&file, damaged).unwrap();
        let _balancer = Balancer::start(&config);
        assert!(fetch(front, "/", "").starts_with("MISS"));
    }
}

#[test]
fn the_directory_stays_within_its_limit() {
    let upstream = HttpUpstream::scripted(|_| response(200, noise(100 << 10)));
    let (front, directory) = (free_address(), tempfile::tempdir().unwrap());
    let zone =
        format!("directory = '{}'\ndisk = '1MiB'\nmemory = '0B'", directory.path().display());
    let _balancer = Balancer::start(&config(front, upstream.address, "cache.ttl = '1m'", &zone));
    for page in 0..40 {
        assert_eq!(get(front, &format!("/{page}")).body, noise(100 << 10));
    }
    until("old files are removed", || (1..=10).contains(&stored_files(directory.path()).len()));
}

#[test]
fn a_response_is_not_stored_while_unfinished_ones_take_up_the_caches_memory() {
    const LENGTH: usize = 64 << 10;
    let (gate, opened) = mpsc::channel::<()>();
    let opened = Mutex::new(opened);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        let request = Message::read(&mut BufReader::new(&stream))?;
        let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {LENGTH}");
        write!(stream, "{head}\r\n\r\n{}", "a".repeat(LENGTH - 1))?;
        if request.second_word() != "/complete" {
            let _ = opened.lock().unwrap().recv();
        }
        stream.write_all(b"a")
    });
    let front = free_address();
    let config = config(front, upstream.address, "cache.ttl = '1m'", "memory = '1MiB'");
    let _balancer = Balancer::start(&config);
    let start_download = |number| {
        let mut client = HttpClient::connect(front);
        client.write(format!("GET /{number} HTTP/1.1\r\nHost: test\r\n\r\n"));
        Message::read_head(&mut client.0).unwrap();
        client.0.read_exact(&mut vec![0; LENGTH - 1]).unwrap();
        client
    };
    let _unfinished: Vec<_> = (0..16).map(start_download).collect();
    let is_hit = || get(front, "/complete").header("x-cache") == Some("HIT");
    assert_eq!([is_hit(), is_hit()], [false, false]);

    drop(gate);
    until("the response is stored", is_hit);
}

#[test]
fn a_purge_needs_the_token_and_removes_only_what_it_names() {
    let (upstream, front) = (counter(), free_address());
    let config = config(front, upstream.address, "", "");
    let launch = Launch::new();
    fs::write(launch.directory.path().join("token"), "a-long-secret-token").unwrap();
    let balancer = launch.start(&format!("admin.token_file = 'token'\n{config}"));
    fetch(front, "/news/1", "");
    fetch(front, "/about", "");
    let purge = "POST /purge?cache=pages&prefix=http://test/news/";
    let host = format!("Host: {}\r\nContent-Length: 0\r\n", balancer.admin);
    assert_eq!(ask(balancer.admin, purge, &host).status(), 401);
    assert_eq!(fetch(front, "/news/1", ""), "HIT 0001");
    let headers = format!("{host}Authorization: Bearer a-long-secret-token\r\n");
    assert_eq!(ask(balancer.admin, purge, &headers).status(), 200);
    assert_eq!(fetch(front, "/news/1", ""), "MISS 0003");
    assert_eq!(fetch(front, "/about", ""), "HIT 0002");
}

#[test]
fn a_range_fetches_only_the_slices_that_it_covers() {
    let upstream = HttpUpstream::scripted(|request| {
        let range = request.header("range").unwrap().trim_start_matches("bytes=");
        let start: usize = range.split('-').next().unwrap().parse().unwrap();
        let part = &"0123456789abcdef"[start..start + 4];
        format!(
            "HTTP/1.1 206 Partial Content\r\nContent-Range: bytes {range}/16\r\n\
             Cache-Control: max-age=60\r\nContent-Length: 4\r\n\r\n{part}"
        )
        .into()
    });
    let (_balancer, front) = start(&upstream, "slice = '4B'");
    assert_eq!(fetch(front, "/", "Range: bytes=6-9\r\n"), "MISS 6789");
    assert_eq!(upstream.requests(), 2);
    assert_eq!(get(front, "/").text(), "0123456789abcdef");
    assert_eq!(upstream.requests(), 4);
}

#[test]
fn a_first_slice_with_the_wrong_range_gets_502_and_a_line_in_the_error_log() {
    let upstream = HttpUpstream::scripted(|_| {
        "HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 1-2/16\r\nContent-Length: 2\r\n\r\n12"
            .into()
    });
    let (balancer, front) = start(&upstream, "slice = '4B'");
    assert_eq!(get(front, "/").status(), 502);
    balancer.await_log("is not the range");
}

#[test]
fn an_nginx_conf_caches_by_its_key_and_its_bypass_rule() {
    let (upstream, front, directory) = (counter(), free_address(), tempfile::tempdir().unwrap());
    let _balancer = start_nginx(&format!(
        "proxy_cache_path {0}/used levels=1:2 keys_zone=used:1m max_size=10m;
        proxy_cache_path {0}/unused keys_zone=unused:1m;
        server {{ listen {front}; location / {{
            proxy_pass http://{1};
            proxy_cache used;
            proxy_cache_key $uri;
            proxy_cache_bypass $arg_fresh;
            add_header X-Cache $upstream_cache_status; }} }}",
        directory.path().display(),
        upstream.address
    ));
    let results = ["/?a", "/?b", "/?fresh=1", "/"].map(|target| fetch(front, target, ""));
    assert_eq!(results, ["MISS 0001", "HIT 0001", "BYPASS 0002", "HIT 0002"]);
    assert!(!directory.path().join("unused").exists());
}

#[test]
fn one_clients_auth_request_never_lets_another_in() {
    let upstream = HttpUpstream::scripted(|request| {
        let is_unknown = request.second_word() == "/verify" && request.header("cookie").is_none();
        response(if is_unknown { 401 } else { 200 }, "")
    });
    let settings = "cache.ttl = '1m'\ncache.authorized = true\n\
        [[listener.route]]\npath = '/app'\nauth_request = '@auth'\n\
        [[listener.route]]\nname = 'auth'\nupstream_target = '/verify'";
    let (_balancer, front) = start(&upstream, settings);
    assert_eq!(ask(front, "GET /app", "Cookie: alice\r\n").status(), 200);
    assert_eq!(ask(front, "GET /app", "").status(), 401);
}

#[test]
fn a_mirror_neither_fills_the_cache_nor_is_answered_from_it() {
    let (upstream, mirror) = (counter(), counter());
    let settings = format!(
        "cache.key = '$target'\nmirror = '@next'\n[[listener.route]]\nname = 'next'\npool = 'next'\n\
         [pool.next]\nupstreams = ['{}']",
        mirror.address
    );
    let (_balancer, front) = start(&upstream, &settings);
    for (count, expected) in (1..).zip(["MISS 0001", "HIT 0001", "HIT 0001"]) {
        assert_eq!(fetch(front, "/a", ""), expected);
        until("the mirror has its copy", || mirror.requests() == count);
    }
}

#[test]
fn routes_that_send_different_requests_for_one_url_do_not_share_a_response() {
    let upstream = counter();
    let settings =
        "[[listener.route]]\nheaders.X-Staff = '1'\nrequest_headers.set.X-Role = 'staff'";
    let (_balancer, front) = start(&upstream, settings);
    assert_eq!(fetch(front, "/a", "X-Staff: 1\r\n"), "MISS 0001");
    assert_eq!(fetch(front, "/a", ""), "MISS 0002");
    assert_eq!(fetch(front, "/a", "X-Staff: 1\r\n"), "HIT 0001");
}

#[test]
fn the_scheme_from_a_trusted_proxy_is_part_of_the_key() {
    for (settings, expected) in [("trusted_proxies = ['127.0.0.1']", "MISS 0002"), ("", "HIT 0001")]
    {
        let upstream = counter();
        let (_balancer, front) = start(&upstream, settings);
        assert_eq!(fetch(front, "/a", "X-Forwarded-Proto: http\r\n"), "MISS 0001");
        assert_eq!(fetch(front, "/a", "X-Forwarded-Proto: https\r\n"), expected);
    }
}

#[test]
fn a_get_with_a_body_bypasses_the_cache() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    let search = "GET /a HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\nalice";
    assert_eq!(HttpClient::connect(front).request(search).header("x-cache"), Some("BYPASS"));
}

#[test]
fn a_304_that_adds_vary_is_not_stored_for_everyone() {
    let upstream = HttpUpstream::scripted(|request| {
        let head = match request.header("if-none-match") {
            Some(_) => "304 Not Modified\r\nVary: Cookie\r\nCache-Control: max-age=60",
            None => "200 OK\r\nCache-Control: no-cache\r\nETag: \"1\"\r\nContent-Length: 0",
        };
        format!("HTTP/1.1 {head}\r\n\r\n").into()
    });
    let (_balancer, front) = start(&upstream, "");
    let as_user = |name| fetch(front, "/", &format!("Cookie: {name}\r\n"));
    assert_eq!(["a", "a", "b"].map(as_user), ["MISS ", "REVALIDATED ", "MISS "]);
}

/// Makes [`counter`] send a response that is fresh for a minute, and that it can confirm.
const TAGGED: &str = "X-Send: Cache-Control: max-age=60 | ETag: \"1\"\r\n";

/// Returns the headers of a request whose revalidation gets a 304 with `line`.
fn confirmed_with(line: &str) -> String {
    format!("Cache-Control: no-cache\r\nX-Confirm: {line}\r\n")
}

#[test]
fn a_304_that_forbids_storing_removes_the_stored_response() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    for line in ["Cache-Control: private", "Cache-Control: no-store", "Set-Cookie: a=1"] {
        assert!(fetch(front, "/", TAGGED).starts_with("MISS"));
        assert!(fetch(front, "/", &confirmed_with(line)).starts_with("REVALIDATED"));
        assert_eq!(ask(front, "GET /", "Cache-Control: only-if-cached\r\n").status(), 504);
    }
}

#[test]
fn a_304_with_another_etag_causes_a_whole_fetch() {
    let (upstream, front) = (counter(), free_address());
    // The limit shows that the 304 gives its place back before the second fetch.
    let plain = format!("\"{}\"", upstream.address);
    let limited = format!("{{ address = {plain}, max_conns = 1 }}");
    let config = config(front, upstream.address, "", "");
    let _balancer = Balancer::start(&config.replace(&plain, &limited));
    fetch(front, "/", TAGGED);
    assert_eq!(fetch(front, "/", &confirmed_with("ETag: \"2\"")), "EXPIRED 0003");
    assert_eq!(fetch(front, "/", ""), "HIT 0003");
    fetch(front, "/weak", TAGGED);
    assert_eq!(fetch(front, "/weak", &confirmed_with("ETag: W/\"1\"")), "REVALIDATED 0004");
}

#[test]
fn a_304_updates_the_content_type() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    fetch(front, "/", &TAGGED.replace(" | ", " | Content-Type: text/plain | "));
    fetch(front, "/", &confirmed_with("Content-Type: text/css"));
    assert_eq!(get(front, "/").header("content-type"), Some("text/css"));
}

#[test]
fn a_personal_header_reaches_only_the_client_whose_request_has_fetched_it() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "cache.ignore_headers = 'Set-Cookie'");
    for name in ["set-cookie", "proxy-authentication-info"] {
        let request = format!("GET /{name}");
        let first = TAGGED.replace(" | ", &format!(" | {name}: a=1 | "));
        for (headers, status, value) in [
            (first, "MISS", Some("a=1")),
            (String::new(), "HIT", None),
            (confirmed_with(&format!("{name}: a=2")), "REVALIDATED", Some("a=2")),
            (String::new(), "HIT", None),
        ] {
            let response = ask(front, &request, &headers);
            assert_eq!((response.header("x-cache"), response.header(name)), (Some(status), value));
        }
    }
}

#[test]
fn a_put_removes_the_responses_for_its_url_in_every_slice_and_route() {
    for (settings, request) in [
        ("", "GET /a"),
        ("slice = '4B'", "GET /a"),
        ("cache.convert_head = false", "HEAD /a"),
        ("[[listener.route]]\nmethods = ['PUT']\nrequest_headers.set.X-Role = 'writer'", "GET /a"),
    ] {
        let upstream = counter();
        let (_balancer, front) = start(&upstream, settings);
        let is_hit = || ask(front, request, "").header("x-cache") == Some("HIT");
        until("the response is stored", is_hit);
        ask(front, "PUT /other", "");
        ask(front, "PUT /a", "X-Status: 403\r\n");
        assert!(is_hit(), "{settings}");
        ask(front, "PUT /a", "");
        assert!(!is_hit(), "{settings}");
    }
}

#[test]
fn a_response_whose_fetch_began_before_a_put_is_not_stored() {
    let (gate, opened) = mpsc::channel::<()>();
    let opened = Mutex::new(opened);
    let upstream = HttpUpstream::scripted(move |request| {
        if request.header("x-slow").is_none() {
            return response(200, "new");
        }
        let _ = opened.lock().unwrap().recv();
        response(200, "old")
    });
    let (_balancer, front) = start(&upstream, "cache.ttl = '1m'");
    let mut slow = HttpClient::connect(front);
    slow.write("GET /a HTTP/1.1\r\nHost: test\r\nX-Slow: 1\r\n\r\n");
    until("the fetch has begun", || upstream.requests() == 1);
    assert_eq!(ask(front, "PUT /a", "").status(), 200);
    drop(gate);
    assert_eq!(slow.response().text(), "old");
    assert_eq!(fetch(front, "/a", ""), "MISS new");
    assert_eq!(fetch(front, "/a", ""), "HIT new");
}

#[test]
fn a_precondition_is_left_to_the_upstream() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = start(&upstream, "cache.ttl = '1m'");
    get(front, "/");
    for (name, value) in
        [("if-match", "\"2\""), ("if-unmodified-since", "Thu, 01 Jan 2015 00:00:00 GMT")]
    {
        let response = ask(front, "GET /", &format!("{name}: {value}\r\n"));
        assert_eq!(response.header("x-cache"), Some("BYPASS"));
        assert_eq!(response.mirrored().header(name), Some(value));
    }
}

#[test]
fn if_modified_since_accepts_a_later_date_except_under_nginxs_policy() {
    let dated =
        "X-Send: Cache-Control: max-age=60 | Last-Modified: Fri, 02 Jan 2015 00:00:00 GMT\r\n";
    for (settings, if_later) in [("", 304), ("cache.policy = 'nginx'", 200)] {
        let upstream = counter();
        let (_balancer, front) = start(&upstream, settings);
        fetch(front, "/dated", dated);
        fetch(front, "/undated", "");
        for (request, day, status) in [
            ("GET /dated", "Thu, 01 Jan 2015", 200),
            ("GET /dated", "Fri, 02 Jan 2015", 304),
            ("GET /dated", "Sat, 03 Jan 2015", if_later),
            ("GET /undated", "Sat, 03 Jan 2015", 200),
            ("GET /undated", "Fri, 01 Jan 2100", if_later),
        ] {
            let condition = format!("If-Modified-Since: {day} 00:00:00 GMT\r\n");
            assert_eq!(ask(front, request, &condition).status(), status, "{request} {day}");
        }
        assert_eq!(upstream.requests(), 2);
    }
}

#[test]
fn date_stands_in_for_last_modified_only_in_a_stored_response() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    let answer = |target: &str, line: &str| {
        let headers = format!(
            "If-Modified-Since: Fri, 01 Jan 2100 00:00:00 GMT\r\n\
             X-Send: Date: {} | {line}\r\n",
            httpdate::fmt_http_date(std::time::SystemTime::now())
        );
        ask(front, &format!("GET {target}"), &headers).status()
    };
    assert_eq!([(); 2].map(|()| answer("/private", "Cache-Control: private")), [200, 200]);
    assert_eq!([(); 2].map(|()| answer("/public", "Cache-Control: max-age=600")), [200, 304]);
    assert_eq!(answer("/dated", "Last-Modified: Fri, 02 Jan 2015 00:00:00 GMT"), 304);
}

#[test]
fn a_request_goes_to_the_upstream_without_the_lock_after_16_others_have_failed_with_it() {
    let (sender, fetches) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |stream| {
        Message::read(&mut io::BufReader::new(&stream))?;
        sender.send(stream).map_err(io::Error::other)
    });
    let front = free_address();
    // With one worker, every waiting request has its turn before the next fetch can fail.
    let _balancer = Launch { workers: 1, ..Launch::new() }.start(&format!(
        "{}cache = {{ name = 'pages', lock_timeout = '10m', lock_age = '10m' }}\n\
         route = [{{ path = '/local', respond = 200 }}]\n{}health.check = 'none'\n[cache.pages]",
        pooled_listener("http", front),
        pool(&[upstream.address])
    ));
    let mut clients: Vec<_> = (0..18).map(|_| HttpClient::connect(front)).collect();
    for client in &mut clients {
        // The worker turns to the second request as soon as it has answered the first.
        client.write("GET /local HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n");
        assert_eq!(client.response().status(), 200);
    }
    assert_eq!(get(front, "/local").status(), 200);
    for _ in 0..16 {
        let _failing = fetches.recv_timeout(PATIENCE).unwrap();
        assert!(fetches.try_recv().is_err());
    }
    let _at_once = [(); 2].map(|()| fetches.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn max_stale_does_not_overrule_s_maxage() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "");
    for (target, directives, status) in [
        ("/a", "max-age=0", "HIT"),
        ("/b", "s-maxage=0", "REVALIDATED"),
        ("/c", "s-maxage=0, stale-if-error=0", "REVALIDATED"),
        ("/d", "s-maxage=0, stale-if-error=1", "REVALIDATED"),
    ] {
        fetch(front, target, &TAGGED.replace("max-age=60", directives));
        let result = fetch(front, target, "Cache-Control: max-stale\r\n");
        assert!(result.starts_with(status), "{directives}: {result}");
    }
}

#[test]
fn only_if_cached_never_reaches_the_upstream() {
    let upstream = counter();
    let (_balancer, front) = start(&upstream, "cache.bypass = '$cookie_session'");
    for line in ["X: 1", "Authorization: Bearer a", "Cache-Control: no-store", "Cookie: session=1"]
    {
        let headers = format!("Cache-Control: only-if-cached\r\n{line}\r\n");
        assert_eq!(ask(front, "GET /", &headers).status(), 504, "{line}");
    }
    assert_eq!(upstream.requests(), 0);
}
