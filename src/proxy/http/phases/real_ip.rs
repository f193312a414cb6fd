//! `real_ip`: replaces the client's address with the one that a trusted proxy has sent.

use crate::{proxy::http::context::RequestContext, session::Stage};

/// Applies the `real_ip` of the current route. Once a `real_ip` has found an address, later ones
/// are skipped.
#[inline]
pub fn run(context: &mut RequestContext<'_>) {
    if let Some(rule) = &context.route.real_ip
        && !context.transaction.has_real_ip
        && let session = context.session()
        && let Some(client) = session.client_behind(session.connection.client.ip(), rule)
    {
        context.transaction.has_real_ip = true;
        context.transaction.session.connection.client = client;
        context.session().explain(|explanation| {
            explanation.add_for_key(
                Stage::Guard,
                format!("`real_ip` sets the client's address to {}", client.ip()),
                &["real_ip"],
            );
        });
    }
}
