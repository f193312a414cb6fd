//! `[[listener]]`: the addresses that accept clients, with their limits and timeouts.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AnswerCache, BlockKind, ConfigDuration, Defaults, DotSegments, DropOddHeaders,
    ForwardingHeaders, Freebind, Http3, KeyPath, Listen, ListenList, ListenerTls, Name, Networks,
    OrFalse, Protocol, QueryValues, RateLimit, RequestId, Route, RuleBlock, Rules, Shorthand, Site,
    Size, SocketKey, TcpKeepalive, Transport, UnixClient, Upstream,
    forms::is_default,
    rules::Reference,
    units::{Bounded, NonZeroDuration},
};

/// One `[[listener]]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    /// The listener's name in logs, metrics and `/status`.
    ///
    /// Default: protocol and port, such as `"http-80"`, or `"http3-443"` with `http3.only`; or `"http-127.0.0.1:80"` if two listeners
    /// would get the same name.
    pub name: Option<Name>,
    /// The protocol that clients speak: `"tcp"`, `"http"`, `"udp"`, `"dns"` (over both UDP and TCP)
    /// or `"ntp"`.
    pub protocol: Protocol,
    /// The address to listen on, or a [list of addresses](host.md#several-addresses). No two
    /// addresses may overlap, but a TCP and a UDP listener may share a port. A listener may not be
    /// its own upstream.
    #[schemars(with = "super::OneOrMany<Listen>")]
    pub listen: ListenList,
    /// Whether the listener may bind an IP address that this host does not have yet, such as a
    /// [virtual IP address](host.md#a-virtual-ip-address).
    ///
    /// Default: `false`.
    pub freebind: Option<bool>,
    /// With `"nginx"`, the keys that are not set here get [nginx's defaults](nginx.md#importing).
    ///
    /// Default: evenkeel's own. Protocols: http.
    pub defaults: Option<Defaults>,
    /// A list of upstreams, as a shorthand for `pool`. They form a pool that has default settings
    /// and the listener's name.
    pub upstreams: Option<Vec<Upstream>>,
    // A config is cloned when it is loaded and when it is compiled. The clones share these two lists.
    /// The listener's [routes](#listenerroute).
    ///
    /// Default: none. Protocols: tcp, udp, http, dns.
    #[serde(default, rename = "route", skip_serializing_if = "is_default")]
    pub routes: Arc<Vec<Route>>,
    /// The listener's [virtual hosts](#listenersite). For tcp and dns, a site has only its hosts
    /// and its `tls`.
    ///
    /// Default: none. Protocols: tcp, http, dns.
    #[serde(default, rename = "site", skip_serializing_if = "is_default")]
    pub sites: Arc<Vec<Site>>,
    /// The keys that a listener shares with sites and routes.
    #[serde(default, rename = "*")]
    #[schemars(skip)]
    pub rules: Rules,
    /// Turns on [TLS termination](#listenertls).
    ///
    /// Default: off. Protocols: tcp, http, dns.
    pub tls: Option<ListenerTls>,
    /// Whether to wait for the client's TLS `ClientHello` before an upstream is picked.
    ///
    /// Default: only if a route, a hash key or a variable needs it. Protocols: tcp.
    pub read_tls_hello: Option<bool>,
    /// Whether a connection stays open in one direction after one side has finished sending. With
    /// `false`, it is closed as soon as either side finishes.
    ///
    /// Default: `true`. Protocols: tcp.
    pub half_close: Option<bool>,
    /// Peers in these networks must begin with a [PROXY protocol
    /// header](tcp.md#the-proxy-protocol).
    ///
    /// Default: none.
    pub proxy_protocol_from: Option<Networks>,
    /// The networks whose PROXY header is trusted to give the client's address. A PROXY header from
    /// any other peer only sets `$proxy_protocol_ip` and the related variables.
    ///
    /// Default: all of `proxy_protocol_from`.
    pub proxy_protocol_trusted: Option<Networks>,
    /// The client IP address that is assumed for a connection over a Unix socket. `"loopback"` is
    /// 127.0.0.1. `"unix"` is 255.255.255.255, which no IP client can have; networks and variables
    /// write that address as `unix:`.
    ///
    /// Default: `"loopback"`. Protocols: tcp, http, dns.
    pub unix_client: Option<UnixClient>,
    /// Sends [TCP keepalive probes](#tcp_keepalive) to clients.
    ///
    /// Default: off. Protocols: tcp, http, dns.
    pub tcp_keepalive: Option<TcpKeepalive>,

    /// A connection, a response or a flow is ended when no data has moved on it for this long. This
    /// is also the upper limit for `connect_timeout` and `header_timeout`.
    ///
    /// Default: `"1h"` for tcp, `"65s"` for http, otherwise `"30s"`.
    pub idle_timeout: Option<NonZeroDuration>,
    /// How long an idle client connection is kept open between requests. With `"0s"`, it is closed
    /// after the first request.
    ///
    /// Default: `idle_timeout`. Protocols: http.
    pub keep_alive_timeout: Option<ConfigDuration>,
    /// The time that a client gets to send its PROXY header and complete the TLS handshake. It also
    /// limits the header section of each HTTP/1 request, counted from its first byte.
    ///
    /// Default: `"30s"`. Protocols: tcp, http, dns.
    pub header_timeout: Option<NonZeroDuration>,
    /// How long a client may go without reading any of its response.
    ///
    /// Default: `idle_timeout`. Protocols: http.
    pub write_timeout: Option<NonZeroDuration>,
    /// A connection that is older than this is closed after its next request.
    ///
    /// Default: no limit. Protocols: http.
    pub max_connection_age: Option<NonZeroDuration>,
    /// How long evenkeel keeps reading and discarding a client's data after the last response on an
    /// HTTP/1 connection (lingering close). Closing at once would cause a TCP reset, which can
    /// destroy the response.
    ///
    /// Default: `"2s"`. Protocols: http.
    pub lingering_time: Option<ConfigDuration>,
    /// During `lingering_time`, the connection is closed if the client sends nothing for this long.
    ///
    /// Default: `lingering_time`. Protocols: http.
    pub lingering_timeout: Option<NonZeroDuration>,

    /// The maximum number of open connections, across all workers.
    ///
    /// Default: no limit. Protocols: tcp, http, dns.
    pub max_connections: Option<Bounded<1, 100_000_000>>,
    /// The maximum number of open connections from one IPv4 address or one IPv6 /64, across all
    /// workers.
    ///
    /// Default: no limit. Protocols: tcp, http, dns.
    pub max_connections_per_client: Option<Bounded<1, 100_000_000>>,
    /// The maximum size of a request line and its headers together, from 1 KiB to 16 MiB.
    ///
    /// Default: `"64KiB"`. Protocols: http.
    pub max_header_size: Option<Size<1024, { 16 << 20 }>>,
    /// The maximum length of the request line, and of each header line. A longer request line gets
    /// 414, and a longer header gets 400.
    ///
    /// Default: no limit. Protocols: http.
    pub max_header_line_size: Option<Size<1, { 16 << 20 }>>,
    /// A client connection is closed after this many requests.
    ///
    /// Default: no limit. Protocols: http.
    pub max_requests: Option<Bounded<1, { u32::MAX }>>,
    /// The maximum number of concurrent requests on one HTTP/2 or HTTP/3 connection, up to 4,096.
    ///
    /// Default: `128`. Protocols: http.
    pub max_streams: Option<Bounded<1, 4096>>,

    /// Whether clients may use HTTP/2.
    ///
    /// Default: `true`. Protocols: http.
    pub http2: Option<bool>,
    /// Whether clients may use [HTTP/3](http3.md), on the same ports over UDP. HTTP/3 needs `tls`.
    /// This key takes `true` or a [table](#listenerhttp3).
    ///
    /// Default: `false`. Protocols: http.
    pub http3: Option<OrFalse<Shorthand<Http3>>>,
    /// With `true`, a request header is dropped if its name has anything but letters, digits and
    /// `-`. `"except-underscores"` also allows `_`.
    ///
    /// Default: `false`. Protocols: http.
    pub drop_odd_headers: Option<DropOddHeaders>,
    /// Whether to reject these requests with 400, as nginx does: a method with anything but capital
    /// letters, `-` and `_`; the request target `*`; an empty `Host`; a `Content-Length` with a
    /// comma; and a repeated `Authorization`, `Proxy-Authorization`, `Content-Length`,
    /// `Content-Range`, `Expect` or `If-` header.
    ///
    /// Default: `false`. Protocols: http.
    pub strict_requests: Option<bool>,
    /// Whether to answer 400 to a path in which a `%` does not start a valid percent-encoding.
    ///
    /// Default: `false`. Protocols: http.
    pub refuse_bad_escapes: Option<bool>,
    /// Whether header names keep their letter case between HTTP/1 peers. Otherwise they are sent in
    /// lower case. Headers that rules add are written as the config spells them.
    ///
    /// Default: `false`. Protocols: http.
    pub preserve_header_case: Option<bool>,
    /// How a [path with `.` or `..` segments](http.md#routes) is handled. `"refuse"` rejects the
    /// request, and `"resolve"` resolves the segments for routing, but passes the path on
    /// unchanged.
    ///
    /// Default: `"refuse"`. Protocols: http.
    pub dot_segments: Option<DotSegments>,
    /// How a template writes headers, cookies and `$target` into [a query
    /// string](variables.md#text-stays-text). `"encoded"` percent-encodes them, and `"raw"` writes
    /// them unchanged.
    ///
    /// Default: `"encoded"`. Protocols: http.
    pub query_values: Option<QueryValues>,
    /// `"set"` writes `X-Forwarded-For` and the other forwarding headers. `"pass"` passes on every
    /// client's forwarding headers unchanged, and adds none.
    ///
    /// Default: `"set"`. Protocols: http.
    pub forwarding_headers: Option<ForwardingHeaders>,
    /// Clients in these networks are trusted proxies, whose [forwarding headers](http.md#headers)
    /// are kept.
    ///
    /// Default: none. Protocols: http.
    pub trusted_proxies: Option<Networks>,

    /// Only clients in these networks are served. The [rules](#rules) of sites and routes can
    /// narrow this list, but not widen it.
    ///
    /// Default: private addresses for dns, otherwise everyone.
    pub allow: Option<Networks>,
    /// Clients in these networks are refused, even if they are in `allow`.
    ///
    /// Default: none.
    pub deny: Option<Networks>,
    /// Limits the rate of datagrams, or of DNS queries on any transport, from each client.
    ///
    /// Default: no limit. Protocols: udp, dns, ntp.
    pub rate_limit: Option<RateLimit>,
    /// The size of each socket's receive buffer.
    ///
    /// Default: `"4MiB"` if the kernel allows it; for a flow's own socket, the kernel's default.
    /// Protocols: udp, dns, ntp.
    pub receive_buffer: Option<Size>,
    /// The size of each socket's send buffer.
    ///
    /// Default: the same as for `receive_buffer`. Protocols: udp, dns, ntp.
    pub send_buffer: Option<Size>,

    /// The maximum number of flows on each port, across all workers. Flows never use more than
    /// three quarters of the file descriptors.
    ///
    /// Default: half the file descriptor limit, shared among the UDP ports, and at most 16,384.
    /// Protocols: udp.
    pub max_flows: Option<Bounded<1, 1_000_000>>,
    /// The number of replies that are expected for each datagram from a client. `0` means one-way
    /// traffic.
    ///
    /// Default: unknown. Protocols: udp.
    pub replies: Option<Bounded<0, 65_535>>,
    /// After a client has sent this many datagrams, its next datagram starts a new flow.
    ///
    /// Default: no limit. Protocols: udp.
    pub requests: Option<Bounded<1, { u32::MAX }>>,
    /// How often an upstream is picked. `"flow"` sends all datagrams of a flow to one upstream, and
    /// `"packet"` picks an upstream for each datagram.
    ///
    /// Default: `"flow"`. Protocols: udp.
    pub spread: Option<Spread>,

    /// A query that is unanswered for this long is also sent to another upstream.
    ///
    /// Default: `"500ms"`. Protocols: dns.
    pub resend_after: Option<NonZeroDuration>,
    /// The maximum number of resends, as a percentage of queries.
    ///
    /// Default: `10`. Protocols: dns.
    pub resend_budget: Option<Bounded<0, 100>>,
    /// Clients in these networks may send zone transfers (AXFR, IXFR), UPDATE and NOTIFY.
    ///
    /// Default: loopback. Protocols: dns.
    pub allow_zone_operations: Option<Networks>,
    /// [Caches the answers](dns.md#the-cache) of upstreams. It takes `true` or a
    /// [table](#listeneranswer_cache).
    ///
    /// Default: `false`. Protocols: dns.
    pub answer_cache: Option<OrFalse<Shorthand<AnswerCache>>>,
    /// Whether the admin listener shows the [busiest clients and
    /// names](dns.md#the-busiest-clients-and-names).
    ///
    /// Default: `false`. Protocols: dns.
    pub track_busiest: Option<bool>,
    /// Gives each request an [ID](logs.md#request-ids), and sends it to the upstream and to the
    /// client. It takes `true`, the name of a header, or a [table](#request_id).
    ///
    /// Default: `false`. Protocols: http.
    pub request_id: Option<OrFalse<Shorthand<RequestId>>>,
}

