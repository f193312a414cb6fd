//! Formats the problems of a config for people, each with its file and line.

use std::{fmt, ops::Range};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use super::{KeyPath, Problem};

/// Everything that is wrong with one config.
///
/// `Display` gives the file, line and message of each problem, and is safe to show on the admin
/// listener. Only [`Report::render`] shows source text, which may contain secrets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    diagnostics: Vec<Diagnostic>,
    /// Whether there are, or may be, more problems than are listed.
    truncated: bool,
}

/// Whether [`Report::render`] uses terminal colours.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    Plain,
    Coloured,
}

/// A message, and the byte range of the source that it is about.
pub(super) struct SpannedMessage {
    pub span: Option<Range<usize>>,
    pub message: String,
}

/// A problem in a config that may consist of several files, such as an nginx.conf with includes.
pub struct FileProblem<'a> {
    pub file: &'a str,
    /// The file's text and the byte range at fault, or `None` for the file as a whole.
    pub place: Option<(&'a str, Range<usize>)>,
    pub message: String,
}

impl Report {
    /// Builds a report in the order of `problems`. A problem that repeats, as in a file that is
    /// included twice, is listed once.
    pub fn from_problems<'a>(mut problems: impl Iterator<Item = FileProblem<'a>>) -> Self {
        let mut diagnostics = Vec::new();
        for FileProblem { file, place, message } in
            problems.by_ref().take(MAX_MULTI_FILE_DIAGNOSTICS)
        {
            let diagnostic = Diagnostic {
                file: file.to_owned(),
                place: place.map(|(text, span)| SourceLine::find(text, &span)),
                message,
            };
            if !diagnostics.contains(&diagnostic) {
                diagnostics.push(diagnostic);
            }
        }
        Self { diagnostics, truncated: problems.next().is_some() }
    }

    /// Builds a report for a config that has no text. Each message begins with its key instead.
    pub fn from_key_paths(name: &str, problems: Vec<Problem>) -> Self {
        let messages = problems.into_iter().map(|Problem { path, message }| {
            let message =
                if path == KeyPath::default() { message } else { format!("{path}: {message}") };
            SpannedMessage { span: None, message }
        });
        Self::new(name, "", messages.collect())
    }

    /// Yields the file, the line number and the message of each problem.
    pub fn messages(&self) -> impl Iterator<Item = (&str, Option<usize>, &str)> {
        self.diagnostics.iter().map(|diagnostic| {
            let line = diagnostic.place.as_ref().map(|place| place.line);
            (diagnostic.file.as_str(), line, diagnostic.message.as_str())
        })
    }

    /// Yields each problem as nginx words it: the message, and then its file and line.
    pub fn nginx_messages(&self) -> impl Iterator<Item = String> {
        self.messages().map(|(file, line, message)| match line {
            Some(line) => format!("{message} in {file}:{line}"),
            None => format!("{message} in {file}"),
        })
    }

    /// Replaces `from` with `to` in every message.
    pub fn replace(mut self, from: &str, to: &str) -> Self {
        for diagnostic in &mut self.diagnostics {
            diagnostic.message = diagnostic.message.replace(from, to);
        }
        self
    }

    /// Returns a report with one problem that has no line, such as that the file cannot be read.
    pub fn whole_file(file: &str, cause: impl fmt::Display) -> Self {
        Self::new(file, "", vec![SpannedMessage { span: None, message: cause.to_string() }])
    }

    /// Returns a report with one problem, at the byte `offset` of `text`.
    pub fn at(file: &str, text: &str, offset: usize, cause: impl fmt::Display) -> Self {
        Self::new(
            file,
            text,
            vec![SpannedMessage { span: Some(offset..offset), message: cause.to_string() }],
        )
    }

    /// Builds a report for one file, in the order of the source.
    pub(super) fn new(file: &str, text: &str, mut messages: Vec<SpannedMessage>) -> Self {
        messages.sort_by_key(|message| message.span.as_ref().map(|span| span.start));
        let truncated = messages.len() > MAX_DIAGNOSTICS;
        let diagnostics =
            messages.into_iter().take(MAX_DIAGNOSTICS).map(|SpannedMessage { span, message }| {
                Diagnostic {
                    file: file.to_owned(),
                    place: span.map(|span| SourceLine::find(text, &span)),
                    message,
                }
            });
        Self { diagnostics: diagnostics.collect(), truncated }
    }

    /// Marks the report as possibly incomplete.
    pub(super) fn truncated(self) -> Self {
        Self { truncated: true, ..self }
    }

    /// Formats each problem above its source line, as a compiler would.
    pub fn render(&self, style: Style) -> String {
        let renderer = match style {
            Style::Plain => Renderer::plain(),
            Style::Coloured => Renderer::styled(),
        };
        let mut blocks: Vec<_> = self
            .diagnostics
            .iter()
            .map(|diagnostic| renderer.render(&[diagnostic.group()]))
            .collect();
        if self.truncated {
            blocks.push(TRUNCATED.to_owned());
        }
        blocks.join("\n\n")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.messages().map(|(file, line, message)| match line {
            Some(line) => format!("{file}:{line}: {message}"),
            None => format!("{file}: {message}"),
        });
        let mut lines: Vec<_> = lines.collect();
        if self.truncated {
            lines.push(TRUNCATED.to_owned());
        }
        f.write_str(&lines.join("\n"))
    }
}

