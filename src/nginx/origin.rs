//! Records which directive each table and key of the config came from, so that a problem which
//! validation finds is reported at its line in the nginx.conf.

use std::{borrow::Borrow, collections::HashMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use super::{diagnostic::Span, syntax::Directive};
use crate::config::{Entry, Interner, KeyPath, RuleKey, Rules, Setting, Step};

/// A table of the config that is being built, with its origin.
#[derive(Clone, Default)]
pub struct Located<T> {
    pub value: T,
    pub origin: Origin,
}

/// The block that a table came from, and the directives that its keys came from.
#[derive(Clone, Default)]
pub struct Origin {
    span: Span,
    keys: Vec<(&'static str, Span)>,
    entries: Vec<EntryOrigin>,
    /// The origins of the tables inside this one, by their relative paths.
    nested: Vec<(KeyPath, Self)>,
    /// More keys and entries, which other blocks may have too.
    shared: Option<Arc<SharedOrigin>>,
}

/// The directives that a block's settings came from. Nothing here names the block itself, so all
/// blocks that inherit the same directives have equal values.
#[derive(PartialEq, Eq, Hash)]
pub struct SharedOrigin {
    /// A key without a span has its default, and is reported at the block.
    keys: Box<[(&'static str, Option<Span>)]>,
    entries: Box<[EntryOrigin]>,
}

/// The directive of an [`Entry`], with the key of its setting and its first argument.
type EntryOrigin = (&'static str, Box<str>, Span);

/// The origin of each table of a config.
#[derive(Default)]
pub struct Origins(HashMap<KeyPath, Box<Origin>>);

/// Assigns to a field of a [`Located`] table, and records the span of the directive that sets it.
macro_rules! set {
    ($table:ident.$key:ident = $value:expr, $span:expr) => {{
        $table.value.$key = $value;
        $table.origin.add(stringify!($key), $span);
    }};
}
pub(super) use set;

impl<T: Default> Located<T> {
    /// Returns an empty table for the block at `span`.
    pub fn new(span: Span) -> Self {
        Self { value: T::default(), origin: span.into() }
    }
}

impl<T> Located<T> {
    /// Returns a table that has come from the directive at `span`.
    pub fn at(span: Span, value: T) -> Self {
        Self { value, origin: span.into() }
    }
}

impl Located<Rules> {
    /// Gives `key` the value and the origin that it has in `other`.
    pub fn copy(&mut self, key: &RuleKey, other: &Located<impl Borrow<Rules>>) {
        (key.copy)(other.value.borrow(), &mut self.value);
        self.origin.add(key.name, other.origin.span_of(Some(key.name)));
    }

    /// Copies each key that is set in `other`.
    pub fn extend(&mut self, other: &Self) {
        for key in other.set_keys() {
            self.copy(key, other);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.set_keys().next().is_none()
    }
}

impl Located<Arc<Rules>> {
    /// Gives `key` the value and the origin that it has in `other`. Blocks that have shared these
    /// rules keep the old value.
    pub fn copy(&mut self, key: &RuleKey, other: &Located<impl Borrow<Rules>>) {
        (key.copy)(other.value.borrow(), Arc::make_mut(&mut self.value));
        self.origin.add(key.name, other.origin.span_of(Some(key.name)));
    }
}

impl<R: Borrow<Rules>> Located<R> {
    pub fn set_keys(&self) -> impl Iterator<Item = &'static RuleKey> {
        Rules::KEYS.iter().filter(|key| (key.is_set)(self.value.borrow()))
    }
}

impl Origin {
    pub fn set_block(&mut self, span: Span) {
        self.span = span;
    }

    pub fn add(&mut self, field: &'static str, span: Span) {
        self.keys.push((field.trim_start_matches("r#"), span));
    }

    /// Adds the keys of a table that is flattened into this one.
    pub fn merge(&mut self, flattened: Self) {
        self.keys.reserve_exact(flattened.keys.len());
        self.keys.extend(flattened.keys);
        self.entries.reserve_exact(flattened.entries.len());
        self.entries.extend(flattened.entries);
        self.nested.extend(flattened.nested);
        self.shared = flattened.shared.or(self.shared.take());
    }

    /// Returns this origin of the settings of `block`, with its keys and entries in `interner`.
    pub fn into_shared(self, block: Span, interner: &Interner<SharedOrigin>) -> Self {
        let mut keys = Vec::new();
        for (key, span) in self.keys {
            if span != block {
                keys.push((key, Some(span)));
            } else if EXPLAINED_KEYS.contains(&key) {
                keys.push((key, None));
            }
        }
        let shared = SharedOrigin { keys: keys.into(), entries: self.entries.into() };
        Self { nested: self.nested, shared: Some(interner.intern(shared)), ..block.into() }
    }

    /// Like [`Self::merge`], but only for the keys whose lines `evenkeel explain` prints.
    pub fn merge_explained(&mut self, mut settings: Self) {
        settings.keys.retain(|(key, _)| EXPLAINED_KEYS.contains(key));
        self.merge(settings);
    }

    pub fn add_entry(&mut self, key: &'static str, name: &str, span: Span) {
        self.entries.push((key, name.into(), span));
    }

    /// Records each `allow` and `deny` directive.
    pub fn add_access_rules<'a>(&mut self, rules: impl IntoIterator<Item = &'a Directive>) {
        for rule in rules {
            self.add_entry("allow", rule.arg(0), rule.span);
        }
    }

    /// Records the origin of the table at the relative `path`, and returns that table.
    pub fn nest<T>(&mut self, path: KeyPath, table: Located<T>) -> T {
        self.nested.push((path, table.origin));
        table.value
    }

    /// Like [`Self::nest`], for the list `steps`.
    pub fn nest_steps(&mut self, steps: Vec<Located<Step>>) -> Vec<Step> {
        let steps = steps.into_iter().enumerate();
        steps.map(|(index, step)| self.nest(KeyPath::of("steps").index(index), step)).collect()
    }

    fn entries_of(&self, key: &str) -> impl DoubleEndedIterator<Item = (&str, Span)> {
        let shared = self.shared.iter().flat_map(|shared| &shared.entries);
        let entries = self.entries.iter().chain(shared).filter(move |(list, ..)| *list == key);
        entries.map(|(_, name, span)| (name.as_ref(), *span))
    }

    fn span_of(&self, key: Option<&str>) -> Span {
        key.and_then(|key| self.recorded_span(key)).unwrap_or(self.span)
    }

    /// Returns the last span that was recorded for `key`.
    fn recorded_span(&self, key: &str) -> Option<Span> {
        if let Some(&(_, span)) = self.keys.iter().rfind(|(name, _)| *name == key) {
            return Some(span);
        }
        let (_, span) = self.shared.as_ref()?.keys.iter().rfind(|(name, _)| *name == key)?;
        Some(span.unwrap_or(self.span))
    }
}

impl From<Span> for Origin {
    fn from(span: Span) -> Self {
        Self { span, ..Self::default() }
    }
}

impl Origins {
    pub fn insert(&mut self, table: KeyPath, mut origin: Origin) {
        for (relative, nested) in std::mem::take(&mut origin.nested) {
            self.insert(table.join(&relative), nested);
        }
        self.0.insert(table, Box::new(origin));
    }

    /// Returns the span of the directive that `setting` came from. A default has none.
    pub fn span_of_setting(&self, setting: &Setting) -> Option<Span> {
        if setting.keys.is_empty() {
            return Some(self.span_of(&setting.table));
        }
        let (origin, key) = setting.candidates().find_map(|(table, key)| {
            let origin = self.0.get(&table)?;
            origin.recorded_span(key).map(|_| (origin, key))
        })?;
        let found = match &setting.entry {
            Some(Entry::Name(wanted)) => {
                let last =
                    origin.entries_of(key).rfind(|(name, _)| name.eq_ignore_ascii_case(wanted));
                return last.map(|(_, span)| span);
            }
            Some(Entry::Status(status)) => {
                origin.entries_of(key).find(|(name, _)| name.parse() == Ok(*status))
            }
            Some(Entry::Client(client)) => {
                origin.entries_of("allow").find(|(name, _)| rule_matches(name, *client))
            }
            None => None,
        };
        Some(found.map_or_else(|| origin.span_of(Some(key)), |(_, span)| span))
    }

    /// Returns the span of the directive that the value at `path` came from, or else that of the
    /// nearest block.
    pub fn span_of(&self, path: &KeyPath) -> Span {
        let nearest =
            path.ancestors().find_map(|(table, key)| Some(self.0.get(&table)?.span_of(key)));
        nearest.unwrap_or_default()
    }
}

/// Returns whether the argument of an `allow` or a `deny` matches `client`.
fn rule_matches(argument: &str, client: IpAddr) -> bool {
    argument == "all"
        || argument.parse() == Ok(client)
        || argument.parse::<IpNet>().is_ok_and(|network| network.contains(&client))
}

const EXPLAINED_KEYS: [&str; 14] = [
    "allow",
    "auth_request",
    "basic_auth",
    "cache",
    "cgi",
    "deny",
    "error_pages",
    "limits",
    "max_body_size",
    "mirror",
    "real_ip",
    "request_headers",
    "require",
    "response_headers",
];
