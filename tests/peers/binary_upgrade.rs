//! Upgrades in place that need root: after `user`, within the systemd service's limits, and as PID
//! 1.

use std::{fs, os::unix::fs::PermissionsExt};

use tempfile::TempDir;

use crate::kit::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Begins each script. The end of its PID namespace ends every process that a script has started.
const PRELUDE: &str = r#"
ip link set lo up
: > log
await() { for _ in $(seq 600); do "$@" && return; sleep 0.05; done; cat log; exit 1; }
logged() { await grep -q "$1" log; }
worker() { dirname "$(grep -l worker /proc/$1/task/*/comm | head -1)"; }
"#;

/// Returns a directory with the binary and `config`, which every user can read.
fn home(config: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    fs::copy(REAL_BINARY, directory.path().join("evenkeel")).unwrap();
    fs::write(directory.path().join("nginx.conf"), config).unwrap();
    directory
}

/// Runs `script` as root in network and PID namespaces of its own, and returns its output.
fn run_in(home: &TempDir, script: &str) -> String {
    let mut command = tool(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.current_dir(home).args(["unshare", "--net", "--pid", "--fork", "--mount-proc"]);
    command.args(["--kill-child", "sh", "-ec", &format!("{PRELUDE}{script}")]);
    Process::run(&mut command).output()
}

#[test]
fn after_user_the_new_process_binds_443_with_roots_key_and_its_workers_have_no_rights() {
    let home = home(
        "user nobody; pid run.pid; error_log log info;
         http { server { listen 127.0.0.1:80; root .; access_log off; include more*.conf; } }",
    );
    tls::Authority::new().issue("localhost").write(home.path(), "tls");
    let script = r"
        echo secret > secret; chown root tls.key; chmod 600 tls.key secret
        ln -s evenkeel nginx
        ./nginx -p . -c nginx.conf
        for round in 1 2; do
            old=$(cat run.pid)
            cp evenkeel new; mv new evenkeel
            kill -USR2 $old
            await test -s run.pid -a -s run.pid.oldbin
            kill -QUIT $old
            await test ! -e run.pid.oldbin
            echo 'listen 127.0.0.1:443 ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;' > new
            mv new more.conf
            await curl -sko /dev/null https://127.0.0.1/
        done
        new=$(cat run.pid)
        [ $new != $old ] && [ /proc/$new/exe -ef evenkeel ]
        grep -hE '^(Uid|CapPrm|CapAmb)' $(worker $new)/status
        stat -c %U run.pid /proc/$new/mem
        for file in tls.crt secret; do curl -sko /dev/null -w '%{http_code}\n' https://127.0.0.1/$file; done
    ";
    let none = "0000000000000000";
    assert_eq!(
        run_in(&home, script),
        format!(
            "Uid:\t65534\t65534\t65534\t65534\nCapPrm:\t{none}\nCapAmb:\t{none}\nroot\nroot\n200\n403\n"
        )
    );
}

#[test]
fn an_upgrade_adds_a_privileged_port_within_the_services_limits() {
    let script = r"
        rm -f more.conf
        /usr/bin/python3 confined.py evenkeel.service ./evenkeel run --no-watch -c nginx.conf 2>> log & old=$!
        logged generation=1
        echo 'listen 127.0.0.1:81;' > more.conf
        kill -USR2 $old
        logged 'the new process is serving'
        wait $old
        curl -s http://127.0.0.1:80/ http://127.0.0.1:81/
        grep -hE '^(CapPrm|Seccomp):' $(worker $(sed -n 's/.*is serving pid=//p' log))/status
    ";
    let home = home(
        "user nobody; http { access_log off; server { listen 127.0.0.1:80; include more*.conf; return 200 'served\\n'; } }",
    );
    fs::copy(format!("{ROOT}/tests/peers/scripts/confined.py"), home.path().join("confined.py"))
        .unwrap();
    let read = |name| fs::read_to_string(format!("{ROOT}/config/systemd/{name}")).unwrap();
    for drop_in in [String::new(), read("as-root.conf")] {
        fs::write(home.path().join("evenkeel.service"), read("evenkeel.service") + &drop_in)
            .unwrap();
        assert_eq!(
            run_in(&home, script),
            "served\nserved\nCapPrm:\t0000000000000000\nSeccomp:\t2\n"
        );
    }
}

#[test]
fn pid_1_refuses_to_upgrade_and_serves_on() {
    let home = home("http { access_log off; server { listen 127.0.0.1:80; return 200 served; } }");
    let script = r"
        (
            trap 'kill 1' EXIT
            logged generation=1
            kill -USR2 1
            logged 'USR2 is refused, because this process is PID 1'
            curl -s http://127.0.0.1/
        ) &
        exec ./evenkeel run -c nginx.conf 2>> log
    ";
    assert_eq!(run_in(&home, script), "served");
}
