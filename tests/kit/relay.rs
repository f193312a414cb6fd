//! A UDP relay on loopback that loses the datagrams that a test chooses.

use std::{
    collections::HashMap,
    net::{SocketAddr, UdpSocket},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use socket2::SockRef;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// Relays until it is dropped. Each client gets a source port of its own.
pub struct Relay {
    pub address: SocketAddr,
    filter: Arc<Mutex<Filter>>,
}

struct Filter {
    loses: Box<dyn FnMut(Direction) -> bool + Send>,
    lost: usize,
}

impl Relay {
    pub fn new(server: SocketAddr, loses: impl FnMut(Direction) -> bool + Send + 'static) -> Self {
        let front = bind();
        let address = front.local_addr().unwrap();
        let filter = Arc::new(Mutex::new(Filter { loses: Box::new(loses), lost: 0 }));
        let weak = Arc::downgrade(&filter);
        let mut backs = HashMap::new();
        spawn(front.clone(), Direction::ToServer, weak.clone(), move |payload, client| {
            let back = backs.entry(client).or_insert_with(|| {
                let back = bind();
                let front = front.clone();
                spawn(back.clone(), Direction::ToClient, weak.clone(), move |payload, _| {
                    let _ = front.send_to(payload, client);
                });
                back
            });
            let _ = back.send_to(payload, server);
        });
        Self { address, filter }
    }

    /// Loses this many of a hundred datagrams in each direction, by a seeded generator.
    pub fn lossy(server: SocketAddr, percent: u8) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        Self::new(server, move |_| random.u8(..100) < percent)
    }

    /// Loses all datagrams in `direction` while the flag that it returns is set.
    pub fn switched(server: SocketAddr, direction: Direction) -> (Self, Arc<AtomicBool>) {
        let is_losing = Arc::new(AtomicBool::new(false));
        let flag = is_losing.clone();
        (Self::new(server, move |to| to == direction && is_losing.load(SeqCst)), flag)
    }

    pub fn lost(&self) -> usize {
        self.filter.lock().unwrap().lost
    }
}

fn bind() -> Arc<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
    Arc::new(socket)
}

/// Starts a thread that calls `forward` with each datagram that `filter` lets through.
fn spawn(
    socket: Arc<UdpSocket>,
    direction: Direction,
    filter: Weak<Mutex<Filter>>,
    mut forward: impl FnMut(&[u8], SocketAddr) + Send + 'static,
) {
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        loop {
            let received = socket.recv_from(&mut buffer);
            let Some(filter) = filter.upgrade() else { return };
            let Ok((length, sender)) = received else { continue };
            let mut filter = filter.lock().unwrap();
            if (filter.loses)(direction) {
                filter.lost += 1;
            } else {
                forward(&buffer[..length], sender);
            }
        }
    });
}
