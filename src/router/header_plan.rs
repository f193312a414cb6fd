//! Compiles rules for headers into a plan: the names to leave out, and the lines to add.

use crate::{
    config::{
        Builtin, FieldName, FieldSource, HeaderMatch, HeaderRules, Template, TemplatePart, Variable,
    },
    wire::http::{Header, Name, NameSet, OwnedName},
};

#[derive(Default, PartialEq, Eq, Hash)]
pub struct HeaderPlan {
    /// The headers of the message that are left out.
    pub dropped: NameSet,
    /// The lines that follow the others. One whose value is empty is not sent.
    pub added: Vec<(OwnedName, HeaderValue)>,
}

/// The value of a header that a plan adds.
#[derive(PartialEq, Eq, Hash)]
pub enum HeaderValue {
    Template(Template),
    /// The client's `Host` header.
    ClientHost,
    /// The client's address, after `real_ip`.
    ClientIp,
    /// The `X-Forwarded-For` that a trusted proxy has sent, followed by that proxy's address.
    ForwardedChain,
    /// The client's scheme, unless a trusted proxy has sent `X-Forwarded-Proto`.
    SchemeIfAbsent,
    Scheme,
}

impl HeaderPlan {
    /// Returns the plan for one table of `request_headers` or `response_headers`.
    pub(super) fn new(rules: &HeaderRules) -> Self {
        let mut plan = Self::default();
        for pattern in rules.remove.iter() {
            match pattern {
                HeaderMatch::Exact(header) => plan.dropped.insert(&header.name),
                HeaderMatch::Prefix(prefix) => plan.dropped.insert_prefix(prefix.as_bytes()),
            }
        }
        for (header, _) in rules.set.iter() {
            plan.dropped.insert(&header.name);
        }
        for (header, values) in rules.set.iter().chain(rules.add.iter()) {
            let name = Name::new(header.written.as_bytes());
            for value in values.iter() {
                plan.added.push((name.to_owned(), HeaderValue::Template(value.clone())));
            }
        }
        plan
    }

    /// Returns the plan that writes the forwarding headers for an ordinary client.
    pub(super) fn forwarding() -> Self {
        let mut plan = Self::default();
        plan.dropped.insert_forwarding_headers();
        plan.add(Header::XForwardedFor, HeaderValue::ClientIp);
        plan.add(Header::XForwardedProto, HeaderValue::Scheme);
        plan
    }

    /// Returns the plan that extends the forwarding headers of a trusted proxy.
    pub(super) fn forwarding_for_trusted_proxy() -> Self {
        let mut plan = Self::default();
        plan.dropped.insert(Header::XForwardedFor);
        plan.add(Header::XForwardedFor, HeaderValue::ForwardedChain);
        plan.add(Header::XForwardedProto, HeaderValue::SchemeIfAbsent);
        plan
    }

    /// Replaces the templates that nearly every nginx.conf has by values that need no evaluation.
    /// This is only for requests.
    pub(super) fn precompute_common_values(&mut self) {
        for (_, value) in &mut self.added {
            let HeaderValue::Template(template) = value else { continue };
            let [TemplatePart::Variable(variable)] = template.parts() else { continue };
            match variable {
                Variable::Builtin(Builtin::Scheme) => *value = HeaderValue::Scheme,
                Variable::Field(FieldSource::Header, FieldName::Header(name)) if name == "host" => {
                    *value = HeaderValue::ClientHost
                }
                _ => {}
            }
        }
    }

    /// Returns one plan that has the effect of `self` followed by `next`.
    pub(super) fn followed_by(mut self, next: Self) -> Self {
        self.added.retain(|(name, _)| !next.dropped.contains(name));
        self.added.extend(next.added);
        self.dropped.extend(next.dropped);
        self
    }

    fn add(&mut self, header: Header, value: HeaderValue) {
        self.added.push((Name::from(header).to_owned(), value));
    }
}
