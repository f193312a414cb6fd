//! One informer for each kind of child. It lists and watches the objects that have our label,
//! keeps the cache up to date, and queues a reconcile for the owner of each object that changes.
//! Autoscalers have no such label, so all of them are watched.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use kube::{
    Api, ResourceExt,
    api::DynamicObject,
    runtime::{
        WatchStreamExt,
        reflector::ObjectRef,
        utils::Backoff,
        watcher::{self, DefaultBackoff, Event, watcher},
    },
};
use tokio::sync::{mpsc, oneshot};

use super::{
    cache::{Cache, ObjectKey, OwnerKey},
    cluster::{self, Cluster},
    object::CachedObject,
};
use crate::{
    nginxlb::{Exposure, Kind, names},
    observe::warn_throttled,
    runtime::{LONG_RESTART_DELAY, Task, restart_on_panic},
};

pub type ReconcileQueue = mpsc::Sender<ObjectRef<DynamicObject>>;

struct Informer {
    kind: Kind,
    cluster: Cluster,
    cache: Arc<Cache>,
    queue: ReconcileQueue,
    /// Present until the first list is complete. Dropping it wakes [`start`].
    initial_sync: Option<oneshot::Sender<()>>,
}

/// Starts the informers, and waits until the cache has synced. A reconcile that saw only a part of
/// the cache would report a healthy resource as not ready.
pub async fn start(cluster: &Cluster, cache: &Arc<Cache>, queue: &ReconcileQueue) -> Vec<Task> {
    let mut tasks = Vec::new();
    for kind in Kind::ALL {
        let (initial_sync, synced) = oneshot::channel();
        let mut informer = Informer {
            kind,
            cluster: cluster.clone(),
            cache: cache.clone(),
            queue: queue.clone(),
            initial_sync: Some(initial_sync),
        };
        tasks.push(Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
            if kind == Kind::Route {
                informer.watch_while_served().await
            } else {
                informer.watch().await
            }
        })));
        let _ = synced.await;
    }
    tasks
}

/// Lists and then watches the objects that `config` selects, and starts again after an error.
pub fn watch(
    api: Api<DynamicObject>,
    config: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<DynamicObject>>> {
    watcher(api, config.page_size(cluster::PAGE_SIZE)).backoff(NoResetBackoff::default())
}

pub async fn request_reconcile(queue: &ReconcileQueue, namespace: &str, name: &str) {
    let resource = ObjectRef::new_with(name, cluster::nginxlb_resource());
    let _ = queue.send(resource.within(namespace)).await;
}

impl Informer {
    async fn watch(&mut self) {
        let kind = self.kind;
        let mut config = watcher::Config::default();
        if kind != Kind::HorizontalPodAutoscaler {
            let (label, value) = names::MANAGED_BY;
            config = config.labels(&format!("{label}={value}"));
        }
        let api = self.cluster.watched(&cluster::api_resource(kind));
        let mut events = pin!(watch(api, config));
        // The objects of the list in progress. Any other cached object has been deleted.
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            let affected = match event {
                Ok(Event::Apply(object)) => self.store(&object),
                Ok(Event::Delete(object)) => self.cache.put(&self.key(&object), None),
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    listed.insert(self.key(&object));
                    self.store(&object)
                }
                Ok(Event::InitDone) => {
                    self.initial_sync = None;
                    self.cache.retain(kind, &std::mem::take(&mut listed))
                }
                Err(error) => {
                    warn_throttled!(%kind, "the watch failed, and will be retried: {error}");
                    // The roles of the first release lack these kinds, and most resources need neither.
                    let is_optional =
                        matches!(kind, Kind::DaemonSet | Kind::HorizontalPodAutoscaler);
                    if is_optional && is_forbidden(&error) {
                        self.initial_sync = None;
                    }
                    continue;
                }
            };
            // The first list queues nothing, because every resource is reconciled once at startup.
            if self.initial_sync.is_some() {
                continue;
            }
            for (namespace, name) in affected {
                request_reconcile(&self.queue, &namespace, &name).await;
            }
        }
    }

    /// Watches Routes whenever the cluster serves their API, which can be installed or removed at
    /// any time. Each resource switches between Routes and Ingresses at its next reconcile.
    async fn watch_while_served(&mut self) {
        let cluster = self.cluster.clone();
        loop {
            self.wait_for_route_api().await;
            self.cache.set_exposure(Exposure::Route);
            let api_removed = async {
                while serves_routes(&cluster).await != Some(false) {
                    tokio::time::sleep(REMOVAL_CHECK_INTERVAL).await;
                }
            };
            tokio::select! {
                () = self.watch() => {}
                () = api_removed => {}
            }
            self.cache.set_exposure(Exposure::Ingress);
            self.cache.retain(Kind::Route, &HashSet::new());
        }
    }

    async fn wait_for_route_api(&mut self) {
        loop {
            match serves_routes(&self.cluster).await {
                Some(true) => return,
                // Without the API there are no Routes to list, so the cache is in sync.
                Some(false) => self.initial_sync = None,
                None => {}
            }
            tokio::time::sleep(DISCOVERY_INTERVAL).await;
        }
    }

    /// Caches `object`, and returns the resources to reconcile.
    fn store(&self, object: &DynamicObject) -> Vec<OwnerKey> {
        let cached = CachedObject::new(self.kind, &cluster::to_json(object));
        self.cache.put(&self.key(object), Some(cached))
    }

    fn key(&self, object: &DynamicObject) -> ObjectKey {
        ObjectKey {
            kind: self.kind,
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
        }
    }
}

/// Returns the error of the request that was to start a list or a watch.
pub fn request_error(error: &watcher::Error) -> Option<&kube::Error> {
    match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => {
            Some(error)
        }
        _ => None,
    }
}

pub fn is_forbidden(error: &watcher::Error) -> bool {
    // kube passes the refusal of a watch on as that watch's only event.
    matches!(error, watcher::Error::WatchError(status) if status.code == 403)
        || request_error(error).and_then(cluster::status_code) == Some(403)
}

/// Returns whether the cluster has the Route API, or `None` if discovery fails. This reads the list
/// of API groups, which still includes a group whose server is temporarily down.
async fn serves_routes(cluster: &Cluster) -> Option<bool> {
    let groups = match cluster::with_timeout(cluster.client.list_api_groups()).await {
        Ok(list) => list.groups,
        Err(error) => {
            warn_throttled!(
                "cannot list the cluster's API groups: {}",
                cluster::error_message(&error)
            );
            return None;
        }
    };
    let mut versions = groups.iter().flat_map(|group| &group.versions);
    Some(versions.any(|version| version.group_version == Kind::Route.api_version()))
}

/// kube's default backoff, except that it ignores explicit resets. kube resets the backoff at the
/// start of each list, so it would retry a failing list every second. The inner backoff still
/// resets itself after two minutes without a failure.
#[derive(Default)]
struct NoResetBackoff(DefaultBackoff);

impl Iterator for NoResetBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.0.next()
    }
}

impl Backoff for NoResetBackoff {
    fn reset(&mut self) {}
}

/// Bounds how long a newly installed Route API goes unnoticed. Each check is one request.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);

/// Bounds how long the removal of the Route API goes unnoticed. That is rare, so it is checked for
/// less often.
const REMOVAL_CHECK_INTERVAL: Duration = Duration::from_secs(30);
