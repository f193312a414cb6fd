//! The fixed bounds in `docs/limits.md`. Input at a bound passes, and input just over it gets the
//! refusal that the page describes.

use std::{
    fs,
    io::{self, BufReader, Read, Write},
    net::{SocketAddr, UdpSocket},
    sync::mpsc,
};

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::{kit::*, nginx_upstreams::start_nginx};

const SSI_ERROR: &str = "[an error occurred while processing the directive]";

/// Serves `page` at `/page` with server-side includes, and returns what a client gets.
fn with_includes(page: &str) -> String {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("page"), page).unwrap();
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; default_type text/html; root {}; ssi on;
            location /part {{ return 200 x; }} }}",
        directory.path().display()
    ));
    get(front, "/page").text()
}

#[test]
fn the_include_after_the_1024th_of_a_page_fails() {
    let page = "<!--#include virtual='/part' -->".repeat(1025);
    assert_eq!(with_includes(&page), "x".repeat(1024) + SSI_ERROR);
}

#[test]
fn an_include_that_is_nested_more_than_16_deep_fails() {
    assert_eq!(with_includes("x<!--#include virtual='/page' -->"), "x".repeat(17) + SSI_ERROR);
}

#[test]
fn a_page_cannot_set_more_than_256_variables() {
    let commands: Vec<_> = (0..256).map(|n| format!("<!--#set var='v{n}' value='1' -->")).collect();
    let page = commands.concat() + "full<!--#set var='more' value='1' -->";
    assert_eq!(with_includes(&page), format!("full{SSI_ERROR}"));
}

#[test]
fn a_page_cannot_set_a_value_over_64_kib_or_any_value_once_it_holds_over_256_kib() {
    let set = |name: &str, value: &str| format!("<!--#set var='{name}' value='{value}' -->");
    let largest = set("a", &"x".repeat(1024)) + &set("a", &"$a".repeat(64));
    let page = format!("{largest}full{}", set("b", "${a}x"));
    assert_eq!(with_includes(&page), format!("full{SSI_ERROR}"));

    let copies = ["b", "c", "d"].map(|name| set(name, "$a")).concat();
    let page = format!("{largest}{copies}full{}", set("e", "x"));
    assert_eq!(with_includes(&page), format!("full{SSI_ERROR}"));
}

#[test]
fn a_page_cannot_have_more_than_32_blocks_or_a_block_over_64_kib() {
    let block = |name: usize, size: usize| {
        format!("<!--#block name='{name}' -->{}<!--#endblock -->", "x".repeat(size))
    };
    let blocks: Vec<_> = (0..32).map(|name| block(name, 1)).collect();
    for page in [
        format!("{}full{}", blocks.concat(), block(32, 1)),
        format!("{}full{}", block(0, 64 << 10), block(1, (64 << 10) + 1)),
    ] {
        assert_eq!(with_includes(&page), format!("full{SSI_ERROR}"));
    }
}

#[test]
fn an_if_fails_when_it_is_nested_more_than_16_deep_or_has_a_regex_over_256_bytes() {
    let open = "<!--#if expr='yes' -->";
    let page = format!("{}full{open}", open.repeat(16));
    assert_eq!(with_includes(&page), format!("full{SSI_ERROR}"));

    let test =
        |length| format!("<!--#if expr='b != /{}/' -->full<!--#endif -->", "a".repeat(length));
    assert_eq!(with_includes(&(test(256) + &test(257))), format!("full{SSI_ERROR}"));
}

#[test]
fn a_command_over_4_kib_is_not_run() {
    let rest = |length: usize| format!("{:1$}-->", "echo var='none' default='ran'", length - 3);
    assert_eq!(with_includes(&format!("<!--#{}", rest(4096))), "ran");
    assert_eq!(with_includes(&format!("<!--#{}", rest(4097))), SSI_ERROR.to_owned() + &rest(4097));
}

#[test]
fn sub_filter_does_not_look_for_a_text_over_512_bytes() {
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; default_type text/html; sub_filter $http_x_text found;
            location / {{ return 200 $http_x_text; }} }}"
    ));
    let filtered = |text: &str| ask(front, "GET /", &format!("X-Text: {text}\r\n")).text();
    assert_eq!(filtered(&"a".repeat(512)), "found");
    assert_eq!(filtered(&"a".repeat(513)), "a".repeat(513));
}

#[test]
fn a_jsonp_callback_over_128_bytes_gets_400() {
    let directory = TempDir::new().unwrap();
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; root {}; autoindex on; autoindex_format jsonp; }}",
        directory.path().display()
    ));
    let status = |length| get(front, &format!("/?callback={}", "a".repeat(length))).status();
    assert_eq!([128, 129].map(status), [200, 400]);
}

