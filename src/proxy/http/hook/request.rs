//! A client's request, as a hook sees it.

use std::{fmt, net::SocketAddr};

use bytes::Bytes;
use http::{Extensions, HeaderValue, Method};

use super::{Error, check_header_name};
use crate::{
    config::{BufferBody, DotSegments, Size},
    proxy::{
        Listener,
        http::{body::RequestBody, error::Failure},
    },
    router::path,
    session::Session,
    wire::http::Name,
};

/// A client's HTTP request.
pub struct Request<'a> {
    session: &'a mut Session,
    listener: &'a Listener,
    body: &'a RequestBody,
}

impl<'a> Request<'a> {
    pub(in crate::proxy::http) fn new(
        session: &'a mut Session,
        listener: &'a Listener,
        body: &'a RequestBody,
    ) -> Self {
        Self { session, listener, body }
    }

    /// Returns the name of the listener.
    #[must_use]
    pub fn listener(&self) -> &str {
        self.listener.name.as_str()
    }

    /// Returns the client's address, after a trusted PROXY header and the `real_ip` of the listener
    /// or the site.
    #[must_use]
    pub fn client(&self) -> SocketAddr {
        let client = self.session.connection.client;
        SocketAddr::new(client.ip().to_canonical(), client.port())
    }

    /// Returns the method.
    #[must_use]
    pub fn method(&self) -> &Method {
        &self.session.request().method
    }

    /// Returns the host that the client has named, without a port.
    #[must_use]
    pub fn host(&self) -> &[u8] {
        self.session.request().host()
    }

    /// Returns the path that routes are matched against: percent-decoded, and with repeated slashes
    /// merged.
    #[must_use]
    pub fn path(&self) -> &[u8] {
        self.session.request().path()
    }

    /// Returns the query without its `?`. It is still percent-encoded.
    #[must_use]
    pub fn query(&self) -> &[u8] {
        self.session.request().query()
    }

    /// Replaces the path and the query with a percent-encoded `target`, such as `/v2/users?page=1`.
    /// The access log still has the client's own.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidTarget`].
    pub fn set_target(&mut self, target: &str) -> Result<(), Error> {
        let (raw_path, query) = target.split_once('?').unwrap_or((target, ""));
        let decoded = path::decode(raw_path.as_bytes(), DotSegments::Refuse);
        let path = decoded.filter(|_| raw_path.starts_with('/')).ok_or(Error::InvalidTarget)?;
        let request = self.session.request_mut();
        request.changed_path = Some(path.into_owned());
        request.changed_query = Some(query.into());
        request.is_rewritten = true;
        Ok(())
    }

    /// Returns the first value of the header `name`, in any letter case.
    #[must_use]
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.session.request().head.headers.get(Name::new(name.as_bytes()))
    }

    /// Returns the name and the value of each header line, in their order.
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.session.request().head.headers.iter().map(|field| (field.name(), field.value()))
    }

    /// Replaces all lines of the header `name`. The route's rules for headers apply afterwards, and
    /// by default those write the `X-Forwarded-*` headers anew. The request's trailers are dropped,
    /// because one could repeat the header.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidHeaderName`] or [`Error::ProtectedHeader`].
    pub fn set_header(&mut self, name: &str, value: &HeaderValue) -> Result<(), Error> {
        self.session.request_mut().head.headers.set_end_to_end(check_header_name(name)?, value);
        self.body.drop_trailers();
        Ok(())
    }

    /// Removes all lines of the header `name`.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`set_header`](Self::set_header).
    pub fn remove_header(&mut self, name: &str) -> Result<(), Error> {
        self.session.request_mut().head.headers.remove(check_header_name(name)?);
        self.body.drop_trailers();
        Ok(())
    }

    /// Receives the whole body into memory, if it has at most `limit` bytes. An upstream still gets
    /// it afterwards. The route's limits, passwords and `max_body_size` have not been checked yet.
    ///
    /// # Errors
    ///
    /// Returns [`Error::BodyTooLarge`] or [`Error::BodyNotReceived`]. A part of the body may then be
    /// lost, so the request has to be answered.
    pub async fn body(&mut self, limit: usize) -> Result<Bytes, Error> {
        let to_error = |failure| match failure {
            Failure::TooLarge => Error::BodyTooLarge,
            _ => Error::BodyNotReceived,
        };
        self.body.limit_to(limit as u64).map_err(to_error)?;
        if self.body.is_empty() {
            return Ok(Bytes::new());
        }
        if !self.body.is_whole() {
            let config = &self.listener.config;
            let timeout = config.body_timeout(&config.rules);
            let in_memory = BufferBody {
                memory: Some(Size::clamped(limit as u64)),
                directory: None,
                file: None,
            };
            self.body
                .buffer(&in_memory, &self.listener.directory, timeout)
                .await
                .map_err(to_error)?;
            self.session.request_mut().body_length = self.body.length();
        }
        self.body.in_memory().ok_or(Error::BodyTooLarge)
    }

    /// Returns the values that [`extensions_mut`](Self::extensions_mut) has stored.
    #[must_use]
    pub fn extensions(&self) -> &Extensions {
        self.session.extensions()
    }

    /// Returns a place for values of your own, which lasts until the request has its response.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        self.session.extensions_mut()
    }
}

/// The query and the headers are left out, because they may hold credentials.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Request");
        fields.field("method", self.method());
        fields.field("path", &String::from_utf8_lossy(self.path())).finish_non_exhaustive()
    }
}
