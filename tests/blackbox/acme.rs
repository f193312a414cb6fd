//! ACME against a scripted authority, for what pebble cannot do. `tests/peers/acme.rs` has the rest.

use std::{
    collections::HashMap,
    fs,
    io::{BufReader, Write},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use rcgen::{CertificateParams, PublicKeyData, SignatureAlgorithm};
use serde_json::{Value, json};
use x509_parser::{certification_request::X509CertificationRequest, prelude::FromDer};

use crate::kit::{tls::Authority, *};

/// An authority that asks for no challenge.
struct Scripted {
    server: TcpUpstream,
    roots: Arc<Authority>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The payload of each new order.
    orders: Vec<Value>,
    /// The whole response to a new order, in place of accepting it.
    refusal: Option<&'static str>,
    /// The whole response to the next request for a path. The request still has its effect.
    next_response: HashMap<&'static str, String>,
    /// The `Retry-After` with which a finalized order stays `processing`.
    processing_for: Option<u32>,
    accounts: usize,
    wants_renewal: bool,
    chain: String,
}

struct RequestedKey(Vec<u8>);

impl PublicKeyData for RequestedKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Scripted {
    fn start() -> Self {
        let roots = Arc::new(Authority::new());
        let state = Arc::new(Mutex::new(State::default()));
        let (authority, shared) = (roots.clone(), state.clone());
        let server = tls::upstream(roots.issue("127.0.0.1").server(None), move |stream| {
            let request = Message::read(&mut BufReader::new(&mut *stream))?;
            stream.write_all(shared.lock().unwrap().answer(&request, &authority).as_bytes())
        });
        Self { server, roots, state }
    }

    fn respond_once(&self, path: &'static str, status: u16, body: impl std::fmt::Display) {
        let response = format!("HTTP/1.1 {status} Scripted\r\n\r\n{body}");
        self.state.lock().unwrap().next_response.insert(path, response);
    }

    /// Starts a balancer that keeps its state in `state`.
    fn balancer(&self, state: &tempfile::TempDir, front: SocketAddr) -> Balancer {
        self.roots.launch().start(&self.config(state, front, "'a.test'"))
    }

    fn config(&self, state: &tempfile::TempDir, front: SocketAddr, hosts: &str) -> String {
        format!(
            "[acme.test]\ndirectory = 'https://{}/directory'\nca = 'ca.crt'\naccept_terms = true\n\
             state_directory = '{}'\n\
             [[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond = 200\ntls.acme.hosts = [{hosts}]",
            self.server.address,
            state.path().display()
        )
    }
}

impl State {
    fn answer(&mut self, request: &Message, authority: &Authority) -> String {
        let url = |path| format!("https://{}/{path}", request.header("host").unwrap());
        let decode = |text: &Value| BASE64_URL_SAFE_NO_PAD.decode(text.as_str().unwrap()).unwrap();
        let payload = || {
            let signed: Value = serde_json::from_slice(&request.body).unwrap();
            serde_json::from_slice::<Value>(&decode(&signed["payload"])).unwrap()
        };
        let order = |status, replaces: &Value| {
            json!({ "status": status, "authorizations": [], "finalize": url("finalize"),
                    "certificate": url("chain"), "replaces": replaces })
            .to_string()
        };
        assert_eq!(request.header("accept-language"), Some("en"));
        let path = request.second_word();
        let mut retry_after = 0;
        let body = match path {
            "/directory" => json!({ "newNonce": url("nonce"), "newAccount": url("account"),
                                    "newOrder": url("new-order"), "renewalInfo": url("window") })
            .to_string(),
            "/nonce" => String::new(),
            "/account" => {
                self.accounts += 1;
                "{}".to_owned()
            }
            "/new-order" => {
                self.orders.push(payload());
                self.chain.clear();
                if let Some(refusal) = self.refusal {
                    return refusal.to_owned();
                }
                order("ready", &payload()["replaces"])
            }
            "/finalize" => {
                let der = decode(&payload()["csr"]);
                let info =
                    X509CertificationRequest::from_der(&der).unwrap().1.certification_request_info;
                let mut params = CertificateParams::new(["a.test".to_owned()]).unwrap();
                params.use_authority_key_identifier_extension = true;
                params.not_before = rcgen::date_time_ymd(2020, 1, 1);
                self.chain = authority.sign(
                    &params,
                    &RequestedKey(info.subject_pki.subject_public_key.data.to_vec()),
                );
                order("valid", &Value::Null)
            }
            "/order" if self.chain.is_empty() => order("ready", &Value::Null),
            "/order" => {
                retry_after = self.processing_for.unwrap_or(0);
                order(if retry_after > 0 { "processing" } else { "valid" }, &Value::Null)
            }
            "/chain" => self.chain.clone(),
            _ => {
                let year = if self.wants_renewal { 2001 } else { 3000 };
                let [start, end] = [1, 2].map(|day| format!("{year}-01-0{day}T00:00:00Z"));
                json!({ "suggestedWindow": { "start": start, "end": end } }).to_string()
            }
        };
        if let Some(response) = self.next_response.remove(path) {
            return response;
        }
        format!(
            "HTTP/1.1 200 OK\r\nReplay-Nonce: a\r\nLocation: {}\r\nRetry-After: {retry_after}\r\nContent-Length: {}\r\n\r\n{body}",
            url(if path == "/account" { "account/1" } else { "order" }),
            body.len()
        )
    }
}

fn await_certificate(balancer: &Balancer, is_awaited: impl Fn(&Value) -> bool) -> Value {
    let certificate = || balancer.status()["certificates"][0].take();
    until("the certificate has the awaited status", || is_awaited(&certificate()));
    certificate()
}

fn await_valid(balancer: &Balancer) {
    await_certificate(balancer, |certificate| certificate["state"] == "valid");
}

fn await_error(balancer: &Balancer) -> Value {
    await_certificate(balancer, |certificate| certificate["error"].is_string())
}

fn problem(name: &str) -> Value {
    json!({ "type": format!("urn:ietf:params:acme:error:{name}"), "detail": "no" })
}

fn seconds_until(time: &Value) -> i64 {
    time.as_str().unwrap().parse::<Timestamp>().unwrap().as_second() - Timestamp::now().as_second()
}

#[test]
fn a_rate_limit_is_obeyed_for_at_most_a_week_and_also_after_a_restart() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    authority.state.lock().unwrap().refusal = Some(
        "HTTP/1.1 429 No\r\nRetry-After: 18446744073709551615\r\n\r\n\
         {\"type\":\"urn:ietf:params:acme:error:rateLimited\",\"status\":429,\"detail\":\"too\\u001b <many>\"}",
    );
    for _start in 0..2 {
        let balancer = authority.balancer(&state, free_address());
        let certificate =
            await_certificate(&balancer, |certificate| certificate["error"].is_string());
        assert_eq!(certificate["error"], "the ACME server refused: too <many> (rateLimited)");
        assert_eq!(certificate["state"], "pending");
        assert!((6 * 86_400..=7 * 86_400).contains(&seconds_until(&certificate["next_order"])));
        assert_eq!(balancer.metric("evenkeel_acme_failed_orders"), 1);
        assert!(get(balancer.admin, "/").text().contains("too &#60;many&#62;"));
    }
    assert_eq!(authority.state.lock().unwrap().orders.len(), 1);
}

