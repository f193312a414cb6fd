//! One look at a name: through the hosts file and the search domains, and from SRV records to addresses.
//!
//! hickory can search too, but it goes on to the next domain after a timeout, and so may take a lost
//! packet for a name that is gone, or find another namespace's service of the same name.

use std::{
    net::IpAddr,
    pin::pin,
    time::{Duration, Instant},
};

use hickory_resolver::{
    lookup::Lookup,
    net::{DnsError, NetError},
    proto::rr::{Name, RData, RecordType},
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

/// Records, and the time until which they hold.
type Outcome = Result<(Vec<Record>, Instant), Miss>;

/// Where a part of the answer cannot be had, that part of the `old` one stays.
pub async fn find(setup: &Setup, wanted: &Wanted, old: &[Record]) -> Outcome {
    let (mut records, until) = match wanted {
        Wanted::Host(name) => host(setup, name, &setup.candidates(name), old).await?,
        Wanted::Srv(name) => service(setup, name, old).await?,
    };
    // Sorted, so that a server which rotates its answer causes no change.
    records.sort_unstable();
    records.dedup();
    records.truncate(MAX_RECORDS);
    Ok((records, until))
}

async fn service(setup: &Setup, name: &HostName, old: &[Record]) -> Outcome {
    let answer =
        search(&setup.candidates(name), async |name| ask(setup, name, RecordType::SRV).await)
            .await?;
    let (mut records, mut until, mut miss) = (Vec::new(), answer.valid_until(), Miss::Gone);
    for record in answer.answers() {
        let RData::SRV(srv) = &record.data else { continue };
        let full = srv.target.to_ascii();
        // A target of "." says that there is no such service.
        let Some(target) = HostName::parse(full.trim_end_matches('.')).filter(|_| srv.port != 0)
        else {
            continue;
        };
        let before: Vec<_> = old.iter().filter(|record| record.host == target).cloned().collect();
        let given = addresses(
            &target,
            answer.additionals().iter().filter(|extra| extra.name == srv.target),
        );
        let found = if given.is_empty() {
            host(setup, &target, &[full], &before).await
        } else {
            Ok((given, until))
        };
        let (found, valid) = found.unwrap_or_else(|why| {
            let kept = if matches!(why, Miss::Gone) { Vec::new() } else { before };
            miss = why;
            (kept, Instant::now() + RETRY)
        });
        until = until.min(valid);
        let (priority, port, weight) = (srv.priority, srv.port, srv.weight.max(1));
        records.extend(found.into_iter().map(|record| Record { priority, port, weight, ..record }));
    }
    if records.is_empty() { Err(miss) } else { Ok((records, until)) }
}

async fn host(setup: &Setup, name: &HostName, candidates: &[String], old: &[Record]) -> Outcome {
    if let Some(ips) = setup.in_hosts(name) {
        return Ok((
            ips.iter().map(|&ip| record(name, ip)).collect(),
            Instant::now() + LONGEST_TTL,
        ));
    }
    let answers = search(candidates, async |name| both_families(setup, name).await).await?;
    let (mut records, mut until) = (Vec::new(), Instant::now() + LONGEST_TTL);
    for (answer, is_ipv4) in answers.into_iter().zip([true, false]) {
        match answer {
            Ok(answer) => {
                until = until.min(answer.valid_until());
                records.extend(addresses(name, answer.answers().iter()));
            }
            Err(Silence::Absent) => {}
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
    Absent,
    /// The server answered with an error, as some do for domains that are not theirs.
    Declined(String),
    Unanswered(String),
}

/// The answer for the first of `candidates` that has one.
async fn search<T>(
    candidates: &[String],
    ask: impl AsyncFn(&str) -> Result<T, Silence>,
) -> Result<T, Miss> {
    let mut miss = Miss::Gone;
    for candidate in candidates {
        match ask(candidate).await {
            Ok(answer) => return Ok(answer),
            Err(Silence::Absent) => {}
            Err(Silence::Declined(cause)) => miss = Miss::Unknown(cause),
            Err(Silence::Unanswered(cause)) => return Err(Miss::Unknown(cause)),
        }
    }
    Err(miss)
}

/// IPv4 and IPv6, of which at least one has records. Some servers never answer for the other.
async fn both_families(setup: &Setup, name: &str) -> Result<[Result<Lookup, Silence>; 2], Silence> {
    let (mut v4, mut v6) =
        (pin!(ask(setup, name, RecordType::A)), pin!(ask(setup, name, RecordType::AAAA)));
    let rest = async |found: bool, other: std::pin::Pin<&mut _>| {
        let late = |_| Err(Silence::Unanswered(String::new()));
        if found {
            tokio::time::timeout(OTHER_FAMILY, other).await.unwrap_or_else(late)
        } else {
            other.await
        }
    };
    let answers = tokio::select! {
        first = &mut v4 => { let second = rest(first.is_ok(), v6).await; [first, second] }
        first = &mut v6 => [rest(first.is_ok(), v4).await, first],
    };
    match answers {
        [Err(a), Err(b)] => Err(a.max(b)),
        answers => Ok(answers),
    }
}

async fn ask(setup: &Setup, name: &str, kind: RecordType) -> Result<Lookup, Silence> {
    let client = setup.client.as_ref().map_err(|cause| Silence::Unanswered(cause.clone()))?;
    // A search domain can make a name too long to exist.
    let name = Name::from_ascii(name).map_err(|_| Silence::Absent)?;
    match client.lookup(name, kind).await {
        Ok(answer) if answer.answers().iter().any(|record| record.record_type() == kind) => {
            Ok(answer)
        }
        Ok(_) => Err(Silence::Absent),
        Err(error) if error.is_no_records_found() => Err(Silence::Absent),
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

/// How long the second family is waited for, once the first has given addresses.
const OTHER_FAMILY: Duration = Duration::from_millis(300);

/// About as many as fit into one DNS message.
const MAX_RECORDS: usize = 4096;
