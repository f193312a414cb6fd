//! Describes a request's handler, the request that an upstream would get, and a response of our
//! own, for `evenkeel explain`.

use serde_json::{Map, Value};

use super::cgi_request::{self, Script};
use crate::{
    config::Entry,
    proxy::{
        explain::explain_destination,
        http::{
            context::{RequestContext, Stop},
            error::Failure,
            upstream::UpstreamRequest,
        },
    },
    router::{Handler, POOL_KEYS, Proxy},
    session::{ExplainedRequest, ExplainedResponse, Explanation, Outcome, Session, Stage},
    upstream::Pool,
    wire::http::{Field, Header, Headers, ResponseHead},
};

/// Returns `Err` for a handler that would send something, and so must not run.
#[cold]
pub fn explain_handler(context: &RequestContext<'_>) -> Result<(), Stop> {
    let handler = &context.route.handler;
    context.session().explain(|explanation| match handler {
        Handler::Proxy(_) | Handler::TryFiles(..) => explanation.set_handler("proxy", POOL_KEYS),
        Handler::Files(_) => explanation.set_handler("files", &["files"]),
        Handler::Php(..) => explanation.set_handler("php", &["php"]),
        Handler::Respond(_) => explanation.set_handler("respond", &["respond"]),
        Handler::Redirect(_) => explanation.set_handler("redirect", &["redirect"]),
        Handler::Dns(listener, _) => {
            explanation.set_handler("dns", &["dns"]);
            explanation.summary.outcome = Outcome::Forwarded;
            explanation.add_for_key(
                Stage::Listener,
                format!("{listener} gets the query"),
                &["dns"],
            );
        }
    });
    if matches!(handler, Handler::Dns(..)) { Err(Stop::Close) } else { Ok(()) }
}

/// Describes the request to `pool` in place of sending it.
#[cold]
pub(super) fn explain_upstream_request(
    context: &RequestContext<'_>,
    settings: &Proxy,
    pool: &Pool,
    request: &UpstreamRequest<'_>,
    script: Option<&Script>,
) -> Result<(), Failure> {
    let session = context.session();
    if session.evaluation_failed() {
        return Err(Failure::INTERNAL);
    }
    explain_destination(session, pool)?;
    let method = request.method.to_string();
    let target = String::from_utf8_lossy(&request.target).into_owned();
    session.explain(|explanation| {
        if settings.cache.is_some() {
            explanation.add_for_key(Stage::Handler, "a cache may answer instead", &["cache"]);
        }
        let keys = &["upstream_target", "replace_prefix"];
        let is_changed =
            settings.request.target.is_some() || settings.request.replace_prefix.is_some();
        let setting = is_changed.then(|| explanation.setting(keys));
        explanation.add(Stage::Request, format!("{method} {target}"), setting);
        explanation.summary.request =
            Some(ExplainedRequest { method, target, ..ExplainedRequest::default() });
    });
    let protocol = pool.config.protocol.unwrap_or_default();
    // Building the parameters also records them.
    if cgi_request::build(context, &settings.request, protocol, request, script)?.is_some() {
        return Ok(());
    }
    session.explain(|explanation| {
        let fields = request.fields().filter(|field| field.kind() != Header::ContentLength.kind());
        let mut all: Headers = fields.collect();
        if let Some(length) = request.content_length() {
            all.set_content_length(length);
        }
        if let Some(protocols) = &request.upgrade {
            all.append(Header::Upgrade, protocols);
            all.append(Header::Connection, "Upgrade");
        }
        let headers = explain_headers(all.iter(), &["request_headers"], explanation);
        explanation.summary.request.get_or_insert_default().headers = headers;
    });
    Ok(())
}

pub fn explain_response(session: &Session, head: &ResponseHead) {
    session.explain(|explanation| {
        let status = head.status.as_u16();
        let reason = String::from_utf8_lossy(head.reason());
        explanation.add(Stage::Response, format!("{status} {reason}").trim_end(), None);
        let headers = explain_headers(head.headers.iter(), &["response_headers"], explanation);
        explanation.summary.outcome = Outcome::Answered;
        explanation.summary.response = Some(ExplainedResponse { status: status.into(), headers });
    });
}

/// Adds a line for each header, and returns the headers for the summary.
fn explain_headers<'a>(
    fields: impl Iterator<Item = Field<'a>>,
    keys: &'static [&'static str],
    explanation: &mut Explanation,
) -> Map<String, Value> {
    let mut headers = Map::new();
    for field in fields {
        let [name, value] = [field.name(), field.value()].map(String::from_utf8_lossy);
        let setting = explanation.setting(keys).entry(Entry::named(field.name()));
        explanation.add(Stage::Header, format!("{name}: {value}"), Some(setting));
        let name = name.to_ascii_lowercase();
        let joined = match headers.get(&name).and_then(Value::as_str) {
            Some(earlier) => format!("{earlier}, {value}"),
            None => value.into_owned(),
        };
        headers.insert(name, joined.into());
    }
    headers
}
