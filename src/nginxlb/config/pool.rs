//! Renders the pool of an entry or of a route.

use super::{context::RunLocation, entry::EntryRenderer};
use crate::{
    config::{self, Bounded, Check, Health, Pool, TlsSetting, Upstream, UpstreamAddress},
    nginxlb::{
        field,
        service_port::ServicePort,
        services,
        spec::{Backend, Balance, HealthCheck, Protocol, Transport, UpstreamService, UpstreamTls},
    },
};

impl EntryRenderer<'_> {
    pub(super) fn pool(&mut self, backend: Backend<'_>) -> Result<Pool, String> {
        let protocol = self.entry.protocol;
        let mut pool = Pool::default();
        for (index, text) in backend.upstreams.unwrap_or_default().iter().enumerate() {
            let mut upstream = Upstream::from_line(text, default_port(protocol, backend))
                .map_err(|error| format!("upstreams[{index}]: {error}, but found {text:?}"))?;
            // nginx allows an address to be listed twice.
            upstream.repeat = pool.upstreams.iter().any(|other| other.address == upstream.address);
            pool.upstreams.push(upstream);
        }
        if let Some(service) = backend.service {
            self.add_service(&mut pool, service, backend)?;
        }
        if let Some(tls) = backend.tls {
            pool.tls = Some(TlsSetting::Custom(Box::new(self.upstream_tls(tls, backend)?)));
        }
        if let Some(check) = backend.health_check {
            pool.health = health(check, protocol)?;
        }
        let default_balance =
            if protocol == Protocol::Ntp { Balance::ClientIp } else { Balance::RoundRobin };
        if backend.balance != Some(default_balance) {
            pool.balance = backend.balance.map(Into::into);
        }
        pool.proxy_protocol =
            self.entry.proxy_protocol.as_ref().and_then(|proxy| proxy.send).map(Into::into);
        Ok(pool)
    }

    fn add_service(
        &mut self,
        pool: &mut Pool,
        service: &UpstreamService,
        backend: Backend<'_>,
    ) -> Result<(), String> {
        if services::groups(self.resource).iter().any(|own| own.name == service.name) {
            return Err(
                "upstreamService.name: this is the balancer's own Service, which would loop"
                    .to_owned(),
            );
        }
        let uses_udp = self.entry.transports().contains(&Transport::Udp) && backend.tls.is_none();
        let port =
            ServicePort::new(service, if uses_udp { Transport::Udp } else { Transport::Tcp })?;
        if self.location == RunLocation::Local {
            let address: UpstreamAddress = field::convert("upstreamService", port.dns_address())?;
            pool.upstreams.push(address.into());
        } else {
            pool.upstreams_from = Some(field::convert("upstreamService", port.list_key())?);
            self.references.service_ports.insert(port);
        }
        Ok(())
    }

    fn upstream_tls(
        &mut self,
        tls: &UpstreamTls,
        backend: Backend<'_>,
    ) -> Result<config::UpstreamTls, String> {
        let verify = tls.insecure_skip_verify != Some(true);
        let mut rendered = config::UpstreamTls { verify, ..config::UpstreamTls::default() };
        let service_name = backend.service.map(|service| match &self.resource.namespace {
            Some(namespace) => format!("{}.{namespace}.svc", service.name),
            None => service.name.clone(),
        });
        let server_name = tls.server_name.as_ref().or(service_name.as_ref());
        rendered.server_name = field::text("upstreamTls.serverName", server_name)?;
        let mounts = &mut self.references.mounts;
        if let Some(source) = &tls.ca {
            if !verify {
                return Err("upstreamTls: expected either ca or insecureSkipVerify".to_owned());
            }
            rendered.ca = Some(mounts.authorities("upstreamTls.ca", source)?);
        }
        if let Some(secret) = &tls.client_secret_name {
            let (cert, key) = mounts.key_pair("upstreamTls.clientSecretName", secret)?;
            rendered.cert = Some(cert);
            rendered.key = Some(key);
        }
        Ok(rendered)
    }
}

fn default_port(protocol: Protocol, backend: Backend<'_>) -> Option<u16> {
    match protocol {
        Protocol::Http if backend.tls.is_some() => Some(443),
        Protocol::Dns if backend.tls.is_some() => Some(853),
        Protocol::Http => Some(80),
        Protocol::Dns => Some(53),
        Protocol::Ntp => Some(123),
        Protocol::Tcp | Protocol::Udp => None,
    }
}

fn health(check: &HealthCheck, protocol: Protocol) -> Result<Health, String> {
    let kind = match check.check {
        Some(kind) => Some(kind.into()),
        None if check.path.is_some() => Some(Check::Http),
        None if protocol == Protocol::Udp => Some(Check::Udp),
        None => None,
    };
    Ok(Health {
        check: kind,
        path: field::text("healthCheck.path", check.path.as_ref())?,
        host: field::text("healthCheck.host", check.host.as_ref())?,
        port: check.port.map(|port| Bounded::clamped(port.get().into())),
        interval: field::text("healthCheck.interval", check.interval.as_ref())?,
        timeout: field::text("healthCheck.timeout", check.timeout.as_ref())?,
        fall: field::number("healthCheck.fall", check.fall)?,
        rise: field::number("healthCheck.rise", check.rise)?,
        send: field::text("healthCheck.send", check.send.as_ref())?,
        expect: field::text("healthCheck.expect", check.expect.as_ref())?,
        query_name: field::text("healthCheck.queryName", check.query_name.as_ref())?,
        ..Health::default()
    })
}
