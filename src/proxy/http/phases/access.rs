//! Decides whether the client may use the route: by `allow` and `deny`, and then by `basic_auth`
//! and `auth_request`. `require` says how they combine.

use http::StatusCode;

use super::{auth_basic, auth_request};
use crate::{
    config::Require,
    observe::DropReason,
    proxy::http::context::{RequestContext, Stop},
};

pub async fn run(context: &mut RequestContext<'_>) -> Result<(), Stop> {
    // As in nginx, only limits apply to a subrequest.
    if context.request().is_subrequest {
        return Ok(());
    }
    let access = &context.route.access;
    let client = context.session().connection.client.ip();
    let has_auth = auth_basic::applies(context) || access.auth_request.is_some();
    match (access.admits(client), access.require) {
        (true, Require::Any) if access.allow.is_some() => Ok(()),
        (true, _) | (false, Require::Any) if has_auth && !access.denies(client) => {
            Box::pin(authenticate_or_delay(context)).await
        }
        (true, _) => Ok(()),
        (false, _) => {
            context.listener.count_drops(DropReason::Denied, 1);
            access.log_refusal(context.session());
            Err(StatusCode::FORBIDDEN.into())
        }
    }
}

/// Holds back a 401 for `auth_delay`, which slows down guessing and hides how long the check took.
async fn authenticate_or_delay(context: &mut RequestContext<'_>) -> Result<(), Stop> {
    let result = authenticate(context).await;
    if let Err(Stop::Error(error)) = &result
        && error.failure.status() == StatusCode::UNAUTHORIZED
        && let Some(delay) = context.route.access.auth_delay
        && !context.session().is_explained()
    {
        tokio::time::sleep(delay).await;
    }
    result
}

async fn authenticate(context: &mut RequestContext<'_>) -> Result<(), Stop> {
    let access = &context.route.access;
    let by_password = match &access.basic_auth {
        Some(auth) if auth_basic::applies(context) => {
            Some(auth_basic::check(context, &auth.0, &auth.1).await)
        }
        _ => None,
    };
    match (by_password, &access.auth_request, access.require) {
        // If both refuse, the client is told what it can still do: send a password.
        (Some(Err(challenge)), Some(auth), Require::Any) => {
            auth_request::check(context, auth).await.map_err(|_| challenge)
        }
        (None, Some(auth), _) | (Some(Ok(())), Some(auth), Require::All) => {
            auth_request::check(context, auth).await
        }
        (by_password, ..) => by_password.unwrap_or(Err(StatusCode::FORBIDDEN.into())),
    }
}
