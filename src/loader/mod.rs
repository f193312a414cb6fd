//! Reads a config and the files that it names, and watches them for changes.
//!
//! A [`ConfigInput`] says where the config is. Reading it gives a [`ConfigSource`], which holds
//! the text of a TOML file, or the [`Config`] that another format was translated to. Loading that
//! gives a [`LoadedConfig`], with the certificates, passwords and token that the config names. All
//! reads block.

mod crypt;
mod format;
mod htpasswd;
mod read;
mod referenced_files;
#[cfg(test)]
mod tests;
mod token;
mod upstream_list;
#[cfg(feature = "cli")]
mod watch;
pub mod zone_list;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use format::Format;
pub use htpasswd::Passwords;
use sha2::{Digest, Sha256};
pub use token::Token;
pub use upstream_list::{UpstreamList, UpstreamLists};
#[cfg(feature = "cli")]
pub use watch::Watcher;

use self::referenced_files::{FileContents, ReferencedFiles};
use crate::{
    config::{
        self, Admin, Config, FileLine, FilePath, FileProblem, ListenAddress, Name, NonZeroDuration,
        Pool, Problem, Protocol, Report, Setting, UsedBy, Zone, file_hash,
    },
    nginx::{self, Severity, Translation},
    tls::Credentials,
};

/// Where a config is, and what the command line adds to it.
#[derive(Clone, Default)]
pub struct ConfigInput {
    /// The config file. Relative paths in the config start at its directory.
    pub path: PathBuf,
    /// With `None`, the format is guessed from the content and the name of the file.
    pub format: Option<Format>,
    pub nginx: nginx::Options,
    /// An admin address that overrides the config's own.
    pub admin: Option<ListenAddress>,
    /// The admin address for an nginx.conf or a resource, which have no setting for one. `admin`
    /// overrides it, and a TOML file ignores it.
    pub fallback_admin: Option<ListenAddress>,
    /// The default of each pool's `keep_alive.max_age`.
    pub default_max_age: Option<NonZeroDuration>,
}

/// A config, as it was when it was read.
pub struct ConfigSource {
    input: ConfigInput,
    content: Content,
    /// The SHA-256 of the main file as it is on disk, in hex.
    sha256: String,
}

enum Content {
    Toml(String),
    /// An nginx.conf translated to a config, and the files that it includes. Those are kept even if
    /// the translation failed, so that they can be watched for a fix.
    Nginx(Result<Box<Translation>, Report>, FileContents),
    /// The config that `NginxLB` resources were rendered to, and the warnings about them.
    #[cfg_attr(
        not(feature = "controller"),
        allow(dead_code, reason = "only that feature reads resources")
    )]
    Rendered(Box<Config>, Vec<String>),
    /// A config that a program has built in code.
    Built(Box<Config>),
}

/// A valid config with the contents of the files that it names: all that a server needs.
#[derive(Clone, Default)]
pub struct LoadedConfig {
    pub config: Config,
    pub credentials: Credentials,
    pub token: Option<Token>,
    pub passwords: HashMap<FilePath, Arc<Passwords>>,
    /// The zones in each file that a `zones_from` names.
    pub zone_lists: HashMap<FilePath, Arc<[Zone]>>,
    pub upstream_lists: UpstreamLists,
    /// The SHA-256 of the main file, by which the admin listener identifies the config.
    pub sha256: Option<String>,
}

/// The result of loading a config, with what is needed to notice a later change.
pub struct LoadResult {
    pub outcome: Result<LoadedConfig, Report>,
    /// The files that the config names, whether they could be read or not. A change to any of them
    /// is a change of config, so the valid lists of upstreams are not among them.
    pub files: Vec<PathBuf>,
    /// A hash of the config and all those files. If it is unchanged, so is their content.
    pub digest: [u8; 32],
}

