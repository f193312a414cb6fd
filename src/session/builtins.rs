//! Computes the built-in variables. `docs/variables.md` defines each of them.

use std::{
    borrow::Cow,
    fmt::Display,
    io::Write,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;

use super::{
    AbortReason, Attempt, CacheStatus, Connection, LimitKind, Request, Session, SessionOutcome,
    fields::{basic_credentials, write_lines},
    time::{self, Zone},
};
use crate::{
    config::{Builtin, RecordType, ResponseCode, UnixClient, UnreservedBuiltin, canonical_host},
    observe::{DropReason, ListenerCounters, hostname},
    wire::{http::Header, ip},
};

impl Session {
    /// Appends the value of `builtin`. Returns `None`, and appends nothing, if it has no value.
    pub(super) fn write_builtin(&self, builtin: Builtin, into: &mut Vec<u8>) -> Option<()> {
        let Connection { client, peer, local, proxy_header, tls, id } = &self.connection;
        let ip = |address: &SocketAddr| address.ip().to_canonical();
        let port = |address: &SocketAddr| Some(address.port()).filter(|&port| port != 0);
        match builtin {
            Builtin::ClientIp => write_ip(into, ip(client)),
            Builtin::ClientIpBytes => match ip(client) {
                IpAddr::V4(ip) => into.write_all(&ip.octets()).ok(),
                IpAddr::V6(ip) => into.write_all(&ip.octets()).ok(),
            },
            Builtin::ClientPort => write_number(into, port(client)?),
            Builtin::PeerIp => write_ip(into, ip(peer)),
            Builtin::PeerPort => write_number(into, port(peer)?),
            Builtin::Listener => write_display(into, &self.listener_context.listener),
            Builtin::ListenerIp => {
                ip::write(ip(local), into);
                Some(())
            }
            Builtin::ListenerPort => write_number(into, port(local)?),
            Builtin::Protocol => write_display(into, self.listener_context.protocol),
            Builtin::ProxyProtocolIp => {
                write_display(into, ip(&proxy_header.as_ref()?.addresses.client))
            }
            Builtin::ProxyProtocolPort => {
                write_display(into, proxy_header.as_ref()?.addresses.client.port())
            }
            Builtin::ProxyProtocolListenerIp => {
                write_display(into, ip(&proxy_header.as_ref()?.addresses.listener))
            }
            Builtin::ProxyProtocolListenerPort => {
                write_display(into, proxy_header.as_ref()?.addresses.listener.port())
            }
            Builtin::ConnectionId => write_number(into, *id),
            Builtin::RequestId => write_bytes(into, &*self.request_id()),
            Builtin::Hostname => write_bytes(into, hostname()),
            Builtin::Pid => write_display(into, std::process::id()),
            Builtin::Status => write_number(into, self.status()),
            Builtin::Outcome => write_display(into, self.outcome_label()?),
            Builtin::BytesSent => write_number(into, self.sent),
            Builtin::BytesReceived => write_number(into, self.received),
            Builtin::Duration => write_display(into, Seconds(self.began.elapsed())),
            Builtin::Time => write_display(into, time::rfc3339_local(Timestamp::now())),
            Builtin::TimeClf => {
                time::write_clf(Timestamp::now(), Zone::Local, into);
                Some(())
            }
            Builtin::TimeHttp => write_display(into, httpdate::HttpDate::from(SystemTime::now())),
            Builtin::TimeUnix => {
                write_display(into, Seconds(SystemTime::UNIX_EPOCH.elapsed().ok()?))
            }
            Builtin::Pool => write_display(into, self.pool()?),
            Builtin::Upstream => self.write_per_attempt(into, |attempt| match &attempt.upstream {
                Some(upstream) => Some(upstream.to_string()),
                None => Some(attempt.pool.to_string()),
            }),
            Builtin::UpstreamConnectTime => {
                self.write_per_attempt(into, |attempt| attempt.connect_time.map(Seconds))
            }
            Builtin::UpstreamHeaderTime => {
                self.write_per_attempt(into, |attempt| attempt.header_time.map(Seconds))
            }
            Builtin::UpstreamTime => {
                self.write_per_attempt(into, |attempt| attempt.response_time.map(Seconds))
            }
            Builtin::UpstreamStatus => {
                self.write_per_attempt(into, |attempt| attempt.status.map(|status| status.as_u16()))
            }
            Builtin::UpstreamBytesSent => {
                self.write_per_attempt(into, |attempt| Some(attempt.sent))
            }
            Builtin::UpstreamBytesReceived => self
                .write_per_attempt(into, |attempt| Some(attempt.head_received + attempt.received)),
            Builtin::UpstreamBodySize => {
                self.write_per_attempt(into, |attempt| Some(attempt.received))
            }
            Builtin::OpenConnections
            | Builtin::OpenRequests
            | Builtin::IdleConnections
            | Builtin::TotalConnections
            | Builtin::TotalRequests => write_display(into, self.http_total(builtin)?),
            Builtin::DnsName => write_display(into, &self.dns_question()?.0),
            Builtin::DnsType => write_display(into, self.dns_question()?.1),
            Builtin::Scheme => write_bytes(into, self.scheme()),
            Builtin::Site => write_bytes(into, self.site_name()?),
            Builtin::TlsVersion
            | Builtin::TlsCipher
            | Builtin::TlsServerName
            | Builtin::TlsAlpn
            | Builtin::TlsResumed
            | Builtin::TlsClientSubject
            | Builtin::TlsClientIssuer
            | Builtin::TlsClientSerial
            | Builtin::TlsClientSha1
            | Builtin::TlsClientCert => into.write_all(&tls.as_ref()?.builtin(builtin)?).ok(),
            _ => self.write_request_builtin(self.request.as_ref()?, builtin, into),
        }
    }

    /// Like [`Self::write_builtin`], for a variable whose name is not reserved.
    pub(super) fn write_unreserved(
        &self,
        builtin: UnreservedBuiltin<'_>,
        into: &mut Vec<u8>,
    ) -> Option<()> {
        let request = self.request.as_ref();
        match builtin {
            UnreservedBuiltin::Tls(variable) => {
                write_bytes(into, self.connection.tls.as_ref()?.variable(variable)?)
            }
            UnreservedBuiltin::Trace(variable) => write_bytes(into, self.trace_variable(variable)?),
            UnreservedBuiltin::BodyLength => match request?.body_length {
                Some(length) => write_number(into, length),
                None => write_number(into, request?.head.headers.content_length().ok()??),
            },
            UnreservedBuiltin::CacheStatus => {
                write_bytes(into, CacheStatus::ALL[request?.cache_status? as usize])
            }
            UnreservedBuiltin::ConnectionTime => {
                write_display(into, Seconds(self.details.get()?.connection_began.get()?.elapsed()))
            }
            UnreservedBuiltin::LimitConnStatus => {
                write_bytes(into, self.limit_status(LimitKind::Concurrency)?.label())
            }
            UnreservedBuiltin::LimitReqStatus => {
                write_bytes(into, self.limit_status(LimitKind::Rate)?.label())
            }
            UnreservedBuiltin::ProxyProtocolTlv(tlv) => {
                write_bytes(into, self.connection.proxy_header.as_ref()?.value(tlv)?)
            }
            UnreservedBuiltin::RequestBodyFile => {
                write_bytes(into, self.body_file()?.as_os_str().as_encoded_bytes())
            }
            UnreservedBuiltin::RequestCompletion => {
                write_bytes(into, if request?.is_complete { "OK" } else { "" })
            }
            UnreservedBuiltin::UpstreamFirstByteTime => {
                self.write_per_attempt(into, |attempt| attempt.first_byte_time.map(Seconds))
            }
            UnreservedBuiltin::ResponseTrailer(name) => self.write_response_trailer(name, into),
            UnreservedBuiltin::UpstreamTrailer(name) => self.write_upstream_trailer(name, into),
            UnreservedBuiltin::EarlyData => {
                write_bytes(into, request?.is_early_data.then_some("1")?)
            }
            UnreservedBuiltin::SliceRange => {
                let slice = request?.slice.as_ref()?;
                write_display(into, format_args!("bytes={}-{}", slice.start, slice.end - 1))
            }
        }
    }

    /// Returns a variable that is a sum over all HTTP listeners, or `None` for any other variable.
    fn http_total(&self, builtin: Builtin) -> Option<u64> {
        let read: fn(&ListenerCounters) -> u64 = match builtin {
            Builtin::OpenConnections => |counters| counters.open_connections.get(),
            Builtin::OpenRequests => |counters| counters.open_requests.get(),
            Builtin::IdleConnections => |counters| {
                counters.open_connections.get().saturating_sub(counters.open_requests.get())
            },
            Builtin::TotalConnections => |counters| counters.connections.get(),
            Builtin::TotalRequests => |counters| {
                counters.responses.total() + counters.abandoned.get() + counters.open_requests.get()
            },
            _ => return None,
        };
        let listeners = self.listener_context.http_counters.iter();
        Some(listeners.map(|counters| counters.sum(read)).sum())
    }

    /// Like [`Self::write_builtin`], for the variables that only an HTTP request has.
    fn write_request_builtin(
        &self,
        request: &Request,
        builtin: Builtin,
        into: &mut Vec<u8>,
    ) -> Option<()> {
        let head = &request.head;
        match builtin {
            Builtin::Method => write_bytes(into, request.method.as_str()),
            Builtin::RouteMethod => write_bytes(into, request.effective_method().as_str()),
            Builtin::Version => write_bytes(into, request.version()),
            Builtin::Host => match request.host() {
                [] => write_bytes(into, self.site_name()?),
                host => write_bytes(into, canonical_host(host)),
            },
            Builtin::Path => write_bytes(into, request.path()),
            // A bare `?` gives an empty value, whereas no `?` gives none.
            Builtin::Query if request.query().is_empty() && head.query().is_none() => None,
            Builtin::Query => write_bytes(into, request.query()),
            Builtin::QueryMark => {
                write_bytes(into, if request.query().is_empty() { "" } else { "?" })
            }
            Builtin::Target => write_bytes(into, head.target()),
            Builtin::RequestLine => {
                write_bytes(into, head.method.as_str());
                into.push(b' ');
                write_bytes(into, head.target());
                into.push(b' ');
                write_bytes(into, request.version())
            }
            Builtin::User => write_bytes(into, basic_credentials(&head.headers)?.0),
            Builtin::ForwardedFor => {
                if write_lines(&head.headers, Header::XForwardedFor.into(), into).is_some() {
                    into.extend_from_slice(b", ");
                }
                write_ip(into, self.connection.client.ip().to_canonical())
            }
            Builtin::RequestBody => write_bytes(into, request.body.as_ref()?),
            Builtin::ConnectionRequests => write_number(into, request.number),
            Builtin::RequestSize => write_number(into, head.size as u64 + self.received),
            Builtin::ResponseSize => {
                write_number(into, request.response_head_size as u64 + self.sent)
            }
            _ => None,
        }
    }

    /// Appends one value for each attempt, or `-` where `read` gives none. As in nginx, commas
    /// separate retries, and a colon marks where the request was sent to a pool again. Returns
    /// `None` if there were no attempts.
    fn write_per_attempt<T: Display>(
        &self,
        into: &mut Vec<u8>,
        read: impl Fn(&Attempt) -> Option<T>,
    ) -> Option<()> {
        let attempts = self.attempts.borrow();
        for (index, attempt) in attempts.iter().enumerate() {
            if index > 0 {
                write_display(into, if attempt.is_first { " : " } else { ", " });
            }
            match read(attempt) {
                Some(value) => write_display(into, value),
                None => write_display(into, '-'),
            };
        }
        if attempts.is_empty() { None } else { Some(()) }
    }

    /// Returns the name and type that a DNS query asked for.
    pub(super) fn dns_question(&self) -> Option<&(String, RecordType)> {
        match &self.outcome {
            SessionOutcome::Dns(question, _) => question.as_ref(),
            _ => None,
        }
    }

    /// Returns `$status`. Other protocols get the HTTP status that is closest in meaning.
    pub(super) fn status(&self) -> u16 {
        match self.outcome {
            SessionOutcome::Http(status) => {
                status.map_or(CLIENT_CLOSED_REQUEST, |status| status.as_u16())
            }
            SessionOutcome::Proxied
            | SessionOutcome::Aborted(_)
            | SessionOutcome::Dns(_, Some(_)) => 200,
            SessionOutcome::Dropped(DropReason::Denied) => 403,
            SessionOutcome::Dropped(DropReason::NoRoute | DropReason::LocalLimit) => 500,
            SessionOutcome::Dropped(DropReason::RateLimited | DropReason::ConnectionLimit) => 503,
            SessionOutcome::Dropped(_) | SessionOutcome::Dns(_, None) => 502,
        }
    }

    /// Returns `$outcome`, or `None` for an HTTP request.
    pub(super) fn outcome_label(&self) -> Option<Cow<'static, str>> {
        match &self.outcome {
            SessionOutcome::Http(_) => None,
            SessionOutcome::Proxied => Some("ok".into()),
            SessionOutcome::Aborted(reason) => Some(reason.label().into()),
            SessionOutcome::Dropped(reason) => Some(reason.label().into()),
            SessionOutcome::Dns(_, Some(code)) => Some(code.to_string().into()),
            SessionOutcome::Dns(_, None) => Some("unanswered".into()),
        }
    }
}

