//! Stages each fault of `docs/troubleshooting.md`, and holds the page's output against the binary's.
//!
//! Run it with `UPDATE_DOCS=1` to write the output into the page.

use std::{
    fs,
    net::SocketAddr,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::kit::*;

/// The page, and a balancer that serves its config on free ports.
struct Walkthrough {
    page: String,
    balancer: Balancer,
    /// Each address on the page, with the one that stands in for it.
    addresses: [(&'static str, SocketAddr); 4],
}

impl Walkthrough {
    fn start(addresses: [(&'static str, SocketAddr); 4]) -> Self {
        let page = fs::read_to_string(PAGE).unwrap();
        let launch = Launch::new();
        let socket = launch.directory.path().join("admin.sock");
        let admin = format!("['{}', 'unix:{}']", launch.admin, socket.display());
        let mut config = config_of(&page).replace("\"unix:/run/evenkeel/admin.sock\"", &admin);
        for (shown, real) in addresses {
            config = config.replace(shown, &real.to_string());
        }
        fs::write(launch.path(), config).unwrap();
        Self { page, balancer: launch.start_on_existing_file(), addresses }
    }

    /// Checks the last line of the log that has `text`.
    fn check_log(&mut self, name: &str, text: &str) {
        self.balancer.await_log(text);
        let log = self.balancer.process.stderr();
        let line = log.lines().rfind(|line| line.contains(text)).unwrap();
        self.check(name, &format!("{line}\n"));
    }

    fn check_explain(&mut self, name: &str, config: &str, url: &str) {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("evenkeel.toml"), config).unwrap();
        let arguments = ["explain", "-c", "evenkeel.toml", url];
        let output = Process::run(evenkeel().current_dir(&directory).args(arguments)).output();
        self.check(name, &format!("$ evenkeel explain {url}\n{output}"));
    }

    /// Compares `output` with the block that the page marks with `name`.
    fn check(&mut self, name: &str, output: &str) {
        let mut output = output.to_owned();
        for (shown, real) in self.addresses {
            output = output.replace(&real.to_string(), shown);
        }
        let marker = format!("<!-- output: {name} -->\n```console\n");
        let start = self.page.find(&marker).unwrap() + marker.len();
        let end = start + self.page[start..].find("```").unwrap();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            self.page.replace_range(start..end, &output);
            return fs::write(PAGE, &self.page).unwrap();
        }
        assert_eq!(
            stable_words(&self.page[start..end]),
            stable_words(&output),
            "{name}:\n{output}"
        );
    }
}

fn config_of(page: &str) -> &str {
    page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap()
}

/// Returns the words of `text`, with `#` for each time, duration and small count.
fn stable_words(text: &str) -> Vec<&str> {
    let varies = |word: &str| {
        let word = word.trim_matches([',', ')']);
        let number = word.trim_end_matches(['m', 's']);
        let is_time = word.starts_with("20") && word.ends_with('Z');
        let is_hash = word.len() >= 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_time || is_hash || (number.parse::<f64>().is_ok() && (number != word || word.len() < 3))
    };
    text.split_whitespace().map(|word| if varies(word) { "#" } else { word }).collect()
}

#[test]
fn the_page_shows_what_the_commands_and_the_log_print() {
    static IS_BROKEN: AtomicBool = AtomicBool::new(true);
    let steady = HttpUpstream::named("steady");
    let flaky = HttpUpstream::scripted(|_| {
        if IS_BROKEN.swap(false, SeqCst) { b"\0\r\n\r\n".to_vec() } else { response(200, "flaky") }
    });
    let slow = HttpUpstream::scripted(|_| {
        let_pass(800);
        response(200, "report")
    });
    let front = free_address();
    let mut walk = Walkthrough::start([
        ("127.0.0.1:10080", front),
        ("127.0.0.1:13001", steady.address),
        ("127.0.0.1:13002", flaky.address),
        ("127.0.0.1:14001", slow.address),
    ]);
    assert!(!Path::new("/srv/shop").exists());
    let request =
        |path: &str| ask(front, &format!("GET {path}"), "Host: shop.example.com\r\n").status();

    until("the flaky upstream has failed", || request("/cart") == 200 && flaky.requests() > 0);
    for _ in 0..3 {
        flaky.fail_checks();
        walk.balancer.await_state(flaky.address, "down");
        flaky.pass_checks();
        walk.balancer.await_state(flaky.address, "up");
    }
    let status = Process::run(&mut walk.balancer.command(&["status"])).output();
    walk.check("status", &format!("$ evenkeel status\n{status}"));
    walk.check_log("failed attempt", "attempt failed");

    let config = config_of(&walk.page).to_owned();
    let url = "http://shop.example.com:10080/api/orders.json";
    assert_eq!(request("/api/orders.json"), 404);
    walk.check_explain("wrong route", &config, url);
    let corrected = config.replace("label = \"api\"\n", "label = \"api\"\nfinal = true\n");
    walk.check_explain("right route", &corrected, url);

    assert_eq!(request("/assets/app.css"), 404);
    walk.check_log("missing file", "app.css");
    walk.check_explain("wrong alias", &config, "http://shop.example.com:10080/assets/app.css");

    let mut tail =
        Process::spawn(&mut walk.balancer.command(&["tail", "--slower-than", "500ms", "-n", "1"]));
    until("the tail is attached", || tail.stderr().contains("waiting for traffic"));
    assert_eq!(request("/api/report"), 200);
    let line = tail.finish().output();
    walk.check("slow request", &format!("$ evenkeel tail --slower-than 500ms\n{line}"));
}

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/troubleshooting.md");
