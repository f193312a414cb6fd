use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::config::{Check, Protocol, Style};

fn read(text: &str) -> Result<Config, Report> {
    parse("lb.toml", text, UsedBy::Binary, &|name| (name == "SECRET").then(|| "hunter2".into()))
}

/// Returns the lines of the report for `text`, without the file name.
fn problems(text: &str) -> Vec<String> {
    let report = read(text).unwrap_err().to_string();
    report.lines().map(|line| line.trim_start_matches("lb.toml:").to_owned()).collect()
}

const LISTENER: &str = "[[listener]]\nprotocol = 'tcp'\nlisten = ':80'\nupstreams = ['a:1']\n";

#[test]
fn defaults_follow_the_protocol() {
    let config = read(&format!("{LISTENER}{}", LISTENER.replace("tcp", "udp"))).unwrap();
    let timeouts: Vec<_> =
        config.listeners.iter().map(crate::config::Listener::idle_timeout).collect();
    assert_eq!(timeouts, [Duration::from_secs(3600), Duration::from_secs(30)]);
    let pools = config.all_pools();
    let checks: Vec<_> = pools
        .iter()
        .map(|(name, (pool, protocol))| (name.as_str(), pool.health.check(*protocol)))
        .collect();
    assert_eq!(checks, [("tcp-80", Check::Tcp), ("udp-80", Check::None)]);
}

#[test]
fn generated_names_take_the_address_where_they_would_clash() {
    let text = LISTENER.replace(":80", "127.0.0.1:80") + &LISTENER.replace(":80", "[::1]:80");
    let names: Vec<_> =
        read(&text).unwrap().named_listeners().map(|(name, _)| name.to_string()).collect();
    assert_eq!(names, ["tcp-127.0.0.1:80", "tcp-[::1]:80"]);
}

#[test]
fn loose_spellings_mean_the_same_as_strict_ones() {
    let strict = "workers = 2\n[[listener]]\nprotocol = 'tcp'\nlisten = ':80'\n\
                  upstreams = [{ address = 'a:1', weight = 16, backup = true }]";
    let loose = "workers = '${UNSET:-2}'\r\n[[listener]]\r\n\tprotocol = ' TCP'\r\nlisten = 80\r\n\
                 upstreams = [{ address = ' A:1 ', weight = 0x10, backup = 'True' }]";
    assert_eq!(read(loose), read(strict));
    assert_eq!(read(loose).unwrap().listeners[0].protocol, Protocol::Tcp);
}

#[test]
fn every_problem_is_reported_at_once_on_its_own_line() {
    let text = "\
workers = 0
[pool.web]
upstreams = ['a:1', 'b', 'a:1']
health = { path = '/up', intervall = '1s' }
[[listener]]
protocol = 'htp'
listen = ':79'
pool = 'web'
[[listener]]
protocol = 'tcp'
listen = ':80'
pool = 'wbe'
idle_timeout = 30
[[listener]]
protocol = 'http'
listen = '127.0.0.1:80'
upstreams = []
max_flows = 3
";
    let expected = [
        "1: expected a whole number from 1 to 1024",
        "3: expected a host and port",
        "3: a:1 is listed twice",
        "4: `path` needs `check = \"http\"`",
        "4: unknown key `intervall`; did you mean `interval`?",
        "6: expected `tcp`, `udp`",
        "12: no pool is named `wbe`",
        "13: expected a duration with a unit",
        "16: this config already listens on TCP :80",
        "17: expected at least one address",
        "18: `max_flows` needs protocol `udp`",
    ];
    let found = problems(text);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (found, expected) in found.iter().zip(expected) {
        assert!(found.starts_with(expected), "{found:?} should start with {expected:?}");
    }
}

#[test]
fn one_mistake_gives_one_message() {
    for (right, wrong, message) in [
        ("protocol", "protocl", "2: unknown key `protocl`; did you mean `protocol`?"),
        ("upstreams", "upstream", "4: unknown key `upstream`; did you mean `upstreams`?"),
        ("[[listener]]", "[[listeners]]", "1: unknown key `listeners`; did you mean `listener`?"),
        ("listen = ':80'\n", "", "1: the key `listen` is missing"),
        ("upstreams = ['a:1']", "", "1: a listener needs `pool` or `upstreams`"),
        ("['a:1']", "'a:1'", "4: expected a list in square brackets, found a single value"),
        ("'a:1'", "{ adress = 'a:1' }", "4: unknown key `adress`; did you mean `address`?"),
        (":80", ":99999", "3: expected a port from 1 to 65535"),
    ] {
        assert_eq!(problems(&LISTENER.replace(right, wrong)), [message]);
    }
}

