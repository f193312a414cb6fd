//! Renders all the child objects of one resource.

use std::{collections::BTreeSet, ops::Range};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    checks,
    config::{self, RenderedConfig, RunLocation},
    hostname,
    kind::Kind,
    manifest::DesiredObject,
    names,
    options::RenderOptions,
    pod::PodTemplate,
    resource::{InvalidSpec, Resource},
    service_port::ServicePort,
    services,
    spec::{Port, Transport},
    workload::{self, UpdateOrder},
};
use crate::config::{file_hash, toml};

/// What the cluster should contain for one resource.
#[derive(Clone, Default)]
pub struct DesiredState {
    /// The objects, in the order in which to apply them, which is the order of [`Kind`].
    pub objects: Vec<DesiredObject>,
    /// The SHA-256 of the config. A pod reports it on `/status` once it serves that config.
    pub sha256: String,
    /// The number of pods, or `None` if a `DaemonSet` decides it.
    pub size: Option<u32>,
    pub uses_host_network: bool,
    /// The ports of Services whose pods are upstreams. The `ConfigMap` has a list for each, which
    /// is empty until [`Self::set_upstream_list`] fills it.
    pub service_ports: BTreeSet<ServicePort>,
}

impl DesiredState {
    pub fn contains(&self, kind: Kind, name: &str) -> bool {
        self.objects.iter().any(|object| object.kind == kind && object.name == name)
    }

    /// Returns the kind of the object that runs the pods.
    pub fn workload_kind(&self) -> Kind {
        if self.size.is_some() { Kind::Deployment } else { Kind::DaemonSet }
    }

    /// Makes a rolling update start each new pod before it stops an old one.
    pub fn start_new_pods_first(&mut self) {
        let kind = self.workload_kind();
        for object in self.objects.iter_mut().filter(|object| object.kind == kind) {
            workload::set_update_order(kind, &mut object.manifest["spec"], UpdateOrder::StartFirst);
        }
    }

    pub fn set_upstream_list(&mut self, port: &ServicePort, list: &str) {
        for object in self.objects.iter_mut().filter(|object| object.kind == Kind::ConfigMap) {
            object.manifest["data"][port.list_key()] = list.into();
        }
    }
}

impl Resource {
    /// Validates the spec, and renders the resource's objects.
    pub fn desired_state(&self, options: &RenderOptions) -> Result<DesiredState, InvalidSpec> {
        checks::check(self, options)?;
        let admin_port = self.admin_port()?;
        let RenderedConfig { config, mounts, service_ports } =
            config::render(&[self], RunLocation::Pod { admin_port })?;
        let text =
            toml::print(&config).map_err(|error| InvalidSpec::one(format!("spec: {error}")))?;
        let mut config_map = json!({ "data": { names::CONFIG_KEY: text } });
        for port in &service_ports {
            config_map["data"][port.list_key()] = "# The controller lists the pods here.\n".into();
        }

        let config_map_name = names::config_map(&self.name);
        let mut objects = vec![self.object(options, Kind::ConfigMap, config_map_name, config_map)];
        let template = PodTemplate { resource: self, options, admin_port, mounts: &mounts };
        objects.extend(workload::objects(&template));
        let groups = services::groups(self);
        objects.extend(groups.iter().map(|group| group.service(options)));
        for entry in &self.spec.loadbalancers {
            objects.extend(hostname::route_or_ingress(self, entry, options));
        }
        Ok(DesiredState {
            objects,
            sha256: file_hash(&text),
            size: if self.spec.daemon_set { None } else { Some(self.spec.size) },
            uses_host_network: self.spec.host_network,
            service_ports,
        })
    }

    /// Returns whether the spec has TOML of its author's own, which can take long to validate.
    pub fn has_fragments(&self) -> bool {
        self.spec.loadbalancers.iter().any(|entry| entry.config.is_some())
    }

    /// Returns `adminPort`, or else the first TCP port from the default up that no entry listens on.
    fn admin_port(&self) -> Result<u16, InvalidSpec> {
        let is_taken = |port: u16| {
            self.spec.loadbalancers.iter().any(|entry| {
                entry.port.get() == port && entry.transports().contains(&Transport::Tcp)
            })
        };
        match self.spec.admin_port.map(Port::get) {
            Some(port) if is_taken(port) => Err(InvalidSpec::one(format!(
                "spec.adminPort: an entry listens on port {port}; choose another"
            ))),
            Some(port) => Ok(port),
            None => Ok((self.default_admin_port()..u16::MAX)
                .find(|&port| !is_taken(port))
                .unwrap_or(u16::MAX)),
        }
    }

    /// On the host's network, the pods of different resources share the ports of a node. So the
    /// default there is derived from the resource's name.
    fn default_admin_port(&self) -> u16 {
        if !self.spec.host_network {
            return DEFAULT_ADMIN_PORT;
        }
        let hash = Sha256::digest(format!(
            "{}/{}",
            self.namespace.as_deref().unwrap_or_default(),
            self.name
        ));
        HOST_ADMIN_PORTS.start
            + u16::from_be_bytes([hash[0], hash[1]])
                % (HOST_ADMIN_PORTS.end - HOST_ADMIN_PORTS.start)
    }
}

/// The port that `evenkeel status` tries by default.
const DEFAULT_ADMIN_PORT: u16 = 9900;

/// These lie above the ports of Kubernetes' own daemons, and below node ports and ephemeral ports.
const HOST_ADMIN_PORTS: Range<u16> = 20_000..30_000;
