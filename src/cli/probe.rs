//! `evenkeel probe`: a readiness or liveness check, for images that have no shell or HTTP client,
//! and for the scripts that decide whether a host holds a virtual IP address.

use std::io::{self, Write};

use super::{
    admin_client::AdminClient,
    args,
    error::{Error, PoolError},
};
use crate::{
    config::closest_match,
    server::status::{Status, UpstreamState},
};

pub async fn run(args: args::Probe) -> Result<(), Error> {
    let client = AdminClient::find(&args.target)?;
    let path = if args.live { "/healthz" } else { "/readyz" };
    let body = client.get(path).await?;
    if !args.pool.is_empty() {
        let status = client.parse(&client.get("/status").await?)?;
        for name in args.pool {
            check_pool(&status, name)?;
        }
    }
    Ok(io::stdout().write_all(&body)?)
}

fn check_pool(status: &Status, name: String) -> Result<(), PoolError> {
    let Some(pool) = status.pools.iter().find(|pool| pool.name == name) else {
        let known = status.pools.iter().map(|pool| pool.name.as_str());
        return Err(match closest_match(&name, known) {
            Some(other) => PoolError::Misspelled(name, other.to_owned()),
            None => PoolError::Unknown(name),
        });
    };
    if pool.upstreams.iter().any(|upstream| upstream.state == UpstreamState::Up) {
        Ok(())
    } else {
        Err(PoolError::Down(name))
    }
}
