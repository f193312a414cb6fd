//! Mock TCP upstreams, and helpers for TCP clients.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, Type};

use super::{PATIENCE, free_address};

/// A mock TCP upstream. It stops listening when it is dropped.
pub struct TcpUpstream {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
}

impl TcpUpstream {
    /// Runs `script` on a thread of its own for each connection, health checks included.
    pub fn scripted(script: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self::scripted_at(free_address(), script)
    }

    pub fn scripted_at(
        address: SocketAddr,
        script: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = Arc::new(TcpListener::bind(address).unwrap());
        SockRef::from(&*listener).listen(4096).unwrap();
        let (accepting, script) = (listener.clone(), Arc::new(script));
        std::thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let script = script.clone();
                std::thread::spawn(move || stream.set_nodelay(true).and_then(|()| script(stream)));
            }
        });
        Self { address, listener }
    }

    /// Starts an upstream that sends a line with `name`, and then echoes.
    pub fn named(name: &'static str) -> Self {
        Self::named_at(free_address(), name)
    }

    pub fn named_at(address: SocketAddr, name: &'static str) -> Self {
        Self::scripted_at(address, move |mut stream| {
            stream.write_all(format!("{name}\n").as_bytes())?;
            io::copy(&mut &stream, &mut &stream).map(drop)
        })
    }
}

impl Drop for TcpUpstream {
    fn drop(&mut self) {
        SockRef::from(&*self.listener).shutdown(Shutdown::Both).unwrap();
    }
}

/// An address at which `connect` hangs: its accept queue is full, so the kernel drops SYNs.
pub struct BlackHole {
    pub address: SocketAddr,
    _held: (Socket, Vec<TcpStream>),
}

impl BlackHole {
    pub fn new() -> Self {
        let (address, socket) =
            (free_address(), Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
        socket.bind(&address.into()).and_then(|()| socket.listen(0)).unwrap();
        let fillers = (0..8)
            .map_while(|_| TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok());
        Self { address, _held: (socket, fillers.collect()) }
    }
}

/// Connects from `source`, which is another address in 127.0.0.0/8.
#[track_caller]
pub fn connect_from(source: [u8; 4], address: SocketAddr) -> TcpStream {
    connect_between(SocketAddr::from((source, 0)), address)
}

#[track_caller]
pub fn connect_between(source: SocketAddr, address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&source.into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

#[track_caller]
pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn is_refused(address: SocketAddr) -> bool {
    TcpStream::connect(address).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Reads one line without buffering, and returns it without the newline.
#[track_caller]
#[expect(clippy::unbuffered_bytes, reason = "a buffer would read past the end of the line")]
pub fn read_line(stream: &TcpStream) -> String {
    let bytes = stream.bytes().map(Result::unwrap).take_while(|&byte| byte != b'\n');
    String::from_utf8(bytes.collect()).unwrap()
}

/// Opens a connection, and returns the name of the [`TcpUpstream::named`] that it reaches.
#[track_caller]
pub fn greeting(address: SocketAddr) -> String {
    read_line(&connect(address))
}
