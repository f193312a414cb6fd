//! The task that keeps one certificate valid.

use std::{fs, ops::Range, rc::Rc, sync::Arc, time::Duration};

use instant_acme::CertificateIdentifier;

use super::{
    Certificate, Progress,
    issuer::Issuer,
    order::{self, Issued, OrderError},
    schedule::{self, DAY, FailureKind, Failures, HOUR},
    store::{self, Store},
};
use crate::tls::Identity;

pub struct Renewal {
    certificate: Arc<Certificate>,
    issuer: Rc<Issuer>,
    failures: Failures,
    /// The window in which the authority wants the current certificate renewed (RFC 9773).
    suggested: Option<Range<i64>>,
    /// When to ask for that window again, as a Unix time in seconds.
    next_window_check: i64,
    /// No order is placed before this time, whatever the dates of the newest certificate say.
    earliest_order: i64,
    unsaved: Option<Unsaved>,
    jitter: f64,
}

/// A certificate that could not be written to the state directory.
struct Unsaved {
    pem: String,
    error: String,
}

impl Renewal {
    pub fn new(certificate: Arc<Certificate>, issuer: Rc<Issuer>) -> Self {
        let mut renewal = Self {
            certificate,
            issuer,
            failures: Failures::default(),
            suggested: None,
            next_window_check: 0,
            earliest_order: 0,
            unsaved: None,
            jitter: rand::random(),
        };
        renewal.read_failures();
        renewal.failures.shorten_after_restart(now());
        renewal
    }

    pub async fn run(mut self) {
        loop {
            self.publish_progress();
            if let Some(store) = self.store() {
                store.remove_abandoned_challenges();
            }
            if now() >= self.next_order() {
                self.renew().await;
                continue;
            }
            if now() >= self.next_window_check {
                self.check_window().await;
                continue;
            }
            // The timer stands still while the machine is suspended, so the clock is read often.
            let wait = (self.next_order() - now()).clamp(1, MAX_SLEEP);
            tokio::time::sleep(Duration::from_secs(wait.cast_unsigned())).await;
            if let Some(unsaved) = self.unsaved.take() {
                self.save(unsaved.pem).await;
            }
            self.read_certificate();
        }
    }

    fn next_order(&self) -> i64 {
        let due = self.identity().map_or(0, |identity| {
            schedule::renewal_time(
                &(identity.begins..identity.expires),
                self.suggested.as_ref(),
                self.jitter,
            )
        });
        due.max(self.earliest_order).max(self.failures.next_order())
    }

    /// Places an order, unless another process has just done so.
    async fn renew(&mut self) {
        let issuer = self.issuer.clone();
        let _slot = issuer.order_slot().await;
        let file = self.store().map(|store| store.certificate_file(&self.certificate.request));
        let _lock = match &file {
            Some(file) => match store::lock(file).await {
                Ok(lock) => Some(lock),
                Err(error) => return self.record_failure(error.into()).await,
            },
            None => None,
        };
        self.read_certificate();
        self.read_failures();
        if now() < self.next_order() {
            return;
        }
        let identity = self.identity().filter(|_| self.suggested.is_some());
        let replaces = identity.as_deref().and_then(identifier);
        match order::place(&issuer, &self.certificate, replaces).await {
            Ok(issued) if issued.identity.expires <= now() => {
                let message =
                    "sent a certificate that has already expired; check this host's clock";
                self.record_failure(OrderError::Unexpected(message.into())).await;
            }
            Ok(Issued { identity, pem }) => {
                tracing::info!(hosts = self.hosts(), "obtained a certificate by ACME");
                self.earliest_order = now() + ((identity.expires - now()) / 3).clamp(1, HOUR);
                // The file comes first, so that a certificate which is in use survives a kill.
                self.save(pem).await;
                self.install(identity);
            }
            Err(error) => self.record_failure(error).await,
        }
    }

    fn install(&mut self, identity: Identity) {
        self.certificate.current.identity.store(Some(Arc::new(identity)));
        self.failures = Failures::default();
        self.suggested = None;
        self.next_window_check = now() + HOUR;
    }

