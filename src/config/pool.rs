//! `[pool.NAME]`: a group of upstreams, and how traffic is balanced among them.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Balance, ClientSubnet, DnsTransport, FilePath, HashOn, Health, ListenSet, NameServer, Networks,
    Passive, Protocol, Retry, SourceAddress, Sticky, TcpKeepalive, Template, TlsSetting, Upstream,
    UpstreamAddress, UpstreamTls,
    forms::{FromShorthand, OneOrMany, OrFalse, Shorthand, default_if_true, is_default},
    units::{Bounded, NonZeroDuration},
};

/// One `[pool.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[expect(clippy::struct_excessive_bools, reason = "each is a key of the config")]
pub struct Pool {
    /// The pool's upstreams (backend servers). Each is an address, or a table with an `address` and
    /// settings of its own.
    ///
    /// Required: unless there is an `upstreams_from`, an `address` or `may_be_empty`.
    #[serde(skip_serializing_if = "is_default")]
    pub upstreams: Vec<Upstream>,
    /// A file that [lists more upstreams](pools.md#upstreams-from-a-file), one on each line. A change
    /// to it applies without a reload.
    ///
    /// Default: none.
    pub upstreams_from: Option<FilePath>,
    /// Whether the pool may have no upstreams, for example because its [upstreams are set at run
    /// time](embedding.md#upstreams). Traffic to an empty pool fails as if all upstreams were down.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub may_be_empty: bool,
    /// A template that [gives the host and port](rules.md#choosing-a-pool) for each request or
    /// connection. Use it instead of `upstreams`.
    pub address: Option<Template>,
    /// The networks that `address` is allowed to connect to.
    ///
    /// Required: with `address`.
    pub allow: Option<Networks>,
    /// The ports that `address` is allowed to connect to.
    ///
    /// Default: any.
    pub allow_ports: Option<OneOrMany<Bounded<1, 65_535>>>,
    /// The name servers that resolve the pool's host names. If this is set, the names that come
    /// from `address` are resolved without the hosts file and the search domains.
    ///
    /// Default: those of `[resolver]`.
    pub name_servers: Option<Vec<NameServer>>,
    /// How long a host name is cached before it is resolved again.
    ///
    /// Default: the TTL of its records, kept between 1 s and 30 s.
    pub name_ttl: Option<NonZeroDuration>,
    /// How long traffic waits for the DNS lookup of a host name that comes from `address` and is
    /// not cached yet.
    ///
    /// Default: `connect_timeout`.
    pub lookup_timeout: Option<NonZeroDuration>,
    /// Whether an upstream may be the listener itself. This is for rules that send a request
    /// through the listener a second time.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub may_loop: bool,

    /// The [balancing method](pools.md#balancing): `"round-robin"`, `"least-conn"`, `"random-two"`,
    /// `"least-latency"`, `"client-ip"` or `"hash"`. The methods `"nginx-hash"`,
    /// `"nginx-consistent"` and `"nginx-ip-hash"` pick the same upstream as nginx would.
    ///
    /// Default: `"hash"` if there is a `hash_on`, `"client-ip"` for ntp, otherwise `"round-robin"`.
    pub balance: Option<Balance>,
    /// The key for balancing by hash: `"client"`, `"host"`, `"path"`, `"target"`, `"header:NAME"`,
    /// `"cookie:NAME"`, `"query:NAME"` or a template.
    pub hash_on: Option<HashOn>,
    /// Turns on [session affinity](#poolnamesticky).
    ///
    /// Default: off.
    pub sticky: Option<Sticky>,
    /// The time over which a new or recovered upstream ramps up to its full share of the traffic.
    ///
    /// Default: off.
    pub slow_start: Option<NonZeroDuration>,
    /// Whether upstreams are still tried when all of them are down.
    ///
    /// Default: `true`, but `false` with `health.mandatory` or `close_on_down`.
    pub last_resort: Option<bool>,
    /// Whether the connections of tcp listeners are [closed](pools.md#closing-connections) when
    /// their upstream goes down or leaves the pool.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub close_on_down: bool,

