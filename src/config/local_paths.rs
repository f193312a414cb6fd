//! Finds the settings through which a config reaches the local file system.
//!
//! The controller refuses these in the TOML that a tenant writes. A new key that names a file, a
//! directory or a Unix socket has to be added here, and a test fails until it is.

use super::{
    BlockKind, Condition, Config, KeyPath, ListenerTls, Pool, RuleBlock, Shorthand, Step, Syslog,
    TlsSetting, enabled,
};

impl Config {
    /// Returns the keys of listeners, pools and caches that name a file, a directory or a Unix
    /// socket. The addresses that listeners listen on are not included.
    pub fn keys_with_local_paths(&self) -> Vec<KeyPath> {
        let mut found = Found::default();
        for (index, listener) in self.listeners.iter().enumerate() {
            let path = KeyPath::of("listener").index(index);
            found.listener_tls(&path, listener.tls.as_ref());
            let mut upstreams = listener.upstreams.iter().flatten();
            found.add(&path, [("upstreams", upstreams.any(|own| own.address.is_unix()))]);
        }
        for block in self.rule_blocks() {
            found.rule_block(&block);
        }
        for (name, pool) in &self.pools {
            found.pool(&KeyPath::of("pool").key(name.as_str()), pool);
        }
        for (name, cache) in &self.caches {
            let path = KeyPath::of("cache").key(name.as_str());
            found.add(&path, [("directory", cache.directory.is_some())]);
        }
        found.0
    }
}

#[derive(Default)]
struct Found(Vec<KeyPath>);

impl Found {
    /// Records each key of the table at `path` whose flag is true.
    fn add<const N: usize>(&mut self, path: &KeyPath, keys: [(&str, bool); N]) {
        let with_paths = keys.into_iter().filter(|(_, has_path)| *has_path);
        self.0.extend(with_paths.map(|(key, _)| path.key(key)));
    }

    fn rule_block(&mut self, RuleBlock { path, rules, kind }: &RuleBlock<'_>) {
        match kind {
            BlockKind::Site(site) => self.listener_tls(path, site.tls.as_deref()),
            BlockKind::Route(route) => self.add(path, [("zones_from", route.zones_from.is_some())]),
            BlockKind::Listener | BlockKind::Step => {}
        }
        self.add(
            path,
            [
                ("files", rules.files.is_some()),
                ("php", rules.php.is_some()),
                ("try_files", rules.try_files.is_some()),
                ("basic_auth", enabled(rules.basic_auth.as_ref()).is_some()),
            ],
        );
        for log in rules.access_log.as_deref().unwrap_or_default() {
            let keys = [("path", log.path.is_some()), ("syslog", is_local(log.syslog.as_ref()))];
            self.add(&path.key("access_log"), keys);
        }
        for log in rules.error_log.as_deref().unwrap_or_default() {
            let keys = [("path", log.path.is_some()), ("syslog", is_local(log.syslog.as_ref()))];
            self.add(&path.key("error_log"), keys);
        }
        if let Some(buffer) = enabled(rules.buffer_body.as_ref()) {
            self.add(
                &path.key("buffer_body"),
                [("directory", buffer.directory.is_some()), ("file", buffer.file.is_some())],
            );
        }
        if let Some(buffer) = enabled(rules.buffer_response.as_ref()) {
            self.add(&path.key("buffer_response"), [("directory", buffer.directory.is_some())]);
        }
        self.steps(path, rules.steps());
    }

