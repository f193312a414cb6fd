//! Looks up the directives that are in effect in a block, by nginx's rules of inheritance.

use std::cell::OnceCell;

use foldhash::{HashMap, HashSet};

use super::{diagnostic::Span, syntax::Directive};

/// nginx's `http` or `stream`. Each has its own variables and upstreams.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subsystem {
    Http,
    Stream,
}

/// A block, with an index of its directives and a link to the block around it.
pub struct Scope<'a> {
    pub block: &'a Directive,
    pub parent: Option<&'a Self>,
    by_name: HashMap<&'a str, Vec<&'a Directive>>,
    /// The directives that others refer to, such as `upstream app`, by name and label. The first of
    /// two duplicates wins.
    by_label: HashMap<(&'a str, String), &'a Directive>,
    /// Caches the results of [`Self::assigned_values`].
    assigned_values: OnceCell<HashMap<String, Vec<String>>>,
}

/// A name under which a scope lists `allow` and `deny` together, since they are inherited together
/// and their order matters.
pub const ALLOW_OR_DENY: &str = "allow or deny";

impl<'a> Scope<'a> {
    pub fn new(block: &'a Directive, parent: Option<&'a Self>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::default();
        let mut by_label = HashMap::default();
        for directive in block.children() {
            let name = directive.name.as_str();
            by_name.entry(name).or_default().push(directive);
            if name == "allow" || name == "deny" {
                by_name.entry(ALLOW_OR_DENY).or_default().push(directive);
            }
            if let Some(label) = label_of(directive) {
                by_label.entry((name, label)).or_insert(directive);
            }
        }
        Self { block, parent, by_name, by_label, assigned_values: OnceCell::new() }
    }

    /// Returns the scopes of the `server` blocks in this block.
    pub fn servers(&'a self) -> Vec<Self> {
        self.own("server").iter().map(|server| Self::new(server, Some(self))).collect()
    }

    pub fn span(&self) -> Span {
        self.block.span
    }

    /// Returns the directives called `name` in this block itself, without inherited ones.
    pub fn own(&self, name: &str) -> &[&'a Directive] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    /// Returns whether this block itself has a directive called `name`.
    pub fn has_own(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Returns the directives called `name` that are in effect here, which are those of the nearest
    /// block that has any.
    pub fn all(&self, name: &str) -> &[&'a Directive] {
        self.nearest_with(&[name]).map_or(&[], |scope| scope.own(name))
    }

    /// Returns the directive called `name` that is in effect here. If a block has several, the last
    /// one wins.
    pub fn get(&self, name: &str) -> Option<&'a Directive> {
        self.all(name).last().copied()
    }

    /// Like [`Self::get`], but returns `None` if the directive's first argument is `off`.
    pub fn get_unless_off(&self, name: &str) -> Option<&'a Directive> {
        self.get(name).filter(|directive| directive.arg(0) != "off")
    }

    /// Returns the first argument of the directive called `name` that is in effect here.
    pub fn value(&self, name: &str) -> Option<&'a str> {
        self.get(name).map(|directive| directive.arg(0))
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.value(name) == Some("on")
    }

    pub fn is_off(&self, name: &str) -> bool {
        self.value(name) == Some("off")
    }

    /// Returns the span at which to report a problem with a setting: that of its directive, or else
    /// that of this block.
    pub fn span_of(&self, name: &str) -> Span {
        self.get(name).map_or(self.span(), |directive| directive.span)
    }

    /// Finds an `upstream`, a `log_format`, a `match`, a named `location` or the path of a cache
    /// zone in this block itself.
    ///
    /// The label of an `upstream` must be in lower case, and that of a `location` must include its
    /// `@`.
    pub fn find_labelled(&self, name: &str, label: &str) -> Option<&'a Directive> {
        self.by_label.get(&(name, label.to_owned())).copied()
    }

    /// Returns every value that `set` gives to `variable` in this block or a nested one.
    ///
    /// Returns `None` unless this block itself sets the variable.
    pub fn assigned_values(&self, variable: &str) -> Option<&[String]> {
        if !self.has_own("set") {
            return None;
        }
        let by_variable = self.assigned_values.get_or_init(|| self.collect_assigned_values());
        by_variable.get(variable).map(Vec::as_slice)
    }

    fn collect_assigned_values(&self) -> HashMap<String, Vec<String>> {
        let variable = |set: &Directive| set.arg(0).trim_start_matches('$').to_ascii_lowercase();
        let mut by_variable: HashMap<_, Vec<_>> =
            self.own("set").iter().map(|set| (variable(set), Vec::new())).collect();
        let mut seen = HashSet::default();
        self.block.walk(&mut |directive| {
            if directive.name == "set"
                && let Some(values) = by_variable.get_mut(&variable(directive))
                && seen.insert((variable(directive), directive.arg(1)))
            {
                values.push(directive.arg(1).to_owned());
            }
        });
        by_variable
    }

    /// Returns this scope and then each one around it, from the inside out.
    pub fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.parent)
    }

    /// Returns the innermost scope, starting with this one, that has a directive with one of
    /// `names`.
    pub fn nearest_with(&self, names: &[&str]) -> Option<&Self> {
        self.ancestors().find(|scope| names.iter().any(|name| scope.has_own(name)))
    }

    /// Returns the outermost scope, which is the `http` or `stream` block.
    pub fn top(&self) -> &Self {
        self.ancestors().last().unwrap_or(self)
    }
}

/// Returns the label by which other directives refer to `directive`, if it is of a kind that has
/// one.
fn label_of(directive: &Directive) -> Option<String> {
    match (directive.name.as_str(), directive.arg(0)) {
        ("upstream", label) => Some(label.to_ascii_lowercase()),
        ("log_format" | "match", label) => Some(label.to_owned()),
        ("location", label) if label.starts_with('@') => Some(directive.args.concat()),
        (name, _) if name.ends_with("_cache_path") => {
            keys_zone(directive).map(|(zone_name, _)| zone_name.to_owned())
        }
        _ => None,
    }
}

/// Returns the name and the size in the `keys_zone` of a `proxy_cache_path` or one of its relatives.
pub fn keys_zone(cache_path: &Directive) -> Option<(&str, &str)> {
    cache_path.args.iter().find_map(|arg| arg.strip_prefix("keys_zone="))?.split_once(':')
}
