//! Writes a session's line to an access log.
//!
//! Every format but JSON is a template. That includes `format = "combined"`, so the same renderer
//! writes it and the combined log of an nginx.conf.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use jiff::Timestamp;

use super::{
    Escape, Session, SessionOutcome,
    json_log::Audience,
    render::render_with,
    time::{self, Zone},
};
use crate::{
    config::{
        AccessLog, Builtin, Endpoint, FieldName, LogFormat, LogLevel, Template, UnixClient,
        Variable,
    },
    observe::{LogSink, syslog},
};

/// One `access_log` setting, with the open file that it writes to.
pub struct AccessLogger {
    pub sink: Arc<LogSink>,
    pub config: AccessLog,
}

impl AccessLogger {
    /// Queues the line for `session`, unless the log's `if` condition excludes it.
    pub(super) fn write(&self, session: &Session) {
        let AccessLog { syslog, r#if, .. } = &self.config;
        if r#if.as_ref().is_some_and(|condition| !session.holds(condition)) {
            return;
        }
        self.sink.push(|line| {
            match syslog {
                Some(settings) => {
                    let severity = settings.severity.unwrap_or(LogLevel::Info);
                    syslog::write_message(settings, severity, line, |line| {
                        self.format(session, line)
                    });
                }
                None => self.format(session, line),
            }
            line.push(b'\n');
        });
    }

    fn format(&self, session: &Session, line: &mut Vec<u8>) {
        let AccessLog { format, template, escape, fields, .. } = &self.config;
        match (template, format) {
            (Some(template), _) => {
                session.render(template, escape.unwrap_or_default().into(), line)
            }
            (None, Some(LogFormat::Json)) => session.write_json(Audience::AccessLog(fields), line),
            (None, _) => session.write_combined(line),
        }
    }
}

impl Session {
    /// Appends the line of `format = "combined"`.
    fn write_combined(&self, line: &mut Vec<u8>) {
        let (template, escape) = if matches!(self.outcome, SessionOutcome::Http(_)) {
            (&COMBINED_HTTP, Escape::Hex)
        } else if self.dns_question().is_some() {
            // A DNS name already has its `\DDD` escapes, which must not be escaped again.
            (&COMBINED_DNS, Escape::None)
        } else {
            (&COMBINED_STREAM, Escape::None)
        };
        render_with(template, escape, line, |variable, line| {
            self.write_combined_variable(variable, line)
        });
    }

    /// Appends a variable of the combined format. A few differ from the variable of the same name
    /// in a user's template.
    fn write_combined_variable(&self, variable: &Variable, line: &mut Vec<u8>) -> Option<()> {
        match variable {
            // The first field is always an IP address, and never `unix:`.
            Variable::Builtin(Builtin::ClientIp)
                if self.connection.client.ip().to_canonical() == UnixClient::IP =>
            {
                write!(line, "{}", UnixClient::IP).ok()?;
            }
            // The user is logged only if `basic_auth` has checked the password.
            Variable::Builtin(Builtin::User) if !self.request.as_ref()?.is_authenticated => {
                return None;
            }
            // The time is in UTC, not in local time.
            Variable::Builtin(Builtin::TimeClf) => {
                time::write_clf(Timestamp::now(), Zone::Utc, line)
            }
            // The duration is rounded, not truncated.
            Variable::Builtin(Builtin::Duration) => {
                write!(line, "{:.3}", self.began.elapsed().as_secs_f64()).ok()?
            }
            // Only the last upstream is logged, not every attempt.
            Variable::Builtin(Builtin::Upstream) => match self.last_upstream() {
                Some(upstream) => Escape::Hex.write(upstream.to_string().as_bytes(), line),
                None => line.push(b'-'),
            },
            // Only the first line of a repeated header is logged.
            Variable::Field(_, FieldName::Header(name)) => {
                line.extend_from_slice(self.request.as_ref()?.head.headers.get(name)?);
            }
            _ => self.write_variable(variable, line)?,
        }
        Some(())
    }

    /// Returns the last upstream that was tried. For traffic other than HTTP, returns `None` if the
    /// connection to it failed.
    pub(super) fn last_upstream(&self) -> Option<Endpoint> {
        let attempts = self.attempts.borrow();
        let attempt = attempts.iter().rfind(|attempt| attempt.upstream.is_some())?;
        if self.request.is_none() && attempt.connect_time.is_none() {
            return None;
        }
        attempt.upstream.clone()
    }
}

/// The combined format of Apache and nginx.
static COMBINED_HTTP: LazyLock<Template> = LazyLock::new(|| {
    combined(
        r#"$user [$time_clf] "$request_line" $status $bytes_sent "$header_referer" "$header_user_agent""#,
    )
});

