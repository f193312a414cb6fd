//! The signals that the process answers. Once asked for, none of them kills it any more.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// TERM, INT and QUIT.
pub struct Stop([Signal; 3]);

impl Stop {
    pub fn install() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::quit())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt, quit] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = quit.recv() => {}
        }
    }
}

pub fn hang_up() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

pub fn reopen() -> io::Result<Signal> {
    signal(SignalKind::user_defined1())
}

/// A log that outgrows `ulimit -f` then only fails to be written, like one on a full disk.
pub fn survive_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop)
}
