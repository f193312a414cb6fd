//! Reads the files that a config names: certificates, passwords, the admin token, lists of zones
//! and of upstreams, and nginx includes.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{LoadedConfig, Passwords, Token, UpstreamList, UpstreamLists, read, zone_list};
use crate::{
    config::{self, BlockKind, Config, FilePath, KeyPath, Problem, Zone},
    nginx,
    tls::Credentials,
};

/// What each file held, or why it could not be read.
pub type FileContents = BTreeMap<PathBuf, Result<Arc<[u8]>, String>>;

/// Reads each file at most once, and records it, so that the files can be hashed and watched.
pub struct ReferencedFiles<'a> {
    /// The directory that relative paths start at.
    pub directory: &'a Path,
    pub contents: FileContents,
}

impl ReferencedFiles<'_> {
    /// Reads and checks every file that `config` names. Fails with the problems of all of them.
    pub fn load(&mut self, mut config: Config) -> Result<LoadedConfig, Vec<Problem>> {
        self.resolve_relative_paths(&mut config);

        let mut problems = unreadable_resolver_files(&config);
        let token = self.token(&config, &mut problems);
        let passwords = self.passwords(&config, &mut problems);
        let zone_lists = self.zone_lists(&config, &mut problems);
        let upstream_lists = self.upstream_lists(&config, &mut problems);
        match Credentials::load(&config, &mut |file| self.read(file)) {
            Ok(credentials) if problems.is_empty() => Ok(LoadedConfig {
                config,
                credentials,
                token,
                passwords,
                zone_lists,
                upstream_lists,
                sha256: None,
            }),
            Ok(_) => Err(problems),
            Err(tls_problems) => {
                problems.extend(tls_problems);
                Err(problems)
            }
        }
    }

    /// Reads only the lists and the passwords. A password file that cannot be read admits nobody,
    /// so that a config can be explained on a host that lacks its secrets.
    pub fn load_for_routing(&mut self, mut config: Config) -> Result<LoadedConfig, Vec<Problem>> {
        self.resolve_relative_paths(&mut config);
        let mut passwords = self.passwords(&config, &mut Vec::new());
        for auth in config
            .rule_blocks()
            .filter_map(|block| config::enabled(block.rules.basic_auth.as_ref()))
        {
            passwords.entry(auth.file.clone()).or_default();
        }
        let mut problems = Vec::new();
        let zone_lists = self.zone_lists(&config, &mut problems);
        let upstream_lists = self.upstream_lists(&config, &mut problems);
        if !problems.is_empty() {
            return Err(problems);
        }
        Ok(LoadedConfig {
            config,
            passwords,
            zone_lists,
            upstream_lists,
            ..LoadedConfig::default()
        })
    }

    fn resolve_relative_paths(&self, config: &mut Config) {
        // Joining `.` makes an empty path, which `absolute` refuses, mean the working directory.
        let absolute = std::path::absolute(self.directory.join("."));
        config.resolve_relative_paths(absolute.as_deref().unwrap_or(self.directory));
    }

    /// Reads the admin token, if the config names a file for it.
    fn token(&mut self, config: &Config, problems: &mut Vec<Problem>) -> Option<Token> {
        let file = config.admin.as_ref()?.token_file.as_ref()?;
        // It is an easy mistake to write the token itself here, so no message repeats the path.
        let message = match self.read_without_naming(file) {
            Ok(bytes) => match Token::from_file(&bytes) {
                Ok(token) => return Some(token),
                Err(error) => format!("`token_file` {error}"),
            },
            Err(error) => format!("`token_file`: {error}"),
        };
        problems.push(KeyPath::of("admin").key("token_file").problem(message));
        None
    }

    /// Reads the htpasswd file of each `basic_auth`.
    fn passwords(
        &mut self,
        config: &Config,
        problems: &mut Vec<Problem>,
    ) -> HashMap<FilePath, Arc<Passwords>> {
        let mut by_file = HashMap::new();
        for block in config.rule_blocks() {
            let Some(auth) = config::enabled(block.rules.basic_auth.as_ref()) else { continue };
            if by_file.contains_key(&auth.file) {
                continue;
            }
            match self.read_htpasswd(&auth.file) {
                Ok(passwords) => {
                    by_file.insert(auth.file.clone(), Arc::new(passwords));
                }
                Err(error) => problems.push(block.path.key("basic_auth").problem(error)),
            }
        }
        by_file
    }

    fn read_htpasswd(&mut self, file: &FilePath) -> Result<Passwords, String> {
        let bytes = self.read(file)?;
        Passwords::parse(&bytes).map_err(|error| format!("{file}: {error}"))
    }

    /// Reads the file of each `zones_from`.
    fn zone_lists(
        &mut self,
        config: &Config,
        problems: &mut Vec<Problem>,
    ) -> HashMap<FilePath, Arc<[Zone]>> {
        let mut by_file = HashMap::new();
        for block in config.rule_blocks() {
            let BlockKind::Route(config::Route { zones_from: Some(file), .. }) = block.kind else {
                continue;
            };
            if by_file.contains_key(file) {
                continue;
            }
            match self.read_zone_list(file) {
                Ok(zones) => {
                    by_file.insert(file.clone(), zones.into());
                }
                Err(error) => problems.push(block.path.key("zones_from").problem(error)),
            }
        }
        by_file
    }

    fn read_zone_list(&mut self, file: &FilePath) -> Result<Vec<Zone>, String> {
        let bytes = self.read(file)?;
        zone_list::parse(&bytes).map_err(|error| format!("{file}: {error}"))
    }

    /// Reads the file of each `upstreams_from`.
    ///
    /// A valid list is not recorded, because a change to it is no change of the config. An invalid
    /// one is, so that the config is loaded again once the list has been mended.
    fn upstream_lists(&mut self, config: &Config, problems: &mut Vec<Problem>) -> UpstreamLists {
        let mut lists = UpstreamLists::new();
        for (name, pool) in &config.pools {
            let Some(file) = &pool.upstreams_from else { continue };
            if lists.contains_key(file) {
                continue;
            }
            let path = file.relative_to(self.directory);
            match UpstreamList::read(path.as_path()) {
                Ok(list) => {
                    lists.insert(file.clone(), Arc::new(list));
                }
                Err(error) => {
                    let message = format!("{path}: {error}");
                    self.contents.insert(path.as_path().to_owned(), Ok(message.as_bytes().into()));
                    let key = KeyPath::of("pool").key(name.as_str()).key("upstreams_from");
                    problems.push(key.problem(message));
                }
            }
        }
        lists
    }

    /// Returns the file's contents, or an error that begins with its path.
    fn read(&mut self, file: &FilePath) -> Result<Arc<[u8]>, String> {
        self.read_without_naming(file)
            .map_err(|error| format!("{}: {error}", file.relative_to(self.directory)))
    }

    fn read_without_naming(&mut self, file: &FilePath) -> Result<Arc<[u8]>, String> {
        self.read_path(file.relative_to(self.directory).as_path())
    }

    pub fn read_path(&mut self, path: &Path) -> Result<Arc<[u8]>, String> {
        let read = || read::bytes(path).map(Arc::from).map_err(|error| error.to_string());
        self.contents.entry(path.to_owned()).or_insert_with(read).clone()
    }
}

