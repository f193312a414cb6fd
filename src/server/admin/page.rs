//! Renders the status page at `/`, which shows the data of `/status` as HTML. The page is complete
//! without JavaScript; its script only refreshes it.

use std::{
    fmt::{self, Display, Write},
    time::Duration,
};

use super::history::{History, POINTS, Rates, SeriesKey};
use crate::server::{
    distribution::{Distribution, Percentile},
    events::Event,
    status::{
        CertificateState, CertificateStatus, ListenerStatus, PoolStatus, Status, UpstreamState,
        UpstreamStatus,
    },
};

/// Returns the page. `nonce` must be the one in the response's Content-Security-Policy.
pub fn render(status: &Status, history: &History, nonce: &str) -> Result<String, fmt::Error> {
    let style = include_str!("page.css");
    let script = include_str!("page.js");
    let mut page = Page { html: String::new(), history };
    let (headline, has_down_upstream) = status.headline();
    write!(
        page.html,
        r#"<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<noscript><meta http-equiv="refresh" content="5"></noscript>
<link rel="icon" href="data:,">
<title>evenkeel: {headline}</title>
<style nonce="{nonce}">{style}</style>
<p id="stale" class="notice down" role="alert" hidden>evenkeel does not answer. This is its last known status.</p>
<main>
<h1 class="{}">{headline}</h1>
"#,
        if has_down_upstream { "down" } else { "" }
    )?;
    page.notices(status)?;
    page.certificate_notices(&status.certificates)?;
    page.pools(&status.pools)?;
    page.listeners(&status.listeners)?;
    page.events(status)?;
    write!(
        page.html,
        r#"</main>
<footer>Graphs span two minutes, with errors in red. Status classes and latencies span the last one to two minutes. <a href="status">/status</a> <a href="metrics">/metrics</a></footer>
<script nonce="{nonce}">{script}</script>
"#
    )?;
    Ok(page.html)
}

struct Page<'a> {
    html: String,
    history: &'a History,
}

