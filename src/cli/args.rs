//! The commands and their flags. clap shows the doc comments of commands and flags in `--help`.

use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};

use super::{
    flag_parsers::{admin_address, examples, listener, log_format, log_level, parse},
    traffic_args::Traffic,
};
use crate::{
    config::{
        self, Admin, Config, ConfigDuration, ErrorLog, ErrorLogFormat, Listen, ListenAddress,
        Listener, NonZeroDuration, Protocol, UpstreamAddress,
    },
    loader::{ConfigInput, Format},
};

/// A TCP, UDP, HTTP, DNS and NTP load balancer with health checks and zero-downtime reloads.
#[derive(Parser)]
#[command(name = "evenkeel", version, after_help = examples(&[
    "evenkeel demo",
    "evenkeel check -c evenkeel.toml && evenkeel run -c evenkeel.toml",
    "evenkeel status -c evenkeel.toml",
]))]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,

    /// The lowest severity to log: error, warn, info or debug
    #[arg(long, global = true, env = "EVENKEEL_LOG_LEVEL", default_value = "info", value_name = "LEVEL", value_parser = log_level)]
    log_level: config::LogLevel,
    /// The format of the log: text, json or nginx
    #[arg(long, global = true, env = "EVENKEEL_LOG_FORMAT", default_value = "text", value_name = "FORMAT", value_parser = log_format)]
    log_format: ErrorLogFormat,
}

impl Args {
    /// Returns the settings for the main error log.
    pub fn log(&self) -> ErrorLog {
        let destination = match &self.command {
            Command::Run(run) => run.log_output.clone().unwrap_or_default(),
            _ => ErrorLog::default(),
        };
        ErrorLog { level: Some(self.log_level), format: Some(self.log_format), ..destination }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the balancer in the foreground, and reload when the config changes
    #[command(after_help = examples(&[
        "evenkeel run -c evenkeel.toml",
        "evenkeel run --listen http://:8080 --upstream app-1:80 --upstream app-2:80",
    ]))]
    Run(Run),
    /// Validate a config without binding ports, sending traffic or resolving names
    #[command(after_help = examples(&["evenkeel check -c evenkeel.toml", "evenkeel check -c /etc/nginx/nginx.conf"]))]
    Check(Check),
    /// Show how a config routes a request, a connection or a query, without sending it
    #[command(after_help = examples(&[
        "evenkeel explain -c nginx.conf https://example.com/api/users",
        "evenkeel explain -X POST -H 'X-Canary: 1' --client 10.0.0.7 http://localhost:8080/ --json",
        "evenkeel explain tls://db.example.com:5432",
        "evenkeel explain dns:www.example.com --type AAAA",
    ]))]
    Explain(Box<Explain>),
    /// Convert an nginx.conf, or one file of its conf.d, to equivalent TOML
    #[command(after_help = examples(&["evenkeel import /etc/nginx/nginx.conf > evenkeel.toml"]))]
    Import {
        /// The nginx config file
        file: PathBuf,
    },
    /// Start built-in upstreams and a balancer on loopback, and print commands to try
    #[command(after_help = examples(&["evenkeel demo"]))]
    Demo,
    /// Show the upstreams and listeners of a running balancer
    #[command(after_help = examples(&["evenkeel status --watch", "evenkeel status --admin 192.0.2.1:9900 --json"]))]
    Status(Status),
    /// Stop sending new traffic to an upstream, until it is restored or the balancer restarts
    #[command(after_help = examples(&[
        "evenkeel drain 192.0.2.7:8080 --pool web --token-file admin.token",
        "evenkeel drain app-1 --admin unix:/run/evenkeel/admin.sock --wait 5m",
    ]))]
    Drain(Drain),
    /// Send traffic to a drained upstream again
    #[command(after_help = examples(&["evenkeel restore app-1 -c evenkeel.toml"]))]
    Restore(Upstream),
    /// Print the requests and queries of a running balancer as they end
    #[command(after_help = examples(&["evenkeel tail --status 5xx", "evenkeel tail --listener web --slower-than 500ms --json"]))]
    Tail(Tail),
    /// Show or change the level of a running balancer's error log
    #[command(after_help = examples(&["evenkeel log-level debug", "evenkeel log-level --reset"]))]
    LogLevel(LogLevel),
    /// Exit with 0 if a running balancer is ready, and with 1 otherwise; for container health
    /// checks and keepalived
    #[command(after_help = examples(&["evenkeel probe", "evenkeel probe --pool dns", "evenkeel probe --live --admin :9900"]))]
    Probe(Probe),
    #[cfg(feature = "controller")]
    #[command(flatten)]
    Kubernetes(super::kubernetes::Command),
    /// Print a JSON Schema of the config, for editors
    #[command(after_help = examples(&["evenkeel schema > evenkeel.schema.json"]))]
    Schema,
    /// Print a shell completion script
    #[command(after_help = examples(&["source <(evenkeel completions bash)"]))]
    Completions {
        /// The shell to generate the script for
        shell: clap_complete::Shell,
    },
}

