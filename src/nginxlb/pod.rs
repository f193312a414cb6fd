//! Renders the template of a resource's pods.
//!
//! The template depends on the entries only through what they mount and through the admin port, so
//! any other change to the entries restarts no pod.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    fragment::Fragment,
    mounts::Mount,
    names,
    options::RenderOptions,
    resource::Resource,
    spec::{Quantities, Resources},
};

pub struct PodTemplate<'a> {
    pub resource: &'a Resource,
    pub options: &'a RenderOptions,
    pub admin_port: u16,
    pub mounts: &'a BTreeSet<Mount>,
}

/// A volume of the pod, and where its container mounts it.
struct Volume {
    volume: Value,
    mount: Value,
}

impl PodTemplate<'_> {
    pub fn render(&self) -> Value {
        let Self { resource, options, .. } = *self;
        let mut annotations = resource.spec.pod_annotations.clone();
        annotations.insert(names::OWNER_ANNOTATION.to_owned(), resource.name.clone());
        if let Some(fast_path) = &resource.spec.fast_path {
            annotations
                .insert(names::FAST_PATH_ANNOTATION.to_owned(), fast_path.interfaces.join(","));
        }
        json!({
            "metadata": { "labels": resource.pod_labels(options), "annotations": annotations },
            "spec": self.pod_spec(),
        })
    }

    fn pod_spec(&self) -> Value {
        let spec = &self.resource.spec;
        let (volumes, mounts): (Vec<_>, Vec<_>) =
            self.volumes().into_iter().map(|own| (own.volume, own.mount)).unzip();
        let mut pod = json!({
            "containers": [self.container(&mounts)],
            "volumes": volumes,
            "serviceAccountName": spec.service_account_name,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": GRACE_PERIOD_SECONDS,
            "securityContext": self.pod_security_context(),
            "imagePullSecrets": pull_secrets(self.resource, self.options),
            "nodeSelector": spec.node_selector,
            "tolerations": spec.tolerations,
            "affinity": spec.affinity,
            "topologySpreadConstraints": spread_constraints(self.resource),
            "priorityClassName": spec.priority_class_name,
        });
        if spec.host_network {
            pod["hostNetwork"] = true.into();
            pod["dnsPolicy"] = "ClusterFirstWithHostNet".into();
        }
        pod
    }

    fn pod_security_context(&self) -> Value {
        let seccomp = json!({ "type": "RuntimeDefault" });
        if self.resource.spec.host_network {
            // Kubernetes gives capabilities only to root. The config's `user` then leaves root.
            return json!({ "runAsUser": 0, "seccompProfile": seccomp });
        }
        json!({
            "runAsNonRoot": true,
            "seccompProfile": seccomp,
            // This lets the pod bind ports below 1024 without any capability.
            "sysctls": [{ "name": "net.ipv4.ip_unprivileged_port_start", "value": "0" }],
        })
    }

    fn container(&self, volume_mounts: &[Value]) -> Value {
        let Self { resource, options, admin_port, .. } = *self;
        let spec = &resource.spec;
        let probe = |path, period_seconds| {
            json!({
                "httpGet": { "path": path, "port": admin_port },
                "periodSeconds": period_seconds,
                "timeoutSeconds": 3,
            })
        };
        // kube-proxy keeps a UDP client on a terminating pod until that pod's readiness fails. With
        // the default of three failures, that would be after the 5 s of `shutdown.delay`.
        let mut readiness_probe = probe("/readyz", 2);
        readiness_probe["failureThreshold"] = json!(2);
        json!({
            "name": names::CONTAINER,
            "image": spec.image.as_ref().unwrap_or(&options.image),
            "imagePullPolicy": spec.image_pull_policy.or(options.pull_policy),
            "args": ["run", "-c", format!("{CONFIG_DIRECTORY}/{}", names::CONFIG_KEY)],
            "env": self.environment(),
            "ports": [{ "name": "admin", "containerPort": admin_port, "protocol": "TCP" }],
            "readinessProbe": readiness_probe,
            "livenessProbe": probe("/healthz", 10),
            "resources": self.resources(),
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"], "add": self.capabilities() },
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": volume_mounts,
        })
    }

    fn environment(&self) -> Vec<Value> {
        let log = &self.resource.spec.log;
        let variables = [
            // This is an environment variable, because an older pod would reject a new config key.
            ("EVENKEEL_KEEP_ALIVE_MAX_AGE", json!(KEEP_ALIVE_MAX_AGE)),
            ("EVENKEEL_LOG_LEVEL", json!(log.level)),
            ("EVENKEEL_LOG_FORMAT", json!(log.format)),
        ];
        let set = variables.into_iter().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| json!({ "name": name, "value": value })).collect()
    }

    fn capabilities(&self) -> Option<Vec<&'static str>> {
        let spec = &self.resource.spec;
        if !spec.host_network {
            return None;
        }
        let mut capabilities = vec!["NET_BIND_SERVICE", "SETGID", "SETUID"];
        if spec.fast_path.is_some() {
            capabilities.extend(["BPF", "NET_ADMIN"]);
        }
        Some(capabilities)
    }

    /// Returns the resource's own requests and limits, with the controller's defaults for the names
    /// that it has neither for. A default beside one of its own could put a request above its limit.
    fn resources(&self) -> Option<Resources> {
        let own = self.resource.spec.resources.clone().unwrap_or_default();
        let is_own = |name: &String| {
            own.requests.iter().chain(&own.limits).any(|set| set.contains_key(name))
        };
        let with_defaults = |set: &Option<Quantities>, defaults: &Option<Quantities>| {
            let mut set = set.clone();
            for (name, quantity) in defaults.iter().flatten().filter(|(name, _)| !is_own(name)) {
                set.get_or_insert_default().insert(name.clone(), quantity.clone());
            }
            set
        };
        let defaults = &self.options.default_resources;
        let requests = with_defaults(&own.requests, &defaults.requests);
        let limits = with_defaults(&own.limits, &defaults.limits);
        (requests.is_some() || limits.is_some()).then_some(Resources { requests, limits })
    }

    fn volumes(&self) -> Vec<Volume> {
        let config = json!({ "name": names::config_map(&self.resource.name) });
        let mut volumes = vec![Volume::read_only("config", "configMap", &config, CONFIG_DIRECTORY)];
        // These are optional so that a pod starts without them, and exits with an error that
        // reaches the resource's status. Otherwise the pod would wait, and say why only in an Event.
        for mount in self.mounts {
            let directory = mount.directory();
            volumes.push(match mount {
                Mount::Secret(name) => {
                    let source = json!({ "secretName": name, "optional": true });
                    Volume::read_only(&names::secret_volume(name), "secret", &source, &directory)
                }
                Mount::ConfigMap(name) => {
                    let source = json!({ "name": name, "optional": true });
                    Volume::read_only(
                        &names::config_map_volume(name),
                        "configMap",
                        &source,
                        &directory,
                    )
                }
            });
        }
        let mut fragments = self.resource.spec.loadbalancers.iter().flat_map(|entry| &entry.config);
        if fragments.any(Fragment::uses_temporary_files) {
            volumes.push(Volume {
                volume: json!({ "name": "tmp", "emptyDir": {} }),
                mount: json!({ "name": "tmp", "mountPath": "/tmp" }),
            });
        }
        volumes
    }
}

