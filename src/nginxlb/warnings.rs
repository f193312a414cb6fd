//! Finds settings that are valid, but probably do not do what their author expects.

use super::{
    allowed_sources::REAL_IP_REASON,
    resource::Resource,
    services::{self, ServiceGroup},
    spec::{LoadBalancerEntry, Protocol},
    status::ConditionStatus,
};

/// A warning about a resource. The controller records it as an Event, and the commands print it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub reason: &'static str,
    pub message: String,
}

impl Resource {
    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings = Vec::new();
        let mut warn = |reason, message: String| warnings.push(Warning { reason, message });
        if self.spec.nginx_image.is_some() {
            let message = "`nginx_image` is not used, because the pods run evenkeel; remove it";
            warn("NginxImageUnused", message.to_owned());
        }
        for field in self.unknown_fields.iter().take(MAX_UNKNOWN_FIELDS) {
            let message = format!(
                "`spec.{}` is unknown to this release, and has no effect; check its spelling",
                field.escape_debug()
            );
            warn("UnknownField", message);
        }
        if self.spec.daemon_set && self.spec.size != 1 {
            let message =
                "`size` has no effect with `daemonSet`; choose the nodes with `nodeSelector`";
            warn("SizeUnused", message.to_owned());
        }
        for group in services::groups(self) {
            for entry in &group.entries {
                for (reason, text) in entry_warnings(entry, &group) {
                    warn(reason, format!("{entry}: {text}"));
                }
            }
        }
        for check in self.source_checks() {
            if check.enforced == ConditionStatus::False || check.reason == REAL_IP_REASON {
                warn(check.reason, check.message);
            }
        }
        warnings
    }
}

/// Returns the reason and the text of each warning about `entry`, which is in `group`.
fn entry_warnings(
    entry: &LoadBalancerEntry,
    group: &ServiceGroup<'_>,
) -> Vec<(&'static str, &'static str)> {
    let mut warnings = Vec::new();
    if entry.protocol == Protocol::Tcp && entry.port.get() == NTP_PORT {
        warnings.push((
            "NtpOverTcp",
            "NTP runs over UDP, so NTP clients cannot reach this entry; use `protocol: NTP`",
        ));
    }
    if entry.hostname.is_some() && entry.host().is_none() {
        warnings.push(("HostnameUnused", "`hostname` is only for HTTP, and has no effect"));
    }
    let has_annotations =
        !entry.ingress_annotations.is_empty() || !entry.route_annotations.is_empty();
    if has_annotations && entry.host().is_none() {
        warnings.push((
            "AnnotationsUnused",
            "`ingressAnnotations` and `routeAnnotations` have no effect without a `hostname`",
        ));
    }
    if group.exposes_unasked(entry) {
        warnings.push((
            "SharedService",
            "this entry is exposed outside the cluster, because it shares its Service with an exposed entry; \
             to keep it internal, give it a Service of its own, on another port or in another resource",
        ));
    }
    if entry.protocol == Protocol::Http && entry.tls.is_some() && !entry.has_forwarding_fields() {
        warnings.push((
            "ForwardingHeadersUnset",
            "this entry terminates TLS, but sets neither X-Forwarded-For nor X-Forwarded-Proto, and passes on those that \
             a client sends; write `forwardingHeaders: set`, or `pass` if that is intended",
        ));
    }
    warnings
}

const NTP_PORT: u16 = 123;

/// Bounds the Events that the unknown fields of one resource can cause.
const MAX_UNKNOWN_FIELDS: usize = 10;
