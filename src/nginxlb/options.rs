//! The inputs of rendering that do not come from the resource.

use super::spec::{PullPolicy, Resources, StringMap};

/// The controller's flags and the cluster's capabilities, as far as they affect the objects.
#[derive(Clone)]
pub struct RenderOptions {
    /// The image that the pods run, unless the resource sets `spec.image`.
    pub image: String,
    pub pull_policy: Option<PullPolicy>,
    pub pull_secrets: Vec<String>,
    pub permissions: Vec<Permission>,
    /// The labels of every object and pod, unless the resource gives them other values.
    pub default_labels: StringMap,
    /// The requests and limits for the names that a resource has neither for.
    pub default_resources: Resources,
    pub exposure: Exposure,
}

/// A field that a resource may set only if a flag of the controller allows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Permission {
    CustomImage,
    HostNetwork,
    DaemonSet,
    FastPath,
}

/// The kind of object that exposes an entry's `hostname`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    Route,
    Ingress,
}

impl Permission {
    pub const ALL: [Self; 4] =
        [Self::CustomImage, Self::HostNetwork, Self::DaemonSet, Self::FastPath];
}
