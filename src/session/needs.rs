//! Decides which facts the sessions of a listener record. A fact that costs something to record is
//! left out unless a template or a log reads it.

use crate::config::{
    self, Builtin, Config, FieldSource, KeyPath, LogFormat, Protocol, UnreservedBuiltin,
    UsedVariables, enabled,
};

#[derive(Clone, Copy, Default)]
#[allow(clippy::struct_excessive_bools, reason = "each fact is needed or not by itself")]
pub struct Needs {
    /// The pool, the upstream, the times and the sizes of each attempt.
    pub attempts: bool,
    pub upstream_headers: bool,
    /// The headers of the response, for the access log.
    pub response_headers: bool,
    pub request_body: bool,
    /// The local address of a TCP connection, which costs a system call to get.
    pub local_address: bool,
    /// The request's ID, for the error log. It has that only if it can be found elsewhere too.
    pub request_id: bool,
    /// The time at which the client's connection began.
    pub connection_time: bool,
    /// What the limits have decided.
    pub limit_status: bool,
    /// The type-length-value fields of a PROXY header.
    pub proxy_protocol_tlvs: bool,
    /// The trailers of the response.
    pub trailers: bool,
    /// Whether any route of the listener is traced.
    pub traces: bool,
}

impl Needs {
    /// `used` holds the variables that `listener` reads.
    pub fn of(config: &Config, listener: &config::Listener, used: &UsedVariables) -> Self {
        use Builtin::{
            ListenerIp, ListenerPort, Pool, RequestBody, Upstream, UpstreamBodySize,
            UpstreamBytesReceived, UpstreamBytesSent, UpstreamConnectTime, UpstreamHeaderTime,
            UpstreamStatus, UpstreamTime,
        };
        use UnreservedBuiltin::{
            ConnectionTime, LimitConnStatus, LimitReqStatus, ProxyProtocolTlv, ResponseTrailer,
            UpstreamFirstByteTime, UpstreamTrailer,
        };
        let reads = |builtins: &[Builtin]| builtins.iter().any(|one| used.builtins.contains(one));
        let blocks = listener.rule_blocks(&KeyPath::default());
        let logs = || blocks.iter().flat_map(|block| block.rules.logs());
        let logs_json = logs().any(|log| log.format == Some(LogFormat::Json));
        // Of the predefined formats, only the combined format of HTTP does not name the upstream.
        let logs_upstream = logs_json
            || (listener.protocol != Protocol::Http && logs().any(|log| log.template.is_none()));
        let is_off_everywhere = listener.rules.trace.is_some()
            && blocks.iter().all(|block| enabled(block.rules.trace.as_ref()).is_none());
        let traces =
            config.tracing.is_some() && listener.protocol == Protocol::Http && !is_off_everywhere;
        let reads_any =
            |is_wanted: fn(UnreservedBuiltin<'_>) -> bool| used.unreserved().any(is_wanted);
        let trailers = reads_any(|one| matches!(one, ResponseTrailer(_) | UpstreamTrailer(_)));
        Self {
            traces,
            trailers,
            connection_time: reads_any(|one| one == ConnectionTime),
            limit_status: reads_any(|one| matches!(one, LimitConnStatus | LimitReqStatus)),
            proxy_protocol_tlvs: reads_any(|one| matches!(one, ProxyProtocolTlv(_))),
            attempts: logs_upstream
                || trailers
                || reads_any(|one| one == UpstreamFirstByteTime)
                || traces
                || reads(&[Pool, Upstream, UpstreamStatus])
                || reads(&[UpstreamConnectTime, UpstreamHeaderTime, UpstreamTime])
                || reads(&[UpstreamBytesSent, UpstreamBytesReceived, UpstreamBodySize]),
            upstream_headers: used.field_sources.contains(&FieldSource::UpstreamHeader)
                || used.field_sources.contains(&FieldSource::UpstreamCookie),
            response_headers: used.field_sources.contains(&FieldSource::ResponseHeader),
            request_id: logs_json
                || listener.request_id().is_some()
                || reads(&[Builtin::RequestId]),
            request_body: reads(&[RequestBody]),
            local_address: reads(&[ListenerIp, ListenerPort]),
        }
    }
}
