//! Generic segmentation offload (GSO): sends a run of datagrams of one length through the network
//! stack as one packet, which the interface or the kernel splits at the last moment.

use std::{
    io,
    os::fd::BorrowedFd,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::is_refusal;
use crate::sys::{self, Outgoing};

/// Whether datagrams may be sent as one packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gso {
    Allowed,
    /// The datagrams are sent one by one, so that a refusal of the first can still save the others.
    Avoided,
    /// Like `Allowed`, for datagrams of any size, since the sender has probed the path's MTU.
    #[cfg(feature = "http3")]
    WithinPathMtu,
}

/// Like [`sys::send_batch`], but uses GSO where it can.
pub fn send_batch(
    socket: BorrowedFd<'_>,
    datagrams: &[Outgoing<'_>],
    gso: Gso,
) -> io::Result<usize> {
    static IS_SUPPORTED: OnceLock<bool> = OnceLock::new();
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    if gso == Gso::Avoided
        || HAS_FAILED.load(Relaxed)
        || !IS_SUPPORTED.get_or_init(|| sys::supports_segments(socket))
    {
        return sys::send_batch(socket, datagrams);
    }
    let max_segment = if gso == Gso::Allowed { MAX_SEGMENT } else { usize::MAX };
    let count_segments = |datagrams: &[Outgoing<'_>]| count_segments(datagrams, max_segment);
    match sys::send_in_segments(socket, datagrams, count_segments) {
        Err(error) if !is_refusal(&error) && count_segments(datagrams) > 1 => {
            // This is how the kernel says that a route cannot use GSO, for example over IPsec.
            if error.raw_os_error() == Some(libc::EIO) {
                HAS_FAILED.store(true, Relaxed);
            }
            sys::send_batch(socket, datagrams)
        }
        outcome => outcome,
    }
}

/// Returns how many of `datagrams`, from the first on, can be the segments of one message.
fn count_segments(datagrams: &[Outgoing<'_>], max_segment: usize) -> usize {
    let [first, others @ ..] = datagrams else { return 0 };
    let size = first.payload.len();
    if size > max_segment {
        return 1;
    }
    let mut count = 1;
    for next in others {
        if next.path != first.path || !(1..=size).contains(&next.payload.len()) {
            break;
        }
        count += 1;
        if next.payload.len() < size {
            break;
        }
    }
    count
}

/// A segment cannot be fragmented. One of this size fits the smallest MTU of IPv6.
const MAX_SEGMENT: usize = 1232;

#[cfg(test)]
mod tests {
    use std::{
        net::{Ipv4Addr, UdpSocket},
        time::Duration,
    };

    use super::{super::send_all, *};
    use crate::sys::{LocalIp, ReturnPath};

    #[test]
    fn datagrams_of_any_lengths_arrive_separately_and_in_order() {
        let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let sender = bind();
        let receivers = [bind(), bind()];
        let local = Some(LocalIp { ip: Ipv4Addr::LOCALHOST.into(), interface: 0 });
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut new_datagram = || {
                let length = random.choice([0, 1, 47, 48, 48, 48, 48, 1232, 1233]).unwrap();
                (usize::from(random.u8(..8) == 0), vec![random.u8(..); length])
            };
            let sent: Vec<_> = (0..40).map(|_| new_datagram()).collect();
            let outgoing = sent.iter().map(|(receiver, payload)| {
                let peer = receivers[*receiver].local_addr().unwrap();
                Outgoing { path: Some(ReturnPath { peer, local }), payload }
            });
            let outcome = send_all(&sender, &outgoing.collect::<Vec<_>>(), Gso::Allowed);
            assert_eq!(outcome.dropped, 0);
            for (receiver, payload) in &sent {
                let mut buffer = [0; 2000];
                receivers[*receiver].set_read_timeout(Some(Duration::from_secs(30))).unwrap();
                let length = receivers[*receiver].recv(&mut buffer).unwrap();
                assert_eq!(&buffer[..length], payload);
            }
        }
    }

    #[test]
    fn only_the_last_segment_may_be_shorter() {
        let count = |lengths: &[usize]| {
            let outgoing = |&length: &usize| Outgoing { path: None, payload: &[0; 2000][..length] };
            count_segments(&lengths.iter().map(outgoing).collect::<Vec<_>>(), MAX_SEGMENT)
        };
        assert_eq!(count(&[48, 48, 47, 47]), 3);
        assert_eq!(count(&[48, 48, 49]), 2);
        assert_eq!(count(&[48, 0]), 1);
        assert_eq!(count(&[0, 0]), 1);
        assert_eq!(count(&[1233, 1233]), 1);
    }
}
