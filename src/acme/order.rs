//! Takes one order from its creation to its certificate (RFC 8555, section 7.4).

use std::{
    fs, io,
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeHandle, ChallengeType,
    Identifier, NewOrder, Order, OrderStatus, Problem, RetryPolicy,
};
use rcgen::{CertificateParams, CustomExtension, DistinguishedName, KeyPair, RsaKeySize};
use tokio::time::timeout_at;

use super::{
    Certificate,
    challenges::Token,
    client::{NO_DETAIL, Overload},
    issuer::Issuer,
    schedule::FailureKind,
    store,
};
use crate::{
    config::{AcmeChallenge, AcmeKeyType},
    runtime::run_blocking,
    tls::Identity,
};

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error("the ACME server refused: {}", describe(.0))]
    Refused(Problem),
    #[error("the ACME server refused: {}", describe_overload(.0))]
    Overload(Overload),
    #[error("the ACME server {0}")]
    Unexpected(String),
    #[error("cannot fetch the certificate of a finalized order: {cause}")]
    NotDelivered { cause: Box<Self>, retry_after: i64 },
    #[error(transparent)]
    Protocol(instant_acme::Error),
    #[error(transparent)]
    Store(#[from] io::Error),
    #[error("cannot make a key or a certificate request: {0}")]
    Key(#[from] rcgen::Error),
}

/// A new certificate.
pub struct Issued {
    pub identity: Identity,
    /// The key, followed by the chain.
    pub pem: String,
}

/// Orders `certificate`. `replaces` names its predecessor, for an authority that has RFC 9773.
pub async fn place(
    issuer: &Issuer,
    certificate: &Certificate,
    replaces: Option<CertificateIdentifier<'_>>,
) -> Result<Issued, OrderError> {
    let hosts = &certificate.request.hosts;
    let account = issuer.account().await?;
    let mut order = match create(issuer, &account, hosts, replaces.clone()).await {
        // The predecessor may be another account's, or an earlier order may have replaced it.
        Err(OrderError::Refused(_)) if replaces.is_some() => {
            create(issuer, &account, hosts, None).await?
        }
        created => created?,
    };
    authorize(&mut order, issuer, certificate).await?;

    let key_type = certificate.request.key_type;
    let key = run_blocking(move || generate_key(key_type))
        .await
        .ok_or(rcgen::Error::RingUnspecified)??;
    let mut params = CertificateParams::new(hosts.clone())?;
    params.distinguished_name = DistinguishedName::new();
    finalize(&mut order, params.serialize_request(&key)?.der()).await?;
    let chain = fetch_chain(&mut order, Instant::now() + MAX_ISSUANCE_TIME).await?;
    // A server could otherwise slip in a private key of its own (RFC 8555, section 11.4).
    if chain.split("-----BEGIN").skip(1).any(|block| !block.starts_with(" CERTIFICATE-----")) {
        return Err(OrderError::Unexpected(
            "sent a chain that contains a PEM block other than a certificate".into(),
        ));
    }
    let pem = key.serialize_pem() + &chain;
    let identity = Identity::from_pem(pem.as_bytes(), pem.as_bytes())
        .map_err(|error| OrderError::Unexpected(format!("sent a chain that {error}")))?;
    Ok(Issued { identity, pem })
}

/// Sends the certificate request. After an error, it asks whether the server has accepted the
/// request all the same, because only the response may have been lost.
async fn finalize(order: &mut Order, request: &[u8]) -> Result<(), OrderError> {
    let Err(error) = order.finalize_csr(request).await else { return Ok(()) };
    match order.refresh().await.map(|state| state.status) {
        Ok(OrderStatus::Processing | OrderStatus::Valid) => Ok(()),
        _ => Err(error.into()),
    }
}

/// Waits for the certificate of a finalized order. It asks again after a failure, because a new
/// order would count against the authority's rate limit.
async fn fetch_chain(order: &mut Order, deadline: Instant) -> Result<String, OrderError> {
    let mut pause = Duration::from_secs(1);
    loop {
        let polled = timeout_at(deadline.into(), order.poll_certificate(&POLLING)).await;
        let (error, retry_after) = match polled.unwrap_or(Err(instant_acme::Error::Timeout(None))) {
            Ok(chain) => return Ok(chain),
            Err(error @ instant_acme::Error::Timeout(Some(next_poll))) => {
                let retry_after = next_poll.saturating_duration_since(Instant::now());
                (OrderError::from(error), retry_after)
            }
            Err(error) => {
                let error = OrderError::from(error);
                let retry_after = Duration::from_secs(error.retry_after().cast_unsigned());
                (error, retry_after)
            }
        };
        if matches!(error, OrderError::Refused(_)) && !error.is_problem("badNonce") {
            return Err(error);
        }
        let wait = pause.max(retry_after);
        if Instant::now() + wait > deadline || order.state().status == OrderStatus::Invalid {
            let retry_after = retry_after.as_secs().cast_signed();
            return Err(OrderError::NotDelivered { cause: Box::new(error), retry_after });
        }
        tracing::info!(
            order = order.url(),
            "the ACME server has not delivered a certificate yet, and is asked again in {} s",
            wait.as_secs()
        );
        tokio::time::sleep(wait).await;
        pause = (2 * pause).min(Duration::from_mins(1));
    }
}

async fn create(
    issuer: &Issuer,
    account: &Account,
    hosts: &[String],
    replaces: Option<CertificateIdentifier<'_>>,
) -> Result<Order, OrderError> {
    let identifier =
        |host: &String| host.parse().map_or_else(|_| Identifier::Dns(host.clone()), Identifier::Ip);
    let identifiers: Vec<_> = hosts.iter().map(identifier).collect();
    let mut order = NewOrder::new(&identifiers);
    if let Some(profile) = &issuer.settings.config.profile {
        order = order.profile(profile.as_str());
    }
    if let Some(replaces) = replaces {
        order = order.replaces(replaces);
    }
    let created = account.new_order(&order).await.map_err(OrderError::from);
    if created.as_ref().is_err_and(OrderError::is_unknown_account) {
        issuer.forget_account(account.id()).await?;
    }
    created
}

/// Answers a challenge for each host that the account is not yet authorized for.
async fn authorize(
    order: &mut Order,
    issuer: &Issuer,
    certificate: &Certificate,
) -> Result<(), OrderError> {
    let kind = match issuer.settings.challenge {
        AcmeChallenge::Http01 => ChallengeType::Http01,
        AcmeChallenge::TlsAlpn01 => ChallengeType::TlsAlpn01,
    };
    if order.state().authorizations.len() > certificate.request.hosts.len() {
        return Err(OrderError::Unexpected(
            "asks for more authorizations than there are hosts".into(),
        ));
    }
    let mut pending =
        PendingChallenges { issuer, certificate, tokens: Vec::new(), files: Vec::new() };
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        if authorization.status != AuthorizationStatus::Pending {
            continue;
        }
        let missing = || OrderError::Unexpected("does not offer the configured `challenge`".into());
        let mut challenge = authorization.challenge(kind.clone()).ok_or_else(missing)?;
        match issuer.settings.challenge {
            AcmeChallenge::Http01 => pending.add_http(&challenge).await?,
            AcmeChallenge::TlsAlpn01 => pending.add_tls_alpn(&challenge)?,
        }
        challenge.set_ready().await?;
    }
    let outcome = order.poll_ready(&POLLING).await;
    let is_ready = match outcome {
        Ok(status) => status == OrderStatus::Ready,
        // instant-acme times out after a pause, during which the order may have become ready.
        Err(instant_acme::Error::Timeout(_)) => order.refresh().await?.status == OrderStatus::Ready,
        Err(_) => false,
    };
    if is_ready {
        return Ok(());
    }
    // The order's own error, if it has one, seldom says more than that a validation has failed.
    match (failed_challenge(order).await, outcome) {
        (Some(problem), _) => Err(OrderError::Refused(problem)),
        (None, Err(error)) => Err(error.into()),
        (None, Ok(_)) => {
            Err(OrderError::Unexpected("has made the order invalid, and gives no reason".into()))
        }
    }
}

