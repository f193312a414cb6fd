//! A file in, a [`Config`] and its certificates out; and word of when any of those files has changed.

mod read;
mod watch;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};
pub use watch::Watcher;

use crate::{
    config::{self, Config, FilePath, KeyPath, Problem, Report},
    net::tls::Credentials,
};

/// A config file's content at one moment.
pub struct Source {
    path: PathBuf,
    text: String,
    /// Of the bytes as they are on disk, in hex.
    pub sha256: String,
}

/// What came of a config and the files that it names.
pub struct Loaded {
    pub outcome: Result<(Config, Credentials), Report>,
    /// The named files that were read or found missing. A change to any of them is a change of config.
    pub files: Vec<PathBuf>,
    /// Of the content of all the files.
    pub digest: [u8; 32],
}

impl Source {
    /// Blocks while it reads.
    pub fn read(path: &Path) -> Result<Self, Report> {
        let file = path.display().to_string();
        let bytes = read::bytes(path).map_err(|error| Report::whole_file(&file, error))?;
        let sha256 = hex::encode(Sha256::digest(&bytes));
        Ok(Self { text: read::text(&file, bytes)?, path: path.to_owned(), sha256 })
    }

    /// Blocks while it reads the files that the config names.
    pub fn load(&self) -> Loaded {
        let mut named = Named {
            directory: self.path.parent().unwrap_or(Path::new("")),
            contents: BTreeMap::new(),
        };
        let config = config::toml::parse(&self.path.display().to_string(), &self.text, &|name| {
            std::env::var_os(name)
        });
        let outcome = config.and_then(|mut config| {
            let mut problems = named.anchor(&mut config.resolver);
            match Credentials::load(&config, &mut |file| named.read(file)) {
                Ok(credentials) if problems.is_empty() => return Ok((config, credentials)),
                loaded => problems.extend(loaded.err().into_iter().flatten()),
            }
            Err(self.report(problems))
        });
        let contents = named
            .contents
            .values()
            .map(|content| Sha256::digest(content.as_deref().unwrap_or_default()));
        let digest = contents
            .fold(Sha256::new_with_prefix(&self.sha256), Digest::chain_update)
            .finalize()
            .into();
        Loaded { outcome, digest, files: named.contents.into_keys().collect() }
    }

    /// Places problems that only showed when the config was put to use.
    pub fn report(&self, problems: Vec<Problem>) -> Report {
        config::toml::report(&self.path.display().to_string(), &self.text, problems)
    }
}

/// The files that a config names. Each is read once.
struct Named<'a> {
    directory: &'a Path,
    contents: BTreeMap<PathBuf, Result<Arc<[u8]>, String>>,
}

impl Named<'_> {
    fn read(&mut self, file: &FilePath) -> Result<Arc<[u8]>, String> {
        let file = file.under(self.directory);
        let read = || {
            read::bytes(file.as_path()).map(Arc::from).map_err(|error| format!("{file}: {error}"))
        };
        self.contents.entry(file.as_path().to_owned()).or_insert_with(read).clone()
    }

    /// The resolver reads its own files as it goes, so it needs their whole paths.
    fn anchor(&self, resolver: &mut config::Resolver) -> Vec<Problem> {
        let files = [("resolv_conf", &mut resolver.resolv_conf), ("hosts", &mut resolver.hosts)];
        let problems = files.into_iter().filter_map(|(key, file)| {
            let file = file.as_mut()?;
            *file = file.under(self.directory);
            let error = read::bytes(file.as_path()).err()?;
            Some(KeyPath::of("resolver").key(key).problem(format!("{file}: {error}")))
        });
        problems.collect()
    }
}
