//! The one model of a configuration, and the way from text to it. Nothing here does I/O.
//!
//! A [`Config`] holds what the user wrote. Defaults that depend on other settings are methods, so
//! that a config can be told apart from its defaults.

mod access_log;
mod address;
mod balance;
mod dns;
mod forms;
mod health;
mod http;
mod keepalive;
mod listen;
mod listener;
mod name;
mod pool;
mod problem;
mod rate_limit;
mod report;
mod resolver;
mod root;
mod route;
pub mod schema;
mod tls;
pub mod toml;
mod units;
mod validate;

pub use access_log::{AccessLog, LogFormat};
pub use address::{Endpoint, HostName, Networks, SourceAddress, UnixPath, UpstreamAddress};
pub use balance::{Balance, HashOn, Sticky};
pub use dns::{DomainName, RecordType, ResponseCode};
pub use health::{Check, Health, Passive};
pub use http::{DotSegments, ForwardingHeaders, Retry, Statuses, UpgradeName};
pub use keepalive::TcpKeepalive;
pub use listen::{Listen, ListenAddress, SocketKey, Transport};
pub use listener::{Listener, Protocol, Spread};
pub use name::Name;
pub use pool::{HttpVersion, Pool, ProxyProtocol, Upstream};
pub use problem::{KeyPath, Problem};
pub use rate_limit::RateLimit;
pub use report::{Report, Style};
pub use resolver::Resolver;
pub use root::{Admin, Config, Shutdown};
pub use route::{HostPattern, Route};
pub use tls::{
    AlpnName, ClientAuth, FilePath, ListenerTls, Pair, ServerName, TlsChoice, TlsVersion,
    UpstreamTls,
};
pub use units::{Bounded, Delay, Size};
pub use validate::Ports;
