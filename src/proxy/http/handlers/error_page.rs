//! `error_pages`: gives a body to an error of evenkeel's own, from a page or from a short text.

use http::StatusCode;

use super::respond::{local_url, redirect_to};
use crate::{
    config::{ErrorFormat, ErrorPage, InternalTarget, PageStatus},
    proxy::http::{
        context::{ErrorPageState, LocalError, Outcome, RequestContext, Stop},
        error::Failure,
        response::Response,
    },
    wire::http::{Field, Header},
};

/// Redirects the request to the page for an error, or answers with the default text.
pub fn run(
    context: &mut RequestContext<'_>,
    LocalError { failure, mut headers }: LocalError,
) -> Outcome {
    failure.log_if_refusal(context.session());
    let Some(page) = find(context, failure.status_for_error_page()) else {
        context.error_page = Some(ErrorPageState::default());
        let mut response = default_page(&failure, context.route.error_format);
        response.head.headers.extend(headers.iter());
        return Ok(response);
    };
    let status = match page.status {
        PageStatus::FromError => Some(failure.status()),
        PageStatus::FromPage => None,
        PageStatus::Fixed(status) => Some(status.0),
    };
    context.error_page = Some(ErrorPageState { status, is_recursive: page.recursive });
    if let InternalTarget::Target(to) = &page.to {
        let url = local_url(context, to);
        if !url.starts_with(b"/") {
            let status = match page.status {
                PageStatus::Fixed(status) if status.0.is_redirection() => status.0,
                _ => StatusCode::FOUND,
            };
            return Err(context.fail_without_page(redirect_to(context, status, &url)));
        }
        context.change_method_to_get();
    }
    if status.is_none_or(|status| !status.is_redirection()) {
        headers.remove(Header::Location);
    }
    let kept = context.kept_headers.get_or_insert_default();
    headers.iter().for_each(|field| kept.remove(field));
    kept.extend(headers.iter());
    match context.redirect_to(&page.to) {
        redirect @ Stop::Redirect(_) => Err(redirect),
        // With `recursive`, a page whose own path is invalid would be tried for ever.
        error => Err(context.fail_without_page(error)),
    }
}

/// Returns the page for `status`. A subrequest gets none, because a page could turn the refusal of
/// `auth_request` into a success.
pub(super) fn find<'a>(context: &RequestContext<'a>, status: StatusCode) -> Option<&'a ErrorPage> {
    if context.request().is_subrequest || context.error_page.is_some_and(|page| !page.is_recursive)
    {
        return None;
    }
    context.route.error_pages.iter().find(|page| page.statuses.contains(status))
}

/// Gives the final response the status and the headers of the response that it stands in for.
pub fn apply_original_status(context: &RequestContext<'_>, response: &mut Response) {
    let is_local = response.is_local();
    let head = &mut response.head;
    let answers_condition = || {
        context.allows_conditional_headers()
            && matches!(head.status, StatusCode::PARTIAL_CONTENT | StatusCode::NOT_MODIFIED)
    };
    if let Some(status) = context.error_page.and_then(|page| page.status)
        && !head.status.is_informational()
        && !answers_condition()
    {
        head.status = status;
    }
    let Some(kept) = &context.kept_headers else { return };
    let is_cookie = |field: &Field<'_>| field.is(Header::SetCookie);
    // The kept headers replace those of a file, but not those of another upstream.
    if is_local && head.status.is_success() {
        kept.iter().filter(|field| !is_cookie(field)).for_each(|field| head.headers.remove(field));
    }
    let missing: Vec<_> =
        kept.iter().filter(|&field| is_cookie(&field) || !head.headers.contains(field)).collect();
    head.headers.extend(missing);
}

pub fn default_page(failure: &Failure, format: ErrorFormat) -> Response {
    let summary = failure.summary();
    let (content_type, body) = match format {
        ErrorFormat::Text => ("text/plain", summary + "\n"),
        ErrorFormat::Html => (
            "text/html",
            format!(
                "<!doctype html>\n<html><head><title>{summary}</title></head><body><h1>{summary}</h1></body></html>\n"
            ),
        ),
    };
    Response::local(failure.status(), Some(content_type.as_bytes()), body)
}
