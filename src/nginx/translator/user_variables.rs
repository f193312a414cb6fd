//! The variables that an nginx.conf defines, and the values that it can give them.
//!
//! The values matter for a `proxy_pass` with variables, which needs a pool for each upstream that
//! it can name.

use std::collections::{BTreeSet, HashMap};

use super::unique_names::UniqueNames;
use crate::{
    config::{Case, UnreservedBuiltin, VariableName},
    nginx::{
        scope::{Scope, Subsystem},
        template::{Segment, TemplateContext, is_name_char, segments},
    },
};

#[derive(Default)]
pub struct UserVariables {
    /// The keys hold nginx's names, in lower case and without the `$`.
    by_name: HashMap<(Subsystem, String), UserVariable>,
    translated_names: UniqueNames,
    /// The names of the helper variables that are defined by their cases.
    names_by_cases: HashMap<Vec<Case>, String>,
    /// Whether any server keeps request headers that have an underscore in their names.
    pub keeps_underscores: bool,
    /// Whether a `map` or a limit zone reads `$document_root` or `$request_filename`.
    pub is_root_read_by_map: bool,
    /// Whether a `map` or a limit zone in `stream` reads `$server_name`.
    pub is_server_name_read_at_top: bool,
}

struct UserVariable {
    translated_name: String,
    /// Every value that it can be given, in nginx's syntax. `None` means that a request can give it
    /// any value.
    values: Option<Vec<String>>,
    /// Whether only `set` defines it. A built-in variable of the same name then applies until the
    /// `set` runs.
    is_only_set: bool,
}

impl UserVariables {
    /// Records that a directive called `defined_by` can give `values` to the variable `name`.
    pub fn declare(
        &mut self,
        subsystem: Subsystem,
        name: &str,
        defined_by: &str,
        values: Option<Vec<String>>,
    ) {
        let key = key(subsystem, name);
        let is_set = defined_by == "set";
        if let Some(variable) = self.by_name.get_mut(&key) {
            variable.is_only_set &= is_set;
            match (&mut variable.values, values) {
                (Some(known), Some(more)) => known.extend(more),
                _ => variable.values = None,
            }
        } else {
            let translated_name = self.unique_name(name);
            self.by_name.insert(key, UserVariable { translated_name, values, is_only_set: is_set });
        }
    }

    /// Returns a valid name for a variable in the config that resembles `preferred` and is not yet
    /// in use.
    pub fn unique_name(&mut self, preferred: &str) -> String {
        let mut name: String =
            preferred.chars().filter(|&next| is_name_char(next)).take(MAX_NAME_CHARS).collect();
        let is_builtin = UnreservedBuiltin::named(&name).is_some();
        if is_builtin || VariableName::try_from(name.clone()).is_err() {
            name.insert_str(0, "my_");
        }
        self.translated_names.allocate(&name, '_')
    }

    /// Returns the name of the helper variable with these cases. It begins with `prefix`.
    pub fn name_for_cases(&mut self, prefix: &str, cases: &[Case]) -> String {
        if let Some(name) = self.names_by_cases.get(cases) {
            return name.clone();
        }
        let name = self.unique_name(prefix);
        self.names_by_cases.insert(cases.to_vec(), name.clone());
        name
    }

    /// Returns evenkeel's name for the variable `name`, or `None` if the config does not define
    /// that variable.
    pub fn translated_name(&self, subsystem: Subsystem, name: &str) -> Option<String> {
        self.get(subsystem, name).map(|variable| variable.translated_name.clone())
    }

    /// Returns whether the config defines the variable `name` only with `set`.
    pub fn is_only_set(&self, subsystem: Subsystem, name: &str) -> bool {
        self.get(subsystem, name).is_some_and(|variable| variable.is_only_set)
    }

    /// Returns every string that `text` can expand to.
    ///
    /// Returns `None` if the config does not list them all, or if there are too many.
    pub fn possible_values(&self, context: TemplateContext<'_>, text: &str) -> Option<Vec<String>> {
        self.expand(context, text, 0)
    }

    /// Returns the constant values that the config gives to the variables in `text`. Unlike
    /// [`Self::possible_values`], the list may be incomplete.
    pub fn literal_values(&self, subsystem: Subsystem, text: &str) -> Vec<String> {
        let known_values = |segment| match segment {
            Segment::Variable(name) => self.get(subsystem, &name)?.values.as_ref(),
            Segment::Text(_) => None,
        };
        let values = segments(text).into_iter().filter_map(known_values).flatten();
        values.filter(|value| !value.contains('$')).take(MAX_POSSIBLE_VALUES).cloned().collect()
    }

    fn expand(
        &self,
        context: TemplateContext<'_>,
        text: &str,
        depth: usize,
    ) -> Option<Vec<String>> {
        let mut prefixes = vec![String::new()];
        for segment in segments(text) {
            let suffixes = match segment {
                Segment::Text(text) => vec![text.to_owned()],
                Segment::Variable(name) => self.expand_variable(context, &name, depth)?,
            };
            if prefixes.len() * suffixes.len() > MAX_POSSIBLE_VALUES {
                return None;
            }
            prefixes = prefixes
                .iter()
                .flat_map(|prefix| suffixes.iter().map(move |suffix| format!("{prefix}{suffix}")))
                .collect();
        }
        Some(prefixes)
    }

    fn expand_variable(
        &self,
        context: TemplateContext<'_>,
        name: &str,
        depth: usize,
    ) -> Option<Vec<String>> {
        if name == "scheme" {
            return Some(vec!["http".to_owned(), "https".to_owned()]);
        }
        let all_values = self.get(context.subsystem, name)?.values.as_ref()?;
        let values = values_set_around(context.scope, name).unwrap_or(all_values);
        if depth >= MAX_EXPANSION_DEPTH || values.len() > MAX_POSSIBLE_VALUES {
            return None;
        }
        let mut expanded = BTreeSet::new();
        for value in values.iter().collect::<BTreeSet<_>>() {
            expanded.extend(self.expand(context, value, depth + 1)?);
        }
        Some(expanded.into_iter().collect())
    }

    fn get(&self, subsystem: Subsystem, name: &str) -> Option<&UserVariable> {
        self.by_name.get(&key(subsystem, name))
    }
}

fn key(subsystem: Subsystem, name: &str) -> (Subsystem, String) {
    (subsystem, name.trim_start_matches('$').to_ascii_lowercase())
}

/// Finds the nearest block that always sets the variable `name`, and returns the values that it can
/// get there.
///
/// That `set` overwrites any value from another server or location, so those values need no pools
/// here.
fn values_set_around<'a>(scope: &'a Scope<'_>, name: &str) -> Option<&'a [String]> {
    let mut unconditional = scope.ancestors().filter(|scope| scope.block.name != "if");
    unconditional.find_map(|scope| scope.assigned_values(name))
}

/// Bounds the pools that one `proxy_pass` creates. The combinations of several variables multiply.
const MAX_POSSIBLE_VALUES: usize = 1024;

/// How many levels of variables within variables are followed. This ends the expansion of one that
/// refers to itself.
const MAX_EXPANSION_DEPTH: usize = 3;

/// Leaves room for a prefix and a suffix within the limit on the length of a variable's name.
const MAX_NAME_CHARS: usize = 100;
