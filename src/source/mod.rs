//! A file in, a [`Config`] out; and word of when that file has changed.

mod read;
mod watch;

use std::path::Path;

use sha2::{Digest, Sha256};
pub use watch::Watcher;

use crate::config::{self, Config, Problem, Report};

/// A file's content at one moment.
#[derive(Clone, PartialEq, Eq)]
pub struct Source {
    file: String,
    text: String,
    /// Of the bytes as they are on disk, in hex.
    pub sha256: String,
}

impl Source {
    /// Blocks while it reads.
    pub fn read(path: &Path) -> Result<Self, Report> {
        let file = path.display().to_string();
        let bytes = read::bytes(path).map_err(|error| Report::whole_file(&file, error))?;
        let sha256 = hex::encode(Sha256::digest(&bytes));
        Ok(Self { text: read::text(&file, bytes)?, file, sha256 })
    }

    pub fn parse(&self) -> Result<Config, Report> {
        config::toml::parse(&self.file, &self.text, &|name| std::env::var_os(name))
    }

    /// Places a problem that only showed when the config was put to use.
    pub fn report(&self, problem: Problem) -> Report {
        config::toml::report(&self.file, &self.text, problem)
    }
}
