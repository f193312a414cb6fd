//! Reads the fixed header of an NTP packet (RFC 5905, section 7.3). Extension fields and MACs are
//! never read.
//!
//! No packet is both a request and a reply. So a reply that a forged source address directs at
//! another proxy or server, or back at this proxy, is never answered in turn.

use std::time::Duration;

/// An NTP timestamp: seconds since 1900 in the high 32 bits, and the fraction in the low 32 bits.
/// It wraps in 2036.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// Returns the timestamp that is `elapsed` later than this one.
    pub fn after(self, elapsed: Duration) -> Self {
        let fraction = (u64::from(elapsed.subsec_nanos()) << 32) / 1_000_000_000;
        Self(self.0.wrapping_add(elapsed.as_secs() << 32 | fraction))
    }

    /// Returns the signed difference in seconds. It is correct across the wrap, if the timestamps
    /// are within 68 years of each other.
    #[expect(clippy::cast_precision_loss, reason = "it keeps microseconds over 68 years")]
    pub fn seconds_since(self, earlier: Self) -> f64 {
        self.0.wrapping_sub(earlier.0).cast_signed() as f64 / 2_f64.powi(32)
    }

    pub const UNIX_EPOCH: Self = Self(2_208_988_800 << 32);
}

/// The header of an NTP packet of version 1 to 4.
#[derive(Clone, Copy)]
pub struct Packet<'a>(&'a [u8; HEADER_LENGTH]);

/// The mode in which a client asks for the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestMode {
    Client,
    /// Windows asks in this mode, unless its server is configured with the client flag.
    SymmetricActive,
}

/// Why a client's packet is not forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadRequest {
    Malformed,
    /// The packet is a reply, a broadcast or a control message. It would reach the server from our
    /// address, which the server may trust.
    OtherMode,
}

/// The state of a server's clock, according to its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerStatus<'a> {
    Synchronised {
        stratum: u8,
    },
    Unsynchronised,
    /// A kiss-o'-death packet that requires the client to act: RATE, DENY or RSTR (section 7.4).
    Kiss(&'a str),
}

impl<'a> Packet<'a> {
    /// Parses a packet in client mode or in symmetric active mode.
    pub fn request(bytes: &'a [u8]) -> Result<Self, BadRequest> {
        match (bytes.first().map(|first| first & MODE_MASK), Self::parse(bytes)) {
            (Some(CLIENT | SYMMETRIC_ACTIVE), Some(packet)) => Ok(packet),
            (Some(CLIENT | SYMMETRIC_ACTIVE) | None, _) => Err(BadRequest::Malformed),
            (Some(_), _) => Err(BadRequest::OtherMode),
        }
    }

    /// Parses a packet in server mode or in symmetric passive mode. Returns `None` for anything
    /// else.
    pub fn reply(bytes: &'a [u8]) -> Option<Self> {
        Self::parse(bytes).filter(|packet| matches!(packet.mode(), SERVER | SYMMETRIC_PASSIVE))
    }

    /// Returns the mode of this request.
    pub fn request_mode(self) -> RequestMode {
        if self.mode() == SYMMETRIC_ACTIVE {
            RequestMode::SymmetricActive
        } else {
            RequestMode::Client
        }
    }

    /// Returns whether this reply is in a mode that can answer a request in `mode`. Some servers
    /// reply in server mode to every request.
    pub fn can_answer(self, mode: RequestMode) -> bool {
        self.mode() == SERVER || mode == RequestMode::SymmetricActive
    }

    fn mode(self) -> u8 {
        self.0[0] & MODE_MASK
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header: &[u8; HEADER_LENGTH] = bytes.first_chunk()?;
        let version = header[0] >> 3 & 0b111;
        (1..=4).contains(&version).then_some(Self(header))
    }

    pub fn origin(self) -> Timestamp {
        self.timestamp(24)
    }

    pub fn receive(self) -> Timestamp {
        self.timestamp(32)
    }

    pub fn transmit(self) -> Timestamp {
        self.timestamp(40)
    }

    /// Returns the origin timestamps that a reply to this request can have: the request's transmit
    /// timestamp, or its receive timestamp in interleaved mode. A request that refers to no earlier
    /// reply cannot be interleaved.
    pub fn reply_origins(self) -> impl Iterator<Item = Timestamp> + Clone {
        let follows_a_reply = self.origin().0 != 0 || self.receive().0 != 0;
        let interleaved =
            (follows_a_reply && self.receive() != self.transmit()).then(|| self.receive());
        [self.transmit()].into_iter().chain(interleaved)
    }

    pub fn server_status(self) -> ServerStatus<'a> {
        let leap = self.0[0] >> 6;
        let stratum = self.0[1];
        let reference = &self.0[12..16];
        match (stratum, str::from_utf8(reference)) {
            // Other codes, such as INIT, only explain why the server is not synchronised.
            (0, Ok(code @ ("RATE" | "DENY" | "RSTR"))) => ServerStatus::Kiss(code),
            (1..=15, _)
                if leap != LEAP_UNSYNCHRONISED
                    && self.transmit().0 != 0
                    && !self.exceeds_max_distance() =>
            {
                ServerStatus::Synchronised { stratum }
            }
            _ => ServerStatus::Unsynchronised,
        }
    }

    /// Returns whether the root distance is too large. A server that has lost its time sources may
    /// keep its stratum, and only report a growing error.
    fn exceeds_max_distance(self) -> bool {
        let short = |at: usize| u32::from_be_bytes(std::array::from_fn(|byte| self.0[at + byte]));
        let root_delay = short(4);
        let root_dispersion = short(8);
        (root_delay / 2).saturating_add(root_dispersion) >= MAX_DISTANCE
    }

    fn timestamp(self, at: usize) -> Timestamp {
        Timestamp(u64::from_be_bytes(std::array::from_fn(|byte| self.0[at + byte])))
    }
}

