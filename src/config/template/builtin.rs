//! The built-in variables. `docs/variables.md` describes each of them.

use super::Tlv;
use crate::config::Protocol::{self, Dns, Http, Ntp, Tcp, Udp};

/// Defines [`Builtin`] from groups of variables. Each group starts with the protocols that have it.
macro_rules! builtins {
    ($([$($protocol:ident),*]: $($builtin:ident $name:literal),*;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Builtin { $($($builtin,)*)* }

        impl Builtin {
            pub const ALL: &[Self] = &[$($(Self::$builtin,)*)*];

            pub fn name(self) -> &'static str {
                match self { $($(Self::$builtin => $name,)*)* }
            }

            /// Returns the protocols for which the variable has a value.
            pub fn protocols(self) -> &'static [Protocol] {
                match self { $($(Self::$builtin)|* => &[$($protocol),*],)* }
            }
        }
    };
}

builtins! {
    [Tcp, Udp, Http, Dns, Ntp]:
        ClientIp "client_ip", ClientIpBytes "client_ip_bytes", ClientPort "client_port", PeerIp "peer_ip", PeerPort "peer_port",
        Listener "listener", ListenerIp "listener_ip", ListenerPort "listener_port", Protocol "protocol",
        ProxyProtocolIp "proxy_protocol_ip", ProxyProtocolPort "proxy_protocol_port",
        ProxyProtocolListenerIp "proxy_protocol_listener_ip", ProxyProtocolListenerPort "proxy_protocol_listener_port",
        ConnectionId "connection_id", RequestId "request_id", Hostname "hostname", Pid "pid",
        Status "status", Outcome "outcome", BytesSent "bytes_sent", BytesReceived "bytes_received",
        Duration "duration", Time "time", TimeClf "time_clf", TimeHttp "time_http",
        TimeUnix "time_unix",
        Pool "pool", Upstream "upstream", UpstreamConnectTime "upstream_connect_time",
        UpstreamTime "upstream_time", UpstreamBytesSent "upstream_bytes_sent",
        UpstreamBytesReceived "upstream_bytes_received",
        OpenConnections "open_connections", OpenRequests "open_requests", IdleConnections "idle_connections",
        TotalConnections "total_connections", TotalRequests "total_requests";
    [Tcp, Http, Dns]:
        TlsVersion "tls_version", TlsCipher "tls_cipher", TlsServerName "tls_server_name", TlsAlpn "tls_alpn",
        TlsResumed "tls_resumed", TlsClientSubject "tls_client_subject", TlsClientIssuer "tls_client_issuer",
        TlsClientSerial "tls_client_serial", TlsClientSha1 "tls_client_sha1", TlsClientCert "tls_client_cert";
    [Http]:
        Scheme "scheme", Method "method", RouteMethod "route:method", Version "version", Host "host", Site "site", Path "path",
        Query "query", QueryMark "query_mark", Target "target", RequestLine "request_line", User "user",
        ForwardedFor "forwarded_for", ConnectionRequests "connection_requests",
        RequestBody "request_body", RequestSize "request_size", ResponseSize "response_size",
        UpstreamStatus "upstream_status", UpstreamHeaderTime "upstream_header_time",
        UpstreamBodySize "upstream_body_size";
    [Dns]:
        DnsName "dns_name", DnsType "dns_type";
}

impl Builtin {
    /// Returns whether the value can no longer change once a connection has its upstream, or a
    /// request has its response head.
    pub fn is_fixed_before_transfer(self) -> bool {
        !matches!(
            self,
            Self::Status
                | Self::Outcome
                | Self::BytesSent
                | Self::BytesReceived
                | Self::Duration
                | Self::Time
                | Self::TimeClf
                | Self::TimeHttp
                | Self::TimeUnix
                | Self::UpstreamTime
                | Self::UpstreamBytesSent
                | Self::UpstreamBytesReceived
                | Self::UpstreamBodySize
                | Self::OpenConnections
                | Self::OpenRequests
                | Self::IdleConnections
                | Self::TotalConnections
                | Self::TotalRequests
                | Self::RequestSize
                | Self::ResponseSize
        )
    }

    pub(super) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|builtin| builtin.name() == name)
    }
}

/// A built-in variable whose name a config may also use for one of its own, which then takes its
/// place. Reserving these names would break the configs that already use them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnreservedBuiltin<'a> {
    BodyLength,
    CacheStatus,
    ConnectionTime,
    EarlyData,
    LimitConnStatus,
    LimitReqStatus,
    ProxyProtocolTlv(Tlv),
    RequestBodyFile,
    RequestCompletion,
    /// A trailer that the client gets. It holds the trailer's name.
    ResponseTrailer(&'a str),
    UpstreamFirstByteTime,
    /// A trailer that the upstream has sent. It holds the trailer's name.
    UpstreamTrailer(&'a str),
    SliceRange,
    Tls(TlsVariable),
    Trace(TraceVariable),
}

/// The variables of a traced request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TraceVariable {
    TraceId,
    SpanId,
    ParentSpanId,
    ParentSampled,
}

