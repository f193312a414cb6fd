//! The last descriptors are not for new clients. Health checks, reloads and the admin listener need
//! some, and so do the clients that are in already, to reach an upstream.
//!
//! The kernel gives out the lowest number that is free, so a new descriptor tells how many are in use.

use std::{
    cell::Cell,
    os::fd::{AsFd, AsRawFd},
};

use rustix::process::{Resource, getrlimit};

/// The number at which it begins.
#[derive(Clone)]
pub struct Reserve(Cell<u64>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Ample,
    /// If every client that is in had yet to dial its upstream, that would reach the reserve.
    Tight,
    None,
}

impl Reserve {
    pub fn new() -> Self {
        Self(Cell::new(start()))
    }

    /// By a descriptor that has just been opened. This makes no system call.
    pub fn room_after(&self, newest: impl AsFd) -> Room {
        match u64::from(newest.as_fd().as_raw_fd().cast_unsigned()) + 1 {
            next if next >= self.0.get() => Room::None,
            next if next >= self.0.get() / 2 => Room::Tight,
            _ => Room::Ample,
        }
    }

    /// Asks the kernel, by copying `any` descriptor. The limit may have been raised meanwhile.
    pub fn is_reached(&self, any: impl AsFd) -> bool {
        self.0.set(start());
        any.as_fd().try_clone_to_owned().map_or(true, |copy| self.room_after(copy) == Room::None)
    }
}

fn start() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit - (limit / 8).min(MOST)
}

/// Checks and scrapes are brief, so a few dozen go a long way.
const MOST: u64 = 64;
