//! Checks that a pool's `sticky` has the keys that its method needs, and no others, and that pools
//! agree on the size of a zone that they share.

use std::collections::HashMap;

use super::Validator;
use crate::config::{KeyPath, Pool, Sticky, StickyMethod, Template};

impl Validator<'_> {
    /// `path` is that of the pool.
    pub(super) fn sticky(&mut self, path: &KeyPath, pool: &Pool) {
        let Some(sticky) = &pool.sticky else { return };
        let path = path.key("sticky");
        let method = sticky.method;
        for key in sticky.unused_keys() {
            let message = format!(
                "`{key}` has no effect with the method \"{method}\"; remove it, or change `method`"
            );
            self.reject(path.key(key), message);
        }
        if let Some(missing) = missing_key(sticky) {
            self.reject(path.clone(), format!("the method \"{method}\" needs {missing}"));
        }
        if let Some(value) = sticky.same_site.as_ref().and_then(Template::as_literal)
            && !value.is_empty()
            && !Sticky::is_same_site_value(value.as_bytes())
        {
            self.reject(path.key("same_site"), r#"expected "Strict", "Lax" or "None""#);
        }
    }

    /// Checks that the pools which share a zone of learned sessions agree on its size.
    pub(super) fn sticky_zones(&mut self) {
        let mut first_users = HashMap::new();
        for (name, pool) in &self.config.pools {
            let learning =
                pool.sticky.as_ref().filter(|sticky| sticky.method == StickyMethod::Learn);
            let Some(sticky) = learning else { continue };
            let zone = sticky.zone.as_ref().unwrap_or(name);
            let size = sticky.max_sessions();
            let (first_pool, first_size) = *first_users.entry(zone).or_insert((name, size));
            if size != first_size {
                let message = format!(
                    "the pools `{first_pool}` and `{name}` share the zone `{zone}`, but differ in \
                     `max_sessions`; give them the same value"
                );
                self.reject(KeyPath::of("pool").key(name.as_str()).key("sticky"), message);
            }
        }
    }
}

/// Describes the first key that the method needs and `sticky` lacks.
fn missing_key(sticky: &Sticky) -> Option<&'static str> {
    match sticky.method {
        StickyMethod::Cookie if sticky.secret.is_none() => {
            Some("`secret`: at least 16 characters, such as `openssl rand -hex 16` prints")
        }
        StickyMethod::Route | StickyMethod::Learn if sticky.lookup.is_empty() => {
            Some(r#"`lookup`: a template such as "$cookie_sid""#)
        }
        StickyMethod::Learn if sticky.create.is_empty() => {
            Some(r#"`create`: a template such as "$upstream_cookie_sid""#)
        }
        _ => None,
    }
}
