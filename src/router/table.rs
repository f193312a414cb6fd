//! Finds the most specific route: first by host, and then by path or by ALPN protocol.
//!
//! Prefixes are kept in a hash table, and a lookup probes it once for each distinct prefix length.
//! Only regexes are tried one by one, so the cost does not otherwise grow with the number of
//! routes.

use foldhash::HashMap;

use crate::{
    config::{
        self, CasedHeaderName, Condition, HostTable, MethodName, PathMatch, Pattern, Templates,
    },
    session::Session,
};

/// The routes of one block, each of which leads to a `T`.
pub struct RouteTable<T> {
    /// The routes, in the order of the config.
    entries: Vec<Entry<T>>,
    by_host: HostTable<Paths>,
    /// The routes that name no host. They are tried if no route for the host matches.
    any_host: Paths,
}

/// What a route leads to. It may have nested routes, which are searched in turn.
pub trait RouteTarget: Sized {
    fn nested_routes(&self) -> Option<&RouteTable<Self>>;
}

/// The parts of a request or a connection that routes are matched against.
#[derive(Clone, Copy, Default)]
pub struct RouteKey<'a> {
    /// The `Host` header or the TLS server name, without a port.
    pub host: &'a [u8],
    /// The percent-decoded path.
    pub path: &'a [u8],
    /// The client's ALPN protocols, in its order of preference.
    pub alpn: &'a [Vec<u8>],
    /// Without a session, routes that have a regex or a condition never match.
    pub session: Option<&'a Session>,
}

/// One route, with what it requires besides a host and a path.
struct Entry<T> {
    target: T,
    /// Whether the prefix may end in the middle of a path segment, as in nginx.
    is_string_prefix: bool,
    /// Whether regex routes are skipped when this is the longest prefix, like nginx's `^~`.
    is_final: bool,
    alpn: Option<Vec<u8>>,
    methods: Option<Vec<MethodName>>,
    headers: Vec<(CasedHeaderName, Templates)>,
    when: Option<Condition>,
}

/// The routes of one host, as indices into `RouteTable::entries`. Among routes with the same path,
/// those with conditions come first.
#[derive(Default)]
struct Paths {
    exact: HashMap<Vec<u8>, Vec<usize>>,
    prefixes: HashMap<Vec<u8>, Vec<usize>>,
    /// The distinct lengths of the keys in `prefixes`, longest first.
    lengths: Vec<usize>,
    regexes: Vec<(Pattern, usize)>,
}

/// Whether a regex route at an outer level can still override a match.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MatchKind {
    /// A prefix matched, and a regex may override it.
    Provisional,
    /// An exact path or a regex matched.
    Final,
}

