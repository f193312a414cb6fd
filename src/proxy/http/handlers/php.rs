//! `php`: serves a PHP application from its document root.
//!
//! A script runs only if it is a file inside the root. PHP's own search for a script is never
//! relied on, because it would run `/upload.jpg` for the path `/upload.jpg/x.php`.

use std::{rc::Rc, sync::Arc};

use http::StatusCode;

use super::{cgi_request::Script, file_error, files, proxy, proxy_request::Changes};
use crate::{
    config::{FileKind, Files, InternalTarget, OrFalse, Php},
    proxy::http::{
        context::{OldQuery, Outcome, RequestContext, Start, Stop},
        disk::RootedPath,
    },
    router::Proxy,
    session::encode_path,
};

pub async fn run(context: &mut RequestContext<'_>, php: &Php, settings: &Arc<Proxy>) -> Outcome {
    let directory = &context.listener.directory;
    let root = RootedPath::new(&php.root, context.session(), directory, php.symlinks);
    context.check_evaluation()?;
    let root = root.ok_or(StatusCode::NOT_FOUND)?;
    let path = context.request().path().to_vec();
    let open_files = &context.client.worker.open_files;
    let (file_path, path_info) = path.split_at(script_length(&path).unwrap_or(path.len()));
    let location = root.join(file_path).ok_or(StatusCode::NOT_FOUND)?;
    let found = if is_hidden(file_path) { None } else { open_files.examine(&location).await? };
    let is = |kind| found.is_some_and(|info| info.is(kind));

    if script_length(&path).is_some() {
        let script = script(context, php, root, file_path, path_info);
        let script = script
            .filter(|_| is(FileKind::File))
            .ok_or_else(|| file_error::report_missing(context, &location))?;
        let changes = Changes { script: Some(Rc::new(script)), ..Changes::default() };
        return proxy::run(context, settings, Some(&changes)).await;
    }
    if is(FileKind::File) && !path.ends_with(b"/") && !may_be_source(&path) {
        return files::serve(context, &Files::default(), &location).await;
    }
    for name in INDEX_FILES.iter().filter(|_| is(FileKind::Directory)) {
        let index = location.join(name).ok_or(StatusCode::NOT_FOUND)?;
        if !open_files.exists_as(&index, FileKind::File).await? {
            continue;
        }
        if !path.ends_with(b"/") {
            return Err(files::add_slash(context));
        }
        return Err(continue_at(context, &encode_path(&[&path, *name].concat())));
    }
    Err(match &php.fallback {
        None => continue_at(context, DEFAULT_FALLBACK),
        Some(OrFalse(Some(InternalTarget::Target(target)))) => {
            continue_at(context, &context.session().url(target))
        }
        Some(OrFalse(Some(target))) => context.redirect_to(target),
        Some(OrFalse(None)) => file_error::report_missing(context, &location).into(),
    })
}

/// Routes the request again with another path, so that the rules for that path apply.
fn continue_at(context: &mut RequestContext<'_>, target: &[u8]) -> Stop {
    let replaced = context.set_target(target, OldQuery::Append);
    replaced.map_or_else(Stop::from, |()| Stop::Redirect(Start::Top))
}

/// Returns what the upstream is told about the script `name`.
fn script(
    context: &RequestContext<'_>,
    php: &Php,
    root: RootedPath,
    name: &[u8],
    path_info: &[u8],
) -> Option<Script> {
    let root = match &php.upstream_root {
        Some(root) => RootedPath::unconfined(root, context.session(), "/".as_ref())?,
        None => root,
    };
    Some(Script {
        document_root: std::path::absolute(root.as_path()).ok()?,
        name: name.to_vec(),
        path_info: path_info.to_vec(),
    })
}

/// Returns the length of `path` up to the end of its first segment that ends in `.php`.
fn script_length(path: &[u8]) -> Option<usize> {
    extensions(path).find(|&end| matches!(path.get(end), None | Some(b'/')))
}

/// Returns whether the file's name suggests PHP source, as `config.php.bak` and `view.phtml` do.
fn may_be_source(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let extension = name.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    let is_extension = |known: &&str| known.as_bytes().eq_ignore_ascii_case(extension);
    extensions(name).next().is_some()
        || (name.contains(&b'.') && SOURCE_EXTENSIONS.iter().any(is_extension))
}

/// Returns where each `.php` in `path` ends, in any letter case.
fn extensions(path: &[u8]) -> impl Iterator<Item = usize> {
    let windows = path.windows(EXTENSION.len()).enumerate();
    let found = windows.filter(|(_, window)| window.eq_ignore_ascii_case(EXTENSION));
    found.map(|(start, _)| start + EXTENSION.len())
}

/// Returns whether the path leads through a name such as `.env` or `.git`.
fn is_hidden(path: &[u8]) -> bool {
    let mut segments = path.split(|&byte| byte == b'/');
    segments.any(|segment| segment.starts_with(b".") && segment != b".well-known")
}

const EXTENSION: &[u8] = b".php";

/// The other extensions of PHP source. Those after `inc` are Drupal's.
const SOURCE_EXTENSIONS: &[&str] =
    &["phtml", "pht", "phar", "inc", "module", "install", "theme", "engine", "profile"];

const INDEX_FILES: [&[u8]; 2] = [b"index.php", b"index.html"];
const DEFAULT_FALLBACK: &[u8] = b"/index.php";
