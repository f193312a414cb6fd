//! Names for things that each need their own.

use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Unique {
    taken: HashSet<String>,
    /// The last number that was tried with each wish.
    numbers: HashMap<String, usize>,
}

impl Unique {
    /// `wish`, or else that with `joint` and the lowest number that makes it new.
    pub fn name(&mut self, wish: &str, joint: char) -> String {
        let mut name = wish.to_owned();
        while name.is_empty() || !self.taken.insert(name.clone()) {
            let number = self.numbers.entry(wish.to_owned()).or_insert(1);
            *number += 1;
            name = format!("{wish}{joint}{number}");
        }
        name
    }
}
