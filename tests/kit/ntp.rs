//! Builds NTP packets byte by byte, and provides a mock NTP upstream.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use super::{UdpClient, UdpUpstream, free_address};

pub fn request(transmit: u64) -> Vec<u8> {
    [&[0x23][..], &[0; 39], &transmit.to_be_bytes()].concat()
}

/// What a mock server reports about its clock.
#[derive(Clone, Copy)]
pub struct Clock {
    pub leap: u8,
    pub stratum: u8,
    /// The reference ID: the server's name, or a kiss code.
    pub name: [u8; 4],
    pub ahead: Duration,
    /// An error to add to the origin timestamp. A correct server has 0.
    pub origin_error: u64,
}

impl Clock {
    pub fn good(name: &str) -> Self {
        let name = format!("{name:4}").into_bytes().try_into().unwrap();
        Self { leap: 0, stratum: 2, name, ahead: Duration::ZERO, origin_error: 0 }
    }

    /// Returns the reply to `request`. Whatever follows the 48-byte header is echoed.
    pub fn reply(self, request: &[u8]) -> Vec<u8> {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap() + self.ahead;
        let now = (since_1970.as_secs() + 2_208_988_800) << 32
            | ((u64::from(since_1970.subsec_nanos()) << 32) / 1_000_000_000);
        let origin =
            u64::from_be_bytes(request[40..48].try_into().unwrap()).wrapping_add(self.origin_error);
        let timestamps = [now, origin, now, now].map(u64::to_be_bytes);
        [
            &[self.leap << 6 | 0x24, self.stratum][..],
            &[0; 10],
            &self.name,
            timestamps.as_flattened(),
            &request[48..],
        ]
        .concat()
    }
}

/// Sends one request, and returns the name of the server that answered.
#[track_caller]
pub fn poll(client: &UdpClient) -> String {
    let transmit = fastrand::u64(..);
    let reply = client.exchange(&request(transmit));
    assert_eq!(reply[24..32], transmit.to_be_bytes());
    String::from_utf8_lossy(&reply[12..16]).trim_end().to_owned()
}

pub struct NtpUpstream {
    pub address: SocketAddr,
    state: Arc<Mutex<(Clock, Vec<Instant>)>>,
    _server: UdpUpstream,
}

impl NtpUpstream {
    pub fn new(clock: Clock) -> Self {
        Self::at(free_address(), clock)
    }

    pub fn at(address: SocketAddr, clock: Clock) -> Self {
        let state = Arc::new(Mutex::new((clock, Vec::new())));
        let shared = state.clone();
        let server = UdpUpstream::scripted_at(address, move |request| {
            let (clock, arrivals) = &mut *shared.lock().unwrap();
            arrivals.push(Instant::now());
            request.reply(&clock.reply(&request.payload));
        });
        Self { address: server.address, state, _server: server }
    }

    pub fn set(&self, clock: Clock) {
        self.state.lock().unwrap().0 = clock;
    }

    /// Returns the arrival time of each request, including health checks.
    pub fn arrivals(&self) -> Vec<Instant> {
        self.state.lock().unwrap().1.clone()
    }
}