/// Builds a version 4 client request in which only the transmit timestamp is set.
pub fn request(transmit: Timestamp) -> [u8; HEADER_LENGTH] {
    let mut packet = [0; HEADER_LENGTH];
    packet[0] = 4 << 3 | CLIENT;
    packet[40..].copy_from_slice(&transmit.0.to_be_bytes());
    packet
}

const HEADER_LENGTH: usize = 48;

// The mode is in the low three bits of the first byte.
const MODE_MASK: u8 = 0b111;
const SYMMETRIC_ACTIVE: u8 = 1;
const SYMMETRIC_PASSIVE: u8 = 2;
const CLIENT: u8 = 3;
const SERVER: u8 = 4;

/// The leap indicator of a clock that is not synchronised.
const LEAP_UNSYNCHRONISED: u8 = 3;

/// The RFC's MAXDISP of 16 seconds, in 16.16 fixed point. A client discards a reply whose root
/// distance reaches it.
const MAX_DISTANCE: u32 = 16 << 16;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_server_is_judged_by_leap_stratum_and_reference() {
        for (leap, stratum, reference, expected) in [
            (0, 2, b"RATE", ServerStatus::Synchronised { stratum: 2 }),
            (1, 15, b"\0\0\0\0", ServerStatus::Synchronised { stratum: 15 }),
            (3, 2, b"\0\0\0\0", ServerStatus::Unsynchronised),
            (0, 16, b"\0\0\0\0", ServerStatus::Unsynchronised),
            (3, 0, b"INIT", ServerStatus::Unsynchronised),
            (3, 0, b"\n<a>", ServerStatus::Unsynchronised),
            (3, 0, b"RATE", ServerStatus::Kiss("RATE")),
        ] {
            let mut bytes = request(Timestamp(1));
            (bytes[0], bytes[1]) = (leap << 6 | 4 << 3 | SERVER, stratum);
            bytes[12..16].copy_from_slice(reference);
            assert_eq!(Packet::reply(&bytes).unwrap().server_status(), expected);
        }
    }

    fn synchronised() -> [u8; HEADER_LENGTH] {
        let mut bytes = request(Timestamp(1));
        (bytes[0], bytes[1]) = (4 << 3 | SERVER, 2);
        bytes
    }

    #[test]
    fn only_rate_deny_and_rstr_are_kiss_codes() {
        for (code, is_kiss) in
            [("RATE", true), ("DENY", true), ("RSTR", true), ("XFAC", false), ("NTSN", false)]
        {
            let mut bytes = synchronised();
            bytes[1] = 0;
            bytes[12..16].copy_from_slice(code.as_bytes());
            let expected =
                if is_kiss { ServerStatus::Kiss(code) } else { ServerStatus::Unsynchronised };
            assert_eq!(Packet::reply(&bytes).unwrap().server_status(), expected);
        }
    }

    #[test]
    fn a_server_that_may_be_sixteen_seconds_off_is_unsynchronised() {
        for (delay, dispersion, has_time) in
            [(0, 15, true), (30, 0, true), (0, 16, false), (2, 15, false), (255, 255, false)]
        {
            let mut bytes = synchronised();
            (bytes[5], bytes[9]) = (delay, dispersion);
            let server_status = Packet::reply(&bytes).unwrap().server_status();
            assert_eq!(
                server_status != ServerStatus::Unsynchronised,
                has_time,
                "{delay} {dispersion}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn only_a_complete_client_or_symmetric_active_packet_is_a_request(bytes in prop::collection::vec(any::<u8>(), 0..100)) {
            let expected = bytes.len() >= 48 && [0x09, 0x0b, 0x11, 0x13, 0x19, 0x1b, 0x21, 0x23].contains(&(bytes[0] & 0x3f));
            prop_assert_eq!(Packet::request(&bytes).is_ok(), expected);
            if let Ok(packet) = Packet::request(&bytes) {
                let reply_origins: Vec<_> = packet.reply_origins().map(|echo| echo.0.to_be_bytes()).collect();
                prop_assert_eq!(reply_origins, [&bytes[40..48], &bytes[32..40]]);
                prop_assert!(Packet::reply(&bytes).is_none());
            }
        }

        #[test]
        fn differences_hold_across_the_wrap(start in u64::MAX - (1 << 40)..=u64::MAX, milliseconds in 0..1_000_000_u32) {
            let later = Timestamp(start).after(Duration::from_millis(milliseconds.into()));
            let seconds = f64::from(milliseconds) / 1000.0;
            prop_assert!((later.seconds_since(Timestamp(start)) - seconds).abs() < 1e-6);
            prop_assert!((Timestamp(start).seconds_since(later) + seconds).abs() < 1e-6);
        }
    }
}
