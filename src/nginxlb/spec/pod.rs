//! The fields of the spec that set up the pods.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::IntOrString;
use crate::config;

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Deserialize, JsonSchema)]
pub struct LocalObjectReference {
    /// The Secret's name.
    pub name: String,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
pub struct Resources {
    /// The resources to reserve, such as cpu: 100m and memory: 32Mi.
    pub requests: Option<Quantities>,
    /// The most that a pod may use, such as memory: 128Mi.
    pub limits: Option<Quantities>,
}

/// The quantity of each resource, such as `cpu`.
pub type Quantities = BTreeMap<String, IntOrString>;

#[derive(Default, Deserialize, JsonSchema)]
pub struct Log {
    /// The lowest severity that is written to the error log. The default is info.
    pub level: Option<LogLevel>,
    /// The format of the error log. The default is text.
    pub format: Option<ErrorLogFormat>,
    /// The format of the access log of all entries. The default is combined for HTTP, and none otherwise.
    pub access: Option<AccessLogFormat>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ErrorLogFormat {
    Text,
    Json,
    Nginx,
}

// The word is `none` and not `off`, which kubectl would read as the boolean `false`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AccessLogFormat {
    None,
    Combined,
    Json,
}

#[derive(Deserialize, JsonSchema)]
pub struct FastPath {
    /// The node's network interfaces that face the clients and the upstreams, such as eth0.
    #[schemars(length(min = 1, max = 16))]
    pub interfaces: Vec<String>,
}

impl From<AccessLogFormat> for config::LogFormat {
    fn from(value: AccessLogFormat) -> Self {
        match value {
            AccessLogFormat::None => Self::Off,
            AccessLogFormat::Combined => Self::Combined,
            AccessLogFormat::Json => Self::Json,
        }
    }
}
