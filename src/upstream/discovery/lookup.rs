//! One lookup of a name: it consults the hosts file, applies the search domains, and follows SRV
//! records to their addresses.
//!
//! hickory can apply search domains itself, but it moves on to the next domain after a timeout. It
//! could then mistake a lost packet for a name that does not exist, or find a service of the same
//! name in another Kubernetes namespace.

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

use super::{DnsTarget, MAX_TTL, RETRY_DELAY, dns_config::DnsConfig};
use crate::config::HostName;

/// One address of a name. Unless it comes from an SRV record, the port is zero.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub priority: u16,
    pub ip: IpAddr,
    pub port: u16,
    pub weight: u16,
    pub host: HostName,
}

/// Why a lookup found no address.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LookupError {
    /// A name server has said that the name does not exist or has no address.
    #[error("there is no such name, or it has no address")]
    NotFound,
    /// A timeout or a server error, which says nothing about the name.
    #[error("{0}")]
    Temporary(String),
}

impl LookupError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::NotFound)
    }
}

/// The records of a name, and the time at which they expire.
pub type LookupResult = Result<(Vec<Record>, Instant), LookupError>;

/// The fully qualified name, with its search domain, under which a name last resolved.
#[derive(Default)]
pub struct LastFqdn(Option<String>);

/// Resolves `target`. If part of the lookup fails temporarily, such as one address family or one
/// SRV target, the records in `old` are kept for that part.
pub(super) async fn resolve(
    dns: &DnsConfig,
    target: &DnsTarget,
    last_fqdn: &mut LastFqdn,
    old: &[Record],
) -> LookupResult {
    let (mut records, expires) = match target {
        DnsTarget::Host(name) => {
            resolve_host(dns, name, &dns.candidates(name), last_fqdn, old).await?
        }
        DnsTarget::Srv(name) => resolve_srv(dns, name, last_fqdn, old).await?,
    };
    normalise(&mut records);
    Ok((records, expires))
}

/// Sorts, deduplicates and caps the records. Because they are sorted, a server that rotates its
/// answers does not cause the pool to be rebuilt.
fn normalise(records: &mut Vec<Record>) {
    records.sort_unstable();
    records.dedup();
    records.truncate(MAX_RECORDS);
}

async fn resolve_srv(
    dns: &DnsConfig,
    name: &HostName,
    last_fqdn: &mut LastFqdn,
    old: &[Record],
) -> LookupResult {
    let query_srv = async |name: &str| query(dns, name, RecordType::SRV).await;
    let answer = search(&dns.candidates(name), last_fqdn, query_srv).await?;
    let targets = answer.answers().iter().filter_map(|record| match &record.data {
        RData::SRV(srv) => Some(resolve_srv_target(dns, srv, &answer, old)),
        _ => None,
    });
    let mut targets = stream::iter(targets).buffer_unordered(CONCURRENT_TARGETS);
    let mut records = Vec::new();
    let mut expires = answer.valid_until();
    let mut last_error = LookupError::NotFound;
    while let Some((target_records, result)) = targets.next().await {
        records.extend(target_records);
        // Many SRV records can name one target with many addresses, so memory is capped as we go.
        if records.len() > 2 * MAX_RECORDS {
            normalise(&mut records);
        }
        let target_expires = match result {
            Ok(target_expires) => target_expires,
            Err(error) => {
                last_error = error;
                Instant::now() + RETRY_DELAY
            }
        };
        expires = expires.min(target_expires);
    }
    if records.is_empty() { Err(last_error) } else { Ok((records, expires)) }
}

