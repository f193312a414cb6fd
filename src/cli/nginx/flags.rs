//! nginx's command-line flags.

use std::path::{Path, PathBuf};

use rustix::process::Signal;

use crate::{
    cli::{args::DEFAULT_NGINX_CONFIG, flag_parsers::log_format},
    config::{ErrorLog, ErrorLogFormat, LogLevel},
    loader::{ConfigInput, Format},
    nginx::Options,
};

/// This is evenkeel, running as a replacement for nginx. Invoke it as `evenkeel` for more commands.
#[derive(clap::Parser)]
#[command(name = "nginx", disable_help_flag = true, args_override_self = true)]
#[expect(clippy::struct_excessive_bools, reason = "they are nginx's own flags")]
pub struct Flags {
    /// The config file [default: /etc/nginx/nginx.conf]
    #[arg(short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The prefix for relative paths [default: the config's directory]
    #[arg(short, value_name = "DIRECTORY")]
    prefix: Option<PathBuf>,
    /// The error log, unless the config names one [default: stderr]
    #[arg(short, value_name = "FILE")]
    error_log: Option<PathBuf>,
    /// Global directives to read before the config file
    #[arg(short, value_name = "DIRECTIVES")]
    globals: Option<String>,
    /// Test the config, and exit
    #[arg(short)]
    pub test: bool,
    /// Test the config, print it, and exit
    #[arg(short = 'T')]
    pub dump: bool,
    /// Print nothing if the config test passes
    #[arg(short)]
    pub quiet: bool,
    /// Show the version, and exit
    #[arg(short)]
    pub version: bool,
    /// Show the version and the modules, and exit
    #[arg(short = 'V')]
    pub build: bool,
    /// Send a signal to the running process
    #[arg(short)]
    pub signal: Option<SignalName>,
    /// Expand the templates, and exit. The image's entrypoint uses this, and nginx has no such flag.
    #[arg(long, hide = true)]
    pub expand_templates: bool,
    /// Show this help
    #[arg(short, short_alias = '?', action = clap::ArgAction::Help)]
    help: Option<bool>,
}

/// The argument of `-s`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum SignalName {
    Reload,
    Quit,
    Stop,
    Reopen,
}

impl Flags {
    /// Returns the config to read. `stream_files` is a glob of files to read as the `stream` block,
    /// if the config has none.
    pub fn input(&self, stream_files: Option<String>) -> ConfigInput {
        let nginx = Options {
            prefix: self.prefix(),
            globals: self.globals.clone(),
            stream_files,
            error_log: Some(self.error_log()),
        };
        let path = match &self.config {
            Some(path) => self.under_prefix(path),
            None => DEFAULT_NGINX_CONFIG.into(),
        };
        ConfigInput { format: Some(Format::Nginx), nginx, ..ConfigInput::from_path(&path) }
    }

    /// Returns the error log for a config that names none: the file of `-e`, or else stderr.
    fn error_log(&self) -> ErrorLog {
        let file = self.error_log.as_ref().filter(|path| path.as_os_str() != "stderr");
        let format =
            std::env::var("EVENKEEL_LOG_FORMAT").ok().and_then(|text| log_format(&text).ok());
        let format = format.unwrap_or(ErrorLogFormat::Nginx);
        ErrorLog {
            path: file.map(|path| self.under_prefix(path).into()),
            syslog: None,
            level: Some(LogLevel::Error),
            format: Some(format),
        }
    }

    fn under_prefix(&self, path: &Path) -> PathBuf {
        self.prefix().unwrap_or_default().join(path)
    }

    fn prefix(&self) -> Option<PathBuf> {
        std::path::absolute(self.prefix.as_ref()?).ok()
    }
}

impl SignalName {
    pub fn signal(self) -> Signal {
        match self {
            Self::Reload => Signal::HUP,
            Self::Quit => Signal::QUIT,
            Self::Stop => Signal::TERM,
            Self::Reopen => Signal::USR1,
        }
    }
}
