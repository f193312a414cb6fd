//! HTTP/2 connections to an upstream, which the requests of all a worker's clients share.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, Reason, client::SendRequest};
use http::{Request, Response, request};
use http_body::Body;
use tokio::sync::{Mutex, oneshot};

use super::{Fate, SendError};
use crate::{
    net::{channel::Channel, dial::DialError},
    proxy::http::{
        body::{Funnel, Inflow, Outflow, RequestBody, SEND_BUFFER, STREAM_WINDOW, StreamError},
        headers,
    },
    runtime,
    wire::http1::LONGEST_RESPONSE_HEAD,
};

/// The connections to one destination. There is a second only when the first has all its streams.
#[derive(Default)]
pub struct Connections {
    open: RefCell<Vec<Rc<Connection>>>,
    /// A burst of requests waits for one handshake, and does not make one each.
    dialling: Mutex<()>,
}

struct Connection {
    sender: SendRequest<Bytes>,
    is_secure: bool,
    is_retired: Cell<bool>,
    idle_sweeps: Cell<u32>,
    /// Tells the connection's task when it is dropped.
    _wanted: oneshot::Sender<()>,
}

impl Connections {
    /// A stream on a connection that has room for one.
    pub fn take(&self) -> Option<Stream> {
        let mut open = self.open.borrow_mut();
        open.retain(|connection| connection.is_usable());
        let has_room = |connection: &&Rc<Connection>| {
            streams_on(connection) < connection.sender.current_max_send_streams().min(MAX_STREAMS)
        };
        open.iter().find(has_room).map(Stream::on)
    }

    pub async fn take_or_open(
        &self,
        dial: impl Future<Output = Result<Channel, DialError>>,
    ) -> Result<Stream, DialError> {
        let _turn = self.dialling.lock().await;
        if let Some(stream) = self.take() {
            return Ok(stream);
        }
        let connection = Connection::new(dial.await?).await.map_err(|error| {
            DialError::Http2(format!(
                "{error}; the pool says `protocol = \"http2\"`, but does the upstream speak it?"
            ))
        })?;
        // Otherwise each request would leave another connection behind.
        if connection.sender.current_max_send_streams() == 0 {
            return Err(DialError::Http2("the upstream allows no streams".to_owned()));
        }
        self.open.borrow_mut().push(connection.clone());
        Ok(Stream::on(&connection))
    }

    /// Closes those that have been idle for more than `max_sweeps` calls. Says whether any is left.
    pub fn sweep(&self, max_sweeps: u32) -> bool {
        let mut open = self.open.borrow_mut();
        open.retain(|connection| {
            let sweeps =
                if streams_on(connection) > 0 { 0 } else { connection.idle_sweeps.get() + 1 };
            connection.idle_sweeps.set(sweeps);
            sweeps <= max_sweeps && connection.is_usable()
        });
        !open.is_empty()
    }
}

/// Each holds the connection, and so does the list.
fn streams_on(connection: &Rc<Connection>) -> usize {
    Rc::strong_count(connection) - 1
}

impl Connection {
    async fn new(mut channel: Channel) -> Result<Rc<Self>, h2::Error> {
        channel.stream().hear_out();
        let is_secure = channel.is_secure();
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .max_header_list_size(u32::try_from(LONGEST_RESPONSE_HEAD).unwrap_or(u32::MAX))
            .initial_window_size(STREAM_WINDOW)
            // Room for every stream, so that a client which reads slowly holds up no other.
            .initial_connection_window_size(1 << 30)
            .max_send_buffer_size(SEND_BUFFER)
            .handshake(channel)
            .await?;
        // The upstream's settings come before its answer to a ping, and say how many streams it takes.
        if let Some(mut pings) = connection.ping_pong() {
            tokio::select! {
                biased;
                ended = &mut connection => return Err(ended.err().unwrap_or(Reason::PROTOCOL_ERROR.into())),
                pong = pings.ping(Ping::opaque()) => { pong?; }
            }
        }
        let (wanted, unwanted) = oneshot::channel();
        runtime::spawn(async move {
            // Errors reach the streams. Without any, the connection says goodbye by itself.
            let farewell = async {
                let _ = unwanted.await;
                tokio::time::sleep(FAREWELL).await;
            };
            tokio::select! {
                _ = connection => {}
                () = farewell => {}
            }
        });
        Ok(Rc::new(Self {
            sender,
            is_secure,
            is_retired: Cell::new(false),
            idle_sweeps: Cell::new(0),
            _wanted: wanted,
        }))
    }

    /// Not after an error or a GOAWAY.
    fn is_usable(&self) -> bool {
        !self.is_retired.get()
            && matches!(
                self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
                Poll::Ready(Ok(()))
            )
    }
}

pub struct Stream {
    connection: Rc<Connection>,
    upload: Option<Box<Outflow<RequestBody>>>,
}

impl Stream {
    fn on(connection: &Rc<Connection>) -> Self {
        connection.idle_sweeps.set(0);
        Self { connection: connection.clone(), upload: None }
    }

    pub async fn send(
        &mut self,
        mut head: request::Parts,
        body: RequestBody,
    ) -> Result<Response<Inflow>, SendError> {
        let failed = |fate, error| SendError { fate, cause: StreamError::Http2(error) };
        headers::lift_to_http2(&mut head, self.connection.is_secure);
        let sent = self
            .connection
            .sender
            .clone()
            .send_request(Request::from_parts(head, ()), body.is_end_stream());
        let (response, stream) = sent.map_err(|error| failed(Fate::Unseen, error))?;
        self.upload = (!body.is_end_stream()).then(|| Box::new(Outflow::new(body, stream)));

        let mut response = pin!(response);
        let response = poll_fn(|cx| {
            self.upload.take_if(|upload| upload.poll(cx).is_ready());
            response.as_mut().poll(cx)
        });
        response.await.map(|response| response.map(Funnel::new).map(Inflow::Http2)).map_err(
            |error| {
                // RFC 9113, section 8.7. A GOAWAY fails only the streams that come after its last.
                let is_refused =
                    error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
                match error.is_io() {
                    true => failed(Fate::Lost, error),
                    false if is_refused && error.is_remote() => failed(Fate::Unseen, error),
                    false => failed(Fate::Mishandled, error),
                }
            },
        )
    }

    pub fn take_upload(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let (mut upload, connection) = (self.upload.take()?, self.connection.clone());
        Some(async move {
            poll_fn(|cx| upload.poll(cx)).await;
            drop(connection);
        })
    }

    /// Its other streams go on, but it gets no new ones.
    pub fn retire_connection(&self) {
        self.connection.is_retired.set(true);
    }
}

/// Where an upstream sets no limit. All their windows fit into the connection's.
const MAX_STREAMS: usize = 1024;

/// How long a connection that is no longer wanted gets to write what it has left.
const FAREWELL: Duration = Duration::from_secs(5);
