//! Generates the configs of the scenarios that have every kind of traffic.

use std::{net::SocketAddr, path::PathBuf};

use fastrand::Rng;

use crate::{
    disk::{ACCESS_LOG, RESPONSES, UPLOADS},
    farm,
    kit::*,
    network::Network,
    upstream::Service,
};

/// The addresses of the balancer's listeners.
#[derive(Clone, Copy)]
pub struct Frontends {
    pub tcp: SocketAddr,
    pub secure_tcp: SocketAddr,
    pub http: SocketAddr,
    /// It also has HTTP/3 and DNS over HTTPS.
    pub https: SocketAddr,
    pub dns: SocketAddr,
    pub secure_dns: SocketAddr,
    pub ntp: SocketAddr,
    pub udp: SocketAddr,
    /// A listener that only some of the configs have.
    spare: SocketAddr,
}

/// What all the configs of one soak have in common.
pub struct Layout {
    pub frontends: Frontends,
    /// The first address of each upstream.
    pub upstreams: [SocketAddr; farm::SIZE],
    pub disk: PathBuf,
    pub has_fast_path: bool,
}

/// Makes the choices of one config. Without a generator, it always takes the first.
struct Chooser<'a>(Option<&'a mut Rng>);

impl Frontends {
    pub fn new(network: &Network) -> Self {
        let [tcp, secure_tcp, http, https, dns, secure_dns, ntp, udp, spare] =
            [(); 9].map(|()| (network.listen_ip(), free_port()).into());
        Self { tcp, secure_tcp, http, https, dns, secure_dns, ntp, udp, spare }
    }
}

impl Chooser<'_> {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.as_mut().map_or(0, |random| random.usize(..choices.len()))]
    }
}

impl Layout {
    /// Returns a valid config: a random one, or without `random` always the same one.
    pub fn config(&self, random: Option<&mut Rng>) -> String {
        let choose = &mut Chooser(random);
        // Most choices keep datagrams on sockets, so most configs for the fast path leave them out.
        let favours_fast_path = self.has_fast_path && choose.one_of(&[true, true, true, false]);
        let mut tables = vec![self.top_level()];
        for service in Service::ALL {
            tables.push(self.pool(service, favours_fast_path, choose));
        }
        tables.push(self.sticky_pool(choose));
        tables.extend(self.listeners(favours_fast_path, choose));
        tables.join("\n") + "\n"
    }

    /// The old process of an upgrade gets time for all its connections. The caches are small, so
    /// that they evict responses all the time.
    fn top_level(&self) -> String {
        let mut fast_path = String::new();
        if self.has_fast_path {
            fast_path = format!("fast_path.interfaces = {:?}\n", Network::INTERFACES);
        }
        format!(
            "{fast_path}shutdown = {{ idle = '1h', timeout = '1h' }}\n\
             response_buffers = {{ memory = '1MiB', disk = '16MiB' }}\n\
             [cache.memory]\nmemory = '2MiB'\n\
             [cache.disk]\nmemory = '1MiB'\ndisk = '8MiB'\ndirectory = '{}/cache'",
            self.disk.display()
        )
    }

    fn pool(&self, service: Service, favours_fast_path: bool, choose: &mut Chooser<'_>) -> String {
        let http_check = "check = 'http', path = '/healthz'";
        let (name, check, keys) = match service {
            Service::Tcp => ("tcp", "check = 'tcp', expect = { hex = '0a' }", ""),
            Service::Http1 => ("http1", http_check, ""),
            Service::Http2 => ("http2", http_check, "protocol = 'http2'"),
            Service::FastCgi => ("fastcgi", http_check, "protocol = 'fastcgi'"),
            Service::Dns => ("dns", "check = 'dns'", ""),
            Service::Ntp => ("ntp", "check = 'ntp', max_offset = '1m'", ""),
            Service::Udp => ("udp", "check = 'udp', send = 'ping', expect = 'ping'", ""),
        };
        let mut upstreams = self.weighted_upstreams(service, choose);
        upstreams[farm::SIZE - 1] = upstreams[farm::SIZE - 1].replace(
            "weight",
            choose.one_of(&["weight", "drain = true, weight", "backup = true, weight"]),
        );
        let count = farm::SIZE - choose.one_of(&[0, 0, 1]);
        let mut methods = &METHODS[..];
        if favours_fast_path && matches!(service, Service::Dns | Service::Ntp) {
            methods = &METHODS[..2];
        }
        format!(
            "[pool.{name}]\nupstreams = [{}]\nbalance = '{}'\n{keys}\n\
             passive = {{ eject_for = '200ms', max_eject_for = '200ms' }}\n\
             health = {{ {check}, interval = '200ms', timeout = '2s', fall = 1, rise = 1 }}",
            upstreams[..count].concat(),
            choose.one_of(methods),
        )
    }

