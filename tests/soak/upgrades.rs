//! Upgrades the balancer in place, and knows which of its processes is serving.

use std::{mem, sync::Mutex};

use rustix::process::Signal;

use crate::kit::*;

/// Unlike [`Upgradable`], this lets other threads use the balancer during an upgrade.
pub struct Upgrader<'a> {
    pub balancer: &'a Balancer,
    serving: Mutex<Descendant>,
}

impl<'a> Upgrader<'a> {
    pub fn new(balancer: &'a Balancer) -> Self {
        Self { balancer, serving: Mutex::new(Descendant::new(balancer.process.id())) }
    }

    /// Returns the ID of the process that is serving.
    pub fn pid(&self) -> u32 {
        self.serving.lock().unwrap().pid
    }

    /// Sends USR2, waits until the new process serves, and returns the old one.
    pub fn upgrade(&self) -> Descendant {
        const STARTED: &str = "started the new process pid=";
        let before = self.count();
        self.serving.lock().unwrap().signal(Signal::USR2);
        until("the new process has started", || self.balancer.times_logged(STARTED) > before);
        let log = self.balancer.process.stderr();
        let pid = log.rsplit(STARTED).next().unwrap().lines().next().unwrap();
        let new = Descendant::new(pid.parse().unwrap());
        until("the new process is serving", || self.count() > before);
        mem::replace(&mut self.serving.lock().unwrap(), new)
    }

    /// Returns the number of upgrades that have succeeded.
    pub fn count(&self) -> usize {
        self.balancer.times_logged("the new process is serving")
    }
}
