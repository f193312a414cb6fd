//! All the certificates and keys that a config names, checked and ready for handshakes.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use rustls::client::danger::ServerCertVerifier;
use sha2::{Digest, Sha256};

use super::{
    Connector, Terminator,
    pem::{self, Identity, PemError},
    verify::{Trusting, Unverified},
};
use crate::config::{self, Config, FilePath, KeyPath, ListenerTls, Pair, Problem, UpstreamTls};

#[derive(Clone, Default)]
pub struct Credentials {
    /// By the listener's place in the config.
    terminators: HashMap<usize, Terminator>,
    connectors: HashMap<UpstreamTls, Connector>,
    /// When the certificate in each file runs out, in seconds since 1970.
    pub expiries: BTreeMap<String, i64>,
}

/// Gives a file's content, the same each time, or the reason why it cannot.
pub type Files<'a> = &'a mut dyn FnMut(&FilePath) -> Result<Arc<[u8]>, String>;

impl Credentials {
    /// Blocks while it reads.
    pub fn load(config: &Config, files: Files<'_>) -> Result<Self, Vec<Problem>> {
        let mut loader = Loader {
            files,
            identities: HashMap::new(),
            system_roots: OnceCell::new(),
            problems: Vec::new(),
        };
        let mut credentials = Self::default();
        for (index, listener) in config.listeners.iter().enumerate() {
            let path = KeyPath::of("listener").index(index).key("tls");
            let terminator =
                listener.tls.as_ref().and_then(|tls| loader.terminator(&path, listener, tls));
            credentials.terminators.extend(terminator.map(|terminator| (index, terminator)));
        }
        for (name, pool) in &config.pools {
            let path = KeyPath::of("pool").key(name.as_str());
            let for_checks = pool.check_tls().filter(|tls| Some(tls) != pool.tls().as_ref());
            for (path, tls) in
                [(path.key("tls"), pool.tls()), (path.key("health").key("tls"), for_checks)]
            {
                if let Some(tls) = tls.filter(|tls| !credentials.connectors.contains_key(tls))
                    && let Some(connector) = loader.connector(&path, &tls)
                {
                    credentials.connectors.insert(tls, connector);
                }
            }
        }
        let expiries = loader
            .identities
            .iter()
            .map(|(pair, identity)| (pair.cert.to_string(), identity.expires));
        credentials.expiries = expiries.collect();
        if loader.problems.is_empty() { Ok(credentials) } else { Err(loader.problems) }
    }

    pub fn terminator(&self, listener: usize) -> Option<Terminator> {
        self.terminators.get(&listener).cloned()
    }

    pub fn connector(&self, tls: &UpstreamTls) -> Option<Connector> {
        self.connectors.get(tls).cloned()
    }
}

/// Each method that gives `None` has noted why.
struct Loader<'a> {
    files: Files<'a>,
    identities: HashMap<Pair, Arc<Identity>>,
    system_roots: OnceCell<Option<Arc<Trusting>>>,
    problems: Vec<Problem>,
}

impl Loader<'_> {
    fn terminator(
        &mut self,
        path: &KeyPath,
        listener: &config::Listener,
        tls: &ListenerTls,
    ) -> Option<Terminator> {
        let identities: Vec<_> =
            tls.pairs(path).iter().map(|(path, pair)| self.identity(path, pair)).collect();
        let roots = match &tls.client_ca {
            Some(file) => Some(self.parse(path.key("client_ca"), file, pem::roots)?),
            None => None,
        };
        let scope = self.digest(
            &format!("{} {:?} {:?}", listener.listen, tls.client_auth, tls.client_depth),
            [&tls.client_ca],
        );
        let built = Terminator::new(
            (listener, tls),
            identities.into_iter().collect::<Option<_>>()?,
            roots,
            scope,
        );
        self.note(path.clone(), built)
    }

    fn connector(&mut self, path: &KeyPath, tls: &UpstreamTls) -> Option<Connector> {
        let identity = tls.pair().map(|pair| self.identity(path, &pair));
        let trusting =
            |file: &[u8]| Trusting::new(pem::certificates(file)?).ok_or(PemError::Damaged);
        let verifier: Arc<dyn ServerCertVerifier> = match &tls.ca {
            _ if !tls.verify => Arc::new(Unverified),
            Some(file) => Arc::new(self.parse(path.key("ca"), file, trusting)?),
            None => self.system_roots(path)?,
        };
        let identity = match identity {
            Some(loaded) => Some(loaded?),
            None => None,
        };
        let digest = self.digest(&format!("{tls:?}"), [&tls.ca, &tls.cert]);
        self.note(path.clone(), Connector::new(verifier, identity.as_deref(), tls, digest))
    }

    fn identity(&mut self, path: &KeyPath, pair: &Pair) -> Option<Arc<Identity>> {
        if let Some(known) = self.identities.get(pair) {
            return Some(known.clone());
        }
        let chain = self.parse(path.key("cert"), &pair.cert, pem::certificates)?;
        let (key_path, key_file) =
            pair.key.as_ref().map_or((path.key("cert"), &pair.cert), |key| (path.key("key"), key));
        let key = self.parse(key_path.clone(), key_file, pem::key)?;
        let identity = Identity::new(chain, key).map_err(|error| match error {
            PemError::Mismatch => format!("{key_file} {error} in {}", pair.cert),
            _ => format!("{} {error}", pair.cert),
        });
        let identity = Arc::new(self.note(key_path, identity)?);
        self.identities.insert(pair.clone(), identity.clone());
        Some(identity)
    }

    fn system_roots(&mut self, path: &KeyPath) -> Option<Arc<Trusting>> {
        let load = || Trusting::new(rustls_native_certs::load_native_certs().certs).map(Arc::new);
        let roots = self.system_roots.get_or_init(load).clone();
        self.note(
            path.clone(),
            roots.ok_or("this system has no root certificates; install them, or give `tls.ca`"),
        )
    }

    fn parse<T>(
        &mut self,
        path: KeyPath,
        file: &FilePath,
        parse: fn(&[u8]) -> Result<T, PemError>,
    ) -> Option<T> {
        let parsed = (self.files)(file)
            .and_then(|bytes| parse(&bytes).map_err(|error| format!("{file} {error}")));
        self.note(path, parsed)
    }

    fn digest<const N: usize>(
        &mut self,
        settings: &str,
        files: [&Option<FilePath>; N],
    ) -> [u8; 32] {
        let contents = files.into_iter().flatten().filter_map(|file| (self.files)(file).ok());
        contents
            .fold(Sha256::new_with_prefix(settings), |all, bytes| {
                all.chain_update(Sha256::digest(bytes))
            })
            .finalize()
            .into()
    }

    fn note<T>(&mut self, path: KeyPath, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.problems.push(path.problem(error.to_string()))).ok()
    }
}
