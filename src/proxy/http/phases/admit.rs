//! The first phase, which runs once: validates the request, finds its site and its client, and
//! applies the listener's `allow` and `deny` and the site's rules for client certificates.

use std::borrow::Cow;

use http::StatusCode;

use super::{real_ip, validate};
use crate::{
    proxy::{
        accept::Rejection,
        http::{
            context::{RequestContext, Stop},
            error::Failure,
        },
    },
    wire::http::{Kind, Kinds},
};

/// A request that is refused here has no path that rules could go by, so it gets no error page.
pub fn run(context: &mut RequestContext<'_>) -> Result<(), Stop> {
    let listener = context.listener;
    let rejection = context.client.rejection;
    let validated = validate(context);

    let session = &mut context.transaction.session;
    let site_index = listener.router.find_site(session.request().host(), session);
    session.site = site_index;
    let site = listener.router.site_of(session);
    if let Some(rule) =
        site.and_then(|site| site.drop_odd_headers).or(listener.config.drop_odd_headers)
    {
        let headers = &mut session.request_mut().head.headers;
        headers.remove_if(Kinds::NONE.with(Kind::ODD), |field| rule.drops(field.name()));
    }

    real_ip::run(context);
    let is_admitted = rejection.is_some() || listener.admits_request(context.session());
    if let Some(site) = site {
        context.set_route(&site.route);
        real_ip::run(context);
    }
    let failure = match (rejection, validated) {
        (None, Ok(())) if is_admitted => return check_client_certificate(context),
        // This is nginx's status 497, which can have an error page.
        (Some(Rejection::NotTls), Ok(())) => {
            return Err(Failure::Rejected(Rejection::NotTls).into());
        }
        (Some(rejection), _) => Failure::Rejected(rejection),
        (None, Err(failure)) if is_admitted => failure,
        (None, _) => Failure::Status(StatusCode::FORBIDDEN),
    };
    Err(context.fail_without_page(failure))
}

fn check_client_certificate(context: &RequestContext<'_>) -> Result<(), Stop> {
    let listener = context.listener;
    let session = context.session();
    let Some(terminator) = &listener.tls else { return Ok(()) };
    let checked = terminator.check_client(
        session.site,
        session.connection.tls.as_deref(),
        session.connection.local.ip(),
    );
    Ok(checked.map_err(Failure::ClientCertificate)?)
}

/// Validates the head, and decodes the path.
fn validate(context: &mut RequestContext<'_>) -> Result<(), Failure> {
    validate::target_and_host(context.request_mut())?;
    validate::strict_limits(&context.request().head, &context.listener.config)?;
    if let Some(error) = context.transaction.framing_error {
        return Err(Failure::Malformed(error));
    }
    if let Cow::Owned(path) = context.decode_path(context.request().head.path())? {
        context.request_mut().changed_path = Some(path);
    }
    Ok(())
}
