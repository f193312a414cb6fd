//! Tests DNS with dig, kdig, curl and dnsperf as clients, and nsd as the upstream.

use std::{fs, net::SocketAddr};

use rustix::process::Signal;

use crate::{kit::*, traffic::dig};

#[test]
fn dig_gets_edns_truncation_pipelining_and_transfers_from_two_nsd_servers() {
    let (a, b, front) = (Server::nsd("a"), Server::nsd("b"), free_address());
    let balancer =
        Balancer::start(&(listener("dns", front, &[a.address, b.address]) + "resend_after = '1m'"));
    assert_eq!(dig(front, "+short who.test TXT who.test TXT"), "\"a\"\n\"b\"\n");
    assert_eq!(dig(front, "+short +tcp +keepopen who.test TXT x.test A"), "\"a\"\n192.0.2.1\n");

    let mixed_case = dig(front, "+dnssec MiXeD.test A");
    assert!(
        mixed_case.contains("MiXeD.test.") && mixed_case.contains("flags: do;"),
        "{mixed_case}"
    );
    let big = dig(front, "+noedns big.test TXT");
    assert!(big.contains("Truncated, retrying in TCP mode") && big.contains("ANSWER: 1"), "{big}");
    assert!(dig(front, "test AXFR").contains("XFR size: 6 records"));

    let signed = dig(front, &format!("-y hmac-sha256:key:{NSD_KEY} x.test A"));
    assert!(
        signed.contains("TSIG PSEUDOSECTION")
            && signed.contains("status: NOERROR")
            && !signed.contains("verify"),
        "{signed}"
    );

    balancer
        .reload(&(listener("dns", front, &[a.address, b.address]) + "allow_zone_operations = []"));
    assert!(dig(front, "test AXFR").contains("Transfer failed"));
    assert_eq!(balancer.metric("evenkeel_upstream_up"), 2);
}

#[test]
fn dnsperf_loses_no_query_when_one_of_two_nsd_servers_is_killed_or_frozen() {
    for signal in [Signal::KILL, Signal::STOP] {
        let (a, b, front): (_, _, SocketAddr) =
            (Server::nsd("a"), Server::nsd("b"), free_address());
        let balancer = Balancer::start(&listener("dns", front, &[a.address, b.address]));
        let queries = b.directory.path().join("queries");
        fs::write(&queries, "x.test A\nwho.test TXT\n").unwrap();
        // At most 200 queries are in flight. They fit the kernel's default buffers, so a stall
        // loses none.
        let arguments =
            format!("-s {} -p {} -n 5000 -Q 2000 -c 8 -q 200 -t 10 -d", front.ip(), front.port());
        let mut load = Process::spawn(tool("dnsperf").args(arguments.split(' ')).arg(queries));

        until("the load is under way", || {
            balancer.metric("evenkeel_listener_queries_total") > 1000
        });
        a.process.signal_family(signal);
        let report = load.finish().output();
        assert_eq!(dnsperf_queries(&report), Ok(10_000), "{signal:?}");
        assert!(balancer.metric("evenkeel_listener_resends_total") > 0);
        balancer.await_state(a.address, "down");
    }
}

/// Starts a balancer in front of `upstreams`. Returns its addresses for plain DNS, for DNS over TLS
/// and for DNS over HTTPS.
fn on_every_transport(upstreams: &[SocketAddr], keys: &str) -> (Balancer, [SocketAddr; 3]) {
    let [plain, tls, https] = [(); 3].map(|()| free_address());
    let certificate = "tls = { cert = 'tls.crt', key = 'tls.key' }";
    let config = format!(
        "{}name = 'plain'\n{keys}\n{}{certificate}\n{keys}\n\
         [[listener]]\nprotocol = 'http'\nlisten = '{https}'\n{certificate}\n\
         route = [{{ path = '/dns-query', dns = 'plain' }}]\n{}",
        pooled_listener("dns", plain),
        pooled_listener("dns", tls),
        pool(upstreams)
    );
    (tls::Authority::new().launch().start(&config), [plain, tls, https])
}

