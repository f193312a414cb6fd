//! Matches NTP replies to the requests that wait for them. No I/O.

use std::time::Instant;

use crate::{
    net::datagram::SocketToken,
    proxy::datagram::pending::{PendingRequests, ReplyKey},
    wire::ntp::{Packet, RequestMode},
};

/// The clients that are waiting for a reply, indexed by socket and origin timestamp.
pub struct RequestTable<C>(pub PendingRequests<Pending<C>>);

/// A request that has no reply yet.
pub struct Pending<C> {
    pub client: C,
    mode: RequestMode,
}

impl<C> RequestTable<C> {
    /// Adds a request that is sent on `socket`. Returns `false`, and adds nothing, if its reply
    /// could be confused with the reply to another request on that socket.
    pub fn insert(
        &mut self,
        client: impl FnOnce() -> C,
        request: Packet<'_>,
        socket: SocketToken,
        now: Instant,
    ) -> bool {
        let keys = request.reply_origins().map(|origin| ReplyKey { socket, id: origin.0 });
        if !keys.clone().all(|key| self.0.is_free(key)) {
            return false;
        }
        let pending = Pending { client: client(), mode: request.request_mode() };
        let id = self.0.insert(pending, 0, now);
        for key in keys {
            self.0.add_key(id, key);
        }
        true
    }

    /// Removes and returns the client whose request `reply` answers.
    pub fn take(&mut self, reply: Packet<'_>, socket: SocketToken) -> Option<C> {
        let id = self.0.find(ReplyKey { socket, id: reply.origin().0 })?;
        if !reply.can_answer(self.0.get(id)?.mode) {
            return None;
        }
        self.0.remove(id).map(|pending| pending.client)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, time::Duration};

    use super::*;
    use crate::wire::ntp::{self, Timestamp};

    /// The clients' timestamps collide often. The server delays, reorders and loses replies, and
    /// answers in basic or interleaved mode.
    #[test]
    fn every_reply_reaches_its_own_client_and_unanswered_requests_expire() {
        const TIMEOUT: Duration = Duration::from_millis(500);
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let start = Instant::now();
            let mut requests = RequestTable(PendingRequests::new());
            let mut in_flight = BTreeMap::new();
            let mut lost = Vec::new();
            let mut expired = Vec::new();
            for step in 0..3000_u64 {
                let now = start + Duration::from_millis(step);
                if step < 2000 {
                    let transmit = random.u64(0..8);
                    let receive = random.u64(0..8);
                    let mut request = ntp::request(Timestamp(transmit));
                    request[32..40].copy_from_slice(&receive.to_be_bytes());
                    let packet = Packet::request(&request).unwrap();
                    let socket = (0..1000)
                        .map(SocketToken)
                        .find(|&socket| requests.insert(|| step, packet, socket, now))
                        .unwrap();

                    let mut reply = [0; 48];
                    reply[0] = 0x24;
                    reply[24..32].copy_from_slice(
                        &if receive != 0 && random.bool() { receive } else { transmit }
                            .to_be_bytes(),
                    );
                    if random.u8(0..10) == 0 {
                        lost.push(step);
                    } else {
                        in_flight.insert((step + random.u64(0..400), step), (socket, reply));
                    }
                }
                while let Some(arrival) =
                    in_flight.first_entry().filter(|entry| entry.key().0 <= step)
                {
                    let ((_, client), (socket, reply)) = arrival.remove_entry();
                    let reply = Packet::reply(&reply).unwrap();
                    assert_eq!(
                        [requests.take(reply, socket), requests.take(reply, socket)],
                        [Some(client), None],
                        "seed {seed}"
                    );
                }
                expired.extend(
                    std::iter::from_fn(|| requests.0.pop_expired(now, TIMEOUT))
                        .map(|(_, pending, _)| pending.client),
                );
            }
            assert_eq!((expired, requests.0.deadline(TIMEOUT)), (lost, None), "seed {seed}");
        }
    }
}
