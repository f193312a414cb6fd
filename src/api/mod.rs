//! The library's public face. What is here has to keep working, so it shows none of the types behind it.

mod builder;
mod config;
mod error;
mod server;
mod value;

pub use builder::{ConfigBuilder, Listener, Pool, Route};
pub use config::Config;
pub use error::{Error, ErrorKind};
pub use server::{Server, ServerBuilder};
pub use value::Value;
