//! Answers ACME's HTTP-01 challenges, before any site or route sees the request.

use http::{Method, StatusCode};

use crate::{
    acme::HttpChallenges,
    proxy::http::{context::RequestContext, response::Response},
};

/// Returns `None` unless the request is for one of our own challenges. So another ACME client can
/// still use the same path through a route.
pub async fn answer(context: &RequestContext<'_>, challenges: &HttpChallenges) -> Option<Response> {
    let request = context.request();
    if request.method != Method::GET {
        return None;
    }
    let token = HttpChallenges::token_in(request.head.path())?;
    let answer = Box::pin(challenges.answer(&token)).await?;
    Some(Response::local(StatusCode::OK, Some(b"application/octet-stream"), answer))
}
