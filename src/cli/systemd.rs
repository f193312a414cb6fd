//! systemd's socket activation and readiness notification. Without systemd, these do nothing.

use std::io;

use listenfd::ListenFd;
use sd_notify::NotifyState;
use socket2::Socket;

use crate::net::inherited::Inherited;

/// Takes the sockets that were passed in `LISTEN_FDS`, and removes that variable.
pub fn sockets() -> io::Result<Inherited> {
    let mut passed = ListenFd::from_env();
    let mut inherited = Inherited::default();
    for index in 0..passed.len() {
        let added = match take_socket(&mut passed, index) {
            Some(socket) => inherited.add(socket),
            None => Err(io::Error::other("it is not a TCP, UDP or Unix stream socket")),
        };
        if let Err(error) = added {
            let descriptor = FIRST_DESCRIPTOR + index;
            let message = format!("cannot use descriptor {descriptor} from LISTEN_FDS: {error}");
            return Err(io::Error::other(message));
        }
    }
    Ok(inherited)
}

/// Returns the socket at `index`, or `None` if it is not of a type that a listener can use.
fn take_socket(passed: &mut ListenFd, index: usize) -> Option<Socket> {
    if let Ok(socket) = passed.take_tcp_listener(index) {
        return socket.map(Socket::from);
    }
    if let Ok(socket) = passed.take_udp_socket(index) {
        return socket.map(Socket::from);
    }
    passed.take_unix_listener(index).ok()?.map(Socket::from)
}

pub fn notify_ready() {
    notify(NotifyState::Ready);
}

/// Makes another process the service's main process. systemd accepts this only from the current
/// one.
pub fn notify_main_pid(pid: u32) {
    notify(NotifyState::MainPid(pid));
}

pub fn notify_stopping() {
    notify(NotifyState::Stopping);
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd at NOTIFY_SOCKET: {error}");
    }
}

/// systemd passes its sockets right after stdin, stdout and stderr.
const FIRST_DESCRIPTOR: usize = 3;
