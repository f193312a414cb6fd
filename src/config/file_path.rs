//! The path of a file that a config refers to.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The path of a file, as the config gives it. It may be relative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct FilePath(PathBuf);

impl FilePath {
    /// Resolves a relative path against `directory`. An absolute path is returned unchanged.
    pub fn relative_to(&self, directory: &Path) -> Self {
        Self(directory.join(&self.0))
    }

    pub fn as_path(&self) -> &Path {
        &self.0
    }
}

impl From<PathBuf> for FilePath {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl TryFrom<String> for FilePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if text.is_empty() || text.contains(char::is_control) || text.contains("-----BEGIN") {
            return Err("expected the path of a file, not its content");
        }
        Ok(Self(text.into()))
    }
}
