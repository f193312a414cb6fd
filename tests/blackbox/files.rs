//! Static files.

use std::{fs, net::SocketAddr, os::unix::fs::symlink, path::Path, process::Command};

use crate::{kit::*, rules::ruled_in};

/// `site/` has an index, a script, a large file and a directory. `secret` is beside it.
fn serving(keys: &str) -> (Balancer, SocketAddr) {
    let launch = Launch::new();
    let directory = launch.directory.path();
    fs::create_dir_all(directory.join("site/empty")).unwrap();
    for (name, content) in [
        ("secret", &b"secret"[..]),
        ("site/index.html", b"home"),
        ("site/é a.js", b"0123456789"),
        ("site/big.bin", &noise(1 << 20)),
    ] {
        fs::write(directory.join(name), content).unwrap();
    }
    ruled_in(launch, keys)
}

const SCRIPT: &str = "GET /%C3%A9%20a.js";

#[test]
fn files_have_types_and_directories_an_index() {
    let (_balancer, front) =
        serving("files = 'site'\nmime_types.bin = 'x/y'\ncharset = 'utf-8'\nexpires = '1h'");
    let (home, script, big) = (get(front, "/"), ask(front, SCRIPT, ""), get(front, "/big.bin"));
    assert_eq!(
        [&home, &script, &big].map(|file| file.header("content-type").unwrap()),
        ["text/html; charset=utf-8", "text/javascript; charset=utf-8", "x/y"]
    );
    assert!(home.text() == "home" && big.body == noise(1 << 20));
    assert_eq!(home.header("cache-control"), Some("max-age=3600"));
    assert_eq!(get(front, "/empty?q").header("location"), Some("/empty/?q"));
    assert_eq!(ask(front, "HEAD /big.bin", "").header("content-length"), Some("1048576"));
    assert_eq!(
        ["GET /empty/", "GET /none", "GET /none/", "GET /index.html/x", "PUT /index.html"]
            .map(|start| ask(front, start, "").status()),
        [403, 404, 404, 404, 405]
    );
    assert_eq!(get(front, "/none").header("cache-control"), None);
}

#[test]
fn a_single_page_app_falls_back_to_its_index_and_an_alias_stands_for_its_route() {
    let (_balancer, front) = serving(
        r"files = { root = 'site', fallback = '/index.html' }
        route = [{ path = '/assets', files.alias = 'site' }, { regex = '^/by-name/(\w+)$', files.alias = 'site/$1.html' },
          { path = '/t', files = { alias = 'site', try = ['$path', '$path.html'], fallback = 410 } }]",
    );
    assert_eq!(
        ["/deep/link", "/assets/index.html", "/by-name/index", "/t/index"]
            .map(|path| get(front, path).text()),
        ["home"; 4]
    );
    assert_eq!(["/assets/none", "/t/none"].map(|path| get(front, path).status()), [404, 410]);
}

#[test]
fn a_known_version_gets_304_and_a_range_its_part() {
    let (_balancer, front) = serving("files = 'site'");
    let whole = ask(front, SCRIPT, "");
    let (tag, date) = (whole.header("etag").unwrap(), whole.header("last-modified").unwrap());
    for (headers, expected) in [
        (format!("If-None-Match: \"x\", W/{tag}"), "304 "),
        (format!("If-Modified-Since: {date}"), "304 "),
        (format!("If-None-Match: \"x\"\r\nIf-Modified-Since: {date}"), "200 0123456789"),
        ("If-Match: \"x\"".into(), "412 412 Precondition Failed\n"),
        ("Range: bytes=2-4".into(), "206 234"),
        ("Range: bytes=-3".into(), "206 789"),
        ("Range: bytes=-30".into(), "206 0123456789"),
        (format!("Range: bytes=8-99\r\nIf-Range: {tag}"), "206 89"),
        ("Range: bytes=8-\r\nIf-Range: \"x\"".into(), "200 0123456789"),
        ("Range: bytes=10-".into(), "416 416 Range Not Satisfiable\n"),
    ] {
        let answer = ask(front, SCRIPT, &format!("{headers}\r\n"));
        assert_eq!(format!("{} {}", answer.status(), answer.text()), expected, "{headers}");
    }
    let part = ask(front, "GET /big.bin", "Range: bytes=1000-500000\r\n");
    assert!(
        part.header("content-range") == Some("bytes 1000-500000/1048576")
            && part.body == noise(1 << 20)[1000..=500_000]
    );
}

#[test]
fn no_path_variable_or_link_leaves_the_root() {
    let (balancer, front) = serving("dot_segments = 'resolve'\nfiles = 'site'
        route = [{ prefix = '/off', files.alias = 'site/' }, { path = '/var', files.alias = 'site/$query' }, { path = '/try', files = { root = 'site', try = '/$query' } },
          { path = '/follow', files = { alias = 'site', symlinks = 'follow' } }]");
    let directory = balancer.directory.path();
    for (target, link) in [
        (Path::new("../secret"), "up"),
        (&directory.join("secret"), "absolute"),
        (Path::new("empty/../index.html"), "inside"),
    ] {
        symlink(target, directory.join("site").join(link)).unwrap();
    }
    Process::run(Command::new("mkfifo").arg(directory.join("site/pipe"))).output();
    let paths = [
        "/../secret",
        "/%2e%2e%2fsecret",
        "/off../secret",
        "/var?../secret",
        "/try?../secret",
        "/up",
        "/absolute",
        "/pipe",
        "/a%00",
    ];
    assert_eq!(
        paths.map(|path| get(front, path).status()),
        [400, 400, 404, 404, 404, 403, 403, 404, 400]
    );
    assert_eq!(
        ["/inside", "/var?index.html", "/follow/up"].map(|path| get(front, path).text()),
        ["home", "home", "secret"]
    );
}

#[test]
fn a_file_that_shrinks_never_passes_for_whole() {
    let (balancer, front) = serving("files = 'site'");
    let file = fs::File::create(balancer.directory.path().join("site/huge")).unwrap();
    file.set_len(1 << 30).unwrap();
    let mut client = HttpClient::connect(front);
    client.write("GET /huge HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(Message::read_head(&mut client.0).unwrap().status(), 200);
    file.set_len(0).unwrap();
    assert!(std::io::copy(&mut client.0, &mut std::io::sink()).is_err());
    balancer.await_log("cannot read a file");
}

#[test]
fn a_root_with_a_variable_is_left_neither_by_a_link_nor_by_a_dot() {
    let launch = Launch::new();
    let tenants = launch.directory.path().join("t");
    for tenant in ["a", "b"] {
        std::fs::create_dir_all(tenants.join(tenant)).unwrap();
        std::fs::write(tenants.join(tenant).join("f"), tenant).unwrap();
    }
    std::os::unix::fs::symlink("../b", tenants.join("a/l")).unwrap();
    let (_balancer, front) = crate::rules::ruled_in(launch, "files = 't/$param_t'");
    assert_eq!(
        ["/f?t=a", "/l/f?t=a", "/b/f?t=."].map(|path| get(front, path).status()),
        [200, 403, 404]
    );
}
