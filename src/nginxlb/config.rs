//! Renders the entries of resources as a [`Config`].
//!
//! Only settings that differ from the defaults are set, so that a pod of an older release can load
//! the config as long as the resource uses no newer feature.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderValue, header};

use super::{
    field,
    resource::{InvalidSpec, Resource},
    spec::{Balance, LoadBalancerEntry, Protocol, ServiceType},
    upstream,
};
use crate::config::{
    self, AccessLog, Admin, Bounded, CasedHeaderName, Check, Compression, Condition, Config,
    ConfigDuration, DotSegments, FieldSource, ForwardingHeaders, HeaderRules, Health, KeyPath,
    ListenAddress, Listener, ListenerTls, LogFormat, MediaType, Name, NonZeroDuration, OrFalse,
    OrderedMap, Pool, Replacement, Shorthand, Size, Template, UsedBy, Variable,
};

/// Where the rendered config will run.
#[derive(Clone, Copy)]
pub enum RunLocation {
    /// Outside a cluster. Each Secret is a directory of its name beside the resource's file.
    Local,
    /// In a pod, where the Secrets are mounted under [`SECRETS_DIR`].
    Pod { admin_port: u16 },
}

/// The directory in a pod under which each TLS Secret is mounted.
pub const SECRETS_DIR: &str = "/etc/evenkeel-tls";

/// How error messages name the entry that each listener and pool came from.
type EntryNames = HashMap<KeyPath, String>;

/// Renders and validates one config for all `resources`. If there are several, the names of their
/// listeners and pools, and their error messages, begin with the resource's name.
pub fn render(resources: &[&Resource], location: RunLocation) -> Result<Config, InvalidSpec> {
    let mut config = Config::default();
    if let RunLocation::Pod { admin_port } = location {
        config.admin = Some(Admin::new(ListenAddress::AllAddresses(admin_port)));
        // Kubernetes removes a pod's endpoints only after it has told the pod to stop, so the pod
        // has to keep accepting for a while.
        config.shutdown.delay = ConfigDuration(Duration::from_secs(5));
    }
    let mut errors = Vec::new();
    let mut entry_names = EntryNames::new();
    for resource in resources {
        for (index, entry) in resource.spec.loadbalancers.iter().enumerate() {
            let mut name = default_name(entry);
            let mut field = format!("spec.loadbalancers[{index}] ({entry})");
            if resources.len() > 1 {
                name = format!("{}-{name}", resource.name);
                field = format!("{}: {field}", resource.name);
            }
            let listener_path = KeyPath::of("listener").index(config.listeners.len());
            entry_names.insert(listener_path, field.clone());
            entry_names.insert(KeyPath::of("pool").key(&name), field.clone());
            if let Err(error) = add_entry(&mut config, entry, &name, location) {
                errors.push(format!("{field}: {error}"));
            }
        }
    }
    if !errors.is_empty() {
        return Err(InvalidSpec(errors));
    }
    if config.listeners.is_empty() {
        return Err(InvalidSpec::one("spec.loadbalancers: expected at least one entry".to_owned()));
    }
    validate(&config, &entry_names)?;
    Ok(config)
}

/// Validates `config` as a pod would, and attributes each error to the entry that it is about.
fn validate(config: &Config, entry_names: &EntryNames) -> Result<(), InvalidSpec> {
    let mut errors = Vec::new();
    for problem in config.problems(UsedBy::Binary) {
        let entry = problem.path.ancestors().find_map(|(path, _)| entry_names.get(&path));
        errors.push(format!("{}: {}", entry.map_or("spec", String::as_str), problem.message));
    }
    if errors.is_empty() { Ok(()) } else { Err(InvalidSpec(errors)) }
}

/// Returns the name that a config gives the entry's listener by default, such as `http-80`.
fn default_name(entry: &LoadBalancerEntry) -> String {
    format!("{}-{}", config::Protocol::from(entry.protocol), entry.port.get())
}

/// Adds the listener of one entry, and its pool if the pool has settings.
fn add_entry(
    config: &mut Config,
    entry: &LoadBalancerEntry,
    name: &str,
    location: RunLocation,
) -> Result<(), String> {
    if entry.nodeport.is_some() && entry.service_type == Some(ServiceType::ClusterIp) {
        return Err("nodeport needs serviceType NodePort or LoadBalancer".to_owned());
    }
    let mut listener = listener(entry, location)?;
    let pool = pool(entry)?;
    let name: Name = field::convert("metadata.name", name.to_owned())?;
    if !name.as_str().starts_with(&default_name(entry)) {
        listener.name = Some(name.clone());
    }
    // A pool that has only `upstreams` is written inside the listener.
    if pool == (Pool { upstreams: pool.upstreams.clone(), ..Pool::default() }) {
        listener.upstreams = Some(pool.upstreams);
    } else {
        listener.rules.pool = Some(name.clone());
        config.pools.insert(name, pool);
    }
    config.listeners.push(listener);
    Ok(())
}