impl LoadedConfig {
    /// Like [`Config::all_pools`], but each pool also has the upstreams of its `upstreams_from`.
    pub fn pools(&self) -> BTreeMap<Name, (Cow<'_, Pool>, Option<Protocol>)> {
        let mut pools = self.config.all_pools();
        for (pool, _) in pools.values_mut() {
            let file = pool.upstreams_from.as_ref();
            if let Some(list) = file.and_then(|file| self.upstream_lists.get(file)) {
                pool.to_mut().upstreams.extend_from_slice(&list.upstreams);
            }
        }
        pools
    }

    /// Returns the SHA-256 of each list of upstreams, by the path that the config gives.
    pub fn upstream_list_hashes(&self) -> BTreeMap<String, String> {
        let lists = self.upstream_lists.iter();
        lists.map(|(file, list)| (file.to_string(), list.sha256.clone())).collect()
    }
}

impl ConfigInput {
    pub fn from_path(path: &Path) -> Self {
        Self { path: path.to_owned(), ..Self::default() }
    }

    /// Reads the config file. An nginx.conf is translated, which also reads its includes.
    pub fn read(&self) -> Result<ConfigSource, Report> {
        self.with_contents(self.read_bytes()?)
    }

    /// Reads the file as `NginxLB` resources, for the commands that take nothing else.
    #[cfg(feature = "controller")]
    pub fn read_resources(&self) -> Result<crate::nginxlb::ResourceFile, Report> {
        let text = read::text(&self.name(), self.read_bytes()?)?;
        crate::nginxlb::ResourceFile::parse(&self.name(), &text)
    }

    /// Does what [`read`](Self::read) would if the file held `bytes`.
    pub fn with_contents(&self, bytes: Vec<u8>) -> Result<ConfigSource, Report> {
        let name = self.name();
        let sha256 = file_hash(&bytes);
        let content = match self.format.unwrap_or_else(|| Format::guess(&self.path, &bytes)) {
            Format::Toml => Content::Toml(read::text(&name, bytes)?),
            Format::Nginxlb => render(&name, &read::text(&name, bytes)?)?,
            Format::Nginx => self.translate(&name, &bytes)?,
        };
        Ok(ConfigSource { input: self.clone(), content, sha256 })
    }

    /// Wraps a config that was built in code. Its SHA-256 is that of the TOML that it prints as.
    pub fn with_config(&self, config: Config) -> Result<ConfigSource, Report> {
        let sha256 = file_hash(self.print(&config)?);
        Ok(ConfigSource { input: self.clone(), content: Content::Built(Box::new(config)), sha256 })
    }

    /// Prints `config`, which was read from this input, as TOML.
    pub fn print(&self, config: &Config) -> Result<String, Report> {
        config::toml::print(config).map_err(|error| Report::whole_file(&self.name(), error))
    }

    fn translate(&self, name: &str, bytes: &[u8]) -> Result<Content, Report> {
        let text =
            nginx::SourceFile::decode(bytes).map_err(|error| Report::whole_file(name, error))?;
        let path =
            std::path::absolute(&self.path).map_err(|error| Report::whole_file(name, error))?;
        let mut files = ReferencedFiles {
            directory: path.parent().unwrap_or(&path),
            contents: FileContents::new(),
        };
        let translation = nginx::translate(name, &path, &text, &self.nginx, &mut files);
        Ok(Content::Nginx(translation.map(Box::new), files.contents))
    }

    fn read_bytes(&self) -> Result<Vec<u8>, Report> {
        read::bytes(&self.path).map_err(|error| Report::whole_file(&self.name(), error))
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Returns what messages call the file.
    fn name(&self) -> String {
        self.path.display().to_string()
    }
}

impl ConfigSource {
    /// Returns the translation, if the config is an nginx.conf that could be translated.
    pub fn translation(&self) -> Option<&Translation> {
        match &self.content {
            Content::Nginx(Ok(translation), _) => Some(translation),
            _ => None,
        }
    }

