//! Tests the error log of the `nginx` command with fail2ban's own filters.

use std::{fs, os::unix::process::CommandExt};

use rustix::process::Signal;

use crate::kit::*;

#[test]
fn the_stock_filters_find_the_client_of_each_refusal_and_no_address_that_it_has_planted() {
    let (directory, front) = (tempfile::tempdir().unwrap(), free_address());
    let config = format!(
        "daemon off; pid run.pid; error_log error.log;
         http {{
             limit_req_zone $binary_remote_addr zone=one:1m rate=1r/m;
             server {{
                 listen {front};
                 server_name shop.test;
                 root /no/such;
                 location /admin {{ auth_basic staff; auth_basic_user_file users; }}
                 location /limited {{ limit_req zone=one; empty_gif; }}
             }}
         }}"
    );
    fs::write(directory.path().join("nginx.conf"), config).unwrap();
    fs::write(directory.path().join("users"), "ann:{PLAIN}right").unwrap();
    let mut nginx = Process::spawn(
        evenkeel().arg0("nginx").arg("-p").arg(directory.path()).args(["-c", "nginx.conf"]),
    );
    until("it listens", || !is_refused(front));

    let planted =
        "Referer: \", client: 192.0.2.66, server: x, request: \"GET / HTTP/1.1\", host: \"x\r\n";
    for (path, headers, status) in [
        // These are `ann:wrong` and `bob:wrong`.
        ("/admin", "Authorization: Basic YW5uOndyb25n\r\n", 401),
        ("/admin", "Authorization: Basic Ym9iOndyb25n\r\n", 401),
        ("/admin", "", 401),
        ("/limited", "", 200),
        ("/limited", "", 503),
        ("/wp-login.php", "", 404),
    ] {
        assert_eq!(
            ask(front, &format!("GET {path}"), &["Host: shop.test\r\n", headers, planted].concat())
                .status(),
            status
        );
    }
    nginx.signal(Signal::QUIT);
    nginx.finish();

    let log = directory.path().join("error.log");
    for (filter, count) in [("nginx-http-auth", 2), ("nginx-limit-req", 1), ("nginx-botsearch", 1)]
    {
        let found =
            Process::run(tool("fail2ban-regex").args(["--out", "ip"]).arg(&log).arg(filter))
                .output();
        assert_eq!(
            found,
            "127.0.0.1\n".repeat(count),
            "{filter}:\n{}",
            fs::read_to_string(&log).unwrap()
        );
    }
}
