//! Tests the `user` directive, which needs real root privileges.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::kit::*;

/// A script for a new network namespace, where port 443 is free and binding it needs a capability.
const SCRIPT: &str = r#"
ip link set lo up
chown root tls.crt tls.key secret && chmod 600 tls.key secret
"$0" run -c nginx.conf 2> log & pid=$!
trap 'kill $pid' EXIT
logged() { for _ in $(seq 200); do grep -q "$1" log && return; sleep 0.05; done; cat log; exit 1; }
logged generation=1
grep -h '^Uid' /proc/$pid/task/*/status | sort -u
grep -h '^CapPrm' "$(dirname "$(grep -l worker /proc/$pid/task/*/comm)")/status"
echo 'listen 127.0.0.1:443 ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;' > new && mv new more.conf
logged generation=2
for file in tls.crt secret; do curl -sko /dev/null -w '%{http_code}\n' https://127.0.0.1/$file; done
"#;

#[test]
fn workers_have_only_the_users_rights_and_a_reload_can_still_bind_443_with_roots_key() {
    let launch = tls::Authority::new().launch();
    let directory = launch.directory.path();
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(directory.join("secret"), "root's").unwrap();
    fs::write(directory.join("nginx.conf"), "user nobody; http { server { listen 127.0.0.1:8080; root .; access_log off; include more*.conf; } }").unwrap();
    let mut command = tool(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.current_dir(directory).args([
        "unshare",
        "--net",
        "sh",
        "-ec",
        SCRIPT,
        env!("CARGO_BIN_EXE_evenkeel"),
    ]);
    assert_eq!(
        Process::run(&mut command).output(),
        "Uid:\t65534\t65534\t65534\t65534\nCapPrm:\t0000000000000000\n200\n403\n"
    );
}

/// A script for a new network namespace. It prints the user, a worker's capabilities, and the
/// address that the upstream sees.
const TRANSPARENT_SCRIPT: &str = r#"
ip link set lo up
"$0" run -c nginx.conf 2> log & pid=$!
trap 'kill $pid' EXIT
for _ in $(seq 600); do grep -q generation=1 log && break; sleep 0.05; done
grep -h '^Uid' /proc/$pid/task/*/status | sort -u
grep -h '^CapPrm' "$(dirname "$(grep -l worker /proc/$pid/task/*/comm | head -1)")/status"
curl -s --max-time 20 --interface 127.0.0.7 http://127.0.0.1:8080/
"#;

#[test]
fn workers_keep_only_net_raw_for_a_transparent_proxy_bind() {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    let config = "user nobody; \
        stream { server { listen 8080; proxy_bind $remote_addr transparent; proxy_pass 127.0.0.1:8081; } } \
        http { server { listen 8081; access_log off; return 200 $remote_addr; } }";
    fs::write(directory.path().join("nginx.conf"), config).unwrap();
    let mut command = tool(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.current_dir(&directory).args(["unshare", "--net", "sh", "-ec", TRANSPARENT_SCRIPT]);
    assert_eq!(
        Process::run(command.arg(env!("CARGO_BIN_EXE_evenkeel"))).output(),
        "Uid:\t65534\t65534\t65534\t65534\nCapPrm:\t0000000000002000\n127.0.0.7"
    );
}