#[test]
fn a_target_that_a_rewrite_makes_longer_than_64_kib_gets_414() {
    let upstream = HttpUpstream::named("a");
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "server {{ listen {front}; location / {{ rewrite ^ /{} break; proxy_pass http://{}; }} }}",
        "$http_x_part".repeat(15),
        upstream.address
    ));
    let status =
        |length| ask(front, "GET /", &format!("X-Part: {}\r\n", "a".repeat(length))).status();
    // The slash and 15 times 4,369 bytes are exactly 64 KiB.
    assert_eq!([4369, 4370].map(status), [200, 414]);
}

#[test]
fn parameters_over_64_kib_get_431_from_a_uwsgi_or_fastcgi_pool() {
    for protocol in ["uwsgi", "fastcgi"] {
        // This application closes each connection, so a request that is sent to it gets 502.
        let upstream = TcpUpstream::scripted(|_| Ok(()));
        let front = free_address();
        let _balancer = Balancer::start(&format!(
            "{}max_header_size = '128KiB'\n{}protocol = '{protocol}'\nhealth.check = 'none'",
            pooled_listener("http", front),
            pool(&[upstream.address])
        ));
        let status =
            |length| ask(front, "GET /", &format!("X-A: {}\r\n", "a".repeat(length))).status();
        assert_eq!([64 << 10, 63 << 10].map(status), [431, 502], "{protocol}");
    }
}

#[test]
fn only_16_kib_of_a_fastcgi_requests_stderr_are_logged() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        stream.read_exact(&mut [0])?;
        let stderr = format!("{:->1$} is dropped", "is logged", 16 << 10);
        for (kind, content) in [(7, &*stderr), (6, "Status: 204\r\n\r\n"), (3, "\0\0\0\0\0\0\0\0")]
        {
            let [high, low] = u16::try_from(content.len()).unwrap().to_be_bytes();
            stream.write_all(&[&[1, kind, 0, 1, high, low, 0, 0], content.as_bytes()].concat())?;
        }
        io::copy(&mut stream, &mut io::sink()).map(drop)
    });
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "{}{}protocol = 'fastcgi'\nhealth.check = 'none'",
        pooled_listener("http", front),
        pool(&[upstream.address])
    ));
    assert_eq!(get(front, "/").status(), 204);
    balancer.await_log("-is logged");
    assert_eq!(balancer.times_logged("is dropped"), 0);
}

#[test]
fn a_body_for_a_file_gets_413_over_max_body_size_or_else_over_1_gib_and_leaves_no_file() {
    for (setting, length) in [("max_body_size = '1KiB'", 1025), ("", (1 << 30) + 1)] {
        let upstream = HttpUpstream::named("a");
        let directory = TempDir::new().unwrap();
        let front = free_address();
        let _balancer = Balancer::start(&format!(
            "{}buffer_body = {{ file = 'keep', directory = '{}' }}\n{setting}",
            listener("http", front, &[upstream.address]),
            directory.path().display()
        ));
        let post = |length: u64, body: &str| {
            let head = format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n");
            let status = HttpClient::connect(front).request(head + body).status();
            (status, fs::read_dir(&directory).unwrap().count())
        };
        assert_eq!(post(length, ""), (413, 0));
        assert_eq!(post(1024, &"a".repeat(1024)), (200, 1));
    }
}

#[test]
fn a_chunk_size_line_over_4_kib_or_trailers_over_16_kib_get_400() {
    let upstream = HttpUpstream::named("a");
    let front = free_address();
    let _balancer =
        Balancer::start(&(listener("http", front, &[upstream.address]) + "buffer_body = true"));
    let status = |body: String| {
        let head = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
        HttpClient::connect(front).request(format!("{head}{body}")).status()
    };
    let extension = |length| format!("1;{}\r\na\r\n0\r\n\r\n", "a".repeat(length));
    assert_eq!([4090, 4096].map(extension).map(status), [200, 400]);
    let trailer = |length| format!("1\r\na\r\n0\r\nX: {}\r\n\r\n", "a".repeat(length));
    assert_eq!([16_370, 16_384].map(trailer).map(status), [200, 400]);
}

fn start_mirroring(real: &HttpUpstream, mirror: SocketAddr) -> (Balancer, HttpClient) {
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "{}mirror = ['@copy']\n[[listener.route]]\nname = 'copy'\npool = 'copy'\n\
         [pool.copy]\nupstreams = ['{mirror}']\nhealth.check = 'none'",
        listener("http", front, &[real.address])
    ));
    (balancer, HttpClient::connect(front))
}

#[test]
fn a_request_with_an_unbuffered_body_over_256_kib_is_served_but_not_mirrored() {
    let real = HttpUpstream::named("real");
    let (report, lengths) = mpsc::channel();
    let mirror = HttpUpstream::scripted(move |request| {
        report.send(request.body.len()).unwrap();
        response(200, "")
    });
    let (_balancer, mut client) = start_mirroring(&real, mirror.address);
    for length in [(256 << 10) + 1, 256 << 10] {
        let head = format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n");
        assert_eq!(client.request(head + &"a".repeat(length)).text(), "real");
    }
    assert_eq!(lengths.recv_timeout(PATIENCE).unwrap(), 256 << 10);
    assert!(lengths.try_recv().is_err());
}

