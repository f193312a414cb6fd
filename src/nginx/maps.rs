//! Translates `map` and `split_clients` into `[variable.NAME]` tables.

use std::cmp::Reverse;

use super::{regex, syntax::Directive, template::TemplateContext, translator::Translator};
use crate::config::{HostPattern, Map, OrderedMap, Pattern, Percent, Share, Template};

/// The entries of a `map`, grouped by the kind of key. Each is a key and the template for its
/// value.
#[derive(Default)]
struct MapEntries {
    exact: Vec<(String, Template)>,
    /// Keys such as `*.example.com` and `mail.*`, in a map with `hostnames`.
    wildcards: Vec<(String, Template)>,
    regexes: Vec<(Pattern, Template)>,
    default: Option<Template>,
}

impl Translator {
    /// Defines a variable for each `map`, `geo` and `split_clients` in the `http` or `stream`
    /// block.
    pub fn define_maps(&self, context: TemplateContext<'_>) {
        for directive in context.scope.block.children() {
            let translate = match directive.name.as_str() {
                "map" => Self::map,
                "geo" => Self::geo,
                "split_clients" => Self::split_clients,
                _ => continue,
            };
            let variable = directive.args.last().map_or("", String::as_str);
            let translated_name =
                self.variables.borrow().translated_name(context.subsystem, variable);
            match translated_name {
                Some(name) if variable.starts_with('$') => {
                    self.define_variable(&name, directive.span, || {
                        translate(self, directive, context)
                    });
                }
                _ => self.invalid_value(directive, variable, "`$` and the name of a new variable"),
            }
        }
    }

    fn map(&self, map: &Directive, context: TemplateContext<'_>) -> Map {
        let span = map.span;
        let MapEntries { mut exact, mut wildcards, regexes, default } =
            self.map_entries(map, context);
        let mut from = self.template_text(map, map.arg(0), context);
        let mut patterns = Vec::new();
        let pattern = |regex: String, value| Some((self.parse::<Pattern>(span, &regex)?, value));

        // A key in TOML may not begin or end with white space, so such a key becomes a regex.
        for (key, value) in exact.extract_if(.., |(key, _)| key != key.trim()) {
            patterns.extend(pattern(format!(r"(?i)^{}\z", regex::escape(&key)), value));
        }
        let is_valid_host = |(key, _): &(String, Template)| {
            HostPattern::try_from(key.clone()).is_ok_and(|host| host.to_string() == *key)
        };
        if !wildcards.iter().all(is_valid_host) {
            // As regexes, the wildcards need nginx's order: the longest leading one first, then the
            // longest trailing one.
            wildcards.sort_by_key(|(key, _)| (!key.starts_with('*'), Reverse(key.len())));
            for (key, value) in wildcards.drain(..) {
                patterns.extend(pattern(regex::for_host_name(&key), value));
            }
        }
        patterns.extend(regexes);

        if has_flag(map, "hostnames") {
            if patterns.is_empty() && exact.iter().all(is_valid_host) {
                wildcards.append(&mut exact);
            } else {
                // nginx drops a trailing dot before it tries any kind of key, but evenkeel does so
                // only for `hosts`.
                from = self.capture_variable("host", span, &from, r"^(.*?)\.?\z");
            }
        }
        // nginx tries no regex on an empty value. If the map has its own entry for that, it comes
        // first and wins.
        if !patterns.is_empty() {
            exact.push((String::new(), default.clone().unwrap_or_default()));
        }

        let hosts =
            wildcards.into_iter().filter_map(|(key, value)| Some((self.parse(span, &key)?, value)));
        Map {
            from: Some(self.parse_template(span, &from)),
            values: OrderedMap::keeping_first(exact),
            hosts: OrderedMap::keeping_first(hosts),
            patterns: OrderedMap::keeping_first(patterns),
            default: default.unwrap_or_default(),
            cache: has_flag(map, "volatile").then_some(false),
            ..Map::default()
        }
    }

    fn map_entries(&self, map: &Directive, context: TemplateContext<'_>) -> MapEntries {
        let has_hostnames = has_flag(map, "hostnames");
        let mut entries = MapEntries::default();
        for entry in map.children() {
            let value = match (entry.name.as_str(), &entry.args[..]) {
                ("hostnames" | "volatile", []) => continue,
                (_, [value]) => self.template(entry, value, context),
                _ => {
                    let message =
                        "invalid number of the map parameters, an entry is a key and one value";
                    self.error_at(entry.span, message);
                    continue;
                }
            };
            // A leading backslash makes a key literal, as in `\default`.
            let key = entry.name.strip_prefix('\\').unwrap_or(&entry.name).to_ascii_lowercase();
            if entry.name == "default" {
                if entries.default.is_some() {
                    self.error_in(entry, "duplicate default map parameter; remove one of the two");
                }
                entries.default = Some(value);
            } else if let Some((case, pcre)) = regex::strip_tilde(&entry.name) {
                let regex = self.regex(entry, context.subsystem, case, pcre);
                entries.regexes.extend(regex.map(|regex| (regex, value)));
            } else if !has_hostnames {
                entries.exact.push((key, value));
            } else if let Some(domain) = key.strip_prefix('.') {
                entries.exact.push((domain.to_owned(), value.clone()));
                entries.wildcards.push((format!("*{key}"), value));
            } else if key.starts_with("*.") || key.ends_with(".*") {
                entries.wildcards.push((key, value));
            } else {
                entries.exact.push((key, value));
            }
        }
        entries
    }

    fn split_clients(&self, split: &Directive, context: TemplateContext<'_>) -> Map {
        let percentage = |text: &str| Percent::try_from(text.strip_suffix('%')?.to_owned()).ok();
        let mut map =
            Map { from: Some(self.template(split, split.arg(0), context)), ..Map::default() };
        for entry in split.children() {
            match (entry.name.as_str(), &entry.args[..]) {
                ("*", [value]) => {
                    // `*` takes all remaining clients, so the entries after it get none.
                    map.default = Template::literal(value);
                    break;
                }
                (text, [value]) if let Some(percent) = percentage(text) => {
 map.shares.push(Share { percent, value: Template::literal(value) });
                }
                _ => self.error_at(
                    entry.span,
                    "invalid entry in `split_clients`, it must be a percentage or `*`, and one value",
                ),
            }
        }
        map
    }
}

/// Returns whether `map` has a parameter such as `hostnames;`.
pub(super) fn has_flag(map: &Directive, flag: &str) -> bool {
    map.children().iter().any(|entry| entry.name == flag && entry.args.is_empty())
}
