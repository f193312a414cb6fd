//! The tokens that validate a client's address (RFC 9000, section 8.1). One comes in a Retry
//! packet, or on an earlier connection.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwap;
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};
use quinn_proto::{
    TokenLog, TokenReuseError, ValidationTokenConfig,
    crypto::{AeadKey, HandshakeTokenKey},
};
use serde::{Deserialize, Serialize};

/// What tokens are sealed with. All workers share it, and an upgrade passes it on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

/// Seals and opens tokens with the secret that is in use.
pub struct TokenKey;

/// The tokens from earlier connections that have been used. Each is accepted once, so a captured
/// token cannot be replayed.
#[derive(Default)]
struct UsedTokens(Mutex<Used>);

#[derive(Default)]
struct Used {
    nonces: HashSet<u128>,
    /// When `nonces` was last emptied. An older token may have been in it.
    cleared: Option<SystemTime>,
}

impl Secret {
    pub fn in_use() -> Self {
        **SECRET.load()
    }

    pub fn install(self) {
        SECRET.store(Arc::new(self));
    }
}

impl HandshakeTokenKey for TokenKey {
    fn aead_from_hkdf(&self, random_bytes: &[u8]) -> Box<dyn AeadKey> {
        Prk::new_less_safe(HKDF_SHA256, &Secret::in_use().0).aead_from_hkdf(random_bytes)
    }
}

/// Returns the settings that give each client one token for its next connection.
pub fn for_next_connection() -> ValidationTokenConfig {
    static USED: LazyLock<Arc<UsedTokens>> = LazyLock::new(Arc::default);
    let mut config = ValidationTokenConfig::default();
    config.sent(1).lifetime(LIFETIME).log(USED.clone());
    config
}

impl TokenLog for UsedTokens {
    fn check_and_insert(
        &self,
        nonce: u128,
        issued: SystemTime,
        _lifetime: Duration,
    ) -> Result<(), TokenReuseError> {
        let mut used = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if used.nonces.len() >= MAX_USED_TOKENS {
            used.nonces.clear();
            used.cleared = Some(SystemTime::now());
        }
        let is_fresh = used.cleared < Some(issued) && used.nonces.insert(nonce);
        if is_fresh { Ok(()) } else { Err(TokenReuseError) }
    }
}

static SECRET: LazyLock<ArcSwap<Secret>> =
    LazyLock::new(|| ArcSwap::from_pointee(Secret(rand::random())));

/// An address may pass to someone else, so a token expires after this long.
const LIFETIME: Duration = Duration::from_hours(1);

/// This many take about 2 MiB. A refused token only costs its client a round trip.
const MAX_USED_TOKENS: usize = 100_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_accepted_once_even_if_the_table_has_filled_up_since() {
        let used = UsedTokens::default();
        let issued = SystemTime::now() - Duration::from_secs(1);
        let accepts = |nonce, issued| used.check_and_insert(nonce, issued, LIFETIME).is_ok();
        assert!(accepts(0, issued) && !accepts(0, issued));
        assert!((1..MAX_USED_TOKENS as u128).all(|nonce| accepts(nonce, issued)));
        assert!(!accepts(0, issued));
        assert!(accepts(u128::MAX, issued + LIFETIME));
    }
}
