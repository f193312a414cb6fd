//! Adds the client, the request and the route to an entry of the error log.

use std::{
    fmt::{self, Display, Write},
    net::IpAddr,
    sync::Arc,
};

use http::Method;
use tracing::Level;

use super::{ErrorEntry, ErrorKind};
use crate::{
    config::{Name, UnixClient},
    observe::{FieldValue, Record},
    session::{RouteContext, Session},
    wire::http::Header,
};

/// A copy of what the error log says about a session. A response's body keeps one, because it can
/// fail where the session is out of reach.
pub struct ErrorContext {
    pub(super) listener: Name,
    pub(super) route: Arc<RouteContext>,
    pub(super) client: Option<IpAddr>,
    connection_id: u64,
    request: Option<RequestSummary>,
    /// The type and the name of a DNS query, or the server name of a TLS connection.
    subject: Option<(Subject, String)>,
    request_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Query,
    ServerName,
}

struct RequestSummary {
    method: Method,
    version: &'static str,
    /// The target, the `Host` and the `Referer`, one after the other.
    text: Vec<u8>,
    target_end: usize,
    host_end: usize,
}

/// The fields of a line in our own formats.
#[derive(Default)]
pub(super) struct Fields {
    pub listener: Option<String>,
    pub site: Option<String>,
    pub route: Option<String>,
    pub client: Option<String>,
    pub request: Option<String>,
    pub server_name: Option<String>,
    pub request_id: Option<String>,
    pub pool: Option<String>,
    pub upstream: Option<String>,
    pub path: Option<String>,
    pub kind: Option<String>,
    pub similar: Option<u64>,
}

/// Displays a peer's bytes with `\xHH` for quotes, backslashes and all that is not printable ASCII.
/// A long text is cut.
pub struct Escaped<'a>(pub &'a [u8]);

impl Session {
    pub fn error_context(&self) -> ErrorContext {
        let request = self.request.as_ref().map(|request| {
            let head = &request.head;
            let [target, host, referer] = [
                Some(head.target()),
                head.headers.get(Header::Host),
                head.headers.get(Header::Referer),
            ]
            .map(Option::unwrap_or_default)
            .map(|part| &part[..part.len().min(MAX_TEXT_LENGTH + 1)]);
            RequestSummary {
                method: head.method.clone(),
                version: request.version(),
                text: [target, host, referer].concat(),
                target_end: target.len(),
                host_end: target.len() + host.len(),
            }
        });
        ErrorContext {
            connection_id: self.connection.id,
            subject: if request.is_none() { self.subject() } else { None },
            request,
            request_id: self.needs().request_id.then(|| self.request_id().into_owned()),
            ..ErrorContext::new(
                &self.listener_context.listener,
                self.route_context(),
                Some(self.connection.client.ip()),
            )
        }
    }

    fn subject(&self) -> Option<(Subject, String)> {
        if let Some((name, record_type)) = self.dns_question() {
            return Some((Subject::Query, format!("{record_type} {name}")));
        }
        let name = self.connection.tls.as_ref()?.server_name.as_ref()?;
        Some((Subject::ServerName, as_text(name)))
    }
}

impl ErrorContext {
    /// Returns the context for traffic that has no session.
    pub(super) fn new(listener: &Name, route: &Arc<RouteContext>, client: Option<IpAddr>) -> Self {
        Self {
            listener: listener.clone(),
            route: route.clone(),
            client: client.map(|ip| ip.to_canonical()),
            connection_id: 0,
            request: None,
            subject: None,
            request_id: None,
        }
    }

    pub(super) fn fields(&self, entry: &ErrorEntry<'_>) -> Fields {
        let subject = |wanted| {
            let (_, text) = self.subject.as_ref().filter(|&&(subject, _)| subject == wanted)?;
            Some(text.clone())
        };
        // The query string is left out, since it may hold a secret.
        let request = self.request.as_ref().map(|request| {
            let path = request.target().split(|&byte| byte == b'?').next().unwrap_or_default();
            format!("{} {}", as_text(request.method.as_str().as_bytes()), as_text(path))
        });
        Fields {
            listener: Some(self.listener.to_string()),
            site: self.route.site.as_deref().filter(|name| !name.is_empty()).map(str::to_owned),
            route: self.route.name.as_deref().map(str::to_owned),
            client: self.client.map(client_name),
            request: request.or_else(|| subject(Subject::Query)),
            server_name: subject(Subject::ServerName),
            request_id: self.request_id.clone(),
            pool: entry.pool.map(Name::to_string),
            upstream: entry.upstream.map(ToString::to_string),
            path: entry.path.map(|path| as_text(path.as_os_str().as_encoded_bytes())),
            ..Fields::default()
        }
    }

