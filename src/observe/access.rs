//! The access log: what is known of one request, connection, flow or query, and the line that says it.

use std::{
    borrow::Cow,
    fmt::{self, Display, Write as _},
    io::Write,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Instant, SystemTime},
};

use http::{HeaderValue, Method, StatusCode, Uri, Version};
use serde::{Serialize, Serializer};

use super::{DropReason, Sink};
use crate::config::{Endpoint, LogFormat, Name, Protocol, RecordType, ResponseCode};

/// One listener's.
pub struct Log {
    pub sink: Arc<Sink>,
    pub format: LogFormat,
    pub listener: Name,
    pub protocol: Protocol,
}

/// Its line is written when it is dropped, so none is lost to an early return or a shutdown.
pub struct Visit {
    log: Arc<Log>,
    client: SocketAddr,
    began: Instant,
    pub pool: Option<Name>,
    pub upstream: Option<Endpoint>,
    /// Bytes from and to the client. For HTTP, those of the bodies.
    pub received: u64,
    pub sent: u64,
    pub detail: Detail,
}

pub enum Detail {
    /// With no status if the client left before there was one, and no head if that could not be parsed.
    Request(Option<Box<Head>>, Option<StatusCode>),
    /// A connection, a flow or an NTP request that was passed on.
    Passed,
    Dropped(DropReason),
    Cut(Cut),
    /// With no code if it went unanswered.
    Query(Option<(String, RecordType)>, Option<ResponseCode>),
}

/// Why a connection ended before both sides had closed it.
#[derive(Clone, Copy)]
pub enum Cut {
    Reset,
    Idle,
    Shutdown,
}

pub struct Head {
    pub method: Method,
    pub target: Uri,
    pub version: Version,
    pub host: Option<HeaderValue>,
    pub referer: Option<HeaderValue>,
    pub user_agent: Option<HeaderValue>,
}

impl Visit {
    pub fn new(log: &Arc<Log>, client: SocketAddr, began: Instant, detail: Detail) -> Box<Self> {
        Box::new(Self {
            log: log.clone(),
            client,
            began,
            pool: None,
            upstream: None,
            received: 0,
            sent: 0,
            detail,
        })
    }

