//! The answers to HTTP-01 challenges (RFC 8555, section 8.3), as workers look them up.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use crate::runtime::BlockingPool;

/// The key authorization for each token of this process's open orders.
pub type Answers = Mutex<HashMap<Token, String>>;

pub struct HttpChallenges {
    pub(super) answers: Arc<Answers>,
    /// Where the processes that share a state directory keep their answers. The authority's request
    /// may reach any of them.
    pub(super) directories: Vec<PathBuf>,
}

/// The token of a challenge. It is in base64url, and so is safe as the name of a file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Token(String);

impl HttpChallenges {
    /// Returns the token if `path` is that of a challenge.
    pub fn token_in(path: &[u8]) -> Option<Token> {
        Token::parse(str::from_utf8(path.strip_prefix(b"/.well-known/acme-challenge/")?).ok()?)
    }

    /// Returns the key authorization for `token`, or `None` if the challenge is not one of ours.
    pub async fn answer(&self, token: &Token) -> Option<String> {
        let own = self.answers.lock().unwrap_or_else(PoisonError::into_inner).get(token).cloned();
        if own.is_some() || self.directories.is_empty() {
            return own;
        }
        let files: Vec<_> =
            self.directories.iter().map(|directory| directory.join(token.as_str())).collect();
        let read = move || files.iter().find_map(|file| fs::read_to_string(file).ok());
        BlockingPool::Disk.run(read).await.ok()?
    }
}

impl Token {
    pub fn parse(text: &str) -> Option<Self> {
        let is_base64url =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        (is_base64url && (1..=MAX_TOKEN_LENGTH).contains(&text.len()))
            .then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Authorities use 43 characters. This leaves room, and still fits in the name of a file.
const MAX_TOKEN_LENGTH: usize = 200;
