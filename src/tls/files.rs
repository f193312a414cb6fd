//! Reads and checks the certificates, keys and other files that TLS settings name.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use x509_parser::asn1_rs::{Enumerated, FromDer, Sequence};

use super::{
    identity::Identity,
    pem::{self, Passphrases, PemError},
    ticket_keys::{Key, Ticketer},
    trust::{ChainEnd, TrustStore},
};
use crate::{
    config::{CertKeyPair, FilePath, KeyPath, Problem},
    sys::aws_lc::Purpose,
};

/// Returns a file's content, or the reason why it cannot be read. Repeated calls for one file must
/// return the same content.
pub type ReadFile<'a> = &'a mut dyn FnMut(&FilePath) -> Result<Arc<[u8]>, String>;

/// Parses each certificate and key once. A method that returns `None` has added the reason to
/// `problems`.
pub struct Files<'a> {
    read_file: ReadFile<'a>,
    identities: HashMap<CertKeyPair, Arc<Identity>>,
    /// These are cached because many pools or sites may share one large CA file.
    trust_stores: HashMap<TrustFiles, Arc<TrustStore>>,
    problems: Vec<Problem>,
}

/// The settings that make a trust store. Each file comes with the key that names it.
#[derive(PartialEq, Eq, Hash)]
pub struct TrustFiles {
    /// Without any of these files, a server is verified against the system's root certificates.
    pub authorities: Vec<(&'static str, Option<FilePath>)>,
    pub revocation_lists: (&'static str, Option<FilePath>),
    pub purpose: Purpose,
    pub chain_end: ChainEnd,
}

impl<'a> Files<'a> {
    pub fn new(read_file: ReadFile<'a>) -> Self {
        Self {
            read_file,
            identities: HashMap::new(),
            trust_stores: HashMap::new(),
            problems: Vec::new(),
        }
    }

    /// Returns when the leaf certificate in each file expires, or else all the problems.
    pub fn finish(self) -> Result<BTreeMap<String, i64>, Vec<Problem>> {
        if !self.problems.is_empty() {
            return Err(self.problems);
        }
        let identities = self.identities.iter();
        Ok(identities.map(|(pair, identity)| (pair.cert.to_string(), identity.expires)).collect())
    }

    pub fn passphrases(&mut self, path: &KeyPath, file: Option<&FilePath>) -> Option<Passphrases> {
        let Some(file) = file else { return Some(Passphrases::default()) };
        // It is an easy mistake to write the passphrase itself here, so no message repeats the path.
        let bytes = (self.read_file)(file).map_err(|error| {
            let cause = error.split_once("cannot read").map_or(" the file", |(_, cause)| cause);
            format!("`passphrase_file`: cannot read{cause}")
        });
        self.record_error(path.key("passphrase_file"), bytes)
            .map(|bytes| Passphrases::parse(&bytes))
    }

    pub fn identity(
        &mut self,
        path: &KeyPath,
        pair: &CertKeyPair,
        passphrases: &Passphrases,
    ) -> Option<Arc<Identity>> {
        if let Some(known) = self.identities.get(pair) {
            return Some(known.clone());
        }
        let chain = self.parse(path.key("cert"), &pair.cert, pem::certificates)?;
        let (key_path, key_file) = match &pair.key {
            Some(key) => (path.key("key"), key),
            // Without `key`, the certificate's file has to hold the key too.
            None => (path.key("cert"), &pair.cert),
        };
        let key = self.parse(key_path.clone(), key_file, |file| pem::key(file, passphrases))?;
        let ocsp = match &pair.ocsp_response {
            Some(file) => Some(self.parse(path.key("ocsp_response"), file, ocsp_response)?),
            None => None,
        };
        let identity = Identity::new(chain, &key, ocsp).map_err(|error| match error {
            PemError::Mismatch => format!("{key_file} {error} in {}", pair.cert),
            PemError::Unsupported => format!("{key_file} {error}"),
            _ => format!("{} {error}", pair.cert),
        });
        let identity = Arc::new(self.record_error(key_path, identity)?);
        self.identities.insert(pair.clone(), identity.clone());
        Some(identity)
    }

    /// Returns the CA certificates in `file`, or an empty list if no file is configured.
    pub fn authorities(
        &mut self,
        path: KeyPath,
        file: Option<&FilePath>,
        purpose: Purpose,
    ) -> Option<Vec<CertificateDer<'static>>> {
        match file {
            Some(file) => self.parse(path, file, |file| pem::authorities(file, purpose)),
            None => Some(Vec::new()),
        }
    }

    pub fn trust_store(&mut self, path: &KeyPath, files: TrustFiles) -> Option<Arc<TrustStore>> {
        if let Some(known) = self.trust_stores.get(&files) {
            return Some(known.clone());
        }
        let mut by_file = Vec::new();
        for (key, file) in &files.authorities {
            by_file.push(self.authorities(path.key(key), file.as_ref(), files.purpose));
        }
        if files.purpose == Purpose::Server
            && files.authorities.iter().all(|(_, file)| file.is_none())
        {
            by_file.push(self.system_roots(path));
        }
        let certificates = by_file.into_iter().collect::<Option<Vec<_>>>()?.concat();
        let mut store = TrustStore::new(&certificates, files.chain_end);
        if let (key, Some(file)) = &files.revocation_lists {
            let add_lists =
                |file: &[u8]| store.with_revocation_lists(&pem::revocation_lists(file)?);
            store = self.parse(path.key(key), file, add_lists)?;
        }
        Some(self.trust_stores.entry(files).or_insert(Arc::new(store)).clone())
    }

    pub fn ticketer(&mut self, path: &KeyPath, files: Option<&[FilePath]>) -> Option<Ticketer> {
        let Some(files) = files else { return Some(Ticketer::Rotating) };
        let parse = |file: &[u8]| {
            Key::from_file(file).ok_or("has fewer than 32 bytes; make it with `openssl rand 80`")
        };
        let keys =
            files.iter().map(|file| self.parse(path.key("session_ticket_keys"), file, parse));
        keys.collect::<Option<_>>().map(Ticketer::Shared)
    }

    /// Reads the key of an ACME external account binding.
    pub fn mac_key(&mut self, path: KeyPath, file: &FilePath) -> Option<Vec<u8>> {
        self.parse(path, file, |file| {
            let text = String::from_utf8_lossy(file);
            let text = text.trim_start_matches('\u{feff}').trim().trim_end_matches('=');
            let key = BASE64_URL_SAFE_NO_PAD.decode(text).ok().filter(|key| !key.is_empty());
            key.ok_or("does not hold a key in base64url")
        })
    }

    /// Hashes `settings` together with the contents of `files`.
    pub fn digest<const N: usize>(
        &mut self,
        settings: &str,
        files: [&Option<FilePath>; N],
    ) -> [u8; 32] {
        let mut hasher = Sha256::new_with_prefix(settings);
        for file in files.into_iter().flatten() {
            if let Ok(bytes) = (self.read_file)(file) {
                hasher.update(Sha256::digest(bytes));
            }
        }
        hasher.finalize().into()
    }

    /// Returns the value, or records the error as a problem with the setting at `path`.
    pub fn record_error<T>(
        &mut self,
        path: KeyPath,
        result: Result<T, impl ToString>,
    ) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.problems.push(path.problem(error.to_string()));
                None
            }
        }
    }

    fn system_roots(&mut self, path: &KeyPath) -> Option<Vec<CertificateDer<'static>>> {
        let roots = rustls_native_certs::load_native_certs().certs;
        if roots.is_empty() {
            let message = "this system has no root certificates; install them, or set `ca`";
            self.problems.push(path.clone().problem(message));
            return None;
        }
        Some(roots)
    }

    /// Reads and parses `file`. The message of an error follows the file's name.
    fn parse<T, E: Display>(
        &mut self,
        path: KeyPath,
        file: &FilePath,
        parse: impl FnOnce(&[u8]) -> Result<T, E>,
    ) -> Option<T> {
        let parsed = (self.read_file)(file)
            .and_then(|bytes| parse(&bytes).map_err(|error| format!("{file} {error}")));
        self.record_error(path, parsed)
    }
}

/// Checks that `file` is an OCSP response whose status is `successful` (RFC 6960, section 4.2.1).
/// Its signature and its dates are for the client to check.
fn ocsp_response(file: &[u8]) -> Result<Vec<u8>, &'static str> {
    let not_ocsp = "is not an OCSP response in DER; write one with `openssl ocsp -respout`";
    let Ok(([], response)) = Sequence::from_der(file) else { return Err(not_ocsp) };
    match Enumerated::from_der(&response.content) {
        Ok((_, Enumerated(0))) => Ok(file.to_vec()),
        Ok(_) => Err("holds an error from the OCSP responder, and no certificate status"),
        Err(_) => Err(not_ocsp),
    }
}
