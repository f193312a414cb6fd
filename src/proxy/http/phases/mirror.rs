//! `mirror`: sends copies of a request to other routes. The request itself never waits for them,
//! and nothing that happens to them affects it.

use crate::{
    config::Mirror,
    proxy::http::{body::RequestBody, context::RequestContext, subrequest::Subrequest},
    session::{ErrorEntry, ErrorKind, Stage},
    wire::http::Header,
};

/// Mirrors a client's request once, even after internal redirects.
#[inline]
pub fn run(context: &mut RequestContext<'_>) {
    if context.route.mirrors.is_empty() || context.request().is_subrequest || context.is_mirrored {
        return;
    }
    context.is_mirrored = true;
    if context.session().is_explained() {
        let text = "copies of the request are mirrored";
        return context
            .session()
            .explain(|explanation| explanation.add_for_key(Stage::Handler, text, &["mirror"]));
    }
    for mirror in &context.route.mirrors {
        if mirror.percent.is_none_or(|percent| rand::random_ratio(percent.get(), 100)) {
            start(context, mirror);
        }
    }
}

fn start(context: &RequestContext<'_>, mirror: &Mirror) {
    let tasks = &context.client.worker.mirrored_requests;
    if tasks.is_full() {
        let message =
            "a request was not mirrored, because too many earlier copies are still unanswered";
        context.log_error(ErrorEntry::new(ErrorKind::Internal, &message));
        return;
    }
    let body =
        if mirror.body == Some(false) { RequestBody::default() } else { context.body.clone() };
    let body = body.copy();
    let mut request = context.detach();
    let copy = request.transaction.session.request_mut();
    copy.is_mirrored = true;
    copy.is_for_auth_or_mirror = true;
    copy.head.headers.remove(Header::Expect);
    if mirror.body == Some(false) {
        copy.head.headers.remove(Header::ContentLength);
    }
    let target = mirror.to.clone();
    tasks.spawn(async move {
        let Some(body) = body.await else { return };
        request.transaction.body = body;
        let run = request.run_subrequest;
        let (mut transaction, response) =
            run(Subrequest { request, target, inclusion: None }).await;
        let Some(response) = response else { return };
        std::future::poll_fn(|cx| transaction.poll_upload(cx)).await;
        response.read_to_end().await;
    });
}