/// Returns the addresses of one SRV record, with their expiry time or with the error of their
/// lookup. After a temporary error, the addresses are the ones from `old`.
async fn resolve_srv_target(
    dns: &DnsConfig,
    srv: &SRV,
    answer: &Lookup,
    old: &[Record],
) -> (Vec<Record>, Result<Instant, LookupError>) {
    let fqdn = srv.target.to_ascii();
    let name = match HostName::parse(fqdn.trim_end_matches('.')) {
        Some(name) if srv.port != 0 => name,
        // The record is unusable. A target of "." means that there is no such service (RFC 2782).
        _ => return (Vec::new(), Ok(answer.valid_until())),
    };
    let old: Vec<_> = old.iter().filter(|record| record.host == name).cloned().collect();
    let additional = answer.additionals().iter().filter(|record| record.name == srv.target);
    let additional = address_records(&name, additional);
    let lookup = if additional.is_empty() {
        resolve_host(dns, &name, &[fqdn], &mut LastFqdn::default(), &old).await
    } else {
        Ok((additional, answer.valid_until()))
    };
    let (mut records, result) = match lookup {
        Ok((records, expires)) => (records, Ok(expires)),
        Err(LookupError::NotFound) => (Vec::new(), Err(LookupError::NotFound)),
        Err(error) => (old, Err(error)),
    };
    for record in &mut records {
        record.priority = srv.priority;
        record.port = srv.port;
        record.weight = srv.weight.max(1);
    }
    (records, result)
}

/// Returns the addresses of `name` from the hosts file, or else from the A and AAAA records of the
/// first of `candidates` that has any.
async fn resolve_host(
    dns: &DnsConfig,
    name: &HostName,
    candidates: &[String],
    last_fqdn: &mut LastFqdn,
    old: &[Record],
) -> LookupResult {
    if let Some(ips) = dns.in_hosts(name) {
        let records = ips.iter().map(|&ip| address_record(name, ip)).collect();
        return Ok((records, Instant::now() + MAX_TTL));
    }
    let query_addresses = async |name: &str| query_both_families(dns, name).await;
    let [v4, v6] = search(candidates, last_fqdn, query_addresses).await?;
    let mut records = Vec::new();
    let mut expires = Instant::now() + MAX_TTL;
    for (answer, is_ipv4) in [(v4, true), (v6, false)] {
        match answer {
            Ok(answer) => {
                expires = expires.min(answer.valid_until());
                records.extend(address_records(name, answer.answers().iter()));
            }
            Err(QueryError::NxDomain | QueryError::NoData) => {}
            Err(QueryError::ServerError(_) | QueryError::NoResponse(_)) => {
                records.extend(old.iter().filter(|record| record.ip.is_ipv4() == is_ipv4).cloned())
            }
        }
    }
    Ok((records, expires))
}

/// Why one DNS query returned no records. The variants are ordered from the most conclusive to the
/// least, and where several queries fail, the least conclusive error is the one reported.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum QueryError {
    /// The name does not exist.
    NxDomain,
    /// The name exists, but has no records of this type.
    NoData,
    /// The server answered with an error such as REFUSED, as some do for other people's domains.
    ServerError(String),
    NoResponse(String),
}

/// Returns the answer for the first of `candidates` that has one, and stores that in `last_fqdn`.
///
/// A timeout ends the search, and so does a server error for `last_fqdn`, because a later candidate
/// could be a different service. If `last_fqdn` no longer exists, the name counts as not found even
/// if other candidates had errors.
async fn search<T>(
    candidates: &[String],
    last_fqdn: &mut LastFqdn,
    query: impl AsyncFn(&str) -> Result<T, QueryError>,
) -> Result<T, LookupError> {
    let mut error = LookupError::NotFound;
    let mut last_fqdn_is_gone = false;
    for candidate in candidates {
        let is_last_fqdn = last_fqdn.0.as_ref() == Some(candidate);
        match query(candidate).await {
            Ok(answer) => {
                last_fqdn.0 = Some(candidate.clone());
                return Ok(answer);
            }
            Err(QueryError::NxDomain | QueryError::NoData) => last_fqdn_is_gone |= is_last_fqdn,
            Err(QueryError::ServerError(cause)) if !is_last_fqdn => {
                error = LookupError::Temporary(cause)
            }
            Err(QueryError::ServerError(cause) | QueryError::NoResponse(cause)) => {
                error = LookupError::Temporary(cause);
                break;
            }
        }
    }
    Err(if last_fqdn_is_gone { LookupError::NotFound } else { error })
}

