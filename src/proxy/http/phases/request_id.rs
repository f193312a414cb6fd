//! `request_id`: keeps or makes a request's ID, and passes it to the upstream and to the client.

use crate::{
    config::RequestId,
    proxy::http::{context::RequestContext, response::Response},
    wire::http::Name,
};

/// Puts the ID into the client's own headers, so that every upstream protocol and every subrequest
/// gets it.
pub fn assign(context: &mut RequestContext<'_>, settings: &RequestId) {
    let name = Name::new(settings.header().as_bytes());
    let peer = context.client.connection.client.ip();
    let session = &mut context.transaction.session;
    if settings.keep_from.as_ref().is_none_or(|trusted| trusted.contains(peer))
        && let Some(sent) = session.request().head.headers.get(name).and_then(valid_id)
    {
        session.keep_request_id(sent);
    }
    let id = session.request_id().into_owned();
    session.request_mut().head.headers.set_end_to_end(name, id);
}

/// Replaces any such header of an upstream or of a cached response.
pub fn add_to_response(
    context: &RequestContext<'_>,
    settings: &RequestId,
    response: &mut Response,
) {
    let name = Name::new(settings.header().as_bytes());
    response.head.headers.set(name, &*context.session().request_id());
}

/// Returns `value` if it is short, and safe in a header, a log line and a page.
fn valid_id(value: &[u8]) -> Option<&str> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:=+/@".contains(byte);
    let is_valid = (1..=MAX_LENGTH).contains(&value.len()) && value.iter().all(is_allowed);
    if is_valid { str::from_utf8(value).ok() } else { None }
}

/// This holds a UUID, and the IDs of the common clouds' load balancers.
const MAX_LENGTH: usize = 128;
