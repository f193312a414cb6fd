//! Checks for whole configs. They read no real file and no real environment variable.

use std::path::{Path, PathBuf};

use crate::{
    config::{self, Config, Report, Style, UsedBy},
    nginx::{self, Options, SourceFile, Translation},
};

/// Checks that a valid TOML config means the same when it is printed and with CRLF line endings,
/// and that an invalid one gets a well-formed report.
pub fn toml(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    // Short names are set and long ones are not. The value has a `$`, which templates must escape.
    let environment = |name: &str| (name.len() < 5).then(|| "$8".into());
    let read = |text: &str| config::toml::parse("lb.toml", text, UsedBy::Binary, &environment);
    let config = match read(text) {
        Ok(config) => config,
        Err(report) => return assert_well_formed(&report, text),
    };
    assert_survives_printing(&config);
    // In a multi-line string, the line endings are part of the value.
    if !["\r", "'''", "\"\"\""].iter().any(|part| text.contains(part)) {
        assert_eq!(read(&text.replace('\n', "\r\n")), Ok(config));
    }
}

/// Checks that an nginx.conf translates to a config that means the same when it is printed, or
/// else gets a well-formed report, and that it translates to the same with CRLF line endings.
///
/// The input after a form feed is the content of every included file.
pub fn nginx(bytes: &[u8]) {
    let Ok(text) = SourceFile::decode(bytes) else { return };
    let translation = match translate(&text) {
        Ok(translation) => translation,
        Err(report) => return assert_well_formed(&report, &text),
    };
    assert!(translation.notices().all(|note| !note.to_string().is_empty()));
    let problems = translation.config.problems(UsedBy::Binary);
    if problems.is_empty() {
        assert_survives_printing(&translation.config);
    } else {
        assert_well_formed(&translation.report(problems), &text);
    }
    // In quotes and after a backslash, a line ending is part of a word.
    if !text.contains(['"', '\'', '\r']) && !text.contains("\\\n") {
        assert_eq!(translate(&text.replace('\n', "\r\n")).unwrap().config, translation.config);
    }
}

/// Checks that a file of `NginxLB` resources renders to a config that means the same when it is
/// printed, or else gets a well-formed report.
///
/// The input is also tried as an entry's `config`, which must never bring in a local path.
#[cfg(feature = "controller")]
pub fn resource(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    render(text);
    let entry =
        serde_json::json!({ "protocol": "HTTP", "port": 80, "upstreams": ["a:1"], "config": text });
    let object = serde_json::json!({
        "apiVersion": "fcloudy.com/v1alpha1",
        "kind": "NginxLB",
        "metadata": { "name": "lb" },
        "spec": { "size": 1, "loadbalancers": [entry] },
    });
    if let Some(config) = render(&object.to_string()) {
        assert!(config.keys_with_local_paths().is_empty());
        assert_eq!(config.listeners.len(), 1);
    }
}

#[cfg(feature = "controller")]
fn render(text: &str) -> Option<Config> {
    let file = crate::nginxlb::ResourceFile::parse("lb.yaml", text);
    match file.and_then(|file| file.config()) {
        Ok(config) => {
            assert_survives_printing(&config);
            Some(config)
        }
        Err(report) => {
            assert_well_formed(&report, text);
            None
        }
    }
}

/// Asserts that a valid config is read back as it was printed, without a look at the environment.
fn assert_survives_printing(config: &Config) {
    let text = config::toml::print(config).unwrap();
    let environment = |name: &str| panic!("{name} is looked up by:\n{text}");
    match config::toml::parse("printed", &text, UsedBy::Binary, &environment) {
        Ok(read) => assert!(read == *config, "this is read as another config:\n{text}"),
        Err(report) => panic!("{report}\n{text}"),
    }
}

fn translate(text: &str) -> Result<Translation, Report> {
    let (main, included) = text.split_once('\x0c').unwrap_or((text, ""));
    let path = Path::new("/etc/nginx/nginx.conf");
    let mut files = SingleInclude { text: included, reads: 0 };
    nginx::translate("nginx.conf", path, main, &Options::default(), &mut files)
}

/// A file system in which every path has the same text.
struct SingleInclude<'a> {
    text: &'a str,
    reads: usize,
}

impl nginx::FileSystem for SingleInclude<'_> {
    fn read(&mut self, _: &Path) -> Result<Vec<u8>, String> {
        self.reads += 1;
        if self.reads > MAX_INCLUDES {
            return Err("there is no such file".to_owned());
        }
        Ok(self.text.into())
    }

    fn exists(&mut self, _: &Path) -> bool {
        false
    }

    fn glob(&mut self, pattern: &Path) -> Vec<PathBuf> {
        vec![pattern.to_owned()]
    }
}

/// Asserts that `report` has at least one problem, that each has a message and no line outside
/// `text`, and that it can be rendered.
fn assert_well_formed(report: &Report, text: &str) {
    let lines = text.split(['\n', '\r']).count();
    assert!(report.messages().next().is_some());
    for (_, line, message) in report.messages() {
        assert!(!message.is_empty() && line.is_none_or(|line| (1..=lines).contains(&line)));
    }
    assert!(report.render(Style::Plain).starts_with("error: "));
}

/// Keeps an input that includes itself many times from slowing the fuzzer down.
const MAX_INCLUDES: usize = 8;
