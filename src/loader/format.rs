//! Tells which format a config file is in.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Format {
    Toml,
    Nginx,
    /// Resources in YAML or JSON.
    #[cfg_attr(feature = "cli", value(alias = "yaml", alias = "json"))]
    Nginxlb,
}

impl Format {
    /// Guesses the format from a line that only one format can have, or else from the extension.
    /// Nothing is parsed, because a broken file has to get the errors of the right parser.
    pub(super) fn guess(path: &Path, bytes: &[u8]) -> Self {
        let has_extension = |extensions: &[&str]| {
            path.extension().is_some_and(|actual| {
                extensions.iter().any(|extension| actual.eq_ignore_ascii_case(extension))
            })
        };
        let text = String::from_utf8_lossy(bytes);
        // Manifests are detected first, since a ConfigMap among them may hold a config of any
        // format.
        if (has_extension(&["yaml", "yml", "json"]) && !text.contains("[[listener"))
            || text.trim_start_matches('\u{feff}').trim_start().starts_with('{')
            || text.lines().any(|line| line.starts_with("apiVersion:"))
        {
            return Self::Nginxlb;
        }
        let by_extension = if has_extension(&["conf"]) { Self::Nginx } else { Self::Toml };
        text.split(['\n', '\r', '\u{feff}']).find_map(Self::of_line).unwrap_or(by_extension)
    }

    /// Returns the only format that `line` can be in, or `None` if the line does not tell.
    fn of_line(line: &str) -> Option<Self> {
        let line = line.trim_start();
        if line.starts_with("[[") {
            return Some(Self::Toml);
        }
        let (word, rest) = line.split_at(line.find([' ', '\t', '{', '='])?);
        match (word, rest.trim_start().chars().next()?) {
            ("listener", '=') => Some(Self::Toml),
            ("http" | "stream" | "events" | "server", '{') => Some(Self::Nginx),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_content_takes_precedence_over_the_extension() {
        for (name, text, format) in [
            ("lb.conf", "workers = 1\n[[listener]]\nbroken", Format::Toml),
            ("lb.conf", "listener = [{ protocol = 'tcp' }]", Format::Toml),
            ("default", "# server\n\tserver{", Format::Nginx),
            ("NGINX.CONF", "include a;", Format::Nginx),
            ("lb.YML", "broken", Format::Nginxlb),
            ("-", "apiVersion: v1\ndata:\n  a: |\n    http {", Format::Nginxlb),
            ("lb.json", r#"{"config": "[[listener.route]]"}"#, Format::Nginxlb),
            ("lb", "server = { a = 1 }", Format::Toml),
        ] {
            assert_eq!(Format::guess(Path::new(name), text.as_bytes()), format, "{text}");
        }
    }
}
