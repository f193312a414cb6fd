//! `evenkeel explain`: makes up a request, a connection or a query, and has the real router and
//! pipeline record what they do with it.

mod listener;
mod output;

use std::{net::SocketAddr, rc::Rc, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::Version;

use super::{
    args::Explain,
    error::{Error, ExplainError},
    traffic_args::{Scheme, Traffic},
};
use crate::{
    config::{Config, KeyPath, Pattern, Protocol, Setting, SiteTable},
    proxy::{self, Listener, WorkerListener},
    server::compile_offline,
    session::{Connection, Explanation, Finding, Recorder, Stage, TlsInfo},
    wire::{
        dns,
        http::{Header, Headers, Name, RequestHead},
        proxy_protocol::AddressPair,
    },
};

pub async fn run(args: Explain) -> Result<(), Error> {
    let source = args.file.input().read()?;
    let loaded = source.load_for_routing()?;
    let config = loaded.config.clone();
    let (index, local) = listener::choose(&config, &args.traffic)?;
    let listener = &compile_offline(loaded)[index];
    let recorder = Recorder::new(index, &listener.name);
    let connection = connection(listener, local, &args.traffic)?;
    explain(listener, connection, &args.traffic, &recorder).await;

    let mut explanation = recorder.edit(std::mem::take);
    add_upstreams(&config, index, &mut explanation);
    let settings: Vec<_> =
        explanation.findings.iter().map(|finding| finding.setting.as_ref()).collect();
    let lines = source.lines_of(&settings);
    Ok(if args.json {
        output::json(&explanation, &lines)
    } else {
        output::table(&explanation, &lines)
    }?)
}

async fn explain(
    listener: &Arc<Listener>,
    connection: Connection,
    traffic: &Traffic,
    recorder: &Recorder,
) {
    let listener = WorkerListener::explained(listener, recorder.clone());
    let protocol = listener.config.protocol;
    // With `real_ip`, only the pipeline knows the client's address. It also answers a refusal.
    let is_checked_later = protocol == Protocol::Http && listener.config.rules.has_real_ip();
    let is_admitted = is_checked_later || listener.explain_admission(&connection);
    if !is_admitted && protocol != Protocol::Http {
        return;
    }
    if !recorder.edit(|explanation| explain_handshake(&listener, &connection, explanation)) {
        return;
    }
    match (&traffic.url.scheme, protocol) {
        (_, Protocol::Http) => {
            proxy::http::explain(listener, connection, request_head(traffic)).await
        }
        (Scheme::Dns(name), Protocol::Dns) => {
            let query = dns::query(0, name.labels(), traffic.record_type.0);
            proxy::dns::explain(&listener, &connection, &query);
        }
        _ => listener.explain_stream(connection),
    }
}

/// Describes what the TLS settings for the server name demand. Returns whether the handshake can
/// succeed.
fn explain_handshake(
    listener: &Listener,
    connection: &Connection,
    explanation: &mut Explanation,
) -> bool {
    let config = &listener.config;
    let blocks = config.tls_blocks(&explanation.setting(&[]).table);
    let (Some(tls), Some(fallback)) = (&connection.tls, blocks.last()) else { return true };
    let name = tls.server_name.as_deref().unwrap_or_default();
    let matches = |regex: &Pattern, name: &[u8]| matches!(regex.find(name), Ok(Some(_)));
    let site = SiteTable::new(&config.sites).find(name, connection.local.ip(), matches);
    let block = site.map_or(fallback, |site| &blocks[site]);
    let setting = Some(Setting::table(&block.path));
    if block.settings.rejects_handshakes() {
        explanation.add(
            Stage::Guard,
            "no site accepts this server name, so the TLS handshake fails",
            setting,
        );
        return false;
    }
    if block.settings.verifies_clients() {
        let text = "the client's certificate is verified, and is assumed to be valid";
        explanation.add(Stage::Guard, text, setting);
    }
    true
}

fn connection(
    listener: &Listener,
    local: SocketAddr,
    traffic: &Traffic,
) -> Result<Connection, ExplainError> {
    let config = &listener.config;
    let client = SocketAddr::new(traffic.client, CLIENT_PORT);
    let mut connection = Connection::new(AddressPair { client, listener: local });
    let url = &traffic.url;
    let uses_tls = matches!(url.scheme, Scheme::Https | Scheme::Tls) || traffic.sni.is_some();
    match (config.protocol, config.tls.is_some(), uses_tls) {
        (Protocol::Http, false, true) => return Err(ExplainError::NoTls(listener.name.clone())),
        (Protocol::Tcp, true, false) => return Err(ExplainError::NeedsTls(listener.name.clone())),
        // A tcp listener learns nothing about TLS that it neither terminates nor routes by.
        (_, false, _) if !listener.router.reads_client_hello => {}
        (_, _, false) => {}
        (_, _, true) => {
            // A client sends no server name for an IP address.
            let is_name = url.host == "localhost" || url.ip().is_none();
            let name = traffic.sni.as_ref().or(is_name.then_some(&url.host));
            connection.tls = Some(Rc::new(TlsInfo {
                version: TLS_1_3,
                server_name: name.map(|name| name.to_ascii_lowercase().into()),
                alpn: traffic.alpn.iter().map(|protocol| protocol.as_bytes().into()).collect(),
                ..TlsInfo::default()
            }));
        }
    }
    Ok(connection)
}

fn request_head(traffic: &Traffic) -> RequestHead {
    let mut headers = Headers::default();
    if !traffic.header.iter().any(|(name, _)| name.eq_ignore_ascii_case("host")) {
        headers.append(Header::Host, &traffic.url.authority);
    }
    if let Some(credentials) = &traffic.user {
        headers.append(Header::Authorization, format!("Basic {}", STANDARD.encode(credentials)));
    }
    for (name, value) in &traffic.header {
        headers.append(Name::new(name.as_bytes()), value);
    }
    let target = traffic.url.target.as_bytes();
    RequestHead::new(traffic.method.clone(), Version::HTTP_11, None, target, headers)
}

/// Lists the upstreams of the pool below it, as the config has them. Which of them is picked
/// depends on their health and their load.
fn add_upstreams(config: &Config, listener: usize, explanation: &mut Explanation) {
    let Some(name) = &explanation.summary.pool else { return };
    let (table, upstreams) = match config.pools.get(name) {
        Some(pool) => (KeyPath::of("pool").key(name.as_str()), &pool.upstreams[..]),
        None => (
            KeyPath::of("listener").index(listener),
            config.listeners[listener].upstreams.as_deref().unwrap_or_default(),
        ),
    };
    let finding =
        |text, path| Finding { stage: Stage::Upstream, text, setting: Some(Setting::table(&path)) };
    let addresses = &mut explanation.summary.upstreams;
    let from_template =
        addresses.iter().map(|address| finding(address.clone(), table.key("address")));
    let mut findings: Vec<_> = from_template.collect();
    for (index, upstream) in upstreams.iter().enumerate() {
        addresses.push(upstream.address.to_string());
        let remark = match (upstream.drain, upstream.backup) {
            (true, _) => " (drained)",
            (false, true) => " (backup)",
            (false, false) => "",
        };
        findings.push(finding(
            format!("{}{remark}", upstream.address),
            table.key("upstreams").index(index),
        ));
    }
    let pool = explanation.findings.iter().rposition(|finding| finding.stage == Stage::Pool);
    let below_pool = pool.map_or(0, |pool| pool + 1);
    explanation.findings.splice(below_pool..below_pool, findings);
}

const CLIENT_PORT: u16 = 50_000;
const TLS_1_3: u16 = 0x0304;
