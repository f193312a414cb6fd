//! The Kubernetes controller. It keeps the objects of each `NginxLB` as `nginxlb/` renders them, and reports on them.
//!
//! `reconcile.rs` is one pass over one resource. It reads from `cache.rs`, writes through `apply.rs`, asks the
//! pods in `pods.rs`, and sums up in `verdict.rs`.

mod admin;
mod apply;
mod cache;
mod cluster;
mod handover;
mod leader;
mod metrics;
mod pods;
mod publish;
mod reconcile;
mod seen;
mod takeover;
mod verdict;
mod watch;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use kube::runtime::{
    Controller,
    controller::{self, Action},
    watcher,
};
use tokio::sync::mpsc;

use self::{
    cache::Cache, cluster::Cluster, leader::Leadership, metrics::Metrics, reconcile::Reconciler,
};
use crate::{
    config::ListenAddress, nginxlb::Surroundings, observe::warn_rarely, runtime::contained,
};

pub struct Settings {
    pub surroundings: Surroundings,
    /// `None` is all of them.
    pub namespace: Option<String>,
    pub admin: Option<ListenAddress>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("found no cluster; set KUBECONFIG, or run in a pod: {0}")]
    NoCluster(Box<kube::Error>),
    #[error("cannot open the admin listener: {0}")]
    Admin(String),
    #[error("could not renew the Lease, so another controller may have taken over")]
    LeadershipLost,
}

/// Returns once `stop` has.
pub async fn run(settings: Settings, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let metrics = Arc::new(Metrics::default());
    let _admin = settings
        .admin
        .map(|address| admin::serve(address, metrics.clone()))
        .transpose()
        .map_err(Error::Admin)?;
    let client = cluster::connect().await.map_err(|error| Error::NoCluster(error.into()))?;
    let cluster = Cluster { client, namespace: settings.namespace, metrics };
    let leadership = Leadership::new(&cluster);
    let lead = async {
        let since = leadership.acquire().await;
        tokio::select! {
            () = leadership.keep(since) => {}
            () = work(&cluster, settings.surroundings) => {}
        }
    };
    tokio::select! {
        () = lead => return Err(Error::LeadershipLost),
        () = stop => {}
    }
    leadership.release().await;
    Ok(())
}

async fn work(cluster: &Cluster, surroundings: Surroundings) {
    await_crd(cluster).await;
    let (cache, (changes, mut changed)) = (Arc::new(Cache::default()), mpsc::channel(1024));
    let _watches = watch::start(cluster, &cache, &changes).await;
    let controller = Controller::new_with(
        cluster.all(&cluster::resource_type()),
        watcher::Config::default(),
        cluster::resource_type(),
    )
    .with_config(controller::Config::default().concurrency(CONCURRENCY))
    .reconcile_on(stream::poll_fn(move |cx| changed.poll_recv(cx)));
    let (resources, reconciler) =
        (controller.store(), Arc::new(Reconciler::new(cluster.clone(), cache, surroundings)));
    tracing::info!(namespace = cluster.namespace.as_deref().unwrap_or("all"), "watching");

    let passes = controller.run(
        async |object, reconciler: Arc<Reconciler>| {
            let pause = contained(reconciler.pass(&object)).await;
            Ok::<_, Infallible>(Action::requeue(pause.unwrap_or(reconcile::AT_REST)))
        },
        |_, never, _| match *never {},
        reconciler.clone(),
    );
    let passes = passes.for_each(async |outcome| {
        if let Err(controller::Error::QueueError(error)) = outcome {
            warn_rarely!("cannot watch the resources: {error}");
        }
    });
    let tidy = async {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            reconciler.forget_all_but(&resources.state());
        }
    };
    tokio::select! {
        () = passes => {}
        () = tidy => {}
    }
}

/// An installer may start the controller first.
async fn await_crd(cluster: &Cluster) {
    let (resources, mut said) = (cluster.all(&cluster::resource_type()), String::new());
    while let Err(error) = resources.list_metadata(&kube::api::ListParams::default().limit(1)).await
    {
        let cause = if cluster::code(&error) == Some(404) {
            "the CRD is not established yet".to_owned()
        } else {
            cluster::words(&error)
        };
        if cause != said {
            tracing::info!("waiting: {cause}");
            said = cause;
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// Resources that are worked on at once. A pod that does not answer holds one place for two seconds.
const CONCURRENCY: u16 = 16;