fn listener(entry: &LoadBalancerEntry, location: RunLocation) -> Result<Listener, String> {
    let mut listener = Listener {
        protocol: entry.protocol.into(),
        listen: ListenAddress::AllAddresses(entry.port.get()).into(),
        ..Listener::default()
    };
    imitate_nginx(&mut listener);
    if let Some(host) = &entry.upstream_host {
        set_upstream_host(&mut listener, host)?;
    }
    if let Some(tls) = &entry.tls {
        listener.tls = Some(listener_tls(&tls.secret_name, location)?);
    }
    if let Some(timeouts) = &entry.timeouts {
        let idle = field::text("timeouts.idle", timeouts.idle.as_ref())?;
        listener.idle_timeout = idle.or(listener.idle_timeout);
        listener.rules.connect_timeout =
            field::text("timeouts.connect", timeouts.connect.as_ref())?;
        listener.rules.response_timeout =
            field::text("timeouts.response", timeouts.response.as_ref())?;
    }
    listener.allow = field::networks("allowedSources", entry.allowed_sources.as_deref())?;
    let proxies = entry.proxy_protocol.as_ref().and_then(|proxy| proxy.accept_from.as_deref());
    listener.proxy_protocol_from = field::networks("proxyProtocol.acceptFrom", proxies)?;
    Ok(listener)
}

/// Adds the settings that reproduce the behaviour of the earlier operator's nginx.conf.
fn imitate_nginx(listener: &mut Listener) {
    if listener.protocol == config::Protocol::Udp {
        listener.idle_timeout = Some(NonZeroDuration::clamped(Duration::from_mins(10)));
    }
    if listener.protocol != config::Protocol::Http {
        return;
    }
    let log = AccessLog { format: Some(LogFormat::Combined), ..AccessLog::default() };
    let is_proxied = Condition::is_truthy(Variable::header(FieldSource::Header, header::VIA));
    let gzip = Compression {
        types: Some(MediaType(HeaderValue::from_static("text/html")).into()),
        min_size: Some(Size(20)),
        level: None,
        vary: Some(false),
        r#if: Some(is_proxied.negated()),
    };
    listener.rules.access_log = Some(Shorthand(log).into());
    listener.rules.gzip = Some(OrFalse(Some(Arc::new(Shorthand(gzip)))));
    listener.forwarding_headers = Some(ForwardingHeaders::Pass);
    listener.dot_segments = Some(DotSegments::Resolve);
}

/// Sends `host` as the `Host` header, and keeps it out of the redirects that clients get.
fn set_upstream_host(listener: &mut Listener, host: &str) -> Result<(), String> {
    if host.contains('$') || host.parse::<http::uri::Authority>().is_err() {
        return Err(format!(
            "upstreamHost: expected a host with an optional port, but found {host:?}"
        ));
    }
    let name = CasedHeaderName { name: header::HOST, written: "Host".into() };
    let set = OrderedMap(vec![(name, Template::literal(host).into())]);
    listener.rules.request_headers =
        Some(Arc::new(HeaderRules { set, ..HeaderRules::default() }).into());
    let from = Some(Template::literal(&format!("http://{host}/")));
    listener.rules.rewrite_location =
        Some(Replacement { from, regex: None, to: Template::literal("/") }.into());
    Ok(())
}

fn listener_tls(secret: &str, location: RunLocation) -> Result<ListenerTls, String> {
    if !secret.starts_with(|first: char| first.is_ascii_alphanumeric()) || secret.contains('/') {
        return Err("tls.secretName: expected the name of a Secret, such as shop-tls".to_owned());
    }
    let directory = match location {
        RunLocation::Local => secret.to_owned(),
        RunLocation::Pod { .. } => format!("{SECRETS_DIR}/{secret}"),
    };
    let file = |name: &str| field::convert("tls.secretName", format!("{directory}/{name}"));
    Ok(ListenerTls {
        cert: Some(file("tls.crt")?),
        key: Some(file("tls.key")?),
        ..ListenerTls::default()
    })
}

fn pool(entry: &LoadBalancerEntry) -> Result<Pool, String> {
    let mut pool = Pool { health: health(entry)?, ..Pool::default() };
    for (index, text) in entry.upstreams.iter().enumerate() {
        let upstream = upstream::parse(text, entry.protocol, &pool.upstreams)
            .map_err(|error| format!("upstreams[{index}]: {error}"))?;
        pool.upstreams.push(upstream);
    }
    let default_balance =
        if entry.protocol == Protocol::Ntp { Balance::ClientIp } else { Balance::RoundRobin };
    if entry.balance != Some(default_balance) {
        pool.balance = entry.balance.map(Into::into);
    }
    pool.proxy_protocol =
        entry.proxy_protocol.as_ref().and_then(|proxy| proxy.send).map(Into::into);
    Ok(pool)
}

fn health(entry: &LoadBalancerEntry) -> Result<Health, String> {
    let Some(check) = &entry.health_check else {
        // TCP is checked only on request, because a database may block a host that keeps
        // connecting without sending anything.
        let check = (entry.protocol == Protocol::Tcp).then_some(Check::None);
        return Ok(Health { check, ..Health::default() });
    };
    let kind = match check.check {
        Some(kind) => Some(kind.into()),
        None if check.path.is_some() => Some(Check::Http),
        None if entry.protocol == Protocol::Udp => Some(Check::Udp),
        None => None,
    };
    Ok(Health {
        check: kind,
        path: field::text("healthCheck.path", check.path.as_ref())?,
        host: field::text("healthCheck.host", check.host.as_ref())?,
        port: check.port.map(|port| Bounded::clamped(port.get().into())),
        interval: field::text("healthCheck.interval", check.interval.as_ref())?,
        timeout: field::text("healthCheck.timeout", check.timeout.as_ref())?,
        fall: field::number("healthCheck.fall", check.fall)?,
        rise: field::number("healthCheck.rise", check.rise)?,
        send: field::text("healthCheck.send", check.send.as_ref())?,
        expect: field::text("healthCheck.expect", check.expect.as_ref())?,
        query_name: field::text("healthCheck.queryName", check.query_name.as_ref())?,
        ..Health::default()
    })
}
