//! Runs a UDP listener's rules for a client that has no flow yet.

use crate::{
    config::Name,
    limits::LimitGrants,
    proxy::datagram::{Client, PollContext},
    router::{Decision, Handler},
    session::{Session, SessionOutcome},
    sys::Outgoing,
    upstream::Pool,
};

/// What the rules have decided about a client's datagrams.
pub enum Verdict<'a> {
    /// They go to the listener's pool, and nothing has to be remembered for their flow.
    DefaultPool,
    /// They go to the pool that their flow has been admitted to.
    ExistingFlow(&'a Pool),
    /// They go where the admission says, and a new flow keeps it.
    NewFlow(Box<Admission>),
    /// They were dropped, or got a fixed response.
    Handled,
}

/// What a flow has to remember from the rules. When the client's flow is replaced, the new flow
/// takes this over, so the rules do not run again.
pub struct Admission {
    /// The pool's name, so that the flow uses the pool's current generation after a reload.
    pub pool: Name,
    /// How many upstreams one datagram may be sent to.
    pub tries: usize,
    /// The session that the rules ran on, if it is to be logged, until a flow takes it.
    pub session: Option<Box<Session>>,
    pub grants: LimitGrants,
}

impl<'a> PollContext<'a> {
    /// Runs the rules once for a number of `datagrams` from `client`.
    pub fn admit(self, client: &Client, datagrams: usize) -> Verdict<'a> {
        let connection = client.connection(self.sockets.bound);
        let mut session = self.listener.session(connection, self.now, SessionOutcome::Proxied);
        let mut grants = LimitGrants::default();
        let router = &self.listener.router;
        match router.decide(&mut session, &mut grants, self.now) {
            // Datagrams are never queued, so a rate limit's delay does not apply.
            Decision::Forward(proxy, pool, _) => {
                if router.has_only_default_pool() {
                    return Verdict::DefaultPool;
                }
                let session = session.is_reported().then(|| Box::new(session));
                let tries = proxy.retry(pool).tries();
                let pool = pool.name().clone();
                return Verdict::NewFlow(Box::new(Admission { pool, tries, session, grants }));
            }
            Decision::Respond(text) if text.is_empty() => {}
            Decision::Respond(text) => {
                let response = Outgoing { path: Some(client.path), payload: &text };
                self.reply(&vec![response; datagrams]);
                session.sent = (text.len() * datagrams) as u64;
            }
            Decision::Drop(reason) => {
                self.listener.count_drops(reason, datagrams as u64);
                session.outcome = SessionOutcome::Dropped(reason);
            }
        }
        Verdict::Handled
    }

    /// Returns how many upstreams a datagram without an admission may be sent to.
    pub fn default_tries(self) -> usize {
        let pool = &self.listener.pool;
        match &self.listener.router.root.handler {
            Handler::Proxy(proxy) => proxy.retry(pool).tries(),
            _ => pool.config.retry.tries(),
        }
    }

    /// Returns this context with the pool of `admission`, or with the listener's pool if there is
    /// no admission. Returns `None` if a reload has removed that pool from the listener.
    pub fn with_admission(self, admission: Option<&Admission>) -> Option<PollContext<'a>> {
        let Some(admission) = admission else {
            return Some(PollContext { pool: &self.listener.pool, ..self });
        };
        Some(PollContext { pool: self.listener.router.pools.named(&admission.pool)?, ..self })
    }
}
