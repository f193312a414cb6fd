//! `respond` and `redirect`: the responses that the config itself spells out.

use http::StatusCode;

use crate::{
    config::{BodyType, Redirect, Respond, Template},
    proxy::http::{
        context::{Outcome, RequestContext, Stop},
        response::Response,
    },
    session::Escape,
    wire::http::Header,
};

/// A GIF of one transparent pixel.
const EMPTY_GIF: &[u8] = b"GIF89a\
    \x01\x00\x01\x00\x80\x00\x00\
    \x00\x00\x00\xff\xff\xff\
    \x21\xf9\x04\x01\x00\x00\x00\x00\
    \x2c\x00\x00\x00\x00\x01\x00\x01\x00\x00\
    \x02\x02\x44\x01\x00\
    \x3b";

pub fn fixed(context: &mut RequestContext<'_>, settings: &Respond) -> Outcome {
    context.check_evaluation()?;
    let status = settings.status.map_or(StatusCode::OK, |status| status.0);
    if settings.closes {
        return Err(Stop::Close);
    }
    if settings.empty_gif {
        return Ok(Response::local(status, Some(b"image/gif"), EMPTY_GIF.to_vec()));
    }
    if settings.body.is_none() && status.as_u16() >= 400 {
        return Err(status.into());
    }
    let content_type = match &settings.content_type {
        Some(BodyType::Fixed(media_type)) => Some(media_type.0.as_bytes()),
        Some(BodyType::ByExtension) => Some(context.route.media_types.of(context.request().path())),
        None => settings.body.as_ref().map(|_| &b"text/plain; charset=utf-8"[..]),
    };
    let mut body = Vec::new();
    if let Some(template) = &settings.body {
        let escape = Escape::for_body(settings.escape, content_type.unwrap_or_default());
        context.session().render(template, escape, &mut body);
        if escape == Escape::Json {
            body = String::from_utf8_lossy(&body).into_owned().into();
        }
    }
    Ok(Response::local(status, content_type, body))
}

pub fn redirect(context: &mut RequestContext<'_>, settings: &Redirect) -> Stop {
    let mut url = local_url(context, &settings.to);
    let query = context.request().query();
    if settings.keep_query && !query.is_empty() {
        url.push(if url.contains(&b'?') { b'&' } else { b'?' });
        url.extend_from_slice(query);
    }
    let redirect = redirect_to(context, settings.status(), &url);
    context.check_evaluation().err().unwrap_or(redirect)
}

pub(super) fn redirect_to(context: &RequestContext<'_>, status: StatusCode, url: &[u8]) -> Stop {
    Stop::with_header(status, Header::Location, absolute_url(context, url))
}

/// Evaluates a URL, such that no variable can turn a path into another host.
pub(super) fn local_url(context: &RequestContext<'_>, template: &Template) -> Vec<u8> {
    let mut url = context.session().url(template);
    keep_on_site(&mut url, template);
    url
}

/// To a browser, `//other.example` is another host. Only `template` itself may say that.
pub(super) fn keep_on_site(url: &mut Vec<u8>, template: &Template) {
    if url.starts_with(b"/") && !template.literal_prefix().starts_with("//") {
        url.drain(1..url.iter().take_while(|byte| b"/\\".contains(byte)).count());
    }
}

/// Puts `redirect_base` in front of a URL that is only a path.
pub(super) fn absolute_url(context: &RequestContext<'_>, url: &[u8]) -> Vec<u8> {
    let base = match &context.route.redirect_base {
        Some(base) if url.starts_with(b"/") => context.session().url(base),
        _ => Vec::new(),
    };
    // An HTTP/1.0 request may have no host.
    let lacks_host = base.ends_with(b"//") || base.windows(3).any(|part| part == b"//:");
    if lacks_host { url.to_vec() } else { [&base, url].concat() }
}
