//! A serde deserializer over parsed TOML, for files that people write by hand.
//!
//! Unlike the `toml` crate's own, it expands environment variables in strings, accepts keywords in
//! any case and scalars with or without quotes, records the path to each error, and never puts a
//! value into a message.

use std::{collections::VecDeque, fmt};

use serde::de::{self, DeserializeOwned, Error as _, IntoDeserializer, Unexpected, Visitor};
use toml::de::{DeTable, DeValue};

use super::{
    env::{DollarEscaping, Environment, expand},
    suggest,
};
use crate::config::{
    KeyPath, Problem,
    forms::{FLATTENED_KEYS, TEMPLATED},
    problem::PathSegment,
};

pub fn decode<T: DeserializeOwned>(
    value: &DeValue<'_>,
    environment: Environment<'_>,
) -> Result<T, DecodeError> {
    T::deserialize(Decoder::new(value, environment))
}

/// Returns the keys of the table type `T`. serde lists them only in the error for an unknown key, so
/// this decodes a table with a key that no type has.
pub fn keys_of<T: DeserializeOwned>() -> Vec<&'static str> {
    let Ok(table) = DeTable::parse("'?' = 0") else { return Vec::new() };
    match decode::<T>(&DeValue::Table(table.into_inner()), &|_| None) {
        Err(DecodeError { known_keys: Some(keys), .. }) => keys,
        _ => Vec::new(),
    }
}

/// The first error in a document. Its path grows at the front as it passes up through each table.
#[derive(Debug, thiserror::Error)]
#[error("{}", problem.message)]
pub struct DecodeError {
    pub problem: Problem,
    pub target: ErrorTarget,
    /// For an unknown key, the keys that its table has. The caller makes the message from these,
    /// because a good hint depends on the rest of the document.
    pub known_keys: Option<Vec<&'static str>>,
}

/// Which half of `key = value` is at fault.
#[derive(Clone, Copy, Debug)]
pub enum ErrorTarget {
    Key,
    Value,
}

impl DecodeError {
    fn unknown_key(known: Vec<&'static str>) -> Self {
        Self { known_keys: Some(known), ..Self::custom("unknown key") }
    }

    /// Blames `key` itself, and not its value.
    fn at_key(self, key: &str) -> Self {
        Self { target: ErrorTarget::Key, ..self }.prepend(PathSegment::Key(key.into()))
    }

    fn prepend(mut self, segment: PathSegment) -> Self {
        self.problem.path.0.insert(0, segment);
        self
    }
}

impl de::Error for DecodeError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self {
            problem: KeyPath::default().problem(message.to_string()),
            target: ErrorTarget::Value,
            known_keys: None,
        }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        let found = match found {
            Unexpected::Seq => "a list",
            Unexpected::Map => "a table",
            _ => "a single value",
        };
        Self::custom(format_args!("expected {expected}, found {found}"))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::custom(format_args!("expected {expected}"))
    }

    fn unknown_variant(written: &str, known: &'static [&'static str]) -> Self {
        Self::custom(suggest::unknown_keyword(written, known))
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> Self {
        Self::unknown_key(known.to_vec())
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format_args!("the key `{key}` is missing"))
    }
}

/// Deserializes one TOML value.
#[derive(Clone, Copy)]
struct Decoder<'a> {
    value: &'a DeValue<'a>,
    environment: Environment<'a>,
    dollars: DollarEscaping,
    /// When a struct is flattened into another, as `Rules` is into `Listener`, both read the same
    /// table. While the inner one is decoded, this has the keys of the outer one. Otherwise it is
    /// empty.
    parent_keys: &'static [&'static str],
}

impl<'a> Decoder<'a> {
    fn new(value: &'a DeValue<'a>, environment: Environment<'a>) -> Self {
        Self { value, environment, dollars: DollarEscaping::Verbatim, parent_keys: &[] }
    }

    fn entries(self) -> Result<impl Iterator<Item = (&'a str, &'a DeValue<'a>)>, DecodeError> {
        let DeValue::Table(table) = self.value else { return Err(self.mismatch("a table")) };
        Ok(table.iter().map(|(key, value)| (&**key.get_ref(), value.get_ref())))
    }

    /// Returns any scalar as text. Each type parses its own text, so `2` and `"${WORKERS}"` are
    /// read alike.
    fn text(self) -> Result<String, DecodeError> {
        match self.value {
            DeValue::String(text) => {
                expand(text, self.environment, self.dollars).map_err(DecodeError::custom)
            }
            // Hex, octal and binary numbers are passed on in decimal.
            DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix())
            {
                Ok(parsed) => Ok(parsed.to_string()),
                Err(_) => Ok(number.to_string()),
            },
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            DeValue::Datetime(moment) => Ok(moment.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => Err(self.mismatch("a single value")),
        }
    }

    /// Returns the error for a value of the wrong shape, such as a list in place of a table.
    fn mismatch(self, expected: &str) -> DecodeError {
        let found = match self.value {
            DeValue::Array(_) => Unexpected::Seq,
            DeValue::Table(_) => Unexpected::Map,
            _ => Unexpected::Unit,
        };
        DecodeError::invalid_type(found, &expected)
    }