async fn failed_challenge(order: &mut Order) -> Option<Problem> {
    let mut authorizations = order.authorizations();
    while let Some(Ok(mut authorization)) = authorizations.next().await {
        let mut challenges = authorization.refresh().await.ok()?.challenges.iter();
        if let Some(problem) = challenges.find_map(|challenge| challenge.error.clone()) {
            return Some(problem);
        }
    }
    None
}

/// The answers to the challenges of one order. They are withdrawn when this is dropped.
struct PendingChallenges<'a> {
    issuer: &'a Issuer,
    certificate: &'a Certificate,
    tokens: Vec<Token>,
    files: Vec<PathBuf>,
}

impl PendingChallenges<'_> {
    async fn add_http(&mut self, challenge: &ChallengeHandle<'_>) -> Result<(), OrderError> {
        let token = Token::parse(&challenge.token)
            .ok_or_else(|| OrderError::Unexpected("sent a token that is not base64url".into()))?;
        let answer = challenge.key_authorization().as_str().to_owned();
        if let Some(store) = &self.issuer.settings.store {
            let file = store.challenge_directory().join(token.as_str());
            self.files.push(file.clone());
            store::write(file, answer.clone().into()).await?;
        }
        self.tokens.push(token.clone());
        self.issuer.answers.lock().unwrap_or_else(PoisonError::into_inner).insert(token, answer);
        Ok(())
    }

    /// Makes the self-signed certificate of RFC 8737, section 3.
    fn add_tls_alpn(&mut self, challenge: &ChallengeHandle<'_>) -> Result<(), OrderError> {
        let host = challenge.identifier().to_string();
        let mut params = CertificateParams::new([host.clone()])?;
        let digest = challenge.key_authorization().digest();
        params.custom_extensions.push(CustomExtension::new_acme_identifier(digest.as_ref()));
        let key = KeyPair::generate()?;
        let pem = key.serialize_pem() + &params.self_signed(&key)?.pem();
        let identity = Identity::from_pem(pem.as_bytes(), pem.as_bytes())
            .map_err(|_| rcgen::Error::CouldNotParseCertificate)?;
        let server_name = host.parse().map_or(host, reverse_name);
        let mut challenges =
            self.certificate.current.challenges.lock().unwrap_or_else(PoisonError::into_inner);
        challenges.insert(server_name, Arc::new(identity));
        Ok(())
    }
}

