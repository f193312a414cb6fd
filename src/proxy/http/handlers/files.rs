//! `files`: finds the file for a request's path, by way of `try`, `index` and `fallback`.

use std::rc::Rc;

use http::{Method, StatusCode};

use super::{
    conditional,
    file_error::{self, Operation},
    listing,
    respond::redirect_to,
};
use crate::{
    config::{Coding, FileKind, Files, InternalTarget, PathMatch, Template, TemplatePart, enabled},
    proxy::http::{
        codings,
        context::{OldQuery, Outcome, RequestContext, Start, Stop},
        disk::{OpenFile, RootedPath},
        response::Response,
    },
    session::encode_path,
    wire::http::{Header, Headers, ResponseHead},
};

pub async fn run(context: &mut RequestContext<'_>, files: &Files) -> Outcome {
    let root = root(context, files)?;
    let location = if files.r#try.is_some() || files.fallback.is_some() {
        try_files(context, files, &root).await?
    } else {
        locate(context, files, &root, context.request().path()).ok_or(StatusCode::NOT_FOUND)?
    };
    if context.request().path().ends_with(b"/") {
        return Box::pin(serve_directory(context, files, location)).await;
    }
    serve(context, files, &location).await
}

/// `try_files`: makes the first candidate that exists the path of a request that goes to a pool.
pub async fn try_before_proxying(
    context: &mut RequestContext<'_>,
    files: &Files,
) -> Result<(), Stop> {
    let root = root(context, files)?;
    try_files(context, files, &root).await.map(drop)
}

/// Answers with the file at `location`, or with a precompressed one beside it.
pub(super) async fn serve(
    context: &RequestContext<'_>,
    files: &Files,
    location: &RootedPath,
) -> Outcome {
    let mut headers = Headers::with_capacity(USUAL_HEADER_COUNT, USUAL_HEADER_SIZE);
    let mut precompressed = None;
    if !files.precompressed.is_empty() {
        precompressed =
            Box::pin(open_precompressed(context, files, location, &mut headers)).await?;
    }
    let file = match precompressed {
        Some(file) => file,
        None => open(context, location).await?,
    };
    if file.info.is(FileKind::Directory) {
        return Err(add_slash(context));
    }
    if !file.info.is(FileKind::File) {
        return Err(file_error::report_missing(context, location).into());
    }
    require_get_or_head(context)?;
    context.session().explain(|explanation| explanation.set_file(location.as_path(), "is served"));
    headers.append(Header::ContentType, context.route.media_types.of(context.request().path()));
    headers.set_content_length(file.info.length);
    if let Some(date) = file.last_modified.as_ref().filter(|_| context.allows_conditional_headers())
    {
        headers.append(Header::LastModified, date);
    }
    if files.etag != Some(false) {
        headers.append(Header::Etag, &file.etag);
    }
    let head = ResponseHead::new(StatusCode::OK, headers);
    let body = file.body(context.session().began);
    conditional::select(
        context,
        Response { head, body, upstream: None },
        conditional::ModifiedSince::Exact,
    )
}

async fn open(context: &RequestContext<'_>, path: &RootedPath) -> Result<Rc<OpenFile>, StatusCode> {
    let opened = context.client.worker.open_files.open(path).await;
    opened.map_err(|error| file_error::report(context, path, Operation::Open, &error))
}

/// Returns the redirect from a directory's path to the same with a slash.
pub(super) fn add_slash(context: &RequestContext<'_>) -> Stop {
    let request = context.request();
    let separator: &[u8] = if request.query().is_empty() { b"/" } else { b"/?" };
    let url = [&encode_path(request.path()), separator, request.query()].concat();
    redirect_to(context, StatusCode::MOVED_PERMANENTLY, &url)
}

fn require_get_or_head(context: &RequestContext<'_>) -> Result<(), Stop> {
    if matches!(*context.request().effective_method(), Method::GET | Method::HEAD) {
        return Ok(());
    }
    Err(Stop::with_header(StatusCode::METHOD_NOT_ALLOWED, Header::Allow, "GET, HEAD"))
}

/// Opens the precompressed file that the client likes best, and adds the headers that go with it.
async fn open_precompressed(
    context: &RequestContext<'_>,
    files: &Files,
    location: &RootedPath,
    headers: &mut Headers,
) -> Result<Option<Rc<OpenFile>>, Stop> {
    let open_files = &context.client.worker.open_files;
    let session = context.session();
    let is_allowed =
        files.precompressed_if.as_ref().is_none_or(|condition| session.holds(condition));
    let mut best: Option<(u16, Coding, RootedPath)> = None;
    for &coding in files.precompressed.iter() {
        let Some(path) = location.with_suffix(coding.suffix()) else { break };
        if !open_files.exists_as(&path, FileKind::File).await? {
            continue;
        }
        let weight = if files.precompressed_always.contains(&coding) {
            Some(0)
        } else {
            codings::add_vary(headers);
            None
        };
        let accepted =
            codings::weight(&session.request().head.headers, coding).filter(|_| is_allowed);
        if let Some(weight) = accepted.or(weight)
            && best.as_ref().is_none_or(|(best_weight, ..)| weight > *best_weight)
        {
            best = Some((weight, coding, path));
        }
    }
    let Some((_, coding, path)) = best else { return Ok(None) };
    headers.append(Header::ContentEncoding, coding.token());
    Ok(Some(open(context, &path).await?))
}

