//! Simulates millions of UDP clients with one socket, by sending each datagram from another address
//! that is local to its host.
//!
//! It batches its system calls, so that it uses less CPU than the proxy under test.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use evenkeel::unstable::{self as sys, BATCH_SIZE, LocalIp, Outgoing, RecvBatch, ReturnPath};

pub struct Crowd {
    socket: UdpSocket,
    batch: RecvBatch,
    /// The number of requests sent, which is also the number of the next client.
    sent: u32,
    clients: Clients,
    /// The requests per second. With `None`, they are sent as fast as they are answered.
    pub pace: Option<u32>,
}

/// The clients' addresses, which take turns.
#[derive(Clone, Copy)]
pub struct Clients {
    pub first: Ipv4Addr,
    pub count: u32,
}

/// Builds each client's request, and recognises the reply to it.
#[derive(Clone, Copy)]
pub struct Script {
    pub request: fn(client: u32) -> Vec<u8>,
    pub is_reply_to: fn(reply: &[u8], client: u32) -> bool,
}

impl Script {
    pub const NTP: Self = Self {
        request: |client| super::ntp::request(client.into()),
        is_reply_to: |reply, client| reply.get(24..32) == Some(&u64::from(client).to_be_bytes()),
    };

    pub const DNS: Self = Self {
        request: |client| super::dns::query(7, &format!("{client:08x}.test"), super::dns::A),
        is_reply_to: |reply, client| {
            reply.starts_with(&[0, 7])
                && reply.get(13..21) == Some(format!("{client:08x}").as_bytes())
        },
    };
}

impl Crowd {
    /// Returns a crowd of 16 million clients on loopback.
    pub fn new() -> Self {
        Self::of(Clients { first: Ipv4Addr::new(127, 1, 0, 0), count: 0x00fe_0000 })
    }

    pub fn of(clients: Clients) -> Self {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
        sys::report_local_ip(socket.as_fd(), Ipv4Addr::UNSPECIFIED.into()).unwrap();
        Self { socket, batch: RecvBatch::new(), sent: 0, clients, pace: None }
    }

    /// Sends one request from each new client to `target`, until `most` have been sent or `time`
    /// has passed. Returns the number of clients, or an error unless each got its own reply.
    pub fn run(
        &mut self,
        target: SocketAddr,
        script: Script,
        most: u32,
        time: Duration,
    ) -> Result<u32, String> {
        assert_eq!(target.ip().is_loopback(), self.clients.first.is_loopback());
        let (first, start) = (self.sent, Instant::now());
        let deadline = start + time;
        let mut waiting = 0;
        loop {
            let left = if Instant::now() < deadline { most - (self.sent - first) } else { 0 };
            let due = self.due_after(start.elapsed()).saturating_sub(self.sent - first);
            let count = left.min(due).min(WINDOW - waiting).min(u32::try_from(BATCH_SIZE).unwrap());
            waiting += self.send(target, script, count)?;
            if waiting == 0 && left == 0 {
                return Ok(self.sent - first);
            }
            if (waiting == WINDOW || left == 0)
                && !await_input(&self.socket, Duration::from_secs(5))
            {
                return Err(format!("{waiting} requests got no reply"));
            }
            if due == 0 {
                await_input(&self.socket, PACING_PAUSE);
            }
            self.batch.clear();
            let _ = self.batch.receive(self.socket.as_fd());
            for reply in self.batch.datagrams() {
                let Some(LocalIp { ip: std::net::IpAddr::V4(ip), .. }) = reply.path.local else {
                    unreachable!()
                };
                if !(script.is_reply_to)(reply.payload, ip.to_bits() - self.clients.first.to_bits())
                {
                    return Err(format!("{ip} got another client's reply"));
                }
                waiting = waiting.checked_sub(1).ok_or("a reply came twice")?;
            }
        }
    }

    /// Returns how many requests the pace allows in `time`.
    fn due_after(&self, time: Duration) -> u32 {
        let due = |pace| (time.as_micros() * u128::from(pace) / 1_000_000).try_into().unwrap();
        self.pace.map_or(u32::MAX, due)
    }

    fn send(&mut self, target: SocketAddr, script: Script, count: u32) -> Result<u32, String> {
        let clients = (self.sent..self.sent + count).map(|number| number % self.clients.count);
        let first = self.clients.first.to_bits();
        let requests: Vec<_> = clients
            .map(|client| (Ipv4Addr::from_bits(first + client), (script.request)(client)))
            .collect();
        let path = |ip: Ipv4Addr| {
            Some(ReturnPath { peer: target, local: Some(LocalIp { ip: ip.into(), interface: 0 }) })
        };
        let datagrams: Vec<_> =
            requests.iter().map(|(ip, payload)| Outgoing { path: path(*ip), payload }).collect();
        let sent = if count == 0 {
            0
        } else {
            sys::send_batch(self.socket.as_fd(), &datagrams).map_err(|error| error.to_string())?
        };
        let sent = u32::try_from(sent).unwrap();
        self.sent += sent;
        Ok(sent)
    }
}

/// Starts a thread that answers datagrams in batches, until none has come for a minute. `answer`
/// turns a request into its reply in place.
pub fn answer_quickly(socket: UdpSocket, answer: fn(&mut [u8])) {
    std::thread::spawn(move || {
        let mut batch = RecvBatch::new();
        while await_input(&socket, Duration::from_secs(60)) {
            batch.clear();
            let _ = batch.receive(socket.as_fd());
            let replies = batch.datagrams().map(|datagram| {
                answer(datagram.payload);
                Outgoing { path: Some(datagram.path), payload: datagram.payload }
            });
            let _ = sys::send_batch(socket.as_fd(), &replies.collect::<Vec<_>>());
        }
    });
}

/// Turns an NTP request into its reply, at stratum 2 and at a time that never changes.
pub fn answer_ntp(packet: &mut [u8]) {
    packet.copy_within(40..48, 24);
    packet[32..48].fill(0xe0);
    (packet[0], packet[1]) = (0x24, 2);
}

fn await_input(socket: &UdpSocket, time: Duration) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::try_from(time).unwrap()))
        != Ok(0)
}

/// The most requests in flight. This many fit the kernel's default socket buffers, so a stall loses
/// none.
const WINDOW: u32 = 128;

/// The longest wait of a paced crowd that has nothing to send.
const PACING_PAUSE: Duration = Duration::from_micros(20);