#[test]
fn a_rate_limit_holds_back_the_orders_of_the_other_sites() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    authority.state.lock().unwrap().refusal =
        Some("HTTP/1.1 429 No\r\nRetry-After: 3600\r\n\r\n{}");
    let sites = (0..20).map(|index| format!("\n[[listener.site]]\nhost = 's{index}.test'"));
    let config = authority.config(&state, free_address(), "") + &sites.collect::<Vec<_>>().concat();
    let balancer = authority.roots.launch().start(&config);
    until("the open orders have failed", || balancer.metric("evenkeel_acme_failed_orders") >= 4);
    let_pass(500);
    assert_eq!(authority.state.lock().unwrap().orders.len(), 4);
}

#[test]
fn a_certificate_is_renewed_early_when_the_authority_suggests_that() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    await_certificate(&authority.balancer(&state, free_address()), |certificate| {
        certificate["state"] == "valid"
    });
    authority.state.lock().unwrap().wants_renewal = true;
    let balancer = authority.balancer(&state, free_address());
    balancer.await_log("obtained a certificate");
    await_certificate(&balancer, |certificate| seconds_until(&certificate["next_order"]) > 86_400);
    let orders = &authority.state.lock().unwrap().orders;
    assert_eq!(
        orders.iter().map(|order| order["replaces"].is_string()).collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn a_host_keeps_its_certificate_while_the_order_for_a_longer_list_fails() {
    let (authority, state, front) =
        (Scripted::start(), tempfile::tempdir().unwrap(), free_address());
    let balancer = authority.balancer(&state, front);
    await_certificate(&balancer, |certificate| certificate["state"] == "valid");
    authority.state.lock().unwrap().refusal = Some("HTTP/1.1 502 Bad Gateway\r\n\r\n<html>");
    balancer.reload(&authority.config(&state, front, "'a.test', 'b.test'"));
    let certificate = await_certificate(&balancer, |certificate| certificate["error"].is_string());
    assert!(certificate["error"].as_str().unwrap().ends_with("the response was 502 Bad Gateway"));
    assert!(authority.roots.client().connect(front, "a.test").is_ok());
    drop(balancer);
    let balancer =
        authority.roots.launch().start(&authority.config(&state, front, "'a.test', 'b.test'"));
    assert!(authority.roots.client().connect(front, "a.test").is_ok());

    authority.state.lock().unwrap().refusal = None;
    await_certificate(&balancer, |certificate| certificate["state"] == "valid");
}

#[test]
fn the_state_directory_of_the_first_layout_is_read_and_a_damaged_file_is_replaced() {
    let (authority, state, front) =
        (Scripted::start(), tempfile::tempdir().unwrap(), free_address());
    await_certificate(&authority.balancer(&state, front), |certificate| {
        certificate["state"] == "valid"
    });
    let account = fs::read_dir(state.path().join("v1")).unwrap().next().unwrap().unwrap().path();
    let stored = account.join("certificates/a.test-30a4bb1841beb03f.pem");
    for file in [&stored, &account.join("account.json")] {
        let content = fs::read(file).unwrap();
        fs::write(file, &content[..content.len() / 2]).unwrap();
    }
    let balancer = authority.balancer(&state, front);
    await_certificate(&balancer, |certificate| certificate["state"] == "valid");
    balancer.await_log("account.json is cut short or damaged");
    let mut names = fs::read_dir(account).unwrap().map(|entry| entry.unwrap().path());
    assert!(names.any(|file| file.extension().is_some_and(|extension| extension == "old")));
    assert!(authority.roots.client().connect(front, "a.test").is_ok());
}

#[test]
fn a_challenge_file_that_was_left_behind_is_removed_once_it_is_an_hour_old() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    await_valid(&authority.balancer(&state, free_address()));
    let account = fs::read_dir(state.path().join("v1")).unwrap().next().unwrap().unwrap().path();
    let files = [("old", 61), ("old.tmp", 61), ("recent", 50)].map(|(name, minutes)| {
        let file = account.join("challenges").join(name);
        let modified = SystemTime::now() - Duration::from_mins(minutes);
        fs::File::create(&file).unwrap().set_modified(modified).unwrap();
        file
    });
    // The new host causes an order, which shows that the renewal has looked at the files.
    let config = authority.config(&state, free_address(), "'a.test', 'b.test'");
    authority.roots.launch().start(&config).await_log("obtained a certificate");
    assert_eq!(files.map(|file| file.exists()), [false, false, true]);
}