/// One problem, with its own copy of the source line.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Diagnostic {
    file: String,
    place: Option<SourceLine>,
    message: String,
}

impl Diagnostic {
    fn group(&self) -> Group<'_> {
        let file = self.file.as_str();
        let Some(place) = &self.place else {
            return Group::with_title(
                Level::ERROR.primary_title(format!("{file}: {}", self.message)),
            );
        };
        let snippet = Snippet::source(&place.text).path(file).line_start(place.line);
        let mark = AnnotationKind::Primary.span(place.marked.clone());
        Level::ERROR.primary_title(&self.message).element(snippet.annotation(mark))
    }
}

/// One line of the source, or a window into a very long one.
#[derive(Clone, Debug, PartialEq, Eq)]
struct SourceLine {
    /// Counted from 1.
    line: usize,
    text: String,
    /// The bytes of `text` to underline.
    marked: Range<usize>,
}

impl SourceLine {
    /// Returns the line in which `span` starts. A span of several lines is cut at the end of the
    /// first.
    fn find(source: &str, span: &Range<usize>) -> Self {
        let at = source.floor_char_boundary(span.start);
        let (before, after) = source.split_at(at);
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let line_end = at + after.find(['\r', '\n']).unwrap_or(after.len());
        let start = source.floor_char_boundary(line_start.max(at.saturating_sub(CONTEXT_BYTES)));
        let end = source.floor_char_boundary(line_end.min(at + CONTEXT_BYTES));
        let marked_end = source.floor_char_boundary(span.end.clamp(at, end));
        Self {
            line: before.matches('\n').count() + 1,
            text: source[start..end].to_owned(),
            marked: (at - start)..(marked_end - start),
        }
    }
}

/// The most problems in the report for a TOML file. That is more than anyone reads, and it bounds
/// what a broken config generator can put into the log.
pub(super) const MAX_DIAGNOSTICS: usize = 100;

/// The same bound for an nginx.conf. It is higher, because someone who migrates a large config
/// wants to see every unsupported directive in one run.
const MAX_MULTI_FILE_DIAGNOSTICS: usize = 1000;

/// The bytes of a line that are kept on each side of a problem. An ordinary line is kept whole, and
/// a config that is all on one line is not copied for each problem.
const CONTEXT_BYTES: usize = 400;

const TRUNCATED: &str = "there may be more problems; fix these first";
