//! The port of a Service whose pods are upstreams, and the key of the `ConfigMap` that lists them.

use std::{fmt, num::NonZeroU16};

use serde_json::Value;

use super::spec::{Transport, UpstreamService};

/// One port of a Service in the resource's namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServicePort {
    pub service: String,
    pub port: PortRef,
    pub transport: Transport,
}

/// How a resource refers to a port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortRef {
    Number(NonZeroU16),
    Name(String),
}

impl ServicePort {
    pub(super) fn new(service: &UpstreamService, transport: Transport) -> Result<Self, String> {
        if !is_dns_label(&service.name) {
            return Err("upstreamService.name: expected the name of a Service in this namespace, \
                        such as shop, with no domain"
                .to_owned());
        }
        let port = match &service.port.0 {
            Value::String(text) => PortRef::parse(text.trim()),
            other => other.to_string().parse().ok().map(PortRef::Number),
        };
        let port =
            port.ok_or("upstreamService.port: expected a port from 1 to 65535, or a port's name")?;
        Ok(Self { service: service.name.clone(), port, transport })
    }

    /// Returns the key of the `ConfigMap`, and so the name of the file, that lists the pods.
    pub fn list_key(&self) -> String {
        format!("{}_{}_{}{LIST_SUFFIX}", self.service, self.port, self.transport.lower_case())
    }

    /// Reverses [`Self::list_key`]. Returns `None` for any other key.
    pub fn from_list_key(key: &str) -> Option<Self> {
        let (service, rest) = key.strip_suffix(LIST_SUFFIX)?.split_once('_')?;
        let (port, transport) = rest.split_once('_')?;
        let transport = [Transport::Tcp, Transport::Udp]
            .into_iter()
            .find(|own| own.lower_case() == transport)?;
        Some(Self { service: service.to_owned(), port: PortRef::parse(port)?, transport })
    }

    /// Returns the address under which a cluster's DNS has the port, for use outside a pod.
    pub(super) fn dns_address(&self) -> String {
        match &self.port {
            PortRef::Number(number) => format!("{}:{number}", self.service),
            PortRef::Name(name) => {
                format!("srv:_{name}._{}.{}", self.transport.lower_case(), self.service)
            }
        }
    }
}

impl PortRef {
    fn parse(text: &str) -> Option<Self> {
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().ok().map(Self::Number);
        }
        is_dns_label(text).then(|| Self::Name(text.to_owned()))
    }
}

impl fmt::Display for PortRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// Returns whether `text` has the characters and the length that Kubernetes allows in a DNS label.
pub(super) fn is_dns_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed)
}

const LIST_SUFFIX: &str = ".upstreams";