/// The combined format for a DNS query whose question could be read.
static COMBINED_DNS: LazyLock<Template> = LazyLock::new(|| {
    combined(
        r#"- [$time_clf] "$protocol $dns_name $dns_type" $outcome $bytes_sent $bytes_received $duration "$upstream""#,
    )
});

/// The combined format for all other traffic.
static COMBINED_STREAM: LazyLock<Template> = LazyLock::new(|| {
    combined(
        r#"- [$time_clf] "$protocol" $outcome $bytes_sent $bytes_received $duration "$upstream""#,
    )
});

/// Parses a combined format, given the fields after the two that all of them start with.
fn combined(fields: &str) -> Template {
    // The formats are constants, and the tests check that each is written in full.
    Template::parse(&format!("$client_ip - {fields}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::{
        rc::Rc,
        time::{Duration, Instant},
    };

    use http::StatusCode;

    use super::*;
    use crate::{
        config::{Protocol, QueryValues, RecordType, ResponseCode},
        session::{Connection, ListenerContext, Needs, Request, RouteId},
        wire::{http::parse, proxy_protocol::AddressPair},
    };

    fn session(protocol: Protocol, client: &str, outcome: SessionOutcome) -> Session {
        let context = Rc::new(ListenerContext {
            recorder: None,
            listener: "front".to_owned().try_into().unwrap(),
            protocol,
            maps: Arc::default(),
            query_values: QueryValues::default(),
            needs: Needs::default(),
            sites: Arc::default(),
            routes: [Arc::default()].into(),
            counters: Arc::new(crate::observe::PerWorker::new(std::num::NonZeroUsize::MIN)),
            http_counters: Arc::default(),
            tails: Arc::default(),
        });
        let addresses = AddressPair {
            client: client.parse().unwrap(),
            listener: "192.0.2.9:80".parse().unwrap(),
        };
        // A start in the future makes the duration zero.
        let began = Instant::now() + Duration::from_secs(1000);
        let mut session = Session::new(
            &context,
            RouteId::new(0, false),
            Connection::new(addresses),
            began,
            outcome,
        );
        session.sent = 7;
        session.received = 3;
        session
    }

    /// Returns the combined line with `[]` in place of its time.
    fn combined_line(session: &Session) -> String {
        let mut line = Vec::new();
        session.write_combined(&mut line);
        let line = String::from_utf8(line).unwrap();
        let (before, rest) = line.split_once('[').unwrap();
        let (_, after) = rest.split_once(" +0000]").unwrap();
        format!("{before}[]{after}")
    }

    #[test]
    fn a_combined_http_line_has_the_first_of_each_header_and_only_a_checked_user() {
        let outcome = SessionOutcome::Http(Some(StatusCode::OK));
        let mut session = session(Protocol::Http, "255.255.255.255:0", outcome);
        assert_eq!(combined_line(&session), r#"255.255.255.255 - - [] "-" 200 7 "-" "-""#);

        let head = b"GET /a?b HTTP/1.1\r\nAuthorization: Basic YW5uOng=\r\nReferer:\r\n\
            User-Agent: say \"hi\"\r\nUser-Agent: second\r\n\r\n";
        let head = parse::request(head).unwrap().unwrap();
        session.request = Some(Box::new(Request::new(head, 1)));
        let rest = r#"[] "GET /a?b HTTP/1.1" 200 7 "" "say \x22hi\x22""#;
        assert_eq!(combined_line(&session), format!("255.255.255.255 - - {rest}"));

        session.request.as_mut().unwrap().is_authenticated = true;
        assert_eq!(combined_line(&session), format!("255.255.255.255 - ann {rest}"));
    }

    #[test]
    fn a_combined_line_of_other_traffic_has_the_outcome_and_an_unchanged_dns_name() {
        let tcp = session(Protocol::Tcp, "[::ffff:192.0.2.1]:5", SessionOutcome::Proxied);
        assert_eq!(combined_line(&tcp), r#"192.0.2.1 - - [] "tcp" ok 7 3 0.000 "-""#);

        let question = (r"a\032b.".to_owned(), RecordType(1));
        let outcome = SessionOutcome::Dns(Some(question), Some(ResponseCode(0)));
        let dns = session(Protocol::Dns, "192.0.2.1:5", outcome);
        assert_eq!(
            combined_line(&dns),
            r#"192.0.2.1 - - [] "dns a\032b. A" NOERROR 7 3 0.000 "-""#
        );
    }
}