    /// Returns a note on each setting that is accepted, but may not do what its author expects.
    pub fn notes(&self) -> Vec<(Severity, String)> {
        if let Content::Rendered(_, warnings) = &self.content {
            return warnings.iter().map(|warning| (Severity::Warning, warning.clone())).collect();
        }
        let notes = self.translation().into_iter().flat_map(Translation::notices);
        notes.map(|note| (note.severity, note.to_string())).collect()
    }

    /// Returns the warnings for the log. Those that differ only in their line are merged into the
    /// first, with a count.
    pub fn warnings(&self) -> Vec<String> {
        let Some(translation) = self.translation() else {
            return self.notes().into_iter().map(|(_, text)| text).collect();
        };
        let mut by_message = hashlink::LinkedHashMap::new();
        for note in translation.notices().filter(|note| note.severity == Severity::Warning) {
            match by_message.get_mut(note.message) {
                Some((_, repeats)) => *repeats += 1,
                None => {
                    by_message.insert(note.message, (note, 0_usize));
                }
            }
        }
        let describe = |(_, (note, repeats))| match repeats {
            0 => format!("{note}"),
            _ => format!("{note} (and {repeats} more, which `evenkeel check` lists)"),
        };
        by_message.into_iter().map(describe).collect()
    }

    /// Returns the `[admin]` table of a TOML config, even if the rest of the file is invalid. A
    /// broken file is just when someone needs to ask the running balancer for its status.
    pub fn admin(&self) -> Result<Option<Admin>, Report> {
        let Content::Toml(text) = &self.content else { return Ok(None) };
        match config::toml::admin(text, &environment) {
            None => Ok(self.parse(UsedBy::Binary)?.admin),
            admin => Ok(admin),
        }
    }

    /// Parses and validates the config, without reading the files that it names.
    pub fn parse(&self, used_by: UsedBy) -> Result<Config, Report> {
        let mut config = match &self.content {
            Content::Toml(text) => {
                config::toml::parse(&self.input.name(), text, used_by, &environment)
                    .map_err(|report| redact_environment(report, text))?
            }
            Content::Nginx(Ok(translation), _) => {
                self.validate(translation.config.clone(), used_by)?
            }
            Content::Nginx(Err(report), _) => return Err(report.clone()),
            Content::Rendered(config, _) | Content::Built(config) => {
                self.validate(Config::clone(config), used_by)?
            }
        };
        config.default_max_age = self.input.default_max_age;
        let Some(address) = self.admin_override() else { return Ok(config) };
        let mut admin = Admin::new(address.clone());
        admin.token_file = config.admin.take().and_then(|own| own.token_file);
        config.admin = Some(admin);
        // The new address may conflict with a listener's.
        self.validate(config, used_by)
    }

    /// Parses and validates the config, and reads the files that it names.
    pub fn load(&self, used_by: UsedBy) -> LoadResult {
        let contents = match &self.content {
            Content::Nginx(_, included) => included.clone(),
            Content::Toml(_) | Content::Rendered(..) | Content::Built(_) => FileContents::new(),
        };
        let mut files = ReferencedFiles { directory: self.input.directory(), contents };
        let outcome = self.parse(used_by).and_then(|config| {
            let loaded = files.load(config).map_err(|problems| self.report(problems))?;
            Ok(LoadedConfig { sha256: Some(self.sha256.clone()), ..loaded })
        });
        let digest = self.digest(&files.contents);
        LoadResult { outcome, digest, files: files.contents.into_keys().collect() }
    }

    /// Returns the digest that [`Self::load`] would give if the config named `files`. This parses
    /// nothing, so it is a cheap way to learn that a TOML config has not changed.
    pub fn digest_with(&self, files: &[PathBuf]) -> [u8; 32] {
        let mut referenced =
            ReferencedFiles { directory: self.input.directory(), contents: FileContents::new() };
        for file in files {
            let _ = referenced.read_path(file);
        }
        self.digest(&referenced.contents)
    }

    /// Like [`Self::load`], but reads only the files that routing depends on.
    pub fn load_for_routing(&self) -> Result<LoadedConfig, Report> {
        let mut files =
            ReferencedFiles { directory: self.input.directory(), contents: FileContents::new() };
        files
            .load_for_routing(self.parse(UsedBy::Binary)?)
            .map_err(|problems| self.report(problems))
    }