impl Listener {
    /// Returns a listener whose other settings all have their defaults.
    pub fn new(protocol: Protocol, listen: Listen, upstreams: Vec<Upstream>) -> Self {
        Self { protocol, listen: listen.into(), upstreams: Some(upstreams), ..Self::default() }
    }

    /// Returns the transports of the listener's protocol. DNS uses both, but DNS over TLS only TCP.
    pub fn transports(&self) -> &'static [Transport] {
        match self.protocol {
            Protocol::Dns if self.tls.is_none() => &[Transport::Udp, Transport::Tcp],
            Protocol::Tcp | Protocol::Http | Protocol::Dns => &[Transport::Tcp],
            Protocol::Udp | Protocol::Ntp => &[Transport::Udp],
        }
    }

    /// Returns the transports that the listener binds, which for HTTP/3 include UDP.
    pub fn bound_transports(&self) -> &'static [Transport] {
        match self.http3() {
            Some(http3) if http3.only => &[Transport::Udp],
            Some(_) => &[Transport::Tcp, Transport::Udp],
            None => self.transports(),
        }
    }

    /// Returns a key for each socket that the listener needs: one for each transport, address and
    /// port.
    pub fn sockets(&self) -> impl Iterator<Item = SocketKey> {
        self.bound_transports().iter().flat_map(|&transport| {
            self.listen.addresses().map(move |address| SocketKey { transport, address })
        })
    }

    /// Returns the listener's own rules, followed by those of its sites, routes and steps. `path`
    /// is the listener's position in the config.
    pub fn rule_blocks(&self, path: &KeyPath) -> Vec<RuleBlock<'_>> {
        let mut all = Vec::new();
        RuleBlock { path: path.clone(), rules: &self.rules, kind: BlockKind::Listener }
            .collect_into(&self.routes, &mut all);
        for (index, site) in self.sites.iter().enumerate() {
            RuleBlock {
                path: path.key("site").index(index),
                rules: &site.rules,
                kind: BlockKind::Site(site),
            }
            .collect_into(&site.routes, &mut all);
        }
        all
    }

    /// Returns everything that the listener's rules refer to.
    pub(super) fn references(&self) -> Vec<Reference<'_>> {
        self.rule_blocks(&KeyPath::default())
            .iter()
            .flat_map(RuleBlock::references)
            .map(|(_, reference)| reference)
            .collect()
    }

    /// Returns the name of each pool that the listener's rules refer to. A name may repeat.
    pub fn named_pools(&self) -> impl Iterator<Item = &Name> {
        self.references().into_iter().filter_map(|reference| {
            if let Reference::Pool(name) = reference { Some(name) } else { None }
        })
    }

    /// Returns the name of the pool that the listener's own `upstreams` make. That pool has the
    /// listener's `name`.
    pub fn inline_pool<'a>(&self, name: &'a Name) -> Option<&'a Name> {
        self.upstreams.as_ref().map(|_| name)
    }

    /// Returns the names of all pools that the listener called `name` can send to.
    pub fn pool_names<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Name> {
        self.named_pools().chain(self.inline_pool(name))
    }

    pub fn freebind(&self) -> Freebind {
        if self.freebind == Some(true) { Freebind::On } else { Freebind::Off }
    }

    pub fn idle_timeout(&self) -> Duration {
        let default = match self.protocol {
            Protocol::Tcp => 3600,
            Protocol::Udp | Protocol::Dns | Protocol::Ntp => 30,
            // A cloud load balancer in front of us keeps idle connections for 60 s. It must close
            // them first, or it may send a request on a connection that we are closing.
            Protocol::Http => 65,
        };
        self.idle_timeout.map_or(Duration::from_secs(default), NonZeroDuration::get)
    }

    pub fn keep_alive_timeout(&self) -> Duration {
        self.keep_alive_timeout.map_or(self.idle_timeout(), |timeout| timeout.0)
    }

    pub fn connect_timeout(&self, rules: &Rules) -> Duration {
        // This allows for a SYN that is lost twice: the kernel retransmits it after 1 s and 3 s.
        let default = Duration::from_secs(5);
        rules.connect_timeout.map_or(default, NonZeroDuration::get).min(self.idle_timeout())
    }

    /// Returns the time allowed for the PROXY header and the TLS handshake together, and for the
    /// head of each request.
    pub fn header_timeout(&self) -> Duration {
        self.header_timeout
            .map_or(Duration::from_secs(30), NonZeroDuration::get)
            .min(self.idle_timeout())
    }

    pub fn body_timeout(&self, rules: &Rules) -> Duration {
        rules.body_timeout.map_or(self.idle_timeout(), NonZeroDuration::get)
    }

    pub fn write_timeout(&self) -> Duration {
        self.write_timeout.map_or(self.idle_timeout(), NonZeroDuration::get)
    }

    pub fn tunnel_timeout(&self, rules: &Rules) -> Duration {
        rules
            .tunnel_timeout
            .or(self.idle_timeout)
            .map_or(Duration::from_secs(3600), NonZeroDuration::get)
    }

    pub fn max_header_size(&self) -> usize {
        self.max_header_size.map_or(64 << 10, Size::bytes)
    }

    pub fn max_streams(&self) -> u32 {
        self.max_streams.map_or(128, Bounded::get)
    }

    pub fn allows_http2(&self) -> bool {
        self.http2.unwrap_or(true)
    }

    pub fn http3(&self) -> Option<&Http3> {
        super::enabled(self.http3.as_ref()).map(|settings| &settings.0)
    }

    pub fn request_id(&self) -> Option<&RequestId> {
        super::enabled(self.request_id.as_ref()).map(|settings| &settings.0)
    }

    pub fn preserves_header_case(&self) -> bool {
        self.preserve_header_case.unwrap_or(false)
    }

    /// Returns the address that rules see for a connection from `peer`. It differs from `peer` only
    /// on a Unix socket with `unix_client = "unix"`.
    pub fn peer_address(&self, peer: SocketAddr) -> SocketAddr {
        if self.unix_client == Some(UnixClient::Unix) && self.listen.is_unix_peer(peer) {
            (UnixClient::IP, 0).into()
        } else {
            peer
        }
    }

    pub fn expects_proxy_header(&self, peer: IpAddr) -> bool {
        self.proxy_protocol_from.as_ref().is_some_and(|networks| networks.contains(peer))
    }

    pub fn trusts_proxy_header(&self, peer: IpAddr) -> bool {
        self.proxy_protocol_trusted.as_ref().is_none_or(|networks| networks.contains(peer))
    }

    pub fn response_timeout(&self) -> Duration {
        let default = match self.protocol {
            Protocol::Tcp | Protocol::Http => self.idle_timeout(),
            // A stub resolver gives up after 5 s by default, so a later reply would be of no use.
            Protocol::Udp | Protocol::Dns | Protocol::Ntp => {
                self.idle_timeout().min(Duration::from_secs(5))
            }
        };
        self.rules.response_timeout.map_or(default, NonZeroDuration::get)
    }

    pub fn resend_after(&self) -> Duration {
        self.resend_after.map_or(Duration::from_millis(500), NonZeroDuration::get)
    }

    pub fn resend_budget(&self) -> u32 {
        self.resend_budget.map_or(10, Bounded::get)
    }

    pub fn answer_cache(&self) -> Option<AnswerCache> {
        super::enabled(self.answer_cache.as_ref()).map(|settings| settings.0)
    }

    /// Returns whether the listener expects no replies from its upstreams.
    pub fn is_one_way(&self) -> bool {
        self.replies.is_some_and(|replies| replies.get() == 0)
    }
}

/// Whether a udp listener picks an upstream for each flow or for each datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Spread {
    Flow,
    Packet,
}
