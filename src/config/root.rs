//! The top level of a config, and the queries that span its listeners, pools and variables.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AcmeIssuer, CacheZone, FastPath, FilePath, KeyPath, Limit, ListenAddress, Listener, Name, Pool,
    Protocol, Resolver, ResponseBuffers, RuleBlock, SocketKey, Template, Tracing, Transport,
    VariableName,
    forms::{OneOrMany, is_default, without_defaults},
    rules::Reference,
    units::{Bounded, ConfigDuration, NonZeroDuration},
    variable::{UsedVariables, VariableDefinition},
};

/// A whole configuration. It is all that the data plane sees, whichever format it was read from.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The version of this file format.
    ///
    /// Default: `1`.
    pub version: Version,
    /// The number of worker threads that carry traffic, from 1 to 1024. A change needs a restart.
    ///
    /// Default: the number of CPUs that the process may use, within its cgroup quota.
    pub workers: Option<Bounded<1, 1024>>,
    /// The user to run as, written `"name"` or `"name:group"`. If the binary is started as root, it
    /// [switches to this user](nginx.md#root-and-user). A change needs a restart.
    ///
    /// Default: the user that started it.
    pub user: Option<Name>,
    /// The [admin listener](operating.md#the-admin-listener), which serves status, metrics and
    /// readiness.
    ///
    /// Default: off.
    pub admin: Option<Admin>,
    /// The [fast path](fast-path.md), which forwards UDP, DNS and NTP in the kernel.
    #[serde(skip_serializing_if = "is_default")]
    pub fast_path: FastPath,
    /// The timing of a graceful shutdown.
    #[serde(skip_serializing_if = "is_default", serialize_with = "without_defaults")]
    pub shutdown: Shutdown,
    /// The limits for all buffered responses together.
    #[serde(skip_serializing_if = "is_default", serialize_with = "without_defaults")]
    pub response_buffers: ResponseBuffers,
    /// The [DNS resolver](#resolver) that looks up the host names of upstreams.
    #[serde(skip_serializing_if = "is_default")]
    pub resolver: Resolver,
    /// The collector that [traces](tracing.md) are sent to.
    ///
    /// Default: off.
    pub tracing: Option<Tracing>,
    /// The [pools](#poolname) of upstreams (backend servers), by name.
    ///
    /// Default: none.
    #[serde(rename = "pool", skip_serializing_if = "is_default")]
    pub pools: BTreeMap<Name, Pool>,
    /// Your own [variables](#variablename), by name.
    ///
    /// Default: none.
    #[serde(rename = "variable", skip_serializing_if = "is_default")]
    pub variables: BTreeMap<VariableName, VariableDefinition>,
    /// The [rate and concurrency limits](#limitname), by name.
    ///
    /// Default: none.
    #[serde(rename = "limit", skip_serializing_if = "is_default")]
    pub limits: BTreeMap<Name, Limit>,
    /// The [response caches](#cachename), by name.
    ///
    /// Default: none.
    #[serde(rename = "cache", skip_serializing_if = "is_default")]
    pub caches: BTreeMap<Name, CacheZone>,
    /// The [certificate authorities](#acmename) that issue certificates by ACME, by name.
    ///
    /// Default: none.
    #[serde(rename = "acme", skip_serializing_if = "is_default")]
    pub acme_issuers: BTreeMap<Name, AcmeIssuer>,
    /// The directory that relative paths are resolved against.
    #[serde(skip)]
    pub directory: PathBuf,
    /// The default of each pool's `keep_alive.max_age`, which comes from the command line.
    #[serde(skip)]
    pub default_max_age: Option<NonZeroDuration>,
    /// The [listeners](#listener) that accept clients. A config needs at least one.
    #[serde(rename = "listener", skip_serializing_if = "is_default")]
    pub listeners: Vec<Listener>,
}

impl Config {
    /// Returns each listener with its name. A listener without a `name` is named after its protocol
    /// and port, or after its protocol and full address if that would not be unique. Only its
    /// first address counts.
    pub fn named_listeners(&self) -> impl Iterator<Item = (Name, &Listener)> {
        // A listener for HTTP/3 alone may have the same address as one for TCP.
        let kind = |listener: &Listener| match listener.http3() {
            Some(http3) if http3.only => "http3".to_owned(),
            _ => listener.protocol.to_string(),
        };
        let short_name = move |listener: &Listener| match &listener.listen.first().first {
            ListenAddress::Unix(_) => format!("{}-unix", listener.protocol),
            address => format!("{}-{}", kind(listener), address.port()),
        };
        let mut uses = HashMap::<String, usize>::new();
        for listener in &self.listeners {
            let name = listener.name.as_ref().map_or_else(|| short_name(listener), Name::to_string);
            *uses.entry(name).or_default() += 1;
        }
        self.listeners.iter().map(move |listener| {
            let name = listener.name.clone().unwrap_or_else(|| {
                let short = short_name(listener);
                if uses[&short] == 1 {
                    return Name::generated(&short);
                }
                Name::generated(&format!(
                    "{}-{}",
                    kind(listener),
                    listener.listen.first().to_explicit_string()
                ))
            });
            (name, listener)
        })
    }

    /// Records `directory` as the base for relative paths, so that the files that are opened later
    /// do not depend on the working directory.
    pub fn resolve_relative_paths(&mut self, directory: &Path) {
        directory.clone_into(&mut self.directory);
        for file in [&mut self.resolver.resolv_conf, &mut self.resolver.hosts].into_iter().flatten()
        {
            *file = file.relative_to(directory);
        }
    }