impl Drop for PendingChallenges<'_> {
    fn drop(&mut self) {
        let mut answers = self.issuer.answers.lock().unwrap_or_else(PoisonError::into_inner);
        answers.retain(|token, _| !self.tokens.contains(token));
        drop(answers);
        self.certificate.current.challenges.lock().unwrap_or_else(PoisonError::into_inner).clear();
        for file in &self.files {
            // The store removes a file that stays behind, once that is old enough.
            let _ = fs::remove_file(file);
        }
    }
}

impl OrderError {
    pub fn kind(&self) -> FailureKind {
        match self {
            Self::Overload(overload) if overload.status.is_server_error() => FailureKind::Transient,
            _ if self.is_problem("badNonce") || self.is_unknown_account() => FailureKind::Transient,
            Self::Refused(_)
            | Self::Overload(_)
            | Self::Unexpected(_)
            | Self::NotDelivered { .. } => FailureKind::Refused,
            Self::Protocol(_) | Self::Store(_) | Self::Key(_) => FailureKind::Transient,
        }
    }

    /// Returns how many seconds the server has asked us to wait, or 0.
    pub fn retry_after(&self) -> i64 {
        match self {
            Self::Overload(Overload { retry_after, .. })
            | Self::NotDelivered { retry_after, .. } => *retry_after,
            _ => 0,
        }
    }

    pub(super) fn is_unknown_account(&self) -> bool {
        self.is_problem("accountDoesNotExist")
    }

    fn is_problem(&self, name: &str) -> bool {
        matches!(self, Self::Refused(problem) if problem_type(problem) == name)
    }
}

