//! The checks that relate one setting to another, such as that a pool which a route names exists.
//!
//! A single value is checked by its own type, while it is decoded. Every check here runs even after
//! another has failed, so that one run reports all problems.

mod access;
mod acme;
mod addresses;
mod applications;
mod close_on_down;
mod dns;
mod health;
mod http3;
pub(super) mod key_scope;
mod listeners;
mod pools;
mod references;
mod routes;
mod rules;
mod steps;
mod sticky;
mod tls;
mod tracing;
mod transparent;
mod variables;

use std::collections::HashSet;

use super::{
    Config, KeyPath, Name, Problem, Protocol, VariableName,
    problem::{alternatives, closest_match},
    report::MAX_DIAGNOSTICS,
};

impl Config {
    /// Returns everything that is wrong with this config. It may be served only if the list is
    /// empty.
    pub fn problems(&self, used_by: UsedBy) -> Vec<Problem> {
        let mut validator = Validator {
            config: self,
            defined_variables: self.defined_variables(),
            problems: Vec::new(),
        };
        validator.listeners();
        validator.address_conflicts();
        validator.pools();
        validator.transparent_pools();
        validator.variables();
        validator.limits();
        validator.cache_zones();
        validator.acme_issuers();
        validator.tracing();
        if used_by == UsedBy::Binary {
            validator.fixed_ports();
            if let Some(key) = self.supplied_certificate_key() {
                validator.reject(
                    key,
                    "`supplied` is only for a program that embeds the library; set `cert`",
                );
            }
        }
        if self.admin.as_ref().is_some_and(|admin| admin.addresses().is_empty()) {
            validator.reject(
                KeyPath::of("admin").key("listen"),
                "expected at least one address; to turn the admin listener off, remove `[admin]`",
            );
        }
        if self.resolver.servers.as_ref().is_some_and(Vec::is_empty) {
            validator.reject(
                KeyPath::of("resolver").key("servers"),
                "expected at least one name server; to use those of resolv.conf, remove `servers`",
            );
        }
        validator.problems
    }

    /// Returns the message for a reference to the pool `name`, or `None` if that pool exists.
    pub(super) fn missing_pool(&self, name: &Name) -> Option<String> {
        if self.pools.contains_key(name) {
            return None;
        }
        Some(match closest_match(name.as_str(), self.pools.keys().map(Name::as_str)) {
            Some(other) => format!("no pool is named `{name}`; did you mean `{other}`?"),
            None => format!("no pool is named `{name}`; define it in a `[pool.NAME]` table"),
        })
    }
}

/// What serves a config. Some settings are only for a program that embeds the library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UsedBy {
    /// Port 0 is refused, since clients could not learn the port. So is `tls.supplied`.
    Binary,
    Library,
}

/// Collects the problems of one config. Each method checks the part that it is named for, and its
/// `path` is where that part is in the config.
struct Validator<'a> {
    config: &'a Config,
    defined_variables: HashSet<&'a VariableName>,
    problems: Vec<Problem>,
}

impl Validator<'_> {
    fn reject(&mut self, path: KeyPath, message: impl Into<String>) {
        self.problems.push(path.problem(message));
    }

    /// Rejects `key` in the table at `path`, because it applies only to the protocols in `scope`.
    fn reject_for_protocol(
        &mut self,
        path: &KeyPath,
        key: &str,
        scope: &[Protocol],
        actual: Protocol,
    ) {
        let scope = alternatives(scope);
        let message = format!(
            "`{key}` needs protocol {scope}, but this listener's is `{actual}`; \
             remove the key or change the protocol"
        );
        self.reject(path.key(key), message);
    }

    /// Returns whether there are already more problems than a report shows.
    ///
    /// A "did you mean" hint compares a name with all others, so a flood of unknown names would
    /// take quadratic time. The checks that give such hints stop once this is true.
    fn is_report_full(&self) -> bool {
        self.problems.len() > MAX_DIAGNOSTICS
    }
}
