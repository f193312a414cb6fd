//! Asks pods which config they serve, and prods the kubelet to hand them the current one.

use std::{error::Error, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use kube::api::Patch;
use serde::Deserialize;
use serde_json::json;

use super::{
    apply::Estate,
    cache::Family,
    cluster,
    seen::{Detail, NUDGE, Pod},
};
use crate::{
    config::Endpoint,
    net::{dial, fetch::fetch},
    nginxlb::Kind,
};

pub struct Asked {
    pub name: String,
    pub pod: Pod,
    /// `None` if it does not run.
    pub answer: Option<Result<Answer, String>>,
}

/// What the controller reads of `/status`, which may be that of any release.
#[derive(Deserialize)]
pub struct Answer {
    pub config: Config,
    pub pools: Vec<Pool>,
}

#[derive(Deserialize)]
pub struct Config {
    pub sha256: Option<String>,
    pub error: Option<String>,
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
}

pub async fn ask_all(family: &Family) -> Vec<Asked> {
    let pods: Vec<_> = family
        .iter()
        .filter_map(|((_, name), seen)| match &seen.detail {
            Detail::Pod(pod) if !seen.is_ending => Some((name.clone(), pod.clone())),
            _ => None,
        })
        .collect();
    stream::iter(pods).map(ask).buffered(16).collect().await
}

async fn ask((name, pod): (String, Pod)) -> Asked {
    let answer = match pod.admin {
        Some(admin) => Some(match tokio::time::timeout(PATIENCE, status(admin)).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err("no answer in time".to_owned()),
        }),
        None => None,
    };
    Asked { name, pod, answer }
}

async fn status(admin: SocketAddr) -> Result<Answer, Box<dyn Error + Send + Sync>> {
    let stream = dial::Options::default().stream(&Endpoint::Ip(admin)).await?;
    match fetch(stream, Request::get("/status"), MAX_ANSWER).await? {
        (StatusCode::OK, body) => Ok(serde_json::from_slice(&body)?),
        (status, _) => Err(format!("its admin listener answers {status}").into()),
    }
}

impl Asked {
    pub fn serves(&self, sha256: &str) -> bool {
        matches!(&self.answer, Some(Ok(answer)) if answer.config.sha256.as_deref() == Some(sha256))
    }

    /// The next value of its annotation, if that should change.
    ///
    /// The kubelet refreshes a pod's volumes once a minute, and whenever the pod changes. It may not have the new
    /// `ConfigMap` yet when it does, hence a few tries.
    pub fn next_nudge(&self, sha256: &str) -> Option<String> {
        let config = sha256.get(..16)?;
        let done = self
            .pod
            .nudge
            .strip_prefix(config)
            .and_then(|count| count.strip_prefix('.')?.parse().ok())
            .unwrap_or(0u8);
        let is_due = match self.answer.as_ref()? {
            Ok(_) => !self.serves(sha256) && done < 4,
            Err(_) => self.pod.is_ready && done < 2,
        };
        is_due.then(|| format!("{config}.{}", done + 1))
    }
}

impl Estate<'_> {
    pub async fn nudge(self, pod: &str, value: &str) -> kube::Result<()> {
        let patch = Patch::Merge(json!({ "metadata": { "annotations": { NUDGE: value } } }));
        self.cluster
            .write(self.api(Kind::Pod).patch_metadata(pod, &cluster::as_manager(), &patch))
            .await
            .map(drop)
    }
}

const PATIENCE: Duration = Duration::from_secs(2);

const MAX_ANSWER: usize = 16 << 20;
