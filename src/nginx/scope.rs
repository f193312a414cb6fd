//! A block, and the directives that it inherits.

use std::collections::HashMap;

use super::syntax::{Directive, Origin};

pub struct Scope<'a> {
    pub block: &'a Directive,
    pub outer: Option<&'a Self>,
    by_name: HashMap<&'a str, Vec<&'a Directive>>,
}

impl<'a> Scope<'a> {
    pub fn new(block: &'a Directive, outer: Option<&'a Self>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for directive in block.inside() {
            by_name.entry(directive.name.as_str()).or_default().push(directive);
        }
        Self { block, outer, by_name }
    }

    pub fn origin(&self) -> Origin {
        self.block.origin
    }

    /// Those in this very block.
    pub fn own(&self, name: &str) -> &[&'a Directive] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    /// The one that is in force here.
    pub fn get(&self, name: &str) -> Option<&'a Directive> {
        self.all(name).last().copied()
    }

    /// Those of the nearest block that has any. One of them there hides all further out.
    pub fn all(&self, name: &str) -> &[&'a Directive] {
        self.nearest(&[name]).map_or(&[], |scope| scope.own(name))
    }

    /// The nearest block that has one of these.
    pub fn nearest(&self, names: &[&str]) -> Option<&Self> {
        self.outwards().find(|scope| names.iter().any(|&name| scope.by_name.contains_key(name)))
    }

    pub fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    /// The first argument of the one that is in force.
    pub fn word(&self, name: &str) -> Option<&'a str> {
        self.get(name).map(|directive| directive.arg(0))
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.word(name) == Some("on")
    }

    pub fn is_off(&self, name: &str) -> bool {
        self.word(name) == Some("off")
    }

    /// The line to blame for a setting: its directive, or else this block.
    pub fn origin_of(&self, name: &str) -> Origin {
        self.get(name).map_or(self.origin(), |directive| directive.origin)
    }
}