    /// Returns the line at which the user wrote each setting.
    pub fn lines_of(&self, settings: &[Option<&Setting>]) -> Vec<Option<FileLine>> {
        if let Content::Toml(text) = &self.content {
            let lines = config::toml::lines_of(text, settings).into_iter();
            return lines
                .map(|line| Some(FileLine { file: self.input.name(), line: line? }))
                .collect();
        }
        settings.iter().map(|&setting| self.translation()?.line_of(setting?)).collect()
    }

    /// Points each problem at the place where the user wrote its setting.
    pub fn report(&self, problems: Vec<Problem>) -> Report {
        let name = self.input.name();
        match &self.content {
            Content::Toml(text) => {
                redact_environment(config::toml::report(&name, text, problems), text)
            }
            Content::Nginx(Ok(translation), _) => translation.report(problems),
            Content::Nginx(Err(report), _) => report.clone(),
            // The keys of the config would mean nothing to the author of a resource.
            Content::Rendered(..) => {
                Report::from_problems(problems.into_iter().map(|problem| FileProblem {
                    file: &name,
                    place: None,
                    message: problem.message,
                }))
            }
            Content::Built(_) => Report::from_key_paths(&name, problems),
        }
    }

    /// Returns `config` if it is valid.
    fn validate(&self, config: Config, used_by: UsedBy) -> Result<Config, Report> {
        let problems = config.problems(used_by);
        if problems.is_empty() { Ok(config) } else { Err(self.report(problems)) }
    }

    /// Returns the admin address from the command line that applies to this config, if any.
    fn admin_override(&self) -> Option<&ListenAddress> {
        let fallback = match self.content {
            Content::Toml(_) | Content::Built(_) => None,
            Content::Nginx(..) | Content::Rendered(..) => self.input.fallback_admin.as_ref(),
        };
        self.input.admin.as_ref().or(fallback)
    }

    /// Hashes the config with the paths and contents of `files`. Each part is hashed by itself
    /// first, so that bytes cannot move from one part to the next unnoticed.
    fn digest(&self, files: &FileContents) -> [u8; 32] {
        let mut hasher = Sha256::new_with_prefix(&self.sha256);
        for (path, content) in files {
            hasher.update(Sha256::digest(path.as_os_str().as_bytes()));
            hasher.update(Sha256::digest(content.as_deref().unwrap_or_default()));
        }
        hasher.finalize().into()
    }
}

fn environment(name: &str) -> Option<OsString> {
    std::env::var_os(name)
}

/// Puts `${NAME}` back wherever a message has the value of a variable that `text` refers to. The
/// value may be a secret, and the admin listener shows reports to anyone.
fn redact_environment(mut report: Report, text: &str) -> Report {
    let references = text.split("${").skip(1);
    let names: BTreeSet<_> = references.filter_map(|rest| rest.split([':', '}']).next()).collect();
    for name in names {
        if let Ok(value) = std::env::var(name)
            && value.len() >= MIN_SECRET_LENGTH
        {
            report = report.replace(&value, &format!("${{{name}}}"));
        }
    }
    report
}

/// Renders `NginxLB` resources to a config.
#[cfg(feature = "controller")]
fn render(file: &str, text: &str) -> Result<Content, Report> {
    let resources = crate::nginxlb::ResourceFile::parse(file, text)?;
    Ok(Content::Rendered(Box::new(resources.config()?), resources.warnings()))
}

#[cfg(not(feature = "controller"))]
fn render(file: &str, _: &str) -> Result<Content, Report> {
    Err(Report::whole_file(
        file,
        "this build of evenkeel cannot read NginxLB resources; \
         build it with the feature `controller`",
    ))
}

/// The shortest value that is redacted. Replacing shorter ones, such as ports, would garble the
/// messages that happen to contain them.
const MIN_SECRET_LENGTH: usize = 8;
