//! A certificate authority, and our account with it.

use std::{cell::Cell, io, sync::Arc, time::Duration};

use instant_acme::{Account, AccountCredentials, ExternalAccountKey, NewAccount};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use tokio::{
    sync::{Mutex, Semaphore, SemaphorePermit},
    time::Instant,
};

use super::{
    challenges::Answers,
    client::{Client, is_invalid_url},
    order::OrderError,
    store::{self, Store},
};
use crate::{
    config::{AcmeChallenge, AcmeIssuer, Config},
    tls::IssuerCredentials,
    upstream::OnDemandResolver,
};

pub struct Issuer {
    pub settings: Settings,
    client: Client,
    pub answers: Arc<Answers>,
    /// Limits the orders that are open at once.
    order_slots: Semaphore,
    paused_until: Cell<Instant>,
    account: Mutex<Option<Account>>,
}

/// Everything in a config that concerns one issuer.
#[derive(PartialEq)]
pub struct Settings {
    pub config: AcmeIssuer,
    pub challenge: AcmeChallenge,
    pub store: Option<Store>,
    credentials: IssuerCredentials,
}

/// The content of `account.json`. Its fields are part of the stored format.
#[derive(Deserialize, Serialize)]
pub struct StoredAccount {
    /// The contacts that the authority has.
    contact: Vec<String>,
    #[serde(deserialize_with = "with_valid_urls")]
    credentials: AccountCredentials,
}

impl Settings {
    pub fn new(issuer: &AcmeIssuer, credentials: &IssuerCredentials, config: &Config) -> Self {
        Self {
            config: issuer.clone(),
            challenge: issuer.challenge(config),
            store: Store::of(issuer, config),
            credentials: credentials.clone(),
        }
    }
}

impl Issuer {
    pub fn new(settings: Settings, resolver: OnDemandResolver, answers: Arc<Answers>) -> Self {
        let client = Client::new(settings.credentials.connector.clone(), resolver);
        let order_slots = Semaphore::new(MAX_OPEN_ORDERS);
        Self {
            settings,
            client,
            answers,
            order_slots,
            paused_until: Instant::now().into(),
            account: Mutex::default(),
        }
    }

    /// Returns the account. It is read from the state directory, or else registered.
    pub async fn account(&self) -> Result<Account, OrderError> {
        let mut known = self.account.lock().await;
        if let Some(account) = &*known {
            return Ok(account.clone());
        }
        let Some(file) = self.settings.store.as_ref().map(Store::account_file) else {
            let (account, _) = self.register().await?;
            return Ok(known.insert(account).clone());
        };
        let _lock = store::lock(&file).await?;
        let contact: Vec<_> = self.contact().into_iter().map(str::to_owned).collect();
        let (account, credentials) = match store::read_json::<StoredAccount>(&file)? {
            Some(stored) => {
                // The credentials cannot be cloned.
                let copy = serde_json::from_value(serde_json::to_value(&stored.credentials)?)?;
                let account = self.account_builder().from_credentials(copy).await?;
                if stored.contact == contact {
                    return Ok(known.insert(account).clone());
                }
                match account.update_contacts(&self.contact()).await.map_err(OrderError::from) {
                    Ok(()) => (account, stored.credentials),
                    Err(error) if error.is_unknown_account() => {
                        store::set_aside(&file)?;
                        self.register().await?
                    }
                    // An outdated contact does less harm than a certificate that expires.
                    Err(error @ OrderError::Refused(_)) => {
                        let error = error.to_string();
                        tracing::warn!(error, "cannot change the `contact` of the ACME account");
                        return Ok(known.insert(account).clone());
                    }
                    Err(error) => return Err(error),
                }
            }
            None => self.register().await?,
        };
        store::write(file, serde_json::to_vec(&StoredAccount { contact, credentials })?).await?;
        Ok(known.insert(account).clone())
    }

    /// Makes the next order register a new account, unless another order or process has already
    /// replaced the account with the URL `id`.
    pub async fn forget_account(&self, id: &str) -> io::Result<()> {
        let mut known = self.account.lock().await;
        known.take_if(|account| account.id() == id);
        let Some(file) = self.settings.store.as_ref().map(Store::account_file) else {
            return Ok(());
        };
        let _lock = store::lock(&file).await?;
        let stored = store::read_json::<serde_json::Value>(&file)?;
        if stored.is_some_and(|stored| stored["credentials"]["id"] == id) {
            store::set_aside(&file)?;
        }
        Ok(())
    }

    /// Waits until another order may be opened.
    pub async fn order_slot(&self) -> Option<SemaphorePermit<'_>> {
        let slot = self.order_slots.acquire().await.ok();
        while self.paused_until.get() > Instant::now() {
            tokio::time::sleep_until(self.paused_until.get()).await;
        }
        slot
    }

    /// Holds back the other certificates after a `Retry-After` of `seconds`. The limit may apply
    /// to the whole account or to one domain, so they wait only for a part of a long time.
    pub fn pause_for(&self, seconds: i64) {
        let pause = Duration::from_secs(seconds.cast_unsigned()).min(MAX_PAUSE);
        self.paused_until.update(|until| until.max(Instant::now() + pause));
    }

    async fn register(&self) -> Result<(Account, AccountCredentials), OrderError> {
        let Settings { config, credentials, .. } = &self.settings;
        let account = NewAccount {
            contact: &self.contact(),
            terms_of_service_agreed: config.accept_terms == Some(true),
            only_return_existing: false,
        };
        let binding =
            config.external_account_id.clone().zip(credentials.external_account_key.as_ref());
        let binding = binding.map(|(id, key)| ExternalAccountKey::new(id, key));
        let directory = config.directory().to_owned();
        let registered =
            self.account_builder().create(&account, directory, binding.as_ref()).await?;
        tracing::info!(account = registered.0.id(), "registered an ACME account");
        Ok(registered)
    }

    fn account_builder(&self) -> instant_acme::AccountBuilder {
        Account::builder_with_http(Box::new(self.client.clone()))
    }

    fn contact(&self) -> Vec<&str> {
        self.settings.config.contact.iter().map(|contact| contact.0.as_str()).collect()
    }
}

/// Reads credentials, and fails if instant-acme would panic at one of their URLs. The file then
/// counts as damaged.
fn with_valid_urls<'de, D: Deserializer<'de>>(input: D) -> Result<AccountCredentials, D::Error> {
    let credentials = AccountCredentials::deserialize(input)?;
    // The fields are private.
    let fields = serde_json::to_value(&credentials).map_err(D::Error::custom)?;
    if is_invalid_url(&fields["directory"]) || is_invalid_url(&fields["urls"]["newNonce"]) {
        return Err(D::Error::custom("the account has an invalid URL"));
    }
    Ok(credentials)
}

/// Each open order polls the authority a few times a second, and Let's Encrypt allows about twenty
/// requests a second from one address.
const MAX_OPEN_ORDERS: usize = 4;

/// Let's Encrypt allows an account that has reached its limit one more order about every half minute.
const MAX_PAUSE: Duration = Duration::from_mins(2);
