//! Datagram listeners. On each worker, one task serves a listener's socket and all its upstream sockets.

mod flow_table;
mod flows;

use std::{
    io,
    pin::pin,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use socket2::Socket;

use self::flows::Flows;
use super::LiveListener;
use crate::{
    net::datagram::{ClientSocket, SocketSet, with_inbox},
    runtime::Alarm,
};

/// One worker's descriptors for one listening address.
pub struct Sockets {
    clients: ClientSocket,
    upstreams: SocketSet,
}

impl Sockets {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { clients: ClientSocket::new(socket)?, upstreams: SocketSet::new()? })
    }
}

/// Serves until the listener is closing and no reply is awaited any more.
pub async fn serve(sockets: Rc<Sockets>, live: Rc<LiveListener>) {
    let mut flows = Flows::new(&sockets);
    let sleep = pin!(tokio::time::sleep(Duration::ZERO));
    let mut alarm = Alarm::new(sleep);
    let poll = |cx: &mut Context<'_>| {
        let listener = live.get();
        let closing = live.closing_since();
        for _ in 0..ROUNDS_PER_TURN {
            let now = Instant::now();
            // Replies go first: they are work already paid for.
            let busy = with_inbox(|inbox| {
                let replied = flows.poll_replies(cx, &listener, inbox, now).is_ready();
                let asked = closing.is_none() && sockets.clients.poll_receive(cx, inbox).is_ready();
                if asked {
                    flows.handle_requests(&listener, inbox, now);
                }
                replied || asked
            });
            flows.handle_time(&listener, now);

            let deadline = match closing {
                Some(since)
                    if now >= since + LAST_REPLIES || !flows.awaits_reply(now, LAST_REPLIES) =>
                {
                    return Poll::Ready(());
                }
                Some(since) => Some(since + LAST_REPLIES),
                None => flows.deadline(&listener),
            };
            if !busy && deadline.is_none_or(|deadline| alarm.poll(cx, deadline).is_pending()) {
                return Poll::Pending;
            }
        }
        // This asks for another turn once the event loop has looked at the other sockets.
        pin!(tokio::task::yield_now()).poll(cx)
    };
    live.drive(poll).await;
}

/// Bounds how long a flood keeps the worker from its other listeners.
const ROUNDS_PER_TURN: usize = 4;

/// How long a shutdown waits for replies. UDP cannot tell whether any will come.
const LAST_REPLIES: Duration = Duration::from_secs(2);
