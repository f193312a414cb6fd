//! The library's public types. They have to stay compatible from release to release, so they wrap
//! the internal types and expose none of them.

mod builder;
mod certificate;
mod config;
mod control;
mod error;
mod server;
mod value;

pub use builder::{ConfigBuilder, Listener, Pool, Route};
pub use certificate::Certificate;
pub use config::Config;
pub use error::{Error, ErrorKind};
pub use server::{Server, ServerBuilder};
pub use value::Value;