/// Queries A and AAAA in parallel, and returns both results if at least one has records.
async fn query_both_families(
    dns: &DnsConfig,
    name: &str,
) -> Result<[Result<Lookup, QueryError>; 2], QueryError> {
    let mut v4 = pin!(query(dns, name, RecordType::A));
    let mut v6 = pin!(query(dns, name, RecordType::AAAA));
    // Some servers never answer AAAA queries. So once the A query has shown whether the name
    // exists, the AAAA query gets only a short time to finish.
    let finish_v6 = async |v4: &Result<Lookup, QueryError>, v6: Pin<&mut _>| {
        let error_on_timeout = match v4 {
            Ok(_) => QueryError::NoResponse(String::new()),
            Err(QueryError::NxDomain) => QueryError::NxDomain,
            Err(_) => return v6.await,
        };
        tokio::time::timeout(IPV6_WAIT, v6).await.unwrap_or(Err(error_on_timeout))
    };
    let answers = tokio::select! {
        v4_answer = &mut v4 => {
            let v6_answer = finish_v6(&v4_answer, v6).await;
            [v4_answer, v6_answer]
        }
        v6_answer = &mut v6 => [v4.await, v6_answer],
    };
    match answers {
        [Err(v4_error), Err(v6_error)] => Err(v4_error.max(v6_error)),
        answers => Ok(answers),
    }
}

/// Queries the name servers in order, until one returns records or says that there are none.
async fn query(dns: &DnsConfig, name: &str, kind: RecordType) -> Result<Lookup, QueryError> {
    // A search domain can make a name too long to exist.
    let name = Name::from_ascii(name).map_err(|_| QueryError::NxDomain)?;
    let mut worst = QueryError::NxDomain;
    for client in &dns.clients {
        let client = client.as_ref().map_err(|cause| QueryError::NoResponse(cause.clone()))?;
        match query_server(client, name.clone(), kind).await {
            Err(error @ (QueryError::ServerError(_) | QueryError::NoResponse(_))) => {
                worst = worst.max(error);
            }
            conclusive => return conclusive,
        }
    }
    Err(worst)
}

async fn query_server(
    client: &TokioResolver,
    name: Name,
    kind: RecordType,
) -> Result<Lookup, QueryError> {
    match client.lookup(name, kind).await {
        Ok(answer) if answer.answers().iter().any(|record| record.record_type() == kind) => {
            Ok(answer)
        }
        Ok(_) => Err(QueryError::NoData),
        Err(error) if error.is_nx_domain() => Err(QueryError::NxDomain),
        Err(error) if error.is_no_records_found() => Err(QueryError::NoData),
        Err(NetError::Dns(DnsError::ResponseCode(code))) => {
            Err(QueryError::ServerError(format!("the name server returned an error: {code}")))
        }
        Err(error) => {
            Err(QueryError::NoResponse(format!("no answer from the name server: {error}")))
        }
    }
}

/// Converts the A and AAAA records among `records`, and skips all others.
fn address_records<'a>(
    host: &HostName,
    records: impl Iterator<Item = &'a hickory_resolver::proto::rr::Record>,
) -> Vec<Record> {
    records.filter_map(|record| record.data.ip_addr()).map(|ip| address_record(host, ip)).collect()
}

fn address_record(host: &HostName, ip: IpAddr) -> Record {
    Record { priority: 0, ip: ip.to_canonical(), port: 0, weight: 1, host: host.clone() }
}

/// How long the AAAA answer may lag behind the A answer. Where AAAA queries are never answered,
/// every lookup is delayed by this much.
const IPV6_WAIT: Duration = Duration::from_millis(300);

/// The number of targets of one SRV name that are resolved at once. It bounds the sockets in use.
const CONCURRENT_TARGETS: usize = 8;

/// The most addresses that are kept for one name. About this many A records fit in a DNS message.
const MAX_RECORDS: usize = 4096;
