//! `evenkeel log-level`, which shows or changes the level of a running balancer's error logs.

use std::io::{self, Write};

use super::{admin_client::AdminClient, args, error::Error};
use crate::server::LogLevelStatus;

pub async fn run(args: args::LogLevel) -> Result<(), Error> {
    let client = AdminClient::find(&args.target)?;
    let token_file = args.token.token_file.as_deref();
    let body = match args.level {
        Some(level) => client.post(&format!("/log-level?level={level}"), token_file).await?,
        None if args.reset => client.post("/log-level?level=configured", token_file).await?,
        None => client.get("/log-level").await?,
    };
    let LogLevelStatus { level, configured } = client.parse(&body)?;
    if level == configured {
        writeln!(io::stdout(), "{level}")?;
    } else {
        writeln!(io::stdout(), "{level} (the configured level is {configured})")?;
    }
    Ok(())
}
