//! The handlers, each of which produces a response or an internal redirect.

mod cache;
mod cgi_request;
mod conditional;
pub mod dns;
pub mod error_page;
pub mod explain;
mod fetch;
mod file_error;
pub mod files;
mod listing;
pub mod php;
pub mod proxy;
mod proxy_request;
pub mod proxy_rewrite;
pub mod ranges;
pub mod respond;
pub mod slices;