#[test]
fn dig_kdig_and_curl_get_what_nsd_itself_answers_on_every_transport() {
    let nsd = Server::nsd("a");
    let (_balancer, [plain, tls, https]) = on_every_transport(&[nsd.address], "");
    let kdig = |server: SocketAddr, arguments: &str| {
        let arguments = format!("@{} -p {} +timeout=20 {arguments}", server.ip(), server.port());
        Process::run(tool("kdig").args(arguments.split(' '))).stdout
    };
    for question in ["who.test TXT", "big.test TXT", "x.test A"] {
        let expected = dig(nsd.address, &format!("+short +tcp {question}"));
        assert!(!expected.is_empty());
        for (server, transport) in [(plain, "+tcp"), (tls, "+tls"), (https, "+https")] {
            let arguments = format!("+short {transport} {question}");
            assert_eq!(dig(server, &arguments), expected, "dig {arguments}");
            assert_eq!(kdig(server, &arguments), expected, "kdig {arguments}");
        }
        assert_eq!(dig(https, &format!("+short +https-get {question}")), expected);
    }
    assert!(dig(tls, "+tls test AXFR").contains("XFR size: 6 records"));
    assert!(dig(plain, "test IXFR=1").contains("XFR size: 1 records"));

    let (query, directory) = (dns::query(0, "who.test", 16), nsd.directory.path());
    fs::write(directory.join("query"), &query).unwrap();
    let arguments =
        "-k --http2 -H Content-Type:application/dns-message --data-binary @query -o answer";
    let mut curl = tool("curl");
    curl.args(["--noproxy", "*"])
        .args(arguments.split(' '))
        .arg(format!("https://{https}/dns-query"));
    Process::run(curl.current_dir(directory));
    let expected = dns::exchange(&mut connect(nsd.address), &query);
    assert_eq!(fs::read(directory.join("answer")).unwrap(), expected);
}

#[test]
fn dig_gets_cached_answers_and_fixed_ones() {
    let nsd = Server::nsd("a");
    let keys = "answer_cache = true\nroute = [{ zone = 'ads.test', answer = ['0.0.0.0', '::'] }]";
    let (balancer, [plain, ..]) = on_every_transport(&[nsd.address], keys);
    assert_eq!(dig(plain, "+short a.ads.test A a.ads.test AAAA"), "0.0.0.0\n::\n");
    for transport in ["+notcp", "+notcp", "+tcp"] {
        assert_eq!(dig(plain, &format!("+short {transport} x.test A")), "192.0.2.1\n");
        assert!(dig(plain, &format!("{transport} x.test MX")).contains("AUTHORITY: 1"));
    }
    assert_eq!(balancer.metric("evenkeel_listener_dns_cache_lookups_total{result=\"hit\"}"), 4);
}

#[test]
fn dnsperf_over_tls_loses_no_query_when_one_of_two_nsd_servers_is_killed_or_frozen() {
    for signal in [Signal::KILL, Signal::STOP] {
        let (a, b) = (Server::nsd("a"), Server::nsd("b"));
        let (balancer, [_, tls, _]) = on_every_transport(&[a.address, b.address], "");
        let queries = b.directory.path().join("queries");
        fs::write(&queries, "x.test A\nwho.test TXT\n").unwrap();
        let arguments = format!(
            "-m dot -s {} -p {} -n 2000 -Q 1000 -c 4 -q 200 -t 10 -d",
            tls.ip(),
            tls.port()
        );
        let mut load = Process::spawn(tool("dnsperf").args(arguments.split(' ')).arg(queries));
        until("the load is under way", || balancer.metric("evenkeel_listener_queries_total") > 500);
        a.process.signal_family(signal);
        assert_eq!(dnsperf_queries(&load.finish().output()), Ok(4000), "{signal:?}");
    }
}
