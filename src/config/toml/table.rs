//! Decodes a table of values that was built in code, and so has no text.
//!
//! The decoder tells values apart by their spans. Here each gets a number as its span, which is an
//! index into a list of their paths.

use serde::de::DeserializeOwned;
use toml::{
    Spanned, Table, Value,
    de::{DeTable, DeValue},
};

use super::{MAX_PASSES, decode::decode, decode_and_validate, document::Document, env};
use crate::config::{Config, KeyPath, Problem, Report, UsedBy, report::SpannedMessage};

/// Decodes and validates `table`. Its strings are taken literally, and `name` is only used in
/// messages.
pub fn from_table(name: &str, table: Table, used_by: UsedBy) -> Result<Config, Report> {
    let mut paths = Paths::default();
    let document = Document::new("", paths.table(table, &KeyPath::default()));
    decode_and_validate(document, MAX_PASSES, used_by, &|_| None, |messages| {
        let problems = messages.into_iter().map(|SpannedMessage { span, message }| {
            let path = span.and_then(|span| paths.0.get(span.start));
            path.cloned().unwrap_or_default().problem(message)
        });
        Report::from_key_paths(name, problems.collect())
    })
}

/// Like [`from_table`], but does not validate the config, and stops at the first problem.
#[cfg(feature = "controller")]
pub fn decode_table(table: Table) -> Result<Config, Problem> {
    let root = DeValue::Table(Paths::default().table(table, &KeyPath::default()));
    decode(&root, &|_| None).map_err(|error| match error.known_keys {
        Some(known) => {
            let path = error.problem.path;
            let message = super::suggest::unknown_key(&root, &path.0, &known, &|_| None);
            path.problem(message)
        }
        None => error.problem,
    })
}

/// Returns the table that [`decode_table`] reads as `config`.
#[cfg(feature = "controller")]
pub fn to_table(config: &Config) -> Result<Table, toml::ser::Error> {
    /// Moves the rules of each listener, site or route in `list` to the table that they belong to.
    fn flatten_rules(list: Option<&mut Value>) {
        let items = list.and_then(Value::as_array_mut).into_iter().flatten();
        for table in items.filter_map(Value::as_table_mut) {
            if let Some(Value::Table(rules)) = table.remove(crate::config::forms::FLATTENED_KEYS) {
                table.extend(rules);
            }
            flatten_rules(table.get_mut("site"));
            flatten_rules(table.get_mut("route"));
        }
    }
    let mut table = Table::try_from(config)?;
    flatten_rules(table.get_mut("listener"));
    Ok(table)
}

/// Decodes one value. The path of a problem starts at that value.
pub fn from_value<T: DeserializeOwned>(value: Value) -> Result<T, Problem> {
    let value = Paths::default().value(value, KeyPath::default());
    decode(value.get_ref(), &|_| None).map_err(|error| error.problem)
}

/// The path of each key and value, by its number.
#[derive(Default)]
struct Paths(Vec<KeyPath>);

impl Paths {
    fn table(&mut self, table: Table, path: &KeyPath) -> DeTable<'static> {
        let mut numbered = DeTable::new();
        for (key, value) in table {
            let value = self.value(value, path.key(&key));
            numbered.insert(Spanned::new(value.span(), key.into()), value);
        }
        numbered
    }

    fn value(&mut self, value: Value, path: KeyPath) -> Spanned<DeValue<'static>> {
        let value = match value {
            Value::Table(table) => DeValue::Table(self.table(table, &path)),
            Value::Array(items) => {
                let items = items.into_iter().enumerate();
                DeValue::Array(
                    items.map(|(index, item)| self.value(item, path.index(index))).collect(),
                )
            }
            Value::String(text) => DeValue::String(env::escape(&text).into()),
            // The decoder reads every scalar from text.
            scalar => DeValue::String(scalar.to_string().into()),
        };
        let number = self.0.len();
        self.0.push(path);
        Spanned::new(number..number, value)
    }
}
