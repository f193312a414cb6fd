//! Turns the tree of a listener, its sites and their routes into config, with as few keys as
//! evenkeel's inheritance allows.
//!
//! nginx's inheritance is already resolved: each node lists every setting that it needs. Here a
//! value that several children share moves up to their parent, and a value that a node inherits
//! anyway is left out.

use std::{borrow::Borrow, cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use http::HeaderValue;

use super::{body_filters::DEFAULT_MAX_RANGES, buffering::DEFAULT_RESPONSE_HEADER_SIZE};
use crate::{
    config::{
        Bounded, ConfigDuration, Expires, Expiry, HeaderRules, KeyPath, Listener, MediaType,
        Networks, OneOrMany, OrFalse, Require, Route, Rules, Site, Size, nginx_default_rules,
    },
    nginx::{
        diagnostic::Span,
        logs::no_access_log,
        networks::all_networks,
        origin::{Located, Origins},
        translator::Output,
    },
};

/// A listener, a site or a route.
pub struct ConfigNode<T, Child = Route> {
    /// The table without its children. It has only those rules that are never inherited: its steps
    /// and its action.
    pub table: Located<T>,
    /// The inheritable settings that the node depends on, each with the value that it needs.
    pub inheritable: Located<Arc<Rules>>,
    pub children: Vec<ConfigNode<Child>>,
}

/// A table of the config that has rules, and other such tables inside it.
pub trait Table<Child = Route> {
    /// The key of the list of children.
    const CHILDREN: &str;

    fn rules_mut(&mut self) -> &mut Rules;

    fn set_children(&mut self, children: Vec<Child>);
}

impl Table<Site> for Listener {
    const CHILDREN: &str = "site";

    fn rules_mut(&mut self) -> &mut Rules {
        &mut self.rules
    }

    fn set_children(&mut self, children: Vec<Site>) {
        self.sites = Arc::new(children);
    }
}

impl Table for Site {
    const CHILDREN: &str = "route";

    fn rules_mut(&mut self) -> &mut Rules {
        &mut self.rules
    }

    fn set_children(&mut self, children: Vec<Route>) {
        self.routes = children;
    }
}

impl Table for Route {
    const CHILDREN: &str = "route";

    fn rules_mut(&mut self) -> &mut Rules {
        &mut self.rules
    }

    fn set_children(&mut self, children: Vec<Self>) {
        self.routes = children;
    }
}

impl ConfigNode<Listener, Site> {
    /// Adds this listener and all its descendants to `output`.
    pub fn add_to(mut self, output: &mut Output) {
        // With these on the listener, `import` can write `defaults = "nginx"` for them.
        let nginx_defaults = Located::at(Span::default(), nginx_default_rules());
        for key in nginx_defaults.set_keys() {
            self.inheritable.copy(key, &nginx_defaults);
        }
        // On a listener, `real_ip` would apply to every site, whatever the site itself sets.
        self.hoist(&["real_ip"]);
        let path = output.next_listener_path();
        let listener = self.into_table(&path, &[&defaults()], &mut output.origins);
        output.add_listener(listener);
    }
}

impl<T: Table<Child>, Child: Table> ConfigNode<T, Child> {
    /// Returns the node for `table`. `rules` are those that are never inherited.
    pub fn new(
        mut table: Located<T>,
        rules: Located<Rules>,
        inheritable: Located<Arc<Rules>>,
        children: Vec<ConfigNode<Child>>,
    ) -> Self {
        *table.value.rules_mut() = rules.value;
        table.origin.merge(rules.origin);
        Self { table, inheritable, children }
    }

    /// Gives this node each setting that it lacks and that at least two children share, unless it
    /// is among `excluded`. The most common value wins, and then the earliest. The descendants are
    /// treated first.
    fn hoist(&mut self, excluded: &[&str]) {
        for child in &mut self.children {
            child.hoist(&[]);
        }
        if self.children.len() < 2 {
            return;
        }
        for key in Rules::KEYS {
            // `allow` and `deny` never move up. A route that does not list them relies on its
            // parent's, which would change. On a listener, they would also apply to every site.
            let must_stay = ["allow", "deny"].contains(&key.name) || excluded.contains(&key.name);
            if must_stay || (key.is_set)(&self.inheritable.value) {
                continue;
            }
            // Values are counted by their hash. A collision could only make the config longer,
            // because each child still overrides what differs from its own value.
            let mut tallies = HashMap::new();
            for (position, child) in self.children.iter().enumerate() {
                if (key.is_set)(&child.inheritable.value) {
                    let hash = (key.hash)(&child.inheritable.value);
                    let (count, _) = tallies.entry(hash).or_insert((0_usize, Reverse(position)));
                    *count += 1;
                }
            }
            if let Some((2.., Reverse(first))) = tallies.into_values().max() {
                self.inheritable.copy(key, &self.children[first].inheritable);
            }
        }
    }

    /// Returns the finished table for `path`, and adds the origins of its descendants to `origins`.
    ///
    /// `inherited` has the settings of the ancestors, outermost first. They are not copied down,
    /// since thousands of routes may share one long list.
    fn into_table(self, path: &KeyPath, inherited: &[&Rules], origins: &mut Origins) -> Located<T> {
        let Self { mut table, inheritable, children } = self;
        let overrides = overrides(&inheritable, inherited);
        for key in overrides.set_keys() {
            (key.copy)(&overrides.value, table.value.rules_mut());
        }
        table.origin.merge(overrides.origin);

        let in_effect = [inherited, &[&*inheritable.value]].concat();
        // Unlike a loop that pushes, `collect` puts the tables into the memory of the nodes.
        let tables = children.into_iter().enumerate().map(|(index, child)| {
            let path = path.key(T::CHILDREN).index(index);
            let child = child.into_table(&path, &in_effect, origins);
            origins.insert(path, child.origin);
            child.value
        });
        table.value.set_children(tables.collect());
        table.origin.merge_explained(inheritable.origin);
        table
    }
}

/// Returns the keys that a table needs so that `needed` are in effect in it. `inherited` has the
/// settings of the tables around it, outermost first.
pub fn overrides(needed: &Located<impl Borrow<Rules>>, inherited: &[&Rules]) -> Located<Rules> {
    let mut overrides = Located::<Rules>::default();
    for key in needed.set_keys() {
        let nearest = inherited.iter().rfind(|outer| (key.is_set)(outer));
        if !nearest.is_some_and(|outer| (key.is_equal)(outer, needed.value.borrow())) {
            overrides.copy(key, needed);
        }
    }
    if let Some(rules) = &mut overrides.value.request_headers {
        let nearest = inherited.iter().rev().find_map(|outer| outer.request_headers.as_deref());
        override_header_rules(&mut rules.0, nearest);
    }
    if let Some(rules) = &mut overrides.value.response_headers {
        let nearest = inherited.iter().rev().find_map(|outer| outer.response_headers.as_deref());
        override_header_rules(&mut rules.0, nearest);
    }
    overrides
}

/// Changes `rules` into the value that makes them the header rules in effect.
///
/// Header rules add to the inherited ones, unless the first has `inherit = false`.
fn override_header_rules(
    rules: &mut Vec<Arc<HeaderRules>>,
    inherited: Option<&[Arc<HeaderRules>]>,
) {
    if let Some(inherited) = inherited
        && rules.starts_with(inherited)
    {
        rules.drain(..inherited.len());
        return;
    }
    if rules.is_empty() {
        rules.push(Arc::default());
    }
    Arc::make_mut(&mut rules[0]).inherit = Some(false);
}

/// Returns the value that each setting has if no table sets it. A setting that is not listed is
/// always written.
fn defaults() -> Rules {
    Rules {
        access_log: Some(no_access_log()),
        error_log: Some(OneOrMany::default()),
        log_not_found: Some(true),
        allow: Some(all_networks()),
        deny: Some(Networks::default()),
        limits: Some(OneOrMany::default()),
        real_ip: Some(OrFalse(None)),
        basic_auth: Some(OrFalse(None)),
        auth_request: Some(OrFalse(None)),
        auth_delay: Some(ConfigDuration(Duration::ZERO)),
        require: Some(Require::All),
        request_headers: Some(OneOrMany::default()),
        response_headers: Some(OneOrMany::default()),
        rewrite_location: Some(OneOrMany::default()),
        rewrite_cookies: Some(OrFalse(None)),
        redirect_base: Some(OrFalse(None)),
        expires: Some(Expires::Fixed(Expiry::Off)),
        error_pages: Some(OneOrMany::default()),
        intercept_errors: Some(false),
        internal_redirect_header: Some(OrFalse(None)),
        mime_types: Some(Arc::default()),
        builtin_mime_types: Some(true),
        default_type: Some(MediaType(HeaderValue::from_static("application/octet-stream"))),
        charset: Some(OrFalse(None)),
        gzip: Some(OrFalse(None)),
        brotli: Some(OrFalse(None)),
        zstd: Some(OrFalse(None)),
        sub_filter: Some(OrFalse(None)),
        ssi: Some(OrFalse(None)),
        limit_rate: Some(OrFalse(None)),
        limit_upstream_rate: Some(OrFalse(None)),
        cache: Some(OrFalse(None)),
        slice: Some(OrFalse(None)),
        upstream_body: Some(OrFalse(None)),
        gunzip: Some(false),
        force_ranges: Some(false),
        x_accel_limit_rate: Some(false),
        ignore_client_abort: Some(false),
        early_hints: Some(OrFalse(None)),
        response_trailers: Some(OneOrMany::default()),
        mirror: Some(OneOrMany::default()),
        max_ranges: Some(Bounded::of::<DEFAULT_MAX_RANGES>()),
        buffer_body: Some(OrFalse(None)),
        buffer_response: Some(OrFalse(None)),
        max_body_size: Some(OrFalse(None)),
        max_response_header_size: Some(Size(DEFAULT_RESPONSE_HEADER_SIZE)),
        send_body: Some(true),
        upstream_method: Some(OrFalse(None)),
        websocket: Some(true),
        upgrades: Some(Vec::new()),
        upstream_upgrade: Some(OrFalse(None)),
        upstream_close_if: Some(OrFalse(None)),
        ..Rules::default()
    }
}
