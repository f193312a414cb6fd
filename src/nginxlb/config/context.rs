//! What the entries of one config share while they are rendered.

use std::collections::BTreeSet;

use crate::nginxlb::{mounts::Mounts, service_port::ServicePort};

/// Where the rendered config will run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunLocation {
    /// Outside a cluster.
    Local,
    Pod {
        admin_port: u16,
    },
}

/// What the entries that have been rendered so far refer to.
pub struct References {
    pub mounts: Mounts,
    pub service_ports: BTreeSet<ServicePort>,
}
