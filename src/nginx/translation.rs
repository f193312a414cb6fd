//! Runs the stages of a translation, and holds its result.

use std::{collections::BTreeSet, fmt, path::Path};

use super::{
    diagnostic::{Diagnostic, Severity},
    input::{FileSystem, Options, SourceFile},
    main_block::{self, ProcessSettings},
    origin::Origins,
    syntax,
    translator::{Output, Translator},
};
use crate::config::{Config, FileLine, Problem, Report, Setting, lookalike_hint};

/// An nginx.conf that has been translated.
pub struct Translation {
    /// The config, which has not been validated yet.
    pub config: Config,
    pub process: ProcessSettings,
    /// Every file that was read, starting with the config itself.
    pub sources: Vec<SourceFile>,
    notices: Vec<(Diagnostic, Severity)>,
    origins: Origins,
}

/// A message about a directive that is accepted, but has no effect or does not work quite as in
/// nginx.
pub struct Notice<'a> {
    file: &'a str,
    line: usize,
    pub message: &'a str,
    pub severity: Severity,
}

/// Translates the config `text`, or reports every error in it.
///
/// `path` is the config's absolute path, and `name` is what messages call it.
pub fn translate(
    name: &str,
    path: &Path,
    text: &str,
    options: &Options,
    files: &mut dyn FileSystem,
) -> Result<Translation, Report> {
    let config = SourceFile { name: name.to_owned(), content: text.to_owned() };
    let parsed = syntax::parse(config, path, options, files);
    let sources = parsed.sources;
    if parsed.has_syntax_error {
        return Err(to_report(parsed.errors, &sources));
    }

    let directory = path.parent().unwrap_or(Path::new("/"));
    let translator = Translator::new(directory, options, &sources, parsed.errors, parsed.warnings);
    let process = main_block::translate(&translator, parsed.root);
    let Output { config, origins } = translator.output.take();
    let (errors, notices) = translator.into_diagnostics();
    if !errors.is_empty() {
        return Err(to_report(errors, &sources));
    }

    Ok(Translation { config, process, sources, notices, origins })
}

impl Translation {
    /// Points each problem with the config at the directive that its key came from.
    pub fn report(&self, problems: Vec<Problem>) -> Report {
        let locate = |Problem { path, message }| {
            let hint = lookalike_hint(&message);
            Diagnostic::new(self.origins.span_of(&path), message + hint)
        };
        let errors: BTreeSet<_> = problems.into_iter().map(locate).collect();
        to_report(errors, &self.sources)
    }

    /// Returns the line of the directive that `setting` came from.
    pub fn line_of(&self, setting: &Setting) -> Option<FileLine> {
        let span = self.origins.span_of_setting(setting).filter(|span| span.line > 0)?;
        Some(FileLine { file: self.sources[span.file].name.clone(), line: span.line })
    }

    /// Returns the warnings and the informational notes, sorted by file and line.
    pub fn notices(&self) -> impl Iterator<Item = Notice<'_>> {
        self.notices.iter().map(|(Diagnostic { span, message }, severity)| Notice {
            file: &self.sources[span.file].name,
            line: span.line,
            message,
            severity: *severity,
        })
    }
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {}", self.file, self.line, self.message)
    }
}

fn to_report(errors: impl IntoIterator<Item = Diagnostic>, sources: &[SourceFile]) -> Report {
    Report::from_problems(errors.into_iter().map(|error| error.with_source(sources)))
}
