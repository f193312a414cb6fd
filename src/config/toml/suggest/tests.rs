use super::{SYNONYMS, TABLES};
use crate::config::{UsedBy, toml::parse};

/// Returns the only message for `text`.
fn message(text: &str) -> String {
    let report = parse("lb.toml", text, UsedBy::Binary, &|_| None).unwrap_err();
    let messages: Vec<_> = report.messages().map(|(.., message)| message).collect();
    assert_eq!(messages.len(), 1, "{report}");
    messages[0].to_owned()
}

fn in_listener(protocol: &str, keys: &str) -> String {
    message(&format!(
        "[[listener]]\nprotocol = '{protocol}'\nlisten = 1\nupstreams = ['a:1']\n{keys}"
    ))
}

fn in_pool(keys: &str) -> String {
    message(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = 1\npool = 'p'\n\
         [pool.p]\nupstreams = ['a:1']\n{keys}"
    ))
}

#[test]
fn a_misspelt_key_gets_the_one_that_was_meant() {
    for (written, meant) in [
        ("idle_timout", "idle_timeout"),
        ("idle-timeout", "idle_timeout"),
        ("IdleTimeout", "idle_timeout"),
        ("keepalive_timeout", "keep_alive_timeout"),
        ("routes", "route"),
        ("tsl", "tls"),
        ("proxy_read_timeout", "read_timeout"),
        ("client_max_body_size", "max_body_size"),
    ] {
        assert_eq!(
            in_listener("http", &format!("{written} = 1")),
            format!("unknown key `{written}`; did you mean `{meant}`?")
        );
    }
}

#[test]
fn the_word_of_another_load_balancer_gets_ours() {
    assert_eq!(in_listener("tcp", "bind = 1"), "unknown key `bind`; did you mean `listen`?");
    assert_eq!(in_pool("servers = []"), "unknown key `servers`; did you mean `upstreams`?");
    assert_eq!(in_pool("[upstream.a]"), "unknown key `upstream`; did you mean `pool`?");
    assert_eq!(
        in_listener("http", "ssl_certificate = 1"),
        "unknown key `ssl_certificate`; did you mean `cert`, which belongs in `[listener.tls]`?"
    );
}

#[test]
fn only_keys_for_the_listeners_protocol_are_suggested() {
    for (protocol, meant) in [
        ("udp", "`send_buffer` or `receive_buffer`"),
        ("http", "`buffer_body` or `buffer_response`"),
    ] {
        assert_eq!(
            in_listener(protocol, "buffer = 1"),
            format!("unknown key `buffer`; did you mean {meant}?")
        );
    }
    assert_eq!(in_listener("dns", "alow = []"), "unknown key `alow`; did you mean `allow`?");
}

#[test]
fn the_protocol_counts_even_if_it_comes_later_in_the_table() {
    let text = "[[listener]]\ngzpi = true\nprotocol = 'TCP'\nlisten = 1\nupstreams = ['a:1']";
    assert_eq!(
        message(text),
        "unknown key `gzpi`; it resembles `gzip`, which needs protocol `http`"
    );
}

#[test]
fn a_misspelt_key_of_another_protocol_or_check_says_what_it_needs() {
    assert_eq!(
        in_listener("tcp", "route = [{ host = 'a', pth = '/', access_log = 'off' }]"),
        "unknown key `pth`; it resembles `path`, which needs protocol `http`"
    );
    assert_eq!(
        in_pool("health = { check = 'tcp', pth = '/' }"),
        "unknown key `pth`; it resembles `path`, which needs `check = \"http\"`"
    );
}

#[test]
fn a_key_of_another_table_says_which() {
    for (found, key, table) in [
        (in_listener("tcp", "balance = 1"), "balance", "`[pool.NAME]`"),
        (in_listener("tcp", "cert = 1"), "cert", "`[listener.tls]`"),
        (
            in_listener("tcp", "workers = 1"),
            "workers",
            "the top level, above the first table header",
        ),
        (in_listener("tcp", "host = 1"), "host", "`[[listener.route]]` or `[[listener.site]]`"),
        (in_pool("interval = 1"), "interval", "`[pool.NAME.health]`"),
        (in_pool("weight = 1"), "weight", "an upstream's own table, beside its `address`"),
        (in_pool("[pool.p.health]\nbalance = 1"), "balance", "`[pool.NAME]`"),
    ] {
        assert_eq!(found, format!("unknown key `{key}` here; it belongs in {table}"));
    }
}

#[test]
fn a_key_of_another_table_that_resembles_one_here_gets_both_hints() {
    assert_eq!(
        in_pool("timeout = 1"),
        "unknown key `timeout` here; did you mean `lookup_timeout`? \
         Otherwise it belongs in `[pool.NAME.health]` or `[pool.NAME.sticky]`"
    );
}

#[test]
fn a_key_that_is_misplaced_and_misspelt_gets_both_cures() {
    assert_eq!(
        in_listener("tcp", "balence = 1"),
        "unknown key `balence`; did you mean `balance`, which belongs in `[pool.NAME]`?"
    );
}

#[test]
fn a_key_like_no_other_lists_only_a_small_table() {
    assert_eq!(
        in_listener("tcp", "[shutdown]\nzzz = 1"),
        "unknown key `zzz`; expected `delay`, `timeout` or `idle`"
    );
    assert_eq!(
        in_listener("http", "zzz = 1"),
        "unknown key `zzz`; docs/configuration.md lists the keys that are valid here"
    );
}

#[test]
fn no_hint_is_long_even_for_a_vague_or_huge_key() {
    for key in ["timeout", "max", "''", &"timeout_".repeat(10_000)] {
        let message = in_listener("http", &format!("{key} = 1"));
        assert!(message.len() < 200, "{message}");
    }
}

#[test]
fn an_unknown_keyword_gets_the_nearest_of_many_and_is_not_quoted() {
    for (written, meant) in [
        ("least_conn", "`least-conn`"),
        ("roundrobin", "`round-robin`"),
        ("ip_hash", "`hash` or `nginx-ip-hash`"),
        ("least", "`least-conn` or `least-latency`"),
    ] {
        assert_eq!(
            in_pool(&format!("balance = '{written}'")),
            format!("unknown keyword; did you mean {meant}?")
        );
    }
    let unlike_any = in_pool("balance = 's3cret'");
    assert!(unlike_any.starts_with("expected `round-robin`, ") && !unlike_any.contains("s3cret"));
}

#[test]
fn every_listed_table_and_synonym_exists() {
    for table in TABLES.iter() {
        assert!(!table.keys.is_empty(), "{}", table.name);
        let Some((key, parent)) = table.path.split_last() else { continue };
        if let Some(parent) = TABLES.iter().find(|other| other.path == parent) {
            assert!(parent.keys.contains(key), "{}", table.name);
        }
    }
    for (key, _) in SYNONYMS {
        assert!(TABLES.iter().any(|table| table.keys.contains(key)), "{key}");
    }
}
