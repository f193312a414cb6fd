//! The Kubernetes controller. It reconciles each `NginxLB` resource: it makes the resource's child
//! objects match what `nginxlb/` renders, and reports the result in the resource's status.
//!
//! This file elects a leader and starts the watches. `informer.rs` keeps `cache.rs` up to date and
//! queues a reconcile for each change. `reconcile.rs` runs that reconcile and schedules the next,
//! and `sync.rs` has its steps. `endpoints/` follows the Services that are upstreams. Migration from
//! the earlier, nginx-based operator is in `takeover/`.

mod admin;
mod apply;
mod cache;
mod cluster;
mod conditions;
mod config_map;
mod endpoints;
mod informer;
mod leader;
mod managed_fields;
mod metrics;
mod name_check;
mod object;
mod owner;
mod pods;
mod reconcile;
mod refresh;
mod render;
mod report;
mod status;
mod succession;
mod sync;
mod sync_error;
mod takeover;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use kube::{
    api::ListParams,
    runtime::{
        Controller,
        controller::{self, Action},
        watcher,
    },
};
use tokio::sync::mpsc;

use self::{
    cache::Cache, cluster::Cluster, endpoints::EndpointWatches, leader::LeaderElector,
    metrics::Metrics, reconcile::Reconciler, sync::Shared,
};
use crate::{
    config::ListenAddress, nginxlb::RenderOptions, observe::warn_throttled, runtime::catch_panic,
};

/// The controller's settings, from the flags of `evenkeel controller`.
pub struct Settings {
    pub options: RenderOptions,
    /// The namespace to watch, or `None` to watch all namespaces.
    pub namespace: Option<String>,
    /// Where to serve the probes and the metrics.
    pub admin: Option<ListenAddress>,
}

/// An error that makes the controller exit.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find a cluster: {0}; set KUBECONFIG, or run the controller in a pod")]
    NoCluster(Box<kube::Error>),
    #[error("cannot open the admin listener: {0}")]
    Admin(String),
    #[error("lost leadership: the Lease could not be renewed, so another replica may now hold it")]
    LeadershipLost,
}

/// Runs the controller until `stop` completes or leadership is lost.
pub async fn run(settings: Settings, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let metrics = Arc::new(Metrics::default());
    let _admin = match settings.admin {
        Some(address) => Some(admin::serve(address, metrics.clone()).map_err(Error::Admin)?),
        None => None,
    };
    let client = cluster::connect().await.map_err(|error| Error::NoCluster(error.into()))?;
    let cluster = Cluster { client, namespace: settings.namespace, metrics };
    let elector = LeaderElector::new(&cluster, settings.options.default_labels.clone());
    let lead = async {
        let acquired_at = elector.acquire().await;
        tokio::select! {
            () = elector.renew(acquired_at) => {}
            () = run_controller(&cluster, settings.options) => {}
        }
    };
    tokio::select! {
        () = lead => return Err(Error::LeadershipLost),
        () = stop => {}
    }
    elector.release().await;
    Ok(())
}

/// Does the leader's work: fills the cache, and then reconciles resources until it is cancelled.
async fn run_controller(cluster: &Cluster, options: RenderOptions) {
    wait_for_crd(cluster).await;
    let cache = Arc::new(Cache::default());
    let (queue, mut queued) = mpsc::channel(QUEUE_CAPACITY);
    let _informers = informer::start(cluster, &cache, &queue).await;
    let controller = Controller::new_with(
        cluster.watched(&cluster::nginxlb_resource()),
        watcher::Config::default(),
        cluster::nginxlb_resource(),
    )
    .with_config(controller::Config::default().concurrency(CONCURRENCY))
    .reconcile_on(stream::poll_fn(move |cx| queued.poll_recv(cx)));
    let resources = controller.store();
    let endpoints = EndpointWatches::new(queue.clone());
    let shared = Shared { cluster: cluster.clone(), cache, endpoints, options };
    let reconciler = Arc::new(Reconciler::new(shared));
    tracing::info!(namespace = cluster.namespace.as_deref().unwrap_or("all"), "watching");

    // The reconciler chooses its own backoff, so it reports no error to kube. After a panic, the
    // resource is requeued at the usual period.
    let reconciles = controller.run(
        async |object, reconciler: Arc<Reconciler>| {
            let delay = catch_panic(reconciler.reconcile(&object)).await;
            Ok::<_, Infallible>(Action::requeue(delay.unwrap_or(reconcile::RESYNC_PERIOD)))
        },
        |_, never, _| match *never {},
        reconciler.clone(),
    );
    let reconciles = reconciles.for_each(async |outcome| {
        if let Err(controller::Error::QueueError(error)) = outcome {
            warn_throttled!("cannot watch NginxLB resources: {error}");
        }
    });
    let clean_up = async {
        loop {
            tokio::time::sleep(CLEANUP_INTERVAL).await;
            reconciler.forget_deleted(&resources.state());
        }
    };
    tokio::select! {
        () = reconciles => {}
        () = clean_up => {}
    }
}

/// Waits until `NginxLB` resources can be listed. An installer may start the controller before it
/// creates the CRD.
async fn wait_for_crd(cluster: &Cluster) {
    let resources = cluster.watched(&cluster::nginxlb_resource());
    let mut last_logged = String::new();
    while let Err(error) = resources.list_metadata(&ListParams::default().limit(1)).await {
        let cause = if cluster::status_code(&error) == Some(404) {
            "the CRD is not established yet".to_owned()
        } else {
            cluster::error_message(&error)
        };
        if cause != last_logged {
            tracing::info!("waiting: {cause}");
            last_logged = cause;
        }
        tokio::time::sleep(CRD_POLL_INTERVAL).await;
    }
}

/// The number of resources that are reconciled at once. An unresponsive pod blocks a reconcile for
/// two seconds, so a smaller value would let a few such pods delay every other resource.
const CONCURRENCY: u16 = 16;

/// Bounds the reconcile requests that the informers have queued. An informer waits while the queue
/// is full, so no request is lost.
const QUEUE_CAPACITY: usize = 1024;

/// How often the state of deleted resources is dropped. The `resources` gauge is at most this old.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(5);

/// Bounds the delay between the creation of the CRD and the first reconcile.
const CRD_POLL_INTERVAL: Duration = Duration::from_secs(2);
