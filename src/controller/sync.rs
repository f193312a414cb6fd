//! The steps of one reconcile: render the desired state, delete the children that are not in it,
//! apply the rest, query the pods, and write the status.
//!
//! If the spec is invalid, only the lists of upstreams and the status are written.

use std::{collections::BTreeSet, sync::Arc};

use kube::api::DynamicObject;

use super::{
    apply::ApplyHistory,
    cache::{Cache, Children},
    cluster::Cluster,
    config_map,
    endpoints::{EndpointWatches, ListsByPort, Subscription},
    name_check::NameCheck,
    owner::Owner,
    pods,
    refresh::Refresher,
    render::{RenderedResource, Renderer},
    report::Findings,
    status::StatusWriter,
    succession,
    sync_error::SyncError,
};
use crate::nginxlb::{
    DesiredState, Exposure, Kind, RenderOptions, SourceCheck, Warning, status::ConditionStatus,
};

/// What the reconciles of all resources share.
pub struct Shared {
    pub cluster: Cluster,
    pub cache: Arc<Cache>,
    pub endpoints: EndpointWatches,
    pub options: RenderOptions,
}

/// One reconcile of one resource.
pub struct ResourceSync<'a> {
    pub owner: Owner<'a>,
    /// The rendered children, or the reason why none may be applied.
    pub desired: Result<DesiredState, SyncError>,
    /// The children that exist. They are copied from the cache, and updated by each apply.
    pub children: Children,
    pub exposure: Exposure,
    object: &'a DynamicObject,
    name_check: NameCheck,
    upstream_lists: ListsByPort,
    warnings: Vec<Warning>,
    source_checks: Vec<SourceCheck>,
    state: &'a mut SyncState,
}

/// What these steps remember from one reconcile of a resource to the next.
#[derive(Default)]
pub struct SyncState {
    renderer: Renderer,
    history: ApplyHistory,
    status_writer: StatusWriter,
    refresher: Refresher,
    /// The SHA-256 of the desired config, once every pod serves it.
    rolled_out_sha256: Option<String>,
    /// Present while the resource has a Service as an upstream.
    subscription: Option<Subscription>,
}

/// The result of a reconcile that got as far as writing the status.
pub struct SyncOutcome {
    /// The status of the `Ready` condition.
    pub ready: ConditionStatus,
    /// This is an error if the lists of upstreams could not be written, or the pods not refreshed.
    pub progress: kube::Result<Progress>,
}

/// Whether a resource needs another reconcile soon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// The resource is ready, and its pods have all the current lists of upstreams.
    Done,
    /// The kubelet has just been asked to refresh a pod.
    Refreshing,
    Pending,
}

impl<'a> ResourceSync<'a> {
    /// Renders the desired state of `object`, and reads its children from the cache.
    pub async fn new(
        shared: &'a Shared,
        object: &'a DynamicObject,
        state: &'a mut SyncState,
    ) -> Self {
        let owner = Owner::new(&shared.cluster, object);
        let exposure = shared.cache.exposure();
        let options = RenderOptions { exposure, ..shared.options.clone() };
        let RenderedResource { desired, warnings, source_checks } =
            state.renderer.render(object, options).await;
        let mut sync = Self {
            owner,
            desired,
            children: shared.cache.children(&(owner.namespace.to_owned(), owner.name.to_owned())),
            exposure,
            object,
            name_check: NameCheck::default(),
            upstream_lists: ListsByPort::new(),
            warnings,
            source_checks,
            state,
        };
        if let Ok(desired) = &mut sync.desired {
            // A pod that is not on the host's network holds no port of its node. So it can serve
            // until its replacement is ready, which Pod Security or a port in use may prevent.
            if pods::live_pods(&sync.children).any(|(_, pod)| !pod.uses_host_network) {
                desired.start_new_pods_first();
            }
            sync.name_check = NameCheck::run(owner, desired, &sync.children).await;
        }
        sync.read_upstream_lists(&shared.endpoints).await;
        sync
    }

    /// Runs every step. If pruning or a refresh fails, the status is still written before the error
    /// is returned.
    pub async fn run(mut self) -> kube::Result<Progress> {
        // Pruning comes first, because a node port may be moving from one Service to another.
        let pruned = self.prune().await;
        let outcome = self.apply_and_report().await?;
        pruned?;
        outcome.progress
    }

    /// Returns the desired state, or `None` if the spec is invalid or a name is taken. Nothing may be
    /// deleted then.
    pub fn desired_for_pruning(&self) -> Option<&DesiredState> {
        if self.name_check.clashes.is_empty() { self.desired.as_ref().ok() } else { None }
    }

    /// Deletes the children that are not in the desired state, unless they await a successor.
    pub async fn prune(&mut self) -> kube::Result<()> {
        let Some(desired) = self.desired_for_pruning() else { return Ok(()) };
        let mut obsolete = Vec::new();
        for ((kind, name), child) in &self.children {
            // An autoscaler is the user's, even if the user has made the resource its owner.
            if *kind != Kind::HorizontalPodAutoscaler
                && child.owner_uid == self.owner.uid
                && !child.is_terminating
                && !desired.contains(*kind, name)
                && !succession::awaits_successor(*kind, child, desired, &self.children)
            {
                obsolete.push((*kind, name.clone(), child.uid.clone()));
            }
        }
        for (kind, name, uid) in obsolete {
            self.owner.delete(kind, &name, &uid).await?;
            self.children.remove(&(kind, name));
        }
        Ok(())
    }

