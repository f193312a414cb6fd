//! Reads the certificates whose paths have variables, during a handshake.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use hashlink::LruCache;
use sha2::{Digest, Sha256};

use super::{identity::Identity, pem::Passphrases};
use crate::config::DynamicCert;

/// The `dynamic_certificates` of one TLS context.
pub struct DynamicCertificates {
    pub templates: Vec<DynamicCert>,
    passphrases: Passphrases,
    /// The files are read for every handshake, so that a change applies at once. This saves
    /// parsing and decrypting them again. The key is the hash of their contents.
    parsed: Mutex<LruCache<[u8; 32], Arc<Identity>>>,
}

/// The paths of a certificate and its key, with their variables filled in.
pub struct CertificatePaths {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl DynamicCertificates {
    pub fn new(templates: Vec<DynamicCert>, passphrases: Passphrases) -> Self {
        Self { templates, passphrases, parsed: LruCache::new(MAX_PARSED).into() }
    }

    /// Blocks while it reads the files.
    pub fn load(&self, paths: &CertificatePaths) -> io::Result<Arc<Identity>> {
        let cert = read(&paths.cert)?;
        let key = read(&paths.key)?;
        let hash =
            Sha256::new_with_prefix(Sha256::digest(&cert)).chain_update(&key).finalize().into();
        let parsed = || self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = parsed().get(&hash) {
            return Ok(known.clone());
        }
        let identity = Identity::from_files(&cert, &key, &self.passphrases).map_err(|error| {
            io::Error::other(format!("{} or {} {error}", paths.cert.display(), paths.key.display()))
        })?;
        let identity = Arc::new(identity);
        parsed().insert(hash, identity.clone());
        Ok(identity)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let read_regular_file = || {
        // Opening a named pipe would hold the thread for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_SIZE).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read_regular_file().map_err(|error: io::Error| {
        io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
    })
}

/// The number of parsed certificates that a context keeps. Each takes a few KiB.
const MAX_PARSED: usize = 1000;

/// A handshake message, and therefore a chain, is at most 64 KiB in rustls. This leaves room for
/// base64 and for the text that OpenSSL can print around it.
const MAX_FILE_SIZE: u64 = 256 << 10;
