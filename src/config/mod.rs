//! The one model of a configuration, and the way from text to it. Nothing here does I/O.
//!
//! A [`Config`] holds what the user wrote. Defaults that depend on other settings are methods, so
//! that a config can be told apart from its defaults.

mod address;
mod dns;
mod health;
mod listener;
mod name;
mod pool;
mod problem;
mod rate_limit;
mod report;
mod root;
mod text_or_table;
pub mod toml;
mod units;
mod validate;

pub use address::{HostName, ListenAddress, Networks, SocketKey, Transport, UpstreamAddress};
pub use dns::{DomainName, RecordType, ResponseCode};
pub use health::{Check, Health, Passive, Payload};
pub use listener::{Listener, Protocol, Spread};
pub use name::Name;
pub use pool::{Balance, Pool, ProxyProtocol, Upstream};
pub use problem::{KeyPath, Problem};
pub use rate_limit::RateLimit;
pub use report::{Report, Style};
pub use root::{Admin, Config};
pub use units::{Bounded, Size};
