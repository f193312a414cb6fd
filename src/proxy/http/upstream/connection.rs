//! A connection or an HTTP/2 stream that carries one request to an upstream.

use std::rc::Rc;

use super::{
    http2,
    liveness::Liveness,
    login::Identity,
    message::{SendError, UpstreamRequest, UpstreamResponse},
    serial,
};
use crate::{upstream::Member, wire::http::encode::Case};

pub enum Connection {
    Serial(Box<serial::Connection>),
    Http2(http2::Stream),
}

impl Connection {
    /// Sends the request, and waits for the head of the response. The response's body and the rest
    /// of the upload then own the connection, and release it when they end.
    pub async fn send(
        self,
        request: &UpstreamRequest<'_>,
        member: &Member,
        case: Case,
    ) -> Result<UpstreamResponse, SendError> {
        match self {
            Self::Serial(connection) => connection.send(request, member, case).await,
            Self::Http2(stream) => Box::pin(stream.send(request, member)).await,
        }
    }

    /// Returns whether it has carried a login, which would be lost if its response were not read.
    pub fn holds_login(&self) -> bool {
        matches!(self, Self::Serial(connection) if connection.destination.identity == Identity::LoggedIn)
    }

    /// Returns the liveness of a connection that other requests share.
    pub fn liveness(&self) -> Option<Rc<Liveness>> {
        if let Self::Http2(stream) = self { Some(stream.liveness()) } else { None }
    }
}
