//! Generates valid and invalid configs and new certificates, and reloads the balancer with them.

use std::{fmt, fs, net::SocketAddr};

use fastrand::Rng;

use crate::{farm, kit::*, upstream::Service};

/// The addresses of the balancer's listeners.
#[derive(Clone, Copy)]
pub struct Frontends {
    pub tcp: SocketAddr,
    pub secure_tcp: SocketAddr,
    pub http: SocketAddr,
    pub https: SocketAddr,
    pub dns: SocketAddr,
    pub ntp: SocketAddr,
    pub udp: SocketAddr,
    /// A listener that only some of the configs have.
    spare: SocketAddr,
}

impl Frontends {
    pub fn new() -> Self {
        let [tcp, secure_tcp, http, https, dns, ntp, udp, spare] = [(); 8].map(|()| free_address());
        Self { tcp, secure_tcp, http, https, dns, ntp, udp, spare }
    }
}

/// Returns a valid config: a random one, or without `random` always the same one.
pub fn text(
    frontends: &Frontends,
    ports: [u16; farm::SIZE],
    mut random: Option<&mut Rng>,
) -> String {
    let mut choose = |choices: &[&'static str]| {
        choices[random.as_mut().map_or(0, |random| random.usize(..choices.len()))]
    };
    let mut tables = Vec::new();
    for (service, (name, check)) in Service::ALL.into_iter().zip(POOLS) {
        let mut upstreams = ports.map(|port| {
            format!(
                "{{ address = '{}', weight = {} }},",
                service.at(port),
                choose(&["1", "2", "3"])
            )
        });
        upstreams[farm::SIZE - 1] = upstreams[farm::SIZE - 1].replace(
            "weight",
            choose(&["weight", "drain = true, weight", "backup = true, weight"]),
        );
        let count = farm::SIZE - usize::from(choose(&["all", "all", "fewer"]) == "fewer");
        tables.push(format!(
            "[pool.{name}]\nupstreams = [{}]\nbalance = '{}'\n{}\n\
             passive = {{ eject_for = '200ms', max_eject_for = '200ms' }}\n\
             health = {{ {check}, interval = '200ms', timeout = '2s', fall = 1, rise = 1 }}",
            upstreams[..count].concat(),
            choose(&["round-robin", "least-conn", "random-two", "least-latency", "client-ip"]),
            if name == "http2" { "protocol = 'http2'" } else { "" },
        ));
    }
    let web = "route = [{ path = '/http2', pool = 'http2' }]\n";
    let listeners = [
        ("tcp", frontends.tcp, "tcp", String::new()),
        ("tcp", frontends.secure_tcp, "tcp", tls::KEYS.to_owned()),
        ("http", frontends.http, "http1", web.to_owned()),
        ("http", frontends.https, "http1", web.to_owned() + tls::KEYS),
        ("dns", frontends.dns, "dns", format!("response_timeout = '{DATAGRAM_TIMEOUT}s'")),
        ("ntp", frontends.ntp, "ntp", format!("response_timeout = '{DATAGRAM_TIMEOUT}s'")),
        ("udp", frontends.udp, "udp", format!("idle_timeout = '{DATAGRAM_TIMEOUT}s'")),
        ("dns", frontends.spare, "dns", String::new()),
    ];
    let count = listeners.len() - usize::from(choose(&["fewer", "all"]) == "fewer");
    for (protocol, address, pool, keys) in &listeners[..count] {
        // An access log makes traffic take the code path that evaluates rules.
        let log = choose(&["'off'", "{ format = 'json', path = '/dev/null' }"]);
        tables.push(format!(
            "[[listener]]\nprotocol = '{protocol}'\nlisten = '{address}'\npool = '{pool}'\naccess_log = {log}\n{keys}"
        ));
    }
    tables.join("\n") + "\n"
}

pub struct Reloader<'a> {
    balancer: &'a Balancer,
    authority: &'a tls::Authority,
    frontends: Frontends,
    ports: [u16; farm::SIZE],
    random: Rng,
    rounds: u32,
}

impl<'a> Reloader<'a> {
    pub fn new(
        balancer: &'a Balancer,
        authority: &'a tls::Authority,
        frontends: Frontends,
        ports: [u16; farm::SIZE],
        random: Rng,
    ) -> Self {
        Self { balancer, authority, frontends, ports, random, rounds: 0 }
    }

    /// Tries one invalid config, applies two valid ones, and renews the certificate.
    pub fn step(&mut self) {
        self.rounds += 1;
        let (balancer, good) = (self.balancer, self.next_config());
        let bad = match self.rounds % 4 {
            0 => good + "[[listener",
            1 => good.replace("pool = 'tcp'", "pool = 'missing'"),
            2 => good.replace("tls.key'", "missing.key'"),
            // This listener's port is in use, so the reload fails only after the other sockets are
            // bound.
            _ => {
                good + &listener(
                    "tcp",
                    Service::Tcp.at(self.ports[farm::SIZE - 1]),
                    &[self.frontends.spare],
                )
            }
        };
        balancer.rejection_of(|| balancer.replace_file(balancer.preamble.clone() + &bad));
        for _ in 0..2 {
            let_pass(self.random.u64(..200));
            balancer.reload(&self.next_config());
        }
        self.renew_certificate();
    }

    fn next_config(&mut self) -> String {
        // The comment makes the file differ, because identical content causes no reload.
        let comment = format!("# {}\n", self.random.u64(..));
        comment + &text(&self.frontends, self.ports, Some(&mut self.random))
    }

    /// Replaces the key, which is rejected because it does not match, and then the certificate.
    fn renew_certificate(&self) {
        let (balancer, directory) = (self.balancer, self.balancer.directory.path());
        let (pair, generation) = (self.authority.issue("localhost"), balancer.generation());
        pair.write(directory, "new");
        let put = |kind: &str| {
            let [from, to] = ["new", "tls"].map(|stem| directory.join(stem).with_extension(kind));
            fs::rename(from, to).unwrap();
        };
        balancer.rejection_of(|| put("key"));
        put("crt");
        balancer.await_generation(generation + 1);
        let stream = self.authority.client().connect(self.frontends.https, "localhost").unwrap();
        assert_eq!(stream.conn.peer_certificates().unwrap(), pair.chain());
    }
}

impl fmt::Display for Reloader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = self.rounds;
        write!(f, "{} good configs, {rounds} bad ones and {rounds} certificates", 2 * rounds)
    }
}

/// Each pool's name and health check, in the order of [`Service::ALL`].
const POOLS: [(&str, &str); 6] = [
    ("tcp", "check = 'tcp', expect = { hex = '0a' }"),
    ("http1", "check = 'http', path = '/healthz'"),
    ("http2", "check = 'http', path = '/healthz'"),
    ("dns", "check = 'dns'"),
    ("ntp", "check = 'ntp', max_offset = '1m'"),
    ("udp", "check = 'udp', send = 'ping', expect = 'ping'"),
];

/// The timeout of the datagram listeners, in seconds. A freeze lasts little longer than a health
/// check's timeout, so the replies that it delays are still delivered.
const DATAGRAM_TIMEOUT: u32 = 10;
