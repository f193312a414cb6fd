//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! The upstream is dialled without waiting for the client to send anything, because in some
//! protocols the server speaks first. Only a PROXY header or TLS makes the proxy wait.

use std::rc::{Rc, Weak};

use super::{
    LiveListener, WorkerDrain,
    connect::{Connected, connect},
    tunnel,
};
use crate::{
    net::{accept::Accepted, relay::Relay},
    observe::FailureReason,
    session::{ErrorEntry, ErrorKind},
    upstream::Upstream,
};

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
        Some((relay, config.idle_timeout(), down_watch, guards, Rc::downgrade(&live)))
    });
    async move {
        let Some((mut relay, idle_timeout, down_watch, guards, live)) = opening.await else {
            return;
        };
        let pattern = tunnel::TrafficPattern::RequestResponse;
        tunnel::run(&mut relay, pattern, idle_timeout, &drain, down_watch).await;
        if relay.was_reset_by_upstream() {
            let (_, active_guard, _) = &guards;
            report_reset(&mut relay, active_guard.upstream(), &live);
        }
    }
}

/// Logs a reset from `upstream`, and counts it in the metrics but not towards ejection.
#[cold]
fn report_reset(relay: &mut Relay, upstream: &Upstream, live: &Weak<LiveListener>) {
    let reason = FailureReason::ConnectionClosed;
    let message = "the upstream has reset the connection";
    upstream.count_failure(reason, &message);
    let pool = upstream.pool_name();
    let nginx = "recv() failed (104: Connection reset by peer) \
                 while proxying and reading from upstream";
    let entry = ErrorEntry::new(ErrorKind::FailedAttempt(reason), &message).nginx(&nginx);
    let entry = entry.pool(&pool).upstream(&upstream.address);
    if let Some(session) = relay.session() {
        return session.fail_attempt(entry);
    }
    let Some(listener) = live.upgrade().map(|live| live.get()) else { return };
    // To save memory, a connection without a session does not keep the address of a PROXY header.
    let client = relay.client_ip().filter(|&peer| !listener.config.expects_proxy_header(peer));
    listener.context.log_error(client, entry);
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
