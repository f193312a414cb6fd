//! Describes the steps, the guards and the pool of a route for `evenkeel explain`.

use super::{Route, steps::CompiledStep};
use crate::{
    config::{Entry, Require, Setting},
    session::{Explanation, Outcome, Session, Stage},
    upstream::Pool,
};

impl CompiledStep {
    /// Describes a step that is taken. Its `rewrite` is described once the result is known.
    pub(super) fn explain(&self, session: &Session, explanation: &mut Explanation) {
        let step = &self.step;
        let mut effects = Vec::new();
        if step.r#if.is_some() || step.unless.is_some() {
            effects.push("the condition matches".to_owned());
        }
        for (name, _) in step.set.iter() {
            let value = session.stored_variable(name).unwrap_or_default();
            effects.push(format!("sets ${name} to {:?}", String::from_utf8_lossy(&value.bytes)));
        }
        effects.extend(self.applied.is_some().then(|| "applies other settings".to_owned()));
        for (handler, is_set) in
            [("redirect", step.redirect.is_some()), ("respond", step.respond.is_some())]
        {
            if is_set {
                explanation.summary.handler = Some(handler);
                effects.push(format!("{handler}s"));
            }
        }
        if !effects.is_empty() {
            explanation.add(Stage::Step, effects.join("; "), Some(Setting::table(&self.path)));
        }
    }
}

impl Route {
    /// Lists the guards of the route. If one refuses the traffic, the error log's line follows.
    pub fn explain_guards(&self, session: &Session, explanation: &mut Explanation) {
        let access = &self.access;
        let client = session.connection.client.ip();
        for limiter in &self.limiters {
            let text = format!("the limit `{}` applies", limiter.name);
            explanation.add_for_key(Stage::Guard, text, &["limits"]);
        }
        if access.allow.is_some() || access.deny.is_some() {
            let verdict = if access.admits(client) { "admit" } else { "refuse" };
            let keys: &[_] = if access.denies(client) { &["deny"] } else { &["allow", "deny"] };
            let setting = explanation.setting(keys).entry(Entry::Client(client));
            explanation.add(
                Stage::Guard,
                format!("`allow` and `deny` {verdict} {client}"),
                Some(setting),
            );
        }
        if let Some((auth, _)) = access.basic_auth.as_deref() {
            let is_waived = auth.unless.as_ref().is_some_and(|condition| session.holds(condition));
            let text = if is_waived {
                "basic authentication is skipped, because of `unless`"
            } else {
                "basic authentication is required"
            };
            explanation.add_for_key(Stage::Guard, text, &["basic_auth"]);
        }
        if access.auth_request.is_some() {
            let text = "`auth_request` is not sent; assuming that it allows the request";
            explanation.add_for_key(Stage::Guard, text, &["auth_request"]);
        }
        if access.require == Require::Any {
            explanation.add_for_key(
                Stage::Guard,
                "it is enough that one guard admits the client",
                &["require"],
            );
        }
    }
}

/// Records that the traffic goes to `pool`.
pub fn explain_pool(pool: &Pool, explanation: &mut Explanation) {
    explanation.summary.outcome = Outcome::Forwarded;
    explanation.summary.pool = Some(pool.name().clone());
    explanation.add_for_key(Stage::Pool, pool.name(), POOL_KEYS);
}

/// The keys that can choose a pool.
pub const POOL_KEYS: &[&str] = &["pool_by", "split", "pool", "upstreams"];
