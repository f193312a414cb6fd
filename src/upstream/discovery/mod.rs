//! DNS service discovery: resolves the host names and SRV names of upstreams, and resolves them
//! again when their TTL expires. It runs on the control thread.
//!
//! A name loses its addresses only when a name server says that it has none. After a timeout or a
//! server error, the last known addresses stay in use.

mod dns_config;
mod lookup;
mod on_demand;

use std::{
    cell::{OnceCell, RefCell},
    collections::{BTreeSet, HashMap, HashSet},
    mem::{self, Discriminant},
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::sync::{Notify, Semaphore};

#[cfg(feature = "unstable")]
pub use self::dns_config::parse_hosts;
pub use self::on_demand::OnDemandResolver;
use self::{
    dns_config::DnsConfigCache,
    lookup::{LastFqdn, LookupError, Record},
};
use crate::{
    config::{self, Endpoint, HostName, NameServer, NonZeroDuration, UpstreamAddress},
    runtime::{LONG_RESTART_DELAY, Task, restart_on_panic},
};

/// Keeps the addresses of the config's names up to date, with one task for each name.
#[derive(Default)]
pub struct Resolver {
    names: HashMap<WatchedName, (Rc<RefCell<NameState>>, Task)>,
    shared: Rc<Shared>,
    /// It is started when the first pool with a dynamic `address` needs it.
    on_demand: OnceCell<(OnDemandResolver, Task)>,
}

/// A name that is kept resolved. Pools that differ in `name_servers` or `name_ttl` resolve it
/// separately.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WatchedName {
    target: DnsTarget,
    servers: Option<Vec<NameServer>>,
    ttl: Option<NonZeroDuration>,
}

/// A name to resolve, with the kind of record to ask for.
#[derive(Clone, PartialEq, Eq, Hash)]
enum DnsTarget {
    Host(HostName),
    Srv(HostName),
}

/// One of the addresses that an entry of `upstreams` resolves to.
pub struct ResolvedAddress {
    pub address: Endpoint,
    /// The name that has this address. It is `None` if the entry is a literal address.
    pub host: Option<HostName>,
    /// The priority of the SRV record, or 0.
    pub priority: u16,
    /// The weight of the SRV record, or 1.
    pub weight: u16,
}

/// The state that the resolver shares with its tasks.
struct Shared {
    dns_config: RefCell<DnsConfigCache>,
    /// Signalled when the state of any name has changed.
    changed: Notify,
    /// Signalled when `[resolver]` has changed, so that every name is resolved again at once.
    outdated: Notify,
    /// Limits the concurrent lookups of the config's names.
    permits: Semaphore,
}

#[derive(Clone, PartialEq)]
enum NameState {
    /// The first lookup has not finished.
    Pending,
    Failed(String),
    Resolved(Vec<Record>),
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            dns_config: RefCell::default(),
            changed: Notify::new(),
            outdated: Notify::new(),
            permits: Semaphore::new(CONCURRENT_LOOKUPS),
        }
    }
}

impl WatchedName {
    /// Returns `None` for an address that needs no lookup.
    pub fn of(address: &UpstreamAddress, pool: &config::Pool) -> Option<Self> {
        let target = match address {
            UpstreamAddress::Host(name, _) => DnsTarget::Host(name.clone()),
            UpstreamAddress::Srv(name) => DnsTarget::Srv(name.clone()),
            UpstreamAddress::Ip(_) | UpstreamAddress::Unix(_) => return None,
        };
        Some(Self { target, servers: pool.name_servers.clone(), ttl: pool.name_ttl })
    }
}

impl DnsTarget {
    fn name(&self) -> &HostName {
        let (Self::Host(name) | Self::Srv(name)) = self;
        name
    }
}

impl ResolvedAddress {
    pub(super) fn literal(address: Endpoint) -> Self {
        Self { address, host: None, priority: 0, weight: 1 }
    }
}