#[test]
fn a_response_over_1_mib_fails_its_request() {
    for (length, expected, failures) in
        [(1 << 20, "obtained a certificate", 0), ((1 << 20) + 1, "length limit exceeded", 1)]
    {
        let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
        let url = |path| format!("https://{}/{path}", authority.server.address);
        let directory = json!({ "newNonce": url("nonce"), "newAccount": url("account"),
                                "newOrder": url("new-order") })
        .to_string();
        let padding = " ".repeat(length - directory.len());
        authority.respond_once("/directory", 200, directory + &padding);
        let balancer = authority.balancer(&state, free_address());
        balancer.await_log(expected);
        assert_eq!(balancer.times_logged("cannot obtain a certificate"), failures);
    }
}

#[test]
fn an_order_with_more_authorizations_than_hosts_fails() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    let url = format!("https://{}/order", authority.server.address);
    let order = json!({ "status": "pending", "authorizations": [url, url], "finalize": url });
    let response = format!("HTTP/1.1 201 Created\r\nLocation: {url}\r\n\r\n{order}");
    authority.state.lock().unwrap().next_response.insert("/new-order", response);
    let certificate = await_error(&authority.balancer(&state, free_address()));
    assert_eq!(
        certificate["error"],
        "the ACME server asks for more authorizations than there are hosts"
    );
}

#[test]
fn a_failed_request_for_an_issued_certificate_causes_no_second_order() {
    for path in ["/finalize", "/chain"] {
        let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
        authority.respond_once(path, 503, "");
        await_valid(&authority.balancer(&state, free_address()));
        let seen = authority.state.lock().unwrap();
        assert_eq!((seen.orders.len(), seen.next_response.len()), (1, 0), "{path}");
    }
}

