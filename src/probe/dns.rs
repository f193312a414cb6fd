//! `check = "dns"`: a real query, which must get a well-formed answer with an accepted code.

use super::{Probe, ProbeError, unhealthy};
use crate::{
    config::ResponseCode,
    wire::dns::{self, Message},
};

pub async fn check(probe: &Probe) -> Result<(), ProbeError> {
    let settings = &probe.settings;
    let name = settings.query_name.clone().unwrap_or_default();
    let query = dns::query(rand::random(), name.labels(), settings.query_type().0);
    let reply = probe.exchange(&query).await?;

    let answer = Message::parse(&reply).zip(Message::parse(&query)).filter(|(reply, query)| {
        reply.id() == query.id()
            && reply.answers(*query)
            && (reply.is_whole() || reply.is_truncated())
    });
    let (answer, _) =
        answer.ok_or_else(|| unhealthy("the reply is no well-formed answer to the query"))?;
    let code = ResponseCode(answer.response_code());
    if settings.accepts(code) {
        Ok(())
    } else {
        Err(unhealthy(format_args!("the answer is {code}")))
    }
}
