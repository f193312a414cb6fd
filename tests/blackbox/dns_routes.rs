//! The routes of a dns listener, and its fixed answers.

use std::{fmt::Write, fs, net::Ipv4Addr};

use crate::{
    dns::{PATIENT, unchecked},
    kit::{
        dns::{
            A, AAAA, ANSWER, DnsStreamUpstream, DnsUpstream, Mood, NXDOMAIN, REFUSED, ask,
            ask_over, query,
        },
        *,
    },
};

fn code_for(client: &UdpClient, name: &str, record_type: u16) -> u8 {
    client.exchange(&query(7, name, record_type))[3] & 0xf
}

fn named_pool(name: &str, upstreams: &[std::net::SocketAddr]) -> String {
    pool(upstreams).replace("main", name) + "health.check = 'none'\n"
}

#[test]
fn the_longest_zone_wins_and_matches_whole_labels_in_any_case() {
    let [public, corp, lab] = ["public", "corp", "lab"].map(DnsUpstream::named);
    let keys = format!(
        "{PATIENT}route = [{{ zone = 'Corp.test.', pool = 'corp' }}, {{ zone = 'lab.corp.test', pool = 'lab' }}]\n{}{}",
        named_pool("corp", &[corp.address]),
        named_pool("lab", &[lab.address])
    );
    let (_balancer, client) = unchecked(&[public.address], &keys);
    let names = ["corp.test", "a.b.CORP.test", "x.lab.corp.test", "xcorp.test", "corp.test.other"];
    assert_eq!(names.map(|name| ask(&client, name)), ["corp", "corp", "lab", "public", "public"]);
}

#[test]
fn a_route_for_a_type_or_a_client_outranks_the_plain_one_for_its_zone() {
    let upstream = DnsUpstream::named("a");
    let routes = "route = [
        { zone = 'corp.test', answer = 'REFUSED' },
        { zone = 'corp.test', client = ['127.0.0.2'], pool = 'main' },
        { query_type = ['AAAA', 'ANY'], answer = 'NXDOMAIN' },
    ]";
    let (_balancer, client) = unchecked(&[upstream.address], &format!("{PATIENT}{routes}"));
    let insider = UdpClient::between(Ipv4Addr::new(127, 0, 0, 2).into(), client.target);
    assert_eq!(code_for(&client, "a.corp.test", A), REFUSED);
    assert_eq!(code_for(&client, "other.test", AAAA), NXDOMAIN);
    assert_eq!(upstream.seen().len(), 0);
    assert_eq!([ask(&insider, "a.corp.test"), ask(&client, "other.test")], ["a", "a"]);
}

#[test]
fn a_resend_stays_in_the_pool_of_its_route() {
    let [public, silent, corp] = ["public", "silent", "corp"].map(DnsUpstream::named);
    silent.set(Mood::Silent);
    let keys = format!(
        "resend_after = '20ms'\nroute = [{{ zone = 'corp.test', pool = 'corp' }}]\n{}",
        named_pool("corp", &[silent.address, corp.address])
    );
    let (_balancer, client) = unchecked(&[public.address], &keys);
    assert_eq!([(); 4].map(|()| ask(&client, "corp.test")), ["corp"; 4]);
    assert_eq!(public.seen().len(), 0);
}

#[test]
fn the_queries_of_one_connection_take_different_routes() {
    let [public, corp] = ["public", "corp"].map(DnsStreamUpstream::named);
    let keys = format!(
        "{PATIENT}route = [{{ zone = 'corp.test', pool = 'corp' }}]\n{}",
        named_pool("corp", &[corp.address])
    );
    let (_balancer, client) = unchecked(&[public.address], &keys);
    let mut stream = connect(client.target);
    assert_eq!(["corp.test", "x.test"].map(|name| ask_over(&mut stream, name)), ["corp", "public"]);
}

#[test]
fn a_fixed_address_answers_only_its_own_type_and_other_names_are_refused_without_a_pool() {
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "[[listener]]\nprotocol = 'dns'\nlisten = '{front}'\n\
         route = [{{ zone = 'ads.test', answer = '192.0.2.9', access_log = 'combined' }}]"
    ));
    let client = UdpClient::to(front);
    assert_eq!(code_for(&client, "other.test", A), REFUSED);
    assert!(client.exchange(&query(7, "ads.test", A)).ends_with(&[0, 4, 192, 0, 2, 9]));
    let empty = client.exchange(&query(7, "ads.test", AAAA));
    assert_eq!((empty[3] & 0xf, empty[ANSWER]), (0, 0));
    until("the route logs", || {
        balancer.process.stdout().contains("\"dns ads.test. AAAA\" NOERROR")
    });
    assert!(!balancer.process.stdout().contains("other.test"));
}

#[test]
fn a_list_of_100_000_zones_is_read_from_its_file_and_follows_changes() {
    let (upstream, front, launch) = (DnsUpstream::named("a"), free_address(), Launch::new());
    let file = launch.path().with_file_name("blocked.txt");
    let mut list = String::new();
    (0..100_000).for_each(|number| writeln!(list, "0.0.0.0 n{number}.test").unwrap());
    fs::write(&file, list).unwrap();
    let route = "route = [{ zones_from = 'blocked.txt', answer = 'NXDOMAIN' }]\n";
    let balancer = launch.start(&(listener("dns", front, &[upstream.address]) + route + PATIENT));
    let client = UdpClient::to(front);
    assert_eq!(code_for(&client, "www.n99999.test", A), NXDOMAIN);
    assert_eq!(ask(&client, "new.test"), "a");

    let replace = |text: &str| {
        fs::write(file.with_extension("new"), text).unwrap();
        fs::rename(file.with_extension("new"), &file).unwrap();
    };
    replace("new.test\n");
    until("the new list applies", || code_for(&client, "new.test", A) == NXDOMAIN);
    let error = balancer.rejection_of(|| replace("new.test\n*.wild.test\n"));
    assert!(error.contains("blocked.txt: line 2: expected a zone without `*`"), "{error}");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_with_their_cause() {
    for (keys, message) in [
        ("route = [{ zone = '*.a.test', pool = 'main' }]", "a zone includes every name below it"),
        ("route = [{ zone = [], pool = 'main' }]", "expected at least one zone"),
        (
            "route = [{ zone = 'a', pool = 'main' }, { zone = 'A.', answer = 5 }]",
            "an earlier route",
        ),
        ("route = [{ zone = 'a', answer = ['REFUSED', '::'] }]", "expected one response code"),
        ("route = [{ zone = 'a', answer = 'BADVERS' }]", "expected a response code"),
        ("route = [{ zone = 'a', pool = 'main', allow = ['::1'] }]", "`allow` needs protocol"),
        ("route = [{ when = '$client_ip', pool = 'main' }]", "`when` needs protocol"),
        (
            "[[listener]]\nprotocol = 'http'\nlisten = ':80'\ndns = 'http-80'",
            "no listener with protocol `dns`",
        ),
    ] {
        let launch = Launch::new();
        let config = pooled_listener("dns", 53) + keys + &pool(&[free_address()]);
        fs::write(launch.path(), config).unwrap();
        let output = Process::run(evenkeel().args(["check", "-c"]).arg(launch.path()));
        assert!(output.stderr.contains(message), "{keys}: {}", output.stderr);
    }
}
