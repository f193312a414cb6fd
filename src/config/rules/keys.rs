//! Lets code go through all the keys of [`Rules`] without naming each one.

use super::{HasReferences, Rules};
use crate::config::Protocol;

/// Defines [`Rules`], and the methods that go through all its keys. Each key is declared once, with
/// its inheritance group, the protocols that accept it, and its type.
///
/// Every route has room for every key, so a type of more than a few words goes behind an `Arc`.
macro_rules! rules {
    ($($group:ident { $($(#[$attribute:meta])* [$($protocol:ident),*] $key:ident: $type:ty,)* })*) => {
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct Rules { $($($(#[$attribute])* pub $key: Option<$type>,)*)* }

        impl Rules {
            /// Every key, with the protocols that it applies to.
            pub(super) const KEY_PROTOCOLS: &[(&str, &[Protocol])] = &[$($((stringify!($key), &[$($protocol),*]),)*)*];

            /// Every key, for code that treats them all alike.
            pub const KEYS: &[RuleKey] = &[$($(RuleKey {
                name: stringify!($key),
                is_set: |rules| rules.$key.is_some(),
                is_equal: |one, other| one.$key == other.$key,
                hash: |rules| foldhash::quality::FixedState::default().hash_one(&rules.$key),
                copy: |from, to| to.$key.clone_from(&from.$key),
            },)*)*];

            /// Returns the keys that are set.
            pub(super) fn set_keys(&self) -> Vec<SetKey<'_>> {
                let mut keys = Vec::new();
                $($(if let Some(value) = &self.$key {
                    keys.push(SetKey { name: stringify!($key), group: Group::$group, protocols: &[$($protocol),*], value });
                })*)*
                keys
            }

            /// Copies from `outer` each key that is not set here, if `is_wanted` accepts its group.
            fn inherit_missing(&mut self, outer: &Self, is_wanted: impl Fn(Group) -> bool) {
                $($(if self.$key.is_none() && is_wanted(Group::$group) {
                    self.$key.clone_from(&outer.$key);
                })*)*
            }
        }
    };
}
pub(super) use rules;

/// One key of [`Rules`], with functions that work on its value whatever its type is.
pub struct RuleKey {
    pub name: &'static str,
    pub is_set: fn(&Rules) -> bool,
    pub is_equal: fn(&Rules, &Rules) -> bool,
    pub hash: fn(&Rules) -> u64,
    /// Copies the value from the first rules to the second.
    pub copy: fn(&Rules, &mut Rules),
}

/// A key of [`Rules`] that is set, with its value.
pub(in crate::config) struct SetKey<'a> {
    pub name: &'static str,
    pub group: Group,
    pub protocols: &'static [Protocol],
    pub value: &'a dyn HasReferences,
}

/// How a key is inherited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::config) enum Group {
    /// These keys say what is done with the traffic. They are inherited together, and only if none
    /// of them is set.
    Action,
    NotInherited,
    /// Each of these keys is inherited separately.
    Inherited,
}
