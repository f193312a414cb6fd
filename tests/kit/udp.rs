//! Mock UDP upstreams, and a UDP client.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::JoinHandle,
    time::Duration,
};

use socket2::SockRef;

use super::{PATIENCE, free_address};

/// A mock UDP upstream. It closes its port when it is dropped.
pub struct UdpUpstream {
    pub address: SocketAddr,
    stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// One datagram that an upstream has received. It may be answered later, from any thread.
#[derive(Clone)]
pub struct Request {
    pub payload: Vec<u8>,
    pub from: SocketAddr,
    socket: Arc<UdpSocket>,
}

impl Request {
    pub fn reply(&self, payload: &[u8]) {
        self.socket.send_to(payload, self.from).unwrap();
    }
}

impl UdpUpstream {
    pub fn scripted(script: impl FnMut(Request) + Send + 'static) -> Self {
        Self::scripted_at(free_address(), script)
    }

    pub fn scripted_at(
        address: SocketAddr,
        mut script: impl FnMut(Request) + Send + 'static,
    ) -> Self {
        let socket = Arc::new(UdpSocket::bind(address).unwrap());
        SockRef::from(&*socket).set_recv_buffer_size(4 << 20).unwrap();
        let stopped = Arc::new(AtomicBool::new(false));
        let stop = stopped.clone();
        let thread = std::thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while let Ok((length, from)) = socket.recv_from(&mut buffer)
                && !stop.load(Ordering::SeqCst)
            {
                script(Request {
                    payload: buffer[..length].to_vec(),
                    from,
                    socket: socket.clone(),
                });
            }
        });
        Self { address, stopped, thread: Some(thread) }
    }

    /// Starts an upstream that never replies, and passes every datagram to the returned receiver.
    pub fn holding() -> (Self, mpsc::Receiver<Request>) {
        let (hold, held) = mpsc::channel();
        (Self::scripted(move |request| drop(hold.send(request))), held)
    }

    pub fn echo() -> Self {
        Self::scripted(|request| request.reply(&request.payload))
    }

    /// Starts an upstream that replies with `name`.
    pub fn named(name: &'static str) -> Self {
        Self::scripted(move |request| request.reply(name.as_bytes()))
    }

    /// Starts an upstream that replies with the datagram's source address, which identifies the
    /// flow.
    pub fn mirror() -> Self {
        Self::scripted(|request| request.reply(request.from.to_string().as_bytes()))
    }
}

impl Drop for UdpUpstream {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        let thread = self.thread.take().unwrap();
        // The datagram that wakes the thread is dropped if the socket's buffer is full, so keep
        // sending.
        super::until("the upstream stops", || {
            UdpClient::to(self.address).send(b"");
            thread.is_finished()
        });
    }
}

/// A UDP client. Its socket is not connected, so it also sees replies that come from the wrong
/// address.
pub struct UdpClient {
    pub socket: UdpSocket,
    pub target: SocketAddr,
}

impl UdpClient {
    pub fn to(target: SocketAddr) -> Self {
        let source = match target.ip() {
            IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self::between(source, target)
    }

    pub fn between(source: IpAddr, target: SocketAddr) -> Self {
        let socket = UdpSocket::bind((source, 0)).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
        Self { socket, target }
    }

    pub fn send(&self, payload: &[u8]) {
        self.socket.send_to(payload, self.target).unwrap();
    }

    pub fn receive_within(&self, time: Duration) -> Option<(Vec<u8>, SocketAddr)> {
        let mut buffer = vec![0; 65_536];
        self.socket.set_read_timeout(Some(time)).unwrap();
        let (length, from) = self.socket.recv_from(&mut buffer).ok()?;
        buffer.truncate(length);
        Some((buffer, from))
    }

    /// Receives the next datagram, and asserts that it came from the target.
    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        let (payload, from) = self.receive_within(PATIENCE).expect("no reply");
        assert_eq!(from, self.target, "the reply came from another address");
        payload
    }

    #[track_caller]
    pub fn exchange(&self, payload: &[u8]) -> Vec<u8> {
        self.send(payload);
        self.receive()
    }

    /// Sends a one-byte datagram, and returns the reply as text.
    #[track_caller]
    pub fn ask(&self) -> String {
        String::from_utf8(self.exchange(b"?")).unwrap()
    }
}