impl<'a> UnreservedBuiltin<'a> {
    pub fn named(name: &'a str) -> Option<Self> {
        match name {
            "body_length" => Some(Self::BodyLength),
            "cache_status" => Some(Self::CacheStatus),
            "early_data" => Some(Self::EarlyData),
            "slice_range" => Some(Self::SliceRange),
            "trace_id" => Some(Self::Trace(TraceVariable::TraceId)),
            "span_id" => Some(Self::Trace(TraceVariable::SpanId)),
            "parent_span_id" => Some(Self::Trace(TraceVariable::ParentSpanId)),
            "parent_sampled" => Some(Self::Trace(TraceVariable::ParentSampled)),
            "connection_time" => Some(Self::ConnectionTime),
            "limit_conn_status" => Some(Self::LimitConnStatus),
            "limit_req_status" => Some(Self::LimitReqStatus),
            "request_completion" => Some(Self::RequestCompletion),
            "upstream_first_byte_time" => Some(Self::UpstreamFirstByteTime),
            "request_body_file" => Some(Self::RequestBodyFile),
            _ if let Some(tlv) = name.strip_prefix("proxy_protocol_tlv_") => {
                Tlv::named(tlv).map(Self::ProxyProtocolTlv)
            }
            _ if let Some(trailer) = name.strip_prefix("response_trailer_") => {
                Some(Self::ResponseTrailer(trailer))
            }
            _ if let Some(trailer) = name.strip_prefix("upstream_trailer_") => {
                Some(Self::UpstreamTrailer(trailer))
            }
            _ => TlsVariable::named(name).map(Self::Tls),
        }
    }

    /// Like [`Builtin::is_fixed_before_transfer`].
    pub fn is_fixed_before_transfer(self) -> bool {
        !matches!(
            self,
            Self::ConnectionTime
                | Self::RequestCompletion
                | Self::ResponseTrailer(_)
                | Self::UpstreamFirstByteTime
                | Self::UpstreamTrailer(_)
        )
    }
}

/// The `$tls_*` variables whose names are not reserved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TlsVariable {
    Group,
    OfferedCiphers,
    OfferedGroups,
    OfferedSignatureSchemes,
    SessionId,
    SignatureScheme,
    ClientSignatureScheme,
    ClientVerify,
    ClientPem,
    ClientPemOneLine,
    ClientSubjectLegacy,
    ClientIssuerLegacy,
    ClientNotBefore,
    ClientNotAfter,
    ClientDaysLeft,
}

impl TlsVariable {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.strip_prefix("tls_")? {
            "group" => Self::Group,
            "offered_ciphers" => Self::OfferedCiphers,
            "offered_groups" => Self::OfferedGroups,
            "offered_signature_schemes" => Self::OfferedSignatureSchemes,
            "session_id" => Self::SessionId,
            "signature_scheme" => Self::SignatureScheme,
            "client_signature_scheme" => Self::ClientSignatureScheme,
            "client_verify" => Self::ClientVerify,
            "client_pem" => Self::ClientPem,
            "client_pem_one_line" => Self::ClientPemOneLine,
            "client_subject_legacy" => Self::ClientSubjectLegacy,
            "client_issuer_legacy" => Self::ClientIssuerLegacy,
            "client_not_before" => Self::ClientNotBefore,
            "client_not_after" => Self::ClientNotAfter,
            "client_days_left" => Self::ClientDaysLeft,
            _ => return None,
        })
    }

    /// Returns whether the value is known only if it was recorded during the handshake.
    pub fn is_handshake_detail(self) -> bool {
        matches!(
            self,
            Self::OfferedCiphers
                | Self::OfferedGroups
                | Self::OfferedSignatureSchemes
                | Self::SessionId
                | Self::SignatureScheme
                | Self::ClientSignatureScheme
        )
    }
}

/// The part of an HTTP message that a variable such as `$header_NAME` or `$cookie_NAME` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FieldSource {
    Header,
    Cookie,
    Param,
    ResponseHeader,
    UpstreamHeader,
    UpstreamCookie,
}

impl FieldSource {
    /// Each source, with the prefix of its variables.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Header, "header"),
        (Self::Cookie, "cookie"),
        (Self::Param, "param"),
        (Self::ResponseHeader, "response_header"),
        (Self::UpstreamHeader, "upstream_header"),
        (Self::UpstreamCookie, "upstream_cookie"),
    ];

    pub(super) fn prefix(self) -> &'static str {
        Self::ALL.into_iter().find(|&(source, _)| source == self).map_or("", |(_, prefix)| prefix)
    }

    pub(super) fn is_header(self) -> bool {
        matches!(self, Self::Header | Self::ResponseHeader | Self::UpstreamHeader)
    }

    /// Splits the name of a variable into its source and its field name, if it has such a prefix.
    ///
    /// In `header_x_y`, each `_` of the field name stands for `-`. After `:` or `~`, the field name
    /// is taken as written.
    pub(super) fn split(name: &str) -> Option<(Self, String)> {
        Self::ALL.into_iter().find_map(|(source, prefix)| {
            match name.strip_prefix(prefix)?.split_at_checked(1)? {
                (_, "") => None,
                ("_", field) if source.is_header() => Some((source, field.replace('_', "-"))),
                ("~", field) if source.is_header() || source == Self::Cookie => {
                    Some((source, field.to_owned()))
                }
                ("_" | ":", field) => Some((source, field.to_owned())),
                _ => None,
            }
        })
    }
}