    /// This pool always has every upstream, and a slow machine cannot fail its checks. So only a
    /// fault or an upgrade can move a session.
    fn sticky_pool(&self, choose: &mut Chooser<'_>) -> String {
        format!(
            "[pool.sticky]\nupstreams = [{}]\nbalance = '{}'\npassive.failures = 0\n\
             health = {{ check = 'tcp', interval = '200ms', timeout = '1m', fall = 1, rise = 1 }}\n\
             sticky = {{ method = 'learn', lookup = '$cookie_sid', create = '$upstream_cookie_sid', \
             max_sessions = 100 }}",
            self.weighted_upstreams(Service::Http1, choose).concat(),
            choose.one_of(&METHODS),
        )
    }

    fn weighted_upstreams(
        &self,
        service: Service,
        choose: &mut Chooser<'_>,
    ) -> [String; farm::SIZE] {
        self.upstreams.map(|first| {
            let weight = choose.one_of(&[1, 2, 3]);
            format!("{{ address = '{}', weight = {weight} }},", service.at(first))
        })
    }

    fn listeners(&self, favours_fast_path: bool, choose: &mut Chooser<'_>) -> Vec<String> {
        let frontends = &self.frontends;
        let web = self.routes(choose);
        let response_timeout = format!("response_timeout = '{DATAGRAM_TIMEOUT}s'\n");
        let listeners = [
            ("tcp", "tcp", frontends.tcp, String::new()),
            ("secure-tcp", "tcp", frontends.secure_tcp, tls::KEYS.to_owned()),
            ("http", "http", frontends.http, web.clone()),
            ("https", "http", frontends.https, web + tls::KEYS + "http3 = true"),
            ("dns", "dns", frontends.dns, response_timeout.clone()),
            ("secure-dns", "dns", frontends.secure_dns, response_timeout.clone() + tls::KEYS),
            ("ntp", "ntp", frontends.ntp, response_timeout),
            ("udp", "udp", frontends.udp, format!("idle_timeout = '{DATAGRAM_TIMEOUT}s'")),
            ("spare", "dns", frontends.spare, String::new()),
        ];
        let count = listeners.len() - choose.one_of(&[1, 0]);
        let on_disk =
            format!("{{ format = 'json', path = '{}/{ACCESS_LOG}' }}", self.disk.display());
        let tables = listeners.into_iter().take(count).map(|(name, protocol, address, keys)| {
            let pool = if protocol == "http" { "http1" } else { protocol };
            let log = match name {
                "https" => &on_disk,
                "dns" | "ntp" | "udp" if favours_fast_path => "'off'",
                // An access log makes traffic take the code path that evaluates rules.
                _ => choose.one_of(&["'off'", "{ format = 'json', path = '/dev/null' }"]),
            };
            format!(
                "[[listener]]\nname = '{name}'\nprotocol = '{protocol}'\nlisten = '{address}'\n\
                 pool = '{pool}'\naccess_log = {log}\n{keys}"
            )
        });
        tables.collect()
    }

    fn routes(&self, choose: &mut Chooser<'_>) -> String {
        let disk = self.disk.display();
        let buffer_body = format!("buffer_body.directory = '{disk}/{UPLOADS}'");
        let buffer_response = format!("buffer_response.directory = '{disk}/{RESPONSES}'");
        let buffered_pool = choose.one_of(&["http1", "http2"]);
        let mut sometimes_buffer = || choose.one_of(&["buffer_response = false", &buffer_response]);
        let mut routes = vec![
            "path = '/http2', pool = 'http2'".to_owned(),
            "path = '/sticky', pool = 'sticky'".to_owned(),
            "path = '/dns-query', dns = 'dns'".to_owned(),
            format!(
                "path = '/buffered', pool = '{buffered_pool}', {buffer_body}, {buffer_response}"
            ),
            format!("path = '/fastcgi', pool = 'fastcgi', {}", sometimes_buffer()),
        ];
        for name in ["memory", "disk"] {
            routes.push(format!(
                "path = '/cache/{name}', pool = 'http1', cache = {{ name = '{name}', key = '$target' }}, \
                 response_headers.set.x-cache = '$cache_status', {}",
                sometimes_buffer()
            ));
        }
        format!("route = [{{ {} }}]\n", routes.join(" },\n{ "))
    }
}

/// The balancing methods. The fast path has the first two.
const METHODS: [&str; 5] =
    ["round-robin", "client-ip", "least-conn", "random-two", "least-latency"];

/// The timeout of the datagram listeners, in seconds. A freeze lasts little longer than a health
/// check's timeout, so the replies that it delays are still delivered.
const DATAGRAM_TIMEOUT: u32 = 10;
