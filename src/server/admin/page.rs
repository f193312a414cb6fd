//! The page at `/`: the status document, for people.

use std::fmt::{self, Write};

use super::status::{Condition, Status};

pub fn render(status: &Status) -> Result<String, fmt::Error> {
    let mut page = HEAD.to_owned();
    let draining = if status.draining { ", shutting down" } else { "" };
    writeln!(
        page,
        "<h1>evenkeel</h1><p>Version {}, config generation {}{draining}.</p>",
        status.version, status.config.generation
    )?;
    if let Some(error) = &status.config.error {
        writeln!(
            page,
            "<p class=down>The last reload was rejected:</p><pre>{}</pre>",
            Escaped(error)
        )?;
    }
    for key in &status.config.needs_restart {
        writeln!(page, "<p class=down>The change to <code>{key}</code> needs a restart.</p>")?;
    }

    page.push_str("<h2>Listeners</h2><table><tr><th>Name<th>Protocol<th>Address<th>Pool\n");
    for listener in &status.listeners {
        let [name, protocol, listen] =
            [&listener.name, &listener.protocol, &listener.listen].map(|text| Escaped(text));
        let pool = Escaped(listener.pool.as_deref().unwrap_or_default());
        writeln!(page, "<tr><td>{name}<td>{protocol}<td>{listen}<td>{pool}")?;
    }
    page.push_str("</table><h2>Upstreams</h2><table><tr><th>Pool<th>Address<th>State<th>Reason\n");
    for pool in &status.pools {
        for upstream in &pool.upstreams {
            let state = match upstream.state {
                Condition::Up => "up",
                Condition::Down => "down",
                Condition::Draining => "draining",
            };
            let (name, address) = (Escaped(&pool.name), Escaped(&upstream.address));
            let reason = Escaped(upstream.reason.as_deref().unwrap_or_default());
            writeln!(page, "<tr><td>{name}<td>{address}<td class={state}>{state}<td>{reason}")?;
        }
    }
    Ok(page + "</table><p><a href=status>/status</a> &middot; <a href=metrics>/metrics</a></p>\n")
}

/// Text that stays text between tags.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => f.write_char(character),
        })
    }
}

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="2">
<title>evenkeel</title>
<style>
:root { color-scheme: light dark; font-family: system-ui, sans-serif }
body { max-width: 60rem; margin: auto; padding: 1rem }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; vertical-align: top }
pre { white-space: pre-wrap }
.up { color: #1a9850 }
.down { color: #e0402f; font-weight: bold }
</style>
"#;
