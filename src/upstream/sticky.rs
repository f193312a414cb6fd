//! Cookies that name an upstream to every replica that knows the secret, and to nobody else.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

use super::Member;
use crate::config::{self, Endpoint, Name};

pub struct Sticky {
    pub cookie: String,
    attributes: String,
    by_token: HashMap<Vec<u8>, usize>,
    tokens: HashMap<Endpoint, String>,
}

impl Sticky {
    pub(super) fn new(config: &config::Sticky, pool: &Name, members: &[Member]) -> Self {
        let token = |text: String, bytes: usize| {
            let keyed = Sha256::new_with_prefix(Sha256::digest(config.secret.expose()));
            hex::encode(&keyed.chain_update(text).finalize()[..bytes])
        };
        let tokens =
            members.iter().map(|member| token(format!("{pool}\n{}", member.upstream.address), 16));
        let tokens: Vec<_> = tokens.collect();
        let max_age = config.max_age.map(|age| format!("; Max-Age={}", age.get().as_secs().max(1)));
        Self {
            // Pools behind one host must not overwrite each other's cookies.
            cookie: config.cookie.as_ref().map_or_else(
                || format!("ek_{}", token(pool.to_string(), 4)),
                |name| name.as_str().to_owned(),
            ),
            attributes: format!("; Path=/; HttpOnly; SameSite=Lax{}", max_age.unwrap_or_default()),
            by_token: tokens.iter().map(|token| token.clone().into_bytes()).zip(0..).collect(),
            tokens: members
                .iter()
                .map(|member| member.upstream.address.clone())
                .zip(tokens)
                .collect(),
        }
    }

    /// The place of the member that a cookie's value names.
    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        self.by_token.get(value).copied()
    }

    /// The cookie's value for `member`.
    pub fn value(&self, member: &Member) -> &str {
        self.tokens.get(&member.upstream.address).map_or("", String::as_str)
    }

    /// For `Set-Cookie`, short of the `Secure` that an encrypted connection adds.
    pub fn header(&self, member: &Member) -> String {
        format!("{}={}{}", self.cookie, self.value(member), self.attributes)
    }
}
