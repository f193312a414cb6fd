//! `evenkeel tail`, which prints the requests and queries of a running balancer as they end.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{admin_client::AdminClient, args, error::Error, table::printable};

/// The fields of a line from `/tail` that the text form shows.
#[derive(Deserialize)]
struct Entry {
    time: String,
    listener: String,
    protocol: String,
    client: String,
    method: Option<String>,
    host: Option<String>,
    target: Option<String>,
    name: Option<String>,
    r#type: Option<String>,
    status: Option<u16>,
    outcome: Option<String>,
    seconds: f64,
    route: Option<String>,
    attempts: Vec<Attempt>,
}

#[derive(Deserialize)]
struct Attempt {
    upstream: String,
    status: Option<u16>,
    error: Option<String>,
    connect_seconds: Option<f64>,
    header_seconds: Option<f64>,
    seconds: Option<f64>,
}

/// The line that takes the place of those which the balancer could not queue.
#[derive(Deserialize)]
struct Dropped {
    dropped: u64,
}

pub async fn run(args: args::Tail) -> Result<(), Error> {
    let client = AdminClient::find(&args.target)?;
    let mut lines = client.stream(&target(&args), args.token.token_file.as_deref()).await?;
    writeln!(io::stderr(), "waiting for traffic; press Ctrl-C to stop")?;
    let mut remaining = args.count.unwrap_or(u64::MAX);
    while remaining > 0 {
        let line = lines.next().await?;
        if line.is_empty() {
            continue;
        }
        if let Ok(Dropped { dropped }) = serde_json::from_slice(&line) {
            writeln!(
                io::stderr(),
                "{dropped} lines were dropped, because they came faster than they were read"
            )?;
            continue;
        }
        let entry: Entry = client.parse(&line)?;
        let text = if args.json {
            String::from_utf8_lossy(&line).into_owned()
        } else {
            printable(&entry.to_string())
        };
        writeln!(io::stdout(), "{text}")?;
        remaining -= 1;
    }
    Ok(())
}

/// Returns the target of the request to the admin listener.
fn target(args: &args::Tail) -> String {
    let list = |items: &[String]| if items.is_empty() { None } else { Some(items.join(",")) };
    let parameters = [
        ("listener", args.listener.clone()),
        ("route", args.route.clone()),
        ("status", list(&args.status)),
        ("client", list(&args.client)),
        ("slower_than", args.slower_than.map(|time| time.to_string())),
    ];
    let encode = |(name, value): (&str, Option<String>)| {
        Some(format!("{name}={}", utf8_percent_encode(&value?, NON_ALPHANUMERIC)))
    };
    let query: Vec<_> = parameters.into_iter().filter_map(encode).collect();
    format!("/tail?{}", query.join("&"))
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} ", self.time, self.listener, self.client)?;
        match self {
            Self { method: Some(method), target: Some(target), host, .. } => {
                write!(f, "{method} {}{target}", host.as_deref().unwrap_or_default())?;
            }
            Self { name: Some(name), r#type: Some(record_type), .. } => {
                write!(f, "{record_type} {name}")?
            }
            _ => f.write_str(&self.protocol)?,
        }
        let result = self.status.map(|status| status.to_string()).or(self.outcome.clone());
        write!(f, " {} {}", result.unwrap_or_default(), Milliseconds(self.seconds))?;
        if let Some(route) = &self.route {
            write!(f, " route={route:?}")?;
        }
        self.attempts.iter().try_for_each(|attempt| write!(f, " -> {attempt}"))
    }
}

impl Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.upstream)?;
        if let Some(status) = self.status {
            write!(f, " {status}")?;
        }
        if let Some(error) = &self.error {
            write!(f, " {error}")?;
        }
        if let Some(seconds) = self.seconds {
            write!(f, " {}", Milliseconds(seconds))?;
        }
        if let (Some(connect), Some(header)) = (self.connect_seconds, self.header_seconds) {
            write!(f, " (connect {}, header {})", Milliseconds(connect), Milliseconds(header))?;
        }
        Ok(())
    }
}

/// Displays a number of seconds in milliseconds.
struct Milliseconds(f64);

impl Display for Milliseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1}ms", self.0 * 1e3)
    }
}
