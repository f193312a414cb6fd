//! Translates the main context: the settings of the process, and the `http` and `stream` blocks.

use std::path::PathBuf;

use super::{
    diagnostic::Span,
    directives::{self, Context},
    origin::{Located, set},
    scope::{Scope, Subsystem},
    syntax::Directive,
    translator::Translator,
};
use crate::config::{Bounded, Config, ConfigDuration, ErrorLog, KeyPath};

/// The settings that apply only when the binary is run as `nginx`.
#[derive(Clone, Default)]
pub struct ProcessSettings {
    pub is_daemon: bool,
    pub pid_file: Option<PathBuf>,
    /// The destinations of the process's log.
    pub error_logs: Vec<ErrorLog>,
}

/// Translates a whole config into the translator's output, given its top-level directives.
pub fn translate(translator: &Translator, root: Vec<Directive>) -> ProcessSettings {
    let mut root = Directive { block: Some(wrap_fragment(root)), ..Directive::default() };
    directives::validate_block(translator, &mut root, Context::Main);
    let scope = Scope::new(&root, None);
    let process = ProcessSettings {
        is_daemon: !scope.is_off("daemon"),
        pid_file: scope.value("pid").map(|path| translator.relative_to_prefix(path).into()),
        error_logs: translator.process_error_logs(&scope),
    };

    let Located { value: config, origin } = top_level_settings(translator, &scope);
    translator.output.borrow_mut().config = config;
    translator.output.borrow_mut().origins.insert(KeyPath::default(), origin);

    for (subsystem, name) in [(Subsystem::Http, "http"), (Subsystem::Stream, "stream")] {
        let Some((block, duplicates)) = scope.own(name).split_first() else { continue };
        if let Some(duplicate) = duplicates.first() {
            let first = translator.describe_line(block.span, duplicate.span);
            translator
                .error(duplicate, format!("is duplicate; merge it into the block at {first}"));
        }
        translator.declare_variables(subsystem, block);
        match subsystem {
            Subsystem::Http => translator.http(block),
            Subsystem::Stream => translator.stream(block),
        }
    }
    if translator.output.borrow().config.listeners.is_empty() {
        let message = "there is no `server` to serve; add one to an `http` or `stream` block";
        translator.error_at(Span::default(), message);
    }

    translator.pools.take().add_to(&mut translator.output.borrow_mut());
    process
}

fn top_level_settings(translator: &Translator, scope: &Scope<'_>) -> Located<Config> {
    let mut config = Located::<Config>::default();
    if scope.value("worker_processes") != Some("auto") {
        let workers = translator.number(scope, "worker_processes").unwrap_or(1);
        set!(config.workers = Some(Bounded::clamped(workers)), scope.span_of("worker_processes"));
    }
    if let Some(user) = scope.get("user") {
        set!(config.user = translator.parse(user.span, &user.args.join(":")), user.span);
    }
    if let Some(directive) = scope.get("worker_shutdown_timeout") {
        // The default is used only for an invalid time, which is an error.
        let timeout = translator.timeout(scope, &directive.name, 0);
        config.value.shutdown.timeout = ConfigDuration(timeout.get());
    }
    config
}

/// Makes a whole config of a fragment, such as a file from conf.d. A whole config is returned
/// unchanged.
///
/// The fragment is put into an `http` or `stream` block, with the settings that nginx's official
/// image has around it.
fn wrap_fragment(root: Vec<Directive>) -> Vec<Directive> {
    let is_main =
        |directive: &Directive| directives::is_allowed_only_in(&directive.name, Context::Main);
    let has_main_block = root.iter().any(|child| is_main(child) && child.block.is_some());
    let has_server = root.iter().any(|child| child.name == "server");
    if has_main_block || !has_server {
        return root;
    }

    let (mut main, fragment): (Vec<_>, Vec<_>) = root.into_iter().partition(is_main);
    let (name, mut children) = match guess_subsystem(&fragment) {
        Subsystem::Stream => ("stream", Vec::new()),
        Subsystem::Http => {
            let types = Directive::builtin_mime_types(Span::default());
            ("http", vec![types, Directive::implicit("default_type", "application/octet-stream")])
        }
    };
    children.extend(fragment);
    main.insert(0, Directive::implicit("worker_processes", "auto"));
    main.push(Directive { name: name.to_owned(), block: Some(children), ..Directive::default() });
    main
}

/// Counts the directives in a fragment's servers that only one subsystem allows. `http` wins a tie.
fn guess_subsystem(fragment: &[Directive]) -> Subsystem {
    let mut http_votes = 0;
    let mut stream_votes = 0;
    let servers = fragment.iter().filter(|directive| directive.name == "server");
    for directive in servers.flat_map(Directive::children) {
        let suits_http = directives::is_allowed_in(&directive.name, Context::Server);
        let suits_stream = directives::is_allowed_in(&directive.name, Context::StreamServer);
        let listens_on_udp = directive.name == "listen" && directive.has_arg("udp");
        if listens_on_udp || (suits_stream && !suits_http) {
            stream_votes += 1;
        } else if suits_http && !suits_stream {
            http_votes += 1;
        }
    }
    if stream_votes > http_votes { Subsystem::Stream } else { Subsystem::Http }
}
