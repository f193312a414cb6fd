//! What the caller gives the translator: the config's text, nginx's command-line options, and
//! access to other files.

use std::path::{Path, PathBuf};

use crate::config::ErrorLog;

/// The settings that nginx takes from its command line.
#[derive(Clone, Default)]
pub struct Options {
    /// `-p`: the directory in which relative roots and logs start. The default is the config's
    /// directory.
    pub prefix: Option<PathBuf>,
    /// `-g`: directives that are read before those of the config.
    pub globals: Option<String>,
    /// A glob pattern of files that are included as a `stream` block, if the config has no such
    /// block.
    pub stream_files: Option<String>,
    /// The error log for a config that names none. Its format is also that of the logs which the
    /// config does name. If this is `None`, `error_log` directives are not followed.
    pub error_log: Option<ErrorLog>,
}

/// The file system, as far as `include` needs it.
pub trait FileSystem {
    /// Returns the file's content, or the reason why it cannot be read.
    fn read(&mut self, path: &Path) -> Result<Vec<u8>, String>;

    fn exists(&mut self, path: &Path) -> bool;

    /// Returns the files that `pattern` matches, in the order in which they are included.
    fn glob(&mut self, pattern: &Path) -> Vec<PathBuf>;
}

/// The config, or a file that it includes.
pub struct SourceFile {
    /// The name that messages use for the file.
    pub name: String,
    pub content: String,
}

impl SourceFile {
    /// Converts a file's bytes to text.
    ///
    /// Invalid UTF-8 becomes U+FFFD, which the lexer rejects only outside comments. So a comment
    /// may be in any encoding, as in nginx.
    pub fn decode(bytes: &[u8]) -> Result<String, String> {
        if bytes.contains(&0) {
            return Err("the file is UTF-16, or is not text; save it as UTF-8".to_owned());
        }
        let text = String::from_utf8_lossy(bytes);
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        // If lines ended in a bare CR, the first comment would run to the end of the file.
        Ok(if text.contains('\n') { text.to_owned() } else { text.replace('\r', "\n") })
    }
}