#[test]
fn an_order_that_is_processing_is_kept_for_as_long_as_the_authority_asks() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    authority.state.lock().unwrap().processing_for = Some(300);
    let balancer = authority.balancer(&state, free_address());
    balancer.await_log("has not delivered a certificate yet, and is asked again in 2");
    assert_eq!(balancer.status()["certificates"][0]["error"], Value::Null);
    assert_eq!(authority.state.lock().unwrap().orders.len(), 1);
}

#[test]
fn an_order_that_is_given_up_is_not_placed_again_before_its_retry_after() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    authority.state.lock().unwrap().processing_for = Some(7200);
    let certificate = await_error(&authority.balancer(&state, free_address()));
    assert!(seconds_until(&certificate["next_order"]) > 3600, "{certificate}");
}

#[test]
fn a_new_contact_that_cannot_be_set_does_not_stop_an_order() {
    for (refusal, accounts) in [("accountDoesNotExist", 2), ("invalidContact", 1)] {
        let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
        await_valid(&authority.balancer(&state, free_address()));
        authority.respond_once("/account/1", 400, problem(refusal));
        let config = authority.config(&state, free_address(), "'a.test', 'b.test'");
        let config = config.replace("accept_terms", "contact = 'new@a.test'\naccept_terms");
        let balancer = authority.roots.launch().start(&config);
        balancer.await_log("obtained a certificate");
        assert_eq!(balancer.times_logged("cannot obtain a certificate"), 0);
        let seen = authority.state.lock().unwrap();
        assert_eq!((seen.accounts, seen.next_response.len()), (accounts, 0), "{refusal}");
    }
}

#[test]
fn a_directory_with_an_invalid_url_is_an_error_and_is_fetched_again() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    let url = format!("https://{}/a b", authority.server.address);
    let directory = json!({ "newNonce": url, "newAccount": url, "newOrder": url });
    authority.respond_once("/directory", 200, directory);
    let balancer = authority.balancer(&state, free_address());
    balancer.await_log("`newNonce` is not a URL");
    await_valid(&balancer);
}

#[test]
fn a_rate_limit_is_obeyed_whatever_its_status() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    authority.state.lock().unwrap().refusal = Some(
        "HTTP/1.1 403 No\r\nRetry-After: 7200\r\n\r\n{\"type\":\"urn:ietf:params:acme:error:rateLimited\"}",
    );
    let certificate = await_error(&authority.balancer(&state, free_address()));
    assert!(seconds_until(&certificate["next_order"]) > 3600, "{certificate}");
}

#[test]
fn an_error_names_the_refused_host_or_the_page_to_visit() {
    let mut compound = problem("compound");
    compound["subproblems"] = json!([{ "identifier": { "type": "dns", "value": "a.test" } }]);
    let mut new_terms = problem("userActionRequired");
    new_terms["instance"] = json!("https://ca.test/terms");
    for (refusal, expected) in
        [(compound, "\"a.test\""), (new_terms, "visit https://ca.test/terms")]
    {
        let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
        authority.respond_once("/new-order", 403, refusal);
        let certificate = await_error(&authority.balancer(&state, free_address()));
        assert!(certificate["error"].as_str().unwrap().contains(expected), "{certificate}");
    }
}

#[test]
fn a_chain_with_a_private_key_in_it_is_refused() {
    let (authority, state) = (Scripted::start(), tempfile::tempdir().unwrap());
    let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    authority.respond_once("/chain", 200, authority.roots.pem() + &key);
    let certificate = await_error(&authority.balancer(&state, free_address()));
    assert_eq!(
        certificate["error"],
        "the ACME server sent a chain that contains a PEM block other than a certificate"
    );
}

#[test]
fn a_mistake_in_the_acme_settings_is_named() {
    let issuer = "acme.a = { accept_terms = true }\n";
    for (issuers, keys, expected) in [
        ("", "tls.acme = 'a.test'", "`acme` needs an issuer"),
        ("acme.a = {}\n", "tls.acme = 'a.test'", "needs `accept_terms`"),
        (issuer, "tls.acme = true", "`acme` needs `hosts`"),
        (issuer, "tls.acme = '*.a.test'", "expected a host name or an IP address"),
        (issuer, "tls.acme = true\nsite = [{ host = '*.a.test' }]", "has no exact `host`"),
        (issuer, "tls.acme = { hosts = 'a.test', issuer = 'b' }", "no issuer is named `b`"),
        ("acme.a.directory = 'http://a.test'\n", "", "begins with https://"),
        ("acme.a.contact = 'ops'\n", "", "expected one email address"),
    ] {
        let error = config_error(&format!(
            "{issuers}[[listener]]\nprotocol = 'http'\nlisten = 443\nrespond = 200\n{keys}"
        ));
        assert!(error.contains(expected), "{keys}\n{error}");
    }
}
