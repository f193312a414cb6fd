//! Keeps one renewal task for each certificate of the running config.

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    Certificate, HttpChallenges, View,
    challenges::Answers,
    issuer::{Issuer, Settings},
    renewal::Renewal,
    store::Store,
};
use crate::{
    config::{AcmeChallenge, Config, KeyPath, Name, Problem},
    loader::LoadedConfig,
    runtime::{Task, restart_on_panic},
    tls::{CertificateRequest, Identity, ManagedCertificate},
    upstream::Resolver,
};

#[derive(Default)]
pub struct Manager {
    issuers: BTreeMap<Name, Rc<Issuer>>,
    entries: BTreeMap<CertificateRequest, Entry>,
    answers: Arc<Answers>,
    /// Whether the listeners serve, and so could answer a challenge.
    is_started: bool,
}

struct Entry {
    certificate: Arc<Certificate>,
    issuer: Rc<Issuer>,
    task: Option<Task>,
}

impl Manager {
    /// Creates the state directories. Without one, every restart would order new certificates,
    /// and soon reach the authority's rate limits.
    pub fn prepare(config: &Config) -> Result<(), Problem> {
        for (name, issuer) in &config.acme_issuers {
            let Some(store) = Store::of(issuer, config) else { continue };
            store.create().map_err(|error| {
                let path = KeyPath::of("acme").key(name.as_str()).key("state_directory");
                path.problem(format!("{error}; ACME needs a directory in which to keep its keys"))
            })?;
        }
        Ok(())
    }

    /// Gives the TLS contexts of `loaded` their certificates, from memory or from the state
    /// directory. A renewal goes on undisturbed if its settings are the same as before.
    pub fn configure(&mut self, loaded: &LoadedConfig, resolver: &Resolver) {
        let mut old_issuers = std::mem::take(&mut self.issuers);
        for (name, credentials) in &loaded.credentials.acme_issuers {
            let Some(issuer) = loaded.config.acme_issuers.get(name) else { continue };
            let settings = Settings::new(issuer, credentials, &loaded.config);
            let issuer = match old_issuers.remove(name) {
                Some(old) if old.settings == settings => old,
                _ => Rc::new(Issuer::new(settings, resolver.on_demand(), self.answers.clone())),
            };
            self.issuers.insert(name.clone(), issuer);
        }
        let mut old_entries = std::mem::take(&mut self.entries);
        let in_memory: Vec<_> =
            old_entries.values().filter_map(|old| old.certificate.current.to_present()).collect();
        // The state directories are searched only if a certificate is new.
        let earlier = LazyCell::new(|| {
            let stores = self.issuers.values().filter_map(|issuer| issuer.settings.store.as_ref());
            stores
                .flat_map(Store::all_certificates)
                .map(Arc::new)
                .chain(in_memory)
                .collect::<Vec<_>>()
        });
        for (request, slot) in &loaded.credentials.managed {
            let Some(issuer) = self.issuers.get(&request.issuer) else { continue };
            let entry = match old_entries.remove(request) {
                Some(old) if Rc::ptr_eq(&old.issuer, issuer) => old,
                _ => Entry::new(request, issuer, || closest(request, &earlier)),
            };
            slot.store(Some(entry.certificate.current.clone()));
            self.entries.insert(request.clone(), entry);
        }
    }

    /// Begins to order certificates. Call this once the listeners serve.
    pub fn start(&mut self) {
        self.is_started = true;
        self.start_added();
    }

    /// Begins to order the certificates that a reload has added.
    pub fn start_added(&mut self) {
        if !self.is_started {
            return;
        }
        for entry in self.entries.values_mut() {
            let certificate = entry.certificate.clone();
            let issuer = entry.issuer.clone();
            let renew = async move || Renewal::new(certificate.clone(), issuer.clone()).run().await;
            entry.task.get_or_insert_with(|| Task::spawn(restart_on_panic(RESTART_DELAY, renew)));
        }
    }

    pub fn view(&self) -> View {
        let mut issuers: Vec<_> = self.issuers.values().map(|issuer| &issuer.settings).collect();
        issuers.retain(|settings| settings.challenge == AcmeChallenge::Http01);
        let directories = issuers.iter().filter_map(|settings| settings.store.as_ref());
        let challenges = HttpChallenges {
            answers: self.answers.clone(),
            directories: directories.map(Store::challenge_directory).collect(),
        };
        View {
            certificates: self.entries.values().map(|entry| entry.certificate.clone()).collect(),
            http_challenges: (!issuers.is_empty()).then(|| Arc::new(challenges)),
        }
    }
}

impl Entry {
    /// `find_previous` is called if the certificate has not been issued yet.
    fn new(
        request: &CertificateRequest,
        issuer: &Rc<Issuer>,
        find_previous: impl FnOnce() -> Option<Arc<Identity>>,
    ) -> Self {
        let current = ManagedCertificate::default();
        let stored =
            issuer.settings.store.as_ref().and_then(|store| store.load_certificate(request));
        current.identity.store(stored.map(Arc::new));
        if current.identity.load().is_none() {
            current.previous.store(find_previous());
        }
        let certificate = Certificate {
            request: request.clone(),
            current: Arc::new(current),
            progress: Mutex::default(),
        };
        Self { certificate: Arc::new(certificate), issuer: issuer.clone(), task: None }
    }
}

/// Returns the certificate that is valid for the most hosts of `request`. When a config adds a host
/// to a site, the site's other hosts go on with that one until the new one has been issued.
fn closest(request: &CertificateRequest, identities: &[Arc<Identity>]) -> Option<Arc<Identity>> {
    let shared_hosts = |identity: &Arc<Identity>| {
        request.hosts.iter().filter(|host| identity.names.contains(host)).count()
    };
    let useful = identities.iter().filter(|identity| shared_hosts(identity) > 0);
    let now = jiff::Timestamp::now().as_second();
    useful
        .max_by_key(|identity| (identity.expires > now, shared_hosts(identity), identity.expires))
        .cloned()
}

/// The pause after a panic in a renewal. Each new attempt may place an order, which counts against
/// the authority's rate limit.
const RESTART_DELAY: Duration = Duration::from_mins(10);
