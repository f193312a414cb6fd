//! Turns a Service and its `EndpointSlice`s into the list of upstreams that the pods read. No I/O.

use std::{
    collections::BTreeMap,
    fmt::Write,
    net::{IpAddr, SocketAddr},
};

use serde_json::Value;

use crate::{
    controller::object::{items, text},
    nginxlb::{PortRef, ServicePort},
};

/// What is kept of a Service.
#[derive(PartialEq)]
pub struct Service {
    pub name: String,
    is_external_name: bool,
    /// `IPv4` or `IPv6`. A dual-stack Service lists each pod once for each family.
    primary_family: String,
    ports: Vec<Port>,
}

/// What is kept of an `EndpointSlice`.
#[derive(PartialEq)]
pub struct Slice {
    /// The name of the Service that the slice belongs to.
    pub service: String,
    family: String,
    /// These have the names of the Service's ports, and the numbers of the pods' ports.
    ports: Vec<Port>,
    endpoints: Vec<(IpAddr, Readiness)>,
}

#[derive(PartialEq)]
struct Port {
    name: String,
    number: u16,
    protocol: String,
}

/// The state of an endpoint that can take traffic. If slices disagree, `Ready` wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Terminating,
    Ready,
}

/// The file for one port of a Service.
pub struct ListFile {
    pub text: String,
    /// Why the list has no upstreams, if it has none.
    pub problem: Option<String>,
}

impl Service {
    pub fn new(service: &Value) -> Self {
        let spec = &service["spec"];
        Self {
            name: text(&service["metadata"]["name"]),
            is_external_name: spec["type"] == "ExternalName",
            primary_family: text(&spec["ipFamilies"][0]),
            ports: items(&spec["ports"]).filter_map(Port::new).collect(),
        }
    }
}

impl Slice {
    pub fn new(slice: &Value) -> Self {
        let endpoint = |endpoint: &Value| {
            let address = endpoint["addresses"][0].as_str()?.parse().ok()?;
            Some((address, Readiness::of(&endpoint["conditions"])?))
        };
        Self {
            service: text(&slice["metadata"]["labels"]["kubernetes.io/service-name"]),
            family: text(&slice["addressType"]),
            ports: items(&slice["ports"]).filter_map(Port::new).collect(),
            endpoints: items(&slice["endpoints"]).filter_map(endpoint).collect(),
        }
    }
}

impl Port {
    fn new(port: &Value) -> Option<Self> {
        let number = u16::try_from(port["port"].as_u64()?).ok().filter(|&number| number != 0)?;
        let protocol = port["protocol"].as_str().unwrap_or("TCP").to_ascii_lowercase();
        Some(Self { name: text(&port["name"]), number, protocol })
    }

    fn is(&self, wanted: &ServicePort) -> bool {
        let is_named = match &wanted.port {
            PortRef::Number(number) => self.number == number.get(),
            PortRef::Name(name) => self.name == *name,
        };
        is_named && self.protocol == wanted.transport.lower_case()
    }
}

impl Readiness {
    /// Returns `None` for an endpoint that cannot take traffic. Kubernetes reads a missing `ready`
    /// or `serving` as true.
    fn of(conditions: &Value) -> Option<Self> {
        if conditions["terminating"] == true {
            (conditions["serving"] != false).then_some(Self::Terminating)
        } else {
            (conditions["ready"] != false).then_some(Self::Ready)
        }
    }
}

impl ListFile {
    /// Lists the pods behind `port`. `slices` may include those of other Services.
    ///
    /// A terminating pod is drained. If no pod is ready, the terminating ones get the traffic
    /// instead, as they do from kube-proxy.
    pub fn new<'a>(
        port: &ServicePort,
        service: Option<&Service>,
        slices: impl Iterator<Item = &'a Slice>,
    ) -> Self {
        let endpoints = match find_endpoints(port, service, slices) {
            Ok(endpoints) => endpoints,
            Err(problem) => {
                return Self {
                    text: format!("# No upstreams: {problem}.\n"),
                    problem: Some(problem),
                };
            }
        };
        let is_any_ready = endpoints.values().any(|&state| state == Readiness::Ready);
        let mut text = String::new();
        for (address, state) in endpoints {
            let parameter =
                if is_any_ready && state == Readiness::Terminating { " down" } else { "" };
            let _ = writeln!(text, "{address}{parameter}");
        }
        Self { text, problem: None }
    }
}

