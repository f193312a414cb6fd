//! Translates `proxy_cache` and its relatives, for each module that has them, and `slice`.

use std::{sync::Arc, time::Duration};

use super::headers::ignores_header;
use crate::{
    config::{
        Bounded, CachePolicy, CacheZone, Caching, Condition, ConfigDuration, NonZeroDuration,
        OneOrMany, OrFalse, Rules, Shorthand, Size, StaleCase, Template, Ttl,
    },
    nginx::{
        diagnostic::quote,
        origin::{Located, set},
        scope::{Scope, keys_zone},
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::{parse_number, parse_size, parse_time, split_parameter},
    },
};

impl Translator {
    /// Reports each `*_cache_path` without a valid `keys_zone`, whether or not it is used.
    pub(super) fn check_cache_paths(&self, http: &Directive) {
        for path in http.children().iter().filter(|child| child.name.ends_with("_cache_path")) {
            self.require(keys_zone(path), path, "`keys_zone=NAME:SIZE`");
        }
    }

    /// Adds the settings `cache` and `slice` for a block that passes requests by `module`.
    pub(super) fn cache_settings(
        &self,
        module: &str,
        context: TemplateContext<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        let caching = self.caching(module, context).map(Shorthand).map(Arc::new);
        set!(settings.cache = Some(OrFalse(caching)), scope.span_of(&format!("{module}_cache")));
        let slice = Some(self.size(scope, "slice", 0)).filter(|&size| size > 0);
        set!(settings.slice = Some(OrFalse(slice.map(Size::clamped))), scope.span_of("slice"));
    }

    fn caching(&self, module: &str, context: TemplateContext<'_>) -> Option<Caching> {
        let scope = context.scope;
        let cache = scope.get_unless_off(&format!("{module}_cache"))?;
        let named = |suffix: &str| format!("{module}_cache_{suffix}");
        let is_on = |suffix| scope.is_on(&named(suffix)).then_some(true);
        let time = |suffix| {
            let name = named(suffix);
            scope.get(&name).map(|_| ConfigDuration(self.time(scope, &name, 0)))
        };
        let key = scope.get(&named("key"));
        let range_offset = scope.get(&named("max_range_offset"));
        let ttls = scope.all(&named("valid")).iter().filter_map(|valid| self.ttl(valid));
        let ignored =
            Caching::IGNORABLE.into_iter().filter(|name| ignores_header(scope, module, name));
        let mut caching = Caching {
            name: self.cache_name(cache, context)?,
            policy: CachePolicy::Nginx,
            key: key.map(|key| self.template(key, key.arg(0), context)),
            ttl: ttls.map(Shorthand).collect(),
            bypass: self.any_is_truthy(scope.all(&named("bypass")), context),
            no_store: self.any_is_truthy(scope.all(&format!("{module}_no_cache")), context),
            ignore_headers: ignored.filter_map(|name| self.parse(cache.span, name)).collect(),
            background_update: is_on("background_update"),
            revalidate: is_on("revalidate"),
            lock: is_on("lock"),
            lock_timeout: time("lock_timeout"),
            lock_age: time("lock_age"),
            min_uses: self.number(scope, &named("min_uses")).map(Bounded::clamped),
            convert_head: scope.is_off(&named("convert_head")).then_some(false),
            max_range_offset: range_offset
                .map(|offset| Size::clamped(self.size(scope, &offset.name, 0))),
            ..Caching::default()
        };
        for directive in scope.all(&named("methods")) {
            for method in &directive.args {
                match method.to_ascii_uppercase().as_str() {
                    "GET" | "HEAD" => {}
                    "POST" => {
                        caching.methods = self.parse(directive.span, "POST").into_iter().collect()
                    }
                    _ => self.invalid_value(directive, method, "GET, HEAD or POST"),
                }
            }
        }
        self.use_stale(scope, &named("use_stale"), &mut caching);
        Some(caching)
    }

    /// Returns the template for the name in `cache`, and defines each zone that it can name. A zone
    /// that nothing uses is never defined, so its directory need not be writable.
    fn cache_name(&self, cache: &Directive, context: TemplateContext<'_>) -> Option<Template> {
        let name = cache.arg(0);
        let path_name = format!("{}_path", cache.name);
        let http = context.scope.top();
        let named = http.find_labelled(&path_name, name);
        let paths = if name.contains('$') { http.own(&path_name) } else { named.as_slice() };
        for path in paths {
            if let Some((zone_name, size)) = keys_zone(path) {
                self.define_cache_zone(path, zone_name, size);
            }
        }
        if paths.is_empty() {
            let predicate =
                format!("names the unknown zone {}; define it with `{path_name}`", quote(name));
            self.error(cache, predicate);
            return None;
        }
        Some(self.template(cache, name, context))
    }