impl Page<'_> {
    /// Writes the version, and notices about a shutdown, a rejected reload or a pending restart.
    fn notices(&mut self, Status { version, draining, config, .. }: &Status) -> fmt::Result {
        writeln!(
            self.html,
            r#"<p class="faint">evenkeel {version}, config generation {}</p>"#,
            config.generation
        )?;
        if *draining {
            writeln!(self.html, r#"<p class="notice draining">Shutting down.</p>"#)?;
        }
        if let Some(error) = &config.error {
            writeln!(
                self.html,
                r#"<div class="notice down">The last reload was rejected, so the previous config is still in use.<pre>{}</pre></div>"#,
                Escaped(error)
            )?;
        }
        for key in &config.needs_restart {
            writeln!(
                self.html,
                r#"<p class="notice draining">The change to <code>{key}</code> needs a restart.</p>"#
            )?;
        }
        Ok(())
    }

    /// Writes a notice for each ACME certificate that is missing, or that cannot be renewed.
    fn certificate_notices(&mut self, certificates: &[CertificateStatus]) -> fmt::Result {
        let troubled = certificates.iter().filter(|own| own.state != CertificateState::Valid);
        for CertificateStatus { hosts, state, error, .. } in troubled.take(MAX_ROWS) {
            write!(
                self.html,
                r#"<div class="notice down">The certificate for {} is {state}."#,
                Escaped(&hosts.join(", "))
            )?;
            if let Some(error) = error {
                write!(self.html, "<pre>{}</pre>", Escaped(error))?;
            }
            self.html.push_str("</div>\n");
        }
        Ok(())
    }

    /// Writes a table for each pool. Upstreams that are down or draining come first, and so do the
    /// pools that have them.
    fn pools(&mut self, pools: &[PoolStatus]) -> fmt::Result {
        let mut pools: Vec<_> = pools.iter().collect();
        pools.sort_by_cached_key(|pool| pool.upstreams.iter().map(urgency).min());
        for pool in pools.iter().take(MAX_ROWS) {
            writeln!(
                self.html,
                r#"<h2>{} <span class="faint">pool</span></h2>"#,
                Escaped(&pool.name)
            )?;
            self.distribution(&SeriesKey::Pool(pool.name.clone()), &pool.distribution)?;
            self.table_head(["Upstream", "State", "Active", "Total", "Failures"])?;
            let mut upstreams: Vec<_> = pool.upstreams.iter().collect();
            upstreams.sort_by_key(|upstream| urgency(upstream));
            for upstream in upstreams.iter().take(MAX_ROWS) {
                self.upstream(&pool.name, upstream)?;
            }
            self.html.push_str("</table>\n");
            self.omitted_rows(upstreams.len())?;
        }
        self.omitted_rows(pools.len())
    }

    fn upstream(&mut self, pool: &str, upstream: &UpstreamStatus) -> fmt::Result {
        let UpstreamStatus { address, state, active, total, failures, weight, .. } = upstream;
        let mut notes = Vec::from_iter(upstream.host.clone());
        if *weight != 1 {
            notes.push(format!("weight {weight}"));
        }
        if upstream.backup {
            notes.push("backup".to_owned());
        }
        write!(
            self.html,
            r#"<tr><td>{} <span class="faint">{}</span>"#,
            Escaped(address),
            Escaped(&notes.join(", "))
        )?;
        if let Some(reason) = &upstream.reason {
            write!(self.html, r#"<div class="reason {state}">{}</div>"#, Escaped(reason))?;
        }
        if let Some(error) = upstream.distinct_error() {
            write!(self.html, r#"<div class="faint">{}</div>"#, Escaped(&error.summary()))?;
        }
        write!(
            self.html,
            r#"<td><b class="state {state}">{state}</b> <span class="faint">{}</span>"#,
            upstream.age()
        )?;
        self.numbers(
            [*active, *total, *failures],
            &SeriesKey::Upstream(pool.to_owned(), address.clone()),
        )
    }

    /// Writes the table of listeners. Those with errors come first.
    fn listeners(&mut self, listeners: &[ListenerStatus]) -> fmt::Result {
        self.html.push_str("<h2>Listeners</h2>\n");
        self.table_head(["Listener", "Pool", "Active", "Total", "Errors"])?;
        let mut sorted: Vec<_> = listeners.iter().collect();
        sorted.sort_by_key(|listener| listener.errors == 0);
        for ListenerStatus {
            name,
            protocol,
            listen,
            pool,
            active,
            total,
            errors,
            distribution,
            ..
        } in sorted.into_iter().take(MAX_ROWS)
        {
            let escaped_name = Escaped(name);
            let listen = Escaped(listen);
            let pool = Escaped(pool.as_deref().unwrap_or("by route"));
            write!(
                self.html,
                r#"<tr><td>{escaped_name} <span class="faint">{protocol} {listen}</span>"#
            )?;
            let key = SeriesKey::Listener(name.clone());
            self.distribution(&key, distribution)?;
            write!(self.html, "<td>{pool}")?;
            self.numbers([*active, *total, *errors], &key)?;
        }
        self.html.push_str("</table>\n");
        self.omitted_rows(listeners.len())
    }

    /// Writes the recent status classes and latencies of a listener or a pool.
    fn distribution(&mut self, key: &SeriesKey, counts: &Distribution) -> fmt::Result {
        let recent = self.history.recent(key, counts);
        self.html.push_str(r#"<div class="distribution">"#);
        for (class, count) in recent.classes() {
            let style = if ["5xx", "SERVFAIL"].contains(&class) { "down" } else { "" };
            write!(self.html, r#"<span class="{style}">{class} <b>{count}</b></span> "#)?;
        }
        for percent in [50, 99] {
            let (relation, microseconds) = match recent.percentile(percent) {
                Some(Percentile::AtMost(bound)) => ("&le;", bound),
                Some(Percentile::Above(bound)) => ("&gt;", bound),
                None => break,
            };
            let time = Duration::from_micros(microseconds);
            write!(self.html, "<span>p{percent} <b>{relation} {time:?}</b></span> ")?;
        }
        self.html.push_str("</div>");
        Ok(())
    }

    /// Writes the latest changes of state and reloads.
    fn events(&mut self, status: &Status) -> fmt::Result {
        let events = status.recent_events();
        if events.is_empty() {
            return Ok(());
        }
        self.html.push_str("<h2>Recent events</h2>\n<ul class=\"events\">\n");
        for Event { time, subject, text, is_failure } in &events {
            writeln!(
                self.html,
                r#"<li><time class="faint">{time}</time> <span>{}</span> <span class="{}">{}</span>"#,
                Escaped(subject),
                if *is_failure { "down" } else { "" },
                Escaped(text)
            )?;
        }
        self.html.push_str("</ul>\n");
        Ok(())
    }

    fn table_head(&mut self, titles: [&str; 5]) -> fmt::Result {
        writeln!(self.html, "<table><tr><th>{}<th>Per second", titles.join("<th>"))
    }

    /// Writes the last cells of a row: the counts, the current rate and the graph.
    fn numbers(&mut self, [active, total, errors]: [u64; 3], key: &SeriesKey) -> fmt::Result {
        let rates = self.history.rates(key);
        let now = rates.last().copied().unwrap_or_default().work;
        let decimals = usize::from(now > 0.0 && now < 10.0);
        writeln!(
            self.html,
            "<td>{active}<td>{total}<td>{errors}<td><span>{now:.decimals$}</span>{}",
            Graph(&rates)
        )
    }

    /// Writes how many of `count` rows were left out, if any were.
    fn omitted_rows(&mut self, count: usize) -> fmt::Result {
        match count.saturating_sub(MAX_ROWS) {
            0 => Ok(()),
            more => writeln!(
                self.html,
                r#"<p class="faint">{more} more are in <a href="status">/status</a>.</p>"#
            ),
        }
    }
}

/// Returns a sort key that puts the most urgent state first.
fn urgency(upstream: &UpstreamStatus) -> u8 {
    match upstream.state {
        UpstreamState::Down => 0,
        UpstreamState::Draining => 1,
        UpstreamState::Up => 2,
    }
}

/// An SVG graph of rates. It is scaled to its own peak, and the newest sample is at the right edge.
struct Graph<'a>(&'a [Rates]);

impl Display for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = self.0.iter().map(|rates| rates.work.max(rates.errors)).fold(0.0, f32::max);
        write!(
            f,
            r#"<svg viewBox="0 0 {POINTS} 20" preserveAspectRatio="none" role="img"><title>peak {peak:.1} a second</title>"#
        )?;
        for (class, read) in
            [("work", (|rates| rates.work) as fn(&Rates) -> f32), ("errors", |rates| rates.errors)]
        {
            if self.0.iter().any(|rates| read(rates) > 0.0) {
                write!(f, r#"<path class="{class}" d="M{} 20"#, POINTS - self.0.len())?;
                self.0.iter().try_for_each(|rates| {
                    write!(f, "V{:.0}h1", 20.0 - (20.0 * read(rates) / peak).ceil())
                })?;
                f.write_str(r#"V20z"/>"#)?;
            }
        }
        f.write_str("</svg>")
    }
}

/// Displays text with HTML's special characters escaped.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => f.write_char(character),
        })
    }
}

/// The most pools, upstreams of one pool, or listeners on the page. The page is fetched every two
/// seconds, so more rows would cost CPU and go unread.
const MAX_ROWS: usize = 100;
