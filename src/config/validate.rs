//! The rules that relate one setting to another. Each value's own rules are in its type.

use std::collections::{HashMap, HashSet};

use super::{
    Check, Config, Health, KeyPath, Listener, Name, Problem, Protocol, SocketKey, Spread, Upstream,
    problem::{alternatives, nearest},
    report::MAX_ENTRIES,
};

impl Config {
    /// Everything that is wrong with this config. It may be served if nothing is.
    pub fn problems(&self) -> Vec<Problem> {
        let mut validator = Validator { config: self, problems: Vec::new() };
        validator.listeners();
        validator.addresses();
        validator.pools();
        validator.problems
    }

    /// What to say if no pool has this name.
    pub(super) fn missing_pool(&self, name: &Name) -> Option<String> {
        (!self.pools.contains_key(name)).then(|| {
            match nearest(name.as_str(), self.pools.keys().map(Name::as_str)) {
                Some(other) => format!("no pool is named `{name}`; did you mean `{other}`?"),
                None => {
                    format!("no pool is named `{name}`; expected the NAME of a `[pool.NAME]` table")
                }
            }
        })
    }
}

struct Validator<'a> {
    config: &'a Config,
    problems: Vec<Problem>,
}

impl Validator<'_> {
    fn listeners(&mut self) {
        if self.config.listeners.is_empty() {
            self.refuse(
                KeyPath::default(),
                "there is no listener; expected a `[[listener]]` table",
            );
        }
        let mut names = HashMap::new();
        for (index, (name, listener)) in self.config.named_listeners().enumerate() {
            let path = KeyPath::of("listener").index(index);
            // Two generated names are equal only where the addresses are, which has its own message.
            let other = names.insert(name.clone(), listener);
            if other.is_some_and(|other| other.name.is_some() || listener.name.is_some()) {
                self.refuse(path.key("name"), format!("another listener is named `{name}`"));
            }
            self.pool_choice(&path, &name, listener);
            for (key, protocols) in listener.protocol_keys() {
                if !protocols.contains(&listener.protocol) {
                    let message = format!("`{key}` needs protocol {}", alternatives(protocols));
                    self.refuse(path.key(key), message);
                }
            }
            self.datagram_settings(&path, listener);
            self.no_loop(&path, listener);
        }
    }

    /// The first health check would go round such a loop until no descriptor is left.
    fn no_loop(&mut self, path: &KeyPath, listener: &Listener) {
        let pool = listener.pool.as_ref().and_then(|name| self.config.pools.get(name));
        let upstreams = pool.map(|pool| &pool.upstreams).or(listener.upstreams.as_ref());
        if let Some(own) = upstreams
            .into_iter()
            .flatten()
            .find(|upstream| listener.listen.surely_receives(&upstream.address))
        {
            let message = format!(
                "the upstream {} is this listener itself; give one of them another port",
                own.address
            );
            self.refuse(path.key("listen"), message);
        }
    }

    fn datagram_settings(&mut self, path: &KeyPath, listener: &Listener) {
        let expects_replies = listener.replies.is_some() && !listener.is_one_way();
        if listener.protocol == Protocol::Udp
            && listener.response_timeout.is_some()
            && !expects_replies
        {
            self.refuse(
                path.key("response_timeout"),
                "`response_timeout` needs `replies` of 1 or more",
            );
        }
        let flow_keys = [
            ("spread", listener.spread == Some(Spread::Flow)),
            ("requests", listener.requests.is_some()),
        ];
        for (key, _) in flow_keys.into_iter().filter(|&(_, set)| set && listener.is_one_way()) {
            let message = "one-way traffic has no flows; to keep each client on one upstream, \
                           give the pool `balance = \"client-ip\"`";
            self.refuse(path.key(key), message);
        }
    }

    fn pool_choice(&mut self, path: &KeyPath, name: &Name, listener: &Listener) {
        let pools = &self.config.pools;
        match (&listener.pool, &listener.upstreams) {
            (None, None) => self.refuse(path.clone(), "a listener needs `pool` or `upstreams`"),
            (Some(_), Some(_)) => {
                self.refuse(path.key("pool"), "a listener takes `pool` or `upstreams`, not both");
            }
            // Each message searches every pool, so a flood of them would take quadratic time.
            (Some(_), None) if self.problems.len() > MAX_ENTRIES => {}
            (Some(pool), None) => {
                if let Some(message) = self.config.missing_pool(pool) {
                    self.refuse(path.key("pool"), message);
                }
            }
            (None, Some(upstreams)) => {
                if pools.contains_key(name) {
                    let message = format!(
                        "these upstreams form a pool with the listener's name, `{name}`, \
                         and another pool has that name"
                    );
                    self.refuse(path.key("upstreams"), message);
                }
                self.upstreams(&path.key("upstreams"), upstreams);
            }
        }
    }

    fn addresses(&mut self) {
        let admin = self.config.admin.map(|admin| (KeyPath::of("admin"), vec![admin.socket()]));
        let listeners = self.config.listeners.iter().enumerate().map(|(index, listener)| {
            (KeyPath::of("listener").index(index), listener.sockets().collect())
        });
        let mut by_port = HashMap::<u16, Vec<SocketKey>>::new();
        for (path, sockets) in admin.into_iter().chain(listeners) {
            let clash = sockets.into_iter().find_map(|socket| {
                let taken = by_port.entry(socket.address.port()).or_default();
                let clash = taken.iter().find(|other| other.overlaps(socket)).copied();
                taken.extend(clash.is_none().then_some(socket));
                clash
            });
            if let Some(other) = clash {
                self.refuse(path.key("listen"), format!("this config already listens on {other}"));
            }
        }
    }

    fn pools(&mut self) {
        let mut users = HashMap::<&Name, Vec<Protocol>>::new();
        for listener in &self.config.listeners {
            if let Some(pool) = &listener.pool {
                users.entry(pool).or_default().push(listener.protocol);
            }
        }
        for (name, pool) in &self.config.pools {
            let path = KeyPath::of("pool").key(name.as_str());
            self.upstreams(&path.key("upstreams"), &pool.upstreams);
            let protocols = users.get(name).map_or(&[][..], Vec::as_slice);
            if pool.proxy_protocol.is_some() && protocols.contains(&Protocol::Http) {
                self.refuse(
                    path.key("proxy_protocol"),
                    "an http listener uses this pool, and sends X-Forwarded-For instead",
                );
            }
            self.agree(path.key("balance"), "`balance`", protocols, |protocol| {
                pool.balance(protocol)
            });
            if let Some(check) =
                self.agree(path.key("health"), "`health.check`", protocols, |protocol| {
                    pool.health.check(protocol)
                })
            {
                self.health(&path.key("health"), &pool.health, check);
            }
        }
    }

    /// The value of a pool's setting, if it is the same for all the protocols in front of the pool.
    fn agree<T: PartialEq>(
        &mut self,
        path: KeyPath,
        key: &str,
        protocols: &[Protocol],
        value: impl Fn(Option<Protocol>) -> T,
    ) -> Option<T> {
        let first = value(protocols.first().copied());
        let Some(other) = protocols.iter().find(|&&other| value(Some(other)) != first) else {
            return Some(first);
        };
        let message = format!(
            "{} and {other} listeners share this pool but have different defaults; set {key}",
            protocols[0]
        );
        self.refuse(path, message);
        None
    }

    fn health(&mut self, path: &KeyPath, health: &Health, check: Check) {
        for (key, needed) in health.check_keys() {
            if needed != check {
                self.refuse(path.key(key), format!("`{key}` needs `check = \"{needed}\"`"));
            }
        }
        if check == Check::Udp && health.send.is_none() {
            self.refuse(
                path.clone(),
                "a udp check needs `send`: a datagram that the upstream answers",
            );
        }
        if health.accept_codes.as_ref().is_some_and(Vec::is_empty) {
            self.refuse(path.key("accept_codes"), "expected at least one response code");
        }
    }

    fn upstreams(&mut self, path: &KeyPath, upstreams: &[Upstream]) {
        if upstreams.is_empty() {
            self.refuse(path.clone(), "expected at least one address in `upstreams`");
        }
        let mut seen = HashSet::new();
        for (index, Upstream { address, .. }) in upstreams.iter().enumerate() {
            if !seen.insert(address) {
                let message = format!("{address} is listed twice; give it a `weight` instead");
                self.refuse(path.index(index), message);
            }
        }
    }

    fn refuse(&mut self, path: KeyPath, message: impl Into<String>) {
        self.problems.push(path.problem(message));
    }
}