#[test]
fn a_request_is_served_but_not_mirrored_while_256_copies_are_unanswered() {
    const REFUSAL: &str = "a request was not mirrored";
    let real = HttpUpstream::named("real");
    // The copies wait in this socket's queue, and are never accepted.
    let mirror = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    mirror.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    mirror.listen(512).unwrap();
    let address = mirror.local_addr().unwrap().as_socket().unwrap();
    let (balancer, mut client) = start_mirroring(&real, address);
    for number in 1..=257 {
        assert_eq!(client.get(&format!("/request-{number}")).text(), "real");
    }
    balancer.await_log("/request-257");
    assert_eq!(balancer.times_logged(REFUSAL), 1);
}

#[test]
fn a_proxy_header_whose_tlvs_take_it_over_32_kib_closes_the_connection() {
    let upstream = TcpUpstream::named("a");
    let front = free_address();
    let config =
        listener("tcp", front, &[upstream.address]) + "proxy_protocol_from = ['127.0.0.1']";
    let _balancer = Balancer::start(&config);
    let is_served = |size: u16| {
        let mut header = b"\r\n\r\n\0\r\nQUIT\n\x21\x11".to_vec();
        header.extend((size - 16).to_be_bytes());
        header.extend([127, 0, 0, 1, 127, 0, 0, 1, 0, 1, 0, 2]);
        // A TLV of the type NOOP fills the header.
        header.push(4);
        header.extend((size - 31).to_be_bytes());
        header.resize(size.into(), 0);
        let mut stream = connect(front);
        match stream.write_all(&header).and_then(|()| stream.read(&mut [0])) {
            Ok(length) => length > 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("no answer"),
            Err(_) => false,
        }
    };
    assert_eq!([32 << 10, (32 << 10) + 1].map(is_served), [true, false]);
}

#[test]
fn a_syslog_message_is_cut_at_8096_bytes() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let front = free_address();
    let _balancer = start_nginx(&format!(
        "log_format twice $http_x_text$http_x_text;
         server {{ listen {front}; access_log syslog:server={} twice; return 204; }}",
        server.local_addr().unwrap()
    ));
    assert_eq!(ask(front, "GET /", &format!("X-Text: {}\r\n", "a".repeat(4096))).status(), 204);
    assert_eq!(server.recv(&mut [0; 9000]).unwrap(), 8096);
}

#[test]
fn a_ninth_tail_gets_503() {
    let launch = Launch::new();
    fs::write(launch.directory.path().join("token"), "a-token-for-this-test").unwrap();
    let balancer = launch.start(&format!(
        "admin.token_file = 'token'\n[[listener]]\nprotocol = 'http'\nlisten = '{}'\nrespond = 204",
        free_address()
    ));
    let mut running = Vec::new();
    for status in [200; 8].into_iter().chain([503]) {
        let mut stream = connect(balancer.admin);
        let token = "Authorization: Bearer a-token-for-this-test";
        write!(stream, "GET /tail HTTP/1.1\r\nHost: localhost\r\n{token}\r\n\r\n").unwrap();
        assert_eq!(Message::read_head(&mut BufReader::new(&stream)).unwrap().status(), status);
        running.push(stream);
    }
}

#[test]
fn a_list_of_more_than_100_000_upstreams_is_rejected() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("app.list");
    let config = format!(
        "[[listener]]\nprotocol = 'tcp'\nlisten = '127.0.0.1:1'\npool = 'app'\n\
         [pool.app]\nupstreams_from = '{}'",
        path.display()
    );
    // The last line is invalid, so an error about it shows that the limit has let it through.
    for (valid, expected) in
        [(99_999, "line 100000: expected host:port"), (100_000, "more than 100000 upstreams")]
    {
        fs::write(&path, "127.0.0.1:1\n".repeat(valid) + "invalid").unwrap();
        let error = config_error(&config);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_check_with_more_than_32_steps_or_a_step_over_65_000_bytes_is_rejected() {
    for (steps, expected) in [
        ("{ send = 'a' },".repeat(33), "expected 1 to 32 steps"),
        (format!("{{ send = '{}' }}", "a".repeat(65_001)), "expected at most 65,000 bytes"),
    ] {
        let listener = pooled_listener("tcp", free_address());
        let health = format!("health = {{ check = 'tcp', steps = [{steps}] }}");
        let error = config_error(&(listener + &pool(&[free_address()]) + &health));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
#[cfg(feature = "acme")]
fn a_certificate_for_more_than_100_hosts_is_rejected() {
    let hosts: Vec<_> = (0..101).map(|number| format!("h{number}.test")).collect();
    let error = config_error(&format!(
        "acme.a = {{ accept_terms = true, directory = 'https://127.0.0.1:1/' }}
         [[listener]]\nprotocol = 'http'\nlisten = '127.0.0.1:1'\nrespond = 200
         tls.acme.hosts = {hosts:?}"
    ));
    assert!(error.contains("at most 100 hosts"), "{error}");
}
