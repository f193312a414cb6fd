//! Renders the keys of an entry's listener.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, header};

use crate::{
    config::{
        self, AccessLog, CertKeyPair, Compression, Condition, DotSegments, FieldSource,
        ForwardingHeaders, ListenAddress, Listener, ListenerTls, LogFormat, MediaType,
        NonZeroDuration, OrFalse, Shorthand, Size, Variable,
    },
    nginxlb::{
        field,
        mounts::Mounts,
        spec::{self, LoadBalancerEntry, Log, Tls},
    },
};

/// Returns a listener with the keys that the entry's fields set, except for its pools and routes.
pub fn from_fields(entry: &LoadBalancerEntry, mounts: &mut Mounts) -> Result<Listener, String> {
    let mut listener = Listener {
        protocol: entry.protocol.into(),
        listen: ListenAddress::AllAddresses(entry.port.get()).into(),
        ..Listener::default()
    };
    if let Some(tls) = &entry.tls {
        listener.tls = Some(listener_tls(tls, mounts)?);
    }
    if let Some(timeouts) = &entry.timeouts {
        listener.idle_timeout = field::text("timeouts.idle", timeouts.idle.as_ref())?;
        listener.rules.connect_timeout =
            field::text("timeouts.connect", timeouts.connect.as_ref())?;
        listener.rules.response_timeout =
            field::text("timeouts.response", timeouts.response.as_ref())?;
    }
    listener.allow = field::networks("allowedSources", entry.allowed_sources.as_deref())?;
    let proxies = entry.proxy_protocol.as_ref().and_then(|proxy| proxy.accept_from.as_deref());
    listener.proxy_protocol_from = field::networks("proxyProtocol.acceptFrom", proxies)?;
    listener.trusted_proxies = field::networks("trustedProxies", entry.trusted_proxies.as_deref())?;
    listener.forwarding_headers = forwarding_headers(entry)?;
    Ok(listener)
}

/// Returns `None` for the listener's own default, which sets the headers.
fn forwarding_headers(
    entry: &LoadBalancerEntry,
) -> Result<Option<ForwardingHeaders>, &'static str> {
    match (entry.forwarding_headers, &entry.trusted_proxies) {
        (Some(spec::ForwardingHeaders::Pass), Some(_)) => {
            Err("trustedProxies needs forwardingHeaders: set, because pass trusts every client")
        }
        (Some(spec::ForwardingHeaders::Set), _) | (None, Some(_)) => Ok(None),
        // The earlier operator's nginx.conf passed them.
        (_, None) if entry.protocol == spec::Protocol::Http => Ok(Some(ForwardingHeaders::Pass)),
        (_, None) => Ok(None),
    }
}

/// Sets the keys that neither a field nor the fragment has set. Except for what `log` says, they
/// reproduce the behaviour of the earlier operator's nginx.conf.
pub fn add_defaults(listener: &mut Listener, log: &Log) {
    let is_http = listener.protocol == config::Protocol::Http;
    let format = log.access.map(LogFormat::from).or(is_http.then_some(LogFormat::Combined));
    if format.is_some_and(|format| format != LogFormat::Off) {
        let log = AccessLog { format, ..AccessLog::default() };
        listener.rules.access_log.get_or_insert(Shorthand(log).into());
    }
    if listener.protocol == config::Protocol::Udp {
        listener.idle_timeout.get_or_insert(NonZeroDuration::clamped(Duration::from_mins(10)));
    }
    if is_http {
        listener.rules.gzip.get_or_insert(OrFalse(Some(Arc::new(Shorthand(gzip_for_html())))));
        listener.dot_segments.get_or_insert(DotSegments::Resolve);
    }
}

fn gzip_for_html() -> Compression {
    let is_proxied = Condition::is_truthy(Variable::header(FieldSource::Header, header::VIA));
    Compression {
        types: Some(MediaType(HeaderValue::from_static("text/html")).into()),
        min_size: Some(Size(20)),
        level: None,
        vary: Some(false),
        r#if: Some(is_proxied.negated()),
    }
}

fn listener_tls(tls: &Tls, mounts: &mut Mounts) -> Result<ListenerTls, String> {
    let (cert, key) = mounts.key_pair("tls.secretName", &tls.secret_name)?;
    let mut rendered = ListenerTls { cert: Some(cert), key: Some(key), ..ListenerTls::default() };
    for (index, secret) in tls.additional_secret_names.iter().enumerate() {
        let (cert, key) =
            mounts.key_pair(&format!("tls.additionalSecretNames[{index}]"), secret)?;
        rendered.certificates.push(CertKeyPair { cert, key: Some(key), ocsp_response: None });
    }
    if let Some(source) = &tls.client_ca {
        rendered.client_ca = Some(mounts.authorities("tls.clientCa", source)?);
    }
    Ok(rendered)
}