#[test]
fn a_bad_value_neither_hides_a_missing_pool_nor_causes_follow_on_errors() {
    let text = "[[listener]]\nprotocol = 'tcp'\nlisten = 99999\npool = 'nope'\n[pool.p]\nupstreams = ['a:1']\nhealth = { check = 'htp', path = '/' }";
    let found = problems(text);
    let expected = ["3: expected a", "4: no pool is named", "7: unknown keyword"];
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (found, expected) in found.iter().zip(expected) {
        assert!(found.starts_with(expected), "{found:?} should start with {expected:?}");
    }
}

#[test]
fn pool_keys_that_contradict_the_rest_are_refused() {
    for (keys, expected) in [
        ("same_port = true", "is this listener itself"),
        ("passive.max_eject_for = '1s'", "shorter than `eject_for`"),
    ] {
        let text = format!(
            "[[listener]]\nprotocol = 'tcp'\nlisten = ':80'\npool = 'p'\n[pool.p]\nupstreams = ['127.0.0.1:1']\n{keys}"
        );
        assert!(problems(&text)[0].contains(expected), "{keys}");
    }
}

#[test]
fn a_listener_that_is_its_own_upstream_is_refused() {
    let config = |listen, upstream| LISTENER.replace(":80", listen).replace("a:1", upstream);
    for (listen, upstream) in [
        (":80", "localhost:80"),
        (":80", "[::1]:80"),
        ("127.0.0.1:80", "0.0.0.0:80"),
        ("0.0.0.0:80", "127.0.0.9:80"),
        ("192.0.2.1:80", "192.0.2.1:80"),
    ] {
        assert!(
            problems(&config(listen, upstream))[0].contains("is this listener itself"),
            "{listen} {upstream}"
        );
    }
    for (listen, upstream) in
        [(":80", "192.0.2.1:80"), ("192.0.2.1:80", "127.0.0.1:80"), (":80", "127.0.0.1:81")]
    {
        assert!(read(&config(listen, upstream)).is_ok(), "{listen} {upstream}");
    }
}

#[test]
fn lookalike_characters_are_pointed_out() {
    for (right, wrong, cause) in [
        ("listen =", "listen\u{a0}=", "no-break"),
        ("'tcp'", "\u{201c}tcp\u{201d}", "curly quotes"),
        ("a:1", "a:1\u{200b}", "invisible space"),
        ("tcp", "\u{ff54}cp", "full-width"),
        (":80", ":80\u{2013}81", "has a dash"),
        ("']\n", "']\n\x1a", "control character"),
        ("\n", "\r", "LF or CRLF"),
        ("[[listener]]", "```toml\n[[listener]]", "Markdown"),
        ("[[listener]]", "[pool.café]\n[[listener]]", "in quotes"),
        ("a:1", "é.test:1", "`xn--`"),
        ("upstreams", "pool = 'café'\n[pool.'cafe\u{301}']\nupstreams", "an accent"),
    ] {
        let found = problems(&LISTENER.replace(right, wrong));
        assert!(found[0].contains(cause), "{found:?}");
    }
}

#[test]
fn clashing_names_and_defaults_are_refused() {
    let named = |port: &str| LISTENER.replace(":80", port) + "name = 'web'\n";
    assert_eq!(
        problems(&(named(":1") + &named(":2"))),
        ["10: another listener is named `web`; give each its own `name`"]
    );
    assert!(
        problems(&(named(":1") + "[pool.web]\nupstreams = ['b:1']"))[0]
            .contains("another pool has that name")
    );

    let by_name = LISTENER.replace("upstreams = ['a:1']", "pool = 'p'");
    let shared =
        format!("{by_name}{}[pool.p]\nupstreams = ['a:1']\n", by_name.replace("tcp", "udp"));
    assert!(problems(&shared)[0].contains("different defaults; set `health.check`"));
    assert!(read(&(shared + "health.check = 'tcp'")).is_ok());
}

