//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! The upstream is dialled without waiting for the client to send anything, because in some
//! protocols the server speaks first. Only a PROXY header or TLS makes the proxy wait.

use std::rc::Rc;

use super::{
    LiveListener, WorkerDrain,
    connect::{Connected, connect},
    tunnel,
};
use crate::net::{accept::Accepted, relay::Relay};

/// Serves one client connection until it ends.
pub fn serve(
    accepted: Accepted,
    live: Rc<LiveListener>,
    drain: Rc<WorkerDrain>,
) -> impl Future<Output = ()> {
    // A connection may last for days. The setup is boxed so that its state, and the config
    // generation that it refers to, are freed as soon as the relay starts.
    let opening = Box::pin(async move {
        let Connected { client, upstream, guards, down_watch } = connect(accepted, &live).await?;
        let config = &live.get().config;
        let mut relay = Box::new(Relay::new(client, upstream));
        relay.half_close = config.half_close != Some(false);
        Some((relay, config.idle_timeout(), down_watch, guards))
    });
    async move {
        let Some((mut relay, idle_timeout, down_watch, _guards)) = opening.await else { return };
        let pattern = tunnel::TrafficPattern::RequestResponse;
        tunnel::run(&mut relay, pattern, idle_timeout, &drain, down_watch).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_costs_less_than_a_kibibyte() {
        fn size_of_future<F: Future>(
            _: impl Fn(Accepted, Rc<LiveListener>, Rc<WorkerDrain>) -> F,
        ) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(serve) + size_of::<Relay>();
        assert!(size <= 640, "{size} bytes");
    }
}
