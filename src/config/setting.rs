//! Names a setting by the table that it applies to, so that its line can be found in any format.

use std::net::IpAddr;

use super::KeyPath;

/// A table of the config, or a setting that is in effect in it.
#[derive(Clone)]
pub struct Setting {
    pub table: KeyPath,
    /// The setting is the first of these keys that the table has or inherits. Without any, the table
    /// itself is meant.
    pub keys: &'static [&'static str],
    pub entry: Option<Entry>,
}

/// Selects one entry within a setting. In an nginx.conf, each entry is a directive of its own.
#[derive(Clone)]
pub enum Entry {
    /// The header or the CGI parameter with this name.
    Name(String),
    /// The error page for this status.
    Status(u16),
    /// The first `allow` or `deny` rule that matches this client.
    Client(IpAddr),
}

/// A line of a config file.
#[derive(Clone)]
pub struct FileLine {
    pub file: String,
    /// Counts from 1.
    pub line: usize,
}

impl Setting {
    pub fn table(table: &KeyPath) -> Self {
        Self::key(table, &[])
    }

    pub fn key(table: &KeyPath, keys: &'static [&'static str]) -> Self {
        Self { table: table.clone(), keys, entry: None }
    }

    #[must_use]
    pub fn entry(self, entry: Entry) -> Self {
        Self { entry: Some(entry), ..self }
    }

    /// Yields each table that may hold the setting with each of its keys, the nearest table first.
    pub fn candidates(&self) -> impl Iterator<Item = (KeyPath, &'static str)> {
        let tables = self.table.ancestors().map(|(table, _)| table);
        tables.flat_map(|table| self.keys.iter().map(move |&key| (table.clone(), key)))
    }
}

impl Entry {
    pub fn named(name: &[u8]) -> Self {
        Self::Name(String::from_utf8_lossy(name).into_owned())
    }
}
