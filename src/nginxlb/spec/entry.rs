//! One entry of `spec.loadbalancers`, and its routes.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Backend, Balance, CaSource, HealthCheck, Port, ServiceType, StringMap, TrafficPolicy,
    UpstreamService, UpstreamTls, values::or_default,
};
use crate::{
    config,
    nginxlb::{
        fragment::Fragment,
        validation::{DURATION, HOST, MAX_FRAGMENT_LENGTH, OBJECT_NAME, entry_rules},
    },
};

/// One port to listen on, and the upstream servers behind it.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = entry_rules()))]
pub struct LoadBalancerEntry {
    /// The protocol to serve. DNS listens on both UDP and TCP. DNS and NTP balance each query separately, and use real queries as health checks.
    pub protocol: Protocol,
    /// The port that the pods listen on and the Service exposes.
    pub port: Port,
    /// The backend servers. Each is host:port, optionally followed by weight=N, backup, down, max_conns=N, max_fails=N and fail_timeout=TIME.
    /// For HTTP, DNS and NTP, the port defaults to 80, 53 and 123. With upstreamTls, it defaults to 443 for HTTP and 853 for DNS.
    #[schemars(length(min = 1, max = 256), inner(length(max = 300)))]
    pub upstreams: Option<Vec<String>>,
    /// A Service in this namespace whose ready pods are the upstreams, together with any that are listed. Pods that are terminating are drained.
    pub upstream_service: Option<UpstreamService>,
    /// For HTTP, TCP and DNS: uses TLS to the upstreams. An empty object verifies them against the public certificate authorities.
    pub upstream_tls: Option<UpstreamTls>,
    /// For HTTP, TCP and DNS: other backends, chosen by host, path or zone. The most specific route wins, and the entry's own upstreams get the rest.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(length(max = 128))]
    pub routes: Vec<Route>,
    /// The node port that exposes this entry on every node.
    pub nodeport: Option<Port>,
    /// For HTTP: the host name under which to expose this entry, with a Route on OpenShift and with an Ingress elsewhere.
    #[schemars(length(max = 253))]
    pub hostname: Option<String>,
    /// For HTTP: the Host header to send to upstreams instead of the client's.
    #[schemars(length(max = 300), pattern(HOST))]
    pub upstream_host: Option<String>,
    /// For HTTP: set writes X-Forwarded-For and X-Forwarded-Proto, and removes a client's own forwarding headers. pass leaves those of every client as they are, and adds none.
    /// The default is set if there are trustedProxies, and pass otherwise.
    pub forwarding_headers: Option<ForwardingHeaders>,
    /// For HTTP: the addresses and CIDR networks of proxies, such as the ingress controller, whose forwarding headers are kept and extended.
    #[schemars(length(min = 1, max = 1024))]
    pub trusted_proxies: Option<Vec<String>>,
    /// The load-balancing method. The default is client-ip for NTP, and round-robin otherwise.
    pub balance: Option<Balance>,
    /// Active health checks. By default, HTTP upstreams get a TCP connect check, DNS and NTP upstreams get a query, and TCP and UDP upstreams are not checked.
    pub health_check: Option<HealthCheck>,
    /// Timeouts. Each is a duration such as 500ms, 30s or 1h.
    pub timeouts: Option<Timeouts>,
    /// Settings for the PROXY protocol, which passes a client's address through a proxy.
    pub proxy_protocol: Option<ProxyProtocol>,
    /// Terminates TLS for HTTP, TCP or DNS. With TLS, DNS listens only on TCP.
    pub tls: Option<Tls>,
    /// The client addresses and CIDR networks to allow. By default, DNS allows only private addresses, and other protocols allow everyone.
    /// This works only if the pods see the client's address, which they do not behind a hostname. The SourcesEnforced condition reports whether they do.
    #[schemars(
        length(min = 1, max = 1024),
        inner(length(max = 49), pattern("^[0-9a-fA-F.:]+(/[0-9]{1,3})?$"))
    )]
    pub allowed_sources: Option<Vec<String>>,
    /// The type of the Service. The default is NodePort if nodeport is set, and ClusterIP otherwise. Entries share a Service if they have the same port, or if the spec has service.
    pub service_type: Option<ServiceType>,
    /// Annotations for the Service.
    #[serde(default, deserialize_with = "or_default")]
    pub service_annotations: StringMap,
    /// Annotations for the Ingress that is created for hostname.
    #[serde(default, deserialize_with = "or_default")]
    pub ingress_annotations: StringMap,
    /// Annotations for the OpenShift Route that is created for hostname.
    #[serde(default, deserialize_with = "or_default")]
    pub route_annotations: StringMap,
    /// The Service's external traffic policy. Local preserves the client's address, and is the default for DNS, for NTP, and for entries with allowedSources.
    pub external_traffic_policy: Option<TrafficPolicy>,
    /// More settings, in evenkeel's TOML: a [listener] table, and any [pool.NAME], [limit.NAME], [variable.NAME] and [cache.NAME] tables. They cannot name files or environment variables.
    #[schemars(with = "Option<String>", length(max = MAX_FRAGMENT_LENGTH))]
    pub config: Option<Fragment>,
}

