//! The state that one translation accumulates: its config, diagnostics, variables and pools.
//!
//! The modules that translate a feature add their methods to [`Translator`]. None of them stops at
//! an error. Each records it and carries on with a placeholder, so that one run reports every
//! problem.

mod output;
mod pool_registry;
mod shared_settings;
mod unique_names;
mod user_variables;

use std::{
    cell::RefCell,
    collections::BTreeSet,
    path::{Path, PathBuf},
};

pub use output::Output;
pub use pool_registry::{BackendId, PoolKey};

use self::{
    pool_registry::PoolRegistry, shared_settings::SharedSettings, user_variables::UserVariables,
};
use super::{
    diagnostic::{Diagnostic, Severity, Span, quote},
    input::{Options, SourceFile},
    syntax::Directive,
};
use crate::config::{ErrorLog, Map, VariableName, lookalike_hint};

pub struct Translator {
    /// The directory in which relative paths of certificates and password files start.
    config_directory: PathBuf,
    /// The directory in which relative paths of roots and logs start.
    prefix: PathBuf,
    /// A copy of [`Options::error_log`].
    pub default_error_log: Option<ErrorLog>,
    /// The names of the source files, indexed by [`Span::file`].
    file_names: Vec<String>,
    /// Errors and notices are sets, which drop repeats: a directive is translated again for each
    /// block that inherits it.
    errors: RefCell<BTreeSet<Diagnostic>>,
    notices: RefCell<BTreeSet<(Diagnostic, Severity)>>,
    /// The messages that [`Self::warn_once`] has already given.
    warned_once: RefCell<BTreeSet<&'static str>>,
    /// The variables that [`Self::define_variable`] has added, or is adding.
    defined_variables: RefCell<BTreeSet<VariableName>>,
    pub output: RefCell<Output>,
    pub variables: RefCell<UserVariables>,
    pub pools: RefCell<PoolRegistry>,
    pub shared_settings: SharedSettings,
}

impl Translator {
    /// Starts a translation, with the errors and warnings that the parser has found.
    pub fn new(
        config_directory: &Path,
        options: &Options,
        sources: &[SourceFile],
        errors: Vec<Diagnostic>,
        warnings: Vec<Diagnostic>,
    ) -> Self {
        let notices = warnings.into_iter().map(|warning| (warning, Severity::Warning));
        Self {
            config_directory: config_directory.to_owned(),
            prefix: options.prefix.as_deref().unwrap_or(config_directory).to_owned(),
            default_error_log: options.error_log.clone(),
            file_names: sources.iter().map(|source| source.name.clone()).collect(),
            errors: RefCell::new(errors.into_iter().collect()),
            notices: RefCell::new(notices.collect()),
            warned_once: RefCell::default(),
            output: RefCell::default(),
            defined_variables: RefCell::default(),
            variables: RefCell::default(),
            pools: RefCell::default(),
            shared_settings: SharedSettings::default(),
        }
    }

    /// Records the error `"NAME" directive PREDICATE`.
    pub fn error(&self, directive: &Directive, predicate: impl AsRef<str>) {
        self.error_in(directive, sentence(directive, predicate.as_ref()));
    }

    /// Records `message` as an error in `directive`. It adds a hint if the directive has a
    /// lookalike character.
    pub fn error_in(&self, directive: &Directive, message: impl AsRef<str>) {
        let mut words = directive.name.clone();
        // An argument with spaces is prose, in which any character may be intended.
        words.extend(directive.args.iter().map(String::as_str).filter(|arg| !arg.contains(' ')));
        self.error_at(directive.span, [message.as_ref(), lookalike_hint(&words)].concat());
    }

    pub fn error_at(&self, span: Span, message: impl Into<String>) {
        self.errors.borrow_mut().insert(Diagnostic::new(span, message));
    }

    /// Returns `value`. If it is `None`, this records the error `"NAME" directive needs NEEDED`.
    pub fn require<T>(&self, value: Option<T>, directive: &Directive, needed: &str) -> Option<T> {
        if value.is_none() {
            self.error(directive, format!("needs {needed}"));
        }
        value
    }

