//! Asks the balancer pods which config they serve, and what they know of their upstreams.

use std::{collections::BTreeMap, error::Error, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::{
    cache::Children,
    object::{ConfigFiles, ObjectStatus, PodStatus},
};
use crate::{
    config::Endpoint,
    net::{dial, fetch::fetch},
};

/// What Kubernetes and the pod itself report about one pod.
pub struct PodReport {
    pub name: String,
    pub pod: PodStatus,
    /// The result of `GET /status`, or `None` if the pod's container is not running.
    pub response: Option<Result<AdminStatus, String>>,
}

/// The fields of `/status` that the controller reads. A pod may run any release of evenkeel, so
/// this does not use the server's own types.
#[derive(Default, Deserialize)]
pub struct AdminStatus {
    pub config: Config,
    #[serde(default)]
    pub listeners: Vec<Listener>,
    pub pools: Vec<Pool>,
}

#[derive(Default, Deserialize)]
pub struct Config {
    /// The SHA-256 of the config that the pod serves.
    pub sha256: Option<String>,
    /// The SHA-256 of each list of upstreams that the pod uses.
    #[serde(default)]
    pub upstream_lists: BTreeMap<String, String>,
    /// Why the pod rejected its last reload, if it did.
    pub error: Option<String>,
}

#[derive(Deserialize)]
pub struct Listener {
    pub name: String,
    pub fast_path: Option<FastPath>,
}

#[derive(Deserialize)]
pub struct FastPath {
    /// Why the listener stays on sockets, if it does.
    pub reason: Option<String>,
}

#[derive(Deserialize)]
pub struct Pool {
    pub name: String,
    pub upstreams: Vec<Upstream>,
}

#[derive(Deserialize)]
pub struct Upstream {
    pub address: String,
    pub state: String,
    #[serde(default)]
    pub has_passed_check: bool,
}

/// Returns the name and the status of each pod among `children` that is not terminating.
pub fn live_pods(children: &Children) -> impl Iterator<Item = (&String, &PodStatus)> {
    children.iter().filter_map(|((_, name), child)| match &child.status {
        ObjectStatus::Pod(pod) if !child.is_terminating => Some((name, pod)),
        _ => None,
    })
}

/// Queries every pod among `children` that is not terminating.
pub async fn query_all(children: &Children) -> Vec<PodReport> {
    let deadline = Instant::now() + ALL_QUERIES_TIMEOUT;
    let queries: Vec<_> =
        live_pods(children).map(|(name, pod)| query(name.clone(), pod.clone(), deadline)).collect();
    stream::iter(queries).buffered(MAX_CONCURRENT_REQUESTS).collect().await
}

async fn query(name: String, pod: PodStatus, deadline: Instant) -> PodReport {
    let Some(admin) = pod.admin else { return PodReport { name, pod, response: None } };
    let deadline = deadline.min(Instant::now() + STATUS_TIMEOUT);
    let response = match timeout_at(deadline, get_status(admin)).await {
        Ok(response) => response.map_err(|error| error.to_string()),
        Err(_) => Err("no response in time".to_owned()),
    };
    PodReport { name, pod, response: Some(response) }
}

async fn get_status(admin: SocketAddr) -> Result<AdminStatus, Box<dyn Error + Send + Sync>> {
    let stream = dial::Options::default().stream(&Endpoint::Ip(admin)).await?;
    match fetch(stream, Request::get("/status"), MAX_STATUS_BYTES).await? {
        (StatusCode::OK, body) => Ok(serde_json::from_slice(&body)?),
        (status, _) => Err(format!("GET /status returned {status}").into()),
    }
}

impl PodReport {
    /// Returns the pod's `/status`, or `None` if the pod is not running or the query failed.
    pub fn admin_status(&self) -> Option<&AdminStatus> {
        self.response.as_ref()?.as_ref().ok()
    }

    /// Returns whether the pod reports that it serves the config with this hash.
    pub fn serves(&self, sha256: &str) -> bool {
        self.admin_status().is_some_and(|status| status.config.sha256.as_deref() == Some(sha256))
    }

    /// Returns whether the pod reports that it uses the config and the lists of `files`.
    pub fn has_loaded(&self, files: &ConfigFiles) -> bool {
        // `files` may have more lists, which only pods with an older config use.
        let has_lists = |status: &AdminStatus| {
            let mut lists = status.config.upstream_lists.iter();
            lists.all(|(key, hash)| files.upstream_lists.get(key) == Some(hash))
        };
        self.serves(&files.config) && self.admin_status().is_some_and(has_lists)
    }
}

/// Bounds the connections that one reconcile has open.
pub const MAX_CONCURRENT_REQUESTS: usize = 16;

/// Bounds how long an unresponsive pod delays a reconcile.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// Bounds that delay for many such pods. A change to the resource's upstreams has to wait for it.
const ALL_QUERIES_TIMEOUT: Duration = Duration::from_secs(4);

/// Bounds the memory that one pod's response can take.
const MAX_STATUS_BYTES: usize = 16 << 20;
