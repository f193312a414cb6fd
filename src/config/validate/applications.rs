//! Checks the settings for applications and their responses: `php`, `try_files`, caches, filters
//! and CORS.

use std::collections::HashSet;

use super::Validator;
use crate::config::{
    Caching, Coding, KeyPath, LimitRate, Name, Rules, Template, enabled, problem::closest_match,
};

impl Validator<'_> {
    /// Checks each `[cache.NAME]`.
    pub(super) fn cache_zones(&mut self) {
        let mut directories = HashSet::new();
        for (name, zone) in &self.config.caches {
            let path = KeyPath::of("cache").key(name.as_str());
            match &zone.directory {
                Some(directory) if !directories.insert(directory.as_path()) => self.reject(
                    path.key("directory"),
                    "another cache has this directory; give each its own",
                ),
                None if zone.disk.is_some() || zone.min_free.is_some() || zone.memory() == 0 => {
                    self.reject(path, "this cache needs `directory`: where its files are stored")
                }
                _ => {}
            }
        }
    }

    pub(super) fn application_settings(&mut self, path: &KeyPath, rules: &Rules) {
        self.scripts(path, rules);
        if let Some(caching) = enabled(rules.cache.as_ref()) {
            self.caching(&path.key("cache"), caching);
        }
        self.compression(path, rules);
        self.rates(path, rules);
        if let Some(cors) = enabled(rules.cors.as_ref())
            && cors.credentials
            && cors.allows_any_origin()
        {
            self.reject(
                path.key("cors"),
                "with `credentials`, \"*\" would let every site act as your users; list the origins",
            );
        }
        let mut mirrors = rules.mirror.iter().flat_map(|mirrors| mirrors.iter());
        if mirrors.any(|mirror| !mirror.to.starts_with(&["/"])) {
            self.reject(
                path.key("mirror"),
                "expected `@` and the name of a route, or a path that begins with `/`; \
                 to copy requests to a pool, give that route the `pool`",
            );
        }
    }

    /// Checks `php` and `try_files`, which look for a file before a pool gets the request.
    fn scripts(&mut self, path: &KeyPath, rules: &Rules) {
        let split = rules.split.iter().flat_map(|split| split.iter().map(|(name, _)| name));
        let by_key = rules.pool_by.iter().flat_map(|by| by.pools.iter().map(|(_, name)| name));
        let pools: Vec<_> = rules.pool.iter().chain(split).chain(by_key).collect();
        for (key, is_set) in
            [("php", rules.php.is_some()), ("try_files", rules.try_files.is_some())]
        {
            if is_set && pools.is_empty() {
                let message = format!("`{key}` needs a `pool` beside it, which runs the scripts");
                self.reject(path.key(key), message);
            }
        }
        let Some(php) = &rules.php else { return };
        if rules.try_files.is_some() {
            self.reject(path.key("try_files"), "set `php` or `try_files`, not both");
        }
        if php.root.as_literal() == Some("") {
            self.reject(path.key("php"), "`php` needs a directory in `root`");
        }
        let is_http = |name: &&_| {
            let pool = self.config.pools.get(*name);
            pool.is_some_and(|pool| pool.protocol.unwrap_or_default().http_version().is_some())
        };
        if let Some(name) = pools.into_iter().find(is_http) {
            let message = format!(
                "`php` needs a pool with `protocol = \"fastcgi\"`, but the pool `{name}` speaks HTTP"
            );
            self.reject(path.key("php"), message);
        }
    }

    fn caching(&mut self, path: &KeyPath, caching: &Caching) {
        let zones = || self.config.caches.keys().map(Name::as_str);
        let is_defined = |text: &str| {
            let name = Name::try_from(text.to_owned());
            name.is_ok_and(|name| name.as_str() == text && self.config.caches.contains_key(&name))
        };
        if let Some(name) = caching.name.as_literal()
            && !self.is_report_full()
            && !is_defined(name)
        {
            let message = match closest_match(name, zones()) {
                Some(other) => format!("no cache is named `{name}`; did you mean `{other}`?"),
                None => format!("no cache is named `{name}`; define it in a `[cache.NAME]` table"),
            };
            self.reject(path.clone(), message);
        }
        if caching.follows_rfc() && !caching.methods.is_empty() && caching.key.is_none() {
            self.reject(
                path.key("methods"),
                "`methods` needs a `key` that tells such requests apart, \
                 such as \"$method $host$target $request_body\"",
            );
        }
        let mut ignored = caching.ignore_headers.iter();
        if ignored.any(|header| !Caching::IGNORABLE.contains(&header.name.as_str())) {
            self.reject(
                path.key("ignore_headers"),
                "expected Cache-Control, Expires, Set-Cookie, Vary or X-Accel-Expires",
            );
        }
    }

    fn compression(&mut self, path: &KeyPath, rules: &Rules) {
        for (coding, settings) in rules.compression() {
            let key = coding.key();
            if settings.level(coding) > coding.max_level() {
                let message = format!("expected a `level` from 1 to {}", coding.max_level());
                self.reject(path.key(key), message);
            }
            let is_built = match coding {
                Coding::Gzip => true,
                Coding::Brotli => cfg!(feature = "brotli"),
                Coding::Zstd => cfg!(feature = "zstd"),
            };
            if !is_built {
                let message = format!("this build lacks the Cargo feature `{key}`; use `gzip`");
                self.reject(path.key(key), message);
            }
        }
    }

    fn rates(&mut self, path: &KeyPath, rules: &Rules) {
        for (key, limit) in [
            ("limit_rate", &rules.limit_rate),
            ("limit_upload_rate", &rules.limit_upload_rate),
            ("limit_upstream_rate", &rules.limit_upstream_rate),
        ] {
            let Some(limit) = enabled(limit.as_ref()) else { continue };
            let mut literals =
                [&limit.rate].into_iter().chain(&limit.after).filter_map(Template::as_literal);
            if literals.any(|text| LimitRate::parse_bytes(text).is_none()) {
                self.reject(path.key(key), r#"expected a number of bytes, such as "512KiB""#);
            }
        }
    }
}
