//! One look at a name: through the hosts file and the search domains, and from SRV records to addresses.
//!
//! hickory can search too, but it goes on to the next domain after a timeout, and so may take a lost
//! packet for a name that is gone, or find another namespace's service of the same name.

use std::{
    net::IpAddr,
    pin::{Pin, pin},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use hickory_resolver::{
    TokioResolver,
    lookup::Lookup,
    net::{DnsError, NetError},
    proto::rr::{Name, RData, RecordType, rdata::SRV},
};

use super::{LONGEST_TTL, RETRY, Wanted, system::Setup};
use crate::config::HostName;

/// One address of a name. Without SRV, the port is zero.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub priority: u16,
    pub ip: IpAddr,
    pub port: u16,
    pub weight: u16,
    pub host: HostName,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Miss {
    #[error("there is no such name, or it has no address")]
    Gone,
    #[error("{0}")]
    Unknown(String),
}

impl Miss {
    /// Whether a server has said so. Silence and errors say nothing of a name.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Gone)
    }
}

/// Records, and the time until which they hold.
type Outcome = Result<(Vec<Record>, Instant), Miss>;

/// The full name under which a name was last found.
#[derive(Default)]
pub struct Home(Option<String>);

/// Where a part of the answer cannot be had, that part of the `old` one stays.
pub async fn find(setup: &Setup, wanted: &Wanted, home: &mut Home, old: &[Record]) -> Outcome {
    let (mut records, until) = match wanted {
        Wanted::Host(name) => host(setup, name, &setup.candidates(name), home, old).await?,
        Wanted::Srv(name) => service(setup, name, home, old).await?,
    };
    trim(&mut records);
    Ok((records, until))
}

/// Sorted, so that a server which rotates its answer causes no change.
fn trim(records: &mut Vec<Record>) {
    records.sort_unstable();
    records.dedup();
    records.truncate(MAX_RECORDS);
}

async fn service(setup: &Setup, name: &HostName, home: &mut Home, old: &[Record]) -> Outcome {
    let ask = async |name: &str| ask(setup, name, RecordType::SRV).await;
    let answer = search(&setup.candidates(name), home, ask).await?;
    let targets = answer.answers().iter().filter_map(|record| match &record.data {
        RData::SRV(srv) => Some(target(setup, srv, &answer, old)),
        _ => None,
    });
    let mut targets = stream::iter(targets).buffer_unordered(CONCURRENT_TARGETS);
    let (mut records, mut until, mut miss) = (Vec::new(), answer.valid_until(), Miss::Gone);
    while let Some((found, outcome)) = targets.next().await {
        records.extend(found);
        // Every port of an answer may lead to all of its addresses.
        if records.len() > 2 * MAX_RECORDS {
            trim(&mut records);
        }
        until = until.min(outcome.unwrap_or_else(|why| {
            miss = why;
            Instant::now() + RETRY
        }));
    }
    if records.is_empty() { Err(miss) } else { Ok((records, until)) }
}

/// The addresses of one SRV record, and either how long they hold or why they are not fresh.
async fn target(
    setup: &Setup,
    srv: &SRV,
    answer: &Lookup,
    old: &[Record],
) -> (Vec<Record>, Result<Instant, Miss>) {
    let full = srv.target.to_ascii();
    // A target of "." says that there is no such service.
    let Some(name) = HostName::parse(full.trim_end_matches('.')).filter(|_| srv.port != 0) else {
        return (Vec::new(), Ok(answer.valid_until()));
    };
    let before: Vec<_> = old.iter().filter(|record| record.host == name).cloned().collect();
    let given =
        addresses(&name, answer.additionals().iter().filter(|extra| extra.name == srv.target));
    let found = if given.is_empty() {
        host(setup, &name, &[full], &mut Home::default(), &before).await
    } else {
        Ok((given, answer.valid_until()))
    };
    let (found, outcome) = match found {
        Ok((found, until)) => (found, Ok(until)),
        Err(Miss::Gone) => (Vec::new(), Err(Miss::Gone)),
        Err(miss) => (before, Err(miss)),
    };
    let (priority, port, weight) = (srv.priority, srv.port, srv.weight.max(1));
    (found.into_iter().map(|record| Record { priority, port, weight, ..record }).collect(), outcome)
}

async fn host(
    setup: &Setup,
    name: &HostName,
    candidates: &[String],
    home: &mut Home,
    old: &[Record],
) -> Outcome {
    if let Some(ips) = setup.in_hosts(name) {
        return Ok((
            ips.iter().map(|&ip| record(name, ip)).collect(),
            Instant::now() + LONGEST_TTL,
        ));
    }
    let answers = search(candidates, home, async |name| both_families(setup, name).await).await?;
    let (mut records, mut until) = (Vec::new(), Instant::now() + LONGEST_TTL);
    for (answer, is_ipv4) in answers.into_iter().zip([true, false]) {
        match answer {
            Ok(answer) => {
                until = until.min(answer.valid_until());
                records.extend(addresses(name, answer.answers().iter()));
            }
            Err(Silence::NoName | Silence::NoRecords) => {}
            Err(_) => {
                records.extend(old.iter().filter(|record| record.ip.is_ipv4() == is_ipv4).cloned())
            }
        }
    }
    Ok((records, until))
}