impl SessionOutcome {
    /// Returns whether `text` is a value of `$outcome`, in any letter case.
    pub fn is_label(text: &str) -> bool {
        let aborts = AbortReason::ALL.map(AbortReason::label);
        let drops = DropReason::ALL.map(|(_, label, _)| label);
        let mut labels = ["ok", "unanswered"].into_iter().chain(aborts).chain(drops);
        labels.any(|label| label.eq_ignore_ascii_case(text))
            || ResponseCode::try_from(text.to_ascii_uppercase()).is_ok()
    }
}

impl AbortReason {
    const ALL: [Self; 4] = [Self::Reset, Self::Idle, Self::Shutdown, Self::UpstreamDown];

    fn label(self) -> &'static str {
        match self {
            Self::Reset => "reset",
            Self::Idle => "idle",
            Self::Shutdown => "shutdown",
            Self::UpstreamDown => "upstream_down",
        }
    }
}

/// Appends `value`. Always returns `Some`, so that a match arm can end with it.
fn write_display(into: &mut Vec<u8>, value: impl Display) -> Option<()> {
    write!(into, "{value}").ok()
}

/// Like [`write_display`], and several times as fast.
#[allow(clippy::unnecessary_wraps, reason = "a match arm can end with it")]
fn write_bytes(into: &mut Vec<u8>, bytes: impl AsRef<[u8]>) -> Option<()> {
    into.extend_from_slice(bytes.as_ref());
    Some(())
}

fn write_number(into: &mut Vec<u8>, number: impl itoa::Integer) -> Option<()> {
    write_bytes(into, itoa::Buffer::new().format(number))
}

/// Appends a client's address, or `unix:` for a client on a Unix socket.
fn write_ip(into: &mut Vec<u8>, ip: IpAddr) -> Option<()> {
    if ip == UnixClient::IP {
        return write_bytes(into, "unix:");
    }
    ip::write(ip, into);
    Some(())
}

/// Displays a duration in seconds, truncated to three decimals.
struct Seconds(Duration);

impl Display for Seconds {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0.as_secs(), self.0.subsec_millis())
    }
}

/// The status that nginx logs when the client leaves before there is a response.
const CLIENT_CLOSED_REQUEST: u16 = 499;
