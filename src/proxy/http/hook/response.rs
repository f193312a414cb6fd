//! A response, as a hook sees it.

use std::fmt;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use super::{Error, PROTECTED, check_header_name};
use crate::{proxy::http::response, wire::http::Name};

/// A response whose head has not been sent to the client yet.
pub struct Response<'a>(&'a mut response::Response);

impl<'a> Response<'a> {
    pub(in crate::proxy::http) fn new(response: &'a mut response::Response) -> Self {
        Self(response)
    }

    /// Returns the status.
    #[must_use]
    pub fn status(&self) -> StatusCode {
        self.0.head.status
    }

    /// Returns the first value of the header `name`, in any letter case.
    #[must_use]
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.0.head.headers.get(Name::new(name.as_bytes()))
    }

    /// Returns the name and the value of each header line, in their order.
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.head.headers.iter().map(|field| (field.name(), field.value()))
    }

    /// Replaces all lines of the header `name`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidHeaderName`] or [`Error::ProtectedHeader`].
    pub fn set_header(&mut self, name: &str, value: &HeaderValue) -> Result<(), Error> {
        self.0.head.headers.set(check_header_name(name)?, value);
        Ok(())
    }

    /// Adds a line to the header `name`, as a further `Set-Cookie` needs.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`set_header`](Self::set_header).
    pub fn append_header(&mut self, name: &str, value: &HeaderValue) -> Result<(), Error> {
        self.0.head.headers.append(check_header_name(name)?, value);
        Ok(())
    }

    /// Removes all lines of the header `name`.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`set_header`](Self::set_header).
    pub fn remove_header(&mut self, name: &str) -> Result<(), Error> {
        self.0.head.headers.remove(check_header_name(name)?);
        Ok(())
    }

    /// Replaces the status, the headers and the body, as [`Action::Respond`](super::Action::Respond)
    /// describes.
    pub fn replace(&mut self, response: http::Response<Bytes>) {
        *self.0 = response.into();
    }
}

impl fmt::Debug for Response<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response").field("status", &self.status()).finish_non_exhaustive()
    }
}

impl From<http::Response<Bytes>> for response::Response {
    fn from(response: http::Response<Bytes>) -> Self {
        let (head, body) = response.into_parts();
        if head.status.is_informational() {
            return Self::local(StatusCode::INTERNAL_SERVER_ERROR, None, Bytes::new());
        }
        let mut response = Self::local(head.status, None, body);
        for (name, value) in &head.headers {
            let name = Name::from(name);
            if !PROTECTED.contains(name.kind()) {
                response.head.headers.append(name, value);
            }
        }
        response
    }
}
