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

use clap::{Parser, ValueEnum};
use tracing::level_filters::LevelFilter;

use self::{flags::Flags, templates::TempExpansion};
use super::{
    args,
    control_thread::on_control_thread,
    error::Error,
    log::{self, Log},
    pid_file::PidFile,
    reload::{self, ReloadOn, Reloader},
    run::{Origin, Process},
    signals::ReopenSignals,
    systemd,
    upgrade::{self, Procedure},
    user,
};
use crate::{
    config::PortPolicy,
    loader::{ConfigInput, ConfigSource},
    nginx::{CONFIGURE_ARGUMENTS, FEATURE_ARGUMENTS, ProcessSettings, VERSION},
    observe::LogTarget,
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
    let config = source.load(PortPolicy::Fixed).outcome?.config;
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
    source.parse(PortPolicy::Fixed)?;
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
    let config = source.parse(PortPolicy::Fixed)?;
    let settings = settings(&source);
    if settings.is_daemon && !daemon::is_daemon() && !origin.is_upgrade() {
        return Ok(daemon::start(&config)?);
    }
    let level = log_level(&settings);
    let target = log_target(flags, &settings);
    // The binary's file may have another name, and `pgrep nginx` would not find the process then.
    rustix::thread::set_name(c"nginx").map_err(io::Error::from)?;
    let pid_file = PidFile::draft(&settings);
    let warning = if origin.is_upgrade() { None } else { user::switch(&source, &config)? };
    // `serve` reads the config again, so these need not take memory while it runs.
    drop(source);
    drop(config);
    let log = Log::install(level, log_format(), &target);
    if let Some(warning) = warning {
        tracing::warn!("{warning}");
    }
    let outcome = on_control_thread(serve(input, pid_file, origin, &log));
    // The caller prints the error to stderr. A log file needs its own copy.
    if let (Err(error), LogTarget::File(_)) = (&outcome, &target) {
        tracing::error!("{error}");
    }
    log.finish(None);
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Starts the server, announces that it is ready, and serves until it is stopped.
async fn serve(
    input: ConfigInput,
    pid_file: PidFile,
    origin: Origin,
    log: &Log,
) -> Result<(), Error> {
    let initial = Reloader::start(
        ConfigInput { fallback_admin: args::admin_from_environment(), ..input },
        ReloadOn::FileChange,
    )?;
    reload::log_warnings(&initial.source);
    let mut reopen = ReopenSignals::install()?;
    let is_upgrade = origin.is_upgrade();
    let process = Process::with_file(initial, origin, Procedure::Nginx(pid_file)).await?;
    // The old process of an upgrade has left the terminal already.
    if !is_upgrade {
        daemon::notify_ready()?;
    }
    let reopen_on_signal = async {
        loop {
            reopen.next().await;
            log.reopen();
        }
    };
    tokio::select! {
        outcome = process.serve() => outcome,
        () = reopen_on_signal => Ok(()),
    }
}

fn settings(source: &ConfigSource) -> ProcessSettings {
    source.translation().map(|translation| translation.process.clone()).unwrap_or_default()
}

/// Returns the level of the log: from `EVENKEEL_LOG_LEVEL`, or else from the `error_log` directive.
fn log_level(settings: &ProcessSettings) -> LevelFilter {
    if let Ok(level) = std::env::var("EVENKEEL_LOG_LEVEL")
        && let Ok(level) = level.parse()
    {
        return level;
    }
    match settings.error_log.as_ref().map_or("error", |(_, level)| level) {
        "debug" => LevelFilter::DEBUG,
        "info" | "notice" => LevelFilter::INFO,
        "crit" | "alert" | "emerg" => LevelFilter::ERROR,
        // What nginx logs as an error, such as a failed upstream, is a warning here.
        _ => LevelFilter::WARN,
    }
}

fn log_format() -> log::Format {
    let name = std::env::var("EVENKEEL_LOG_FORMAT").unwrap_or_default();
    let ignore_case = true;
    log::Format::from_str(&name, ignore_case).unwrap_or(log::Format::Text)
}

/// Returns where the log goes: as the `error_log` directive says, or else `-e`, or else to stderr.
fn log_target(flags: &Flags, settings: &ProcessSettings) -> LogTarget {
    let path = match &settings.error_log {
        Some((path, _)) => Some(path.clone()),
        None => flags.error_log(),
    };
    match path {
        Some(path) if path != Path::new("stderr") => LogTarget::at(&path),
        _ => LogTarget::Stderr,
    }
}

/// Formats an error as nginx's `[emerg]` lines, which scripts search for.
fn emerg_lines(error: &Error) -> String {
    let Error::Config(report) = error else { return format!("nginx: [emerg] {error}\n") };
    let line = |(file, line, message): (_, Option<usize>, _)| match line {
        Some(line) => format!("nginx: [emerg] {message} in {file}:{line}\n"),
        None => format!("nginx: [emerg] {message} in {file}\n"),
    };
    report.messages().map(line).collect()
}