/// Returns at least one endpoint, or else the reason why there is none.
fn find_endpoints<'a>(
    wanted: &ServicePort,
    service: Option<&Service>,
    slices: impl Iterator<Item = &'a Slice>,
) -> Result<BTreeMap<SocketAddr, Readiness>, String> {
    let name = &wanted.service;
    let service = service.ok_or_else(|| format!("the Service {name} does not exist"))?;
    if service.is_external_name {
        return Err(format!(
            "the Service {name} is an ExternalName, which has no pods; put its host name into `upstreams`"
        ));
    }
    let port = service.ports.iter().find(|port| port.is(wanted)).ok_or_else(|| {
        let transport = wanted.transport.lower_case().to_ascii_uppercase();
        format!("the Service {name} has no {transport} port {}", wanted.port)
    })?;

    let mut by_family = BTreeMap::<_, BTreeMap<_, _>>::new();
    for slice in slices.filter(|slice| slice.service == *name) {
        let Some(target) = slice.ports.iter().find(|target| target.name == port.name) else {
            continue;
        };
        let is_secondary = slice.family != service.primary_family;
        for &(ip, state) in &slice.endpoints {
            let endpoints = by_family.entry(is_secondary).or_default();
            let known = endpoints.entry(SocketAddr::new(ip, target.number)).or_insert(state);
            *known = state.max(*known);
        }
    }
    // A Service without a selector may have endpoints only in its secondary family.
    by_family.into_values().next().ok_or_else(|| format!("the Service {name} has no ready pod"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn list(key: &str, slices: &[Value]) -> String {
        let ports = json!([
            { "name": "web", "port": 80 },
            { "name": "dns-tcp", "port": 53, "protocol": "TCP" },
            { "name": "dns", "port": 53, "protocol": "UDP" },
        ]);
        let service =
            Service::new(&json!({ "spec": { "ipFamilies": ["IPv4", "IPv6"], "ports": ports } }));
        let slices: Vec<_> = slices.iter().map(Slice::new).collect();
        let port = ServicePort::from_list_key(&format!("{key}.upstreams")).unwrap();
        ListFile::new(&port, Some(&service), slices.iter()).text
    }

    fn slice(web_port: u16, endpoints: &[(&str, Value)]) -> Value {
        let family = if endpoints[0].0.contains(':') { "IPv6" } else { "IPv4" };
        let endpoints: Vec<_> = endpoints
            .iter()
            .map(|(ip, state)| json!({ "addresses": [ip], "conditions": state }))
            .collect();
        json!({
            "metadata": { "labels": { "kubernetes.io/service-name": "app" } },
            "addressType": family,
            "ports": [{ "name": "web", "port": web_port }, { "name": "dns", "port": 5353, "protocol": "UDP" }],
            "endpoints": endpoints,
        })
    }

    fn terminating() -> Value {
        json!({ "ready": false, "serving": true, "terminating": true })
    }

    #[test]
    fn ready_pods_are_listed_once_on_their_own_ports_and_terminating_ones_are_drained() {
        let stopped = json!({ "ready": false, "serving": false, "terminating": true });
        let slices = [
            slice(
                8081,
                &[
                    ("192.0.2.3", json!({})),
                    ("192.0.2.4", json!({ "ready": false })),
                    ("192.0.2.5", stopped),
                ],
            ),
            slice(8080, &[("192.0.2.2", terminating()), ("192.0.2.1", terminating())]),
            slice(8080, &[("192.0.2.1", json!({ "ready": true }))]),
            slice(8080, &[("2001:db8::1", json!({}))]),
        ];
        let expected = "192.0.2.1:8080\n192.0.2.2:8080 down\n192.0.2.3:8081\n";
        assert_eq!(list("app_80_tcp", &slices), expected);
        assert_eq!(list("app_web_tcp", &slices), expected);
        assert_eq!(list("app_53_udp", &slices[2..]), "192.0.2.1:5353\n");
        assert_eq!(list("app_80_tcp", &slices[3..]), "[2001:db8::1]:8080\n");
    }

    #[test]
    fn terminating_pods_get_the_traffic_if_none_is_ready() {
        assert_eq!(
            list("app_80_tcp", &[slice(80, &[("192.0.2.2", terminating())])]),
            "192.0.2.2:80\n"
        );
    }

    #[test]
    fn an_empty_list_says_why_it_is_empty() {
        let slices = [slice(80, &[("192.0.2.2", json!({}))])];
        assert_eq!(
            list("app_80_udp", &slices),
            "# No upstreams: the Service app has no UDP port 80.\n"
        );
        assert_eq!(
            list("other_80_tcp", &slices),
            "# No upstreams: the Service other has no ready pod.\n"
        );
    }
}
