//! The one model of a configuration, and the way from text to it. Nothing here does I/O.
//!
//! A [`Config`] holds what the user wrote. Defaults that depend on other settings are methods, so
//! that a config can be told apart from its defaults.

mod address;
mod listener;
mod name;
mod pool;
mod problem;
mod report;
mod root;
pub mod toml;
mod units;
mod validate;

pub use address::{HostName, ListenAddress, Networks, SocketKey, Transport, UpstreamAddress};
pub use listener::{Listener, Protocol};
pub use name::Name;
pub use pool::{Check, Health, Passive, Pool, Upstream};
pub use problem::{KeyPath, Problem};
pub use report::{Report, Style};
pub use root::{Admin, Config};
