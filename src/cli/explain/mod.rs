//! `evenkeel explain`: makes up a request, a connection or a query, and has the real router and
//! pipeline record what they do with it.

mod handshake;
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
    config::{Config, KeyPath, Protocol, Setting},
    proxy::{self, Listener, WorkerListener},
    server::compile_offline,
    session::{Connection, Explanation, Line, Recorder, Stage, TlsInfo},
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
    let settings: Vec<_> = explanation.lines.iter().map(|line| line.setting.as_ref()).collect();
    let places = source.lines_of(&settings);
    Ok(if args.json {
        output::json(&explanation, &places)
    } else {
        output::table(&explanation, &places)
    }?)
}

async fn explain(
    listener: &Arc<Listener>,
    mut connection: Connection,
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
    let head = (protocol == Protocol::Http).then(|| request_head(traffic));
    let host = head.as_ref().and_then(|head| head.headers.get(Header::Host));
    if !recorder.edit(|explanation| {
        handshake::explain(&listener.config, &mut connection, host, explanation)
    }) {
        return;
    }
    match (head, &traffic.url.scheme) {
        (Some(head), _) => proxy::http::explain(listener, connection, head).await,
        (None, Scheme::Dns(name)) if protocol == Protocol::Dns => {
            let query = dns::query(0, name.labels(), traffic.record_type.0);
            proxy::dns::explain(&listener, &connection, &query);
        }
        _ => listener.explain_stream(connection),
    }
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
    let line =
        |text, path| Line { stage: Stage::Upstream, text, setting: Some(Setting::table(&path)) };
    let addresses = &mut explanation.summary.upstreams;
    let from_template = addresses.iter().map(|address| line(address.clone(), table.key("address")));
    let mut lines: Vec<_> = from_template.collect();
    for (index, upstream) in upstreams.iter().enumerate() {
        addresses.push(upstream.address.to_string());
        let remark = match (upstream.drain, upstream.backup) {
            (true, _) => " (drained)",
            (false, true) => " (backup)",
            (false, false) => "",
        };
        lines.push(line(
            format!("{}{remark}", upstream.address),
            table.key("upstreams").index(index),
        ));
    }
    let pool = explanation.lines.iter().rposition(|line| line.stage == Stage::Pool);
    let below_pool = pool.map_or(0, |pool| pool + 1);
    explanation.lines.splice(below_pool..below_pool, lines);
}

const CLIENT_PORT: u16 = 50_000;
const TLS_1_3: u16 = 0x0304;
