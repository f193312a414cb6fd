//! Checks that a pool's `sticky` has the keys that its method needs, and no others.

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