impl Volume {
    fn read_only(name: &str, kind: &str, source: &Value, directory: &str) -> Self {
        Self {
            volume: json!({ "name": name, kind: source }),
            mount: json!({ "name": name, "mountPath": directory, "readOnly": true }),
        }
    }
}

/// Returns the pull secrets of the resource and of the controller, or null if there are none.
fn pull_secrets(resource: &Resource, options: &RenderOptions) -> Value {
    let own = resource.spec.image_pull_secrets.iter().flatten().map(|secret| &secret.name);
    let secrets: BTreeSet<_> = own.chain(&options.pull_secrets).collect();
    if secrets.is_empty() {
        return Value::Null;
    }
    secrets.iter().map(|name| json!({ "name": name })).collect()
}

/// Returns the resource's own constraints, or else a best-effort spread over nodes and zones.
fn spread_constraints(resource: &Resource) -> Value {
    if let Some(own) = &resource.spec.topology_spread_constraints {
        return json!(own);
    }
    if resource.spec.daemon_set {
        return Value::Null;
    }
    let spread_over = |key| {
        json!({
            "topologyKey": key,
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": { "matchLabels": resource.selector() },
        })
    };
    json!([spread_over("kubernetes.io/hostname"), spread_over("topology.kubernetes.io/zone")])
}

/// The 5 s of `shutdown.delay`, the 25 s of `shutdown.timeout`, and 5 s to flush the logs.
const GRACE_PERIOD_SECONDS: u32 = 35;

const CONFIG_DIRECTORY: &str = "/etc/evenkeel";

/// kube-proxy picks a pod for each connection to a cluster IP, so kept connections have to be
/// replaced for all its pods to get requests. With a shorter age, a few thousand busy connections
/// would run out of ports, each of which is blocked for a minute after its connection closes.
const KEEP_ALIVE_MAX_AGE: &str = "5s";
