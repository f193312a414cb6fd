//! Writes the `Set-Cookie` header of session affinity.

use std::borrow::Cow;

use crate::{
    config::{Sticky, StickyMethod, Template},
    session::{Escape, Session},
};

/// Returns the header's value. nginx's cookie has only the attributes that the config gives it.
pub fn header(config: &Sticky, name: &str, value: &str, session: &Session) -> Box<[u8]> {
    let has_defaults = config.method == StickyMethod::Cookie;
    let evaluate = |template: Option<&Template>, default: &'static str| match template {
        Some(template) => Cow::from(session.evaluate(template).bytes),
        None if has_defaults => default.as_bytes().into(),
        None => Cow::default(),
    };

    let mut header = format!("{name}=").into_bytes();
    Escape::Attribute.write(value.as_bytes(), &mut header);
    add_attribute(&mut header, "Domain", &evaluate(config.domain.as_ref(), ""));
    add_attribute(&mut header, "Path", &evaluate(config.path.as_ref(), "/"));
    if config.http_only.unwrap_or(has_defaults) {
        header.extend_from_slice(b"; HttpOnly");
    }
    let same_site = evaluate(config.same_site.as_ref(), "Lax");
    let is_valid = same_site.is_empty() || Sticky::is_same_site_value(&same_site);
    add_attribute(&mut header, "SameSite", if is_valid { &same_site } else { b"strict" });
    if let Some(age) = config.max_age {
        add_attribute(&mut header, "Max-Age", age.get().as_secs().max(1).to_string().as_bytes());
    }
    if config.secure.unwrap_or(has_defaults && session.connection.tls.is_some()) {
        header.extend_from_slice(b"; Secure");
    }
    header.into()
}

/// Appends an attribute, unless its value is empty.
fn add_attribute(header: &mut Vec<u8>, name: &str, value: &[u8]) {
    if !value.is_empty() {
        header.extend_from_slice(format!("; {name}=").as_bytes());
        Escape::Attribute.write(value, header);
    }
}
