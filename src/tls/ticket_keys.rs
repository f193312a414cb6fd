//! The keys that encrypt session tickets, and their rotation.
//!
//! rustls has a ticketer of its own, but that never reveals its keys. These keys can be handed to
//! the new process of an upgrade, so that clients resume their sessions there.
//!
//! A ticket is the key's name, a random nonce, and the session sealed with AES-256-GCM-SIV
//! (RFC 8452). That cipher stays safe when many tickets share a key and their nonces are random.

use std::{
    fmt,
    sync::{PoisonError, RwLock},
};

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::{pki_types::UnixTime, server::ProducesTickets};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

/// Encrypts and decrypts tickets.
#[derive(Debug)]
pub enum Ticketer {
    /// It uses the random keys of the whole process.
    Rotating,
    /// It uses the keys from `session_ticket_keys`. The first encrypts, and all of them decrypt.
    Shared(Vec<Key>),
}

/// The key for new tickets, and the one before it. The fields are part of the handover format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TicketKeys {
    current: Key,
    previous: Option<Key>,
    /// When `current` stops encrypting, as a Unix time in seconds.
    rotates_at: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Key {
    name: [u8; NAME_LENGTH],
    secret: [u8; SECRET_LENGTH],
}

impl TicketKeys {
    /// Returns the keys of this process, or `None` if it has never used a ticket.
    pub fn in_use() -> Option<Self> {
        *KEYS.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes these the keys of this process.
    pub fn install(self) {
        *KEYS.write().unwrap_or_else(PoisonError::into_inner) = Some(self);
    }

    /// Returns the keys of this process, and rotates them first if that is due.
    fn current() -> Option<Self> {
        let now = UnixTime::now().as_secs();
        if let Some(keys) = Self::in_use()
            && now < keys.rotates_at
        {
            return Some(keys);
        }
        let mut keys = KEYS.write().unwrap_or_else(PoisonError::into_inner);
        *keys = Self::rotated(*keys, now);
        *keys
    }

    /// Returns the keys to use at `now`. Returns `None` if no random key can be had.
    fn rotated(old: Option<Self>, now: u64) -> Option<Self> {
        let Some(old) = old.filter(|old| now < old.rotates_at.saturating_add(ROTATION.into()))
        else {
            let rotates_at = now + u64::from(ROTATION);
            return Some(Self { current: Key::generate()?, previous: None, rotates_at });
        };
        if now < old.rotates_at {
            return Some(old);
        }
        let rotates_at = old.rotates_at + u64::from(ROTATION);
        Some(Self { current: Key::generate()?, previous: Some(old.current), rotates_at })
    }

    fn seal(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.current.seal(session)
    }

    fn open(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.current.open(ticket).or_else(|| self.previous?.open(ticket))
    }
}

impl ProducesTickets for Ticketer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        match self {
            Self::Rotating => 2 * ROTATION,
            Self::Shared(_) => MAX_TICKET_LIFETIME,
        }
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Rotating => TicketKeys::current()?.seal(session),
            Self::Shared(keys) => keys.first()?.seal(session),
        }
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Rotating => TicketKeys::current()?.open(ticket),
            Self::Shared(keys) => keys.iter().find_map(|key| key.open(ticket)),
        }
    }
}

impl Key {
    /// Derives a key from the random bytes in a file. Returns `None` if there are too few.
    pub fn from_file(file: &[u8]) -> Option<Self> {
        if file.len() < SECRET_LENGTH {
            return None;
        }
        let hash = Sha512::digest(file);
        let (&name, rest) = hash.split_first_chunk()?;
        Some(Self { name, secret: *rest.first_chunk()? })
    }

    fn seal(&self, session: &[u8]) -> Option<Vec<u8>> {
        let nonce = random()?;
        let mut sealed = session.to_vec();
        let unique = Nonce::assume_unique_for_key(nonce);
        self.cipher()?.seal_in_place_append_tag(unique, Aad::from(self.name), &mut sealed).ok()?;
        Some([&self.name[..], &nonce, &sealed].concat())
    }

    fn open(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let (&nonce, sealed) = ticket.strip_prefix(&self.name)?.split_first_chunk::<NONCE_LEN>()?;
        let mut session = sealed.to_vec();
        let nonce = Nonce::assume_unique_for_key(nonce);
        let length =
            self.cipher()?.open_in_place(nonce, Aad::from(self.name), &mut session).ok()?.len();
        session.truncate(length);
        Some(session)
    }

    fn generate() -> Option<Self> {
        Some(Self { name: random()?, secret: random()? })
    }

    fn cipher(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&AES_256_GCM_SIV, &self.secret).ok().map(LessSafeKey::new)
    }
}

/// This leaves out the secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("name", &self.name).finish_non_exhaustive()
    }
}

fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).ok()?;
    Some(bytes)
}

static KEYS: RwLock<Option<TicketKeys>> = RwLock::new(None);

/// How many seconds a key encrypts for. It then only decrypts, for the same time again. A stolen
/// key exposes the TLS 1.2 sessions of that time, and a shorter time would cause more full
/// handshakes.
const ROTATION: u32 = 6 * 60 * 60;

/// The longest lifetime that a ticket may announce, in seconds (RFC 8446, section 4.6.1).
const MAX_TICKET_LIFETIME: u32 = 7 * 24 * 60 * 60;

const SECRET_LENGTH: usize = 32;

/// The length of a key's name, as RFC 5077 recommends it.
const NAME_LENGTH: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600;

    #[test]
    fn a_key_decrypts_for_twelve_hours_however_often_the_keys_are_used() {
        let first = TicketKeys::rotated(None, 0).unwrap();
        let ticket = first.seal(b"session").unwrap();
        for (hours, is_valid) in
            [(&[5][..], true), (&[6, 11], true), (&[11], true), (&[11, 12], false), (&[12], false)]
        {
            let rotate = |keys, hour: &u64| TicketKeys::rotated(Some(keys), hour * HOUR).unwrap();
            let keys = hours.iter().fold(first, rotate);
            assert_eq!(keys.open(&ticket), is_valid.then(|| b"session".to_vec()), "{hours:?}");
        }
    }

    #[test]
    fn a_ticket_that_is_changed_or_cut_short_is_refused() {
        let keys = TicketKeys::rotated(None, 0).unwrap();
        let ticket = keys.seal(b"session").unwrap();
        assert_ne!(keys.seal(b"session").unwrap(), ticket);
        for index in 0..ticket.len() {
            let mut changed = ticket.clone();
            changed[index] ^= 1;
            assert_eq!(keys.open(&changed), None);
            assert_eq!(keys.open(&ticket[..index]), None);
        }
    }
}