fn root(context: &mut RequestContext<'_>, files: &Files) -> Result<RootedPath, Stop> {
    let root = files.root.as_ref().or(files.alias.as_ref()).and_then(|root| {
        RootedPath::new(root, context.session(), &context.listener.directory, files.symlinks)
    });
    context.check_evaluation()?;
    Ok(root.ok_or(StatusCode::NOT_FOUND)?)
}

/// Returns where `path` lies under `root` or `alias`.
fn locate(
    context: &RequestContext<'_>,
    files: &Files,
    root: &RootedPath,
    path: &[u8],
) -> Option<RootedPath> {
    use PathMatch::{Exact, Prefix, Regex, SegmentPrefix};
    let prefix = match (&files.alias, &files.prefix, &context.route.path_match) {
        (None, ..) => return root.join(path),
        (_, Some(prefix), _) => &prefix.0,
        (_, None, Exact(prefix) | SegmentPrefix(prefix) | Prefix(prefix)) => prefix,
        // With the groups of the regex, the alias is the whole name of the file.
        (_, None, Regex(_)) => return root.join(if files.r#try.is_some() { path } else { &[] }),
    };
    let rest = path.strip_prefix(&prefix[..]).unwrap_or(path);
    // Otherwise `/staticsecret` would be `/static/secret`, and get past the rules for that.
    let ends_at_segment = prefix.ends_with(b"/") || matches!(rest, [] | [b'/', ..]) || rest == path;
    if ends_at_segment { root.join(rest) } else { None }
}

/// Makes the first candidate that exists the request's path.
async fn try_files(
    context: &mut RequestContext<'_>,
    files: &Files,
    root: &RootedPath,
) -> Result<RootedPath, Stop> {
    let path = context.request().path().to_vec();
    let evaluate = |candidate: &Template| {
        let is_directory =
            matches!(candidate.parts(), [.., TemplatePart::Literal(text)] if text.ends_with('/'));
        let kind = if is_directory { FileKind::Directory } else { FileKind::File };
        (context.session().evaluate(candidate).bytes, kind)
    };
    let candidates = match &files.r#try {
        Some(candidates) => candidates.iter().map(evaluate).collect(),
        None => {
            vec![(path.clone(), FileKind::File), ([&path[..], b"/"].concat(), FileKind::Directory)]
        }
    };
    let mut first_missing = None;
    for (mut candidate, kind) in candidates {
        let Some(location) = locate(context, files, root, &candidate) else { continue };
        let may_exist = kind == FileKind::Directory || !candidate.ends_with(b"/");
        if may_exist && context.client.worker.open_files.exists_as(&location, kind).await? {
            candidate.pop_if(|_| kind == FileKind::Directory);
            if candidate != path {
                context.set_target(&encode_path(&candidate), OldQuery::Append)?;
            }
            return Ok(location);
        }
        context.session().explain(|explanation| {
            let verdict =
                if kind == FileKind::Directory { "is not a directory" } else { "is not a file" };
            explanation.set_file(location.as_path(), verdict)
        });
        first_missing.get_or_insert(location);
    }
    // A fallback that serves the request is the usual way of many sites, and no error.
    if let (Some(first), None | Some(InternalTarget::Status(_))) = (first_missing, &files.fallback)
    {
        file_error::report_no_candidate(context, &first);
    }
    Err(files.fallback.as_ref().map_or(StatusCode::NOT_FOUND.into(), |to| context.redirect_to(to)))
}

/// Routes the request again with the path of the directory's index file, so that the rules for that
/// path apply. Lists a directory that has none, if that is allowed.
async fn serve_directory(
    context: &mut RequestContext<'_>,
    files: &Files,
    directory: RootedPath,
) -> Outcome {
    let open_files = &context.client.worker.open_files;
    let names = files.index.as_ref().map_or(vec![b"index.html".to_vec()], |names| {
        names.iter().map(|name| context.session().evaluate(name).bytes).collect()
    });
    for name in names {
        let found = match directory.join(&name) {
            _ if name.starts_with(b"/") => name,
            Some(location) if open_files.exists_as(&location, FileKind::Any).await? => {
                [context.request().path(), &name].concat()
            }
            _ => continue,
        };
        context.set_target(&encode_path(&found), OldQuery::Append)?;
        return Err(Stop::Redirect(Start::Top));
    }
    if !open_files.exists_as(&directory, FileKind::Directory).await? {
        return Err(file_error::report_missing(context, &directory).into());
    }
    let settings = enabled(files.listing.as_ref())
        .ok_or_else(|| file_error::report_no_index(context, &directory))?;
    require_get_or_head(context)?;
    listing::run(context, settings, directory).await
}

// Room for the headers of a file, and for those that rules commonly add.
const USUAL_HEADER_COUNT: usize = 10;
const USUAL_HEADER_SIZE: usize = 320;
