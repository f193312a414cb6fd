//! Builds DNS messages byte by byte, and provides a mock DNS upstream.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{TcpUpstream, UdpClient, UdpUpstream, free_address, udp::Request};

pub const A: u16 = 1;
pub const SOA: u16 = 6;
pub const AAAA: u16 = 28;
pub const AXFR: u16 = 252;

pub const SERVFAIL: u8 = 2;
pub const NXDOMAIN: u8 = 3;
pub const REFUSED: u8 = 5;

// Where the header has the low byte of each section's number of records.
pub const ANSWER: usize = 7;
pub const AUTHORITY: usize = 9;
pub const ADDITIONAL: usize = 11;

pub fn query(id: u16, name: &str, record_type: u16) -> Vec<u8> {
    let mut message = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split_terminator('.') {
        message.push(label.len().try_into().unwrap());
        message.extend(label.as_bytes());
    }
    [&message, &[0][..], &record_type.to_be_bytes(), &[0, 1]].concat()
}

pub fn with_opcode(mut message: Vec<u8>, opcode: u8) -> Vec<u8> {
    message[2] |= opcode << 3;
    message
}

/// Turns `query` into a response with the response code `code` and no records.
pub fn response(query: &[u8], code: u8) -> Vec<u8> {
    let mut message = query.to_vec();
    message[2] |= 0x80;
    message[3] = code;
    message
}

/// Returns a response with one TXT record that holds `text`.
pub fn answer(query: &[u8], text: &str) -> Vec<u8> {
    let (mut message, length) = (response(query, 0), u8::try_from(text.len()).unwrap());
    message[7] = 1;
    [&message, &[0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 0, 0, length + 1, length][..], text.as_bytes()]
        .concat()
}

/// Queries `name`, and returns the text of the [`answer`].
#[track_caller]
pub fn ask(client: &UdpClient, name: &str) -> String {
    let query = query(fastrand::u16(..), name, A);
    text_of(&query, &client.exchange(&query))
}

/// Like [`ask`], over TCP or TLS.
#[track_caller]
pub fn ask_over(stream: &mut (impl Read + Write), name: &str) -> String {
    let query = query(fastrand::u16(..), name, A);
    text_of(&query, &exchange(stream, &query))
}

#[track_caller]
pub fn exchange(stream: &mut (impl Read + Write), query: &[u8]) -> Vec<u8> {
    stream.write_all(&framed(query)).unwrap();
    read_frame(stream).unwrap()
}

#[track_caller]
fn text_of(query: &[u8], reply: &[u8]) -> String {
    let text =
        String::from_utf8_lossy(reply.get(query.len() + 13..).unwrap_or_default()).into_owned();
    assert_eq!(reply, answer(query, &text));
    text
}

/// Appends a record for the question's name to `section`, which must be the last one with records.
pub fn with_record(message: &[u8], section: usize, kind: u16, ttl: u32, data: &[u8]) -> Vec<u8> {
    let length = u16::try_from(data.len()).unwrap().to_be_bytes();
    let fields = [&[0xc0, 12][..], &kind.to_be_bytes(), &[0, 1], &ttl.to_be_bytes(), &length];
    let mut message = [message, &fields.concat(), data].concat();
    message[section] += 1;
    message
}

/// Appends an OPT record. `flags` is the byte that has the DO bit.
pub fn with_edns(message: &[u8], flags: u8, options: &[u8]) -> Vec<u8> {
    let length = options.len().try_into().unwrap();
    let mut message = [message, &[0, 0, 41, 4, 208, 0, 0, flags, 0, 0, length], options].concat();
    message[ADDITIONAL] += 1;
    message
}

/// Returns the data of an SOA record.
pub fn soa(negative_ttl: u32) -> Vec<u8> {
    [&[0; 18][..], &negative_ttl.to_be_bytes()].concat()
}

/// Prepends the two-byte length that a message has over TCP.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

pub fn read_frame(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

/// How a mock server treats queries. `Failing` holds the response code.
#[derive(Clone, Copy)]
pub enum Mood {
    Answering,
    Silent,
    Failing(u8),
}

/// A mock DNS upstream on UDP. It answers with its name, unless its [`Mood`] says otherwise.
pub struct DnsUpstream {
    pub address: SocketAddr,
    state: Arc<Mutex<(Mood, Vec<Request>)>>,
    _server: UdpUpstream,
}

impl DnsUpstream {
    pub fn named(name: &'static str) -> Self {
        Self::named_at(free_address(), name)
    }

    /// Starts the upstream at `address`. It leaves queries for names that begin with `held` for the
    /// test to answer.
    pub fn named_at(address: SocketAddr, name: &'static str) -> Self {
        let state = Arc::new(Mutex::new((Mood::Answering, Vec::new())));
        let shared = state.clone();
        let server = UdpUpstream::scripted_at(address, move |request| {
            let (mood, seen) = &mut *shared.lock().unwrap();
            match *mood {
                _ if request.payload[13..].starts_with(b"held") => {}
                Mood::Answering => request.reply(&answer(&request.payload, name)),
                Mood::Failing(code) => request.reply(&response(&request.payload, code)),
                Mood::Silent => {}
            }
            // The default health check queries the root, and is not recorded.
            if request.payload[12] != 0 {
                seen.push(request);
            }
        });
        Self { address, state, _server: server }
    }

    pub fn set(&self, mood: Mood) {
        self.state.lock().unwrap().0 = mood;
    }

    /// Returns the queries received so far, except default health checks.
    pub fn seen(&self) -> Vec<Request> {
        self.state.lock().unwrap().1.clone()
    }

    /// Waits for the query with this index, and returns it.
    #[track_caller]
    pub fn nth(&self, index: usize) -> Request {
        super::until("the upstream has the query", || self.state.lock().unwrap().1.len() > index);
        self.seen().swap_remove(index)
    }
}

/// A mock DNS upstream on TCP. It answers with its name until it is frozen.
pub struct DnsStreamUpstream {
    pub address: SocketAddr,
    is_frozen: Arc<AtomicBool>,
    connections: Arc<AtomicUsize>,
    _server: TcpUpstream,
}

impl DnsStreamUpstream {
    pub fn named(name: &'static str) -> Self {
        let (is_frozen, connections) =
            (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (frozen, count) = (is_frozen.clone(), connections.clone());
        let server = TcpUpstream::scripted(move |mut stream| {
            count.fetch_add(1, Relaxed);
            loop {
                let query = read_frame(&stream)?;
                if !frozen.load(Relaxed) {
                    stream.write_all(&framed(&answer(&query, name)))?;
                }
            }
        });
        Self { address: server.address, is_frozen, connections, _server: server }
    }

    pub fn freeze(&self) {
        self.is_frozen.store(true, Relaxed);
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }
}