    /// Translates a `proxy_cache_path`. `keys_size` is the size in its `keys_zone`.
    fn define_cache_zone(&self, path: &Directive, name: &str, keys_size: &str) {
        let size = |text| self.parse_arg(path, text, parse_size, "a size, such as 10m");
        let entries = size(keys_size).map(|size| size / BYTES_PER_KEY);
        let mut zone = CacheZone {
            directory: self.parse(path.span, &self.relative_to_prefix(path.arg(0))),
            disk: Some(Size::clamped(u64::MAX)),
            max_entries: entries
                .map(|count| Bounded::clamped(count.try_into().unwrap_or(u32::MAX))),
            inactive: Some(NonZeroDuration::clamped(DEFAULT_INACTIVE)),
            ..CacheZone::default()
        };
        for parameter in &path.args[1..] {
            match split_parameter(parameter) {
                ("max_size", value) => zone.disk = size(value).map(Size::clamped),
                ("min_free", value) => zone.min_free = size(value).map(Size::clamped),
                ("inactive", value) => {
                    let time = self.parse_arg(path, value, parse_time, "a time, such as 10m");
                    zone.inactive = time.map(NonZeroDuration::clamped);
                }
                // These say how nginx lays out its files and paces its helper processes.
                ("keys_zone" | "levels" | "use_temp_path", _) => {}
                (name, _) if name.starts_with("manager_") || name.starts_with("loader_") => {}
                _ => self.invalid_parameter(path, parameter),
            }
        }
        if let Some(name) = self.parse(path.span, name) {
            self.output.borrow_mut().add_cache(name, zone, path.span);
        }
    }

    /// Translates one `proxy_cache_valid`.
    fn ttl(&self, valid: &Directive) -> Option<Ttl> {
        let (time, statuses) = valid.args.split_last()?;
        let time = self.parse_arg(valid, time, parse_time, "a time, such as 10m")?;
        let statuses: Vec<_> =
            statuses.iter().map(|code| if code == "any" { "200-599" } else { code }).collect();
        Some(Ttl {
            statuses: (!statuses.is_empty()).then(|| self.statuses(valid.span, &statuses)),
            time: ConfigDuration(time),
        })
    }

    /// Translates the `proxy_cache_use_stale` that is called `name`.
    fn use_stale(&self, scope: &Scope<'_>, name: &str, caching: &mut Caching) {
        let directives = scope.all(name);
        if directives.iter().any(|directive| directive.has_arg("off")) {
            return;
        }
        let mut cases = Vec::new();
        let mut statuses = Vec::new();
        for directive in directives {
            for case in &directive.args {
                match case.as_str() {
                    "error" => cases.push(StaleCase::Error),
                    "timeout" => cases.push(StaleCase::Timeout),
                    "invalid_header" => cases.push(StaleCase::InvalidResponse),
                    "updating" => cases.push(StaleCase::Updating),
                    _ => match case.strip_prefix("http_").and_then(parse_number) {
                        Some(status @ 400..600) => statuses.push(status),
                        _ => self.invalid_parameter(directive, case),
                    },
                }
            }
        }
        caching.use_stale = OneOrMany(cases);
        if !statuses.is_empty() {
            caching.use_stale_statuses = Some(self.statuses(scope.span_of(name), &statuses));
        }
    }

    /// Returns the condition that any argument of `directives` is neither empty nor `0`.
    pub(super) fn any_is_truthy(
        &self,
        directives: &[&Directive],
        context: TemplateContext<'_>,
    ) -> Option<Condition> {
        let mut conditions = Vec::new();
        for directive in directives {
            let values = directive.args.iter().map(|arg| self.template(directive, arg, context));
            conditions.extend(values.map(Condition::is_truthy));
        }
        if conditions.len() > 1 { Some(Condition::Any(conditions)) } else { conditions.pop() }
    }
}

/// nginx keeps about 8,000 keys in each megabyte of a `keys_zone`.
const BYTES_PER_KEY: u64 = 128;

/// nginx's default for the parameter `inactive`.
const DEFAULT_INACTIVE: Duration = Duration::from_mins(10);
