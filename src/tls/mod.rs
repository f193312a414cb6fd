//! TLS termination for clients and TLS to upstreams, on rustls with AWS-LC.
//!
//! [`Credentials`] reads and checks every certificate and key when a config is loaded, so a
//! handshake reads a file only if its path has variables. It holds a [`Terminator`] for each TLS
//! listener, and a [`Connector`] for each distinct set of upstream TLS settings.

mod certificates;
mod client;
mod client_auth;
pub mod constraints;
mod context;
mod credentials;
mod dynamic;
mod files;
mod handshake;
mod identity;
mod managed;
pub mod pem;
mod provider;
#[cfg(feature = "http3")]
mod quic;
mod resumption;
mod rsa_pss;
mod server;
mod signature;
mod ticket_keys;
mod trust;
mod verify;

pub use client::Connector;
pub use client_auth::ClientRefusal;
pub use credentials::Credentials;
#[cfg(feature = "acme")]
pub use credentials::IssuerCredentials;
pub use dynamic::CertificatePaths;
pub use identity::Identity;
pub use managed::{CertificateRequest, ManagedCertificate};
#[cfg(feature = "http3")]
pub use quic::{AnnouncedLimits, QuicAcceptor};
pub use server::{CertificateSupplier, Terminator};
pub use ticket_keys::TicketKeys;