    /// The protocol that http listeners speak to the upstreams: `"http1"`, `"http2"`, or
    /// [`"fastcgi"`, `"uwsgi"` or `"scgi"`](applications.md). gRPC needs `"http2"`.
    ///
    /// Default: `"http1"`.
    pub protocol: Option<UpstreamProtocol>,
    /// Whether idle upstream connections are kept open for later requests. A
    /// [table](#poolnamekeep_alive) sets limits on their reuse. uwsgi and SCGI connections cannot
    /// be reused.
    ///
    /// Default: `true` for HTTP, and `false` for FastCGI.
    pub keep_alive: Option<OrFalse<Shorthand<KeepAlive>>>,
    /// Whether to use TLS to the upstreams. It takes `true`, `false` or a [table](#poolnametls).
    ///
    /// Default: `false`.
    pub tls: Option<TlsSetting>,
    /// How DNS queries [reach the upstreams](dns.md#tcp-and-tls-to-upstreams). With `"same"`, a
    /// query that came over UDP goes on over UDP. With `"tcp"`, every query goes over TCP.
    ///
    /// Default: `"tcp"` with `tls`, otherwise `"same"`.
    pub transport: Option<DnsTransport>,
    /// Adds the [client's subnet](dns.md#the-clients-subnet) to DNS queries. It takes `true` or a
    /// [table](#poolnameclient_subnet).
    ///
    /// Default: `false`.
    pub client_subnet: Option<OrFalse<Shorthand<ClientSubnet>>>,
    /// Sends each client's address to the upstream in a PROXY protocol header of version `"v1"` or
    /// `"v2"`. Datagrams need `"v2"`.
    ///
    /// Default: off.
    pub proxy_protocol: Option<ProxyProtocol>,
    /// The local IP address that connections to upstreams come from, including health checks. If a
    /// host name has addresses of the other IP version, those are not used.
    ///
    /// Default: chosen by the kernel.
    pub source_address: Option<SourceAddress>,
    /// Whether the connections and flows of tcp and udp listeners reach the upstreams [from the
    /// client's own IP address](host.md#the-clients-address-towards-upstreams). This needs the
    /// capability `CAP_NET_RAW`, and IP routing that brings the replies back to this host.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub transparent: bool,
    /// Sends [TCP keepalive probes](#tcp_keepalive) to upstreams.
    ///
    /// Default: off.
    pub tcp_keepalive: Option<TcpKeepalive>,
    /// Whether to connect to upstreams on [the port that the client connected
    /// to](tcp.md#port-ranges).
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub same_port: bool,

    /// The settings for [active health checks](#poolnamehealth).
    #[serde(skip_serializing_if = "is_default")]
    pub health: Health,
    /// The settings for [passive health checks](#poolnamepassive), which eject an upstream when
    /// real traffic fails.
    #[serde(skip_serializing_if = "is_default")]
    pub passive: Passive,
    /// The settings for [retries](#poolnameretry).
    #[serde(skip_serializing_if = "is_default")]
    pub retry: Retry,
}

impl Pool {
    /// Returns whether a connection to `upstream` is certain to arrive at one of `listeners` again.
    /// Returns false if the pool has `may_loop`.
    pub fn loops_back_to(&self, listeners: &ListenSet, upstream: &UpstreamAddress) -> bool {
        if self.may_loop {
            false
        } else if self.same_port {
            listeners.is_reached_on_same_port(upstream)
        } else {
            listeners.is_reached_by(upstream)
        }
    }

    /// Returns the pool's templates, each with the name of its key.
    pub fn templates(&self) -> impl Iterator<Item = (&'static str, &Template)> {
        let key = if let Some(HashOn::Template(key)) = &self.hash_on {
            Some(("hash_on", key))
        } else {
            None
        };
        let sticky = self.sticky.iter().flat_map(Sticky::templates).map(|one| ("sticky", one));
        self.address.iter().map(|address| ("address", address)).chain(key).chain(sticky)
    }

    /// Returns whether `allow` and `allow_ports` let the `address` template connect to
    /// `destination`.
    pub fn allows(&self, destination: SocketAddr) -> bool {
        // Linux treats the unspecified address as loopback, which `allow` may not include.
        !destination.ip().to_canonical().is_unspecified()
            && self.allow.as_ref().is_some_and(|allow| allow.contains(destination.ip()))
            && self.allow_ports.as_ref().is_none_or(|ports| {
                ports.iter().any(|port| port.get() == u32::from(destination.port()))
            })
    }

    /// Returns the balancing method. `protocol` is that of the pool's listeners, if it has any.
    pub fn balance(&self, protocol: Option<Protocol>) -> Balance {
        match self.balance {
            Some(balance) => balance,
            None if self.hash_on.is_some() => Balance::Hash,
            // An NTP client assumes that all its samples come from one clock.
            None if protocol == Some(Protocol::Ntp) => Balance::ClientIp,
            None => Balance::RoundRobin,
        }
    }

