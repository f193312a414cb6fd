//! An HTTP/3 client on quinn and h3, which can also write raw bytes to its streams.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use bytes::{Buf, Bytes};
use h3::{client::SendRequest, error::StreamError};
use http::{Request, request};
use quinn::{ConnectionError, crypto::rustls::QuicClientConfig};

use crate::kit::{
    http2::{Reply, Whole},
    tls,
};

pub type Stream = h3::client::RequestStream<h3_quinn::BidiStream<Bytes>, Bytes>;

/// Makes connections that share their TLS sessions and their tokens.
pub struct Connector {
    pub config: quinn::ClientConfig,
    pub source: [u8; 4],
    pub server_name: &'static str,
}

pub struct Client {
    pub quic: quinn::Connection,
    endpoint: quinn::Endpoint,
    sender: SendRequest<h3_quinn::OpenStreams, Bytes>,
}

impl Connector {
    pub fn new(client: tls::Client) -> Self {
        let mut tls = client.offering(&["h3"]).0;
        tls.enable_early_data = true;
        let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        Self { config, source: [127, 0, 0, 1], server_name: "localhost" }
    }

    pub fn begin(&self, server: SocketAddr) -> (quinn::Endpoint, quinn::Connecting) {
        let endpoint = quinn::Endpoint::client((self.source, 0).into()).unwrap();
        let connecting = endpoint.connect_with(self.config.clone(), server, self.server_name);
        (endpoint, connecting.unwrap())
    }

    pub async fn connect(&self, server: SocketAddr) -> Result<Client, ConnectionError> {
        let (endpoint, connecting) = self.begin(server);
        Ok(Client::over(endpoint, connecting.await?).await)
    }

    /// Returns a connection on which nothing has been sent.
    pub async fn raw(&self, server: SocketAddr) -> quinn::Connection {
        self.begin(server).1.await.unwrap()
    }
}

impl Client {
    pub async fn over(endpoint: quinn::Endpoint, quic: quinn::Connection) -> Self {
        let connection = h3_quinn::Connection::new(quic.clone());
        let (mut driver, sender) = h3::client::new(connection).await.unwrap();
        tokio::spawn(async move { driver.wait_idle().await });
        Self { quic, endpoint, sender }
    }

    /// Sends a request's head, and leaves its stream open.
    pub async fn open(&self, request: request::Builder) -> Result<Stream, StreamError> {
        self.sender.clone().send_request(request.body(()).unwrap()).await
    }

    /// Sends a whole request.
    pub async fn ask(&self, request: request::Builder, body: &[u8]) -> Stream {
        let mut stream = self.open(request).await.unwrap();
        if !body.is_empty() {
            stream.send_data(Bytes::copy_from_slice(body)).await.unwrap();
        }
        stream.finish().await.unwrap();
        stream
    }

    pub async fn send(&self, request: request::Builder, body: &[u8]) -> Reply {
        reply(self.ask(request, body).await).await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(request("GET", path), b"").await
    }

    /// Goes on from a new port of the address `ip`.
    pub fn move_to(&self, ip: [u8; 4]) {
        self.endpoint.rebind(UdpSocket::bind(SocketAddr::from((ip, 0))).unwrap()).unwrap();
    }
}

pub fn request(method: &str, path: &str) -> request::Builder {
    Request::builder().method(method).uri(format!("https://localhost{path}"))
}

pub async fn reply(mut stream: Stream) -> Result<Reply, StreamError> {
    let head = stream.recv_response().await?.into_parts().0;
    let mut body = Vec::new();
    while let Some(mut data) = stream.recv_data().await? {
        body.extend_from_slice(&data.copy_to_bytes(data.remaining()));
    }
    Ok(Whole { head, body, trailers: stream.recv_trailers().await? })
}

/// Waits until the server closes the connection, and returns the HTTP/3 error code.
pub async fn close_code(quic: &quinn::Connection) -> u64 {
    match quic.closed().await {
        ConnectionError::ApplicationClosed(close) => close.error_code.into(),
        other => panic!("the connection has ended with: {other}"),
    }
}

/// Returns a HEADERS frame for `GET https://localhost/`, with the encoded `lines` added.
pub fn raw_head(lines: &[u8]) -> Vec<u8> {
    headers_frame(&[b"\0\0\xd1\xd7\xc1\x50\x09localhost", lines].concat())
}

pub fn headers_frame(section: &[u8]) -> Vec<u8> {
    let length = 0x4000 | u16::try_from(section.len()).unwrap();
    [&[1][..], &length.to_be_bytes(), section].concat()
}

/// Sends `bytes` as a whole request stream, and returns all that comes back, as text.
pub async fn raw_exchange(quic: &quinn::Connection, bytes: &[u8]) -> Result<String, String> {
    let (mut sending, mut receiving) = quic.open_bi().await.map_err(|error| error.to_string())?;
    // The server may stop the stream before all of it has been written.
    let _ = sending.write_all(bytes).await;
    let _ = sending.finish();
    let answer = receiving.read_to_end(1 << 20).await.map_err(|error| error.to_string())?;
    Ok(String::from_utf8_lossy(&answer).into_owned())
}

pub const NO_ERROR: u64 = 0x100;