    /// Returns all of the table's entries.
    fn whole_table(self) -> Result<TableAccess<'a>, DecodeError> {
        Ok(TableAccess::new(self.entries()?, self))
    }

    /// Returns the entries for a struct that has another flattened into it. It gets its own `keys`,
    /// and then the whole table as the value of the field [`FLATTENED_KEYS`].
    fn outer_struct(self, keys: &'static [&'static str]) -> Result<TableAccess<'a>, DecodeError> {
        let own = self.entries()?.filter(|(key, _)| *key != FLATTENED_KEYS && keys.contains(key));
        let entries = own.chain([(FLATTENED_KEYS, self.value)]);
        Ok(TableAccess::new(entries, Self { parent_keys: keys, ..self }))
    }

    /// Returns the entries for a flattened struct, which are those that the outer struct has left.
    fn flattened_struct(
        self,
        keys: &'static [&'static str],
    ) -> Result<TableAccess<'a>, DecodeError> {
        let is_outer = |key: &str| key != FLATTENED_KEYS && self.parent_keys.contains(&key);
        // serde would name only the inner struct's keys, so unknown ones are caught here.
        if let Some((key, _)) =
            self.entries()?.find(|(key, _)| !is_outer(key) && !keys.contains(key))
        {
            let outer_keys = self.parent_keys.iter().filter(|key| is_outer(key));
            let inner_keys = keys.iter().filter(|key| !is_outer(key));
            let known = outer_keys.chain(inner_keys).copied().collect();
            return Err(DecodeError::unknown_key(known).at_key(key));
        }
        let entries = self.entries()?.filter(|(key, _)| !is_outer(key));
        Ok(TableAccess::new(entries, Self { parent_keys: &[], ..self }))
    }
}

impl<'de> de::Deserializer<'de> for Decoder<'_> {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.value {
            DeValue::Array(_) => self.deserialize_seq(visitor),
            DeValue::Table(_) => self.deserialize_map(visitor),
            _ => self.deserialize_string(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let flag = self.text()?.trim().to_ascii_lowercase().parse();
        visitor.visit_bool(flag.map_err(|_| DecodeError::custom("expected `true` or `false`"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_some(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let text = self.text()?;
        let keyword = known.iter().find(|keyword| keyword.eq_ignore_ascii_case(text.trim()));
        visitor.visit_enum(keyword.copied().unwrap_or(&text).into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.value {
            DeValue::Array(list) => {
                visitor.visit_seq(ListAccess { items: list.iter().enumerate(), list: self })
            }
            DeValue::Table(_) => Err(DecodeError::custom(
                "expected a list, found a table; \
                 a list of tables has double brackets, as in `[[listener]]`",
            )),
            _ => Err(self.mismatch("a list in square brackets")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_map(self.whole_table()?)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let dollars = if name == TEMPLATED { DollarEscaping::Doubled } else { self.dollars };
        visitor.visit_newtype_struct(Self { dollars, ..self })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let entries = if keys.contains(&FLATTENED_KEYS) {
            self.outer_struct(keys)
        } else if self.parent_keys.is_empty() {
            self.whole_table()
        } else {
            self.flattened_struct(keys)
        };
        visitor.visit_map(entries?)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct
        tuple tuple_struct identifier ignored_any
    }
}

/// Hands serde the items of a list, and adds an item's index to the path of its error.
struct ListAccess<'a> {
    items: std::iter::Enumerate<std::slice::Iter<'a, toml::Spanned<DeValue<'a>>>>,
    list: Decoder<'a>,
}

impl<'de> de::SeqAccess<'de> for ListAccess<'_> {
    type Error = DecodeError;

    fn next_element_seed<S: de::DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DecodeError> {
        let Some((index, item)) = self.items.next() else { return Ok(None) };
        let item = seed.deserialize(Decoder { value: item.get_ref(), ..self.list });
        item.map(Some).map_err(|error| error.prepend(PathSegment::Index(index)))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.items.len())
    }
}

/// Hands serde the entries of a table, and adds an entry's key to the path of its error.
///
/// It is not generic, and it decodes values out of line, because each copy of serde's code for a large
/// struct adds over 100 kB to the binary.
struct TableAccess<'a> {
    entries: VecDeque<(&'a str, &'a DeValue<'a>)>,
    table: Decoder<'a>,
}

impl<'a> TableAccess<'a> {
    fn new(entries: impl Iterator<Item = (&'a str, &'a DeValue<'a>)>, table: Decoder<'a>) -> Self {
        Self { entries: entries.collect(), table }
    }
}

impl<'de> de::MapAccess<'de> for TableAccess<'_> {
    type Error = DecodeError;

    fn next_key_seed<S: de::DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DecodeError> {
        let Some(&(key, _)) = self.entries.front() else { return Ok(None) };
        // Names are trimmed, so `"a"` and `"a "` would silently become the same key.
        let decoded = if key == key.trim() {
            seed.deserialize(key.into_deserializer())
        } else {
            Err(DecodeError::custom("this key begins or ends with a space; remove the space"))
        };
        decoded.map(Some).map_err(|error| error.at_key(key))
    }

    #[inline(never)]
    fn next_value_seed<S: de::DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, DecodeError> {
        let (key, value) =
            self.entries.pop_front().ok_or_else(|| DecodeError::custom("a key has no value"))?;
        if key == FLATTENED_KEYS && !self.table.parent_keys.is_empty() {
            return seed.deserialize(self.table);
        }
        seed.deserialize(Decoder::new(value, self.table.environment))
            .map_err(|error| error.prepend(PathSegment::Key(key.into())))
    }
}
