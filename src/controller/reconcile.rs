//! The reconciler. It keeps each resource's state between reconciles, and decides when to requeue.
//!
//! kube never runs two reconciles of one resource at the same time.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use kube::{ResourceExt, api::DynamicObject};

use super::{
    cluster,
    sync::{Progress, ResourceSync, Shared, SyncState},
    takeover::Takeover,
};
use crate::observe::warn_throttled;

pub struct Reconciler {
    shared: Shared,
    /// The state of each resource, by uid. A reconcile removes its entry while it runs.
    states: Mutex<HashMap<String, ResourceState>>,
}

/// What the reconciler remembers about one resource. This only saves requests: a new leader starts
/// without it, and reaches the same result.
#[derive(Default)]
struct ResourceState {
    sync: SyncState,
    takeover: Takeover,
    not_ready: Option<NotReady>,
}

/// A generation of the spec that is not ready yet, and when it was first found not to be.
struct NotReady {
    generation: i64,
    since: Instant,
}

impl Reconciler {
    pub fn new(shared: Shared) -> Self {
        Self { shared, states: Mutex::default() }
    }

    /// Reconciles one resource, and returns the delay after which to requeue it. A change to the
    /// resource or to one of its children starts a reconcile sooner.
    pub async fn reconcile(&self, object: &DynamicObject) -> Duration {
        // The garbage collector deletes the children of a deleted resource.
        if object.metadata.deletion_timestamp.is_some() {
            return RESYNC_PERIOD;
        }
        let uid = object.uid().unwrap_or_default();
        let mut state = self.states().remove(&uid).unwrap_or_default();

        let sync = ResourceSync::new(&self.shared, object, &mut state.sync).await;
        // This is `ResourceSync::run`, unless the earlier operator has left something to migrate.
        let outcome = state.takeover.run(sync).await;

        match &outcome {
            Ok(_) => self.shared.cluster.metrics.successful_reconciles.add(1),
            Err(error) => {
                self.shared.cluster.metrics.failed_reconciles.add(1);
                warn_throttled!(
                    namespace = object.namespace(),
                    name = object.name_any(),
                    "reconcile failed, and will be retried: {}",
                    cluster::error_message(error)
                );
            }
        }
        let delay = match outcome {
            Ok(Progress::Done) => {
                state.not_ready = None;
                RESYNC_PERIOD
            }
            Ok(Progress::Refreshing) => MIN_REQUEUE_DELAY,
            Ok(Progress::Pending) | Err(_) => {
                state.backoff(object.metadata.generation.unwrap_or_default())
            }
        };
        self.states().insert(uid, state);
        delay
    }

    /// Drops the state of every resource that is not in `resources`, and updates the gauge.
    pub fn forget_deleted(&self, resources: &[Arc<DynamicObject>]) {
        let uids: HashSet<_> =
            resources.iter().filter_map(|resource| resource.metadata.uid.as_ref()).collect();
        self.states().retain(|uid, _| uids.contains(uid));
        self.shared.cluster.metrics.set_resources(resources.len());
    }

    fn states(&self) -> MutexGuard<'_, HashMap<String, ResourceState>> {
        self.states.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResourceState {
    /// Returns the requeue delay for a resource that is not ready. The delay is a quarter of the
    /// time that this generation has not been ready: the longer that is, the less likely the
    /// resource is to become ready soon.
    fn backoff(&mut self, generation: i64) -> Duration {
        let since = match &self.not_ready {
            Some(not_ready) if not_ready.generation == generation => not_ready.since,
            _ => Instant::now(),
        };
        self.not_ready = Some(NotReady { generation, since });
        (since.elapsed() / 4).clamp(MIN_REQUEUE_DELAY, RESYNC_PERIOD)
    }
}

/// How often a ready resource is reconciled. No watch reports that an upstream has gone down, so
/// this bounds how stale the `UpstreamsHealthy` condition can be.
pub const RESYNC_PERIOD: Duration = Duration::from_secs(10);

/// The shortest requeue delay. No watch reports that a pod has loaded a config, so a longer one
/// would delay `Ready` after each edit. A shorter one would query the pods more often.
const MIN_REQUEUE_DELAY: Duration = Duration::from_millis(300);
