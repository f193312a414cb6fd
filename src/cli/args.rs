//! Commands and flags.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use serde::{Deserialize, de::IntoDeserializer};
use tracing::level_filters::LevelFilter;

use crate::config::{Admin, Config, Listen, ListenAddress, Listener, Protocol, UpstreamAddress};

/// A TCP, UDP, HTTP, DNS and NTP load balancer with health checks and reloads that drop nothing.
#[derive(Parser)]
#[command(name = "evenkeel", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,

    /// The least severe lines to log: error, warn, info or debug
    #[arg(
        long,
        global = true,
        env = "EVENKEEL_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    pub log_level: LevelFilter,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve in the foreground, and follow changes to the config
    #[command(after_help = "Examples:\n  evenkeel run -c evenkeel.toml\n  \
        evenkeel run --listen http://:8080 --upstream app-1:80 --upstream app-2:80")]
    Run(Run),
    /// Validate a config; binds nothing, sends nothing, resolves no name
    Check(ConfigFile),
    /// Start built-in upstreams and a balancer on loopback, and print commands to try
    Demo,
}

#[derive(clap::Args)]
pub struct ConfigFile {
    #[arg(
        short,
        long,
        value_name = "FILE",
        help = "The config [default: $EVENKEEL_CONFIG, else /etc/evenkeel/evenkeel.toml]"
    )]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub fn path(&self) -> PathBuf {
        let from_environment = || {
            std::env::var_os("EVENKEEL_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
        };
        self.config
            .clone()
            .or_else(from_environment)
            .unwrap_or_else(|| "/etc/evenkeel/evenkeel.toml".into())
    }
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub file: ConfigFile,

    /// Reload only on HUP, and not when the file changes
    #[arg(long)]
    pub no_watch: bool,

    #[arg(help = "Serve one listener with no file, such as tcp://:5432 or http://127.0.0.1:8080")]
    #[arg(long, value_name = "PROTOCOL://ADDRESS", value_parser = listener, requires = "upstream", conflicts_with_all = ["config", "no_watch"])]
    listen: Option<(Protocol, Listen)>,

    /// An upstream for --listen; repeat it for each
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::<UpstreamAddress>, requires = "listen", conflicts_with = "config")]
    upstream: Vec<UpstreamAddress>,

    /// The admin address for --listen
    #[arg(long, value_name = "ADDRESS", value_parser = parse::<ListenAddress>, requires = "listen", conflicts_with = "config")]
    admin: Option<ListenAddress>,
}

impl Run {
    /// The config that `--listen` stands for. It has yet to be validated.
    pub fn inline_config(&self) -> Option<Config> {
        let (protocol, listen) = self.listen.clone()?;
        let upstreams = self.upstream.iter().cloned().map(Into::into).collect();
        let listeners = vec![Listener::new(protocol, listen, upstreams)];
        Some(Config {
            listeners,
            admin: self.admin.clone().map(|listen| Admin { listen }),
            ..Config::default()
        })
    }
}

fn listener(text: &str) -> Result<(Protocol, Listen), ParseError> {
    let (protocol, address) = text.split_once("://").ok_or_else(|| {
        serde::de::Error::custom("expected a protocol and an address, such as tcp://:5432")
    })?;
    Ok((parse(&protocol.to_ascii_lowercase())?, parse(address)?))
}

/// Reads a flag's value as it would be read in a config.
fn parse<T: for<'de> Deserialize<'de>>(text: &str) -> Result<T, ParseError> {
    T::deserialize(text.into_deserializer())
}

type ParseError = serde::de::value::Error;
