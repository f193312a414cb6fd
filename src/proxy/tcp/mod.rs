//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! Unless a route needs the client's TLS hello, the upstream is dialled at once, since in some
//! protocols the server speaks first.

pub mod dns;

use std::{net::IpAddr, rc::Rc, time::Instant};

use super::{
    Exit, LiveListener,
    door::{self, Arrival},
    tunnel,
};
use crate::{
    net::{
        accept::Accepted,
        channel::{Channel, Meter},
        relay::Relay,
    },
    observe::{DropReason, access::Detail, warn_rarely},
    rules::{Seat, canonical_host},
    upstream::{Failover, Lease, Slot, Unreachable},
};

pub async fn serve(accepted: Accepted, live: Rc<LiveListener>, exit: Rc<Exit>) {
    // Boxed, so that a connection does not carry the state of dialling for the rest of its life.
    let (mut relay, _claims) = match Box::pin(connect(accepted, &live)).await {
        Some(Joined { client, upstream, claims, .. }) => {
            (Box::new(Relay::new(client, upstream)), claims)
        }
        None => return,
    };
    let idle_timeout = live.get().config.idle_timeout();
    // A stream may last for days, and must not keep an old config in memory.
    drop(live);
    tunnel::run(&mut relay, tunnel::Talk::InTurns, idle_timeout, &exit).await;
}

struct Joined {
    client: Channel,
    upstream: Channel,
    ip: IpAddr,
    /// What the connection counts against, for as long as it lasts.
    claims: (Seat, Lease),
}

/// `None` if the client is turned away, or no upstream can be reached.
async fn connect(accepted: Accepted, live: &LiveListener) -> Option<Joined> {
    let began = Instant::now();
    let Arrival { inbound, ends, port, seat, hello, .. } = door::receive(accepted, live).await?;
    let (listener, name) = (live.get(), hello.server_name.as_deref());
    let routed = listener.routes.for_connection(name.unwrap_or_default(), &hello.alpn);
    let mut visit = listener.visit(ends.client, began, || Detail::Dropped(DropReason::NoRoute));
    let Some(pool) = routed.or(listener.own_pool()) else {
        listener.count_drops(DropReason::NoRoute, 1);
        let server_name = name.map(|name| name[..name.len().min(255)].escape_ascii().to_string());
        warn_rarely!(listener = %listener.name, server_name, "no route matches, and the listener has no pool");
        return None;
    };
    let slot = pool.slot(ends.client, |_| name.map(|name| Slot::of(&canonical_host(name))));
    let joined = async {
        let (upstream, lease) = Failover::new(pool, &ends, port, slot)
            .connect(listener.config.connect_timeout())
            .await?;
        let client = inbound.open().map_err(|error| Unreachable::Dial(error.into()))?;
        Ok((client, upstream, lease))
    };
    let joined = joined.await.map_err(|why| listener.drop_unreachable(pool, &why));
    if let Some(visit) = &mut visit {
        visit.pool = Some(pool.name().clone());
        visit.upstream = joined.as_ref().ok().map(|(.., lease)| lease.upstream().address.clone());
        visit.detail =
            joined.as_ref().err().map_or(Detail::Passed, |&reason| Detail::Dropped(reason));
    }
    let (mut client, upstream, lease) = joined.ok()?;
    client.meter = Meter { traffic: Some(listener.traffic.clone()), visit };
    Some(Joined { client, upstream, ip: ends.client.ip(), claims: (seat, lease) })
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
