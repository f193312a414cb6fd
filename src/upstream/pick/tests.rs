use std::{fmt::Write, num::NonZeroUsize, time::Duration};

use proptest::prelude::*;

use super::*;
use crate::{
    config,
    observe::FailureReason,
    tls::Credentials,
    upstream::{CheckResult, PoolContext, Resolver, SessionTables, Thresholds, Upstream},
};

const METHODS: [&str; 6] = [
    "balance = 'round-robin'",
    "balance = 'least-conn'",
    "balance = 'random-two'",
    "balance = 'least-latency'",
    "balance = 'client-ip'",
    "hash_on = 'client'",
];

/// Builds a pool from the TOML in `keys`. Each upstream is a port and the TOML of its other keys.
fn pool_of(
    upstreams: impl IntoIterator<Item = (u16, String)>,
    keys: &str,
    previous: Option<&Pool>,
) -> Pool {
    let mut text = format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '192.0.2.9:1'\npool = 'p'\n[pool.p]\n{keys}\n"
    );
    for (port, keys) in upstreams {
        writeln!(text, "[[pool.p.upstreams]]\naddress = '127.0.0.1:{port}'\n{keys}").unwrap();
    }
    let config = config::toml::parse("test", &text, config::UsedBy::Binary, &|_| None).unwrap();
    let (name, (pool, protocol)) = config.all_pools().pop_first().unwrap();
    let pool_context = PoolContext {
        resolver: &Resolver::default(),
        credentials: &Credentials::default(),
        session_tables: &SessionTables::default(),
        workers: NonZeroUsize::MIN,
    };
    Pool::new(
        &name,
        (&pool, protocol),
        &crate::config::ListenSet::default(),
        previous,
        pool_context,
    )
}

/// Builds a pool whose upstreams are on ports 1, 2 and so on.
fn pool(upstreams: &[&str], keys: &str, previous: Option<&Pool>) -> Pool {
    pool_of((1..).zip(upstreams.iter().map(ToString::to_string)), keys, previous)
}

fn weighted(weights: &[u32], keys: &str) -> Pool {
    pool_of((1..).zip(weights.iter().map(|weight| format!("weight = {weight}"))), keys, None)
}

