//! Turns a request into the CGI parameters (RFC 3875) for a FastCGI, uwsgi or SCGI upstream. No
//! I/O.

use std::{borrow::Cow, os::unix::ffi::OsStrExt, path::PathBuf};

use http::{StatusCode, uri::Scheme};

use crate::{
    config::{Bounded, Builtin, Cgi, DotSegments, UpstreamProtocol, Variable},
    proxy::http::{
        context::RequestContext,
        error::Failure,
        upstream::{CgiRequest, UpstreamRequest},
    },
    router::{RequestPlan, path},
    session::{Escape, Session},
    wire::{
        cgi::{Gateway, ParamWriter},
        http::{Header, Kind, Kinds},
    },
};

/// The PHP script that a request runs.
pub struct Script {
    /// The root as the upstream sees it.
    pub document_root: PathBuf,
    pub name: Vec<u8>,
    pub path_info: Vec<u8>,
}

/// Returns `None` if `protocol` is a version of HTTP.
pub fn build(
    context: &RequestContext<'_>,
    plan: &RequestPlan,
    protocol: UpstreamProtocol,
    request: &UpstreamRequest<'_>,
    script: Option<&Script>,
) -> Result<Option<Box<CgiRequest>>, Failure> {
    let settings = plan.cgi.clone().unwrap_or_default();
    let modifier =
        |number: Option<Bounded<0, 255>>| number.and_then(|number| number.get().try_into().ok());
    let gateway = match protocol {
        UpstreamProtocol::Http1 | UpstreamProtocol::Http2 => return Ok(None),
        UpstreamProtocol::Fastcgi => {
            Gateway::Fastcgi { keeps_connection: !request.closes_connection }
        }
        UpstreamProtocol::Uwsgi => Gateway::Uwsgi {
            modifiers: [settings.modifier1, settings.modifier2]
                .map(|each| modifier(each).unwrap_or(0)),
        },
        UpstreamProtocol::Scgi => Gateway::Scgi { body_length: request.body.length().unwrap_or(0) },
    };
    let session = context.session();
    let mut params = Params { writer: ParamWriter::new(gateway), settings: &settings, session };
    params.add_configured();
    if settings.standard_params != Some(false) {
        if protocol == UpstreamProtocol::Scgi {
            params.add(b"SCGI", b"1");
        }
        params.add_connection(&context.original_scheme());
        params.add_request(request);
        match script {
            Some(script) => params.add_script(script),
            None => params.add_path(request)?,
        }
    }
    params.add_headers(request);
    let too_large = Failure::Status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
    let head = params.writer.finish().map_err(|_| too_large)?;
    let error_context = session.error_context().into();
    Ok(Some(Box::new(CgiRequest { gateway, head, settings, error_context })))
}

struct Params<'a> {
    writer: ParamWriter,
    settings: &'a Cgi,
    session: &'a Session,
}

