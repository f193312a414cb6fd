//! The typed model of a config, its validation, and its TOML reader and printer. Nothing here does
//! I/O.
//!
//! A [`Config`] holds only what the user wrote. A default that depends on other settings is applied
//! by a method of the same name as the field, so a key that was left out can be told from one that
//! was set.
//!
//! The doc comments of the fields are the user's reference; [`schema`] describes their format.

mod access_log;
#[cfg_attr(not(feature = "acme"), allow(dead_code, reason = "the keys are parsed to be refused"))]
mod acme;
mod address;
mod balance;
mod cache;
mod client_access;
mod defaults;
mod dns;
mod dns_settings;
mod error_log;
mod fast_path;
mod file_hash;
mod file_path;
mod forms;
mod health;
mod hosts;
mod http;
mod http3;
mod interner;
mod limit;
mod listen;
mod listen_list;
mod listen_set;
mod listener;
#[cfg(feature = "controller")]
mod local_paths;
mod lookalike;
mod name;
mod networks;
mod pattern;
mod pool;
mod problem;
mod protocol;
mod rate_limit;
mod report;
mod request_id;
mod resolver;
mod retry;
mod root;
mod route;
mod rule_block;
mod rules;
pub mod schema;
mod setting;
mod site_table;
mod sticky;
mod syslog;
mod tcp_keepalive;
mod template;
mod tls;
pub mod toml;
mod tracing;
mod units;
mod upstream;
mod upstream_line;
mod validate;
mod variable;

pub use access_log::{AccessLog, LogEscape, LogFormat};
pub use acme::{AcmeCertificate, AcmeChallenge, AcmeIssuer, AcmeKeyType};
pub use address::{Endpoint, HostName, SourceAddress, UnixClient, UnixPath, UpstreamAddress};
pub use balance::{Balance, HashOn};
pub use cache::CacheZone;
pub use defaults::{Defaults, nginx_default_rules};
pub use dns::{DomainName, RecordType, ResponseCode, Zone};
pub use dns_settings::{AnswerCache, ClientSubnet, DnsTransport, FixedAnswer, ListenerName};
pub use error_log::{ErrorLog, ErrorLogFormat, Label, LogLevel};
pub use fast_path::{FastPath, InterfaceName};
pub use file_hash::file_hash;
pub use file_path::FilePath;
pub use forms::{OneOrMany, OrFalse, OrderedMap, Shorthand};
pub use health::{Check, CheckStep, Health, Passive, Payload};
pub use hosts::{HostPattern, HostTable, MAX_DNS_NAME_LENGTH, canonical_host};
pub use http::{
    DotSegments, DropOddHeaders, ForwardingHeaders, QueryValues, Status, StatusRange, Statuses,
    UpgradeName,
};
pub use http3::Http3;
pub use interner::Interner;
pub use limit::{Limit, LimitParams, LimitRef};
pub use listen::{Freebind, Listen, ListenAddress, SocketKey, Transport};
pub use listen_list::ListenList;
pub use listen_set::ListenSet;
pub use listener::{Listener, Spread};
pub use lookalike::lookalike_hint;
pub use name::Name;
pub use networks::{Network, Networks};
pub use pattern::Pattern;
pub use pool::{HttpVersion, KeepAlive, Pool, ProxyProtocol, UpstreamProtocol};
pub use problem::{KeyPath, Problem, closest_match};
pub use protocol::Protocol;
pub use rate_limit::{Rate, RateLimit};
pub use report::{FileProblem, Report, Style};
pub use request_id::RequestId;
pub use resolver::{NameServer, Resolver};
pub use retry::Retry;
pub use root::{Admin, Config, Shutdown};
pub use route::{PathMatch, Route, RoutePath, Site};
pub use rule_block::{BlockKind, RuleBlock};
pub use rules::{
    AfterStep, AllowedOrigin, Attribute, AuthRequest, BasicAuth, BodyEscape, BodyFile, BodyType,
    BufferBody, BufferResponse, CachePolicy, Caching, CasedHeaderName, Cgi, Charset, Coding,
    Compression, Condition, CookieFlags, CookieRules, Cors, ErrorFormat, ErrorPage, Expires,
    Expiry, FileKind, Files, HasReferences, HeaderMatch, HeaderRules, InternalTarget, LimitRate,
    Listing, ListingFormat, MediaType, MethodName, Mirror, PageStatus, ParamName, Php, PoolBy,
    Predicate, RealIp, RealIpSource, Redirect, Referer, Replacement, Require, Respond,
    ResponseBuffers, RuleKey, Rules, SecureLink, Ssi, StaleCase, Step, SubFilter, Symlinks,
    Templates, Ttl, UpstreamUpgrade, enabled,
};
pub use setting::{Entry, FileLine, Setting};
pub use site_table::SiteTable;
pub use sticky::{Sticky, StickyMethod};
pub use syslog::{Syslog, SyslogServer};
pub use tcp_keepalive::TcpKeepalive;
pub use template::{
    Builtin, FieldName, FieldSource, Template, TemplatePart, TlsVariable, Tlv, TraceVariable,
    UnreservedBuiltin, Variable, VariableName,
};
pub use tls::{
    AlpnName, CertKeyPair, CipherSuite, ClientAuth, ClientErrors, DynamicCert, ListenerTls,
    NamedGroup, ServerName, TlsBlock, TlsSetting, TlsVersion, UpstreamTls,
};
pub use tracing::{
    AttributeNames, CollectorHeader, CollectorUrl, OtlpProtocol, Propagation, Trace, Tracing,
};
pub use units::{Bounded, ConfigDuration, NonZeroDuration, Size};
pub use upstream::Upstream;
pub use validate::UsedBy;
pub use variable::{Case, Map, Percent, Share, UsedVariables};
