//! Parses an htpasswd file, which has a line of `user:hash` for each user, and verifies passwords
//! against it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aws_lc_rs::{
    constant_time,
    digest::{Context, SHA1_FOR_LEGACY_USE_ONLY},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use hashlink::LruCache;
use sha_crypt::{PasswordVerifier, ShaCrypt};
use sha2::{Digest, Sha256};

use super::crypt::{des, md5};
use crate::runtime::{BlockingPool, QueueFull, SingleFlight};

/// The users of one htpasswd file. All workers share it.
pub struct Passwords {
    users: HashMap<Vec<u8>, Hash>,
    /// The [`digest`]s of recently accepted credentials. A browser sends the password with every
    /// request, and a good password hash is slow on purpose.
    accepted: Mutex<LruCache<[u8; 32], ()>>,
    /// The verifications that are running now, for any worker, keyed by the same digests.
    hashing: SingleFlight<[u8; 32], bool>,
}

enum Hash {
    Bcrypt(String),
    ShaCrypt(String),
    /// MD5-crypt, or Apache's variant of it (`$apr1$`).
    Md5Crypt(String),
    DesCrypt(String),
    /// `{SHA}` or `{SSHA}`: the digest, followed by the salt if there is one.
    Sha1(Vec<u8>),
    Plain(Vec<u8>),
    /// A hash that begins with `!` or `*`, which no password matches.
    Locked,
}

#[derive(Debug, thiserror::Error)]
pub enum HtpasswdError {
    #[error("the file is UTF-16 or UTF-32; save it as UTF-8")]
    Encoding,
    #[error("line {0} is not `user:hash`; fix it, or comment it out with `#`")]
    Line(usize),
    #[error(
        "line {0} has an incomplete hash, or one of an unknown kind; \
         make one with `htpasswd -B` or `openssl passwd -6`"
    )]
    Hash(usize),
}

/// A file without users.
impl Default for Passwords {
    fn default() -> Self {
        Self {
            users: HashMap::new(),
            accepted: Mutex::new(LruCache::new(CACHE_CAPACITY)),
            hashing: SingleFlight::new(),
        }
    }
}

impl Passwords {
    /// Parses the contents of a file. If a user is listed twice, the first line counts.
    pub fn parse(bytes: &[u8]) -> Result<Self, HtpasswdError> {
        if bytes.contains(&0) {
            return Err(HtpasswdError::Encoding);
        }
        let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
        let mut users = HashMap::new();
        for (line, number) in bytes.split(|&byte| byte == line_end).zip(1..) {
            // Concatenated files may have a byte order mark at the start of any line.
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
            if matches!(line, [] | [b'#', ..]) {
                continue;
            }
            // A comment may follow after another colon.
            let mut fields = line.split(|&byte| byte == b':').map(<[u8]>::trim_ascii);
            let (Some(user), Some(hash)) = (fields.next(), fields.next()) else {
                return Err(HtpasswdError::Line(number));
            };
            let hash = Hash::parse(hash).ok_or(HtpasswdError::Hash(number))?;
            users.entry(user.to_vec()).or_insert(hash);
        }
        Ok(Self { users, ..Self::default() })
    }

    /// Returns whether the credentials are valid, without blocking the worker. The hash is computed
    /// on another thread, once for all concurrent requests with the same credentials. Fails if too
    /// many hashes are waiting.
    pub async fn check(
        self: &Arc<Self>,
        user: Vec<u8>,
        password: Vec<u8>,
    ) -> Result<bool, QueueFull> {
        if self.is_cached(&user, &password) {
            return Ok(true);
        }
        let key = digest(&user, &password);
        let passwords = self.clone();
        // A request that was cancelled may have finished the hash while this one waited for the
        // thread.
        let verify =
            move || passwords.is_cached(&user, &password) || passwords.verify(&user, &password);
        self.hashing.run(key, BlockingPool::Hashing.run(verify)).await
    }

    pub fn has_user(&self, user: &[u8]) -> bool {
        self.users.contains_key(user)
    }

    /// Returns whether [`Self::verify`] has recently accepted these credentials.
    pub fn is_cached(&self, user: &[u8], password: &[u8]) -> bool {
        self.accepted().get(&digest(user, password)).is_some()
    }

