//! The public [`Config`], which is always valid.

use std::{fmt, path::Path, sync::Arc};

use super::{ConfigBuilder, Error, ErrorKind};
use crate::{
    config::{self, Report, Style, UsedBy},
    loader::{ConfigInput, ConfigSource, Format, LoadedConfig},
};

/// A validated config, together with the certificates, keys and password files that it names.
///
/// Those files are read once, when the config is created. To pick up a renewed certificate, create
/// the config again and pass it to [`Server::apply`](super::Server::apply).
///
/// A listener may ask for port 0, which the `evenkeel` binary does not allow.
#[derive(Clone)]
pub struct Config {
    pub(super) source: Arc<ConfigSource>,
    pub(super) loaded: LoadedConfig,
}

impl Config {
    /// Returns a builder for writing a config in code.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// Parses the text of an `evenkeel.toml`.
    ///
    /// `${NAME}` in a string is replaced by that environment variable. Relative paths start at the
    /// working directory.
    ///
    /// # Example
    ///
    /// ```
    /// let text = r#"
    ///     [[listener]]
    ///     protocol = "dns"
    ///     listen = "127.0.0.1:0"
    ///     upstreams = ["127.0.0.1:5353"]
    /// "#;
    /// assert!(evenkeel::Config::from_toml(text).is_ok());
    ///
    /// let error = evenkeel::Config::from_toml(&text.replace("upstreams", "upstream")).unwrap_err();
    /// assert!(error.to_string().contains("did you mean `upstreams`?"));
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Config`] error that lists every problem found.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        let input =
            ConfigInput { format: Some(Format::Toml), ..ConfigInput::from_path(Path::new(NAME)) };
        Self::load(input.with_contents(text.into()).map_err(|report| config_error(&report))?)
    }

    /// Reads a TOML file or an nginx.conf. The format is detected from the content and the name.
    ///
    /// Relative paths in the file start at its directory. The file is not watched for changes.
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Config`] error that lists every problem found.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(
            ConfigInput::from_path(path.as_ref()).read().map_err(|report| config_error(&report))?,
        )
    }

    /// Decodes the values that a [`ConfigBuilder`] has collected.
    pub(super) fn from_table(table: toml::Table) -> Result<Self, Error> {
        let source = config::toml::from_table(NAME, table, UsedBy::Library)
            .and_then(|config| ConfigInput::from_path(Path::new(NAME)).with_config(config));
        Self::load(source.map_err(|report| config_error(&report))?)
    }

    fn load(source: ConfigSource) -> Result<Self, Error> {
        let loaded =
            source.load(UsedBy::Library).outcome.map_err(|report| config_error(&report))?;
        Ok(Self { source: Arc::new(source), loaded })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("sha256", &self.loaded.sha256).finish_non_exhaustive()
    }
}

fn config_error(report: &Report) -> Error {
    Error::new(ErrorKind::Config, report.render(Style::Plain))
}

/// What messages call a config that is not from a file.
const NAME: &str = "config";
