//! An upstream for every protocol. It runs in its own process, so that it can be killed and frozen.
//!
//! It verifies all that it receives, reports errors on stderr, and appends the ID of each POST to a
//! journal.

mod fastcgi;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::OnceLock,
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{Request, Response};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{kit::*, transfer::Transfer};

/// The environment variable that makes the soak's binary run as an upstream. Its value is a name, a
/// first address and the journal's path.
pub const ROLE: &str = "SOAK_UPSTREAM";

/// The services of an upstream. They listen on consecutive ports, in this order.
#[derive(Clone, Copy)]
pub enum Service {
    Tcp,
    Http1,
    Http2,
    FastCgi,
    Dns,
    Ntp,
    Udp,
}

impl Service {
    pub const ALL: [Self; 7] =
        [Self::Tcp, Self::Http1, Self::Http2, Self::FastCgi, Self::Dns, Self::Ntp, Self::Udp];

    pub fn at(self, first: SocketAddr) -> SocketAddr {
        (first.ip(), first.port() + self as u16).into()
    }
}

static IDENTITY: OnceLock<(String, File)> = OnceLock::new();

pub fn serve(role: &str) -> ! {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [name, first, journal] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("{role}")
    };
    let (first, journal) = (first.parse().unwrap(), File::options().append(true).open(journal));
    IDENTITY.set((name.to_owned(), journal.unwrap())).unwrap();

    let _servers = (
        TcpUpstream::scripted_at(Service::Tcp.at(first), |stream| {
            run_transfers(&mut BufReader::new(&stream))
        }),
        TcpUpstream::scripted_at(Service::Http1.at(first), |stream| http1(&stream)),
        http2::Upstream::at(Service::Http2.at(first), http2::Settings::default(), http2),
        TcpUpstream::scripted_at(Service::FastCgi.at(first), |stream| fastcgi::serve(&stream)),
        TcpUpstream::scripted_at(Service::Dns.at(first), |mut stream| {
            loop {
                let query = dns::read_frame(&stream)?;
                stream.write_all(&dns::framed(&dns::answer(&query, "soak")))?;
            }
        }),
        UdpUpstream::scripted_at(Service::Dns.at(first), |query| {
            query.reply(&dns::answer(&query.payload, "soak"))
        }),
        UdpUpstream::scripted_at(Service::Ntp.at(first), |poll| {
            poll.reply(&ntp::Clock::good("soak").reply(&poll.payload))
        }),
        UdpUpstream::scripted_at(Service::Udp.at(first), |datagram| {
            datagram.reply(&datagram.payload)
        }),
    );
    println!("ready");
    loop {
        std::thread::park();
    }
}

fn name() -> &'static str {
    &IDENTITY.get().unwrap().0
}

fn write_to_journal(line: &str) {
    (&IDENTITY.get().unwrap().1).write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn check(transfer: Transfer, body: &[u8]) {
    assert!(body == transfer.request(), "wrong bytes in the request {transfer}");
}

/// Sends the upstream's name, and then serves transfers, each a line and a body. After the client's
/// EOF it sends `goodbye`.
fn run_transfers(reader: &mut BufReader<&TcpStream>) -> io::Result<()> {
    let mut stream = *reader.get_ref();
    stream.write_all(format!("{}\n", name()).as_bytes())?;
    loop {
        let mut line = String::new();
        reader.read_line(&mut line)?;
        let Some(line) = line.strip_suffix('\n') else { return stream.write_all(b"goodbye") };
        let transfer: Transfer = line.parse().unwrap();
        let mut body = vec![0; transfer.up];
        reader.read_exact(&mut body)?;
        check(transfer, &body);
        stream.write_all(&[format!("{transfer}\n").as_bytes(), transfer.response()].concat())?;
    }
}

fn accept(method: &str, target: &str, body: &[u8]) -> Transfer {
    let transfer: Transfer = target.rsplit('/').next().unwrap().parse().unwrap();
    check(transfer, body);
    if method == "POST" {
        write_to_journal(&transfer.id.to_string());
    }
    transfer
}

fn http1(mut stream: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let request = Message::read(&mut reader)?;
        if request.second_word() == "/healthz" {
            return stream.write_all(&response(200, ""));
        }
        if request.header("upgrade").is_some() {
            stream.write_all(
                b"HTTP/1.1 101 Go on\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
            )?;
            return run_transfers(&mut reader);
        }
        let method = request.first_line.split(' ').next().unwrap();
        let transfer = accept(method, request.second_word(), &request.body);
        stream.write_all(&http1_response(&request, transfer))?;
    }
}

fn http1_response(request: &Message, transfer: Transfer) -> Vec<u8> {
    let client = request.header("x-forwarded-for").unwrap();
    let mut headers = receipt(transfer, client);
    match request.second_word().split('/').nth(1).unwrap() {
        "buffered" => assert_eq!(request.header("transfer-encoding"), None, "it was not buffered"),
        "sticky" if request.header("cookie").is_none() => {
            headers = format!("{headers}set-cookie: sid={}\r\n", transfer.id);
        }
        "cache" => {
            let tag = format!("\"{transfer}\"");
            headers = format!("{headers}cache-control: max-age=3\r\netag: {tag}\r\n");
            if request.header("if-none-match") == Some(&tag) {
                return format!("HTTP/1.1 304 Not Modified\r\n{headers}\r\n").into();
            }
        }
        _ => {}
    }
    let head = format!("HTTP/1.1 200 OK\r\n{headers}");
    with_body(&head, transfer.response(), transfer.id.is_multiple_of(3))
}

/// Returns the header lines that tell the client whose request was answered, and by which upstream.
fn receipt(transfer: Transfer, client: &str) -> String {
    let name = name();
    format!("x-receipt: {transfer} {client}\r\nx-upstream: {name}\r\ncontent-type: text/plain\r\n")
}

/// Completes `head` with `Content-Length` or `Transfer-Encoding`, and appends `body` in that
/// framing.
pub fn with_body(head: &str, body: &[u8], in_chunks: bool) -> Vec<u8> {
    if !in_chunks || body.is_empty() {
        return [format!("{head}content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat();
    }
    let mut message = format!("{head}transfer-encoding: chunked\r\n\r\n").into_bytes();
    for chunk in body.chunks(1 + body.len() / 3).chain([&[][..]]) {
        message.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    message
}

async fn http2(
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let http2::Whole { head, body, .. } = http2::Whole::read(request.into_parts()).await?;
    if head.uri.path() == "/healthz" {
        return http2::answer(&mut reply, "");
    }
    let transfer = accept(head.method.as_str(), head.uri.path(), &body);
    let receipt = format!("{transfer} {}", head.headers["x-forwarded-for"].to_str().unwrap());
    let response = Response::builder().header("x-receipt", receipt).header("x-upstream", name());
    let mut stream = reply.send_response(response.body(()).unwrap(), transfer.down == 0)?;
    if transfer.down == 0 { Ok(()) } else { stream.send_data(transfer.response().into(), true) }
}
