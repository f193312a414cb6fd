//! `check = "tcp"`: connects, and then runs the `steps`, or `send` and `expect` as the only step.

use std::fmt;

use memchr::memmem::Finder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{CheckError, Excerpt, HealthCheck, MAX_REPLY, MISMATCH, no_answer, unhealthy};
use crate::{config::Payload, net::channel::Channel};

/// Applies the check's timeout itself, so that the reason can show what had arrived by then.
pub async fn check(health_check: &HealthCheck) -> Result<(), CheckError> {
    let timeout = health_check.settings.timeout();
    let mut progress = Progress::default();
    match tokio::time::timeout(timeout, progress.run(health_check)).await {
        Ok(outcome) => outcome,
        Err(_) if progress.unmatched.is_empty() => Err(progress.failure(no_answer(timeout))),
        Err(_) => {
            let timeout = humantime::format_duration(timeout);
            Err(progress.failure(format_args!("{MISMATCH} after {timeout}")))
        }
    }
}

/// How far one check has got.
#[derive(Default)]
struct Progress {
    /// The number of the current step, counted from 1. It is `None` for a check without `steps`.
    step: Option<usize>,
    /// What the upstream has sent since the end of the last match.
    unmatched: Vec<u8>,
}

impl Progress {
    async fn run(&mut self, health_check: &HealthCheck) -> Result<(), CheckError> {
        let settings = &health_check.settings;
        let mut channel = health_check.connect(None).await?;
        self.run_step(&mut channel, settings.send.as_ref(), settings.expect.as_ref()).await?;
        for (index, step) in settings.steps.iter().flatten().enumerate() {
            self.step = Some(index + 1);
            self.run_step(&mut channel, step.send.as_ref(), step.expect.as_ref()).await?;
        }
        // Servers log an error if TLS ends without a `close_notify`. The check has passed either
        // way.
        let _ = channel.shutdown().await;
        Ok(())
    }

    async fn run_step(
        &mut self,
        channel: &mut Channel,
        send: Option<&Payload>,
        expect: Option<&Payload>,
    ) -> Result<(), CheckError> {
        if let Some(Payload(bytes)) = send {
            channel.write_all(bytes).await.map_err(|error| self.failure(error))?;
            channel.flush().await.map_err(|error| self.failure(error))?;
        }
        match expect {
            Some(Payload(bytes)) => self.read_through(channel, bytes).await,
            None => Ok(()),
        }
    }

    /// Reads until `expected` has arrived, and keeps only the bytes that follow it.
    async fn read_through(
        &mut self,
        channel: &mut Channel,
        expected: &[u8],
    ) -> Result<(), CheckError> {
        let finder = Finder::new(expected);
        // No match starts before this offset, so a reply that trickles in is not searched again.
        let mut searched = 0;
        loop {
            if let Some(offset) = finder.find(&self.unmatched[searched..]) {
                self.unmatched.drain(..searched + offset + expected.len());
                return Ok(());
            }
            searched = self.unmatched.len().saturating_sub(expected.len());
            let room = MAX_REPLY.saturating_sub(self.unmatched.len());
            self.unmatched.reserve(room.min(READ_SIZE));
            match channel.take(room as u64).read_buf(&mut self.unmatched).await {
                Ok(0) if self.unmatched.is_empty() => {
                    return Err(self.failure("the connection was closed without a reply"));
                }
                Ok(0) => return Err(self.failure(MISMATCH)),
                Ok(_) => {}
                Err(error) => return Err(self.failure(error)),
            }
        }
    }

    /// Returns the error for `cause`, with the step and what the upstream has sent.
    fn failure(&self, cause: impl fmt::Display) -> CheckError {
        let step = self.step.map(|number| format!("step {number}: ")).unwrap_or_default();
        if self.unmatched.is_empty() {
            unhealthy(format_args!("{step}{cause}"))
        } else {
            unhealthy(format_args!("{step}{cause}; got {}", Excerpt(&self.unmatched)))
        }
    }
}

/// The free buffer space for each read. A typical greeting or status line fits in one.
const READ_SIZE: usize = 4096;
