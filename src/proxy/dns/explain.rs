//! Takes a made-up query through a dns listener's routes, for `evenkeel explain`.

use std::time::Instant;

use super::{
    context::{QueryContext, QuerySource},
    decide::Decision,
};
use crate::{
    config::{FixedAnswer, ResponseCode},
    proxy::{WorkerListener, explain::explain_forwarding},
    router::DnsAction,
    session::{Connection, ExplainedResponse, Outcome, Stage},
    wire::dns::Message,
};

/// The client must have been admitted.
pub fn explain(listener: &WorkerListener, connection: &Connection, query: &[u8]) {
    let Some(message) = Message::parse(query) else { return };
    let now = Instant::now();
    let context = QueryContext { listener, source: QuerySource::Stream(connection), now };
    let session = context.session(message, now, None);
    match context.decide(query) {
        Decision::Forward(outgoing) => explain_forwarding(&session, outgoing.pool),
        Decision::Answer(answer) => session.explain(|explanation| {
            let code = ResponseCode(Message::parse(&answer).map_or(0, Message::response_code));
            if let DnsAction::Answer(answers) = &context.route(message).action {
                explanation.set_handler("answer", &["answer"]);
                for address in answers.iter().filter_map(FixedAnswer::address) {
                    explanation.add_for_key(
                        Stage::Handler,
                        format!("has the address {address}"),
                        &["answer"],
                    );
                }
            }
            explanation.add(Stage::Response, code, None);
            explanation.summary.outcome = Outcome::Answered;
            let status = code.to_string().into();
            explanation.summary.response =
                Some(ExplainedResponse { status, ..ExplainedResponse::default() });
        }),
        Decision::Drop => {}
    }
}
