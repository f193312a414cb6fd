//! Text in, a [`Bundle`] out: a config with all that its files hold. And word of when any of those has changed.

mod passwords;
mod read;
mod token;
#[cfg(feature = "cli")]
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

pub use passwords::Passwords;
use sha2::{Digest, Sha256};
pub use token::Token;
#[cfg(feature = "cli")]
pub use watch::Watcher;

use crate::{
    config::{self, Admin, Config, FilePath, KeyPath, Ports, Problem, Report},
    net::tls::Credentials,
};

/// A config's text at one moment.
pub struct Source {
    /// For messages, and for the directory that relative paths start from.
    path: PathBuf,
    text: String,
    /// Of the bytes as they are on disk, in hex.
    sha256: String,
}

/// All that a server needs of a valid config.
#[derive(Clone, Default)]
pub struct Bundle {
    pub config: Config,
    pub credentials: Credentials,
    pub token: Option<Token>,
    pub passwords: HashMap<FilePath, Arc<Passwords>>,
    /// Names the config on the admin listener.
    pub sha256: Option<String>,
}

/// What came of a config and the files that it names.
pub struct Loaded {
    pub outcome: Result<Bundle, Report>,
    /// The named files that were read or found missing. A change to any of them is a change of config.
    pub files: Vec<PathBuf>,
    /// Of the content of all the files.
    pub digest: [u8; 32],
}

impl Source {
    /// Blocks while it reads.
    pub fn read(path: &Path) -> Result<Self, Report> {
        let bytes = read::bytes(path)
            .map_err(|error| Report::whole_file(&path.display().to_string(), error))?;
        Self::new(path, bytes)
    }

    pub fn new(path: &Path, bytes: Vec<u8>) -> Result<Self, Report> {
        let sha256 = hex::encode(Sha256::digest(&bytes));
        Ok(Self {
            text: read::text(&path.display().to_string(), bytes)?,
            path: path.to_owned(),
            sha256,
        })
    }

    /// Where a balancer with this config is asked. That must be known just when the file is broken.
    pub fn admin(&self) -> Result<Option<Admin>, Report> {
        match config::toml::admin(&self.text, &|name| std::env::var_os(name)) {
            None => Ok(self.parse(Ports::Fixed)?.admin),
            admin => Ok(admin),
        }
    }

    /// The config alone, with no look at the files that it names.
    fn parse(&self, ports: Ports) -> Result<Config, Report> {
        let file = self.path.display().to_string();
        config::toml::parse(&file, &self.text, ports, &|name| std::env::var_os(name))
            .map_err(|report| self.discreet(report))
    }

    /// A variable may hold a secret, and the admin listener shows reports to anyone.
    fn discreet(&self, report: Report) -> Report {
        let names = self.text.split("${").skip(1).filter_map(|rest| rest.split([':', '}']).next());
        let names: BTreeSet<_> = names.collect();
        names.into_iter().fold(report, |report, name| match std::env::var(name) {
            Ok(value) if value.len() >= SHORTEST_SECRET => {
                report.replace(&value, &format!("${{{name}}}"))
            }
            _ => report,
        })
    }

    /// Blocks while it reads the files that the config names.
    pub fn load(&self, ports: Ports) -> Loaded {
        let mut named = Named {
            directory: self.path.parent().unwrap_or(Path::new("")),
            contents: BTreeMap::new(),
        };
        let outcome = self.parse(ports).and_then(|config| {
            let bundle = named.bundle(config).map_err(|problems| self.report(problems))?;
            Ok(Bundle { sha256: Some(self.sha256.clone()), ..bundle })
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
        self.discreet(config::toml::report(&self.path.display().to_string(), &self.text, problems))
    }
}

/// The files that a config names. Each is read once.
struct Named<'a> {
    directory: &'a Path,
    contents: BTreeMap<PathBuf, Result<Arc<[u8]>, String>>,
}

impl Named<'_> {
    fn bundle(&mut self, mut config: Config) -> Result<Bundle, Vec<Problem>> {
        config.anchor_paths(
            &std::path::absolute(self.directory.join(".")).unwrap_or(self.directory.to_owned()),
        );
        // The resolver reads its own files as it goes, and takes one that is missing for empty.
        let files =
            [("resolv_conf", &config.resolver.resolv_conf), ("hosts", &config.resolver.hosts)];
        let unreadable = files.into_iter().filter_map(|(key, file)| {
            let (file, error) =
                file.as_ref().and_then(|file| Some((file, read::bytes(file.as_path()).err()?)))?;
            Some(KeyPath::of("resolver").key(key).problem(format!("{file}: {error}")))
        });
        let mut problems: Vec<_> = unreadable.collect();

        let token =
            config.admin.as_ref().and_then(|admin| admin.token_file.as_ref()).and_then(|file| {
                // It is an easy slip to write the token itself here, so no message repeats the path.
                let token = self
                    .read_unnamed(file)
                    .map_err(|error| format!("`token_file`: {error}"))
                    .and_then(|bytes| {
                        Token::from_file(&bytes).map_err(|error| format!("`token_file` {error}"))
                    });
                token
                    .map_err(|error| {
                        problems.push(KeyPath::of("admin").key("token_file").problem(error))
                    })
                    .ok()
            });
        let passwords = self.passwords(&config, &mut problems);
        match Credentials::load(&config, &mut |file| self.read(file)) {
            Ok(credentials) if problems.is_empty() => {
                return Ok(Bundle { config, credentials, token, passwords, sha256: None });
            }
            loaded => problems.extend(loaded.err().into_iter().flatten()),
        }
        Err(problems)
    }

    fn passwords(
        &mut self,
        config: &Config,
        problems: &mut Vec<Problem>,
    ) -> HashMap<FilePath, Arc<Passwords>> {
        let mut all = HashMap::new();
        for block in config.blocks() {
            let Some(auth) = config::on(block.rules.basic_auth.as_ref())
                .filter(|auth| !all.contains_key(&auth.file))
            else {
                continue;
            };
            match self.read(&auth.file).and_then(|bytes| {
                Passwords::parse(&bytes).map_err(|error| format!("{}: {error}", auth.file))
            }) {
                Ok(passwords) => drop(all.insert(auth.file.clone(), Arc::new(passwords))),
                Err(error) => problems.push(block.path.key("basic_auth").problem(error)),
            }
        }
        all
    }

    fn read(&mut self, file: &FilePath) -> Result<Arc<[u8]>, String> {
        self.read_unnamed(file).map_err(|error| format!("{}: {error}", file.under(self.directory)))
    }

    fn read_unnamed(&mut self, file: &FilePath) -> Result<Arc<[u8]>, String> {
        let file = file.under(self.directory);
        let read = || read::bytes(file.as_path()).map(Arc::from).map_err(|error| error.to_string());
        self.contents.entry(file.as_path().to_owned()).or_insert_with(read).clone()
    }
}

/// Replacing shorter values, such as ports, would garble messages.
const SHORTEST_SECRET: usize = 8;