impl Params<'_> {
    fn add_configured(&mut self) {
        let mut value = Vec::new();
        for (name, templates) in self.settings.params.iter() {
            for template in templates.iter() {
                value.clear();
                self.session.render(template, Escape::None, &mut value);
                if !value.is_empty() || !self.settings.omit_empty.contains(name) {
                    self.write(name.0.as_bytes(), &value);
                }
            }
        }
    }

    /// Adds a parameter, unless the config has one of that name.
    fn add(&mut self, name: &[u8], value: &[u8]) {
        let mut configured = self.settings.params.iter();
        if !configured.any(|(other, _)| other.0.as_bytes().eq_ignore_ascii_case(name)) {
            self.write(name, value);
        }
    }

    fn write(&mut self, name: &[u8], value: &[u8]) {
        self.session.explain(|explanation| explanation.add_parameter(name, value));
        self.writer.add(name, value);
    }

    fn add_connection(&mut self, scheme: &Scheme) {
        self.add(b"GATEWAY_INTERFACE", b"CGI/1.1");
        self.add(b"SERVER_SOFTWARE", b"evenkeel");
        let mut value = self.server_name();
        self.add(b"SERVER_NAME", &value);
        for (name, builtin) in [
            ("SERVER_PROTOCOL", Builtin::Version),
            ("SERVER_ADDR", Builtin::ListenerIp),
            ("SERVER_PORT", Builtin::ListenerPort),
            ("REMOTE_ADDR", Builtin::ClientIp),
            ("REMOTE_PORT", Builtin::ClientPort),
            ("REQUEST_URI", Builtin::Target),
        ] {
            value.clear();
            self.session.write_variable(&Variable::Builtin(builtin), &mut value);
            self.add(name.as_bytes(), &value);
        }
        self.add(b"REQUEST_SCHEME", scheme.as_str().as_bytes());
        if *scheme == Scheme::HTTPS {
            self.add(b"HTTPS", b"on");
        }
        // Applications trust this parameter, so a name whose password nobody has checked is left
        // out.
        if self.session.request().is_authenticated {
            value.clear();
            self.session.write_variable(&Variable::Builtin(Builtin::User), &mut value);
            self.add(b"REMOTE_USER", &value);
            self.add(b"AUTH_TYPE", b"Basic");
        }
    }

    /// Returns the request's host. A request in HTTP/1.0 may have none, and then this returns the
    /// listener's IP address (RFC 3875, section 4.1.14).
    fn server_name(&self) -> Vec<u8> {
        let mut name = Vec::new();
        self.session.write_variable(&Variable::Builtin(Builtin::Host), &mut name);
        if !name.is_empty() {
            return name;
        }
        self.session.write_variable(&Variable::Builtin(Builtin::ListenerIp), &mut name);
        let is_ipv6 = name.contains(&b':');
        if is_ipv6 { [b"[", &name[..], b"]"].concat() } else { name }
    }

    fn add_request(&mut self, request: &UpstreamRequest<'_>) {
        self.add(b"REQUEST_METHOD", request.method.as_str().as_bytes());
        self.add(b"QUERY_STRING", split_target(&request.target).1);
        if let Some(content_type) = request.get_all(Header::ContentType).next() {
            self.add(b"CONTENT_TYPE", content_type);
        }
        if let Some(length) = request.content_length() {
            self.add(b"CONTENT_LENGTH", itoa::Buffer::new().format(length).as_bytes());
        }
    }

    fn add_script(&mut self, Script { document_root, name, path_info }: &Script) {
        let root = document_root.as_os_str().as_bytes();
        self.add(b"DOCUMENT_ROOT", root);
        self.add(b"SCRIPT_FILENAME", &[root, name].concat());
        self.add(b"SCRIPT_NAME", name);
        if !path_info.is_empty() {
            self.add(b"PATH_INFO", path_info);
        }
        // PHP may be built to refuse a request without this.
        self.add(b"REDIRECT_STATUS", b"200");
    }

    /// Adds the path for an application that has no scripts. What `replace_prefix` has taken off
    /// the start of the path is where the application is mounted.
    fn add_path(&mut self, request: &UpstreamRequest<'_>) -> Result<(), Failure> {
        let (path, _) = split_target(&request.target);
        let path = path::decode(path, DotSegments::Resolve).ok_or(Failure::BAD_REQUEST)?;
        let whole = self.session.request().path();
        let is_mount_point = *path == *b"/" && !whole.ends_with(b"/");
        let mount_point = whole.strip_suffix(&*path).or(is_mount_point.then_some(whole));
        self.add(b"SCRIPT_NAME", mount_point.unwrap_or_default());
        self.add(b"PATH_INFO", &path);
        Ok(())
    }

    /// Adds each header as `HTTP_NAME`, with its lines joined.
    fn add_headers(&mut self, request: &UpstreamRequest<'_>) {
        let is_standard = self.settings.standard_params != Some(false);
        let mut fields: Vec<_> = request
            .fields()
            // `Proxy` would become `HTTP_PROXY`, which many programs take for their own setting.
            .filter(|field| !field.name().eq_ignore_ascii_case(b"proxy"))
            // `X_User` would pass for `X-User`.
            .filter(|field| !(is_standard && field.kind() == Kind::ODD))
            .filter(|field| !(is_standard && HAVE_OWN_PARAMS.contains(field.kind())))
            .map(|field| (param_name(field.name()), field))
            .collect();
        fields.sort_by(|(one, _), (other, _)| one.cmp(other));
        for lines in fields.chunk_by(|(one, _), (other, _)| one == other) {
            let (name, first) = &lines[0];
            let value = if lines.len() == 1 {
                Cow::Borrowed(first.value())
            } else {
                let separator: &[u8] = if first.is(Header::Cookie) { b"; " } else { b", " };
                let values: Vec<_> = lines.iter().map(|(_, field)| field.value()).collect();
                values.join(separator).into()
            };
            self.add(name, &value);
        }
        if let Some(protocols) = &request.upgrade {
            self.add(b"HTTP_UPGRADE", protocols);
            self.add(b"HTTP_CONNECTION", b"Upgrade");
        }
    }
}

fn param_name(header: &[u8]) -> Vec<u8> {
    let converted =
        header.iter().map(|&byte| if byte == b'-' { b'_' } else { byte.to_ascii_uppercase() });
    b"HTTP_".iter().copied().chain(converted).collect()
}

/// Splits a target into its path and its query.
fn split_target(target: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = target.splitn(2, |&byte| byte == b'?');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// These headers are sent only as `CONTENT_LENGTH` and `CONTENT_TYPE` (RFC 3875, section 4.1.18).
const HAVE_OWN_PARAMS: Kinds = Kinds::of(&[Header::ContentLength, Header::ContentType]);