/// The flags that locate the admin listener of a running balancer.
#[derive(clap::Args)]
pub struct AdminTarget {
    /// The balancer's admin listener [default: the one in the config, or 127.0.0.1:9900]
    #[arg(long, env = "EVENKEEL_ADMIN", value_name = "ADDRESS", value_parser = admin_address)]
    pub admin: Option<UpstreamAddress>,

    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(clap::Args)]
pub struct AdminToken {
    /// A file with the admin token, which is needed over TCP but not over a Unix socket [default:
    /// the one in the config]
    #[arg(long, env = "EVENKEEL_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    pub file: Check,
    #[command(flatten)]
    pub traffic: Traffic,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Tail {
    /// Show only the traffic of this listener
    #[arg(long, value_name = "NAME")]
    pub listener: Option<String>,
    /// Show only the traffic of the route with this label, or with this name in the logs
    #[arg(long, value_name = "NAME")]
    pub route: Option<String>,
    /// Show only this status, such as 404, 5xx, 502-504 or NXDOMAIN; may be repeated
    #[arg(long)]
    pub status: Vec<String>,
    /// Show only the clients with this address or in this network; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    pub client: Vec<String>,
    /// Show only what has taken longer than this
    #[arg(long, value_name = "DURATION", value_parser = parse::<ConfigDuration>)]
    pub slower_than: Option<ConfigDuration>,
    /// Exit after this many lines
    #[arg(short = 'n', long, value_name = "NUMBER")]
    pub count: Option<u64>,
    /// Print each line as JSON, with the fields of the JSON access log
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub token: AdminToken,
    #[command(flatten)]
    pub target: AdminTarget,
}

#[derive(clap::Args)]
pub struct LogLevel {
    /// The level to use until it is reset or the balancer restarts [default: show the level]
    #[arg(value_parser = log_level)]
    pub level: Option<config::LogLevel>,
    /// Go back to the configured level
    #[arg(long, conflicts_with = "level")]
    pub reset: bool,
    #[command(flatten)]
    pub token: AdminToken,
    #[command(flatten)]
    pub target: AdminTarget,
}

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    pub target: AdminTarget,

    /// Print the JSON from /status instead of tables
    #[arg(long)]
    pub json: bool,

    /// Refresh the output every second
    #[arg(short, long, conflicts_with = "json")]
    pub watch: bool,
}

#[derive(clap::Args)]
pub struct Probe {
    #[command(flatten)]
    pub target: AdminTarget,

    /// Check liveness instead of readiness; a balancer that is shutting down is still alive
    #[arg(long)]
    pub live: bool,

    /// Also require that this pool has an upstream that is up; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "live")]
    pub pool: Vec<String>,
}

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    pub upstream: Upstream,

    /// Wait up to this long for the upstream to become idle, and fail if it does not
    #[arg(long, value_name = "DURATION", value_parser = parse::<ConfigDuration>)]
    pub wait: Option<ConfigDuration>,
}

#[derive(clap::Args)]
#[expect(clippy::struct_field_names, reason = "the field names the argument")]
pub struct Upstream {
    /// The upstream's address or host name; without a port, every upstream on that host
    pub upstream: String,

    /// Change the upstream only in this pool [default: in every pool]
    #[arg(long, value_name = "NAME")]
    pub pool: Option<String>,

    #[command(flatten)]
    pub token: AdminToken,

    #[command(flatten)]
    pub target: AdminTarget,
}

