//! `check = "dns"`: sends a query, and expects a well-formed answer with an accepted response code.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{CheckError, HealthCheck, unhealthy};
use crate::{
    config::{DnsTransport, ProxyProtocol, ResponseCode},
    net::dial::DialError,
    wire::dns::{self, Message},
};

pub async fn check(health_check: &HealthCheck) -> Result<(), CheckError> {
    let settings = &health_check.settings;
    let name = settings.query_name.clone().unwrap_or_default();
    let query = dns::query(rand::random(), name.labels(), settings.query_type().0);
    // TLS, Unix sockets and version 1 of the PROXY protocol all rule out UDP.
    let needs_stream = health_check.dialler.tls.is_some()
        || health_check.dns_transport == Some(DnsTransport::Tcp)
        || health_check.address.ip().is_none()
        || health_check.dialler.proxy_protocol == Some(ProxyProtocol::V1);
    let reply = if needs_stream {
        exchange_over_stream(health_check, &query).await?
    } else {
        health_check.exchange(&query).await?
    };

    let Some(code) = response_code(&query, &reply) else {
        return Err(unhealthy("the reply is malformed, or does not match the query"));
    };
    if !settings.accepts_code(code) {
        return Err(unhealthy(format_args!("the answer is {code}")));
    }
    Ok(())
}

/// Returns the response code of `reply`, or `None` if it is not a well-formed answer to `query`.
fn response_code(query: &[u8], reply: &[u8]) -> Option<ResponseCode> {
    let query = Message::parse(query)?;
    let reply = Message::parse(reply)?;
    let matches_query = reply.id() == query.id() && reply.is_response_to(query);
    let is_well_formed = reply.is_complete() || reply.is_truncated();
    (matches_query && is_well_formed).then(|| ResponseCode(reply.response_code()))
}

/// Sends `query` and reads one reply, each with the two-byte length prefix of DNS over TCP.
async fn exchange_over_stream(
    health_check: &HealthCheck,
    query: &[u8],
) -> Result<Vec<u8>, DialError> {
    let mut channel = health_check.connect(None).await?;
    let length = u16::try_from(query.len()).unwrap_or(u16::MAX);
    channel.write_all(&[&length.to_be_bytes(), query].concat()).await?;
    channel.flush().await?;
    let mut reply = vec![0; channel.read_u16().await?.into()];
    channel.read_exact(&mut reply).await?;
    let _ = channel.shutdown().await;
    Ok(reply)
}
