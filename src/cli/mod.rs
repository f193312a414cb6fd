//! The command line, and everything else that belongs to the process and not to the library:
//! signals, upgrades, the error log, resource limits, the user, and systemd.
//!
//! `args.rs` declares the commands, and [`main`] dispatches them. When the binary is invoked as
//! `nginx`, the `nginx/` module handles the command line instead.

mod admin_client;
mod args;
mod binary;
mod check;
mod control_thread;
mod demo;
mod drain;
mod error;
mod explain;
mod flag_parsers;
#[cfg(feature = "controller")]
mod kubernetes;
mod log;
mod log_level;
mod nginx;
mod panic;
mod pid_file;
mod probe;
mod reload;
mod run;
mod signals;
mod status;
mod systemd;
mod table;
mod tail;
mod traffic_args;
mod upgrade;
mod upstream_lists;
mod user;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser};

use self::{
    args::{Args, Command},
    control_thread::on_control_thread,
    error::Error,
};
use crate::{config, runtime::set_collector};

/// Runs the command in the process's arguments, and returns its exit status.
#[must_use]
pub fn main() -> ExitCode {
    // A forced collection would also return the memory that steady load is about to use again.
    set_collector(|| mimalloc::collect(false));
    if nginx::is_invoked() {
        return nginx::main();
    }
    let args = Args::parse();
    // This modifies the environment, so it must run before the first thread is started.
    let sockets = systemd::sockets();
    log::install(&[args.log()]);
    let outcome = match args.command {
        Command::Run(args) => on_control_thread(run::from_args(args, sockets))
            .inspect_err(|error| upgrade::report_failure(error)),
        Command::Check(args) => check::check(&args.input()),
        Command::Explain(args) => on_control_thread(explain::run(*args)),
        Command::Import { file } => check::import(&file),
        #[cfg(feature = "controller")]
        Command::Kubernetes(command) => command.run(),
        Command::Demo => on_control_thread(demo::run()),
        Command::Status(args) => on_control_thread(status::show(args)),
        Command::LogLevel(args) => on_control_thread(log_level::run(args)),
        Command::Tail(args) => on_control_thread(tail::run(args)),
        Command::Probe(args) => on_control_thread(probe::run(args)),
        Command::Drain(args) => on_control_thread(drain::drain(args)),
        Command::Restore(args) => on_control_thread(drain::restore(args)),
        Command::Schema => {
            writeln!(io::stdout(), "{:#}", config::schema::generate()).map_err(Error::from)
        }
        Command::Completions { shell } => completions(shell),
    };
    let error = match outcome {
        // A reader that closes our output early, as `head` does, is not a failure.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => None,
        outcome => outcome.err(),
    };
    if let Some(error) = &error {
        log::log_fatal_error(error);
        log::print_final_error(error, error.report());
    }
    log::finish();
    if error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn completions(shell: clap_complete::Shell) -> Result<(), Error> {
    // The script is buffered, because clap_complete panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "evenkeel", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