impl Resolver {
    /// Starts resolving those of `names` that are new, and waits up to [`FIRST_ANSWER_WAIT`] for
    /// their first answers. So new upstreams usually have addresses when their config takes effect,
    /// but a slow name cannot block a reload.
    pub async fn watch(&mut self, settings: &config::Resolver, names: &HashSet<WatchedName>) {
        self.configure(settings);
        let mut new_states = Vec::new();
        for name in names {
            if self.names.contains_key(name) {
                continue;
            }
            let state = Rc::new(RefCell::new(NameState::Pending));
            let task = self.spawn_refresh_loop(name.clone(), state.clone());
            new_states.push(state.clone());
            self.names.insert(name.clone(), (state, task));
        }
        // The notification below makes the server compile its config again.
        if new_states.is_empty() {
            return;
        }
        let all_answered = async {
            for state in new_states {
                while *state.borrow() == NameState::Pending {
                    self.changed().await;
                }
            }
        };
        let _ = tokio::time::timeout(FIRST_ANSWER_WAIT, all_answered).await;
        // The wait may have consumed the notification for a change to another name, so repeat it.
        self.shared.changed.notify_one();
    }

    fn spawn_refresh_loop(&self, name: WatchedName, state: Rc<RefCell<NameState>>) -> Task {
        let shared = self.shared.clone();
        Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
            refresh_loop(&name, &state, &shared).await
        }))
    }

    /// Stops resolving all names other than `names`, and uses `settings` from now on.
    pub fn retain(&mut self, settings: &config::Resolver, names: &HashSet<WatchedName>) {
        self.names.retain(|name, _| names.contains(name));
        self.configure(settings);
    }

    fn configure(&self, settings: &config::Resolver) {
        if self.shared.dns_config.borrow_mut().configure(settings) {
            self.shared.outdated.notify_waiters();
        }
    }

    pub fn on_demand(&self) -> OnDemandResolver {
        let (resolver, _task) =
            self.on_demand.get_or_init(|| OnDemandResolver::start(self.shared.clone()));
        resolver.clone()
    }

    /// Waits until the addresses of some name may have changed.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    /// Returns the current addresses of `upstream`, or the reason why it has none.
    pub fn addresses(
        &self,
        upstream: &UpstreamAddress,
        pool: &config::Pool,
    ) -> Result<Vec<ResolvedAddress>, String> {
        let literal = |address| Ok(vec![ResolvedAddress::literal(address)]);
        let port = match upstream {
            UpstreamAddress::Ip(address) => return literal(Endpoint::Ip(*address)),
            UpstreamAddress::Unix(path) => return literal(Endpoint::Unix(path.clone())),
            UpstreamAddress::Host(_, port) => Some(*port),
            UpstreamAddress::Srv(_) => None,
        };
        let watched = WatchedName::of(upstream, pool).and_then(|name| self.names.get(&name));
        match watched.map_or(NameState::Pending, |(state, _)| state.borrow().clone()) {
            NameState::Pending => Err("the name is still being looked up".to_owned()),
            NameState::Failed(cause) => Err(format!("the name does not resolve: {cause}")),
            NameState::Resolved(records) => {
                let addresses = records.into_iter().map(|record| ResolvedAddress {
                    address: Endpoint::Ip((record.ip, port.unwrap_or(record.port)).into()),
                    host: Some(record.host),
                    priority: record.priority,
                    weight: record.weight,
                });
                Ok(addresses.collect())
            }
        }
    }
}

