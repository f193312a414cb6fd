//! The names, labels and annotations of a resource's objects. These must never change, because
//! the objects in existing clusters would be replaced.

use sha2::{Digest, Sha256};

/// The key and value of the label on all our objects. The controller watches only those that have it.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "evenkeel");

/// The label that selects a resource's pods. It is the earlier operator's, because the selector of
/// a Deployment is immutable.
pub const SELECTOR_LABEL: &str = "nginxlb";

/// The pod annotation with the resource's full name, which may be too long for a label.
pub const OWNER_ANNOTATION: &str = "fcloudy.com/nginxlb";

/// The pod annotation with the fast path's interfaces. A pod reads those only when it starts, so a
/// change has to replace it.
pub(super) const FAST_PATH_ANNOTATION: &str = "fcloudy.com/fast-path";

/// The key of the config in the resource's `ConfigMap`.
pub const CONFIG_KEY: &str = "evenkeel.toml";

/// The name of the pods' one container.
pub const CONTAINER: &str = "evenkeel";

/// Returns whether only the controller may set the label with this key.
pub fn is_reserved_label(key: &str) -> bool {
    key == SELECTOR_LABEL || key == MANAGED_BY.0
}

/// Returns whether Kubernetes accepts a label with this key and this value.
pub fn is_valid_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str, max_len: usize| {
        let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
        text.len() <= max_len
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text.chars().all(|letter| is_alphanumeric(letter) || "-_.".contains(letter))
    };
    let is_domain = |text: &str| {
        is_word(text, 253)
            && !text.contains(|letter: char| letter == '_' || letter.is_ascii_uppercase())
    };
    let has_valid_key = match key.split_once('/') {
        Some((domain, name)) => is_domain(domain) && is_word(name, 63),
        None => is_word(key, 63),
    };
    has_valid_key && (value.is_empty() || is_word(value, 63))
}

/// Returns a resource's name as a label value.
pub fn label(resource: &str) -> String {
    valid_name(resource, "", NameRule::Label)
}

pub fn config_map(resource: &str) -> String {
    valid_name(resource, "-evenkeel", NameRule::Subdomain)
}

pub(super) fn service(resource: &str, port: u16) -> String {
    valid_name(resource, &format!("-{port}-nginx-service"), NameRule::Service)
}

pub(super) fn shared_service(resource: &str) -> String {
    valid_name(resource, "-evenkeel", NameRule::Service)
}

pub(super) fn route(resource: &str, port: u16) -> String {
    valid_name(resource, &format!("-{port}-nginx-route"), NameRule::Subdomain)
}

pub(super) fn ingress(resource: &str, port: u16) -> String {
    valid_name(resource, &format!("-{port}-ingress"), NameRule::Subdomain)
}

pub(super) fn secret_volume(secret: &str) -> String {
    valid_name(&format!("tls-{secret}"), "", NameRule::Service)
}

pub(super) fn config_map_volume(config_map: &str) -> String {
    valid_name(&format!("ca-{config_map}"), "", NameRule::Service)
}

/// The rule that Kubernetes applies to a name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NameRule {
    /// A DNS subdomain, of up to 253 characters.
    Subdomain,
    /// A label value, of up to 63 characters.
    Label,
    /// An RFC 1035 label, of up to 63 characters. It begins with a letter and has no dots.
    Service,
}

/// Returns `name` followed by `suffix`. If that would break `rule`, the name is repaired and
/// truncated, and a hash of the original is added so that different names stay different.
fn valid_name(name: &str, suffix: &str, rule: NameRule) -> String {
    let max_len = if rule == NameRule::Subdomain { 253 } else { 63 };
    let room = max_len - suffix.len();
    let starts_with_letter = name.starts_with(|first: char| first.is_ascii_lowercase());
    let is_well_formed = rule != NameRule::Service || (starts_with_letter && !name.contains('.'));
    if name.len() <= room && is_well_formed {
        return format!("{name}{suffix}");
    }
    let prefix = if starts_with_letter { "" } else { "lb-" };
    let repaired = format!("{prefix}{}", name.replace('.', "-"));
    let hash = format!("-{}", hex::encode(&Sha256::digest(name)[..4]));
    let truncated: String = repaired.chars().take(room - hash.len()).collect();
    format!("{truncated}{hash}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_or_invalid_name_is_shortened_to_a_stable_unique_name() {
        let long = "a".repeat(100);
        assert_eq!(service("web", 80), "web-80-nginx-service");
        assert_eq!(service(&long, 80), format!("{}-28165978-80-nginx-service", &long[..37]));
        assert_eq!(label(&long), format!("{}-28165978", &long[..54]));
        assert_ne!(label(&long), label(&format!("{long}b")));
        assert!(
            service("1.web", 80).starts_with("lb-1-web-")
                && service("1.web", 80) != service("1-web", 80)
        );
        assert_eq!((label("1.web"), config_map(&"a".repeat(253)).len()), ("1.web".to_owned(), 253));
    }
}
