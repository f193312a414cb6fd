//! Reloads the balancer with valid and invalid configs, and with new certificates.

use std::{fmt, fs, net::TcpListener};

use fastrand::Rng;

use crate::{config::Layout, kit::*};

pub struct Reloader<'a> {
    balancer: &'a Balancer,
    authority: &'a tls::Authority,
    layout: &'a Layout,
    /// Occupies a port, which one of the invalid configs asks for.
    occupant: TcpListener,
    random: Rng,
    rounds: u32,
}

impl<'a> Reloader<'a> {
    pub fn new(
        balancer: &'a Balancer,
        authority: &'a tls::Authority,
        layout: &'a Layout,
        random: Rng,
    ) -> Self {
        let occupant = TcpListener::bind(free_address()).unwrap();
        Self { balancer, authority, layout, occupant, random, rounds: 0 }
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
                    self.occupant.local_addr().unwrap(),
                    &[self.layout.upstreams[0]],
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
        comment + &self.layout.config(Some(&mut self.random))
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
        let stream =
            self.authority.client().connect(self.layout.frontends.https, "localhost").unwrap();
        assert_eq!(stream.conn.peer_certificates().unwrap(), pair.chain());
    }
}

impl fmt::Display for Reloader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = self.rounds;
        write!(f, "{} good configs, {rounds} bad ones and {rounds} certificates", 2 * rounds)
    }
}
