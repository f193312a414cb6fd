//! Tests the admin page in headless Chromium, inside a network namespace that has only loopback.
//!
//! With `SCREENSHOTS=DIRECTORY`, the test also saves screenshots. `docs/admin-page.png` is one of
//! them.

use std::{fs, path::Path};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{kit::*, namespaces::is_inside};

pub struct Browser {
    driver: Server,
    session: String,
}

impl Browser {
    /// Must be called inside a network namespace. `more` are further flags for Chromium.
    pub fn start_with(more: &[&str]) -> Self {
        let address = free_address();
        let home = format!("--port={}", address.port());
        let driver = Server::spawn(tool("chromedriver").arg(home).env("HOME", "."), address, &[])
            .accepting();
        // Chromium's sandbox refuses to run as root, which is the user inside the namespace.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--no-proxy-server",
        ];
        let arguments = [&arguments[..], more].concat();
        let options = json!({ "goog:chromeOptions": { "args": arguments }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut browser = Self { driver, session: String::new() };
        let session = browser.post("", &json!({ "capabilities": { "alwaysMatch": options } }));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (address, session, body) = (self.driver.address, &self.session, body.to_string());
        let request = format!(
            "POST /session{session}{path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let response = HttpClient::connect(address).request(request);
        assert_eq!(response.status(), 200, "{}", response.text());
        serde_json::from_slice::<Value>(&response.body).unwrap()["value"].take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    #[track_caller]
    fn await_text(&self, text: &str) {
        until(&format!("the page says {text}"), || {
            self.evaluate("document.body.innerText").as_str().unwrap().contains(text)
        });
    }

    /// Shows the page at this size and in this colour scheme, and returns the colour of its text.
    fn look(&self, name: &str, (width, height): (u32, u32), scheme: &str) -> Value {
        let command = |name, parameters| {
            self.post("/goog/cdp/execute", &json!({ "cmd": name, "params": parameters }))
        };
        command(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500 }),
        );
        command(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
        if let Some(directory) = std::env::var_os("SCREENSHOTS") {
            let encoded = self.driver.directory.path().join("shot");
            fs::write(
                &encoded,
                command("Page.captureScreenshot", json!({}))["data"].as_str().unwrap(),
            )
            .unwrap();
            let image = tool("base64").arg("-d").arg(encoded).output().unwrap().stdout;
            fs::write(Path::new(&directory).join(name).with_extension("png"), image).unwrap();
        }
        assert_eq!(
            self.evaluate(&format!("document.documentElement.scrollWidth <= {width}")),
            true,
            "{name}"
        );
        self.evaluate("getComputedStyle(document.body).color")
    }
}

/// Returns the flag that makes Chromium accept this certificate.
pub fn trust_flag(pair: &tls::Pair) -> String {
    let chain = pair.chain();
    let certificate = x509_parser::parse_x509_certificate(&chain[0]).unwrap().1;
    let key_hash = BASE64_STANDARD.encode(digest(&SHA256, certificate.public_key().raw));
    format!("--ignore-certificate-errors-spki-list={key_hash}")
}

#[test]
fn the_page_follows_the_balancer_fits_a_phone_has_a_dark_side_and_runs_no_ones_text() {
    let addresses = "for host in 2 3 4 5; do ip address add 192.0.2.$host dev lo; done";
    if !is_inside(
        "browser::the_page_follows_the_balancer_fits_a_phone_has_a_dark_side_and_runs_no_ones_text",
        addresses,
    ) {
        return;
    }
    let at = |host, port| std::net::SocketAddr::from(([192, 0, 2, host], port));
    let [_a, _b, c, _d] = [2, 3, 4, 5].map(|host| {
        TcpUpstream::scripted_at(at(host, 8080), |mut stream| {
            std::io::Write::write_all(&mut stream, b"hello\n")
        })
    });
    let _resolver = dns::DnsUpstream::named_at(at(2, 53), "a");
    let config = "[[listener]]\nname = 'shop'\nprotocol = 'tcp'\nlisten = ':443'\npool = 'shop'\n\
        [[listener]]\nname = 'dns'\nprotocol = 'dns'\nlisten = '127.0.0.1:53'\nupstreams = ['192.0.2.2:53']\n\
        [pool.shop]\nhealth.interval = '200ms'\nupstreams = ['192.0.2.2:8080', '192.0.2.3:8080', '192.0.2.4:8080', \
        { address = '192.0.2.5:8080', drain = true }]";
    let (balancer, browser) = (Balancer::start(config), Browser::start_with(&[]));
    let client = UdpClient::to(([127, 0, 0, 1], 53).into());
    let load = Load::start(move || {
        // Ignore errors, because an upstream that stops resets the connections in its accept queue.
        let _ = std::io::read_to_string(connect(([127, 0, 0, 1], 443).into()));
        assert_eq!(dns::ask(&client, "x.test"), "a");
        let_pass(fastrand::u64(..40));
    });
    browser.post("/url", &json!({ "url": format!("http://{}/", balancer.admin) }));
    browser.await_text("192.0.2.4:8080");
    // For a screenshot, wait until the graphs have data.
    let_pass(std::env::var_os("SCREENSHOTS").map_or(0, |_| 90_000));
    drop(c);
    let_pass(std::env::var_os("SCREENSHOTS").map_or(0, |_| 30_000));
    browser.await_text("connection refused");
    until("there is a graph", || {
        browser.evaluate("document.querySelectorAll('svg path').length > 0") == true
    });
    assert_ne!(
        browser.look("admin-page", (1000, 900), "light"),
        browser.look("dark", (1000, 900), "dark")
    );

    let hostile = "<img src=x onerror=document.title=1>";
    balancer.rejection_of(|| balancer.replace_file(format!("'{hostile}' = 1\n{config}")));
    browser.await_text(hostile);
    browser.look("phone", (360, 800), "light");
    assert_eq!(browser.evaluate("document.images.length"), 0);
    assert_eq!(browser.post("/se/log", &json!({ "type": "browser" })), json!([]));

    load.finish();
    drop(balancer);
    browser.await_text("evenkeel does not answer");
}
