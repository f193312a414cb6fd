//! Leader election with a Lease.
//!
//! Every update carries the resource version that it replaces, so if two replicas try to acquire
//! the Lease at once, one of them fails. Expiry is measured on this process's own clock, never
//! from the timestamps in the Lease, because the clocks of two nodes may differ.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use tokio::time::{sleep, timeout, timeout_at};

use super::cluster::{self, Cluster};
use crate::{nginxlb::StringMap, observe::warn_throttled};

pub struct LeaderElector<'a> {
    cluster: &'a Cluster,
    leases: Api<Lease>,
    /// The name of the Lease.
    name: String,
    /// This replica's `holderIdentity`: its host name and a random suffix.
    identity: String,
    /// The labels that the cluster may require of the Lease.
    labels: StringMap,
}

/// The Lease's latest resource version, and when this replica first saw it.
struct Observation {
    version: Option<String>,
    since: Instant,
}

impl<'a> LeaderElector<'a> {
    /// The Lease is in the controller's own namespace. A controller that watches a single namespace
    /// adds it to the Lease's name, so that controllers for different namespaces do not compete.
    pub fn new(cluster: &'a Cluster, labels: StringMap) -> Self {
        let name = match &cluster.namespace {
            Some(namespace) => format!("{LEASE_NAME}-{namespace}"),
            None => LEASE_NAME.to_owned(),
        };
        let identity = format!(
            "{}_{:08x}",
            rustix::system::uname().nodename().to_string_lossy(),
            rand::random::<u32>()
        );
        Self {
            cluster,
            leases: Api::default_namespaced(cluster.client.clone()),
            name,
            identity,
            labels,
        }
    }

    /// Waits until this replica holds the Lease. Returns the time when the successful attempt
    /// began.
    pub async fn acquire(&self) -> Instant {
        tracing::info!(lease = self.name, identity = self.identity, "waiting to become the leader");
        let mut observed = Observation { version: None, since: Instant::now() };
        let acquired_at = loop {
            let began = Instant::now();
            match cluster::with_timeout(self.try_acquire(&mut observed)).await {
                Ok(true) => break began,
                // A conflict (409) only means that another replica was faster.
                Err(error) if cluster::status_code(&error) != Some(409) => {
                    warn_throttled!("cannot acquire the Lease: {}", cluster::error_message(&error))
                }
                _ => {}
            }
            sleep(RETRY_PERIOD).await;
        };
        self.cluster.metrics.is_leading.store(true, Relaxed);
        tracing::info!("became the leader");
        acquired_at
    }

    /// Keeps renewing the Lease. Returns when another replica holds it, or when no renewal has
    /// succeeded for [`RENEW_DEADLINE`], which is before any other replica considers it expired.
    ///
    /// Other replicas count from when they see a write. So the deadline counts from before the
    /// request was sent, and not from its response, which may be late.
    pub async fn renew(&self, mut renewed_at: Instant) {
        while let Ok(Some(began)) =
            timeout_at((renewed_at + RENEW_DEADLINE).into(), self.next_renewal()).await
        {
            renewed_at = began;
        }
    }

    /// Gives up the Lease if this replica holds it, so that a standby need not wait for it to
    /// expire. A failure is ignored, because the Lease then expires as usual.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        let _ = timeout(RETRY_PERIOD, release).await;
    }

    /// Takes the Lease if it is free, already ours, or expired. Returns whether it was taken.
    async fn try_acquire(&self, observed: &mut Observation) -> kube::Result<bool> {
        let lease = self.leases.get_opt(&self.name).await?;
        self.cluster.metrics.is_connected.store(true, Relaxed);
        let version = lease.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        if version != observed.version {
            *observed = Observation { version, since: Instant::now() };
        }
        let is_held_by_another =
            lease.as_ref().and_then(holder).is_some_and(|holder| holder != self.identity);
        if is_held_by_another && observed.since.elapsed() <= LEASE_DURATION {
            return Ok(false);
        }
        self.write_lease(lease).await?;
        Ok(true)
    }

    /// Retries until one renewal succeeds, and returns the time when that attempt began. Returns
    /// `None` if the Lease is no longer ours.
    async fn next_renewal(&self) -> Option<Instant> {
        loop {
            sleep(RETRY_PERIOD).await;
            let began = Instant::now();
            let renewed = match self.leases.get_opt(&self.name).await {
                Ok(Some(lease)) if holder(&lease) != Some(&self.identity) => return None,
                Ok(lease) => self.write_lease(lease).await,
                Err(error) => Err(error),
            };
            match renewed {
                Ok(()) => return Some(began),
                Err(error) => {
                    warn_throttled!("cannot renew the Lease: {}", cluster::error_message(&error))
                }
            }
        }
    }

    /// Creates the Lease, or updates the `stored` one, with this replica as its holder.
    async fn write_lease(&self, stored: Option<Lease>) -> kube::Result<()> {
        let is_new = stored.is_none();
        let now = Some(MicroTime(Timestamp::now()));
        let mut lease = stored.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        lease.metadata.labels.get_or_insert_default().extend(self.labels.clone());
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = LEASE_DURATION.as_secs().try_into().ok();
        let params = PostParams::default();
        if is_new {
            self.leases.create(&params, &lease).await?;
        } else {
            self.leases.replace(&self.name, &params, &lease).await?;
        }
        Ok(())
    }
}

/// Returns the identity of the Lease's holder, or `None` if the Lease is free.
fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

const LEASE_NAME: &str = "evenkeel-controller";

// These three durations are the defaults of Kubernetes' own controllers.

/// How long the Lease must stay unchanged before a standby takes it.
const LEASE_DURATION: Duration = Duration::from_secs(15);

/// How long the leader keeps leading without a successful renewal.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);

/// The time between attempts to acquire or renew the Lease.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