/// Resolves `name` into `state`, and again whenever the TTL expires or the settings change.
async fn refresh_loop(name: &WatchedName, state: &RefCell<NameState>, shared: &Shared) {
    let target = &name.target;
    let mut last_logged = None;
    let mut last_fqdn = LastFqdn::default();
    loop {
        let refresh_and_sleep = async {
            let permit = shared.permits.acquire().await;
            let old = match &*state.borrow() {
                NameState::Resolved(records) => records.clone(),
                NameState::Pending | NameState::Failed(_) => Vec::new(),
            };
            let mut dns = shared.dns_config.borrow_mut().current();
            if let Some(servers) = &name.servers {
                dns = Rc::new(dns.with_other_servers(servers));
            }
            let result = lookup::resolve(&dns, target, &mut last_fqdn, &old).await;
            drop(permit);

            let pause = match &result {
                Ok(_) if let Some(ttl) = name.ttl => ttl.get(),
                Ok((_, expires)) => expires.saturating_duration_since(Instant::now()).min(MAX_TTL),
                Err(_) => name.ttl.map_or(RETRY_DELAY, |ttl| ttl.get().min(RETRY_DELAY)),
            };
            let (new, error) = match result {
                Ok((records, _)) => {
                    log_address_changes(target.name(), &old, &records);
                    (NameState::Resolved(records), None)
                }
                Err(error @ LookupError::Temporary(_)) if !old.is_empty() => {
                    (NameState::Resolved(old), Some(error))
                }
                Err(error) => (NameState::Failed(error.to_string()), Some(error)),
            };
            log_transition(target.name(), &new, error, &mut last_logged);
            if *state.borrow() != new {
                state.replace(new);
                shared.changed.notify_one();
            }
            tokio::time::sleep(pause.max(MIN_TTL)).await;
        };
        tokio::select! {
            biased;
            () = shared.outdated.notified() => {}
            () = refresh_and_sleep => {}
        }
    }
}

fn log_address_changes(name: &HostName, old: &[Record], new: &[Record]) {
    let addresses = |records: &[Record]| -> BTreeSet<_> {
        records.iter().map(|record| (record.ip, record.port)).collect()
    };
    let old = addresses(old);
    let new = addresses(new);
    if old.is_empty() || old == new {
        return;
    }
    let added = format_addresses(new.difference(&old));
    let removed = format_addresses(old.difference(&new));
    tracing::info!(name = name.as_str(), added, removed, "a name's addresses have changed");
}

/// Lists the first [`MAX_LOGGED_ADDRESSES`] addresses, and says how many more there are.
fn format_addresses<'a>(mut addresses: impl Iterator<Item = &'a (IpAddr, u16)>) -> String {
    let shown = addresses.by_ref().take(MAX_LOGGED_ADDRESSES).map(|&(ip, port)| match port {
        0 => ip.to_string(),
        _ => SocketAddr::new(ip, port).to_string(),
    });
    let shown = shown.collect::<Vec<_>>().join(" ");
    match addresses.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Logs when a name starts or stops failing, or fails in another way. `last_logged` is the kind of
/// error that the previous lookup had, so a name that keeps failing is logged only once.
fn log_transition(
    name: &HostName,
    state: &NameState,
    error: Option<LookupError>,
    last_logged: &mut Option<Discriminant<LookupError>>,
) {
    let kind = error.as_ref().map(mem::discriminant);
    if *last_logged == kind {
        return;
    }
    *last_logged = kind;
    let name = name.as_str();
    match (error, state) {
        (None, _) => tracing::info!(name, "name resolves again"),
        (Some(cause), NameState::Resolved(_)) => {
            tracing::warn!(name, %cause, "cannot refresh a name; its last addresses stay")
        }
        (Some(cause), _) => tracing::warn!(name, %cause, "name does not resolve"),
    }
}

/// Keeps the log line short for a name with thousands of addresses.
const MAX_LOGGED_ADDRESSES: usize = 10;

/// A TTL of zero must not cause a busy loop.
const MIN_TTL: Duration = Duration::from_secs(1);

/// Longer TTLs are cut to this. It also bounds how long a change to the hosts file or to
/// resolv.conf goes unnoticed.
const MAX_TTL: Duration = Duration::from_secs(30);

/// The pause after a failed lookup. A shorter one would notice a recovery sooner, but would add
/// load to a name server that is already failing.
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The longest that a start or a reload waits for new names. A working name server answers well
/// within this.
const FIRST_ANSWER_WAIT: Duration = Duration::from_secs(2);

/// Bounds the file descriptors that lookups take, which is a socket or two for each.
const CONCURRENT_LOOKUPS: usize = 32;

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::runtime::local_runtime;

    #[test]
    fn a_config_without_new_names_reports_no_change_of_addresses() {
        local_runtime().unwrap().block_on(async {
            let mut resolver = Resolver::default();
            resolver.watch(&config::Resolver::default(), &HashSet::new()).await;
            assert!(resolver.changed().now_or_never().is_none());
        });
    }
}
