//! Translates an nginx.conf into the [`Config`](crate::config::Config) that behaves like it.
//!
//! `run` serves that config, and `import` prints it. This module does no I/O of its own: it reads
//! included files through [`FileSystem`].
//!
//! `translation` runs the stages in order:
//!
//! 1. `syntax` parses the text into a tree of directives, and follows `include`.
//! 2. `directives` checks each directive against the table of known ones, and removes those that have no effect.
//! 3. `main_block`, `http` and `stream` translate the blocks. The other modules each translate one feature for them,
//!    as methods of `translator::Translator`, which collects the errors and warnings.
//!
//! `origin` records which directive each key came from, for the problems that validation finds.

mod access;
mod bandwidth;
mod diagnostic;
mod directives;
mod error_log;
mod geo;
mod geo_ranges;
mod http;
mod input;
mod limits;
mod listen;
mod location_match;
mod logs;
mod main_block;
mod maps;
mod networks;
mod origin;
mod pools;
mod regex;
mod scope;
mod server_name;
mod stream;
mod syntax;
mod template;
#[cfg(test)]
mod tests;
mod tls;
mod translation;
mod translator;
mod values;
mod variables;
mod version;

pub use diagnostic::Severity;
pub use input::{FileSystem, Options, SourceFile};
pub use main_block::ProcessSettings;
pub use translation::{Translation, translate};
pub use variables::builtin_template;
pub use version::{CONFIGURE_ARGUMENTS, FEATURE_ARGUMENTS, VERSION};
