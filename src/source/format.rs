//! Which language a config is written in.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Format {
    Toml,
    Nginx,
}

impl Format {
    /// By a line that only one of them has, and else by the name. It has to work for a broken file too.
    pub(super) fn guess(path: &Path, bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let telling = text.split(['\n', '\r', '\u{feff}']).find_map(|line| {
            let line = line.trim_start();
            let (word, rest) =
                line.split_at(line.find([' ', '\t', '{', '=']).unwrap_or(line.len()));
            match (word, rest.trim_start().chars().next()) {
                ("listener", Some('=')) => Some(Self::Toml),
                ("http" | "stream" | "events" | "server", Some('{')) => Some(Self::Nginx),
                _ => line.starts_with("[[").then_some(Self::Toml),
            }
        });
        let is_conf =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("conf"));
        telling.unwrap_or(if is_conf { Self::Nginx } else { Self::Toml })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_content_outranks_the_name() {
        for (name, text, format) in [
            ("lb.conf", "workers = 1\n[[listener]]\nbroken", Format::Toml),
            ("lb.conf", "listener = [{ protocol = 'tcp' }]", Format::Toml),
            ("default", "# server\n\tserver{", Format::Nginx),
            ("NGINX.CONF", "include a;", Format::Nginx),
            ("lb", "server = { a = 1 }", Format::Toml),
        ] {
            assert_eq!(Format::guess(Path::new(name), text.as_bytes()), format, "{text}");
        }
    }
}
