//! Takes a made-up connection, flow or query through a listener's rules, for `evenkeel explain`.
//! Nothing is sent.

use std::{rc::Rc, sync::Arc, time::Instant};

use super::{Listener, WorkerListener};
use crate::{
    config::Protocol,
    limits::LimitGrants,
    router::{Decision, POOL_KEYS, explain_pool},
    session::{Connection, Outcome, Recorder, Session, SessionOutcome, Stage},
    upstream::{Pool, Unreachable},
};

impl WorkerListener {
    /// Returns a view of `listener` whose traffic is only explained.
    pub fn explained(listener: &Arc<Listener>, recorder: Recorder) -> Self {
        Self { context: Rc::new(listener.context.explained_to(recorder)), ..Self::new(listener) }
    }

    /// Applies the listener's own `allow` and `deny`, and returns whether they admit the client.
    pub fn explain_admission(&self, connection: &Connection) -> bool {
        let client = connection.client.ip();
        let reason = self.config.deny_reason(client);
        let is_restricted = self.config.allow.is_some() || self.config.deny.is_some();
        let session = self.session(connection.clone(), Instant::now(), SessionOutcome::Proxied);
        if self.config.rate_limit.is_some() && reason.is_none() {
            let text = "the listener's `rate_limit` applies";
            session.explain(|explanation| {
                explanation.add_for_key(Stage::Guard, text, &["rate_limit"])
            });
        }
        let text = match &reason {
            Some(reason) => format!("the listener refuses {client}: {reason}"),
            None if is_restricted => format!("the listener's `allow` and `deny` admit {client}"),
            None => return true,
        };
        session
            .explain(|explanation| explanation.add_for_key(Stage::Guard, text, &["allow", "deny"]));
        reason.is_none()
    }

    /// Explains a TCP connection, a UDP flow or an NTP request that has been admitted.
    pub fn explain_stream(&self, connection: Connection) {
        let now = Instant::now();
        let mut session = self.session(connection, now, SessionOutcome::Proxied);
        if self.config.protocol == Protocol::Ntp {
            return explain_forwarding(&session, &self.pool);
        }
        match self.router.decide(&mut session, &mut LimitGrants::default(), now) {
            Decision::Forward(_, pool, _) => explain_forwarding(&session, pool),
            Decision::Respond(text) => session.explain(|explanation| {
                explanation.summary.outcome = Outcome::Answered;
                if explanation.summary.handler.is_none() {
                    explanation.set_handler("respond", &["respond"]);
                }
                explanation.add(
                    Stage::Response,
                    format!("{:?}", String::from_utf8_lossy(&text)),
                    None,
                );
            }),
            Decision::Drop(_) => {}
        }
    }
}

pub(super) fn explain_forwarding(session: &Session, pool: &Pool) {
    session.explain(|explanation| explanation.set_handler("proxy", POOL_KEYS));
    if let Err(why) = explain_destination(session, pool) {
        session.log_error(why.log_entry(pool, &why));
    }
}

/// Records the pool, and the address that its template gives if it has one. Fails if the pool would
/// refuse that address.
pub(super) fn explain_destination(session: &Session, pool: &Pool) -> Result<(), Unreachable> {
    let address = pool.config.address.as_ref().map(|address| session.text(address));
    if let Some(address) = &address {
        pool.check_address(address)?;
    }
    session.explain(|explanation| {
        explain_pool(pool, explanation);
        explanation
            .summary
            .upstreams
            .extend(address.map(|text| String::from_utf8_lossy(&text).into_owned()));
    });
    Ok(())
}
