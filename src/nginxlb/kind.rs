//! The kinds of object that a resource has.

/// In the order in which they are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    Deployment,
    PodDisruptionBudget,
    Service,
    Route,
    Ingress,
    /// Made by the Deployment.
    Pod,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::ConfigMap,
        Self::Deployment,
        Self::PodDisruptionBudget,
        Self::Service,
        Self::Route,
        Self::Ingress,
        Self::Pod,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::ConfigMap | Self::Service | Self::Pod => "v1",
            Self::Deployment => "apps/v1",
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
