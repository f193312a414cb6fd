//! The fields that describe a backend: the upstreams of an entry or of a route, and how they are
//! balanced, checked and reached.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{IntOrString, Port};
use crate::{config, nginxlb::validation::DURATION};

/// The fields that an entry and a route have in common.
#[derive(Clone, Copy)]
pub struct Backend<'a> {
    pub upstreams: Option<&'a [String]>,
    pub service: Option<&'a UpstreamService>,
    pub host: Option<&'a str>,
    pub tls: Option<&'a UpstreamTls>,
    pub balance: Option<Balance>,
    pub health_check: Option<&'a HealthCheck>,
}

#[derive(Deserialize, JsonSchema)]
pub struct UpstreamService {
    /// The name of a Service in this namespace.
    pub name: String,
    /// The number or the name of one of the Service's ports.
    pub port: IntOrString,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpstreamTls {
    /// The certificate authorities that the upstreams are verified against. The default is the public ones.
    pub ca: Option<CaSource>,
    /// The name that is sent as SNI, and that the upstreams' certificates must match. The default is NAME.NAMESPACE.svc with upstreamService, and otherwise each upstream's host.
    pub server_name: Option<String>,
    /// Whether any certificate is accepted.
    pub insecure_skip_verify: Option<bool>,
    /// The name of a Secret in this namespace with the tls.crt and tls.key to present to the upstreams.
    pub client_secret_name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CaSource {
    /// The name of a Secret in this namespace that has the certificates.
    pub secret_name: Option<String>,
    /// The name of a ConfigMap in this namespace that has the certificates. Use it instead of secretName.
    pub config_map_name: Option<String>,
    /// The key that has the certificates, in PEM. The default is ca.crt.
    pub key: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    RoundRobin,
    LeastConn,
    RandomTwo,
    LeastLatency,
    ClientIp,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheck {
    /// The type of check. The default is http if path is set, and otherwise depends on the entry's protocol.
    #[serde(rename = "type")]
    pub check: Option<CheckType>,
    /// For http checks: the path to request.
    pub path: Option<String>,
    /// For http checks: the Host header to send.
    pub host: Option<String>,
    /// The port to check, if it is not the upstream's own.
    pub port: Option<Port>,
    /// The time between checks. The default is 2s, or 16s for NTP.
    #[schemars(pattern(DURATION))]
    pub interval: Option<String>,
    /// The time after which a check fails. The default is 1s.
    #[schemars(pattern(DURATION))]
    pub timeout: Option<String>,
    /// The number of consecutive failed checks that mark an upstream as down. The default is 2.
    pub fall: Option<NonZeroU16>,
    /// The number of consecutive successful checks that mark an upstream as up again. The default is 2.
    pub rise: Option<NonZeroU16>,
    /// For tcp and udp checks: the text to send.
    pub send: Option<String>,
    /// Text that the reply must contain.
    pub expect: Option<String>,
    /// For dns checks: the name to query.
    pub query_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckType {
    None,
    Tcp,
    Http,
    Udp,
    Dns,
    Ntp,
}

impl Backend<'_> {
    pub fn has_upstreams(self) -> bool {
        self.upstreams.is_some() || self.service.is_some()
    }
}

impl From<Balance> for config::Balance {
    fn from(value: Balance) -> Self {
        match value {
            Balance::RoundRobin => Self::RoundRobin,
            Balance::LeastConn => Self::LeastConn,
            Balance::RandomTwo => Self::RandomTwo,
            Balance::LeastLatency => Self::LeastLatency,
            Balance::ClientIp => Self::ClientIp,
        }
    }
}

impl From<CheckType> for config::Check {
    fn from(value: CheckType) -> Self {
        match value {
            CheckType::None => Self::None,
            CheckType::Tcp => Self::Tcp,
            CheckType::Http => Self::Http,
            CheckType::Udp => Self::Udp,
            CheckType::Dns => Self::Dns,
            CheckType::Ntp => Self::Ntp,
        }
    }
}
