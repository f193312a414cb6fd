//! `evenkeel check` and `evenkeel import`, which read a config without serving it.

use std::{
    io::{self, Write},
    path::Path,
};

use super::error::Error;
use crate::{
    config::UsedBy,
    loader::{ConfigInput, ConfigSource, Format, LoadedConfig},
    nginx::Severity,
};

/// Validates a config and the files that it names, and prints a summary.
pub fn check(input: &ConfigInput) -> Result<(), Error> {
    let source = input.read()?;
    let LoadedConfig { config, credentials, .. } = source.load(UsedBy::Binary).outcome?;
    write_notes(&source, &mut io::stdout())?;
    for warning in &credentials.warnings {
        writeln!(io::stdout(), "warning: {warning}")?;
    }
    let listeners = counted(config.listeners.len(), "listener");
    let pools = counted(config.all_pools().len(), "pool");
    Ok(writeln!(io::stdout(), "{}: ok ({listeners}, {pools})", input.path.display())?)
}

/// Prints an nginx.conf as TOML. This opens no certificate or log file, so it also works on a host
/// other than the one that the config is for.
pub fn import(path: &Path) -> Result<(), Error> {
    let input = ConfigInput { format: Some(Format::Nginx), ..ConfigInput::from_path(path) };
    let source = input.read()?;
    let config = source.parse(UsedBy::Binary)?;
    write_notes(&source, &mut io::stderr())?;
    Ok(io::stdout().write_all(input.print(&config.abbreviated())?.as_bytes())?)
}

fn write_notes(source: &ConfigSource, output: &mut impl Write) -> io::Result<()> {
    source.notes().iter().try_for_each(|(severity, note)| match severity {
        Severity::Info => writeln!(output, "note: {note}"),
        Severity::Warning => writeln!(output, "warning: {note}"),
    })
}

/// Returns, for example, "1 pool" or "2 pools".
fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}