    /// Runs the steps that follow pruning. Fails only if the status cannot be written.
    pub async fn apply_and_report(&mut self) -> kube::Result<SyncOutcome> {
        let old_files = config_map::files(self.owner, &self.children).cloned();
        let errors = self.apply().await;
        // The apply may have created the successors that some children were waiting for.
        let mut result = self.prune().await;
        // While the spec is invalid, nothing is applied and the pods keep their last config. The
        // upstreams of that config still come and go.
        let lists = &self.upstream_lists;
        result = result.and(config_map::update_lists(self.owner, &mut self.children, lists).await);
        let files = config_map::files(self.owner, &self.children).cloned();
        let refresher = &mut self.state.refresher;
        // The pods are told before they are queried, because a query can take seconds.
        if let Some(files) = &files
            && old_files.is_some_and(|old| old != *files)
        {
            result = result.and(refresher.announce(self.owner, &self.children, files).await);
        }
        let pods = pods::query_all(&self.children).await;
        if let Some(files) = &files {
            result = result.and(refresher.retry(self.owner, &pods, files).await);
        }

        let findings = Findings {
            owner: self.owner,
            generation: self.object.metadata.generation.unwrap_or_default(),
            desired: self.desired.as_ref(),
            children: &self.children,
            errors: &errors,
            pods: &pods,
            upstream_lists: &self.upstream_lists,
            source_checks: &self.source_checks,
        };
        let (status, ready) = findings.status();
        let writer = &mut self.state.status_writer;
        writer.publish(self.owner.cluster, self.object, status).await?;
        let warnings = [self.warnings.clone(), findings.autoscaler_warnings()].concat();
        writer.warn_once(self.owner.cluster, self.object, warnings).await;

        if let Ok(desired) = &self.desired {
            self.state.rolled_out_sha256 =
                (ready != ConditionStatus::False).then(|| desired.sha256.clone());
        }
        let are_pods_current =
            files.is_some_and(|files| pods.iter().all(|pod| pod.has_loaded(&files)));
        let progress = if ready == ConditionStatus::True && are_pods_current {
            Progress::Done
        } else if self.state.refresher.is_in_progress() {
            Progress::Refreshing
        } else {
            Progress::Pending
        };
        Ok(SyncOutcome { ready, progress: result.map(|()| progress) })
    }

    /// Gets the lists of upstreams, and puts them into the desired state. The lists that are in the
    /// `ConfigMap` stay until the desired config is rolled out, because a pod with an older config
    /// still uses them.
    async fn read_upstream_lists(&mut self, endpoints: &EndpointWatches) {
        let rolled_out = self.state.rolled_out_sha256.as_ref();
        let mut ports = BTreeSet::new();
        if !self.desired.as_ref().is_ok_and(|desired| rolled_out == Some(&desired.sha256)) {
            ports = config_map::listed_ports(self.owner, &self.children);
        }
        ports.extend(self.desired.iter().flat_map(|desired| desired.service_ports.clone()));
        if ports.is_empty() {
            self.state.subscription = None;
            return;
        }
        let subscription =
            self.state.subscription.get_or_insert_with(|| endpoints.subscribe(self.owner));
        let lists = subscription.lists(self.owner.name, ports).await;
        match (lists, &mut self.desired) {
            (Ok(lists), desired) => {
                if let Ok(desired) = desired {
                    for (port, list) in &lists {
                        desired.set_upstream_list(port, &list.text);
                    }
                }
                self.upstream_lists = lists;
            }
            (Err(cause), Ok(desired)) if !desired.service_ports.is_empty() => {
                self.desired = Err(SyncError::endpoints_unknown(&cause));
            }
            (Err(_), _) => {}
        }
    }

    /// Applies the desired objects in order, and returns an error for each that was not applied.
    async fn apply(&mut self) -> Vec<SyncError> {
        let Ok(desired) = &self.desired else { return Vec::new() };
        self.state.history.retain(desired);
        let mut errors = self.name_check.clashes.clone();
        for object in &desired.objects {
            // A Route or an Ingress waits for our Service. A Service of the same name may belong
            // to someone else, and must not be exposed outside the cluster.
            if let Some(service) = &object.backend_service
                && !self.children.contains_key(&(Kind::Service, service.clone()))
            {
                errors.push(SyncError::waiting_for_service(object, service));
                continue;
            }
            let key = (object.kind, object.name.clone());
            let mut is_applied = false;
            if self.name_check.allows(object) {
                match self.state.history.ensure(self.owner, object, self.children.get(&key)).await {
                    Ok(child) => {
                        self.children.insert(key, child);
                        is_applied = true;
                    }
                    Err(error) => errors.push(error),
                }
            }
            // Nothing else is applied without the ConfigMap. The pods could mount someone else's
            // config, and a Service could send to a port that they do not serve.
            if object.kind == Kind::ConfigMap && !is_applied {
                break;
            }
        }
        errors
    }
}
