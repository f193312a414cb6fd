//! Checks that each variable is defined, has a value on the listener's protocol, and does not
//! depend on itself.

use std::collections::{HashMap, HashSet};

use super::Validator;
use crate::config::{
    Builtin, Config, KeyPath, Listener, Percent, Protocol, Template, UnreservedBuiltin, Variable,
    VariableName,
    problem::{alternatives, closest_match},
    rules::{HasReferences, Reference},
};

impl Config {
    /// Returns the variables that `[variable]`, a step's `set` or a regex's named group defines.
    pub(super) fn defined_variables(&self) -> HashSet<&VariableName> {
        let in_listeners = self.listeners.iter().flat_map(Listener::references);
        let in_maps = self.variables.values().flat_map(|definition| definition.map.references());
        let mut defined: HashSet<_> = self.variables.keys().collect();
        for reference in in_listeners.chain(in_maps) {
            if let Reference::Defines(name) = reference {
                defined.insert(name);
            }
        }
        defined
    }
}

impl<'a> Validator<'a> {
    /// Checks each `[variable.NAME]`.
    pub(super) fn variables(&mut self) {
        let mut depths = HashMap::new();
        for (name, definition) in &self.config.variables {
            let path = KeyPath::of("variable").key(name.as_str());
            let map = &definition.map;
            for reference in map.references() {
                if let Reference::Template(template) = reference {
                    self.template(&path, template, &[]);
                }
            }
            if map.references().iter().any(|reference| matches!(reference, Reference::FileTest)) {
                let message = "`exists` has to be the whole `if` or `unless` of a step";
                self.reject(path.key("cases"), message);
            }
            if map.has_entries() && map.from.is_none() {
                self.reject(path.clone(), "the key `from` is missing: the value to look up");
            }
            let total: u64 = map.shares.iter().map(|share| u64::from(share.percent.0)).sum();
            if total > Percent::ALL.into() {
                self.reject(
                    path.key("shares"),
                    "`shares` add up to more than 100 percent; lower them",
                );
            }
            if self.depth(name, MAX_DEPTH, &mut depths).is_none() {
                let message = format!(
                    "`${name}` depends on itself, or on a chain of more than {MAX_DEPTH} \
                     variables; break the cycle or shorten the chain"
                );
                self.reject(path, message);
                // Every other variable in the cycle would repeat this message.
                return;
            }
        }
    }

    /// Checks that each variable in `template` is defined, and has a value on all of `protocols`.
    /// Only the first problem is reported.
    pub(super) fn template(&mut self, path: &KeyPath, template: &Template, protocols: &[Protocol]) {
        for variable in template.variables() {
            let (subject, scope) = match variable {
                Variable::Custom(name)
                    if !self.defined_variables.contains(name)
                        && UnreservedBuiltin::named(name.as_str()).is_none() =>
                {
                    self.unknown_variable(path, name);
                    return;
                }
                Variable::Custom(_) | Variable::Capture(_) => continue,
                Variable::Builtin(builtin) => {
                    (format!("`${}`", builtin.name()), builtin.protocols())
                }
                Variable::Field(..) => {
                    ("a header, a cookie or a query parameter".to_owned(), &[Protocol::Http][..])
                }
            };
            if let Some(other) = protocols.iter().find(|protocol| !scope.contains(protocol)) {
                let message = format!(
                    "{subject} needs protocol {}, but is used for a listener with protocol \
                     `{other}`; use another variable",
                    alternatives(scope)
                );
                self.reject(path.clone(), message);
                return;
            }
        }
    }

    fn unknown_variable(&mut self, path: &KeyPath, name: &VariableName) {
        if self.is_report_full() {
            return;
        }
        let builtins = Builtin::ALL.iter().map(|builtin| builtin.name());
        let custom = self.defined_variables.iter().map(|name| name.as_str());
        let hint = match closest_match(name.as_str(), builtins.chain(custom)) {
            Some(other) => format!("did you mean `${other}`?"),
            None => "define it in `[variable]`, or write `$$` for a literal `$`".to_owned(),
        };
        self.reject(path.clone(), format!("unknown variable `${name}`; {hint}"));
    }

    /// Returns the length of the longest chain of variables that starts at `name`, or `None` if it
    /// is longer than `limit`, as a cycle always is. `depths` caches the results.
    fn depth(
        &self,
        name: &'a VariableName,
        limit: usize,
        depths: &mut HashMap<&'a VariableName, usize>,
    ) -> Option<usize> {
        let Some(definition) = self.config.variables.get(name) else { return Some(0) };
        if let Some(&depth) = depths.get(name) {
            return (depth <= limit).then_some(depth);
        }
        let remaining = limit.checked_sub(1)?;
        let mut deepest = 0;
        for other in &definition.uses.custom {
            deepest = deepest.max(self.depth(other, remaining, depths)?);
        }
        depths.insert(name, deepest + 1);
        Some(deepest + 1)
    }
}

/// The longest chain of variables that refer to each other. They are evaluated recursively, so this
/// bounds the stack that a lookup takes.
const MAX_DEPTH: usize = 32;
