//! Pools, and the state of upstreams that outlives any one config.
//!
//! A [`Pool`] is immutable, and is built anew when its config or a name's addresses change. It
//! points at [`Upstream`]s, which last for as long as their pool's name and their address do.

mod balance;
mod clock;
mod discovery;
mod failover;
mod health;
mod pool;
mod rotation;
mod state;

pub use clock::{Clock, Jury, Reading};
pub use discovery::Resolver;
pub use failover::{Failover, Unreachable};
pub use health::{Thresholds, Verdict};
pub use pool::{Member, Pool};
pub use state::Upstream;
