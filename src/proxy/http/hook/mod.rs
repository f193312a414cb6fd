//! The public [`Hook`] trait, and the types that it works on.

mod request;
mod response;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http::HeaderName;

pub use self::{request::Request, response::Response};
use crate::wire::http::{Header, Kinds, Name};

/// Code of your own that sees each HTTP request and its response. Install it with
/// `ServerBuilder::hook`.
///
/// A hook runs on the worker threads, inside their tokio runtime. It may await, but it must not
/// block, because that holds up the other connections of the worker. If it panics, its request gets
/// a 500 response, and nothing else is affected.
///
/// To change the server from a hook, use its `async` methods. The blocking ones wait for every
/// worker, including the one that runs the hook, so they would never return.
///
/// # Example
///
/// Require a key, tell the upstream whose it is, and mark the response:
///
/// ```
/// use evenkeel::{
///     Config, Listener, Server,
///     hook::{Action, Hook, Request, Response, http::{self, HeaderValue, StatusCode}},
/// };
///
/// struct RequireKey;
///
/// impl Hook for RequireKey {
///     async fn on_request(&self, request: &mut Request<'_>) -> Action {
///         if request.header("x-api-key") != Some(b"let-me-in") {
///             let mut refusal = http::Response::new("a key is needed\n".into());
///             *refusal.status_mut() = StatusCode::UNAUTHORIZED;
///             return Action::Respond(refusal);
///         }
///         request.set_header("x-tenant", &HeaderValue::from_static("blue")).expect("the name is allowed");
///         Action::Continue
///     }
///
///     fn on_response(&self, _: &Request<'_>, response: &mut Response<'_>) {
///         response.set_header("x-checked", &HeaderValue::from_static("yes")).expect("the name is allowed");
///     }
/// }
///
/// # let app = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let config = Config::builder().listener(Listener::http("127.0.0.1:0").upstream(app.local_addr()?)).build()?;
/// let server = Server::builder(config).hook(RequireKey).start()?;
/// # use std::io::{Read, Write};
/// # let mut client = std::net::TcpStream::connect(server.addresses()[0])?;
/// # client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
/// # let mut answer = String::new();
/// # client.read_to_string(&mut answer)?;
/// # assert!(answer.contains(" 401 ") && answer.to_lowercase().contains("x-checked: yes"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Hook: Send + Sync + 'static {
    /// Reads, changes or answers a request.
    ///
    /// This runs once the request is valid and the listener's own `allow` and `deny` have admitted
    /// it. The request has not been routed yet, so routes and their guards see your changes. They do
    /// not apply to a request that you answer. Subrequests do not come here.
    fn on_request(&self, request: &mut Request<'_>) -> impl Future<Output = Action> {
        let _ = request;
        async { Action::Continue }
    }

    /// Reads or changes a response, whether it comes from an upstream, from evenkeel or from
    /// [`on_request`](Self::on_request).
    ///
    /// This runs before the route's own changes, such as `response_headers` and compression.
    /// It also runs for a request that was refused before `on_request` could see it. It does not run
    /// for an ACME challenge, or for a request that cannot be parsed.
    fn on_response(&self, request: &Request<'_>, response: &mut Response<'_>) {
        let _ = (request, response);
    }
}

/// What becomes of a request after [`Hook::on_request`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Action {
    /// The request is routed as usual.
    Continue,
    /// The client gets this response. evenkeel sets `Content-Length` and the hop-by-hop headers
    /// itself, so it ignores yours. A 1xx status is answered as 500.
    Respond(http::Response<Bytes>),
}

/// Why a hook cannot make a change.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name of a header is not a token.
    #[error("the name of the header is invalid")]
    InvalidHeaderName,
    /// The header is `Host`, `Content-Length` or `Expect`, or is a hop-by-hop header.
    #[error("the header frames or addresses the message, so only evenkeel may change it")]
    ProtectedHeader,
    /// The target does not begin with `/`, or its path has `.` or `..` as a segment.
    #[error("expected a target that begins with `/`, and has no `.` or `..` as a segment")]
    InvalidTarget,
    /// The request's body is longer than the limit.
    #[error("the body is longer than the limit")]
    BodyTooLarge,
    /// The client has stopped sending the request's body, or has sent an invalid one.
    #[error("the body was not received")]
    BodyNotReceived,
}

/// A [`Hook`] whose type is erased.
pub trait AnyHook: Send + Sync {
    fn run_on_request<'a>(&'a self, request: Request<'a>) -> LocalBoxFuture<'a, Action>;
    fn run_on_response(&self, request: &Request<'_>, response: &mut Response<'_>);
}

impl<H: Hook> AnyHook for H {
    fn run_on_request<'a>(&'a self, mut request: Request<'a>) -> LocalBoxFuture<'a, Action> {
        Box::pin(async move { self.on_request(&mut request).await })
    }

    fn run_on_response(&self, request: &Request<'_>, response: &mut Response<'_>) {
        self.on_response(request, response);
    }
}

/// Returns `name` if a hook may change that header.
fn check_header_name(name: &str) -> Result<Name<'_>, Error> {
    HeaderName::try_from(name).map_err(|_| Error::InvalidHeaderName)?;
    let name = Name::new(name.as_bytes());
    if PROTECTED.contains(name.kind()) { Err(Error::ProtectedHeader) } else { Ok(name) }
}

const PROTECTED: Kinds = {
    use Header::{
        Connection, ContentLength, Expect, Host, KeepAlive, ProxyConnection, Te, TransferEncoding,
        Upgrade,
    };
    Kinds::of(&[
        Connection,
        ContentLength,
        Expect,
        Host,
        KeepAlive,
        ProxyConnection,
        Te,
        TransferEncoding,
        Upgrade,
    ])
};
