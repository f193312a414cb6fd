//! The upstream's FastCGI application.

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Write},
    net::TcpStream,
};

use super::{accept, receipt};

const BEGIN_REQUEST: u8 = 1;
const END_REQUEST: u8 = 3;
const PARAMS: u8 = 4;
const STDIN: u8 = 5;
const STDOUT: u8 = 6;
const KEEP_CONN: u8 = 1;

pub fn serve(mut stream: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let contents = read_request(&mut reader)?;
        let output = respond(&parse_params(&contents[&PARAMS]), &contents[&STDIN]);
        let pieces = output.chunks(30_000).chain([&[][..]]);
        let mut records: Vec<_> = pieces.map(|piece| record(STDOUT, piece)).collect();
        records.push(record(END_REQUEST, &[0; 8]));
        stream.write_all(&records.concat())?;
        if contents[&BEGIN_REQUEST][2] & KEEP_CONN == 0 {
            return Ok(());
        }
    }
}

/// Returns a CGI response. Half of them state no length, so that only the records mark their end.
fn respond(params: &HashMap<String, String>, body: &[u8]) -> Vec<u8> {
    if params["REQUEST_URI"] == "/healthz" {
        return b"Status: 200 OK\r\n\r\n".into();
    }
    let transfer = accept(&params["REQUEST_METHOD"], &params["REQUEST_URI"], body);
    let mut head = receipt(transfer, &params["REMOTE_ADDR"]);
    if transfer.id.is_multiple_of(2) {
        head = format!("{head}content-length: {}\r\n", transfer.down);
    }
    [head.as_bytes(), b"\r\n", transfer.response()].concat()
}

/// Reads the records of one request, and returns the content of each type.
fn read_request(reader: &mut impl Read) -> io::Result<HashMap<u8, Vec<u8>>> {
    let mut contents = HashMap::<u8, Vec<u8>>::new();
    loop {
        let mut header = [0; 8];
        reader.read_exact(&mut header)?;
        let [_, kind, _, _, high, low, padding, _] = header;
        let length = usize::from(u16::from_be_bytes([high, low]));
        let mut padded = vec![0; length + usize::from(padding)];
        reader.read_exact(&mut padded)?;
        contents.entry(kind).or_default().extend_from_slice(&padded[..length]);
        if kind == STDIN && length == 0 {
            return Ok(contents);
        }
    }
}

fn parse_params(mut pairs: &[u8]) -> HashMap<String, String> {
    let mut params = HashMap::new();
    while !pairs.is_empty() {
        let lengths = [(); 2].map(|()| {
            let size = if pairs[0] < 128 { 1 } else { 4 };
            let bytes = pairs.split_off(..size).unwrap();
            bytes.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)) & 0x7fff_ffff
        });
        let [name, value] = lengths
            .map(|length| str::from_utf8(pairs.split_off(..length).unwrap()).unwrap().to_owned());
        params.insert(name, value);
    }
    params
}

fn record(kind: u8, content: &[u8]) -> Vec<u8> {
    let [high, low] = u16::try_from(content.len()).unwrap().to_be_bytes();
    [&[1, kind, 0, 1, high, low, 0, 0], content].concat()
}
