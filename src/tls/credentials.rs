//! Builds the TLS contexts of all listeners, pools and ACME issuers in a config.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use rustls::pki_types::UnixTime;

use super::{
    CertificateSupplier, Connector, Terminator,
    certificates::CertificateResolver,
    client_auth::ClientVerifier,
    constraints,
    context::{ContextParts, ServerContext},
    dynamic::DynamicCertificates,
    files::{Files, ReadFile, TrustFiles},
    identity::Identity,
    managed::{CertificateRequest, CertificateSlot},
    provider,
    resumption::Resumption,
    server::Contexts,
    trust::{ChainEnd, TrustStore},
};
use crate::{
    config::{
        self, AcmeIssuer, Config, KeyPath, ListenerTls, Name, Problem, SiteTable, TlsVariable,
        UpstreamTls,
    },
    session::ClientRules,
    sys::aws_lc::Purpose,
};

/// The TLS contexts for all listeners and pools of one config.
#[derive(Clone, Default)]
pub struct Credentials {
    /// The key is the listener's index in the config.
    terminators: HashMap<usize, Terminator>,
    connectors: HashMap<UpstreamTls, Connector>,
    /// When the leaf certificate in each file expires, as a Unix time in seconds.
    pub expiries: BTreeMap<String, i64>,
    /// What will keep peers from connecting, but is no reason to reject the config.
    pub warnings: BTreeSet<String>,
    /// The certificates that ACME has to supply.
    pub managed: BTreeMap<CertificateRequest, CertificateSlot>,
    pub acme_issuers: BTreeMap<Name, IssuerCredentials>,
    /// Set if `[tracing]` has an `https` endpoint.
    pub collector: Option<Connector>,
}

/// What the files of one `[acme.NAME]` hold.
#[derive(Clone, PartialEq)]
pub struct IssuerCredentials {
    pub connector: Connector,
    /// The MAC key for an external account binding.
    pub external_account_key: Option<Vec<u8>>,
}

impl Credentials {
    /// Returns every problem that it finds, not just the first. It blocks while it reads files.
    pub fn load(config: &Config, read_file: ReadFile<'_>) -> Result<Self, Vec<Problem>> {
        let mut builder =
            Builder { config, files: Files::new(read_file), credentials: Self::default() };
        for (index, listener) in config.listeners.iter().enumerate() {
            if listener.tls.is_some()
                && let Some(terminator) =
                    builder.terminator(&KeyPath::of("listener").index(index), listener)
            {
                builder.credentials.terminators.insert(index, terminator);
            }
        }
        for (name, pool) in &config.pools {
            builder.add_pool(&KeyPath::of("pool").key(name.as_str()), pool);
        }
        for (name, issuer) in &config.acme_issuers {
            if let Some(issuer) = builder.issuer(&KeyPath::of("acme").key(name.as_str()), issuer) {
                builder.credentials.acme_issuers.insert(name.clone(), issuer);
            }
        }
        if let Some(tracing) = config.tracing.as_ref().filter(|tracing| tracing.uses_tls()) {
            let tls = UpstreamTls { ca: tracing.ca.clone(), ..UpstreamTls::default() };
            builder.credentials.collector = builder.connector(&KeyPath::of("tracing"), &tls);
        }
        Ok(Self { expiries: builder.files.finish()?, ..builder.credentials })
    }

    pub fn terminator(
        &self,
        listener: usize,
        supplier: Option<CertificateSupplier>,
    ) -> Option<Terminator> {
        Some(self.terminators.get(&listener)?.with_supplier(supplier))
    }

    pub fn connector(&self, tls: &UpstreamTls) -> Option<Connector> {
        self.connectors.get(tls).cloned()
    }
}

/// A method that returns `None` has recorded the reason in `files`. Each loads all its files before
/// its first `?`, so that all their problems are reported.
struct Builder<'a> {
    config: &'a Config,
    files: Files<'a>,
    credentials: Credentials,
}

