//! The server side of QUIC, on quinn-proto's state machines.
//!
//! Each worker has one [`Endpoint`] for each UDP socket. It hands a datagram straight to its
//! [`Connection`], so nothing is queued in between. A connection's task runs its timers and sends
//! its packets, and the tasks of its streams read and write on the same thread.

mod congestion;
mod connection;
mod endpoint;
mod routing;
mod stream;
mod tokens;

pub use connection::{Closed, Connection, Opened};
pub use endpoint::{Endpoint, Settings};
#[cfg(feature = "unstable")]
pub use routing::{ID_LENGTH, destination_id, encode_path, parse_forwarded};
pub use routing::{SavedRoutes, load_routes, save_routes};
pub use stream::{RecvStream, SendStream, StreamClosed};
