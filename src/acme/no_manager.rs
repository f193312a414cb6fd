//! Stands in for `manager.rs` in a build without the feature `acme`. Validation refuses every
//! config that would need the real one.

#![expect(clippy::unused_self, clippy::unnecessary_wraps, reason = "the real methods need them")]

use super::View;
use crate::{
    config::{Config, Problem},
    loader::LoadedConfig,
    upstream::Resolver,
};

#[derive(Default)]
pub struct Manager {}

impl Manager {
    pub fn prepare(_: &Config) -> Result<(), Problem> {
        Ok(())
    }

    pub fn configure(&mut self, _: &LoadedConfig, _: &Resolver) {}

    pub fn start(&mut self) {}

    pub fn start_added(&mut self) {}

    pub fn view(&self) -> View {
        View::default()
    }
}
