//! `dns`: DNS over HTTPS (RFC 8484). It takes the query out of the request, and has a dns listener
//! answer it.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT};
use http::{Method, StatusCode};

use crate::{
    config::{BufferBody, Name, Size},
    proxy::{
        dns::stream::{QueryError, answer_single_query},
        http::{
            context::{Outcome, RequestContext, Stop},
            response::Response,
        },
    },
    session::pairs::{decode_query_value, split_query},
    wire::{dns::Message, http::Header, proxy_protocol::AddressPair},
};

pub async fn run(
    context: &mut RequestContext<'_>,
    listener: &Name,
    body_timeout: Duration,
) -> Outcome {
    let query = match *context.request().effective_method() {
        Method::GET | Method::HEAD => query_in_url(context).ok_or(StatusCode::BAD_REQUEST)?,
        Method::POST => query_in_body(context, body_timeout).await?,
        _ => {
            let status = StatusCode::METHOD_NOT_ALLOWED;
            return Err(Stop::with_header(status, Header::Allow, "GET, HEAD, POST"));
        }
    };
    // The session has the client's address after `real_ip`.
    let connection = context.session().connection.clone();
    let addresses = AddressPair { client: connection.client, ..context.client.addresses() };
    let forwarders = &context.client.worker.dns_forwarders;
    let answer = answer_single_query(forwarders, listener, connection, addresses, &query).await;
    let answer = answer.map_err(|error| match error {
        QueryError::NoListener => StatusCode::SERVICE_UNAVAILABLE,
        QueryError::Denied => StatusCode::FORBIDDEN,
        QueryError::Malformed => StatusCode::BAD_REQUEST,
    })?;
    let lifetime = Message::parse(&answer).and_then(Message::cache_lifetime).unwrap_or(0);
    let mut response = Response::local(StatusCode::OK, Some(MEDIA_TYPE), answer);
    // Routes and `allow` depend on the client, so a shared cache must not reuse the answer.
    response.head.headers.append(Header::CacheControl, format!("private, max-age={lifetime}"));
    Ok(response)
}

fn query_in_url(context: &RequestContext<'_>) -> Option<Vec<u8>> {
    let pair = split_query(context.request().query()).find(|pair| pair.name() == b"dns")?;
    let query = URL_SAFE_NO_PAD_INDIFFERENT.decode(decode_query_value(pair.value()?)).ok()?;
    (query.len() as u64 <= MAX_MESSAGE).then_some(query)
}

async fn query_in_body(context: &RequestContext<'_>, timeout: Duration) -> Result<Vec<u8>, Stop> {
    let content_type = context.request().head.headers.get(Header::ContentType).unwrap_or_default();
    let media_type = content_type.split(|&byte| byte == b';').next().unwrap_or_default();
    if !media_type.trim_ascii().eq_ignore_ascii_case(MEDIA_TYPE) {
        return Err(StatusCode::UNSUPPORTED_MEDIA_TYPE.into());
    }
    let body = &context.body;
    body.limit_to(context.route.max_body_size.min(MAX_MESSAGE))?;
    let in_memory =
        BufferBody { memory: Some(Size::clamped(MAX_MESSAGE)), directory: None, file: None };
    body.buffer(&in_memory, &context.listener.directory, timeout).await?;
    Ok(body.in_memory().ok_or(StatusCode::BAD_REQUEST)?.to_vec())
}

const MEDIA_TYPE: &[u8] = b"application/dns-message";
const MAX_MESSAGE: u64 = 65_535;