#[derive(clap::Args)]
pub struct ConfigFile {
    #[arg(
        short,
        long,
        value_name = "FILE",
        help = "The config file [default: $EVENKEEL_CONFIG, or /etc/evenkeel/evenkeel.toml; run, check and explain fall back to /etc/nginx/nginx.conf]"
    )]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub fn path(&self) -> PathBuf {
        self.given().unwrap_or_else(|| DEFAULT_CONFIG.into())
    }

    /// Returns whether `--config` or `EVENKEEL_CONFIG` names a file.
    pub fn is_given(&self) -> bool {
        self.given().is_some()
    }

    fn given(&self) -> Option<PathBuf> {
        let from_environment =
            || std::env::var_os("EVENKEEL_CONFIG").filter(|path| !path.is_empty());
        self.config.clone().or_else(|| from_environment().map(PathBuf::from))
    }
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    file: ConfigFile,

    /// The config's format [default: detected from the file]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
}

impl Check {
    /// Returns the config to read. If none is named and the default does not exist, this falls back
    /// to nginx's default config.
    pub fn input(&self) -> ConfigInput {
        let path = self.file.path();
        let nginx_path = Path::new(DEFAULT_NGINX_CONFIG);
        let use_nginx = !self.file.is_given() && !path.exists() && nginx_path.exists();
        ConfigInput {
            format: self.format,
            ..ConfigInput::from_path(if use_nginx { nginx_path } else { &path })
        }
    }
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    file: Check,

    /// Reload only on SIGHUP, and not when the file changes
    #[arg(long)]
    pub no_watch: bool,
    /// Where the log goes: stderr, a file, or syslog:server=ADDRESS [default: stderr]
    #[arg(long, env = "EVENKEEL_LOG_OUTPUT", value_name = "DESTINATION", value_parser = ErrorLog::for_destination)]
    log_output: Option<ErrorLog>,
    /// The age at which a kept connection to an HTTP upstream is closed, unless its pool sets
    /// `keep_alive.max_age` [default: no limit]
    #[arg(long, env = "EVENKEEL_KEEP_ALIVE_MAX_AGE", value_name = "DURATION", value_parser = parse::<NonZeroDuration>)]
    keep_alive_max_age: Option<NonZeroDuration>,

    #[arg(
        help = "Serve one listener without a config file, such as tcp://:5432 or http://127.0.0.1:8080"
    )]
    #[arg(long, value_name = "PROTOCOL://ADDRESS", value_parser = listener, requires = "upstream", conflicts_with_all = ["config", "format", "no_watch"])]
    listen: Option<(Protocol, Listen)>,

    /// An upstream for --listen; repeat the flag for each upstream
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::<UpstreamAddress>, requires = "listen", conflicts_with = "config")]
    upstream: Vec<UpstreamAddress>,

    #[arg(
        help = "The address for the admin listener [default: `admin.listen` in a TOML config, or $EVENKEEL_ADMIN for other formats]"
    )]
    #[arg(long, value_name = "ADDRESS", value_parser = parse::<ListenAddress>)]
    admin: Option<ListenAddress>,
}

impl Run {
    pub fn input(&self) -> ConfigInput {
        ConfigInput {
            admin: self.admin.clone(),
            fallback_admin: admin_from_environment(),
            default_max_age: self.keep_alive_max_age,
            ..self.file.input()
        }
    }

    /// Returns the config that `--listen` and `--upstream` describe, or `None` without those flags.
    /// The config has not been validated.
    pub fn inline_config(&self) -> Option<Config> {
        let (protocol, listen) = self.listen.clone()?;
        let upstreams = self.upstream.iter().cloned().map(Into::into).collect();
        let listeners = vec![Listener::new(protocol, listen, upstreams)];
        Some(Config {
            listeners,
            admin: self.admin.clone().map(Admin::new),
            default_max_age: self.keep_alive_max_age,
            ..Config::default()
        })
    }
}

/// Returns the address in `EVENKEEL_ADMIN`, if an admin listener can listen on it. Other commands
/// use the same variable to find a balancer, which may be on another host, so an address that
/// cannot be listened on is only a warning.
pub fn admin_from_environment() -> Option<ListenAddress> {
    let text = std::env::var("EVENKEEL_ADMIN").ok().filter(|text| !text.is_empty())?;
    match parse(&text) {
        Ok(address) => Some(address),
        Err(error) => {
            tracing::warn!(
                "ignoring EVENKEEL_ADMIN, which is not an address to listen on: {error}"
            );
            None
        }
    }
}

const DEFAULT_CONFIG: &str = "/etc/evenkeel/evenkeel.toml";

pub const DEFAULT_NGINX_CONFIG: &str = "/etc/nginx/nginx.conf";
