//! Finds everything that a setting refers to, at any depth: templates, pools, limits and routes.
//!
//! Validation uses this to check that those exist, and the server to learn which variables a
//! listener needs.

use std::sync::Arc;

use super::{
    AuthRequest, BasicAuth, BufferBody, BufferResponse, Caching, CasedHeaderName, Cgi, Charset,
    Compression, Condition, CookieFlags, CookieRules, Cors, ErrorFormat, ErrorPage, Expires, Files,
    HeaderRules, InternalTarget, LimitRate, MediaType, MethodName, Mirror, ParamName, Php, PoolBy,
    Predicate, RealIp, Redirect, Referer, Replacement, Require, Respond, SecureLink, Ssi, Step,
    SubFilter, Templates, UpstreamUpgrade,
};
use crate::config::{
    AccessLog, Bounded, ErrorLog, FixedAnswer, HostPattern, Label, LimitRef, ListenerName, Map,
    Name, Networks, Pattern, Retry, Size, Template, Trace, UpgradeName, Variable, VariableName,
    forms::{OneOrMany, OrFalse, OrderedMap, Shorthand},
    networks::Network,
    units::{ConfigDuration, NonZeroDuration},
    variable::{Case, Share},
};

/// Something that a setting refers to or defines.
#[derive(Clone, Copy)]
pub enum Reference<'a> {
    Template(&'a Template),
    /// A variable that is defined here, by a `set` or by a named capture group.
    Defines(&'a VariableName),
    Pool(&'a Name),
    Limit(&'a LimitRef),
    InternalTarget(&'a InternalTarget),
    Replacement(&'a Replacement),
    /// An `exists` condition, other than the whole `if` or `unless` of a step.
    FileTest,
}

/// A setting that may contain references.
pub trait HasReferences {
    /// Appends the references in this value to the list. By default there are none.
    fn collect_references<'a>(&'a self, _: &mut Vec<Reference<'a>>) {}

    fn references(&self) -> Vec<Reference<'_>> {
        let mut found = Vec::new();
        self.collect_references(&mut found);
        found
    }

    /// Returns the custom variables that the value's templates read.
    fn variables(&self) -> Vec<&VariableName> {
        let mut names = Vec::new();
        for reference in self.references() {
            let Reference::Template(template) = reference else { continue };
            for variable in template.variables() {
                if let Variable::Custom(name) = variable {
                    names.push(name);
                }
            }
        }
        names
    }
}

/// Implements [`HasReferences`]. Each line gives a closure that collects the references, or the
/// fields to search after `=>`, or nothing for a type that has no references.
macro_rules! references {
    ($(impl$([$($generics:tt)*])? for $type:ty $(: |$this:ident, $found:ident| $body:expr)? $(=> $($part:tt),+)?;)*) => {$(
        impl$(<$($generics)*>)? HasReferences for $type {
            $(fn collect_references<'a>(&'a self, $found: &mut Vec<Reference<'a>>) {
                let $this = self;
                $body;
            })?
            $(fn collect_references<'a>(&'a self, found: &mut Vec<Reference<'a>>) {
                $(self.$part.collect_references(found);)+
            })?
        }
    )*};
}

references! {
    impl for Template: |this, found| found.push(Reference::Template(this));
    impl for VariableName: |this, found| found.push(Reference::Defines(this));
    impl for Name: |this, found| found.push(Reference::Pool(this));
    impl for LimitRef: |this, found| found.push(Reference::Limit(this));
    impl for Pattern: |this, found| found.extend(this.named_groups().iter().map(|(_, name)| Reference::Defines(name)));
    impl for HostPattern: |this, found| if let HostPattern::Regex(regex) = this { regex.collect_references(found) };
    impl for Expires: |this, found| if let Expires::Dynamic(value) = this { value.collect_references(found) };
    impl for Templates: |this, found| for value in this.iter() { value.collect_references(found) };

    impl[T: HasReferences] for Option<T>: |this, found| if let Some(value) = this { value.collect_references(found) };
    impl[T: HasReferences] for Vec<T>: |this, found| for item in this { item.collect_references(found) };
    impl[T: HasReferences] for Arc<T>: |this, found| T::collect_references(this, found);
    impl[T: HasReferences] for OneOrMany<T> => 0;
    impl[T: HasReferences] for Shorthand<T> => 0;
    impl[T: HasReferences] for OrFalse<T> => 0;
    impl[K: HasReferences, V: HasReferences] for OrderedMap<K, V> => 0;
    impl[K: HasReferences, V: HasReferences] for (K, V) => 0, 1;

    impl for AccessLog => template, fields, r#if;
    impl for AuthRequest => to, set;
    impl for BasicAuth => realm, unless;
    impl for CookieFlags => regex;
    impl for CookieRules => domain, path, flags;
    impl for ErrorPage => to;
    impl for Files => root, alias, index, r#try, fallback, precompressed_if;
    impl for Caching => name, key, bypass, no_store;
    impl for Case => r#if, value;
    impl for Cgi => params;
    impl for Compression => r#if;
    impl for LimitRate => rate, after;
    impl for Mirror => to;
    impl for Php => root, upstream_root, fallback;
    impl for SecureLink => signature, expires, message, md5;
    impl for Ssi;
    impl for SubFilter => replace;
    impl for HeaderRules => set, add;
    impl for Map => cases, from, values, hosts, networks, patterns, shares, default;
    impl for PoolBy => key, pools;
    impl for Redirect => to;
    impl for Respond => body;
    impl for Share => value;
    impl for Trace => r#if, span_name, attributes;
    impl for UpstreamUpgrade => to, r#if;

    impl[const MIN: u32, const MAX: u32] for Bounded<MIN, MAX>;
    impl[const MIN: u64, const MAX: u64] for Size<MIN, MAX>;
    impl for bool;
    impl for BufferBody;
    impl for BufferResponse;
    impl for Charset;
    impl for ConfigDuration;
    impl for Cors;
    impl for ErrorFormat;
    impl for ErrorLog;
    impl for Label;
    impl for FixedAnswer;
    impl for ListenerName;
    impl for ParamName;
    impl for Referer;
    impl for MediaType;
    impl for MethodName;
    impl for Network;
    impl for Networks;
    impl for NonZeroDuration;
    impl for RealIp;
    impl for Require;
    impl for Retry;
    impl for CasedHeaderName;
    impl for String;
    impl for UpgradeName;
}

impl HasReferences for Replacement {
    fn collect_references<'a>(&'a self, found: &mut Vec<Reference<'a>>) {
        found.push(Reference::Replacement(self));
        self.from.collect_references(found);
        self.regex.collect_references(found);
        self.to.collect_references(found);
    }
}

impl HasReferences for InternalTarget {
    fn collect_references<'a>(&'a self, found: &mut Vec<Reference<'a>>) {
        found.push(Reference::InternalTarget(self));
        if let Self::Target(target) = self {
            target.collect_references(found);
        }
    }
}

