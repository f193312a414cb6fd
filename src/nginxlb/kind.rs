//! The kinds of a resource's child objects.

/// The variants are in the order in which the objects are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    Deployment,
    DaemonSet,
    PodDisruptionBudget,
    Service,
    Route,
    Ingress,
    /// Pods are watched but never applied, because the workload creates them.
    Pod,
    /// These are someone else's. They are watched to find one that scales a resource's Deployment.
    HorizontalPodAutoscaler,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::ConfigMap,
        Self::Deployment,
        Self::DaemonSet,
        Self::PodDisruptionBudget,
        Self::Service,
        Self::Route,
        Self::Ingress,
        Self::Pod,
        Self::HorizontalPodAutoscaler,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::ConfigMap | Self::Service | Self::Pod => "v1",
            Self::Deployment | Self::DaemonSet => "apps/v1",
            Self::HorizontalPodAutoscaler => "autoscaling/v2",
            Self::PodDisruptionBudget => "policy/v1",
            Self::Route => "route.openshift.io/v1",
            Self::Ingress => "networking.k8s.io/v1",
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}
