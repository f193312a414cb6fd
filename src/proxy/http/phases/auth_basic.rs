//! `basic_auth`: checks the client's password against an htpasswd file.

use std::{fmt::Display, sync::Arc};

use http::StatusCode;

use crate::{
    config::BasicAuth,
    loader::Passwords,
    proxy::http::context::{RequestContext, Stop},
    session::{ErrorEntry, ErrorKind, Escape, Escaped, NginxMessage, basic_credentials},
    wire::http::Header,
};

/// Returns whether the route wants a password for this request.
pub fn applies(context: &RequestContext<'_>) -> bool {
    let Some((auth, _)) = context.route.access.basic_auth.as_deref() else { return false };
    let session = context.session();
    let is_waived = auth.unless.as_ref().is_some_and(|condition| session.holds(condition));
    !is_waived || session.evaluation_failed()
}

pub async fn check(
    context: &mut RequestContext<'_>,
    auth: &BasicAuth,
    passwords: &Arc<Passwords>,
) -> Result<(), Stop> {
    if let Some((user, password)) = basic_credentials(&context.request().head.headers) {
        let verified = passwords.check(user.clone(), password).await;
        if verified.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)? {
            context.request_mut().is_authenticated = true;
            return Ok(());
        }
        log_wrong_password(context, auth, passwords, &user);
    } else {
        let entry = ErrorEntry::new(
            ErrorKind::Unauthenticated,
            &"answered 401: the request has no credentials",
        );
        context.log_error(entry.nginx(&"no user/password was provided for basic authentication"));
    }

    let realm = auth.realm.as_ref().map(|realm| context.session().evaluate(realm).bytes);
    let mut challenge = b"Basic realm=\"".to_vec();
    Escape::Json.write(realm.as_deref().unwrap_or(b"Restricted"), &mut challenge);
    challenge.push(b'"');
    Err(Stop::with_header(StatusCode::UNAUTHORIZED, Header::WwwAuthenticate, challenge))
}

fn log_wrong_password(
    context: &RequestContext<'_>,
    auth: &BasicAuth,
    passwords: &Passwords,
    user: &[u8],
) {
    let name = Escaped(&user[..user.len().min(MAX_LOGGED_USER)]);
    let log = |message: &dyn Display, nginx: &dyn NginxMessage| {
        context.log_error(ErrorEntry::new(ErrorKind::WrongPassword, message).nginx(nginx));
    };
    if passwords.has_user(user) {
        log(
            &format_args!("refused the user \"{name}\": the password is wrong"),
            &format_args!("user \"{name}\": password mismatch"),
        );
    } else {
        let file = Escaped::path(auth.file.as_path());
        log(
            &format_args!("refused the user \"{name}\", who is not in {file}"),
            &format_args!("user \"{name}\" was not found in \"{file}\""),
        );
    }
}

/// The client chooses the user name, so the log truncates it.
const MAX_LOGGED_USER: usize = 64;