impl nginx::FileSystem for ReferencedFiles<'_> {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        self.read_path(path).map(|bytes| bytes.to_vec())
    }

    fn exists(&mut self, path: &Path) -> bool {
        self.read_path(path).is_ok() || path.exists()
    }

    /// Also records the directories that are searched, so that a new match triggers a reload.
    fn glob(&mut self, pattern: &Path) -> Vec<PathBuf> {
        // The config's own directory is escaped, because it may have a `[` in its name.
        let (base, relative) = match pattern.strip_prefix(self.directory) {
            Ok(relative) => (self.directory, relative),
            Err(_) => (Path::new(""), pattern),
        };
        let pattern = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(relative);

        let before_wildcard: PathBuf = relative
            .iter()
            .take_while(|part| !part.to_string_lossy().contains(['*', '?', '[']))
            .collect();
        let mut directories = pattern.parent().map(matching_paths).unwrap_or_default();
        directories.push(base.join(before_wildcard));
        for directory in directories {
            self.contents.entry(directory).or_insert(Ok(Arc::default()));
        }
        matching_paths(&pattern)
    }
}

/// Checks the files that `[resolver]` names. The resolver reads them by itself while it runs, and
/// treats a missing one as empty, so a wrong path would otherwise go unnoticed.
fn unreadable_resolver_files(config: &Config) -> Vec<Problem> {
    let resolver = &config.resolver;
    let mut problems = Vec::new();
    for (key, file) in [("resolv_conf", &resolver.resolv_conf), ("hosts", &resolver.hosts)] {
        if let Some(file) = file
            && let Err(error) = read::bytes(file.as_path())
        {
            problems.push(KeyPath::of("resolver").key(key).problem(format!("{file}: {error}")));
        }
    }
    problems
}

/// Expands a glob pattern. As in a shell, a wildcard does not match a leading dot. An invalid
/// pattern or an unreadable directory matches nothing.
fn matching_paths(pattern: &Path) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    match glob::glob_with(&pattern.to_string_lossy(), options) {
        Ok(paths) => paths.filter_map(Result::ok).collect(),
        Err(_) => Vec::new(),
    }
}