fn address(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn upstream(pool: &Pool, port: u16) -> &Upstream {
    pool.find(address(port)).unwrap()
}

fn check(pool: &Pool, port: u16, result: CheckResult) {
    upstream(pool, port).report_check(result, Thresholds { fall: 1, rise: 1 });
}

fn down() -> CheckResult {
    CheckResult::Failed("down".into())
}

/// Returns the port of the upstream that is picked for client number `client`.
fn try_pick(
    pool: &Pool,
    client: u32,
    fallback: Fallback,
    tried: &[u16],
) -> Result<u16, Unreachable> {
    let hash_key = pool.hash_key((std::net::Ipv4Addr::from_bits(client), 1).into(), |_| None);
    pool.pick_address(hash_key, fallback, &tried.iter().copied().map(address).collect::<Vec<_>>())
        .map(|address| address.port())
}

fn pick(pool: &Pool, client: u32) -> u16 {
    try_pick(pool, client, Fallback::AllowDown, &[]).unwrap()
}

fn four_picks(pool: &Pool) -> [u16; 4] {
    let mut ports = [0, 1, 2, 3].map(|client| pick(pool, client));
    ports.sort_unstable();
    ports
}

/// Returns how many of `clients` each upstream gets, if none of them stays active.
fn shares(pool: &Pool, clients: u32) -> Vec<u32> {
    let mut shares = vec![0; pool.members.len()];
    for client in 0..clients {
        shares[usize::from(pick(pool, client) - 1)] += 1;
    }
    shares
}

/// Picks an upstream for each of `clients`, which stay active until the guards are dropped.
fn occupy(pool: &Pool, clients: u32) -> Vec<ActiveGuard> {
    (0..clients).map(|client| pool.count_active(address(pick(pool, client))).unwrap()).collect()
}

fn loads(pool: &Pool) -> Vec<u32> {
    pool.members.iter().map(|member| member.upstream.active()).collect()
}

#[test]
fn backups_serve_only_when_no_primary_does_and_all_serve_when_none_is_up() {
    let pool = pool(&["weight = 2", "", "backup = true"], "", None);
    check(&pool, 1, down());
    assert_eq!(four_picks(&pool), [2; 4]);
    assert!(!pool.keeps_affinity(address(1)));
    check(&pool, 2, down());
    assert_eq!(four_picks(&pool), [3; 4]);
    check(&pool, 3, down());
    assert_eq!(four_picks(&pool), [1, 1, 2, 3]);
    assert!(pool.keeps_affinity(address(1)) && !pool.keeps_affinity(address(4)));
    check(&pool, 1, CheckResult::Passed);
    assert_eq!(four_picks(&pool), [1; 4]);
}

#[test]
fn retries_go_to_primaries_then_backups_then_down_upstreams_but_never_to_draining_ones() {
    for method in METHODS {
        let pool = pool(&["", "", "backup = true", "drain = true"], method, None);
        check(&pool, 1, down());
        for (fallback, expected) in
            [(Fallback::AllowDown, &[2, 3, 1][..]), (Fallback::AvoidDown, &[2, 3])]
        {
            let mut tried = Vec::new();
            while let Ok(port) = try_pick(&pool, 0, fallback, &tried) {
                tried.push(port);
            }
            assert_eq!(tried, expected, "{method}");
        }
        assert!(pool.keeps_affinity(address(4)));
    }
}

#[test]
fn an_upstream_with_the_wrong_time_is_not_even_a_last_resort() {
    let pool = pool(&["", ""], "", None);
    check(&pool, 1, CheckResult::WrongTime("wrong".into()));
    check(&pool, 2, down());
    assert_eq!(four_picks(&pool), [2; 4]);
    assert!(
        try_pick(&pool, 0, Fallback::AllowDown, &[2]).is_err() && !pool.keeps_affinity(address(1))
    );
    check(&pool, 2, CheckResult::WrongTime("wrong".into()));
    assert!(matches!(
        try_pick(&pool, 0, Fallback::AllowDown, &[]),
        Err(Unreachable::NoneAvailable)
    ));
}

#[test]
fn a_large_hashed_pool_is_stable_and_fails_over_to_the_upstream_that_a_retry_gets() {
    let pool = weighted(&[1; 100], "balance = 'client-ip'");
    let first = pick(&pool, 7);
    let second = try_pick(&pool, 7, Fallback::AllowDown, &[first]).unwrap();
    assert_eq!(pick(&pool, 7), first);
    check(&pool, first, down());
    assert_eq!([pick(&pool, 7), pick(&pool, 7)], [second; 2]);
}

#[test]
fn a_reload_keeps_health_load_and_the_round_robin_position() {
    let first = pool(&["", ""], "", None);
    let _work = occupy(&first, 1);
    let second = pool(&["", ""], "", Some(&first));
    assert_eq!((loads(&second), pick(&second, 0)), (vec![1, 0], 2));
    check(&first, 1, down());
    assert_eq!(four_picks(&pool(&["weight = 5", ""], "", Some(&first))), [2; 4]);
}

#[test]
fn full_upstreams_overflow_to_a_backup_but_not_to_one_that_is_down() {
    for method in METHODS {
        let pool = pool(
            &["max_conns = 2", "max_conns = 3", "backup = true\nmax_conns = 1", ""],
            method,
            None,
        );
        check(&pool, 4, down());
        let mut work = occupy(&pool, 5);
        assert_eq!(loads(&pool), [2, 3, 0, 0], "{method}");
        work.extend(occupy(&pool, 1));
        assert!(
            matches!(try_pick(&pool, 0, Fallback::AllowDown, &[]), Err(Unreachable::MaxConns)),
            "{method}"
        );
        work.pop();
        assert_eq!(pick(&pool, 0), 3);
    }
}

#[test]
fn least_latency_leaves_a_slow_upstream_until_the_fast_one_is_loaded() {
    let pool = weighted(&[1, 1], "balance = 'least-latency'");
    // The latency is an hour, so that it cannot decay away even if the test runs slowly.
    upstream(&pool, 1).report_latency(Duration::from_secs(3600));
    assert_eq!(shares(&pool, 100), [0, 100]);
    upstream(&pool, 2).report_latency(Duration::from_secs(360));
    let _work = occupy(&pool, 110);
    assert!((6..=15).contains(&loads(&pool)[0]), "{:?}", loads(&pool));
}

#[test]
fn slow_start_gives_a_new_or_recovered_upstream_almost_nothing_unless_it_is_alone() {
    for (method, size) in METHODS.into_iter().flat_map(|method| [(method, 2), (method, 40)]) {
        let keys = format!("{method}\nslow_start = '300d'");
        let before = pool(&vec![""; size], &keys, None);
        check(&before, 1, down());
        check(&before, 1, CheckResult::Passed);
        let pool = pool(&vec![""; size + 1], &keys, Some(&before));
        let shares = shares(&pool, 2000);
        assert!(shares[0] + shares[size] < 5, "{method}: {shares:?}");
        for port in (2..).take(size) {
            check(&pool, port, down());
        }
        assert_eq!(four_picks(&pool), [1; 4]);
    }
}

#[test]
fn ejections_stop_at_max_ejected() {
    let ejected = |size, keys: &str, kind| {
        let pool = pool(&vec![""; size], &format!("passive.failures = 1\n{keys}"), None);
        for member in &pool.members {
            pool.report_failure(&member.upstream, kind, &"failed");
        }
        pool.members.iter().filter(|member| !member.upstream.is_up()).count()
    };
    assert_eq!(
        [1, 2, 5].map(|size| ejected(size, "", FailureReason::ConnectionRefused)),
        [1, 1, 2]
    );
    assert_eq!(
        [1, 2, 5].map(|size| ejected(size, "health.check = 'none'", FailureReason::ErrorStatus)),
        [0, 1, 2]
    );
    assert_eq!(ejected(5, "health.check = 'none'", FailureReason::ConnectionRefused), 5);
    assert_eq!(
        [0, 80].map(|share| ejected(
            5,
            &format!("passive.max_ejected = {share}"),
            FailureReason::InvalidResponse
        )),
        [0, 4]
    );
}

#[test]
fn only_upstreams_that_could_take_work_count_towards_the_cap_on_ejections() {
    let pool = pool(&["", "", "", "drain = true"], "passive.failures = 1", None);
    check(&pool, 3, down());
    for port in [1, 2] {
        pool.report_failure(upstream(&pool, port), FailureReason::InvalidResponse, &"failed");
    }
    assert_eq!(four_picks(&pool), [2; 4]);
}

#[test]
fn when_all_upstreams_are_down_one_that_passes_its_checks_is_tried_first() {
    let pool = pool(&["", ""], "passive.failures = 1", None);
    check(&pool, 1, down());
    pool.report_failure(upstream(&pool, 2), FailureReason::ConnectionRefused, &"refused");
    assert_eq!((upstream(&pool, 2).is_up(), four_picks(&pool)), (false, [2; 4]));
    check(&pool, 2, down());
    assert_eq!(shares(&pool, 4), [2, 2]);
}

#[test]
fn a_reload_that_leaves_a_pool_as_it_is_keeps_its_healthy_set() {
    let before = pool(&["", ""], "", None);
    pick(&before, 0);
    let is_kept = |upstreams| pool(upstreams, "", Some(&before)).healthy_set.load().is_some();
    assert_eq!(
        [&["", ""], &["", "weight = 2"], &["", "backup = true"]].map(|all| is_kept(all)),
        [true, false, false]
    );
}

#[test]
fn five_thousand_upstreams_stay_evenly_loaded_though_only_a_few_are_looked_at() {
    for (method, most) in [("least-conn", 6), ("random-two", 10)] {
        let pool = weighted(&vec![1; 5000], &format!("balance = '{method}'"));
        let _work = occupy(&pool, 20_000);
        // Chance alone would give some upstream 13 or more.
        assert!(loads(&pool).into_iter().max().unwrap() <= most, "{method}");
    }
}

/// Whether `count` is within seven standard deviations of its share of `total`. Chance alone does
/// not exceed that.
fn is_near(count: u32, weight: u32, weights: &[u32], total: u32) -> bool {
    let expected = f64::from(total) * f64::from(weight) / f64::from(weights.iter().sum::<u32>());
    (f64::from(count) - expected).abs() <= 7.0 * expected.sqrt() + 2.0
}

fn weights() -> impl Strategy<Value = Vec<u32>> {
    prop_oneof![prop::collection::vec(1..10_u32, 2..8), prop::collection::vec(1..4_u32, 33..40)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 12, ..ProptestConfig::default() })]

    #[test]
    fn by_every_method_shares_follow_weights_in_an_idle_pool(weights in weights()) {
        for method in METHODS {
            let shares = shares(&weighted(&weights, method), 6000);
            prop_assert!(shares.iter().zip(&weights).all(|(&share, &weight)| is_near(share, weight, &weights, 6000)), "{method}: {shares:?}");
        }
    }

    #[test]
    fn by_every_method_loads_follow_weights_in_a_busy_pool(weights in weights()) {
        for method in METHODS {
            let pool = weighted(&weights, method);
            let _work = occupy(&pool, 6000);
            let loads = loads(&pool);
            prop_assert!(loads.iter().zip(&weights).all(|(&load, &weight)| is_near(load, weight, &weights, 6000)), "{method}: {loads:?}");
        }
    }

    #[test]
    fn least_conn_makes_up_for_any_head_start(weights in prop::collection::vec(1..10_u32, 2..8), ahead in 0..40_usize) {
        let pool = weighted(&weights, "balance = 'least-conn'");
        let early: Vec<_> = (0..ahead).filter_map(|_| pool.count_active(address(1))).collect();
        let _work = occupy(&pool, 40 * weights.iter().sum::<u32>() - u32::try_from(early.len()).unwrap());
        prop_assert_eq!(loads(&pool), weights.iter().map(|weight| 40 * weight).collect::<Vec<_>>());
    }

    #[test]
    fn a_hash_moves_only_the_keys_of_a_removed_upstream_whatever_the_order(weights in weights(), gone in 1..3_u16) {
        for method in ["balance = 'client-ip'", "hash_on = 'client'"] {
            let before = weighted(&weights, method);
            let mut rest: Vec<_> = (1..).zip(&weights).filter(|&(port, _)| port != gone).map(|(port, weight)| (port, format!("weight = {weight}"))).collect();
            rest.reverse();
            let after = pool_of(rest, method, None);
            let moved: Vec<_> = (0..3000).filter(|&client| pick(&before, client) != pick(&after, client)).collect();
            prop_assert!(moved.iter().all(|&client| pick(&before, client) == gone));
            prop_assert!(is_near(u32::try_from(moved.len()).unwrap(), weights[usize::from(gone - 1)], &weights, 3000));
        }
    }
}
