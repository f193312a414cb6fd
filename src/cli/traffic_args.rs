//! The flags of `evenkeel explain`, and the URL that says what traffic to make up.

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderName, HeaderValue, Method, Uri};

use crate::config::{DomainName, Protocol, RecordType, Transport};

#[derive(clap::Args)]
pub struct Traffic {
    #[arg(value_parser = Url::parse, help = "The traffic to explain: an http or https URL, tcp://HOST:PORT, tls://HOST:PORT, udp://HOST:PORT, ntp://HOST, dns://HOST/NAME or dns:NAME")]
    pub url: Url,
    /// The method of the request
    #[arg(short = 'X', long, default_value = "GET")]
    pub method: Method,
    /// A header of the request, such as 'Cookie: a=1'; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = header)]
    pub header: Vec<(String, HeaderValue)>,
    /// The user and the password for basic authentication
    #[arg(short, long, value_name = "USER:PASSWORD")]
    pub user: Option<String>,
    /// The address of the client
    #[arg(long, value_name = "IP", default_value = "192.0.2.1")]
    pub client: IpAddr,
    /// The TLS server name [default: the host of an https or tls URL]
    #[arg(long, value_name = "NAME")]
    pub sni: Option<String>,
    /// An ALPN protocol that the client offers; may be repeated
    #[arg(long, value_name = "PROTOCOL")]
    pub alpn: Vec<String>,
    /// The type of the DNS query
    #[arg(long = "type", value_name = "TYPE", default_value = "A", value_parser = crate::cli::flag_parsers::parse::<RecordType>)]
    pub record_type: RecordType,
    /// The listener that gets the traffic [default: the one on the URL's port]
    #[arg(long, value_name = "NAME")]
    pub listener: Option<String>,
}

#[derive(Clone)]
pub struct Url {
    pub scheme: Scheme,
    /// The host and the port, as they were written.
    pub authority: String,
    pub host: String,
    /// `None` stands for any port.
    pub port: Option<u16>,
    /// The path and the query.
    pub target: String,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    Tcp,
    Tls,
    Udp,
    Ntp,
    /// A query for this name.
    Dns(DomainName),
}

impl Url {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.split('#').next().unwrap_or_default();
        if let Some(name) = text.strip_prefix("dns:").filter(|rest| !rest.starts_with("//")) {
            let scheme = Scheme::Dns(name.to_owned().try_into()?);
            return Ok(Self {
                scheme,
                authority: String::new(),
                host: String::new(),
                port: None,
                target: String::new(),
            });
        }
        let expected = "expected a URL such as http://example.com/path or tcp://localhost:5432";
        let url: Uri = text.parse().map_err(|error| format!("{expected}: {error}"))?;
        let authority = url.authority().ok_or(expected)?;
        if authority.as_str().contains('@') {
            return Err("give the user and the password with --user".into());
        }
        if url.port_u16().is_none() && authority.as_str() != authority.host() {
            return Err("expected a port from 0 to 65535".into());
        }
        let (scheme, default_port) =
            match url.scheme_str().ok_or(expected)?.to_ascii_lowercase().as_str() {
                "http" => (Scheme::Http, Some(80)),
                "https" => (Scheme::Https, Some(443)),
                "tcp" => (Scheme::Tcp, None),
                "tls" => (Scheme::Tls, Some(443)),
                "udp" => (Scheme::Udp, None),
                "ntp" => (Scheme::Ntp, Some(123)),
                "dns" if url.path() == "/" || url.query().is_some() => {
                    return Err(
                        "expected dns://HOST/NAME or dns:NAME; give the type with --type".into()
                    );
                }
                "dns" => (Scheme::Dns(url.path()[1..].to_owned().try_into()?), Some(53)),
                _ => {
                    return Err(
                        "expected one of the schemes http, https, tcp, tls, udp, ntp and dns"
                            .into(),
                    );
                }
            };
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self {
            scheme,
            authority: authority.to_string(),
            host: authority.host().to_ascii_lowercase(),
            port: url.port_u16().or(default_port),
            target: [url.path(), &query].concat(),
        })
    }

    /// Returns whether a listener with `protocol` can take this traffic. A tcp or udp listener
    /// carries any protocol, so it needs a port to be found by.
    pub fn can_be_served_by(&self, protocol: Protocol) -> bool {
        match self.scheme {
            Scheme::Http | Scheme::Https => matches!(protocol, Protocol::Http | Protocol::Tcp),
            Scheme::Tcp | Scheme::Tls => protocol == Protocol::Tcp,
            Scheme::Udp | Scheme::Ntp => matches!(protocol, Protocol::Udp | Protocol::Ntp),
            Scheme::Dns(_) if self.port.is_none() => protocol == Protocol::Dns,
            Scheme::Dns(_) => matches!(protocol, Protocol::Dns | Protocol::Udp),
        }
    }

    /// Returns the address of the host, if it is known without a lookup.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.host.as_str() {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.trim_matches(['[', ']']).parse().ok(),
        }
    }
}

impl Scheme {
    /// Returns the transport that a client tries first.
    pub fn transport(&self) -> Transport {
        match self {
            Self::Http | Self::Https | Self::Tcp | Self::Tls => Transport::Tcp,
            Self::Udp | Self::Ntp | Self::Dns(_) => Transport::Udp,
        }
    }
}

fn header(text: &str) -> Result<(String, HeaderValue), &'static str> {
    let expected = "expected a header such as 'Accept: text/html'";
    let (name, value) = text.split_once(':').ok_or(expected)?;
    HeaderName::try_from(name).map_err(|_| expected)?;
    Ok((name.to_owned(), value.trim().try_into().map_err(|_| expected)?))
}