    /// Validation allows `exists` only as the whole condition of a step.
    fn steps(&mut self, path: &KeyPath, steps: &[Step]) {
        for (index, step) in steps.iter().enumerate() {
            let path = path.key("steps").index(index);
            for (key, condition) in [("if", &step.r#if), ("unless", &step.unless)] {
                let tests_file = matches!(condition, Some(Condition::Exists(..)));
                self.add(&path.key(key), [("exists", tests_file)]);
            }
            self.steps(&path, &step.steps);
        }
    }

    fn listener_tls(&mut self, path: &KeyPath, tls: Option<&ListenerTls>) {
        let Some(tls) = tls else { return };
        let keys = [
            ("cert", tls.cert.is_some()),
            ("key", tls.key.is_some()),
            ("ocsp_response", tls.ocsp_response.is_some()),
            ("certificates", !tls.certificates.is_empty()),
            ("dynamic_certificates", !tls.dynamic_certificates.is_empty()),
            ("acme", tls.acme.is_some()),
            ("passphrase_file", tls.passphrase_file.is_some()),
            ("client_ca", tls.client_ca.is_some()),
            ("client_trusted_ca", tls.client_trusted_ca.is_some()),
            ("client_crl", tls.client_crl.is_some()),
            ("session_ticket_keys", tls.session_ticket_keys.is_some()),
        ];
        self.add(&path.key("tls"), keys);
    }

    fn pool(&mut self, path: &KeyPath, pool: &Pool) {
        let has_socket = pool.upstreams.iter().any(|upstream| upstream.address.is_unix());
        self.add(
            path,
            [("upstreams", has_socket), ("upstreams_from", pool.upstreams_from.is_some())],
        );
        self.upstream_tls(path, pool.tls.as_ref());
        self.upstream_tls(&path.key("health"), pool.health.tls.as_ref());
    }

    fn upstream_tls(&mut self, path: &KeyPath, tls: Option<&TlsSetting>) {
        let Some(TlsSetting::Custom(tls)) = tls else { return };
        let keys = [
            ("ca", tls.ca.is_some()),
            ("crl", tls.crl.is_some()),
            ("cert", tls.cert.is_some()),
            ("key", tls.key.is_some()),
            ("passphrase_file", tls.passphrase_file.is_some()),
        ];
        self.add(&path.key("tls"), keys);
    }
}

fn is_local(syslog: Option<&Shorthand<Syslog>>) -> bool {
    syslog.is_some_and(|syslog| syslog.server.0.is_unix())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::config::schema;

    /// The keys that this file finds.
    const FOUND: &str = "\
        AccessLog.path AccessLog.syslog BufferBody.directory BufferBody.file \
        BufferResponse.directory CacheZone.directory ConditionTable.exists ErrorLog.path \
        ErrorLog.syslog ListenerTls.cert ListenerTls.client_ca ListenerTls.client_crl \
        ListenerTls.key ListenerTls.ocsp_response ListenerTls.passphrase_file \
        ListenerTls.session_ticket_keys Pool.upstreams_from Route.zones_from Rules.basic_auth \
        Rules.files Rules.php Rules.try_files Syslog.server UpstreamTls.ca UpstreamTls.cert \
        UpstreamTls.crl UpstreamTls.key UpstreamTls.passphrase_file";

    /// The keys whose descriptions speak of files, but whose values name none.
    const WITHOUT_PATHS: &str = "BufferBody.memory BufferResponse.max_file_size BufferResponse.memory \
        CacheZone.disk CacheZone.max_entries CacheZone.min_free ConditionTable.kind Listener.max_flows \
        Listener.unix_client Pool.name_servers Respond.content_type Rules.default_type Rules.log_not_found \
        Rules.mime_types SecureLink.expires";

    /// The tables that are found as a whole, or that are outside listeners, pools and caches.
    const SKIPPED_TABLES: &str = "AcmeIssuer Admin BasicAuth CertKeyPair DynamicCert Files Php Resolver \
        ResponseBuffers Tracing";

    #[test]
    fn every_key_whose_description_speaks_of_files_has_been_considered() {
        let schema = schema::generate();
        let definitions = schema["definitions"].as_object().unwrap();
        let is_about_files =
            |word: &str| ["file", "files", "directory", "directories", "unix"].contains(&word);
        let mut keys = BTreeSet::new();
        for (table, definition) in definitions {
            if SKIPPED_TABLES.split(' ').any(|skipped| skipped == table) {
                continue;
            }
            for (key, property) in definition["properties"].as_object().into_iter().flatten() {
                let is_rule = ["Listener", "Site", "Route"].contains(&table.as_str())
                    && definitions["Rules"]["properties"].get(key).is_some();
                let description = property["description"].as_str().unwrap().to_lowercase();
                if !is_rule
                    && description
                        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                        .any(is_about_files)
                {
                    keys.insert(format!("{table}.{key}"));
                }
            }
        }
        let considered = FOUND.split(' ').chain(WITHOUT_PATHS.split(' ')).map(str::to_owned);
        assert_eq!(keys, considered.collect());
    }
}