impl<T: RouteTarget> RouteTable<T> {
    pub fn new<'a>(routes: impl Iterator<Item = (&'a config::Route, T)>) -> Self {
        let entries = Vec::with_capacity(routes.size_hint().0);
        let mut table = Self { entries, by_host: HostTable::default(), any_host: Paths::default() };
        for (route, target) in routes {
            let index = table.entries.len();
            let path_match = route.path_match();
            table.entries.push(Entry {
                target,
                is_string_prefix: matches!(path_match, PathMatch::Prefix(_)),
                is_final: route.r#final,
                alpn: route.alpn.as_ref().map(|name| name.0.clone()),
                methods: route.methods.as_ref().map(|methods| methods.to_vec()),
                headers: route.headers.to_vec(),
                when: route.when.clone(),
            });
            for host in route.hosts() {
                let paths = host
                    .map_or(&mut table.any_host, |host| table.by_host.entry(host, Paths::default));
                paths.add(&path_match, index, |index| table.entries[index].has_conditions());
            }
        }
        table
    }

    /// Returns the target of the best route, searching nested routes too.
    pub fn find(&self, route_key: RouteKey<'_>) -> Option<&T> {
        self.search(route_key).map(|(target, _)| target)
    }

    fn search(&self, route_key: RouteKey<'_>) -> Option<(&T, MatchKind)> {
        let matches = |regex: &Pattern, host: &[u8]| {
            route_key.session.is_some_and(|session| session.text_matches(regex, host))
        };
        let by_path = |paths| self.by_path(paths, route_key);
        self.by_host.find(route_key.host, matches, by_path).or_else(|| by_path(&self.any_host))
    }

    /// Picks among the routes of one host, in nginx's order. An exact path wins. Otherwise the
    /// first matching regex wins, unless the longest matching prefix is final. Otherwise that
    /// prefix wins.
    fn by_path(&self, paths: &Paths, route_key: RouteKey<'_>) -> Option<(&T, MatchKind)> {
        let path = route_key.path;
        if let Some(entry) =
            paths.exact.get(path).and_then(|indices| self.best(indices, route_key, |_| true))
        {
            return Some((entry.innermost(route_key).0, MatchKind::Final));
        }
        let longest = paths.lengths.iter().find_map(|&length| {
            let ends_at_segment = length == 0 || path.get(length).is_none_or(|&next| next == b'/');
            self.best(paths.prefixes.get(path.get(..length)?)?, route_key, |entry| {
                ends_at_segment || entry.is_string_prefix
            })
        });
        let found = longest.map(|entry| entry.innermost(route_key));
        if longest.is_some_and(|entry| entry.is_final)
            || matches!(found, Some((_, MatchKind::Final)))
        {
            return found;
        }
        for (regex, index) in &paths.regexes {
            let entry = &self.entries[*index];
            let path_matches = route_key.session.is_some_and(|session| session.path_matches(regex));
            if path_matches && entry.conditions_hold(route_key) {
                return Some((entry.innermost(route_key).0, MatchKind::Final));
            }
        }
        found
    }

    /// Picks among routes that have the same path. The client's ALPN protocols are tried in its
    /// order of preference, and then the routes that name no protocol.
    fn best(
        &self,
        indices: &[usize],
        route_key: RouteKey<'_>,
        accepts: impl Fn(&Entry<T>) -> bool,
    ) -> Option<&Entry<T>> {
        route_key.alpn.iter().map(Some).chain([None]).find_map(|alpn| {
            let mut entries = indices.iter().map(|&index| &self.entries[index]);
            entries.find(|entry| {
                entry.alpn.as_ref() == alpn && accepts(entry) && entry.conditions_hold(route_key)
            })
        })
    }
}

impl Paths {
    /// Adds the route at `index`. `has_conditions` tells whether the route at a given index has
    /// conditions.
    fn add(
        &mut self,
        path_match: &PathMatch,
        index: usize,
        has_conditions: impl Fn(usize) -> bool,
    ) {
        let indices = match path_match {
            PathMatch::Regex(regex) => return self.regexes.push((regex.clone(), index)),
            PathMatch::Exact(path) => self.exact.entry(path.clone()).or_default(),
            PathMatch::SegmentPrefix(prefix) | PathMatch::Prefix(prefix) => {
                if let Err(at) = self.lengths.binary_search_by(|length| prefix.len().cmp(length)) {
                    self.lengths.insert(at, prefix.len());
                }
                self.prefixes.entry(prefix.clone()).or_default()
            }
        };
        let at = if has_conditions(index) {
            indices.partition_point(|&other| has_conditions(other))
        } else {
            indices.len()
        };
        indices.insert(at, index);
    }
}

impl<T: RouteTarget> Entry<T> {
    fn has_conditions(&self) -> bool {
        self.methods.is_some() || !self.headers.is_empty() || self.when.is_some()
    }

