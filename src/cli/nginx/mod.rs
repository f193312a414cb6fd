//! The command line when the binary is invoked as `nginx`. It has nginx's flags, messages, signals
//! and pid file, so that existing scripts and images keep working.

mod container;
mod daemon;
mod flags;
mod templates;

use std::{
    collections::HashSet,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use clap::Parser;

use self::{flags::Flags, templates::TempExpansion};
use super::{
    args,
    control_thread::on_control_thread,
    error::Error,
    flag_parsers::log_level,
    log,
    pid_file::PidFile,
    reload::{ReloadOn, Reloader},
    run::{Origin, Process},
    systemd,
    upgrade::{self, Procedure},
    user,
};
use crate::{
    config::UsedBy,
    loader::{ConfigInput, ConfigSource},
    nginx::{CONFIGURE_ARGUMENTS, FEATURE_ARGUMENTS, ProcessSettings, VERSION},
    observe::override_level,
};

/// Returns whether the binary was invoked under one of nginx's names.
pub fn is_invoked() -> bool {
    let called = std::env::args_os().next().unwrap_or_default();
    Path::new(&called).file_name().is_some_and(|name| name == "nginx" || name == "nginx-debug")
}

pub fn main() -> ExitCode {
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        Err(error) => {
            // clap reports `-h` as an error too, but prints it to stdout.
            let has_failed = error.print().is_err() || error.use_stderr();
            return if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    let outcome = match flags.signal {
        _ if flags.version || flags.build => show_version(&flags),
        _ if flags.expand_templates => {
            templates::expand();
            Ok(ExitCode::SUCCESS)
        }
        _ if flags.test || flags.dump => test(&flags),
        Some(name) => send(&flags, name),
        None => start(&flags).inspect_err(|error| upgrade::report_failure(error)),
    };
    outcome.unwrap_or_else(|error| {
        let _ = io::stderr().write_all(emerg_lines(&error).as_bytes());
        ExitCode::FAILURE
    })
}

/// Implements `-v` and `-V`.
fn show_version(flags: &Flags) -> Result<ExitCode, Error> {
    let mut text =
        format!("nginx version: nginx/{VERSION} (evenkeel {})\n", env!("CARGO_PKG_VERSION"));
    if flags.build {
        text += "this is evenkeel, which reads nginx's config and follows that version's defaults\nbuilt with rustls\n";
        text.extend([
            "TLS SNI support enabled\nconfigure arguments: ",
            CONFIGURE_ARGUMENTS,
            FEATURE_ARGUMENTS,
            "\n",
        ]);
    }
    io::stderr().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Implements `-t` and `-T`.
fn test(flags: &Flags) -> Result<ExitCode, Error> {
    let _expansion = TempExpansion::expand();
    let input = flags.input(templates::stream_files());
    let path = input.path.display();
    let mut stderr = io::stderr();
    let source = match validate(&input) {
        Ok(source) => source,
        Err(error) => {
            writeln!(
                stderr,
                "{}nginx: configuration file {path} test failed",
                emerg_lines(&error)
            )?;
            return Ok(ExitCode::FAILURE);
        }
    };
    if !flags.quiet {
        for warning in source.warnings() {
            writeln!(stderr, "nginx: [warn] {warning}")?;
        }
        writeln!(
            stderr,
            "nginx: the configuration file {path} syntax is ok\nnginx: configuration file {path} test is successful"
        )?;
    }
    if flags.dump {
        dump(&source)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn validate(input: &ConfigInput) -> Result<ConfigSource, Error> {
    let source = input.read()?;
    let config = source.load(UsedBy::Binary).outcome?.config;
    user::check(&source, &config)?;
    Ok(source)
}

/// Prints each file of the config once. Text that is not from a file, such as `-g`, is left out.
fn dump(source: &ConfigSource) -> io::Result<()> {
    let Some(translation) = source.translation() else { return Ok(()) };
    let mut printed = HashSet::new();
    for text in &translation.sources {
        if Path::new(&text.name).exists() && printed.insert(&text.name) {
            writeln!(io::stdout(), "# configuration file {}:\n{}", text.name, text.content)?;
        }
    }
    Ok(())
}

/// Implements `-s`. The config is read to find the pid file.
fn send(flags: &Flags, name: flags::SignalName) -> Result<ExitCode, Error> {
    let source = flags.input(templates::stream_files()).read()?;
    source.parse(UsedBy::Binary)?;
    PidFile::signal(&settings(&source), name.signal())?;
    Ok(ExitCode::SUCCESS)
}

/// Starts the balancer, in this process or as a daemon.
fn start(flags: &Flags) -> Result<ExitCode, Error> {
    // This modifies the environment, so it must run before the first thread is started.
    let origin = Origin::find(systemd::sockets()?)?;
    // An upgrade keeps the results of the templates, as a reload does.
    if !origin.is_upgrade() {
        templates::expand_at_start();
    }
    let input = flags.input(templates::stream_files());
    let source = input.read()?;
    let config = source.parse(UsedBy::Binary)?;
    let settings = settings(&source);
    if settings.is_daemon && !daemon::is_daemon() && !origin.is_upgrade() {
        return Ok(daemon::start(&config)?);
    }
    // The binary's file may have another name, and `pgrep nginx` would not find the process then.
    rustix::thread::set_name(c"nginx").map_err(io::Error::from)?;
    let pid_file = PidFile::draft(&settings);
    let warning = if origin.is_upgrade() { None } else { user::switch(&source, &config)? };
    // `serve` reads the config again, so these need not take memory while it runs.
    drop(source);
    drop(config);
    let level = std::env::var("EVENKEEL_LOG_LEVEL").ok().and_then(|text| log_level(&text).ok());
    override_level(level);
    log::install(&settings.error_logs);
    if let Some(warning) = warning {
        warn_at_start(warning);
    }
    let outcome = on_control_thread(serve(input, pid_file, origin));
    // The caller prints the error to stderr. A log file needs its own copy.
    if let Err(error) = &outcome {
        log::log_fatal_error(error);
    }
    log::finish();
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Starts the server, announces that it is ready, and serves until it is stopped.
async fn serve(input: ConfigInput, pid_file: PidFile, origin: Origin) -> Result<(), Error> {
    let initial = Reloader::start(
        ConfigInput { fallback_admin: args::admin_from_environment(), ..input },
        ReloadOn::FileChange,
    )?;
    initial.source.warnings().iter().for_each(|warning| warn_at_start(warning));
    let is_upgrade = origin.is_upgrade();
    let process = Process::with_file(initial, origin, Procedure::Nginx(pid_file)).await?;
    // The old process of an upgrade has left the terminal already.
    if !is_upgrade {
        daemon::notify_ready()?;
    }
    process.serve().await
}

/// Logs a warning, and also prints it if the log would not show it on stderr. nginx does the same
/// while it starts.
fn warn_at_start(warning: &str) {
    tracing::warn!("{warning}");
    if !log::shows_warnings_on_stderr() {
        let _ = writeln!(io::stderr(), "nginx: [warn] {warning}");
    }
}

fn settings(source: &ConfigSource) -> ProcessSettings {
    source.translation().map(|translation| translation.process.clone()).unwrap_or_default()
}

/// Formats an error as nginx's `[emerg]` lines, which scripts search for.
fn emerg_lines(error: &Error) -> String {
    let Error::Config(report) = error else { return format!("nginx: [emerg] {error}\n") };
    report.nginx_messages().map(|message| format!("nginx: [emerg] {message}") + "\n").collect()
}
