//! Names a setting by the table that it applies to, so that its line can be found in any format.

use super::KeyPath;

/// A table of the config, or a setting that is in effect in it.
#[derive(Clone)]
pub struct Setting {
    pub table: KeyPath,
    /// The setting is the first of these keys that the table has or inherits. Without any, the table
    /// itself is meant.
    pub keys: &'static [&'static str],
    /// The name of one header or CGI parameter within the setting.
    pub entry: Option<String>,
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
    pub fn entry(self, name: &[u8]) -> Self {
        Self { entry: Some(String::from_utf8_lossy(name).into_owned()), ..self }
    }

    /// Yields each table that may hold the setting with each of its keys, the nearest table first.
    pub fn candidates(&self) -> impl Iterator<Item = (KeyPath, &'static str)> {
        let tables = self.table.ancestors().map(|(table, _)| table);
        tables.flat_map(|table| self.keys.iter().map(move |&key| (table.clone(), key)))
    }
}
