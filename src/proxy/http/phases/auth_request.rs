//! `auth_request`: lets the status of a subrequest decide whether a request is served.

use http::StatusCode;

use crate::{
    config::AuthRequest,
    observe::Severity,
    proxy::http::context::{RequestContext, Stop},
    session::{ErrorEntry, ErrorKind},
    wire::http::{Header, Kinds},
};

pub async fn check(context: &mut RequestContext<'_>, auth: &AuthRequest) -> Result<(), Stop> {
    if context.session().is_explained() {
        return Ok(());
    }
    let (subrequest, response) = context.auth_subrequest(&auth.to).await;
    let mut response = response.ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    response.discard_body().await;
    let target = if auth.share_variables { &subrequest.session } else { context.session() };
    for (name, value) in auth.set.iter() {
        target.set_variable(name, subrequest.session.evaluate(value));
    }
    if auth.share_variables {
        context.session().take_variables_from(&subrequest.session);
    }
    match response.head.status {
        status if status.is_success() => {
            context.has_passed_auth_request = true;
            Ok(())
        }
        status @ StatusCode::UNAUTHORIZED => {
            context.log_error(ErrorEntry::new(
                ErrorKind::Unauthenticated,
                &"refused a client: `auth_request` got 401",
            ));
            let challenges = response.head.headers.select(Kinds::of(&[Header::WwwAuthenticate]));
            Err(Stop::with_headers(status, challenges))
        }
        status @ StatusCode::FORBIDDEN => {
            let entry =
                ErrorEntry::new(ErrorKind::Denied, &"refused a client: `auth_request` got 403");
            context.log_error(entry.severity(Severity::MINOR_FAILURE));
            Err(status.into())
        }
        status => {
            let status = status.as_u16();
            let message =
                format_args!("answered 500: `auth_request` got {status}, and not 2xx, 401 or 403");
            let nginx = format_args!("auth request unexpected status: {status}");
            context.log_error(ErrorEntry::new(ErrorKind::Internal, &message).nginx(&nginx));
            Err(StatusCode::INTERNAL_SERVER_ERROR.into())
        }
    }
}
