//! The phases that a request passes before its handler. Each can end the request's run.

pub mod access;
pub mod acme;
pub mod admit;
mod auth_basic;
mod auth_request;
pub mod hook;
pub mod limit;
pub mod mirror;
pub mod real_ip;
pub mod request_id;
pub mod rewrite;
mod validate;
