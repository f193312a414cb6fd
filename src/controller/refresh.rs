//! Makes the kubelet refresh the `ConfigMap` that a pod has mounted.
//!
//! The kubelet refreshes a pod's volumes whenever the pod changes, and otherwise only about once a
//! minute. So the controller changes an annotation. Its value is the version of the files, a dot,
//! and the number of the attempt.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kube::api::Patch;
use serde_json::json;

use super::{
    cache::Children,
    cluster,
    object::{ConfigFiles, PodStatus, REFRESH_ANNOTATION},
    owner::Owner,
    pods::{self, MAX_CONCURRENT_REQUESTS, PodReport},
};
use crate::nginxlb::Kind;

/// Asks for the refreshes of one resource's pods.
#[derive(Default)]
pub struct Refresher {
    last_round: Option<Instant>,
}

/// One request for the refresh of a pod.
struct Request {
    pod: String,
    /// The next value of the pod's annotation.
    annotation: String,
}

impl Request {
    fn new(pod: &str, version: &str, attempt: u8) -> Self {
        Self { pod: pod.to_owned(), annotation: format!("{version}.{attempt}") }
    }
}

impl Refresher {
    /// Asks every running pod for `files`, which have just been written.
    pub async fn announce(
        &mut self,
        owner: Owner<'_>,
        children: &Children,
        files: &ConfigFiles,
    ) -> kube::Result<()> {
        let version = files.version();
        let requests = pods::live_pods(children)
            .filter(|(_, pod)| pod.admin.is_some() && attempts(pod, &version) == 0)
            .map(|(name, _)| Request::new(name, &version, 1));
        let requests = requests.collect();
        self.send(owner, requests).await
    }

    /// Asks again for each of `pods` that may not have loaded `files`.
    pub async fn retry(
        &mut self,
        owner: Owner<'_>,
        pods: &[PodReport],
        files: &ConfigFiles,
    ) -> kube::Result<()> {
        if self.last_round.is_some_and(|time| time.elapsed() < RETRY_INTERVAL) {
            return Ok(());
        }
        let version = files.version();
        let mut requests = Vec::new();
        for report in pods {
            let attempts = attempts(&report.pod, &version);
            let is_due = match &report.response {
                None => false,
                Some(Ok(_)) => !report.has_loaded(files) && attempts < MAX_ATTEMPTS,
                Some(Err(_)) => report.pod.is_ready && attempts < MAX_UNCONFIRMED_ATTEMPTS,
            };
            if is_due {
                requests.push(Request::new(&report.name, &version, attempts + 1));
            }
        }
        self.send(owner, requests).await
    }

    /// Returns whether the last request is so recent that it may still have to be repeated.
    pub fn is_in_progress(&self) -> bool {
        self.last_round.is_some_and(|time| time.elapsed() < 2 * RETRY_INTERVAL)
    }

    /// Sends all `requests`, and returns the first error.
    async fn send(&mut self, owner: Owner<'_>, requests: Vec<Request>) -> kube::Result<()> {
        if !requests.is_empty() {
            self.last_round = Some(Instant::now());
        }
        let writes: Vec<_> = requests.into_iter().map(|request| annotate(owner, request)).collect();
        let results: Vec<_> =
            stream::iter(writes).buffer_unordered(MAX_CONCURRENT_REQUESTS).collect().await;
        results.into_iter().collect()
    }
}

/// Returns how often `pod` has been asked for this version of the files.
fn attempts(pod: &PodStatus, version: &str) -> u8 {
    match pod.last_refresh.split_once('.') {
        Some((asked_version, count)) if asked_version == version => count.parse().unwrap_or(0),
        _ => 0,
    }
}

async fn annotate(owner: Owner<'_>, Request { pod, annotation }: Request) -> kube::Result<()> {
    let patch =
        Patch::Merge(json!({ "metadata": { "annotations": { REFRESH_ANNOTATION: annotation } } }));
    let api = owner.api(Kind::Pod);
    match owner.cluster.write(api.patch_metadata(&pod, &cluster::patch_params(), &patch)).await {
        // A pod that has just been deleted needs no refresh.
        Err(error) if cluster::status_code(&error) != Some(404) => Err(error),
        _ => Ok(()),
    }
}

/// The refreshes that one pod gets for one version. One may not be enough, because the kubelet may
/// not have the new `ConfigMap` yet. The limit stops the writes for a pod that rejects the config.
const MAX_ATTEMPTS: u8 = 4;

/// The limit for a ready pod that cannot be queried. It is lower, because such a pod can never
/// confirm a config, and so always gets the maximum.
const MAX_UNCONFIRMED_ATTEMPTS: u8 = 2;

/// The shortest time before a request is repeated. The kubelet takes up to a second to act on one,
/// so an earlier round would use up a pod's attempts for nothing.
const RETRY_INTERVAL: Duration = Duration::from_millis(1500);
