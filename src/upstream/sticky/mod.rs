//! Session affinity, like nginx's `sticky`.
//!
//! Each member has an ID. A request carries that ID in a cookie or a route. With `learn`, it carries
//! the application's session ID, which a table maps to a member.

mod cookie;
mod sessions;

use std::{borrow::Cow, collections::HashMap, sync::Arc, time::Instant};

use md5::Md5;
pub use sessions::SessionTables;
use sha2::{Digest, Sha256};

use self::sessions::SessionTable;
use super::{Member, Pool};
use crate::{
    config::{Name, Sticky, StickyMethod, Template},
    session::{
        Session,
        pairs::{Matching, cookie_value},
    },
};

/// The session affinity of one generation of a pool.
pub(super) struct SessionAffinity {
    config: Sticky,
    cookie_name: String,
    /// Maps an ID to indices into `Pool::members`. Several members can have one `route`.
    members_by_id: HashMap<Box<[u8]>, Vec<usize>>,
    /// Present for the method `learn`.
    sessions: Option<Arc<SessionTable>>,
}

/// The members that a request is tied to.
#[derive(Clone, Copy, Default)]
pub struct Affinity<'p> {
    /// The member to try first.
    pub(super) preferred: Option<&'p Member>,
    /// The backup to try first, once the pool has turned to its backups.
    pub(super) backup: Option<&'p Member>,
}

impl Pool {
    /// Returns the affinity of a client that has logged in on a connection to `member`.
    pub fn affinity_to<'p>(&self, member: &'p Member) -> Affinity<'p> {
        Affinity { preferred: self.accepts_sticky_request(member).then_some(member), backup: None }
    }

    /// Returns the members that the request of `session` names, if they can still take it.
    #[inline]
    pub fn sticky_affinity(&self, session: &Session) -> Affinity<'_> {
        let sticky = self.sticky.as_ref();
        sticky.and_then(|sticky| sticky.affinity(self, session)).unwrap_or_default()
    }

    /// Ties the client to `member`, which has answered its request. Returns the value of a
    /// `Set-Cookie` header, if the client needs one.
    #[inline]
    pub fn stick_to(&self, member: &Member, session: &Session) -> Option<Box<[u8]>> {
        self.sticky.as_ref()?.stick_to(member.sticky_id.as_ref()?, session)
    }
}

impl SessionAffinity {
    /// Builds the pool's session affinity, and sets `sticky_id` on each of `members`.
    pub(super) fn new(
        config: &Sticky,
        pool: &Name,
        members: &mut [Member],
        tables: &SessionTables,
    ) -> Self {
        let mut members_by_id = HashMap::<_, Vec<_>>::new();
        for (index, member) in members.iter_mut().enumerate() {
            if member.config.sticky != Some(false) {
                let id = member_id(config, pool, member);
                members_by_id.entry(id.as_bytes().into()).or_default().push(index);
                member.sticky_id = Some(id.into());
            }
        }
        let cookie_name = match &config.cookie {
            Some(name) => name.as_str().to_owned(),
            // The default name differs by pool, so pools behind one host keep separate cookies.
            None => format!("ek_{}", keyed_hash(config, pool.as_str(), NAME_SUFFIX_BYTES)),
        };
        let sessions = (config.method == StickyMethod::Learn)
            .then(|| tables.open(config.zone.as_ref().unwrap_or(pool), config.max_sessions()));
        Self { config: config.clone(), cookie_name, members_by_id, sessions }
    }

    fn affinity<'p>(&self, pool: &'p Pool, session: &Session) -> Option<Affinity<'p>> {
        let indices = self.members_by_id.get(&*self.requested_id(session)?)?;
        let can_take_request = |member: &&Member| {
            pool.accepts_sticky_request(member)
                || (self.config.while_draining && member.upstream.is_up())
        };
        let mut members =
            indices.iter().map(|&index| &pool.members[index]).filter(can_take_request);
        if self.config.method == StickyMethod::Cookie {
            return Some(Affinity { preferred: members.next(), backup: None });
        }
        // With nginx's methods, a session leaves a backup once another upstream is available.
        Some(Affinity {
            preferred: members.clone().find(|member| !member.config.backup),
            backup: members.find(|member| member.config.backup),
        })
    }

    /// Returns the ID of the member that the request asks for.
    fn requested_id<'s>(&'s self, session: &'s Session) -> Option<Cow<'s, [u8]>> {
        let headers = &session.request().head.headers;
        let cookie = |matching| cookie_value(headers, &self.cookie_name, matching).map(Cow::from);
        match self.config.method {
            StickyMethod::Cookie => cookie(Matching::Exact),
            StickyMethod::NginxCookie => cookie(Matching::Nginx),
            StickyMethod::Route => first_value(&self.config.lookup, session),
            StickyMethod::Learn => {
                let session_id = first_value(&self.config.lookup, session)?;
                let id = self.sessions.as_ref()?.find(&session_id, Instant::now())?;
                Some(id.as_bytes().to_vec().into())
            }
        }
    }

    fn stick_to(&self, id: &Arc<str>, session: &Session) -> Option<Box<[u8]>> {
        match self.config.method {
            StickyMethod::Cookie
                if self.requested_id(session).as_deref() == Some(id.as_bytes()) =>
            {
                None
            }
            // nginx sets its cookie in every response, which extends the cookie's lifetime.
            StickyMethod::Cookie | StickyMethod::NginxCookie => {
                Some(cookie::header(&self.config, &self.cookie_name, id, session))
            }
            StickyMethod::Route => None,
            StickyMethod::Learn => {
                self.learn(self.sessions.as_ref()?, id, session);
                None
            }
        }
    }

    /// Records the session that the response starts, or else extends that of the request.
    fn learn(&self, sessions: &SessionTable, id: &Arc<str>, session: &Session) {
        let now = Instant::now();
        let timeout = self.config.timeout();
        if let Some(session_id) = first_value(&self.config.create, session) {
            sessions.insert(&session_id, id, now, timeout);
        } else if let Some(session_id) = first_value(&self.config.lookup, session)
            && sessions.find(&session_id, now).is_some()
        {
            sessions.insert(&session_id, id, now, timeout);
        }
    }
}

/// Returns an ID that every replica computes alike. Releases must agree too, so it must never
/// change.
fn member_id(config: &Sticky, pool: &Name, member: &Member) -> String {
    let route = member.config.route.as_ref().map(Name::to_string);
    let address = member.upstream.address.to_string();
    if config.method == StickyMethod::Cookie {
        let name = route.unwrap_or(address);
        return keyed_hash(config, &format!("{pool}\n{name}"), ID_BYTES);
    }
    route.unwrap_or_else(|| hex::encode(Md5::digest(address)))
}

/// Hashes `text` with the `secret` of `config`, and returns the first `bytes` in hex.
fn keyed_hash(config: &Sticky, text: &str, bytes: usize) -> String {
    let secret = config.secret.as_ref().map_or(&[][..], |secret| secret.expose());
    let keyed = Sha256::new_with_prefix(Sha256::digest(secret));
    hex::encode(&keyed.chain_update(text).finalize()[..bytes])
}

/// Returns the value of the first template that is not empty.
fn first_value<'s>(templates: &'s [Template], session: &'s Session) -> Option<Cow<'s, [u8]>> {
    templates.iter().map(|template| session.text(template)).find(|value| !value.is_empty())
}

/// 128 bits cannot be guessed, so a client cannot choose an upstream that it was never sent to.
const ID_BYTES: usize = 16;

/// The suffix only has to tell apart the few pools behind one host.
const NAME_SUFFIX_BYTES: usize = 4;
