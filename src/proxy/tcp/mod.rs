//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! Unless a route needs the client's TLS hello, the upstream is dialled at once, since in some
//! protocols the server speaks first.

mod connect;
pub mod dns;

use std::rc::Rc;

use self::connect::{Joined, connect};
use super::{Exit, LiveListener, tunnel};
use crate::net::{accept::Accepted, relay::Relay};

pub async fn serve(accepted: Accepted, live: Rc<LiveListener>, exit: Rc<Exit>) {
    // Boxed, so that a connection does not carry the state of dialling for the rest of its life.
    let (mut relay, _claims) = match Box::pin(connect(accepted, &live)).await {
        Some(Joined { client, upstream, claims, .. }) => {
            (Box::new(Relay::new(client, upstream)), claims)
        }
        None => return,
    };
    relay.half_close = live.get().config.half_close != Some(false);
    let idle_timeout = live.get().config.idle_timeout();
    // A stream may last for days, and must not keep an old config in memory.
    drop(live);
    tunnel::run(&mut relay, tunnel::Talk::InTurns, idle_timeout, &exit).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_costs_less_than_a_kibibyte() {
        fn size_of_future<F: Future>(
            _: impl Fn(Accepted, Rc<LiveListener>, Rc<Exit>) -> F,
        ) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(serve) + size_of::<Relay>();
        assert!(size <= 900, "{size} bytes");
    }
}