    /// Returns the line that nginx would write, from the connection's number on. It has no field
    /// that nginx lacks, because fail2ban's filters match up to the end of the line.
    pub(super) fn nginx_text(&self, entry: &ErrorEntry<'_>) -> Result<String, fmt::Error> {
        let mut text = format!("*{} ", self.connection_id);
        match entry.nginx_message {
            Some(message) => write!(text, "{}", fmt::from_fn(|f| message.fmt_as_nginx(f)))?,
            // The message may quote a peer, who must not be able to forge the fields after it.
            None => text.push_str(&entry.message().replace('"', "'").replace("client:", "client")),
        }
        if let Some(client) = self.client {
            write!(text, ", client: {}", client_name(client))?;
        }
        let server = self.route.site.as_deref().unwrap_or(self.listener.as_str());
        write!(text, ", server: {}", one_word(server.as_bytes()))?;
        if let Some(request) = &self.request {
            let (method, version) = (Escaped(request.method.as_str().as_bytes()), request.version);
            write!(text, ", request: \"{method} {} {version}\"", one_word(request.target()))?;
        }
        match (entry.upstream, entry.upstream_url) {
            (Some(upstream), Some((scheme, target))) => {
                write!(text, ", upstream: \"{scheme}://{upstream}{}\"", one_word(target))?;
            }
            (Some(upstream), None) => write!(text, ", upstream: \"{upstream}\"")?,
            // nginx names the upstream block if none of its servers could be tried.
            (None, _) => {
                if let Some(pool) = entry.pool {
                    write!(text, ", upstream: \"{pool}\"")?;
                }
            }
        }
        for (name, value) in self.request.iter().flat_map(RequestSummary::headers) {
            if !value.is_empty() {
                write!(text, ", {name}: \"{}\"", one_word(value))?;
            }
        }
        Ok(text)
    }
}

impl ErrorEntry<'_> {
    /// Returns the message for our own formats, as one line.
    pub(in crate::session) fn message(&self) -> String {
        let message = match self.kind {
            ErrorKind::FailedAttempt(_) => format!("attempt failed: {}", self.message),
            _ => self.message.to_string(),
        };
        message.replace('\n', "\\n")
    }
}

impl RequestSummary {
    fn target(&self) -> &[u8] {
        &self.text[..self.target_end]
    }

    /// Returns the headers, with the names that nginx gives them.
    fn headers(&self) -> [(&'static str, &[u8]); 2] {
        [
            ("host", &self.text[self.target_end..self.host_end]),
            ("referrer", &self.text[self.host_end..]),
        ]
    }
}

impl Fields {
    pub fn into_record_fields(self) -> Vec<(&'static str, FieldValue)> {
        use FieldValue::{Scalar, Text, Word};
        let fields = [
            ("listener", self.listener.map(Word)),
            ("site", self.site.map(Word)),
            ("route", self.route.map(Text)),
            ("client", self.client.map(Word)),
            ("request", self.request.map(Text)),
            ("server_name", self.server_name.map(Text)),
            ("request_id", self.request_id.map(Word)),
            ("pool", self.pool.map(Word)),
            ("upstream", self.upstream.map(Word)),
            ("path", self.path.map(Text)),
            ("kind", self.kind.map(Word)),
            ("similar", self.similar.map(|count| Scalar(count.into()))),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Passes `record` with these fields to the tracing subscriber of a program that embeds the
    /// library.
    pub fn emit_event(&self, record: &Record) {
        macro_rules! event {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    listener = self.listener,
                    site = self.site,
                    route = self.route,
                    client = self.client,
                    request = self.request,
                    server_name = self.server_name,
                    request_id = self.request_id,
                    pool = self.pool,
                    upstream = self.upstream,
                    path = self.path,
                    kind = self.kind,
                    similar = self.similar,
                    "{}",
                    record.message
                )
            };
        }
        match record.severity.native {
            Level::ERROR => event!(Level::ERROR),
            Level::WARN => event!(Level::WARN),
            Level::INFO => event!(Level::INFO),
            _ => event!(Level::DEBUG),
        }
    }
}

impl<'a> Escaped<'a> {
    pub fn path(path: &'a std::path::Path) -> Self {
        Self(path.as_os_str().as_encoded_bytes())
    }
}

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &byte in self.0.iter().take(MAX_TEXT_LENGTH) {
            match byte {
                b'"' | b'\\' | ..b' ' | 0x7f.. => write!(f, "\\x{byte:02X}")?,
                _ => f.write_char(byte.into())?,
            }
        }
        if self.0.len() > MAX_TEXT_LENGTH {
            f.write_str("...")?;
        }
        Ok(())
    }
}

/// Escapes spaces too. A client could otherwise keep its lines from matching a filter.
fn one_word(bytes: &[u8]) -> String {
    Escaped(bytes).to_string().replace(' ', "\\x20")
}

/// Returns the start of a peer's bytes for a field that the format puts in quotes.
fn as_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_LENGTH)]).into_owned()
}

fn client_name(client: IpAddr) -> String {
    if client == UnixClient::IP { "unix:".to_owned() } else { client.to_string() }
}

/// How much of a target, a header or a path is logged. Each can be many KiB long, and its start is
/// enough to recognise it.
const MAX_TEXT_LENGTH: usize = 512;