/// A part of an entry's traffic, and the upstream servers behind it.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// The route's name, which follows the entry's in the name of its pool, as in http-80-api. The default is route-N, where N is its index.
    pub name: Option<String>,
    /// For HTTP: the host to match. For TCP: the TLS server name (SNI) to match. It may be a wildcard, such as *.example.com.
    pub host: Option<String>,
    /// For HTTP: the path prefix to match, by whole segments. The path is passed on unchanged.
    pub path: Option<String>,
    /// For DNS: the zone to match, which includes all names below it.
    pub zone: Option<String>,
    /// The route's backend servers, written like those of an entry.
    #[schemars(length(min = 1, max = 256), inner(length(max = 300)))]
    pub upstreams: Option<Vec<String>>,
    /// A Service in this namespace whose ready pods are the route's upstreams.
    pub upstream_service: Option<UpstreamService>,
    /// For HTTP: the Host header to send to the route's upstreams instead of the client's.
    pub upstream_host: Option<String>,
    /// Uses TLS to the route's upstreams.
    pub upstream_tls: Option<UpstreamTls>,
    /// The load-balancing method. The default is round-robin.
    pub balance: Option<Balance>,
    /// Active health checks of the route's upstreams, with the same defaults as for an entry.
    pub health_check: Option<HealthCheck>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[serde(alias = "http")]
    Http,
    #[serde(alias = "tcp")]
    Tcp,
    #[serde(alias = "udp")]
    Udp,
    #[serde(alias = "dns")]
    Dns,
    #[serde(alias = "ntp")]
    Ntp,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForwardingHeaders {
    Set,
    Pass,
}

#[derive(Deserialize, JsonSchema)]
pub struct Timeouts {
    /// How long to wait for a connection to an upstream. The default is 5s.
    #[schemars(pattern(DURATION))]
    pub connect: Option<String>,
    /// How long a connection or a UDP flow may be idle before it is closed. The default is 65s for HTTP, 1h for TCP, and 10m for UDP.
    #[schemars(pattern(DURATION))]
    pub idle: Option<String>,
    /// For HTTP, DNS and NTP: how long to wait for an upstream's response.
    #[schemars(pattern(DURATION))]
    pub response: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProxyProtocol {
    /// The version of the PROXY header to send to upstreams. UDP needs v2.
    pub send: Option<ProxyVersion>,
    /// The networks of trusted proxies, whose connections begin with a PROXY header.
    pub accept_from: Option<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyVersion {
    V1,
    V2,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// The name of a Secret in this namespace with tls.crt and tls.key. A renewed certificate is loaded automatically.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub secret_name: String,
    /// More such Secrets, for other host names. Each client gets the certificate that matches the name it asks for.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(length(max = 64))]
    pub additional_secret_names: Vec<String>,
    /// Turns on mutual TLS: each client needs a certificate from one of these certificate authorities.
    pub client_ca: Option<CaSource>,
}

/// The protocol of a Service port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn lower_case(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

impl Route {
    pub fn backend(&self) -> Backend<'_> {
        Backend {
            upstreams: self.upstreams.as_deref(),
            service: self.upstream_service.as_ref(),
            host: self.upstream_host.as_deref(),
            tls: self.upstream_tls.as_ref(),
            balance: self.balance,
            health_check: self.health_check.as_ref(),
        }
    }
}

impl LoadBalancerEntry {
    pub fn backend(&self) -> Backend<'_> {
        Backend {
            upstreams: self.upstreams.as_deref(),
            service: self.upstream_service.as_ref(),
            host: self.upstream_host.as_deref(),
            tls: self.upstream_tls.as_ref(),
            balance: self.balance,
            health_check: self.health_check.as_ref(),
        }
    }

    /// Returns the transports that the entry listens on.
    pub fn transports(&self) -> &'static [Transport] {
        match self.protocol {
            Protocol::Dns if self.tls.is_none() => &[Transport::Udp, Transport::Tcp],
            Protocol::Http | Protocol::Tcp | Protocol::Dns => &[Transport::Tcp],
            Protocol::Udp | Protocol::Ntp => &[Transport::Udp],
        }
    }

    pub fn service_type(&self) -> ServiceType {
        let default =
            if self.nodeport.is_some() { ServiceType::NodePort } else { ServiceType::ClusterIp };
        self.service_type.unwrap_or(default)
    }

    /// Returns whether the entry allows only some client addresses. DNS does so by default.
    pub fn limits_sources(&self) -> bool {
        self.allowed_sources.is_some()
            || self.protocol == Protocol::Dns
            || self.config.as_ref().is_some_and(Fragment::limits_sources)
    }

    pub fn has_forwarding_fields(&self) -> bool {
        self.forwarding_headers.is_some() || self.trusted_proxies.is_some()
    }

    /// Returns the normalised `hostname`, or `None` if it is empty or the entry is not HTTP.
    pub fn host(&self) -> Option<String> {
        if self.protocol != Protocol::Http {
            return None;
        }
        let host = self.hostname.as_ref()?.trim().trim_end_matches('.').to_lowercase();
        if host.is_empty() { None } else { Some(host) }
    }
}

impl fmt::Display for LoadBalancerEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            config::Protocol::from(self.protocol).to_string().to_uppercase(),
            self.port.get()
        )
    }
}

impl From<Protocol> for config::Protocol {
    fn from(value: Protocol) -> Self {
        match value {
            Protocol::Http => Self::Http,
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
            Protocol::Dns => Self::Dns,
            Protocol::Ntp => Self::Ntp,
        }
    }
}

impl From<ProxyVersion> for config::ProxyProtocol {
    fn from(value: ProxyVersion) -> Self {
        match value {
            ProxyVersion::V1 => Self::V1,
            ProxyVersion::V2 => Self::V2,
        }
    }
}