    /// Returns whether the route's `methods`, `headers` and `when` are satisfied.
    fn conditions_hold(&self, route_key: RouteKey<'_>) -> bool {
        if !self.has_conditions() {
            return true;
        }
        let Some(session) = route_key.session else { return false };
        let request_matches = session.request.as_ref().is_none_or(|request| {
            let has_header = |(header, wanted): &(CasedHeaderName, Templates)| {
                let mut lines = request.head.headers.get_all(&header.name);
                lines.any(|line| wanted.iter().any(|wanted| session.evaluate(wanted).bytes == line))
            };
            // GET includes HEAD. Otherwise a HEAD request could bypass access rules on a route for
            // GET.
            let covers = |MethodName(method): &MethodName| {
                method == request.effective_method()
                    || (method == http::Method::GET && request.method == http::Method::HEAD)
            };
            self.methods.as_ref().is_none_or(|methods| methods.iter().any(covers))
                && self.headers.iter().all(has_header)
        });
        request_matches && self.when.as_ref().is_none_or(|condition| session.holds(condition))
    }

    /// Returns the best nested route, or else this route's own target.
    fn innermost(&self, route_key: RouteKey<'_>) -> (&T, MatchKind) {
        self.target
            .nested_routes()
            .and_then(|routes| routes.search(route_key))
            .unwrap_or((&self.target, MatchKind::Provisional))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl RouteTarget for usize {
        fn nested_routes(&self) -> Option<&RouteTable<Self>> {
            None
        }
    }

    /// Builds a table in which each route's target is its index.
    fn table(protocol: &str, routes: &[&str]) -> RouteTable<usize> {
        let routes = routes
            .iter()
            .map(|keys| format!("{{ pool = 'p', {keys} }},"))
            .collect::<Vec<_>>()
            .concat();
        let text = format!(
            "pool.p.upstreams = ['a:1']\n[[listener]]\nprotocol = '{protocol}'\nlisten = 80\nroute = [{routes}]"
        );
        RouteTable::new(
            config::toml::parse("test", &text, config::UsedBy::Binary, &|_| None)
                .unwrap()
                .listeners[0]
                .routes
                .iter()
                .zip(0..),
        )
    }

    #[test]
    fn host_outranks_path_and_a_prefix_matches_whole_segments() {
        let routes = table(
            "http",
            &[
                "path = '/v1/deep'",
                "host = '*.example.com'",
                "host = '*.b.example.com', path = '/v1/'",
                "host = ['A.b.example.com.', '192.0.2.1'], path = '/v1', exact = true",
                "host = 'a.b.example.com', path = '/v1/caf%C3%A9'",
                "path = '/', exact = true",
            ],
        );
        for (host, path, route) in [
            ("other", "/v1/deep/er", Some(0)),
            ("example.com", "/v1/deep", Some(0)),
            ("other", "/v1/deeper", None),
            ("x.example.com", "/v1/deep", Some(1)),
            ("a.b.example.com", "/v2", Some(1)),
            ("x.y.b.example.com", "/v1", Some(2)),
            ("a.b.example.com", "/v1/", Some(2)),
            ("a.B.example.COM.", "/v1", Some(3)),
            ("192.0.2.1", "/v1", Some(3)),
            ("a.b.example.com", "/v1/café/x", Some(4)),
            ("notexample.com", "/", Some(5)),
            ("", "/x", None),
        ] {
            assert_eq!(
                routes
                    .find(RouteKey {
                        host: host.as_bytes(),
                        path: path.as_bytes(),
                        ..RouteKey::default()
                    })
                    .copied(),
                route,
                "{host} {path}"
            );
        }
    }

    #[test]
    fn a_server_name_outranks_alpn_and_the_clients_order_decides_among_protocols() {
        let routes =
            table("tcp", &["alpn = 'x'", "alpn = 'y'", "host = 'a'", "host = 'a', alpn = 'y'"]);
        let find = |name: &str, alpn: &[u8]| {
            let alpn: Vec<_> = alpn.iter().map(|&name| vec![name]).collect();
            routes
                .find(RouteKey { host: name.as_bytes(), alpn: &alpn, ..RouteKey::default() })
                .copied()
        };
        assert_eq!(
            [find("b", b"zxy"), find("", b"yx"), find("A", b"x"), find("a", b"xy")],
            [0, 1, 2, 3].map(Some)
        );
        assert_eq!(find("b", b"z"), None);
    }
}
