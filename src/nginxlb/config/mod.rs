//! Renders the entries of resources as a [`Config`].
//!
//! Only settings that differ from the defaults are set, so that a pod of an older release can load
//! the config as long as the resource uses no newer feature.

mod context;
mod entry;
mod listener;
mod pool;
mod upstream_host;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt::Display,
    time::Duration,
};

pub use self::context::RunLocation;
use self::{context::References, entry::EntryRenderer};
use super::{
    field, fragment,
    mounts::{Mount, Mounts},
    resource::{InvalidSpec, Resource},
    service_port::ServicePort,
};
use crate::config::{Admin, Config, ConfigDuration, KeyPath, ListenAddress, Name, UsedBy};

/// A valid config, and what its pods need beside it.
pub struct RenderedConfig {
    pub config: Config,
    pub mounts: BTreeSet<Mount>,
    /// The ports whose lists of upstreams the config refers to.
    pub service_ports: BTreeSet<ServicePort>,
}

/// The field that a table of the config came from, for error messages.
#[derive(Clone)]
struct Origin {
    field: String,
    /// Whether the table has keys from a fragment, whose author knows them by their TOML names.
    has_fragment: bool,
}

/// Renders and validates one config for all `resources`. If there are several, the names of their
/// listeners and pools, and their error messages, begin with the resource's name.
pub fn render(
    resources: &[&Resource],
    location: RunLocation,
) -> Result<RenderedConfig, InvalidSpec> {
    let mut config = Config::default();
    if let (RunLocation::Pod { admin_port }, [resource]) = (location, resources) {
        add_pod_settings(&mut config, resource, admin_port).map_err(InvalidSpec::one)?;
    }
    let mut references = References {
        mounts: Mounts::new(location != RunLocation::Local),
        service_ports: BTreeSet::new(),
    };
    let mut errors = Vec::new();
    let mut origins = HashMap::new();
    for &resource in resources {
        let prefix = (resources.len() > 1).then_some(resource.name.as_str());
        for (index, entry) in resource.spec.loadbalancers.iter().enumerate() {
            let mut field = format!("spec.loadbalancers[{index}] ({entry})");
            if let Some(prefix) = prefix {
                field = format!("{prefix}: {field}");
            }
            let renderer = EntryRenderer { resource, entry, location, references: &mut references };
            let origin = Origin { field, has_fragment: entry.config.is_some() };
            let added = renderer.render(prefix).and_then(|part| {
                origin.record(&mut origins, &part, config.listeners.len(), entry.routes.len());
                append(&mut config, part)
            });
            if let Err(error) = added {
                errors.push(format!("{}: {error}", origin.field));
            }
        }
    }
    if !errors.is_empty() {
        return Err(InvalidSpec(errors));
    }
    if config.listeners.is_empty() {
        return Err(InvalidSpec::one("spec.loadbalancers: expected at least one entry".to_owned()));
    }
    validate(&config, &origins)?;
    Ok(RenderedConfig {
        config,
        mounts: references.mounts.used,
        service_ports: references.service_ports,
    })
}

fn add_pod_settings(
    config: &mut Config,
    resource: &Resource,
    admin_port: u16,
) -> Result<(), String> {
    config.admin = Some(Admin::new(ListenAddress::AllAddresses(admin_port)));
    // Kubernetes removes a pod's endpoints only after it has told the pod to stop, so the pod has
    // to keep accepting for a while.
    config.shutdown.delay = ConfigDuration(Duration::from_secs(5));
    if resource.spec.host_network {
        config.user = Some(Name::generated(IMAGE_USER));
    }
    let interfaces = resource.spec.fast_path.iter().flat_map(|fast_path| &fast_path.interfaces);
    for (index, name) in interfaces.enumerate() {
        let field = format!("spec.fastPath.interfaces[{index}]");
        config.fast_path.interfaces.push(field::convert(&field, name.clone())?);
    }
    Ok(())
}

impl Origin {
    /// Records this origin for the tables of `part`, whose listener gets `index` in the whole
    /// config. That listener's routes end with the `field_route_count` from the entry's `routes`.
    fn record(
        &self,
        origins: &mut HashMap<KeyPath, Self>,
        part: &Config,
        index: usize,
        field_route_count: usize,
    ) {
        let path = KeyPath::of("listener").index(index);
        let all_routes = part.listeners.first().map_or(0, |listener| listener.routes.len());
        for (field_index, position) in
            (all_routes.saturating_sub(field_route_count)..all_routes).enumerate()
        {
            let field = format!("{}: routes[{field_index}]", self.field);
            origins.insert(path.key("route").index(position), Self { field, has_fragment: false });
        }
        origins.insert(path, self.clone());
        let mut record_named = |kind: &str, name: &dyn Display| {
            origins.insert(KeyPath::of(kind).key(&name.to_string()), self.clone());
        };
        part.pools.keys().for_each(|name| record_named("pool", name));
        part.limits.keys().for_each(|name| record_named("limit", name));
        part.variables.keys().for_each(|name| record_named("variable", name));
        part.caches.keys().for_each(|name| record_named("cache", name));
    }
}

/// Adds the config of one entry to `config`.
fn append(config: &mut Config, part: Config) -> Result<(), String> {
    config.listeners.extend(part.listeners);
    append_named("pool", &mut config.pools, part.pools)?;
    append_named("limit", &mut config.limits, part.limits)?;
    append_named("variable", &mut config.variables, part.variables)?;
    append_named("cache", &mut config.caches, part.caches)
}

/// Two entries may define the same name if they give it the same settings, as they do when one
/// fragment is used for both port 80 and port 443.
fn append_named<K: Ord + Display, V: PartialEq>(
    kind: &str,
    all: &mut BTreeMap<K, V>,
    added: BTreeMap<K, V>,
) -> Result<(), String> {
    for (name, table) in added {
        if all.get(&name).is_some_and(|existing| *existing != table) {
            return Err(format!("another entry has a different {kind} named `{name}`; rename one"));
        }
        all.insert(name, table);
    }
    Ok(())
}

/// Validates `config` as a pod would, and attributes each error to the field that it is about.
fn validate(config: &Config, origins: &HashMap<KeyPath, Origin>) -> Result<(), InvalidSpec> {
    let mut errors = Vec::new();
    for problem in config.problems(UsedBy::Binary) {
        let place = match problem.path.ancestors().find_map(|(path, _)| origins.get(&path)) {
            Some(Origin { field, has_fragment: true }) => {
                format!("{field}: {}", fragment::written_path(&problem.path))
            }
            Some(Origin { field, .. }) => field.clone(),
            None => "spec".to_owned(),
        };
        errors.push(format!("{place}: {}", problem.message));
    }
    if errors.is_empty() { Ok(()) } else { Err(InvalidSpec(errors)) }
}

/// The user and group of the image. A pod on the host's network starts as root, and switches to it.
const IMAGE_USER: &str = "65532:65532";
