//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! The upstream is dialled at once, since in some protocols the server speaks first.

use std::{future::poll_fn, pin::pin, task::Poll, time::Instant};

use socket2::Socket;

use super::{Listener, LocalListener};
use crate::{
    net::{relay::Relay, stream::Stream},
    runtime::Alarm,
    upstream::{Failover, Unreachable},
};

pub async fn serve(client: Socket, listener: LocalListener) {
    // Boxed, so that a connection does not carry the state of dialling for the rest of its life.
    let upstream = match Box::pin(connect(&listener)).await {
        Ok(upstream) => upstream,
        Err(why) => return listener.drop_unreachable(&why),
    };
    // Registered only now, so that the client's first bytes wake nobody before they can be sent on.
    let client = match Stream::new(client) {
        Ok(client) => client,
        Err(error) => return listener.drop_unreachable(&Unreachable::Dial(error.into())),
    };
    let idle_timeout = listener.config.idle_timeout();
    // A stream may last for days, and must not keep an old config in memory.
    drop(listener);

    let mut relay = Relay::new(client, upstream);
    let mut deadline = Instant::now() + idle_timeout;
    let sleep = pin!(tokio::time::sleep_until(deadline.into()));
    let mut alarm = Alarm::new(sleep);
    poll_fn(|cx| {
        if relay.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if relay.take_progress() {
            deadline = Instant::now() + idle_timeout;
        }
        alarm.poll(cx, deadline)
    })
    .await;
}

async fn connect(listener: &Listener) -> Result<Stream, Unreachable> {
    let mut failover = Failover::new(&listener.pool, listener.config.connect_timeout());
    loop {
        let upstream = failover.pick()?;
        if let Some(stream) = failover.dial(upstream).await {
            upstream.report_success();
            return Ok(stream);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_costs_less_than_half_a_kibibyte() {
        fn size_of_future<F: Future>(_: impl Fn(Socket, LocalListener) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size_of_future(serve) <= 512, "{} bytes", size_of_future(serve));
    }
}
