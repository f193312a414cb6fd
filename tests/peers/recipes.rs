//! Has logrotate and keepalived check their files in `docs/recipes.md`. `tests/blackbox/manual.rs`
//! checks evenkeel's own.

use std::{fs, process::Command};

use crate::kit::*;

/// Runs `program` on a file with `text`. The file's path is the last argument.
fn check(program: &str, arguments: &[&str], text: &str) -> Finished {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("recipe.conf");
    fs::write(&path, text).unwrap();
    Process::run(Command::new(program).args(arguments).arg(path))
}

/// Returns the page's fenced block in this language.
fn block(language: &str) -> &'static str {
    let page = include_str!("../../docs/recipes.md");
    let (_, rest) = page.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn logrotate_accepts_its_recipe() {
    // With `--debug`, logrotate changes nothing.
    let complaints = |text: &str| {
        let report =
            check("/usr/sbin/logrotate", &["--debug", "--state", "/dev/null"], text).stderr;
        assert!(report.contains("/var/log/evenkeel/*.log"), "{report}");
        report.matches("recipe.conf:").count()
    };
    assert_eq!(complaints(block("logrotate")), 0);
    assert_eq!(complaints(&block("logrotate").replace("nocreate", "nocrate")), 1);
}

#[test]
fn keepalived_accepts_its_recipe() {
    // keepalived checks that the script and the interface exist.
    let recipe = block("keepalived").replace("/usr/local/bin/evenkeel", "/usr/bin/true");
    let recipe = recipe.replace("eth0", "recipe0");
    let test =
        "ip link add recipe0 type veth && /usr/sbin/keepalived --config-test --use-file \"$0\"";
    let check =
        |text: &str| check("unshare", &["--map-root-user", "--net", "sh", "-c", test], text);
    check(&recipe).output();
    assert!(!check(&recipe.replace("advert_int", "advert")).status.success());
}