    /// For HTTP, the format of Apache and nginx. For the rest, the same start with fields of its own.
    fn write_combined(&self, line: &mut Vec<u8>) -> std::io::Result<()> {
        // "Sun, 06 Nov 1994 08:49:37 GMT"
        let date = httpdate::fmt_http_date(SystemTime::now());
        let (day, month, year, time) = (&date[5..7], &date[8..11], &date[12..16], &date[17..25]);
        write!(
            line,
            "{} - - [{day}/{month}/{year}:{time} +0000] ",
            self.client.ip().to_canonical()
        )?;
        let Self { received, sent, log, .. } = self;
        if let Detail::Request(head, status) = &self.detail {
            let status = status_number(*status);
            let Some(head) = head else { return writeln!(line, r#""-" {status} {sent} "-" "-""#) };
            let [referer, user_agent] = [&head.referer, &head.user_agent]
                .map(|value| Escaped(value.as_ref().map_or(b"-", HeaderValue::as_bytes)));
            let (method, target, version) =
                (&head.method, Escaped(head.target().as_bytes()), head.version);
            return writeln!(
                line,
                r#""{method} {target} {version:?}" {status} {sent} "{referer}" "{user_agent}""#
            );
        }
        write!(line, r#""{}"#, log.protocol)?;
        if let Detail::Query(Some((name, kind)), _) = &self.detail {
            write!(line, " {name} {kind}")?;
        }
        let upstream = self.upstream.as_ref().map_or("-".to_owned(), ToString::to_string);
        let (outcome, seconds) =
            (self.outcome().unwrap_or_default(), self.began.elapsed().as_secs_f64());
        writeln!(
            line,
            r#"" {outcome} {sent} {received} {seconds:.3} "{}""#,
            Escaped(upstream.as_bytes())
        )
    }

    fn write_json(&self, line: &mut Vec<u8>) -> std::io::Result<()> {
        let (head, status) = match &self.detail {
            Detail::Request(head, status) => (head.as_deref(), Some(status_number(*status))),
            _ => (None, None),
        };
        let question =
            if let Detail::Query(question, _) = &self.detail { question.as_ref() } else { None };
        let record = Record {
            time: Shown(humantime::format_rfc3339_millis(SystemTime::now())),
            listener: self.log.listener.as_str(),
            protocol: Shown(self.log.protocol),
            client: self.client.ip().to_canonical(),
            client_port: self.client.port(),
            request: head.map(Head::fields),
            status,
            name: question.map(|(name, _)| name.as_str()),
            r#type: question.map(|&(_, kind)| Shown(kind)),
            outcome: self.outcome(),
            bytes_received: self.received,
            bytes_sent: self.sent,
            seconds: (self.began.elapsed().as_secs_f64() * 1e6).round() / 1e6,
            pool: self.pool.as_ref().map(Name::as_str),
            upstream: self.upstream.as_ref().map(Shown),
        };
        serde_json::to_writer(&mut *line, &record)?;
        writeln!(line)
    }

    fn outcome(&self) -> Option<Cow<'static, str>> {
        match &self.detail {
            Detail::Request(..) => None,
            Detail::Passed => Some("ok".into()),
            Detail::Cut(Cut::Reset) => Some("reset".into()),
            Detail::Cut(Cut::Idle) => Some("idle".into()),
            Detail::Cut(Cut::Shutdown) => Some("shutdown".into()),
            Detail::Dropped(reason) => Some(reason.label().into()),
            Detail::Query(_, Some(code)) => Some(code.to_string().into()),
            Detail::Query(_, None) => Some("unanswered".into()),
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // Writing to memory does not fail.
        self.log.sink.push(|line| match self.log.format {
            LogFormat::Json => drop(self.write_json(line)),
            LogFormat::Combined | LogFormat::Off => drop(self.write_combined(line)),
        });
    }
}

impl Head {
    /// Without the user and the password that a whole URL can have.
    fn target(&self) -> &str {
        self.target.path_and_query().map_or("-", |target| target.as_str())
    }

    fn fields(&self) -> RequestFields<'_> {
        let [host, referer, user_agent] = [&self.host, &self.referer, &self.user_agent]
            .map(|value| Some(String::from_utf8_lossy(value.as_ref()?.as_bytes())));
        let host = self.target.host().map(Cow::Borrowed).filter(|_| host.is_none()).or(host);
        RequestFields {
            method: self.method.as_str(),
            host,
            target: self.target(),
            version: format!("{:?}", self.version),
            referer,
            user_agent,
        }
    }
}

#[derive(Serialize)]
struct Record<'a> {
    time: Shown<humantime::Rfc3339Timestamp>,
    listener: &'a str,
    protocol: Shown<Protocol>,
    client: IpAddr,
    client_port: u16,
    #[serde(flatten)]
    request: Option<RequestFields<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<Shown<RecordType>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Cow<'a, str>>,
    bytes_received: u64,
    bytes_sent: u64,
    seconds: f64,
    pool: Option<&'a str>,
    upstream: Option<Shown<&'a Endpoint>>,
}

#[derive(Serialize)]
struct RequestFields<'a> {
    method: &'a str,
    host: Option<Cow<'a, str>>,
    target: &'a str,
    version: String,
    referer: Option<Cow<'a, str>>,
    user_agent: Option<Cow<'a, str>>,
}

/// 499 is what nginx logs for a client that has left.
fn status_number(status: Option<StatusCode>) -> u16 {
    status.map_or(499, |status| status.as_u16())
}

/// In JSON, a string.
struct Shown<T>(T);

impl<T: Display> Serialize for Shown<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Text that stays between its quotes, and on its line.
struct Escaped<'a>(&'a [u8]);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| match byte {
            b'"' | b'\\' | ..0x20 | 0x7f.. => write!(f, "\\x{byte:02X}"),
            _ => f.write_char(byte.into()),
        })
    }
}
