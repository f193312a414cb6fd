//! Limits the lines of the error log, and counts those that it suppresses. It is given the time and
//! does no I/O.
//!
//! Each listener, upstream and kind of error has its own limit, so one failing pool cannot hide
//! another. Where the error is a client's, each client has a share of the limit, so a noisy client
//! cannot hide a password guesser from fail2ban.

use std::{
    collections::HashMap,
    hash::Hash,
    net::IpAddr,
    time::{Duration, Instant},
};

/// The open windows by key. `T` is what the caller needs to report a window's count.
pub struct Throttle<K, T> {
    windows: HashMap<K, Window<T>>,
    /// The window for all the keys that do not fit into `windows`.
    overflow: Option<Window<T>>,
}

/// The lines of one key in one period of [`WINDOW`].
struct Window<T> {
    end: Instant,
    /// The client of each line that was written.
    written: Vec<Option<IpAddr>>,
    suppressed: u64,
    description: T,
}

impl<K: Eq + Hash, T> Throttle<K, T> {
    pub fn new() -> Self {
        Self { windows: HashMap::new(), overflow: None }
    }

    /// Returns whether a line may be written, and counts it otherwise. `client` is `None` unless the
    /// error is a client's.
    pub fn admit(
        &mut self,
        key: K,
        client: Option<IpAddr>,
        now: Instant,
        describe: impl FnOnce() -> T,
    ) -> bool {
        let open = || Window {
            end: now + WINDOW,
            written: Vec::new(),
            suppressed: 0,
            description: describe(),
        };
        let window = if self.windows.len() < MAX_KEYS || self.windows.contains_key(&key) {
            self.windows.entry(key).or_insert_with(open)
        } else {
            self.overflow.get_or_insert_with(open)
        };
        let has_room = window.written.len() < MAX_LINES_OF_ALL_CLIENTS
            && window.written.iter().filter(|&&other| other == client).count()
                < MAX_LINES_PER_CLIENT_OR_UPSTREAM;
        if has_room {
            window.written.push(client);
        } else {
            window.suppressed += 1;
        }
        has_room
    }

    /// Closes the windows that have ended by `now`. Returns those that have suppressed lines, each
    /// with its count.
    pub fn close_windows(&mut self, now: Instant) -> Vec<(T, u64)> {
        let ended =
            self.windows.extract_if(|_, window| window.end <= now).map(|(_, window)| window);
        let ended = ended.chain(self.overflow.take_if(|window| window.end <= now));
        let with_count = ended.filter(|window| window.suppressed > 0);
        with_count.map(|window| (window.description, window.suppressed)).collect()
    }
}

pub const WINDOW: Duration = Duration::from_secs(10);

/// The lines for one upstream or one client in a window. It is twice the number of failures after
/// which fail2ban bans a client by default.
const MAX_LINES_PER_CLIENT_OR_UPSTREAM: usize = 10;

/// The lines for all clients together in a window. It bounds what forged addresses can write.
const MAX_LINES_OF_ALL_CLIENTS: usize = 100;

/// Bounds the table when clients choose the upstream, as they can in a pool with `address`.
const MAX_KEYS: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(
        throttle: &mut Throttle<u32, u32>,
        key: u32,
        client: Option<u8>,
        now: Instant,
    ) -> usize {
        let client = client.map(|last| IpAddr::from([192, 0, 2, last]));
        (0..25).filter(|_| throttle.admit(key, client, now, || key)).count()
    }

    #[test]
    fn each_key_has_its_own_limit_and_its_own_count() {
        let (mut throttle, start) = (Throttle::new(), Instant::now());
        assert_eq!(admitted(&mut throttle, 1, None, start), 10);
        assert_eq!(admitted(&mut throttle, 2, None, start + WINDOW / 2), 10);
        assert_eq!(throttle.close_windows(start + WINDOW / 2), []);
        assert_eq!(throttle.close_windows(start + WINDOW), [(1, 15)]);
        assert_eq!(admitted(&mut throttle, 1, None, start + WINDOW), 10);
        assert_eq!(admitted(&mut throttle, 2, None, start + WINDOW), 0);
        assert_eq!(throttle.close_windows(start + WINDOW * 3 / 2), [(2, 40)]);
    }

    #[test]
    fn a_noisy_client_leaves_room_for_others_up_to_a_limit_for_all() {
        let (mut throttle, now) = (Throttle::new(), Instant::now());
        let lines: Vec<_> =
            (0..12).map(|last| admitted(&mut throttle, 1, Some(last), now)).collect();
        assert_eq!(lines, [10, 10, 10, 10, 10, 10, 10, 10, 10, 10, 0, 0]);
        assert_eq!(throttle.close_windows(now + WINDOW), [(1, 200)]);
    }

    #[test]
    fn keys_beyond_the_table_share_one_limit_and_are_still_counted() {
        let (mut throttle, now) = (Throttle::new(), Instant::now());
        let written = (0..5000).filter(|&key| throttle.admit(key, None, now, || key)).count();
        assert_eq!(written, MAX_KEYS + MAX_LINES_PER_CLIENT_OR_UPSTREAM);
        assert_eq!(throttle.close_windows(now + WINDOW), [(1024, 5000 - written as u64)]);
    }
}
