//! The command line, and all that belongs to the process: signals, the log, limits.

mod args;
mod demo;
mod reload;
mod run;
mod signals;

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    process::ExitCode,
};

use clap::Parser;

use self::args::{Args, Command};
use crate::{
    config::{Report, Style},
    server::StartError,
    source::Source,
};

#[must_use]
pub fn main() -> ExitCode {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(matches!(style(), Style::Coloured))
        .with_target(false)
        .with_max_level(args.log_level)
        .log_internal_errors(false)
        .init();
    let outcome = match args.command {
        Command::Run(run) => on_control_thread(run::from_args(run)),
        Command::Check(file) => check(&file.path()),
        Command::Demo => on_control_thread(demo::run()),
    };
    let message = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Error::Config(report)) => report.render(style()),
        Err(error) => format!("error: {error}"),
    };
    let _ = writeln!(io::stderr(), "{message}");
    ExitCode::FAILURE
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Config(Report),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("a worker has died")]
    WorkerDied,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Self::Config(report)
    }
}

fn check(path: &Path) -> Result<(), Error> {
    let (config, _) = Source::read(path)?.load().outcome?;
    let count =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (listeners, pools) =
        (count(config.listeners.len(), "listener"), count(config.all_pools().len(), "pool"));
    Ok(writeln!(io::stdout(), "{}: ok ({listeners}, {pools})", path.display())?)
}

/// The main thread is the control thread.
fn on_control_thread(command: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = crate::runtime::local_runtime()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn style() -> Style {
    let wanted = io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if wanted { Style::Coloured } else { Style::Plain }
}
