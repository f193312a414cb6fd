//! Takes an accepted connection through its handshake and routing, and connects it to an upstream.

use std::{borrow::Cow, sync::Arc, time::Instant};

use tokio::io::AsyncWriteExt;

use crate::{
    config::{HashOn, canonical_host},
    limits::{ConnectionSlot, LimitGrants, Permit},
    net::{
        accept::Accepted,
        channel::{Channel, Meter},
        dial::FirstBytes,
        pace::Pacer,
    },
    proxy::{
        Listener, LiveListener,
        accept::{self, CLOSING_GRACE, ClientConnection, ClientStream},
    },
    router::{Decision, Proxy},
    session::{Session, SessionOutcome},
    upstream::{ActiveGuard, DownWatch, Failover, Pool, Unreachable},
    wire::proxy_protocol::AddressPair,
};

/// A client connection and the upstream connection that serves it.
pub struct Connected {
    pub client: Channel,
    pub upstream: Channel,
    /// These count the connection against the listener, the upstream and the route's limits, until
    /// they are dropped.
    pub guards: (ConnectionSlot, ActiveGuard, Box<[Permit]>),
    /// Present if the pool has `close_on_down`.
    pub down_watch: Option<Box<DownWatch>>,
}

/// Returns `None` if the client was rejected, got a fixed response, or no upstream could be
/// reached.
pub async fn connect(accepted: Accepted, live: &LiveListener) -> Option<Connected> {
    let began = Instant::now();
    let ClientConnection { client_stream, mut addresses, connection_slot, connection, .. } =
        accept::handshake(accepted, live).await?;
    let listener = live.get();
    let mut session = listener.session(connection, began, SessionOutcome::Proxied);
    let mut grants = LimitGrants::default();
    let (proxy, pool, delay) = match listener.router.decide(&mut session, &mut grants, began) {
        Decision::Forward(proxy, pool, delay) => (proxy, pool, delay),
        Decision::Respond(text) => {
            Box::pin(respond(client_stream, &listener, session, &text)).await;
            return None;
        }
        Decision::Drop(reason) => {
            listener.count_drops(reason, 1);
            session.outcome = SessionOutcome::Dropped(reason);
            return None;
        }
    };
    // The route may trust a PROXY header that the listener does not.
    addresses.client = session.connection.client;
    if !delay.is_zero() {
        Box::pin(tokio::time::sleep(delay)).await;
    }
    let first_bytes = client_stream.first_bytes();
    let connected =
        dial(&session, &addresses, proxy, pool, first_bytes).await.and_then(|dialled| {
            let client =
                client_stream.into_channel().map_err(|error| Unreachable::Dial(error.into()))?;
            Ok((client, dialled))
        });
    let (mut client, (mut upstream, active_guard)) = match connected {
        Ok(connected) => connected,
        Err(why) => {
            session.log_unreachable(why.log_entry(pool, &why));
            session.outcome = SessionOutcome::Dropped(listener.count_unreachable(&why));
            return None;
        }
    };
    if let Some(limit) = &proxy.limit_rate {
        upstream.limit_reads(Pacer::new(Some(limit), None, &session));
    }
    if let Some(limit) = &proxy.limit_upload_rate {
        client.limit_reads(Pacer::new(Some(limit), None, &session));
    }
    client.meter = meter(&listener, session);
    Some(Connected {
        client,
        upstream,
        down_watch: pool.down_watch(&active_guard),
        guards: (connection_slot, active_guard, grants.permits.into()),
    })
}

/// Connects to an upstream of `pool`, with failover, and records the attempts in the session.
async fn dial(
    session: &Session,
    addresses: &AddressPair,
    proxy: &Proxy,
    pool: &Arc<Pool>,
    first_bytes: FirstBytes,
) -> Result<(Channel, ActiveGuard), Unreachable> {
    let local = session.connection.local;
    // A pool with an `address` template names its upstream separately for each connection.
    let dynamic = match &pool.config.address {
        Some(address) => {
            let address = session.evaluate(address).bytes;
            Some(Box::pin(pool.resolve_dynamic(&address, local, proxy.connect_timeout)).await?)
        }
        None => None,
    };
    let pool = dynamic.as_ref().unwrap_or(pool);
    let hash_key = pool.hash_key(addresses.client, |hash_on| match hash_on {
        HashOn::Template(key) => Some(Cow::Owned(session.evaluate(key).bytes)),
        _ => server_name(session).map(canonical_host),
    });
    let mut failover = Failover::new(pool, addresses, local.port(), hash_key, proxy.retry(pool))
        .with_first_bytes(first_bytes);
    let connected = failover.connect(proxy.connect_timeout, session).await;
    if connected.is_ok() {
        session.update_attempt(|attempt, time| attempt.connect_time = Some(time));
    } else if failover.skipped_down_upstreams() {
        session.begin_attempt(pool.name(), None);
    }
    connected
}

/// Sends a route's fixed response, and closes the connection.
async fn respond(client_stream: ClientStream, listener: &Listener, session: Session, text: &[u8]) {
    let Ok(mut client) = client_stream.into_channel() else { return };
    client.meter = meter(listener, session);
    let timeout = listener.config.header_timeout();
    if let Ok(Ok(())) = tokio::time::timeout(timeout, client.write_all(text)).await {
        client.linger(CLOSING_GRACE).await;
    }
}

/// Returns the meter for the client's connection. It keeps the session only if that will be logged.
fn meter(listener: &Listener, mut session: Session) -> Meter {
    let session = session.is_reported().then(|| {
        session.release_config();
        Box::new(session)
    });
    Meter { traffic: Some(listener.traffic.clone()), session }
}

fn server_name(session: &Session) -> Option<&[u8]> {
    session.connection.tls.as_ref()?.server_name.as_deref()
}
