//! Turns host names into addresses, and keeps them fresh. It runs on the control thread.
//!
//! The C library does the looking up, so `/etc/hosts` and search domains work as they do for other
//! programs. A name that stops resolving keeps its last addresses.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    net::{SocketAddr, ToSocketAddrs},
    rc::Rc,
    time::Duration,
};

use tokio::sync::{Notify, Semaphore};

use crate::{
    config::{HostName, UpstreamAddress},
    runtime::Task,
};

pub struct Resolver {
    names: HashMap<HostName, (Rc<RefCell<Answer>>, Task)>,
    shared: Rc<Shared>,
}

struct Shared {
    changed: Notify,
    lookups: Semaphore,
}

#[derive(Clone, PartialEq)]
enum Answer {
    Awaited,
    Failed(String),
    /// With port 0. They are not bare IP addresses, which would lose an IPv6 scope.
    Found(Vec<SocketAddr>),
}

impl Default for Resolver {
    fn default() -> Self {
        let shared = Shared { changed: Notify::new(), lookups: Semaphore::new(CONCURRENT_LOOKUPS) };
        Self { names: HashMap::new(), shared: Rc::new(shared) }
    }
}

impl Resolver {
    /// Starts following `names`, and waits a little for the first answers, so that new upstreams
    /// are usually there when their config takes effect. A slow name stops nothing.
    pub async fn follow(&mut self, names: &HashSet<HostName>) {
        let mut awaited = Vec::new();
        for name in names {
            self.names.entry(name.clone()).or_insert_with(|| {
                let answer = Rc::new(RefCell::new(Answer::Awaited));
                awaited.push(answer.clone());
                (answer.clone(), Task::spawn(refresh(name.clone(), answer, self.shared.clone())))
            });
        }
        let all_answered = async {
            for answer in awaited {
                while *answer.borrow() == Answer::Awaited {
                    self.changed().await;
                }
            }
        };
        let _ = tokio::time::timeout(FIRST_ANSWER, all_answered).await;
        // The wait may have used up word of a change to an older name.
        self.shared.changed.notify_one();
    }

    pub fn forget_all_but(&mut self, names: &HashSet<HostName>) {
        self.names.retain(|name, _| names.contains(name));
    }

    /// Returns when an answer may have changed.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    /// The addresses that `upstream` stands for now, or why there are none.
    pub fn addresses(&self, upstream: &UpstreamAddress) -> Result<Vec<SocketAddr>, String> {
        let (name, port) = match upstream {
            UpstreamAddress::Ip(address) => return Ok(vec![*address]),
            UpstreamAddress::Host(name, port) => (name, *port),
        };
        match self.names.get(name).map_or(Answer::Awaited, |(answer, _)| answer.borrow().clone()) {
            Answer::Awaited => Err("the name is still being looked up".to_owned()),
            Answer::Failed(cause) => Err(format!("the name does not resolve: {cause}")),
            Answer::Found(mut addresses) => {
                for address in &mut addresses {
                    address.set_port(port);
                }
                Ok(addresses)
            }
        }
    }
}

async fn refresh(name: HostName, answer: Rc<RefCell<Answer>>, shared: Rc<Shared>) {
    loop {
        let permit = shared.lookups.acquire().await;
        let new = look_up(name.clone()).await;
        drop(permit);

        let pause = if matches!(new, Answer::Found(_)) { REFRESH } else { RETRY };
        let keep_old = matches!((&*answer.borrow(), &new), (Answer::Found(_), Answer::Failed(_)));
        if !keep_old && *answer.borrow() != new {
            if let Answer::Failed(cause) = &new {
                tracing::warn!(name = name.as_str(), cause, "name does not resolve");
            }
            answer.replace(new);
            shared.changed.notify_one();
        }
        tokio::time::sleep(pause).await;
    }
}

async fn look_up(name: HostName) -> Answer {
    let lookup = tokio::task::spawn_blocking(move || (name.as_str(), 0).to_socket_addrs());
    match lookup.await.map_err(std::io::Error::other).flatten() {
        Ok(addresses) => {
            // Sorted, so that a server which rotates its answer causes no change.
            let mut addresses: Vec<_> = addresses.collect();
            addresses.sort_unstable();
            Answer::Found(addresses)
        }
        Err(error) => Answer::Failed(error.to_string()),
    }
}

/// The C library does not tell a record's TTL.
const REFRESH: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_secs(2);

const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// Each one blocks a thread.
const CONCURRENT_LOOKUPS: usize = 8;