impl HasReferences for Condition {
    fn collect_references<'a>(&'a self, found: &mut Vec<Reference<'a>>) {
        match self {
            Self::Value(value, test) => {
                value.collect_references(found);
                match test {
                    Predicate::Equals(others) => others.collect_references(found),
                    Predicate::Matches(regex) => regex.collect_references(found),
                    Predicate::IsTruthy | Predicate::In(_) => {}
                }
            }
            Self::Exists(path, _) => found.extend([Reference::FileTest, Reference::Template(path)]),
            Self::Referer(referers) => referers.collect_references(found),
            Self::SecureLink(link) => link.collect_references(found),
            Self::All(parts) | Self::Any(parts) => parts.collect_references(found),
            Self::Not(opposite) => opposite.collect_references(found),
        }
    }
}

/// This leaves out the step's `apply`, which is visited as a rule block of its own.
impl HasReferences for Step {
    fn collect_references<'a>(&'a self, found: &mut Vec<Reference<'a>>) {
        for condition in [&self.r#if, &self.unless].into_iter().flatten() {
            match condition {
                Condition::Exists(path, _) => path.collect_references(found),
                _ => condition.collect_references(found),
            }
        }
        let parts: [&dyn HasReferences; _] = [
            &self.regex,
            &self.set,
            &self.query,
            &self.rewrite,
            &self.redirect,
            &self.respond,
            &self.steps,
        ];
        for part in parts {
            part.collect_references(found);
        }
    }
}