    /// Returns whether the credentials are valid, and caches them if so. This blocks while it
    /// hashes.
    pub fn verify(&self, user: &[u8], password: &[u8]) -> bool {
        if password.len() > MAX_PASSWORD_LENGTH || password.contains(&0) {
            return false;
        }
        // For an unknown user, another user's hash is computed and the result is discarded, so that
        // the response time does not reveal which users exist.
        let own_hash = self.users.get(user);
        let hash = own_hash.or(self.users.values().next());
        let is_match = hash.is_some_and(|hash| hash.matches(password));
        let is_accepted = is_match && own_hash.is_some();
        if is_accepted {
            self.accepted().insert(digest(user, password), ());
        }
        is_accepted
    }

    fn accepted(&self) -> MutexGuard<'_, LruCache<[u8; 32], ()>> {
        self.accepted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Hash {
    /// Returns `None` if `text` is not a complete hash of a known kind.
    fn parse(text: &[u8]) -> Option<Self> {
        if let Some(password) = text.strip_prefix(b"{PLAIN}") {
            return Some(Self::Plain(password.to_vec()));
        }
        if let Some(encoded) = text.strip_prefix(b"{SHA}").or(text.strip_prefix(b"{SSHA}")) {
            let bytes = BASE64_STANDARD.decode(encoded).ok()?;
            return (bytes.len() >= SHA1_LENGTH).then_some(Self::Sha1(bytes));
        }
        let text = str::from_utf8(text).ok().filter(|text| text.is_ascii())?;
        if text.starts_with(['!', '*']) {
            return Some(Self::Locked);
        }
        // Each kind has a fixed number of characters after its last `$`. A truncated hash is
        // refused here, because it would otherwise lock its user out silently.
        let (kind, length): (fn(String) -> Self, _) = match text.split('$').nth(1) {
            None => (Self::DesCrypt, 13),
            Some("1" | "apr1") => (Self::Md5Crypt, 22),
            Some("2a" | "2b" | "2y") => (Self::Bcrypt, 53),
            Some("5") => (Self::ShaCrypt, 43),
            Some("6") => (Self::ShaCrypt, 86),
            Some(_) => return None,
        };
        let last_field = text.rsplit('$').next()?;
        let is_complete = last_field.len() == length
            && last_field.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./".contains(&byte));
        is_complete.then(|| kind(text.to_owned()))
    }

    fn matches(&self, password: &[u8]) -> bool {
        match self {
            Self::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
            Self::ShaCrypt(hash) => {
                ShaCrypt::default().verify_password(password, hash.as_str()).is_ok()
            }
            Self::Md5Crypt(hash) => {
                md5::hash_like(hash, password).is_some_and(|own| are_equal(own, hash))
            }
            Self::DesCrypt(hash) => {
                des::hash_like(hash, password).is_some_and(|own| are_equal(own, hash))
            }
            Self::Sha1(bytes) => {
                let (digest, salt) = bytes.split_at(SHA1_LENGTH);
                let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hasher.update(password);
                hasher.update(salt);
                are_equal(hasher.finish(), digest)
            }
            // Digests are compared, so that the time does not reveal the length either.
            Self::Plain(stored) => are_equal(Sha256::digest(stored), Sha256::digest(password)),
            Self::Locked => false,
        }
    }
}

/// Compares two hashes in a time that does not depend on where they differ.
fn are_equal(a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> bool {
    constant_time::verify_slices_are_equal(a.as_ref(), b.as_ref()).is_ok()
}

/// Returns the cache key for a user and a password, so that the cache holds no password in clear.
fn digest(user: &[u8], password: &[u8]) -> [u8; 32] {
    Sha256::new_with_prefix(user).chain_update(b":").chain_update(password).finalize().into()
}

/// The credentials that are cached for each file. With more active users than this, some requests
/// pay for the hash again.
const CACHE_CAPACITY: usize = 1024;

/// Longer passwords are refused unhashed, because SHA-crypt's time grows with the square of the
/// length.
const MAX_PASSWORD_LENGTH: usize = 512;

const SHA1_LENGTH: usize = 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_user_is_read_whatever_the_line_endings_and_byte_order_marks() {
        let plain = "ann:{PLAIN}a\n# note\nzoé:{PLAIN}café\n";
        for (from, to) in [
            ("\n", "\r\n"),
            ("\n", "\r"),
            ("\n", " \t\n\n"),
            ("ann", "\u{feff}ann"),
            ("zo", "\u{feff}zo"),
        ] {
            let passwords = Passwords::parse(plain.replace(from, to).as_bytes()).unwrap();
            assert!(passwords.verify(b"ann", b"a"), "{to:?}");
            assert!(passwords.verify("zoé".as_bytes(), "café".as_bytes()), "{to:?}");
        }
    }
}