/// Why one question has no records for an answer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Silence {
    NoName,
    NoRecords,
    /// The server answered with an error, as some do for domains that are not theirs.
    Declined(String),
    Unanswered(String),
}

/// The answer for the first of `candidates` that has one. What is said of its `home` outweighs what
/// is said of the others.
async fn search<T>(
    candidates: &[String],
    home: &mut Home,
    ask: impl AsyncFn(&str) -> Result<T, Silence>,
) -> Result<T, Miss> {
    let (mut miss, mut has_left) = (Miss::Gone, false);
    for candidate in candidates {
        let is_home = home.0.as_ref() == Some(candidate);
        match ask(candidate).await {
            Ok(answer) => {
                home.0 = Some(candidate.clone());
                return Ok(answer);
            }
            Err(Silence::NoName | Silence::NoRecords) => has_left |= is_home,
            Err(Silence::Declined(cause)) if !is_home => miss = Miss::Unknown(cause),
            Err(Silence::Declined(cause) | Silence::Unanswered(cause)) => {
                miss = Miss::Unknown(cause);
                break;
            }
        }
    }
    Err(if has_left { Miss::Gone } else { miss })
}

/// IPv4 and IPv6, of which at least one has records. Some servers never answer for IPv6.
async fn both_families(setup: &Setup, name: &str) -> Result<[Result<Lookup, Silence>; 2], Silence> {
    let (mut v4, mut v6) =
        (pin!(ask(setup, name, RecordType::A)), pin!(ask(setup, name, RecordType::AAAA)));
    let rest = async |v4: &Result<Lookup, Silence>, v6: Pin<&mut _>| {
        let presumed = match v4 {
            Ok(_) => Silence::Unanswered(String::new()),
            Err(Silence::NoName) => Silence::NoName,
            Err(_) => return v6.await,
        };
        tokio::time::timeout(IPV6_WAIT, v6).await.unwrap_or(Err(presumed))
    };
    let answers = tokio::select! {
        first = &mut v4 => { let second = rest(&first, v6).await; [first, second] }
        first = &mut v6 => [v4.await, first],
    };
    match answers {
        [Err(a), Err(b)] => Err(a.max(b)),
        answers => Ok(answers),
    }
}

/// Asks one server after another, until one knows.
async fn ask(setup: &Setup, name: &str, kind: RecordType) -> Result<Lookup, Silence> {
    // A search domain can make a name too long to exist.
    let name = Name::from_ascii(name).map_err(|_| Silence::NoName)?;
    let mut worst = Silence::NoName;
    for client in &setup.clients {
        let client = client.as_ref().map_err(|cause| Silence::Unanswered(cause.clone()))?;
        match ask_one(client, name.clone(), kind).await {
            Err(silence @ (Silence::Declined(_) | Silence::Unanswered(_))) => {
                worst = worst.max(silence);
            }
            known => return known,
        }
    }
    Err(worst)
}

async fn ask_one(client: &TokioResolver, name: Name, kind: RecordType) -> Result<Lookup, Silence> {
    match client.lookup(name, kind).await {
        Ok(answer) if answer.answers().iter().any(|record| record.record_type() == kind) => {
            Ok(answer)
        }
        Ok(_) => Err(Silence::NoRecords),
        Err(error) if error.is_nx_domain() => Err(Silence::NoName),
        Err(error) if error.is_no_records_found() => Err(Silence::NoRecords),
        Err(NetError::Dns(DnsError::ResponseCode(code))) => {
            Err(Silence::Declined(format!("the name server says: {code}")))
        }
        Err(error) => Err(Silence::Unanswered(format!("no answer from the name server: {error}"))),
    }
}

fn addresses<'a>(
    host: &HostName,
    records: impl Iterator<Item = &'a hickory_resolver::proto::rr::Record>,
) -> Vec<Record> {
    records.filter_map(|found| found.data.ip_addr()).map(|ip| record(host, ip)).collect()
}

fn record(host: &HostName, ip: IpAddr) -> Record {
    Record { priority: 0, ip: ip.to_canonical(), port: 0, weight: 1, host: host.clone() }
}

/// How long IPv6 is waited for, once the answer for IPv4 has settled whether the name exists.
const IPV6_WAIT: Duration = Duration::from_millis(300);

const CONCURRENT_TARGETS: usize = 8;

/// About as many as fit into one DNS message.
const MAX_RECORDS: usize = 4096;