impl From<instant_acme::Error> for OrderError {
    fn from(error: instant_acme::Error) -> Self {
        match error {
            instant_acme::Error::Api(problem) => Self::Refused(problem),
            instant_acme::Error::Timeout(_) => {
                Self::Unexpected("has not finished the order in time".into())
            }
            instant_acme::Error::Other(cause) => match cause.downcast() {
                Ok(overload) => Self::Overload(*overload),
                Err(cause) => Self::Protocol(instant_acme::Error::Other(cause)),
            },
            other => Self::Protocol(other),
        }
    }
}

impl From<serde_json::Error> for OrderError {
    fn from(error: serde_json::Error) -> Self {
        Self::Protocol(error.into())
    }
}

fn problem_type(problem: &Problem) -> &str {
    let urn = problem.r#type.as_deref().unwrap_or("error");
    urn.trim_start_matches("urn:ietf:params:acme:error:")
}

fn describe(problem: &Problem) -> String {
    let detail = problem.detail.as_deref().unwrap_or(NO_DETAIL);
    let mut parts = vec![format!("{detail} ({})", problem_type(problem))];
    // A subproblem names the host that it is about.
    parts.extend(problem.subproblems.iter().map(ToString::to_string));
    parts.join("; ")
}

fn describe_overload(overload: &Overload) -> String {
    overload.problem.as_ref().map_or_else(|| overload.to_string(), describe)
}

fn generate_key(key_type: AcmeKeyType) -> Result<KeyPair, rcgen::Error> {
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    match key_type {
        AcmeKeyType::P256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        AcmeKeyType::P384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        AcmeKeyType::P521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
        AcmeKeyType::Rsa2048 => rsa(RsaKeySize::_2048),
        AcmeKeyType::Rsa3072 => rsa(RsaKeySize::_3072),
        AcmeKeyType::Rsa4096 => rsa(RsaKeySize::_4096),
    }
}

/// Returns the server name that an authority sends to validate an IP address (RFC 8738, section 6).
fn reverse_name(address: IpAddr) -> String {
    let name = hickory_resolver::proto::rr::Name::from(address).to_ascii();
    name.trim_end_matches('.').to_owned()
}

/// Most validations take a second or two, but an authority may take minutes when it is busy.
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(180));

/// A few authorities check an order by other means before they issue, which can take many minutes.
const MAX_ISSUANCE_TIME: Duration = Duration::from_mins(30);

#[cfg(test)]
mod tests {
    use std::pin::Pin;

    use bytes::Bytes;
    use instant_acme::{BodyWrapper, BytesResponse, HttpClient, NewAccount};

    use super::*;

    /// An authority whose orders stay `processing`. It has one response for every request.
    struct NeverIssuing;

    impl HttpClient for NeverIssuing {
        fn request(
            &self,
            _: http::Request<BodyWrapper<Bytes>>,
        ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>>
        {
            let body = serde_json::json!({
                "newNonce": URL, "newAccount": URL, "newOrder": URL,
                "status": "processing", "authorizations": [], "finalize": URL,
            });
            let head =
                http::Response::builder().header("replay-nonce", "a").header("location", URL);
            let response = head.body(body.to_string()).unwrap();
            Box::pin(std::future::ready(Ok(response.into())))
        }
    }

    const URL: &str = "https://ca.test/";

    #[tokio::test]
    async fn the_deadline_interrupts_the_wait_for_a_certificate() {
        let new =
            NewAccount { contact: &[], terms_of_service_agreed: true, only_return_existing: false };
        let builder = Account::builder_with_http(Box::new(NeverIssuing));
        let (account, _) = builder.create(&new, URL.to_owned(), None).await.unwrap();
        let mut order = account.order(URL.to_owned()).await.unwrap();

        let deadline = Instant::now() + Duration::from_millis(100);
        // The deadline also interrupts a round of `POLLING`, which would outlast this timeout.
        let fetching = fetch_chain(&mut order, deadline);
        let result = tokio::time::timeout(Duration::from_secs(30), fetching).await;
        let error = result.expect("the deadline was ignored").unwrap_err();
        assert!(matches!(error, OrderError::NotDelivered { .. }), "{error}");
        assert!(Instant::now() >= deadline);
    }
}
