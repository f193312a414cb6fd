//! `evenkeel status`, which prints the `/status` of a running balancer as tables or as JSON.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use clap::builder::styling::{AnsiColor, Style};

use super::{
    admin_client::AdminClient,
    args,
    error::Error,
    table::{Cell, Table, printable},
};
use crate::server::status::{
    CertificateState, CertificateStatus, Status, UpstreamError, UpstreamState, UpstreamStatus,
};

pub async fn show(args: args::Status) -> Result<(), Error> {
    let client = AdminClient::find(&args.target)?;
    let frame = async || {
        let json = client.get("/status").await?;
        let status = client.parse(&json)?;
        let mut text = Vec::new();
        if args.json {
            text.extend(json)
        } else {
            write_status(&mut text, &status)?
        }
        Ok::<_, Error>(text)
    };
    // anstream strips the colour codes if the output should not have colours.
    let mut out = anstream::stdout();
    if !args.watch {
        return Ok(out.write_all(&frame().await?)?);
    }
    loop {
        // An error does not end the watch, because the balancer may only be restarting.
        let text = frame().await.unwrap_or_else(|error| format!("{BAD}{error}{BAD:#}\n").into());
        if io::stdout().is_terminal() {
            io::stdout().write_all(CLEAR_SCREEN)?;
            out.write_all(fit_to_terminal(&text))?;
        } else {
            out.write_all(&[&text[..], b"\n"].concat())?;
        }
        out.flush()?;
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

/// Truncates `text` to the terminal's height, so that its first and most urgent lines stay visible.
fn fit_to_terminal(text: &[u8]) -> &[u8] {
    let rows =
        rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| usize::from(size.ws_row));
    // The last row is left for the cursor. A terminal of unknown size reports 0 rows.
    let Some(max_lines) = rows.checked_sub(1) else { return text };
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let len = lines.take(max_lines).map(<[u8]>::len).sum();
    &text[..len]
}

fn write_status(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let (headline, is_bad) = status.headline();
    let style = if is_bad { BAD } else { GOOD };
    let version = printable(&status.version);
    writeln!(
        out,
        "{style}{headline}{style:#}  (evenkeel {version}, config generation {})",
        status.config.generation
    )?;
    if status.draining {
        writeln!(out, "{WARNING}Shutting down.{WARNING:#}")?;
    }
    if let Some(error) = &status.config.error {
        writeln!(
            out,
            "{BAD}The last reload was rejected, and the old config is still in use:{BAD:#}"
        )?;
        for line in error.lines() {
            writeln!(out, "  {}", printable(line))?;
        }
    }
    for key in &status.config.needs_restart {
        writeln!(out, "{WARNING}The change to `{}` needs a restart.{WARNING:#}", printable(key))?;
    }
    writeln!(out)?;
    let mut upstreams: Vec<_> = status
        .pools
        .iter()
        .flat_map(|pool| pool.upstreams.iter().map(|upstream| (pool.name.as_str(), upstream)))
        .collect();
    // Upstreams that are down or draining come first.
    upstreams.sort_by_key(|(_, upstream)| upstream.state == UpstreamState::Up);
    write_upstreams(out, upstreams.into_iter())?;
    writeln!(out)?;
    let rows = status.listeners.iter().map(|listener| {
        [
            Cell::text(&listener.name),
            Cell::text(&listener.protocol),
            Cell::text(&listener.listen),
            Cell::text(listener.pool.as_deref().unwrap_or("-")),
            Cell::number(listener.active),
            Cell::number(listener.total),
            Cell::number(listener.errors),
        ]
    });
    Table::new(["LISTENER", "PROTOCOL", "ADDRESS", "POOL", "ACTIVE", "TOTAL", "ERRORS"], rows)
        .write(out)?;
    write_certificates(out, &status.certificates)?;
    write_events(out, status)?;
    write_fast_path(out, status)
}

fn write_certificates(out: &mut impl Write, certificates: &[CertificateStatus]) -> io::Result<()> {
    if certificates.is_empty() {
        return Ok(());
    }
    let rows = certificates.iter().map(|certificate| {
        let style = match certificate.state {
            CertificateState::Valid => GOOD,
            CertificateState::Failing => WARNING,
            CertificateState::Pending | CertificateState::Expired => BAD,
        };
        [
            Cell::text(certificate.hosts.join(",")),
            Cell::text(&certificate.issuer),
            Cell::styled(certificate.state.to_string(), style),
            Cell::text(certificate.expires.as_deref().unwrap_or("-")),
            Cell::text(&certificate.next_order),
            Cell::styled(certificate.error.as_deref().unwrap_or_default(), style),
        ]
    });
    writeln!(out)?;
    Table::new(["CERTIFICATE", "ISSUER", "STATE", "EXPIRES", "NEXT ORDER", "ERROR"], rows)
        .write(out)
}

fn write_events(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let events = status.recent_events();
    if events.is_empty() {
        return Ok(());
    }
    let rows = events.iter().map(|event| {
        let style = if event.is_failure { BAD } else { Style::new() };
        [Cell::text(event.time), Cell::text(&event.subject), Cell::styled(&event.text, style)]
    });
    writeln!(out)?;
    Table::new(["TIME", "SUBJECT", "EVENT"], rows).write(out)
}

/// Writes a line for each listener that the fast path concerns.
fn write_fast_path(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let mut separator = "\n";
    for listener in &status.listeners {
        let Some(fast_path) = &listener.fast_path else { continue };
        write!(out, "{separator}{} ", printable(&listener.name))?;
        separator = "";
        match &fast_path.reason {
            Some(reason) => writeln!(
                out,
                "{WARNING}stays on sockets{WARNING:#}, because {}.",
                printable(reason)
            )?,
            None => writeln!(
                out,
                "uses the fast path, which has forwarded {} datagrams.",
                fast_path.datagrams
            )?,
        }
    }
    Ok(())
}

/// Writes a table of upstreams. Each item is the name of a pool and one of its upstreams.
pub fn write_upstreams<'a>(
    out: &mut impl Write,
    upstreams: impl Iterator<Item = (&'a str, &'a UpstreamStatus)>,
) -> io::Result<()> {
    let rows = upstreams.map(|(pool, upstream)| {
        let style = match upstream.state {
            UpstreamState::Up => GOOD,
            UpstreamState::Down => BAD,
            UpstreamState::Draining => WARNING,
        };
        let address = &upstream.address;
        let address = match (&upstream.host, upstream.backup) {
            (Some(host), true) => format!("{address} ({host}, backup)"),
            (Some(host), false) => format!("{address} ({host})"),
            (None, true) => format!("{address} (backup)"),
            (None, false) => address.clone(),
        };
        let last_error = upstream.distinct_error().map(UpstreamError::summary);
        let reasons: Vec<_> = upstream.reason.iter().cloned().chain(last_error).collect();
        [
            Cell::text(pool),
            Cell::text(address),
            Cell::styled(upstream.state.to_string(), style),
            Cell::text(upstream.age()),
            Cell::number(upstream.weight.into()),
            Cell::number(upstream.active),
            Cell::number(upstream.total),
            Cell::number(upstream.failures),
            Cell::styled(
                reasons.join("; "),
                if upstream.reason.is_some() { style } else { Style::new() },
            ),
        ]
    });
    Table::new(
        ["POOL", "UPSTREAM", "STATE", "FOR", "WEIGHT", "ACTIVE", "TOTAL", "FAILURES", "REASON"],
        rows,
    )
    .write(out)
}

const GOOD: Style = AnsiColor::Green.on_default();
const WARNING: Style = AnsiColor::Yellow.on_default();
const BAD: Style = AnsiColor::Red.on_default().bold();

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Moves the cursor to the top left corner, and erases the screen.
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";
