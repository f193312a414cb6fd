//! Writes a record of the error log as text, as JSON, or as nginx does.

use std::io::{self, Write};

use jiff::Timestamp;
use tracing::Level;

use super::{FieldValue, Record};
use crate::{
    config::{ErrorLogFormat, Style},
    observe::local_time,
};

/// Appends the line for `record`, without its newline.
pub fn write(record: &Record, format: ErrorLogFormat, style: Style, line: &mut Vec<u8>) {
    let now = Timestamp::now();
    // Writing to memory does not fail.
    let _ = match format {
        ErrorLogFormat::Text => write_text(record, now, style, line),
        ErrorLogFormat::Json => write_json(record, now, line),
        ErrorLogFormat::Nginx => write_nginx(record, now, line),
    };
}

fn write_text(record: &Record, now: Timestamp, style: Style, line: &mut Vec<u8>) -> io::Result<()> {
    let level = record.severity.native;
    match style {
        Style::Plain => write!(line, "{now:.6} {level:>5} ")?,
        Style::Coloured => {
            write!(line, "\x1b[2m{now:.6}\x1b[0m \x1b[{}m{level:>5}\x1b[0m ", colour(level))?;
        }
    }
    // A report about a config has several lines. Text from a peer has been escaped already.
    for (index, part) in record.message.split('\n').enumerate() {
        if index > 0 {
            line.push(b'\n');
        }
        write_printable(part, line)?;
    }
    for (name, value) in &record.fields {
        write!(line, " {name}=")?;
        write_value(value, line)?;
    }
    Ok(())
}

fn write_json(record: &Record, now: Timestamp, line: &mut Vec<u8>) -> io::Result<()> {
    write!(line, r#"{{"timestamp":"{now:.6}","level":"{}","message":"#, record.severity.native)?;
    serde_json::to_writer(&mut *line, &record.message)?;
    for (name, value) in &record.fields {
        write!(line, r#","{name}":"#)?;
        match value {
            FieldValue::Word(text) | FieldValue::Text(text) => {
                serde_json::to_writer(&mut *line, text)?;
            }
            FieldValue::Scalar(scalar) => write!(line, "{scalar}")?,
        }
    }
    line.write_all(b"}")
}

fn write_nginx(record: &Record, now: Timestamp, line: &mut Vec<u8>) -> io::Result<()> {
    let time = local_time(now);
    let process = std::process::id();
    let thread = rustix::thread::gettid().as_raw_nonzero();
    let level = record.severity.nginx;
    write!(line, "{} [{level}] {process}#{thread}: ", time.strftime("%Y/%m/%d %H:%M:%S"))?;
    if let Some(text) = &record.nginx_text {
        return write_printable(text, line);
    }
    write_printable(&record.message, line)?;
    for (name, value) in &record.fields {
        write!(line, ", {name}: ")?;
        write_value(value, line)?;
    }
    Ok(())
}

fn write_value(value: &FieldValue, line: &mut Vec<u8>) -> io::Result<()> {
    match value {
        FieldValue::Word(word) => write_printable(word, line),
        FieldValue::Text(text) => write!(line, "{text:?}"),
        FieldValue::Scalar(scalar) => write!(line, "{scalar}"),
    }
}

/// Appends `text` with its control characters escaped, so that it can neither begin another line
/// nor steer a terminal.
fn write_printable(text: &str, line: &mut Vec<u8>) -> io::Result<()> {
    for character in text.chars() {
        if character.is_control() {
            write!(line, "{}", character.escape_default())?;
        } else {
            line.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }
    Ok(())
}

/// Returns the ANSI code of the level's colour.
fn colour(level: Level) -> u8 {
    match level {
        Level::ERROR => 31,
        Level::WARN => 33,
        Level::INFO => 32,
        _ => 34,
    }
}
