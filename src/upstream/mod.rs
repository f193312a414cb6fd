//! Upstream pools: load balancing, health state, failover and name resolution.
//!
//! A [`Pool`] is immutable. A new *generation* of it is built whenever its config changes or one of
//! its host names resolves to new addresses. Each [`Member`] of a generation points at an
//! [`Upstream`], which holds the health state and the counters. An upstream survives reloads for as
//! long as the pool's name and its own address stay the same.
//!
//! To follow one request, start at [`Failover`]. It calls `Pool::pick` in `pick/`, which asks the
//! `HealthySet`, which applies one of the methods in `balance/`.

mod balance;
mod clock;
mod counters;
mod dialler;
mod discovery;
mod down_signal;
mod drain;
mod dynamic;
mod failover;
mod first_check;
mod health;
mod healthy_set;
mod history;
mod member;
mod passive;
mod pick;
mod pool;
mod pool_state;
mod retry_budget;
mod saved;
mod schedule;
mod state;
mod sticky;
mod url_dialler;

pub use balance::rendezvous::HashKey;
pub use clock::{ClockConsensus, ClockSample, ClockState};
pub use counters::UpstreamCounters;
pub use dialler::Dialler;
#[cfg(feature = "unstable")]
pub use discovery::parse_hosts;
pub use discovery::{OnDemandResolver, Resolver, WatchedName};
pub use down_signal::DownWatch;
pub use drain::UpstreamSelector;
pub use dynamic::BadAddress;
pub use failover::{Failover, Pick, Unreachable};
pub use health::{CheckResult, FailureKind, Thresholds};
pub use history::{Change, NewState};
pub use member::{ActiveGuard, Member};
pub use pick::Fallback;
pub use pool::{Pool, PoolContext, PoolId};
pub use saved::SavedPool;
pub use schedule::Schedule;
pub use state::{DrainSource, Upstream};
pub use sticky::SessionTables;
pub use url_dialler::UrlDialler;
