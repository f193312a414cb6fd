//! The `NginxLB` custom resource: its schema, and its rendering into a config and into the
//! Kubernetes objects that run that config. No I/O.
//!
//! `resource.rs` parses a resource, `config/` renders its config, and `desired.rs` renders all its
//! objects. `crd.rs` generates the CRD from the types in `spec/` and `status.rs`.

mod allowed_sources;
mod checks;
mod config;
pub mod crd;
mod desired;
mod field;
mod file;
mod fragment;
mod hostname;
mod kind;
mod manifest;
mod mounts;
pub mod names;
mod options;
mod pod;
mod resource;
mod service_port;
mod services;
mod spec;
pub mod status;
mod validation;
mod warnings;
mod workload;

pub use self::{
    allowed_sources::SourceCheck,
    desired::DesiredState,
    file::{ResourceFile, to_yaml},
    kind::Kind,
    manifest::DesiredObject,
    options::{Exposure, Permission, RenderOptions},
    resource::{InvalidSpec, Resource},
    service_port::{PortRef, ServicePort},
    spec::{IntOrString, PullPolicy, Resources, StringMap},
    warnings::Warning,
};
