//! Finds the request's route, and runs the `steps` of the listener, the site and that route. This
//! is the work of nginx's rewrite module.

use http::StatusCode;

use crate::{
    config::{AfterStep, Condition, Setting, Step},
    observe::Severity,
    proxy::http::{
        context::{OldQuery, RequestContext, Start, Stop},
        disk::RootedPath,
        handlers::respond,
    },
    router::{Route, RouteKey},
    session::{ErrorEntry, ErrorKind, Stage},
};

/// Whether a route's steps have changed the path, so that the request has to be routed again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AfterSteps {
    Stay,
    RouteAgain,
}

/// Enters the route that is to handle the request.
pub async fn find_route(context: &mut RequestContext<'_>, start: Start) -> Result<(), Stop> {
    context.count_uri_change()?;
    let router = &context.listener.router;
    let site = router.site_of(context.session()).map(|site| &site.route);
    let server = site.unwrap_or(&router.root);
    let mut named = None;
    if let Start::NamedRoute(name) = start {
        let found = server.named.get(&name).or(router.root.named.get(&name));
        named = Some(found.ok_or(StatusCode::INTERNAL_SERVER_ERROR)?);
    } else {
        for outer in [Some(&*router.root), site] {
            if let Some(outer) = outer.filter(|outer| !outer.steps.is_empty()) {
                context.set_route(server);
                let method = &context.request().method;
                if outer.steps.iter().any(|step| step.may_apply_to(method)) {
                    run_steps(context, outer).await?;
                }
            }
        }
    }
    loop {
        context.path_matches_route = named.is_none();
        let Some(route) = named.take().or_else(|| matching_route(context, server)) else {
            // A step of the listener or the site can `apply` rules only where there are no routes.
            if server.routes.is_some() || server.steps.is_empty() {
                context.set_route(server);
            }
            start_trace(context);
            break;
        };
        context.set_route(route);
        start_trace(context);
        if route.is_internal && !context.is_internal {
            let entry =
                ErrorEntry::new(ErrorKind::NoRoute, &"answered 404: the route is `internal`");
            context.log_error(entry.severity(Severity::MINOR_FAILURE));
            return Err(StatusCode::NOT_FOUND.into());
        }
        if route.steps.is_empty() {
            break;
        }
        context.body.limit_to(route.largest_body())?;
        if run_steps(context, route).await? == AfterSteps::Stay {
            break;
        }
        context.count_uri_change()?;
    }
    context.body.limit_to(context.route.max_body_size)?;
    context.check_evaluation()
}

/// As in nginx, the first route decides about tracing, before its steps run.
#[inline]
fn start_trace(context: &mut RequestContext<'_>) {
    if context.listener.router.needs.traces {
        context.transaction.session.start_trace();
    }
}

fn matching_route<'a>(context: &RequestContext<'_>, server: &'a Route) -> Option<&'a Route> {
    let request = context.request();
    let session = Some(context.session());
    server.routes.as_ref()?.find(RouteKey {
        host: request.host(),
        path: request.path(),
        alpn: &[],
        session,
    })
}

async fn run_steps<'a>(
    context: &mut RequestContext<'a>,
    owner: &'a Route,
) -> Result<AfterSteps, Stop> {
    let mut index = 0;
    let mut after = AfterSteps::Stay;
    while let Some(compiled) = owner.steps.get(index) {
        let step = &compiled.step;
        if !file_tests_hold(context, step).await? || !compiled.try_take(context.session()) {
            index = compiled.end;
            continue;
        }
        index += 1;
        if let Some(applied) = &compiled.applied {
            context.set_route(applied);
        }
        if let Some(query) = &step.query {
            context.request_mut().changed_query = Some(context.session().query(query));
            context.request_mut().is_rewritten = true;
        }
        if let Some(target) = &step.rewrite {
            let old_query =
                if step.keep_query == Some(false) { OldQuery::Drop } else { OldQuery::Append };
            context.set_target(&context.session().url(target), old_query)?;
            context.is_internal = true;
            context.path_matches_route = false;
            after = AfterSteps::RouteAgain;
        }
        if step.rewrite.is_some() || step.query.is_some() {
            let setting = || Some(Setting::table(&compiled.path));
            context.session().explain(|explanation| {
                explanation.add(Stage::Rewrite, context.describe_target(), setting())
            });
        }
        if let Some(redirect) = &step.redirect {
            return Err(respond::redirect(context, redirect));
        }
        if let Some(settings) = &step.respond {
            return Err(Stop::Respond(Box::new(respond::fixed(context, settings)?)));
        }
        match step.then {
            AfterStep::Next => {}
            AfterStep::Route => break,
            AfterStep::Serve => return Ok(AfterSteps::Stay),
        }
    }
    Ok(after)
}

/// Checks the conditions of a step that test for a file.
async fn file_tests_hold(context: &RequestContext<'_>, step: &Step) -> Result<bool, Stop> {
    for (condition, wanted) in [(&step.r#if, true), (&step.unless, false)] {
        let Some(Condition::Exists(path, kind)) = condition else { continue };
        let exists =
            match RootedPath::unconfined(path, context.session(), &context.listener.directory) {
                Some(location) => {
                    Box::pin(context.client.worker.open_files.exists_as(&location, *kind)).await?
                }
                None => false,
            };
        if exists != wanted {
            return Ok(false);
        }
    }
    Ok(true)
}