    /// Returns whether upstreams that are down may get traffic.
    pub fn last_resort(&self) -> bool {
        self.last_resort.unwrap_or(!self.health.mandatory && !self.close_on_down)
    }

    /// Returns the limits on reusing upstream connections, or `None` if they are not reused.
    pub fn keep_alive(&self) -> Option<KeepAlive> {
        match &self.keep_alive {
            // An idle connection would hold one of the few processes that php-fpm has.
            None if self.protocol == Some(UpstreamProtocol::Fastcgi) => None,
            None => Some(KeepAlive::default()),
            Some(OrFalse(settings)) => settings.as_deref().copied(),
        }
    }

    /// Sets `keep_alive.max_age`, if the pool keeps connections and has no such limit.
    pub(super) fn default_max_age_to(&mut self, max_age: NonZeroDuration) {
        if let Some(settings) = self.keep_alive() {
            let max_age = settings.max_age.or(Some(max_age));
            self.keep_alive = Some(OrFalse(Some(Shorthand(KeepAlive { max_age, ..settings }))));
        }
    }

    /// Returns the TLS settings for traffic, or `None` if it is not encrypted.
    pub fn tls(&self) -> Option<UpstreamTls> {
        self.tls.as_ref()?.settings()
    }

    /// Returns whether DNS queries from UDP clients go to the upstreams over TCP or TLS.
    pub fn takes_dns_over_tcp_only(&self) -> bool {
        self.transport == Some(DnsTransport::Tcp)
            || self.tls.as_ref().is_some_and(|tls| *tls != TlsSetting::Off)
    }

    /// Returns the TLS settings for health checks. They are those for traffic, unless the checks
    /// have their own `port` or `tls`.
    pub fn check_tls(&self) -> Option<UpstreamTls> {
        match &self.health.tls {
            None if self.health.port.is_some() => None,
            None => self.tls(),
            Some(TlsSetting::On) => Some(self.tls().unwrap_or_default()),
            Some(choice) => choice.settings(),
        }
    }

    /// Returns the version of the PROXY header that health checks send, if they send one.
    pub fn check_proxy_protocol(&self) -> Option<ProxyProtocol> {
        let is_sent = self.health.proxy_protocol.unwrap_or(self.health.port.is_none());
        if is_sent { self.proxy_protocol } else { None }
    }

    /// Returns the protocol in which an HTTP health check is sent.
    pub fn check_protocol(&self) -> UpstreamProtocol {
        if self.health.port.is_some() {
            UpstreamProtocol::Http1
        } else {
            self.protocol.unwrap_or_default()
        }
    }
}

/// `[pool.NAME.keep_alive]`: the limits on reusing an upstream connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KeepAlive {
    /// How long a connection may be idle and still be reused. Set it below the upstream's own
    /// keep-alive timeout.
    ///
    /// Default: `"60s"`, or `"1s"` for a request that cannot be sent twice.
    pub idle_timeout: Option<NonZeroDuration>,
    /// A connection that has reached this age is closed after its request, and not reused.
    ///
    /// Default: no limit, or the value of `evenkeel run --keep-alive-max-age`.
    pub max_age: Option<NonZeroDuration>,
    /// The maximum number of requests on one connection.
    ///
    /// Default: no limit.
    pub max_requests: Option<Bounded<1, { u32::MAX }>>,
    /// The maximum number of idle HTTP/1.1 connections that each worker keeps for this pool. Beyond
    /// that, the one that has been idle longest is closed.
    ///
    /// Default: `1024`.
    pub max_idle: Option<Bounded<1, 1024>>,
}

impl FromShorthand for KeepAlive {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// The protocol in which HTTP requests are sent to upstreams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UpstreamProtocol {
    #[default]
    Http1,
    Http2,
    Fastcgi,
    Uwsgi,
    Scgi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpVersion {
    Http1,
    Http2,
}

impl UpstreamProtocol {
    pub fn http_version(self) -> Option<HttpVersion> {
        match self {
            Self::Http1 => Some(HttpVersion::Http1),
            Self::Http2 => Some(HttpVersion::Http2),
            Self::Fastcgi | Self::Uwsgi | Self::Scgi => None,
        }
    }
}

/// The version of the PROXY protocol header that tells upstreams the client's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    V1,
    V2,
}
