//! Checks the imports in `src/` against the rules in `docs/architecture.md`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "that is how tests fail")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// From the bottom up. A module may use only itself and the layers below its own.
const LAYERS: &[&[&str]] = &[
    &["config", "wire", "sys"],
    &["runtime", "observe", "nginx", "nginxlb"],
    &["session"],
    &["net"],
    &["tls"],
    &["upstream", "limits", "loader"],
    &["router", "cache", "fast_path", "acme"],
    &["proxy", "health_check"],
    &["server", "controller"],
    &["cli", "api", "bench_hooks", "fuzz_checks"],
    &["lib", "main"],
];

/// The protocol modules in `proxy/`. None may use another, apart from `http` using `dns`, and the
/// modules that they share may use none of them. Only `proxy` itself, which dispatches to them,
/// may.
const PROXIES: &[&str] = &["tcp", "udp", "dns", "ntp", "http"];

/// The modules whose files must not import each other in a circle.
const WITHOUT_CIRCLES: &[&str] = &["cli", "controller", "nginx", "nginxlb", "proxy::http"];

#[test]
fn modules_use_only_the_layers_below_them() {
    let faults: Vec<_> = sources().iter().flat_map(|(module, code)| faults(module, code)).collect();
    assert_eq!(faults, [""; 0]);
}

#[test]
fn the_check_sees_every_way_of_naming_a_module() {
    for (module, code) in [
        ("net::dial", "use crate::upstream::Pool;"),
        ("net::dial", "use crate::{config::{A, B}, limits::ConnectionSlot};"),
        ("net::dial", "fn f() { crate::proxy::shout!(); }"),
        ("net::dial", "use super::super::server;"),
        ("net", "use super::server;"),
        ("proxy::tcp", "use super::{Listener, http::KeepAlive};"),
        ("proxy::udp::forward", "use crate::proxy::{tcp};"),
        ("proxy::dns::udp", "use crate::proxy::udp::Flows;"),
        ("proxy::datagram::context", "use super::super::ntp::Ntp;"),
    ] {
        assert_eq!(faults(module, code).len(), 1, "{code}");
    }
    assert_eq!(
        faults("proxy::tcp", "use crate::{net::{relay::Relay, dial}, proxy::Listener};"),
        [""; 0]
    );
}

#[test]
fn files_do_not_import_each_other_in_a_circle() {
    let mut sources = sources();
    sources.retain(|(module, _)| WITHOUT_CIRCLES.iter().any(|root| module.starts_with(root)));
    assert_eq!(circular_imports(&sources), BTreeMap::new());
}

#[test]
fn the_check_sees_a_circle_through_a_parent_but_not_through_a_re_export() {
    let circles = |parent: &str| {
        let sources = [("a", parent), ("a::b", "use super::c::C;"), ("a::c", "use crate::a::A;")];
        circular_imports(&sources.map(|(module, code)| (module.to_owned(), code.to_owned()))).len()
    };
    assert_eq!(circles("mod b; mod c; fn f() { b::run() }"), 3);
    assert_eq!(circles("mod b; mod c;\npub use b::B;"), 0);
}

#[test]
fn only_sys_may_allow_unsafe_code() {
    let sources = sources();
    let allowing: Vec<_> = sources
        .iter()
        .filter(|(_, code)| code.contains("unsafe_code"))
        .map(|(module, _)| module)
        .collect();
    assert_eq!(allowing, ["sys"]);
}

/// A panic in any other task would not be counted. The demo's upstreams have no such count.
#[test]
fn only_the_runtime_starts_the_tasks_of_a_server() {
    let exempt = ["runtime", "cli::demo"];
    let starting: Vec<_> = sources()
        .into_iter()
        .filter(|(module, _)| !exempt.iter().any(|exempt| module.starts_with(exempt)))
        .filter(|(_, code)| code.contains("spawn_local") || code.contains("spawn_blocking"))
        .map(|(module, _)| module)
        .collect();
    assert_eq!(starting, [""; 0]);
}