    /// Writes a new certificate to the state directory. If that fails, it is kept for another try.
    async fn save(&mut self, pem: String) {
        self.unsaved = None;
        let Some(store) = self.store() else { return };
        let request = &self.certificate.request;
        // There is no such file unless an order has been refused.
        let _ = fs::remove_file(store.failure_file(request));
        if let Err(error) = store::write(store.certificate_file(request), pem.clone().into()).await
        {
            tracing::error!(
                hosts = self.hosts(),
                "a certificate from ACME is only in memory: {error}"
            );
            self.unsaved = Some(Unsaved { pem, error: error.to_string() });
        }
    }

    async fn record_failure(&mut self, error: OrderError) {
        let retry_after = error.retry_after();
        self.failures.add(error.kind(), now());
        self.failures.retry_after = now() + retry_after;
        self.issuer.pause_for(retry_after);
        let text = error.to_string();
        self.failures.error =
            text.chars().filter(|next| !next.is_control()).take(MAX_ERROR_LENGTH).collect();
        tracing::warn!(
            hosts = self.hosts(),
            "cannot obtain a certificate by ACME, and will try again in {} s: {}",
            self.failures.next_order() - now(),
            self.failures.error
        );
        if (error.kind() == FailureKind::Refused || retry_after > 0)
            && let Some(store) = self.store()
            && let Ok(record) = serde_json::to_vec(&self.failures)
            && let Err(error) =
                store::write(store.failure_file(&self.certificate.request), record).await
        {
            tracing::warn!("{error}");
        }
    }

    /// Takes over a newer certificate that another process has stored.
    fn read_certificate(&mut self) {
        let stored =
            self.store().and_then(|store| store.load_certificate(&self.certificate.request));
        if let Some(stored) = stored
            && self.identity().is_none_or(|own| stored.begins > own.begins)
        {
            self.install(stored);
            self.unsaved = None;
        }
    }

    /// Takes over a later failure that another process has stored.
    fn read_failures(&mut self) {
        let file = self.store().map(|store| store.failure_file(&self.certificate.request));
        if let Some(stored) = file.and_then(|file| store::read_json::<Failures>(&file).ok()?)
            && stored.is_plausible(now())
            && stored.last > self.failures.last
        {
            self.failures = stored;
        }
    }

    /// Asks the authority when it wants the certificate renewed. Without an answer, the last one
    /// stands, or else the certificate's lifetime decides.
    async fn check_window(&mut self) {
        self.next_window_check = now() + DEFAULT_WINDOW_CHECK_INTERVAL;
        let Some(identity) = self.identity() else { return };
        let Some(identifier) = identifier(&identity) else { return };
        let _slot = self.issuer.order_slot().await;
        let Ok(account) = self.issuer.account().await else { return };
        let Ok((info, wait)) = account.renewal_info(&identifier).await else { return };
        let window = info.suggested_window;
        if window.start < window.end {
            self.suggested = Some(window.start.unix_timestamp()..window.end.unix_timestamp());
        }
        self.next_window_check = now() + wait.as_secs().cast_signed().clamp(HOUR, DAY);
    }

    fn publish_progress(&self) {
        let failed = (self.failures.count() > 0).then(|| self.failures.error.clone());
        let unsaved = self.unsaved.as_ref().map(|unsaved| unsaved.error.clone());
        *self.certificate.progress() = Progress {
            next_order: self.next_order().max(now()),
            failures: self.failures.count(),
            error: failed.or(unsaved),
        };
    }

    fn identity(&self) -> Option<Arc<Identity>> {
        self.certificate.current.identity.load_full()
    }

    fn store(&self) -> Option<&Store> {
        self.issuer.settings.store.as_ref()
    }

    fn hosts(&self) -> String {
        self.certificate.request.hosts.join(",")
    }
}

/// Returns the name by which an authority knows a certificate (RFC 9773, section 4.1).
fn identifier(identity: &Identity) -> Option<CertificateIdentifier<'static>> {
    let identifier = CertificateIdentifier::try_from(identity.certified.cert.first()?);
    identifier.ok().map(CertificateIdentifier::into_owned)
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// This is also how soon a certificate that another replica has renewed early is noticed.
const MAX_SLEEP: i64 = 600;

/// The interval that RFC 9773, section 4.3.3, gives for asking again after an error.
const DEFAULT_WINDOW_CHECK_INTERVAL: i64 = 6 * HOUR;

/// An error is mostly the authority's own text, and it goes into the log and the status.
const MAX_ERROR_LENGTH: usize = 1000;