impl Builder<'_> {
    fn terminator(&mut self, path: &KeyPath, listener: &config::Listener) -> Option<Terminator> {
        let variables = self.config.variables_for(listener).custom;
        let mut tls_variables =
            variables.iter().filter_map(|name| TlsVariable::named(name.as_str()));
        let records_details = tls_variables.any(TlsVariable::is_handshake_detail);

        let mut by_settings = HashMap::new();
        let mut fallback = None;
        let mut by_site = Vec::new();
        let mut managed = Vec::new();
        for block in listener.tls_blocks(path) {
            let context = by_settings.entry(format!("{:?}", block.settings)).or_insert_with(|| {
                let slot = self.certificate_slot(&block.settings);
                managed.extend(slot.clone());
                let parts = self.context_parts(&block.path, listener, &block.settings, slot)?;
                let parts = ContextParts { records_details, ..parts };
                let context = ServerContext::new(listener, &block.settings, parts);
                self.files.record_error(block.path.clone(), context).map(Arc::new)
            });
            match block.site {
                Some(_) => by_site.push(context.clone()),
                None => fallback.clone_from(context),
            }
        }
        Some(Terminator::new(Contexts {
            fallback: fallback?,
            by_site: by_site.into_iter().collect::<Option<_>>()?,
            site_table: SiteTable::new(&listener.sites),
            managed,
            verifies_clients: by_settings
                .values()
                .flatten()
                .any(|own| own.client_verifier.is_some()),
        }))
    }

    fn certificate_slot(&mut self, tls: &ListenerTls) -> Option<CertificateSlot> {
        if tls.rejects_handshakes() {
            return None;
        }
        let request = CertificateRequest::new(self.config, tls.acme.as_ref()?)?;
        Some(self.credentials.managed.entry(request).or_default().clone())
    }

    fn context_parts(
        &mut self,
        path: &KeyPath,
        listener: &config::Listener,
        tls: &ListenerTls,
        slot: Option<CertificateSlot>,
    ) -> Option<ContextParts> {
        let passphrases = self.files.passphrases(path, tls.passphrase_file.as_ref())?;
        let pairs = tls.cert_key_pairs(path);
        let identities: Vec<_> = pairs
            .iter()
            .map(|(path, pair)| self.files.identity(path, pair, &passphrases))
            .collect();
        for ((_, pair), identity) in pairs.iter().zip(&identities) {
            if identity.as_ref().is_some_and(|identity| !has_tls12_suite(tls, identity)) {
                self.credentials.warnings.insert(format!(
                    "none of the configured cipher suites that evenkeel supports fits the key of {}, \
                     so that certificate is not served over TLS 1.2; add an ECDHE suite with AES-GCM for its type of key",
                    pair.cert
                ));
            }
        }
        let ticketer = self.files.ticketer(path, tls.session_ticket_keys.as_deref());
        let client_verifier =
            if tls.verifies_clients() { Some(self.client_verifier(path, tls)?) } else { None };
        // A session can be resumed only where the address and the rules for clients are the same.
        // The replicas that share ticket keys have different addresses.
        let address = tls.session_ticket_keys.is_none().then(|| listener.listen.to_string());
        let rules = client_verifier.as_ref().map(|verifier| verifier.rules);
        let scope = self.files.digest(&format!("{address:?} {rules:?}"), []);
        let templates = &tls.dynamic_certificates;
        Some(ContextParts {
            certificates: CertificateResolver::new(
                identities.into_iter().collect::<Option<_>>()?,
                slot,
            ),
            dynamic_certificates: (!templates.is_empty())
                .then(|| DynamicCertificates::new(templates.clone(), passphrases)),
            client_verifier,
            resumption: Resumption { scope, ticketer: ticketer? },
            records_details: false,
        })
    }

    fn client_verifier(&mut self, path: &KeyPath, tls: &ListenerTls) -> Option<ClientVerifier> {
        let trust_files = TrustFiles {
            authorities: vec![
                ("client_ca", tls.client_ca.clone()),
                ("client_trusted_ca", tls.client_trusted_ca.clone()),
            ],
            revocation_lists: ("client_crl", tls.client_crl.clone()),
            purpose: Purpose::Client,
            chain_end: ChainEnd::from_setting(tls.client_partial_chain.unwrap_or(true)),
        };
        let trust = self.trust_store(path, trust_files)?;
        let advertised = self.files.authorities(
            path.key("client_ca"),
            tls.client_ca.as_ref(),
            Purpose::Client,
        )?;
        let advertised = advertised.iter().filter_map(|der| constraints::parse(der).ok());
        let names = advertised.map(|authority| authority.subject().as_raw().to_vec().into());
        let settings = format!(
            "{:?} {:?} {:?} {:?} {:?}",
            tls.client_auth,
            tls.client_depth,
            tls.client_partial_chain,
            tls.client_strict,
            tls.client_errors
        );
        let digest =
            self.files.digest(&settings, [&tls.client_ca, &tls.client_trusted_ca, &tls.client_crl]);
        Some(ClientVerifier::new(tls, trust, names.collect(), ClientRules(*digest.first_chunk()?)))
    }

    fn trust_store(&mut self, path: &KeyPath, files: TrustFiles) -> Option<Arc<TrustStore>> {
        let (_, crl_file) = files.revocation_lists.clone();
        let store = self.files.trust_store(path, files)?;
        if let Some(file) = crl_file
            && store.has_expired_crl(UnixTime::now())
        {
            self.credentials.warnings.insert(format!(
                "a CRL in {file} has expired, so the certificates of its issuer are refused; replace it"
            ));
        }
        Some(store)
    }

    fn add_pool(&mut self, path: &KeyPath, pool: &config::Pool) {
        // Settings that the checks share with traffic are loaded, and reported, only once.
        let for_checks = pool.check_tls().filter(|tls| Some(tls) != pool.tls().as_ref());
        for (path, tls) in
            [(path.key("tls"), pool.tls()), (path.key("health").key("tls"), for_checks)]
        {
            if let Some(tls) = tls
                && !self.credentials.connectors.contains_key(&tls)
                && let Some(connector) = self.connector(&path, &tls)
            {
                self.credentials.connectors.insert(tls, connector);
            }
        }
    }

    fn connector(&mut self, path: &KeyPath, tls: &UpstreamTls) -> Option<Connector> {
        let passphrases = self.files.passphrases(path, tls.passphrase_file.as_ref())?;
        let identity = tls.client_cert().map(|pair| self.files.identity(path, &pair, &passphrases));
        let trust_files = TrustFiles {
            authorities: vec![("ca", tls.ca.clone())],
            revocation_lists: ("crl", tls.crl.clone()),
            purpose: Purpose::Server,
            chain_end: ChainEnd::from_setting(tls.partial_chain),
        };
        let trust = if tls.verify { Some(self.trust_store(path, trust_files)?) } else { None };
        let identity = match identity {
            Some(loaded) => Some(loaded?),
            None => None,
        };
        let digest = self.files.digest(&format!("{tls:?}"), [&tls.ca, &tls.crl, &tls.cert]);
        let connector = Connector::new(trust, identity.as_deref(), tls, digest);
        self.files.record_error(path.clone(), connector)
    }

    fn issuer(&mut self, path: &KeyPath, issuer: &AcmeIssuer) -> Option<IssuerCredentials> {
        let verify = issuer.verify.unwrap_or(true);
        let tls = UpstreamTls { ca: issuer.ca.clone(), verify, ..UpstreamTls::default() };
        let connector = self.connector(path, &tls);
        let external_account_key = match &issuer.external_account_key {
            Some(file) => Some(self.files.mac_key(path.key("external_account_key"), file)?),
            None => None,
        };
        Some(IssuerCredentials { connector: connector?, external_account_key })
    }
}

/// Returns whether the `ciphers` of `tls` let TLS 1.2 use this certificate.
fn has_tls12_suite(tls: &ListenerTls, identity: &Identity) -> bool {
    if tls.ciphers.is_none() || tls.min_version == Some(config::TlsVersion::Tls13) {
        return true;
    }
    let algorithm = identity.certified.key.algorithm();
    let provider = provider::restricted(tls.ciphers.as_deref(), None);
    let mut tls12 = provider.cipher_suites.iter().filter(|suite| suite.tls13().is_none());
    tls12.any(|suite| suite.usable_for_signature_algorithm(algorithm))
}
