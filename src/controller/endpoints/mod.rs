//! Follows the pods behind the Services that resources name as upstreams.
//!
//! A namespace's Services and `EndpointSlice`s are watched only while one of its resources needs
//! them. A change queues a reconcile, which writes the new lists into the resource's `ConfigMap`.
//! The balancer pods read them from there, and so need no access to the API server.

mod list;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    pin::pin,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::{self, Event},
};
use serde_json::Value;
use tokio::sync::watch;

pub use self::list::ListFile;
use self::list::{Service, Slice};
use super::{
    cluster::{self, Cluster},
    informer::{self, ReconcileQueue},
    owner::Owner,
};
use crate::{
    nginxlb::{Kind, ServicePort},
    observe::warn_throttled,
    runtime::{LONG_RESTART_DELAY, Task, restart_on_panic},
};

pub type ListsByPort = BTreeMap<ServicePort, ListFile>;

/// The watches of all namespaces.
pub struct EndpointWatches {
    queue: ReconcileQueue,
    by_namespace: Mutex<HashMap<String, Weak<NamespaceWatch>>>,
}

/// One resource's interest in the Services of its namespace. The namespace is watched until its
/// last subscription is dropped.
pub struct Subscription {
    watch: Arc<NamespaceWatch>,
    /// The uid of the resource.
    uid: String,
}

struct NamespaceWatch {
    state: watch::Sender<State>,
    _tasks: [Task; 2],
}

#[derive(Default)]
struct State {
    services: Objects<Service>,
    slices: Objects<Slice>,
    /// The subscribed resources, by uid.
    subscribers: HashMap<String, Subscriber>,
}

/// The objects of one kind.
struct Objects<T> {
    /// It is `None` until they have been listed.
    by_name: Option<HashMap<String, T>>,
    /// The last error that keeps them from being current, and its time. New data clears it.
    error: Option<(String, Instant)>,
}

struct Subscriber {
    name: String,
    services: BTreeSet<String>,
}

/// A kind of object that the lists are made from.
trait Watched: PartialEq + Sized + 'static {
    fn api_resource() -> ApiResource;
    fn from_json(object: &Value) -> Self;
    fn service_name(&self) -> &str;
    fn objects(state: &mut State) -> &mut Objects<Self>;
}

/// Keeps the objects of one kind up to date in a namespace's state.
#[derive(Clone)]
struct Watcher {
    cluster: Cluster,
    namespace: String,
    state: watch::Sender<State>,
    queue: ReconcileQueue,
}

impl EndpointWatches {
    pub fn new(queue: ReconcileQueue) -> Self {
        Self { queue, by_namespace: Mutex::default() }
    }

    /// Subscribes `owner`, and starts to watch its namespace if no other resource has.
    pub fn subscribe(&self, owner: Owner<'_>) -> Subscription {
        let mut by_namespace = self.by_namespace.lock().unwrap_or_else(PoisonError::into_inner);
        by_namespace.retain(|_, watch| watch.strong_count() > 0);
        let watch =
            by_namespace.get(owner.namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
                let watcher = Watcher {
                    cluster: owner.cluster.clone(),
                    namespace: owner.namespace.to_owned(),
                    state: watch::Sender::default(),
                    queue: self.queue.clone(),
                };
                let tasks = [watcher.clone().spawn::<Service>(), watcher.clone().spawn::<Slice>()];
                let watch = Arc::new(NamespaceWatch { state: watcher.state, _tasks: tasks });
                by_namespace.insert(watcher.namespace, Arc::downgrade(&watch));
                watch
            });
        Subscription { watch, uid: owner.uid.to_owned() }
    }
}

impl Subscription {
    /// Returns the current list for each of `ports`. From now on, a change to one of their Services
    /// queues a reconcile of the resource `name`.
    ///
    /// This fails if the namespace cannot be listed or watched. An empty list in its place would stop all
    /// traffic.
    pub async fn lists(
        &self,
        name: &str,
        ports: BTreeSet<ServicePort>,
    ) -> Result<ListsByPort, String> {
        let services = ports.iter().map(|port| port.service.clone()).collect();
        self.watch.state.send_modify(|state| {
            state
                .subscribers
                .insert(self.uid.clone(), Subscriber { name: name.to_owned(), services });
        });
        let mut receiver = self.watch.state.subscribe();
        let has_result = |state: &State| state.services.has_result() && state.slices.has_result();
        let _ = tokio::time::timeout(LIST_TIMEOUT, receiver.wait_for(has_result)).await;

        let state = self.watch.state.borrow();
        let services = state.services.current()?;
        let slices = state.slices.current()?;
        let with_list = |port: ServicePort| {
            let list = ListFile::new(&port, services.get(&port.service), slices.values());
            (port, list)
        };
        Ok(ports.into_iter().map(with_list).collect())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.watch.state.send_modify(|state| {
            state.subscribers.remove(&self.uid);
        });
    }
}

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self { by_name: None, error: None }
    }
}