    /// Parses `text`, which is an argument of `directive` or a part of one. If that fails, this
    /// records an error.
    ///
    /// The error quotes `text`, so use [`Self::require`] for an argument that can hold a secret.
    pub fn parse_arg<'a, T>(
        &self,
        directive: &Directive,
        text: &'a str,
        parse: impl FnOnce(&'a str) -> Option<T>,
        expected: &str,
    ) -> Option<T> {
        let value = parse(text);
        if value.is_none() {
            self.invalid_value(directive, text, expected);
        }
        value
    }

    /// Records that `text` is not what `directive` expects. The error quotes `text`.
    pub fn invalid_value(&self, directive: &Directive, text: &str, expected: &str) {
        let name = quote(&directive.name);
        let message =
            format!("invalid value {} in {name} directive, it must be {expected}", quote(text));
        self.error_in(directive, message);
    }

    /// Records an error for a parameter such as `weight=2`. The error quotes only the part before
    /// the `=`.
    pub fn invalid_parameter(&self, directive: &Directive, parameter: &str) {
        let message = format!(
            "invalid parameter {} in {} directive: it is unknown, is not supported here, or has a bad value; \
             correct it, or check whether this line has lost its `;`",
            quote(parameter.split('=').next().unwrap_or_default()),
            quote(&directive.name),
        );
        self.error_in(directive, message);
    }

    /// Records the warning `"NAME" directive PREDICATE`, for a directive that is accepted but does
    /// not work as in nginx.
    ///
    /// The predicate states the consequence.
    pub fn warn(&self, directive: &Directive, predicate: impl AsRef<str>) {
        self.warn_at(directive.span, sentence(directive, predicate.as_ref()));
    }

    /// Like [`Self::warn`], but warns only of the first directive that `predicate` applies to.
    pub fn warn_once(&self, directive: &Directive, predicate: &'static str) {
        if self.warned_once.borrow_mut().insert(predicate) {
            self.warn(directive, predicate);
        }
    }

    pub fn warn_at(&self, span: Span, message: impl Into<String>) {
        self.notices.borrow_mut().insert((Diagnostic::new(span, message), Severity::Warning));
    }

    /// Like [`Self::warn`], but for a difference that no client, upstream or operator could notice.
    pub fn info(&self, directive: &Directive, predicate: &str) {
        let diagnostic = Diagnostic::new(directive.span, sentence(directive, predicate));
        self.notices.borrow_mut().insert((diagnostic, Severity::Info));
    }

    /// Names the line of `other` for a message about `current`: `line 12` in the same file, or else
    /// `a.conf:12`.
    pub fn describe_line(&self, other: Span, current: Span) -> String {
        if other.file == current.file {
            format!("line {}", other.line)
        } else {
            format!("{}:{}", self.file_names[other.file], other.line)
        }
    }

    /// Resolves `path` against the directory of the config.
    pub fn relative_to_config(&self, path: &str) -> String {
        self.config_directory.join(path).display().to_string()
    }

    /// Resolves `path` against nginx's prefix.
    pub fn relative_to_prefix(&self, path: &str) -> String {
        self.prefix.join(path).display().to_string()
    }

    /// Adds the variable `name`, unless it exists already. `map` may itself add other variables.
    pub fn define_variable(&self, name: &str, span: Span, map: impl FnOnce() -> Map) {
        let Some(name) = self.parse::<VariableName>(span, name) else { return };
        let is_new = self.defined_variables.borrow_mut().insert(name.clone());
        if is_new {
            let map = map();
            self.output.borrow_mut().add_variable(name, map, span);
        }
    }

    /// Returns the errors and the notices, each sorted by file and line.
    pub fn into_diagnostics(self) -> (Vec<Diagnostic>, Vec<(Diagnostic, Severity)>) {
        let errors = self.errors.into_inner().into_iter().collect();
        let notices = self.notices.into_inner().into_iter().collect();
        (errors, notices)
    }
}

/// Formats a message as nginx does for an error in a directive.
fn sentence(directive: &Directive, predicate: &str) -> String {
    format!("{} directive {predicate}", quote(&directive.name))
}
