//! Finds the most specific route: by host first, and then by path or by ALPN.
//!
//! A lookup hashes each label of the host and each segment of the path, however many routes there are.

use std::borrow::Cow;

use foldhash::HashMap;

use super::path;
use crate::config::{self, HostPattern};

pub struct Routes<T> {
    exact: Branches<T>,
    /// By the name that a wildcard stands below.
    below: Branches<T>,
    any_host: Node<T>,
}

type Branches<T> = HashMap<Box<[u8]>, Node<T>>;

/// One path, or one ALPN name under a host.
struct Node<T> {
    exact: Option<T>,
    prefix: Option<T>,
    branches: Branches<T>,
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Self { exact: None, prefix: None, branches: HashMap::default() }
    }
}

impl<T: Clone> Routes<T> {
    pub fn new<'a>(routes: impl Iterator<Item = (&'a config::Route, T)>) -> Self {
        let mut table = Self {
            exact: HashMap::default(),
            below: HashMap::default(),
            any_host: Node::default(),
        };
        for (route, target) in routes {
            for host in route.hosts() {
                let root = match host {
                    Some(HostPattern::Exact(name)) => {
                        table.exact.entry(name.as_bytes().into()).or_default()
                    }
                    Some(HostPattern::Below(name)) => {
                        table.below.entry(name.as_bytes().into()).or_default()
                    }
                    None => &mut table.any_host,
                };
                let steps =
                    route.segments().into_iter().chain(route.alpn.iter().map(|name| &name.0[..]));
                let node =
                    steps.fold(root, |node, step| node.branches.entry(step.into()).or_default());
                *(if route.exact { &mut node.exact } else { &mut node.prefix }) =
                    Some(target.clone());
            }
        }
        table
    }
}

impl<T> Routes<T> {
    /// `host` has no port, and `path` is decoded.
    pub fn for_request(&self, host: &[u8], path: &[u8]) -> Option<&T> {
        self.by_host(host, |mut node| {
            let mut longest = node.prefix.as_ref();
            for segment in path::segments(path) {
                let Some(next) = node.branches.get(segment) else { return longest };
                (node, longest) = (next, next.prefix.as_ref().or(longest));
            }
            node.exact.as_ref().or(longest)
        })
    }

    /// Among the protocols that have a route, the client's favourite wins.
    pub fn for_connection(&self, server_name: &[u8], alpn: &[Vec<u8>]) -> Option<&T> {
        self.by_host(server_name, |node| {
            alpn.iter()
                .find_map(|name| node.branches.get(&name[..]))
                .unwrap_or(node)
                .prefix
                .as_ref()
        })
    }

    fn by_host<'a>(
        &'a self,
        host: &[u8],
        find: impl Fn(&'a Node<T>) -> Option<&'a T>,
    ) -> Option<&'a T> {
        if host.len() > LONGEST_NAME || (self.exact.is_empty() && self.below.is_empty()) {
            return find(&self.any_host);
        }
        let host = canonical(host);
        let parents = host
            .iter()
            .enumerate()
            .filter(|&(at, &byte)| byte == b'.' && at > 0)
            .map(|(at, _)| &host[at + 1..]);
        let named = self
            .exact
            .get(&*host)
            .into_iter()
            .chain(parents.filter_map(|parent| self.below.get(parent)));
        named.chain([&self.any_host]).find_map(find)
    }
}

/// In lower case, and without a final dot.
pub fn canonical(host: &[u8]) -> Cow<'_, [u8]> {
    let host = host.strip_suffix(b".").unwrap_or(host);
    if host.iter().any(u8::is_ascii_uppercase) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// With a final dot. Anything longer is no name in DNS.
pub const LONGEST_NAME: usize = 254;

#[cfg(test)]
mod tests {
    use super::*;

    /// Each route leads to its own place in the list.
    fn table(protocol: &str, routes: &[&str]) -> Routes<usize> {
        let routes = routes
            .iter()
            .map(|keys| format!("{{ pool = 'p', {keys} }},"))
            .collect::<Vec<_>>()
            .concat();
        let text = format!(
            "pool.p.upstreams = ['a:1']\n[[listener]]\nprotocol = '{protocol}'\nlisten = 80\nroute = [{routes}]"
        );
        Routes::new(
            config::toml::parse("test", &text, config::Ports::Fixed, &|_| None).unwrap().listeners
                [0]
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
            ("example.com", "//v1//deep", Some(0)),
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
                routes.for_request(host.as_bytes(), path.as_bytes()).copied(),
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
            routes
                .for_connection(
                    name.as_bytes(),
                    &alpn.iter().map(|&name| vec![name]).collect::<Vec<_>>(),
                )
                .copied()
        };
        assert_eq!(
            [find("b", b"zxy"), find("", b"yx"), find("A", b"x"), find("a", b"xy")],
            [0, 1, 2, 3].map(Some)
        );
        assert_eq!(find("b", b"z"), None);
    }
}
