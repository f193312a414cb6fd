//! The state directory: the account, the certificates with their keys, and the failed orders.
//!
//! ```text
//! v1/AUTHORITY-HASH/account.json
//!                   certificates/HOST-HASH.pem           the key, and then the chain
//!                   certificates/HOST-HASH.failure.json
//!                   challenges/TOKEN
//! ```
//!
//! Every file is replaced by a rename, so a kill at any moment leaves the old or the new content.
//! Only its owner can read it. A later layout gets a directory beside `v1`, and migrates from it.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use http::Uri;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::{
    config::{AcmeIssuer, Config, Name},
    runtime::run_blocking,
    tls::{CertificateRequest, Identity},
};

/// The files of one account.
#[derive(Clone, PartialEq)]
pub struct Store {
    directory: PathBuf,
    profile: Option<Name>,
}

/// Keeps other processes from changing a file, until it is dropped or this process ends.
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

impl Store {
    /// Returns `None` if the issuer has no state directory.
    pub fn of(issuer: &AcmeIssuer, config: &Config) -> Option<Self> {
        let url = issuer.directory();
        let authority = url.parse::<Uri>().ok()?;
        let account = issuer.external_account_id.as_deref().unwrap_or_default();
        let name = file_name(authority.host()?, &format!("{url}\n{account}"));
        let directory = issuer.state_directory(config)?.join("v1").join(name);
        Some(Self { directory, profile: issuer.profile.clone() })
    }

    /// Creates the directories, and checks that they can be written.
    pub fn create(&self) -> io::Result<()> {
        for directory in [self.directory.join("certificates"), self.challenge_directory()] {
            let create = || {
                DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
                Ok(accessat(CWD, &directory, Access::WRITE_OK, AtFlags::EACCESS)?)
            };
            create().map_err(|error| describe("write to", &directory, &error))?;
        }
        Ok(())
    }

    pub fn account_file(&self) -> PathBuf {
        self.directory.join("account.json")
    }

    pub fn certificate_file(&self, request: &CertificateRequest) -> PathBuf {
        let CertificateRequest { hosts, key_type, .. } = request;
        let profile = self.profile.as_ref().map_or("", Name::as_str);
        let identity = format!("{}\n{key_type}\n{profile}", hosts.join(","));
        let name = file_name(hosts.first().map_or("", String::as_str), &identity);
        self.directory.join("certificates").join(name + ".pem")
    }

    pub fn failure_file(&self, request: &CertificateRequest) -> PathBuf {
        self.certificate_file(request).with_extension("failure.json")
    }

    pub fn challenge_directory(&self) -> PathBuf {
        self.directory.join("challenges")
    }

    /// Removes the answers that a killed process has left behind, including half-written ones.
    pub fn remove_abandoned_challenges(&self) {
        for file in fs::read_dir(self.challenge_directory()).into_iter().flatten().flatten() {
            let modified = file.metadata().and_then(|status| status.modified());
            let age = modified.ok().and_then(|time| time.elapsed().ok());
            if age > Some(CHALLENGE_ABANDONED_AFTER) {
                // Another process may have been faster, and any other failure is tried again.
                let _ = fs::remove_file(file.path());
            }
        }
    }

    pub fn load_certificate(&self, request: &CertificateRequest) -> Option<Identity> {
        load_certificate(&self.certificate_file(request))
    }

    /// Returns every stored certificate, including those that earlier configs have asked for.
    pub fn all_certificates(&self) -> Vec<Identity> {
        let entries =
            fs::read_dir(self.directory.join("certificates")).into_iter().flatten().flatten();
        let files = entries
            .map(|entry| entry.path())
            .filter(|file| file.extension() == Some("pem".as_ref()));
        files.filter_map(|file| load_certificate(&file)).collect()
    }
}

/// A file that cannot be used is logged, and the next order replaces it.
fn load_certificate(file: &Path) -> Option<Identity> {
    let content = read(file).inspect_err(|error| tracing::warn!("{error}")).ok()??;
    Identity::from_pem(&content, &content)
        .inspect_err(|error| tracing::warn!("{} {error}", file.display()))
        .ok()
}

/// Returns the content of a JSON file, or `None` if it is missing. A damaged file is set aside, and
/// then counts as missing.
pub fn read_json<T: DeserializeOwned>(file: &Path) -> io::Result<Option<T>> {
    let Some(content) = read(file)? else { return Ok(None) };
    // serde's message is not logged, because it could quote a key.
    let parsed = serde_json::from_slice(&content).ok();
    if parsed.is_none() {
        tracing::warn!("{} is cut short or damaged", file.display());
        set_aside(file)?;
    }
    Ok(parsed)
}

/// Renames a file that is no longer used. It may hold a key that someone wants to recover.
pub fn set_aside(file: &Path) -> io::Result<()> {
    let kept = file.with_added_extension(format!("{}.old", jiff::Timestamp::now().as_second()));
    tracing::warn!("keeping {} as {}", file.display(), kept.display());
    fs::rename(file, kept).map_err(|error| describe("rename", file, &error))
}

/// Replaces `file` atomically and durably. No other process may write it at the same time.
pub async fn write(file: PathBuf, content: Vec<u8>) -> io::Result<()> {
    let replace = move || {
        let temporary = file.with_added_extension("tmp");
        let replace = || {
            let mut written = private().truncate(true).open(&temporary)?;
            written.write_all(&content)?;
            written.sync_all()?;
            fs::rename(&temporary, &file)?;
            File::open(file.parent().unwrap_or(&file))?.sync_all()
        };
        replace().map_err(|error| describe("write", &file, &error))
    };
    run_blocking(replace).await.unwrap_or(Err(io::ErrorKind::Other.into()))
}

/// Waits until no other process or task has the lock for `file`, and takes it.
pub async fn lock(file: &Path) -> io::Result<Lock> {
    let path = file.with_extension("lock");
    let failed = |error: io::Error| describe("lock", &path, &error);
    let lock = private().open(&path).map_err(failed)?;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(Lock(lock)),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
    }
}

fn read(file: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(file) {
        Ok(content) => Ok(Some(content)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(describe("read", file, &error)),
    }
}

fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

/// Returns a name that begins with `host`, for people, and that is unique to `identity`.
fn file_name(host: &str, identity: &str) -> String {
    let is_safe = |character: &char| character.is_ascii_alphanumeric() || ".-".contains(*character);
    let host: String = host.chars().filter(is_safe).take(MAX_HOST_IN_FILE_NAME).collect();
    format!("{host}-{}", hex::encode(&Sha256::digest(identity)[..8]))
}

fn describe(verb: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
}

/// A host may be longer than the 255 bytes of a file's name allow, once the hash is added.
const MAX_HOST_IN_FILE_NAME: usize = 128;

/// An order takes seconds, so a shorter interval would gain nothing.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A challenge is validated within minutes. A file that is younger than this may belong to an open
/// order of another process, whose clock may also differ from ours.
const CHALLENGE_ABANDONED_AFTER: Duration = Duration::from_hours(1);
