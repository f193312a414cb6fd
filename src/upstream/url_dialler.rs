//! Connects to a service that the config names by a URL, such as an ACME server.

use std::{error::Error, net::IpAddr, time::Duration};

use http::Uri;

use super::{Dialler, OnDemandResolver};
use crate::{
    config::{Endpoint, HostName, HttpVersion},
    net::{channel::Channel, dial::FirstBytes},
    tls::Connector,
};

#[derive(Clone)]
pub struct UrlDialler {
    dialler: Dialler,
    resolver: OnDemandResolver,
}

type BoxError = Box<dyn Error + Send + Sync>;

impl UrlDialler {
    /// With `tls`, every connection uses TLS, whatever the scheme of its URL.
    pub fn new(tls: Option<Connector>, resolver: OnDemandResolver) -> Self {
        Self { dialler: Dialler { tls, ..Dialler::default() }, resolver }
    }

    /// Connects to the first of the host's addresses that answers.
    pub async fn connect(&self, url: &Uri, alpn: Option<HttpVersion>) -> Result<Channel, BoxError> {
        let host = url.host().unwrap_or_default();
        let port = url.port_u16().unwrap_or(if self.dialler.tls.is_some() { 443 } else { 80 });
        let name = HostName::parse(host);
        let endpoints = match &name {
            Some(name) => {
                let (resolved, _) = self.resolver.resolve(name, port, None).await?;
                resolved.into_iter().map(|resolved| resolved.address).collect()
            }
            None => {
                vec![Endpoint::Ip((host.trim_matches(['[', ']']).parse::<IpAddr>()?, port).into())]
            }
        };
        let mut failure = BoxError::from("the host has no address");
        for endpoint in &endpoints {
            let connecting =
                self.dialler.connect(endpoint, name.as_ref(), None, alpn, FirstBytes::Unknown);
            match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
                Ok(Ok(channel)) => return Ok(channel),
                Ok(Err(error)) => failure = error.into(),
                Err(_) => failure = "the connection timed out".into(),
            }
        }
        Err(failure)
    }
}

/// This is short enough that an IPv6 address which drops packets leaves time for an IPv4 one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
