//! What has gone wrong with some traffic, as the code that notices it describes it.

use std::{
    fmt::{self, Display},
    io,
    path::Path,
};

use crate::{
    config::{Endpoint, Name},
    observe::{FailureReason, Severity},
    session::{Explanation, Stage},
};

/// One entry for the error log. It borrows its parts, so an entry that the throttle suppresses is
/// never formatted.
#[derive(Clone, Copy)]
pub struct ErrorEntry<'a> {
    pub(in crate::session) kind: ErrorKind,
    pub(super) severity: Severity,
    pub(super) message: &'a dyn Display,
    pub(super) nginx_message: Option<&'a dyn NginxMessage>,
    pub(super) pool: Option<&'a Name>,
    pub(in crate::session) upstream: Option<&'a Endpoint>,
    /// The scheme and the target of the request to the upstream.
    pub(super) upstream_url: Option<(&'static str, &'a [u8])>,
    pub(super) path: Option<&'a Path>,
}

/// The kinds of entry. Each is throttled by itself, so a flood of one kind hides no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    FailedAttempt(FailureReason),
    /// A kept connection turned out to be closed, and the request was sent on a new one.
    StaleConnection,
    /// No attempt has succeeded, or none could be made.
    NoUpstream,
    /// An application has written to FastCGI's stderr.
    ApplicationOutput,
    Denied,
    /// The client was asked to authenticate.
    Unauthenticated,
    WrongPassword,
    OverLimit,
    Delayed,
    InvalidRequest,
    BodyTooLarge,
    Handshake,
    NoRoute,
    MissingFile,
    UnreadableFile,
    /// The config or this host is at fault.
    Internal,
}

/// The wording that nginx has for an error. Tools such as fail2ban match it.
pub trait NginxMessage {
    fn fmt_as_nginx(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

/// Displays an error as nginx does: `2: No such file or directory`.
pub struct NginxErrno<'a>(pub &'a io::Error);

impl<'a> ErrorEntry<'a> {
    pub fn new(kind: ErrorKind, message: &'a dyn Display) -> Self {
        Self {
            kind,
            severity: kind.severity(),
            message,
            nginx_message: None,
            pool: None,
            upstream: None,
            upstream_url: None,
            path: None,
        }
    }

    /// Returns the entry for a client that `allow` or `deny` has refused.
    pub fn denied(message: &'a dyn Display) -> Self {
        Self::new(ErrorKind::Denied, message).nginx(&"access forbidden by rule")
    }

    /// Returns the entry for a datagram or a query that an upstream has not answered.
    pub fn no_reply(message: &'a dyn Display) -> Self {
        Self::new(ErrorKind::FailedAttempt(FailureReason::NoReply), message)
    }

    /// Replaces the level that entries of this kind usually have.
    pub fn severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Sets the message for nginx's format.
    pub fn nginx(self, message: &'a dyn NginxMessage) -> Self {
        Self { nginx_message: Some(message), ..self }
    }

    pub fn pool(self, pool: &'a Name) -> Self {
        Self { pool: Some(pool), ..self }
    }

    pub fn upstream(self, upstream: &'a Endpoint) -> Self {
        Self { upstream: Some(upstream), ..self }
    }

    /// Sets the rest of the URL by which nginx's format names an HTTP upstream.
    pub fn upstream_url(self, scheme: &'static str, target: &'a [u8]) -> Self {
        Self { upstream_url: Some((scheme, target)), ..self }
    }

    /// Sets the path of the file that was tried.
    pub fn path(self, path: &'a Path) -> Self {
        Self { path: Some(path), ..self }
    }

    /// Adds the entry to an explanation, in place of a log.
    pub(super) fn explain(&self, explanation: &mut Explanation) {
        if let Some(path) = self.path {
            explanation.set_file(path, "cannot be served");
        }
        let setting =
            (self.kind == ErrorKind::BodyTooLarge).then(|| explanation.setting(&["max_body_size"]));
        explanation.add(Stage::Log, self.message, setting);
    }
}

impl ErrorKind {
    /// Returns the `kind` field of the line that counts suppressed lines.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::FailedAttempt(reason) => reason.label(),
            Self::StaleConnection => "stale_connection",
            Self::NoUpstream => "no_upstream",
            Self::ApplicationOutput => "application_output",
            Self::Denied => "denied",
            Self::Unauthenticated => "unauthenticated",
            Self::WrongPassword => "wrong_password",
            Self::OverLimit => "over_limit",
            Self::Delayed => "delayed",
            Self::InvalidRequest => "invalid_request",
            Self::BodyTooLarge => "body_too_large",
            Self::Handshake => "handshake",
            Self::NoRoute => "no_route",
            Self::MissingFile => "missing_file",
            Self::UnreadableFile => "unreadable_file",
            Self::Internal => "internal",
        }
    }

    fn severity(self) -> Severity {
        match self {
            Self::StaleConnection => Severity::DEBUG,
            Self::Unauthenticated | Self::InvalidRequest | Self::Delayed => Severity::INFO,
            Self::Handshake => Severity::MINOR_FAILURE,
            _ => Severity::FAILURE,
        }
    }
}

impl NginxMessage for fmt::Arguments<'_> {
    fn fmt_as_nginx(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt(f)
    }
}

impl NginxMessage for &str {
    fn fmt_as_nginx(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl Display for NginxErrno<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(number) = self.0.raw_os_error() else { return self.0.fmt(f) };
        let text = self.0.to_string();
        write!(f, "{number}: {}", text.split(" (os error").next().unwrap_or_default())
    }
}
