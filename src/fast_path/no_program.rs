//! Stands in for `program.rs` in a build without the feature `fast-path`. Loading always fails.

use std::{io, os::fd::OwnedFd};

use super::layout::Event;
use crate::config::InterfaceName;

pub enum Program {}

pub enum EventRing {}

impl Program {
    pub fn load() -> io::Result<Self> {
        Err(io::Error::other("this build lacks the Cargo feature `fast-path`"))
    }

    pub fn attach(&mut self, _: &InterfaceName) -> io::Result<()> {
        match *self {}
    }

    pub fn take_map(&mut self, _: &str) -> io::Result<OwnedFd> {
        match *self {}
    }

    pub fn take_ring(&mut self) -> io::Result<(EventRing, OwnedFd)> {
        match *self {}
    }
}

impl EventRing {
    pub fn pop(&mut self) -> Option<Event> {
        match *self {}
    }
}
