//! The signals that the process answers.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// TERM, INT and QUIT.
pub struct Stop([Signal; 3]);

impl Stop {
    pub fn install() -> io::Result<Self> {
        // USR1 asks for log files to be reopened. The log goes to stderr, so there is nothing to
        // do, but the handler stays installed: a log rotator must not kill the process.
        drop(signal(SignalKind::user_defined1())?);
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
