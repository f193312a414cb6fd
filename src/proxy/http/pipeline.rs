//! Takes every HTTP request from its head to its response.

use std::rc::Rc;

use http::StatusCode;

use super::{
    client::Client,
    context::{Outcome, RequestContext, Start, Stop},
    error::Failure,
    feedback::Feedback,
    filters::{self, cors},
    handlers::{dns, error_page, explain::explain_handler, files, php, proxy, respond},
    phases::{access, acme, admit, hook, limit, mirror, real_ip, request_id, rewrite},
    response::Response,
    subrequest::{Subrequest, SubrequestFuture},
    transaction::Transaction,
    websocket,
};
use crate::{
    router::Handler,
    runtime::{Timer, pin_in_box},
};

/// Returns the response to a client's request, or `None` if a rule says to close the connection
/// without one. The caller sends the response, and acts on `feedback` meanwhile.
pub async fn run(
    client: &Rc<Client>,
    transaction: &mut Transaction,
    timer: &Timer,
    feedback: &Feedback,
) -> Option<Response> {
    let listener = client.listener.get();
    let context = &mut RequestContext::new(client, &listener, transaction, timer, run_subrequest);
    context.feedback = Some(feedback);
    if let Some(settings) = listener.config.request_id() {
        request_id::assign(context, settings);
    }
    let first = match (admit::run(context), &listener.acme_challenges) {
        (Err(stop), _) => stop,
        (Ok(()), Some(challenges))
            if let Some(answer) = acme::answer(context, challenges).await =>
        {
            context.transaction.record_response(Some(&answer));
            return Some(answer);
        }
        (Ok(()), _) => match &listener.hook {
            Some(user_hook) => pin_in_box(|| hook::on_request(context, user_hook.as_ref())).await,
            None => Stop::Redirect(Start::Top),
        },
    };
    let mut response = produce_response(context, first).await;
    if let Some(response) = &mut response {
        error_page::apply_original_status(context, response);
        if let Some(user_hook) = &listener.hook {
            hook::on_response(context, user_hook.as_ref(), response);
        }
        let request = &context.request().head;
        if websocket::is_translated(request) && websocket::is_failed_upgrade(request, response) {
            *response = error_page::default_page(
                &Failure::Status(StatusCode::BAD_GATEWAY),
                context.route.error_format,
            );
        }

        filters::apply(context, response);
        if let Some(settings) = listener.config.request_id() {
            request_id::add_to_response(context, settings, response);
        }
    }
    context.transaction.record_response(response.as_ref());
    response
}

/// Runs the request again after each internal redirect, until there is a response.
async fn produce_response(context: &mut RequestContext<'_>, mut stop: Stop) -> Option<Response> {
    loop {
        let error = match &stop {
            Stop::Error(error) => Some(error.failure.status_for_error_page()),
            _ => None,
        };
        let outcome = match stop {
            Stop::Redirect(start) => run_once(context, start).await,
            Stop::Error(error) => error_page::run(context, *error),
            Stop::Respond(response) => Ok(*response),
            Stop::Close => return None,
        };
        stop = match outcome {
            Ok(response) => return Some(response),
            Err(stop) => stop,
        };
        if let Stop::Redirect(start) = &stop {
            context.is_internal = true;
            context.explain_internal_redirect(start, error);
        }
    }
}

/// Takes the request through the phases, and then to the handler of its route.
async fn run_once(context: &mut RequestContext<'_>, start: Start) -> Outcome {
    rewrite::find_route(context, start).await?;
    real_ip::run(context);

    context
        .session()
        .explain(|explanation| context.route.explain_guards(context.session(), explanation));
    limit::run(context).await?;
    if let Some(preflight) = cors::answer_preflight(context) {
        return Ok(preflight);
    }
    access::run(context).await?;
    if context.session().is_explained() {
        explain_handler(context)?;
    }
    mirror::run(context);
    // The rarer handlers are boxed to keep the future of a proxied request small.
    match &context.route.handler {
        Handler::Proxy(settings) => proxy::run(context, settings, None).await,
        Handler::Files(settings) => pin_in_box(|| files::run(context, settings)).await,
        Handler::Php(settings, proxy) => pin_in_box(|| php::run(context, settings, proxy)).await,
        Handler::TryFiles(candidates, settings) => {
            Box::pin(files::try_before_proxying(context, candidates)).await?;
            pin_in_box(|| proxy::run(context, settings, None)).await
        }
        Handler::Dns(listener, timeout) => Box::pin(dns::run(context, listener, *timeout)).await,
        Handler::Respond(settings) => respond::fixed(context, settings),
        Handler::Redirect(settings) => Err(respond::redirect(context, settings)),
    }
}

/// Runs a subrequest. Its response is filtered only if it becomes a part of a page.
fn run_subrequest(Subrequest { mut request, target, inclusion }: Subrequest) -> SubrequestFuture {
    Box::pin(async move {
        let timer = Timer::default();
        let mut context = request.context(&timer);
        context.inclusion = inclusion;
        let first = context.redirect_to(&target);
        let mut response = produce_response(&mut context, first).await;
        if let Some(response) = response.as_mut().filter(|_| context.inclusion.is_some()) {
            filters::apply_to_included(&context, response);
        }
        drop(context);
        (request.transaction, response)
    })
}