impl<T> Objects<T> {
    fn has_result(&self) -> bool {
        self.by_name.is_some() || self.error.is_some()
    }

    /// Returns the objects, or the reason why they are not known to be current.
    fn current(&self) -> Result<&HashMap<String, T>, String> {
        match (&self.by_name, &self.error) {
            (None, Some((cause, _))) => Err(cause.clone()),
            (_, Some((cause, time))) if time.elapsed() < ERROR_LIFETIME => Err(cause.clone()),
            (Some(objects), _) => Ok(objects),
            (None, None) => Err("the API server has not answered".to_owned()),
        }
    }
}

impl Watcher {
    fn spawn<T: Watched>(self) -> Task {
        Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || self.run::<T>().await))
    }

    async fn run<T: Watched>(&self) {
        let api = self.cluster.namespaced(&self.namespace, &T::api_resource());
        let mut events = pin!(informer::watch(api, watcher::Config::default()));
        // The old objects stay in use until a new list is complete.
        let mut listed = HashMap::new();
        while let Some(event) = events.next().await {
            let mut affected = Vec::new();
            self.state.send_modify(|state| affected = state.handle::<T>(event, &mut listed));
            for name in affected {
                informer::request_reconcile(&self.queue, &self.namespace, &name).await;
            }
        }
    }
}

impl State {
    /// Applies one event of a watch, and returns the names of the resources to reconcile. `listed`
    /// collects the objects of a list that is in progress.
    fn handle<T: Watched>(
        &mut self,
        event: watcher::Result<Event<DynamicObject>>,
        listed: &mut HashMap<String, T>,
    ) -> Vec<String> {
        let read = |object: &DynamicObject| T::from_json(&cluster::to_json(object));
        if event.as_ref().is_ok_and(|event| !matches!(event, Event::Init)) {
            T::objects(self).error = None;
        }
        match event {
            Ok(Event::Apply(object)) => return self.put(object.name_any(), Some(read(&object))),
            Ok(Event::Delete(object)) => return self.put::<T>(object.name_any(), None),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                listed.insert(object.name_any(), read(&object));
            }
            Ok(Event::InitDone) => {
                T::objects(self).by_name = Some(std::mem::take(listed));
                return self
                    .subscribers
                    .values()
                    .map(|subscriber| subscriber.name.clone())
                    .collect();
            }
            Err(error) => {
                warn_throttled!(
                    kind = T::api_resource().kind,
                    "the watch failed, and will be retried: {error}"
                );
                // After the first list, other errors pass by themselves, as when the API server restarts.
                let objects = T::objects(self);
                if objects.by_name.is_none() || informer::is_forbidden(&error) {
                    let cause = informer::request_error(&error)
                        .map_or_else(|| error.to_string(), cluster::error_message);
                    objects.error = Some((cause, Instant::now()));
                }
            }
        }
        Vec::new()
    }

    /// Stores or removes one object, and returns the names of the resources that this affects.
    fn put<T: Watched>(&mut self, name: String, object: Option<T>) -> Vec<String> {
        let Some(objects) = &mut T::objects(self).by_name else { return Vec::new() };
        let previous = objects.remove(&name);
        let mut services = BTreeSet::new();
        if previous != object {
            services.extend(
                previous.iter().chain(&object).map(|object| object.service_name().to_owned()),
            );
        }
        objects.extend(object.map(|object| (name, object)));
        let affected = self
            .subscribers
            .values()
            .filter(|subscriber| !subscriber.services.is_disjoint(&services));
        affected.map(|subscriber| subscriber.name.clone()).collect()
    }
}

impl Watched for Service {
    fn api_resource() -> ApiResource {
        cluster::api_resource(Kind::Service)
    }

    fn from_json(object: &Value) -> Self {
        Self::new(object)
    }

    fn service_name(&self) -> &str {
        &self.name
    }

    fn objects(state: &mut State) -> &mut Objects<Self> {
        &mut state.services
    }
}

impl Watched for Slice {
    fn api_resource() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("discovery.k8s.io", "v1", "EndpointSlice"))
    }

    fn from_json(object: &Value) -> Self {
        Self::new(object)
    }

    fn service_name(&self) -> &str {
        &self.service
    }

    fn objects(state: &mut State) -> &mut Objects<Self> {
        &mut state.slices
    }
}

/// How long a reconcile waits for the first list of a namespace. With a shorter wait, a slow API
/// server would make resources that are ready report an error after each start of the controller.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// A watch sends no event when it recovers. A failing watch reports again within a minute, so an
/// older error means that it has recovered.
const ERROR_LIFETIME: Duration = Duration::from_secs(70);