fn faults(module: &str, code: &str) -> Vec<String> {
    let own: Vec<_> = module.split("::").collect();
    let layer = |name: &str| {
        LAYERS
            .iter()
            .position(|layer| layer.contains(&name))
            .unwrap_or_else(|| panic!("`{name}` is in no layer"))
    };
    let proxy = |path: &[&str]| {
        path.get(1)
            .filter(|name| path[0] == "proxy" && PROXIES.contains(name))
            .map(ToString::to_string)
    };
    let forbidden = |used: &Vec<&str>| match (proxy(&own), proxy(used)) {
        // DNS over HTTPS is both protocols.
        (Some(a), Some(b)) => a != b && (a != "http" || b != "dns"),
        (None, Some(_)) if own[0] == "proxy" => own.len() > 1,
        _ => used[0] != own[0] && layer(used[0]) >= layer(own[0]),
    };
    imports(module, code)
        .into_iter()
        .filter(forbidden)
        .map(|path| format!("{module} uses {}", path.join("::")))
        .collect()
}

/// Returns the imports of each module that is on a circle, or that leads to one.
fn circular_imports(sources: &[(String, String)]) -> BTreeMap<&str, BTreeSet<&str>> {
    let modules = || sources.iter().map(|(module, _)| module.as_str());
    let mut graph = BTreeMap::new();
    for (module, code) in sources {
        let mut used = BTreeSet::new();
        for path in imports(module, code) {
            let path = path.join("::") + "::";
            let holders = modules().filter(|other| path.starts_with(&format!("{other}::")));
            used.extend(holders.max_by_key(|other| other.len()));
        }
        let is_used_child = |other: &&str| {
            let child = other.strip_prefix(&format!("{module}::"));
            child.is_some_and(|child| names_child(code, child))
        };
        used.extend(modules().filter(is_used_child));
        used.remove(module.as_str());
        graph.insert(module.as_str(), used);
    }
    // A module that imports nothing is on no circle. Once all those are gone, only circles and the
    // ways to them are left.
    while let Some((&leaf, _)) = graph.iter().find(|(_, used)| used.is_empty()) {
        graph.remove(leaf);
        for used in graph.values_mut() {
            used.remove(leaf);
        }
    }
    graph
}

/// Whether `code` uses an item of its child module, other than to re-export it.
fn names_child(code: &str, child: &str) -> bool {
    let is_re_export = |statement: &str| statement.contains("pub use ");
    let statements = without_tests(code).split(';').filter(|statement| !is_re_export(statement));
    let is_in_path = |letter: char| letter.is_alphanumeric() || "_:".contains(letter);
    let mut paths = statements.flat_map(|statement| statement.split(|letter| !is_in_path(letter)));
    paths.any(|path| path.trim_start_matches("self::").starts_with(&format!("{child}::")))
}

/// Returns the paths that `code` names by way of `crate` or `super`, from the crate's root.
fn imports<'a>(module: &'a str, code: &'a str) -> Vec<Vec<&'a str>> {
    let code = without_tests(code);
    let starts = code
        .match_indices("crate::")
        .chain(code.match_indices("super::"))
        .filter(|(at, _)| !code[..*at].ends_with("::"));
    let paths = starts.flat_map(|(at, _)| expand(&mut &code[at..], module.split("::").collect()));
    paths.filter(|path| !path.is_empty()).collect()
}

/// Inline tests sit one module deeper, and may import anything.
fn without_tests(code: &str) -> &str {
    code.split("#[cfg(test)]\nmod tests {").next().unwrap()
}

/// The paths from the crate's root that the use tree at the start of `code` names.
fn expand<'a>(code: &mut &'a str, mut path: Vec<&'a str>) -> Vec<Vec<&'a str>> {
    loop {
        if code.starts_with('{') {
            let mut paths = Vec::new();
            while let Some(rest) = code.strip_prefix(['{', ',']) {
                *code = rest.trim_start();
                if !code.starts_with('}') {
                    paths.extend(expand(code, path.clone()));
                }
                *code = &code[code.find([',', '}']).unwrap()..];
            }
            *code = &code[1..];
            return paths;
        }
        let (word, rest) = code
            .split_at(code.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(code.len()));
        match word {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            _ => path.push(word),
        }
        *code = rest.strip_prefix("::").unwrap_or(rest);
        if !rest.starts_with("::") {
            return vec![path];
        }
    }
}

/// Each module's path and code.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if let Some(name) =
            path.strip_prefix(&root).unwrap().to_str().unwrap().strip_suffix(".rs")
        {
            sources.push((
                name.trim_end_matches("/mod").replace('/', "::"),
                fs::read_to_string(&path).unwrap(),
            ));
        }
    }
    sources
}
