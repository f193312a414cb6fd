//! Calls the hook of an embedding program, and contains its panics.

use http::StatusCode;

use crate::{
    proxy::http::{
        context::{RequestContext, Start, Stop},
        error::Failure,
        handlers::error_page,
        hook::{self, Action, AnyHook},
        response::Response,
    },
    runtime::{catch_panic, catch_panic_sync},
    session::{ErrorEntry, ErrorKind},
};

/// Returns how the request goes on.
pub async fn on_request(context: &mut RequestContext<'_>, hook: &dyn AnyHook) -> Stop {
    match catch_panic(hook.run_on_request(request(context))).await {
        Some(Action::Continue) => Stop::Redirect(Start::Top),
        Some(Action::Respond(response)) => Stop::Respond(Box::new(response.into())),
        None => {
            log_panic(context);
            context.fail_without_page(StatusCode::INTERNAL_SERVER_ERROR)
        }
    }
}

#[cold]
pub fn on_response(context: &mut RequestContext<'_>, hook: &dyn AnyHook, response: &mut Response) {
    let call = || hook.run_on_response(&request(context), &mut hook::Response::new(response));
    if catch_panic_sync(call).is_none() {
        log_panic(context);
        *response = error_page::default_page(&Failure::INTERNAL, context.route.error_format);
    }
    // The upstream whose response has been replaced needs no more of the body.
    if response.is_local() {
        context.transaction.upload = None;
    }
}

fn request<'a>(context: &'a mut RequestContext<'_>) -> hook::Request<'a> {
    hook::Request::new(&mut context.transaction.session, context.listener, &context.body)
}

fn log_panic(context: &RequestContext<'_>) {
    context.log_error(ErrorEntry::new(ErrorKind::Internal, &"answered 500: the hook has panicked"));
}
