//! `evenkeel drain` and `evenkeel restore`, which take an upstream of a running balancer out of
//! service and put it back.

use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{admin_client::AdminClient, args, error::Error, status::write_upstreams};
use crate::server::{
    AffectedUpstream,
    status::{Status, UpstreamState, UpstreamStatus},
};

pub async fn drain(args::Drain { upstream, wait }: args::Drain) -> Result<(), Error> {
    let client = AdminClient::find(&upstream.target)?;
    let mut drained = post_change(&client, "/drain", &upstream).await?;
    if let Some(wait) = wait {
        let deadline = Instant::now() + wait.0;
        while is_active(&drained) && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            let status: Status = client.parse(&client.get("/status").await?)?;
            // An upstream that a reload has removed is no longer waited for.
            drained.retain_mut(|entry| {
                let Some(current) = find_upstream(&status, entry) else { return false };
                entry.upstream.clone_from(current);
                true
            });
        }
    }
    print(&drained)?;
    if wait.is_some() && is_active(&drained) {
        return Err(Error::DrainTimedOut);
    }
    Ok(())
}

pub async fn restore(upstream: args::Upstream) -> Result<(), Error> {
    let client = AdminClient::find(&upstream.target)?;
    let restored = post_change(&client, "/restore", &upstream).await?;
    print(&restored)?;
    if restored.iter().any(|entry| entry.upstream.state == UpstreamState::Draining) {
        return Err(Error::DrainedByConfig);
    }
    Ok(())
}

/// Posts to `path` on the admin listener, and returns the upstreams that matched `args`.
async fn post_change(
    client: &AdminClient,
    path: &str,
    args: &args::Upstream,
) -> Result<Vec<AffectedUpstream>, Error> {
    let upstream = utf8_percent_encode(&args.upstream, NON_ALPHANUMERIC);
    let target = match &args.pool {
        Some(pool) => {
            let pool = utf8_percent_encode(pool, NON_ALPHANUMERIC);
            format!("{path}?upstream={upstream}&pool={pool}")
        }
        None => format!("{path}?upstream={upstream}"),
    };
    let body = client.post(&target, args.token.token_file.as_deref()).await?;
    Ok(client.parse(&body)?)
}

fn is_active(drained: &[AffectedUpstream]) -> bool {
    drained.iter().any(|entry| entry.upstream.active > 0)
}

/// Returns the current status of a drained upstream. An unnamed pool is renamed when its listener
/// is, so if the upstream is not in its old pool, a draining one with the same address is returned.
fn find_upstream<'a>(status: &'a Status, drained: &AffectedUpstream) -> Option<&'a UpstreamStatus> {
    let mut in_other_pool = None;
    for pool in &status.pools {
        for upstream in &pool.upstreams {
            if upstream.address != drained.upstream.address {
                continue;
            }
            if pool.name == drained.pool {
                return Some(upstream);
            }
            if upstream.state == UpstreamState::Draining && in_other_pool.is_none() {
                in_other_pool = Some(upstream);
            }
        }
    }
    in_other_pool
}

fn print(changed: &[AffectedUpstream]) -> std::io::Result<()> {
    write_upstreams(
        &mut anstream::stdout(),
        changed.iter().map(|entry| (entry.pool.as_str(), &entry.upstream)),
    )
}

/// How often `--wait` fetches `/status`. It bounds how late the command notices that work has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