    /// Returns every set of rules in every listener.
    pub fn rule_blocks(&self) -> impl Iterator<Item = RuleBlock<'_>> {
        self.listeners.iter().enumerate().flat_map(|(index, listener)| {
            listener.rule_blocks(&KeyPath::of("listener").index(index))
        })
    }

    /// Returns the variables that `listener` uses, directly or through its pools, its limits and
    /// custom variables.
    pub fn variables_for(&self, listener: &Listener) -> UsedVariables {
        let mut used = UsedVariables::of(self.templates_for(listener));
        let mut pending: Vec<_> = used.custom.iter().cloned().collect();
        while let Some(name) = pending.pop() {
            let Some(VariableDefinition { uses, .. }) = self.variables.get(&name) else { continue };
            used.builtins.extend(&uses.builtins);
            used.field_sources.extend(&uses.field_sources);
            for input in &uses.custom {
                if used.custom.insert(input.clone()) {
                    pending.push(input.clone());
                }
            }
        }
        used
    }

    /// Returns the templates in the rules and TLS settings of `listener`, and in the pools and
    /// limits that it uses.
    fn templates_for<'a>(&'a self, listener: &'a Listener) -> Vec<&'a Template> {
        let mut templates: Vec<_> = listener.tls_templates().collect();
        for reference in listener.references() {
            match reference {
                Reference::Template(template) => templates.push(template),
                Reference::Pool(name) => {
                    if let Some(pool) = self.pools.get(name) {
                        templates.extend(pool.templates().map(|(_, template)| template));
                    }
                }
                Reference::Limit(limit_ref) => {
                    if let Some(limit) = self.limits.get(&limit_ref.name) {
                        templates.extend(&limit.key);
                    }
                }
                _ => {}
            }
        }
        templates
    }

    /// Returns the name of a pool with `transparent`, if there is one.
    pub fn transparent_pool(&self) -> Option<&Name> {
        self.pools.iter().find(|(_, pool)| pool.transparent).map(|(name, _)| name)
    }

    /// Returns every pool, including those that a listener's `upstreams` defines. Each comes with
    /// the protocol that selects its defaults, or `None` if no listener uses it.
    pub fn all_pools(&self) -> BTreeMap<Name, (Cow<'_, Pool>, Option<Protocol>)> {
        let mut pools: BTreeMap<_, _> = self
            .pools
            .iter()
            .map(|(name, pool)| (name.clone(), (Cow::Borrowed(pool), None)))
            .collect();
        for (name, listener) in self.named_listeners() {
            if let Some(upstreams) = &listener.upstreams {
                let pool = Pool { upstreams: upstreams.clone(), ..Pool::default() };
                pools.insert(name, (Cow::Owned(pool), Some(listener.protocol)));
            }
            for name in listener.named_pools() {
                if let Some((_, protocol)) = pools.get_mut(name) {
                    *protocol = Some(listener.protocol);
                }
            }
        }
        if let Some(max_age) = self.default_max_age {
            for (pool, _) in pools.values_mut() {
                pool.to_mut().default_max_age_to(max_age);
            }
        }
        pools
    }
}

/// The version of the file format. Only version 1 exists, so there is nothing to store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Version;

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim() {
            "1" => Ok(Self),
            _ => Err("expected 1, the only format version that this release reads"),
        }
    }
}

/// `[admin]`: the admin listener.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// The address of the [admin listener](operating.md#the-admin-listener), or a list of
    /// addresses. Without an `[admin]` table, the admin listener is off. A change needs a restart.
    listen: OneOrMany<ListenAddress>,
    /// A file with the token that a client must send to [make
    /// changes](operating.md#the-admin-token) through a TCP port. A client of a Unix socket needs
    /// no token.
    ///
    /// Default: none.
    pub token_file: Option<FilePath>,
}

impl Admin {
    /// Returns the settings of an admin listener on `address` that has no token.
    pub fn new(address: ListenAddress) -> Self {
        Self { listen: OneOrMany(vec![address]), token_file: None }
    }

    pub fn addresses(&self) -> &[ListenAddress] {
        &self.listen.0
    }

    pub fn sockets(&self) -> impl Iterator<Item = SocketKey> {
        self.addresses()
            .iter()
            .map(|address| SocketKey { transport: Transport::Tcp, address: address.clone() })
    }
}

/// `[shutdown]`: the timing of a graceful shutdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    /// How long evenkeel keeps accepting new traffic after a stop signal. `/readyz` fails during
    /// this time.
    ///
    /// Default: `"0s"`.
    pub delay: ConfigDuration,
    /// How long connections and requests in flight get to finish, after `delay` has passed.
    ///
    /// Default: `"25s"`.
    pub timeout: ConfigDuration,
    /// During the shutdown, a WebSocket that is idle for this long is closed. So is an idle TCP
    /// connection on which the upstream was the last to send.
    ///
    /// Default: `"3s"`.
    pub idle: ConfigDuration,
}

impl Default for Shutdown {
    fn default() -> Self {
        // By default, Kubernetes kills a pod 30 s after SIGTERM, so the timeout must end before
        // that.
        Self {
            delay: ConfigDuration(Duration::ZERO),
            timeout: ConfigDuration(Duration::from_secs(25)),
            idle: ConfigDuration(Duration::from_secs(3)),
        }
    }
}
