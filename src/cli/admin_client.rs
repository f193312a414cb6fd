//! The client for the admin listener of a running balancer.

use std::{
    net::{Ipv4Addr, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::{Request, header, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use rustix::fs::{Access, access};
use serde::de::DeserializeOwned;

use super::{
    args::AdminTarget,
    error::{AdminError, Error},
    flag_parsers::local_address,
};
use crate::{
    config::{Endpoint, ListenAddress, UpstreamAddress},
    loader::{ConfigInput, Token},
    net::{dial, fetch, stream::Stream},
};

pub struct AdminClient {
    address: UpstreamAddress,
    /// The config's token file. It is set only if the address came from the config too.
    token_file: Option<Box<Path>>,
}

impl AdminClient {
    /// Finds the admin listener: from `--admin`, or else from the config if there is one, or else
    /// at the default address.
    pub fn find(target: &AdminTarget) -> Result<Self, Error> {
        if let Some(address) = &target.admin {
            return Ok(Self { address: address.clone(), token_file: None });
        }
        let path = target.file.path();
        if !target.file.is_given() && !path.exists() {
            return Ok(Self { address: default_address(), token_file: None });
        }
        Self::from_config(&path)
    }

    fn from_config(path: &Path) -> Result<Self, Error> {
        let Some(admin) = ConfigInput::from_path(path).read()?.admin()? else {
            return Err(AdminError::Disabled(path.display().to_string()).into());
        };
        let directory = path.parent().unwrap_or(Path::new(""));
        let token_file =
            admin.token_file.as_ref().map(|file| file.relative_to(directory).as_path().into());
        let address = preferred(admin.addresses()).map_or_else(default_address, local_address);
        Ok(Self { address, token_file })
    }

    /// Sends a GET request, and returns the body of a successful response.
    pub async fn get(&self, path: &str) -> Result<Bytes, AdminError> {
        self.send(Request::get(path)).await
    }

    /// Sends a POST request with the token, and returns the body of a successful response.
    pub async fn post(&self, target: &str, token_file: Option<&Path>) -> Result<Bytes, AdminError> {
        self.send(self.with_token(Request::post(target), token_file)?).await
    }

    /// Sends a GET request with the token, and returns the lines of a response that does not end.
    pub async fn stream(
        &self,
        target: &str,
        token_file: Option<&Path>,
    ) -> Result<Lines, AdminError> {
        let request = self.with_token(Request::get(target), token_file)?;
        let body = self.in_time(self.start(request)).await?;
        Ok(Lines { body, buffer: BytesMut::new() })
    }

    /// Adds the token from `token_file`, or else, over TCP, from the config's token file.
    fn with_token(
        &self,
        request: request::Builder,
        token_file: Option<&Path>,
    ) -> Result<request::Builder, AdminError> {
        let default_token_file = match self.address {
            UpstreamAddress::Unix(_) => None,
            _ => self.token_file.as_deref(),
        };
        let Some(file) = token_file.or(default_token_file) else { return Ok(request) };
        let token = Token::read(file).map_err(AdminError::Token)?;
        Ok(request.header(header::AUTHORIZATION, format!("Bearer {}", token.expose())))
    }

    /// Parses the JSON body of a response.
    pub fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, AdminError> {
        serde_json::from_slice(json).map_err(|error| self.bad_response(error))
    }

    async fn send(&self, request: request::Builder) -> Result<Bytes, AdminError> {
        self.in_time(async { self.read_to_end(self.start(request).await?).await }).await
    }

    /// Sends `request`, and returns the unread body of a successful response.
    async fn start(&self, request: request::Builder) -> Result<Incoming, AdminError> {
        let connected = self.connect().await;
        let stream =
            connected.map_err(|cause| AdminError::Unreachable(self.address.clone(), cause))?;
        let response =
            fetch::start(stream, request).await.map_err(|error| self.bad_response(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let body = self.read_to_end(response.into_body()).await?;
        let first_line: String = String::from_utf8_lossy(&body)
            .chars()
            .take_while(|character| !character.is_control())
            .take(MAX_ERROR_CHARS)
            .collect();
        Err(AdminError::Refused(format!("{status}: {first_line}")))
    }

    async fn read_to_end(&self, body: Incoming) -> Result<Bytes, AdminError> {
        let collected = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        Ok(collected.map_err(|error| self.bad_response(error))?.to_bytes())
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, AdminError>>,
    ) -> Result<T, AdminError> {
        tokio::time::timeout(TIMEOUT, work)
            .await
            .unwrap_or_else(|_| Err(self.bad_response(format!("timed out after {TIMEOUT:?}"))))
    }

    /// Connects to the first address that accepts. Returns the last error if none does.
    async fn connect(&self) -> Result<Stream, String> {
        let endpoints: Vec<_> = match &self.address {
            UpstreamAddress::Ip(address) => vec![Endpoint::Ip(*address)],
            UpstreamAddress::Unix(path) => vec![Endpoint::Unix(path.clone())],
            UpstreamAddress::Host(name, port) => (name.as_str(), *port)
                .to_socket_addrs()
                .map_err(|error| error.to_string())?
                .map(Endpoint::Ip)
                .collect(),
            UpstreamAddress::Srv(_) => Vec::new(),
        };
        let mut cause = "the name resolves to no address".to_owned();
        for endpoint in endpoints {
            match dial::Options::default().stream(&endpoint).await {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = error.to_string(),
            }
        }
        Err(cause)
    }

    fn bad_response(&self, cause: impl std::fmt::Display) -> AdminError {
        AdminError::BadResponse(self.address.clone(), cause.to_string())
    }
}

/// The body of a streamed response.
pub struct Lines {
    body: Incoming,
    buffer: BytesMut,
}

impl Lines {
    /// Returns the next line without its newline. The balancer sends one at least every second.
    pub async fn next(&mut self) -> Result<Bytes, AdminError> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer) {
                return Ok(self.buffer.split_to(end + 1).freeze().slice(..end));
            }
            match tokio::time::timeout(TIMEOUT, self.body.frame()).await {
                Ok(Some(Ok(frame))) if self.buffer.len() < MAX_RESPONSE_BYTES => {
                    self.buffer.extend(frame.into_data().unwrap_or_default());
                }
                _ => return Err(AdminError::StreamEnded),
            }
        }
    }
}

/// Chooses among the admin listener's addresses. A Unix socket that this user may write to is best,
/// because it allows every request without a token. A TCP port is next.
fn preferred(addresses: &[ListenAddress]) -> Option<&ListenAddress> {
    let usable_socket = addresses.iter().find(|address| match address {
        ListenAddress::Unix(path) => access(path.as_path(), Access::WRITE_OK).is_ok(),
        _ => false,
    });
    let port = addresses.iter().find(|address| !matches!(address, ListenAddress::Unix(_)));
    usable_socket.or(port).or(addresses.first())
}

fn default_address() -> UpstreamAddress {
    UpstreamAddress::Ip((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into())
}

/// The port on which the controller's pods have their admin listener.
const DEFAULT_PORT: u16 = 9900;

/// Bounds how long a command waits for a balancer that does not respond.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Bounds the memory for one response. It is large because `/status` lists every upstream.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Bounds how much of an error response is printed, in case it comes from some other server.
const MAX_ERROR_CHARS: usize = 300;
