//! Describes what a listener's TLS settings demand. There is no real handshake, because `explain`
//! needs no certificate.

use std::rc::Rc;

use http::{StatusCode, uri::Authority};

use crate::{
    config::{Listener, Pattern, Setting, SiteTable},
    session::{ClientVerify, Connection, ExplainedResponse, Explanation, Outcome, Stage},
};

/// Returns whether the traffic gets past TLS. `host` is the `Host` of an HTTP request.
pub fn explain(
    config: &Listener,
    connection: &mut Connection,
    host: Option<&[u8]>,
    explanation: &mut Explanation,
) -> bool {
    let blocks = config.tls_blocks(&explanation.setting(&[]).table);
    let tls = connection.tls.as_mut().and_then(Rc::get_mut);
    let (Some(tls), Some(fallback)) = (tls, blocks.last()) else { return true };
    let sites = SiteTable::new(&config.sites);
    let block_for = |name: &[u8]| {
        let matches = |regex: &Pattern, name: &[u8]| matches!(regex.find(name), Ok(Some(_)));
        sites.find(name, connection.local.ip(), matches).map_or(fallback, |site| &blocks[site])
    };

    let block = block_for(tls.server_name.as_deref().unwrap_or_default());
    let setting = Some(Setting::table(&block.path));
    if block.settings.rejects_handshakes() {
        explanation.add(
            Stage::Guard,
            "no site accepts this server name, so the TLS handshake fails",
            setting,
        );
        return false;
    }
    if block.settings.verifies_clients() {
        explanation.add(
            Stage::Guard,
            "client certificates are verified; assuming a valid one",
            setting,
        );
        tls.client_verify = ClientVerify::Success;
        return true;
    }

    let host = host.and_then(|host| Authority::try_from(host).ok());
    let of_host = host.map(|host| block_for(host.host().to_ascii_lowercase().as_bytes()));
    let Some(of_host) = of_host.filter(|block| block.settings.verifies_clients()) else {
        return true;
    };
    let setting = Some(Setting::table(&of_host.path));
    let text = "the site for `Host` verifies client certificates, but the handshake asks for none";
    explanation.add(Stage::Guard, text, setting);
    // Without a server name, the site's own rules decide about a client that has no certificate.
    if tls.server_name.is_none() {
        return true;
    }
    let status = StatusCode::MISDIRECTED_REQUEST;
    explanation.add(Stage::Response, status, None);
    explanation.summary.outcome = Outcome::Answered;
    explanation.summary.response =
        Some(ExplainedResponse { status: status.as_u16().into(), ..ExplainedResponse::default() });
    false
}