#[test]
fn datagram_settings_that_make_no_sense_are_refused() {
    let udp = |keys: &str| {
        format!("[[listener]]\nprotocol = 'udp'\nlisten = 1\npool = 'p'\n{keys}")
            .replace('|', "\n[pool.p]\nupstreams = ['a:1']\n")
    };
    for (keys, message) in [
        ("response_timeout = '1s'|", "5: `response_timeout` needs `replies`"),
        ("replies = 0\nspread = 'flow'|", "6: one-way traffic has no flows"),
        ("resend_after = '1s'|", "5: `resend_after` needs protocol `dns`"),
        ("rate_limit.rate = 100|", "5: expected a rate"),
        ("|health.check = 'udp'", "8: a udp check needs `send`"),
        ("|health = { check = 'udp', send.hex = 'f' }", "8: expected pairs of hex digits"),
        ("|health = { check = 'dns', query_name = 'a..b' }", "8: expected a domain name"),
        ("|health = { check = 'dns', accept_codes = [] }", "8: expected at least one"),
        ("|health.max_stratum = 3", "8: `max_stratum` needs `check = \"ntp\"`"),
        (
            "|health.check = 'none'\n[[listener]]\nprotocol = 'ntp'\nlisten = 2\npool = 'p'",
            "6: udp and ntp listeners share this pool but have different defaults; set `balance`",
        ),
    ] {
        let found = problems(&udp(keys));
        assert!(found.len() == 1 && found[0].starts_with(message), "{keys}: {found:?}");
    }
}

#[test]
fn a_key_for_another_protocol_is_refused_by_name() {
    for (keys, key) in [
        ("http2 = true", "http2"),
        ("gzip = true", "gzip"),
        ("route = [{ exact = true, access_log = 'off' }]", "exact"),
        ("steps = [{ rewrite = '/' }]", "rewrite"),
        ("steps = [{ if.exists = 'a' }]", "exists"),
    ] {
        let expected = format!(
            "5: `{key}` needs protocol `http`, but this listener's is `tcp`; \
             remove the key or change the protocol"
        );
        assert_eq!(problems(&format!("{LISTENER}{keys}")), [expected]);
    }
}

#[test]
fn only_the_rendered_report_shows_source_text() {
    let text = LISTENER.replace("'tcp'", "'s3cret' # note").replace("a:1", "${SECRET}");
    let report = read(&text).unwrap_err();
    let brief = report.to_string();
    assert!(
        !brief.contains("s3cret") && !brief.contains("note") && !brief.contains("hunter2"),
        "{brief}"
    );
    let rendered = report.render(Style::Plain);
    assert!(
        rendered.contains("lb.toml:2:12") && rendered.contains("protocol = 's3cret' # note"),
        "{rendered}"
    );
    assert!(!rendered.contains("hunter2"), "{rendered}");
}

#[test]
fn a_report_with_too_many_problems_is_truncated() {
    let found = problems(&LISTENER.replace("'a:1'", &"'é',".repeat(1000)));
    assert_eq!(found.len(), MAX_DIAGNOSTICS + 1);
    assert!(found[MAX_DIAGNOSTICS].contains("more problems"));
}

#[test]
fn deep_nesting_is_an_error_and_does_not_overflow_the_stack() {
    assert!(read(&format!("a = {}", "[".repeat(100_000))).is_err());
    assert!(read(&format!("{}a = 1", "a.".repeat(100_000))).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn a_mangled_file_is_read_or_reported_without_a_panic(
        at in 0..LISTENER.len(),
        cut in 0..6_usize,
        inserted in "[\\[\\]{}='\"\n\r\t#$.,:a-c0-9 é日\u{0}]{0,6}",
    ) {
        let mut text = LISTENER.to_owned();
        text.replace_range(at..(at + cut).min(text.len()), &inserted);
        match read(&text) {
            Ok(config) => prop_assert_eq!(config.problems(UsedBy::Binary), []),
            Err(report) => prop_assert!(report.render(Style::Plain).starts_with("error: ")),
        }
    }
}
