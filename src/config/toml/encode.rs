//! How values are written, for the types whose `Serialize` cannot be derived. Each is written in
//! the shortest form that the decoder reads as the same value.

use serde::{Serialize, Serializer};
use toml::Value;

use crate::config::{
    AccessLog, AcmeCertificate, AllowedOrigin, AlpnName, AnswerCache, AuthRequest, BasicAuth,
    BodyType, BufferBody, BufferResponse, Caching, CasedHeaderName, Charset, ClientSubnet,
    CollectorHeader, CollectorUrl, Compression, ConfigDuration, Cors, DomainName, DropOddHeaders,
    ErrorLog, Expires, Files, FixedAnswer, HashOn, HeaderMatch, HostPattern, Http3, InternalTarget,
    KeepAlive, LimitRate, LimitRef, Listen, ListenAddress, Listing, MediaType, MethodName, Mirror,
    NameServer, Network, NonZeroDuration, OneOrMany, OrFalse, OrderedMap, PageStatus, Pattern,
    Percent, Php, Rate, RealIpSource, RecordType, Redirect, Referer, RequestId, Respond,
    ResponseCode, RoutePath, Shorthand, Size, Ssi, Status, StatusRange, Syslog, Template, Trace,
    Ttl, UpstreamAddress, forms::FromShorthand, health::RequestPath, http::HostHeader,
    root::Version, variable::VariableDefinition,
};

/// Implements `Serialize` for each type, as the value that its closure returns.
macro_rules! written_as {
    ($($type:ty: |$this:pat_param| $value:expr;)*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let $this = self;
                $value.serialize(serializer)
            }
        }
    )*};
}

written_as! {
    AllowedOrigin: |origin| origin.to_string();
    ConfigDuration: |duration| duration.to_string();
    DomainName: |name| name.to_string();
    Expires: |expires| expires.to_string();
    HashOn: |key| key.to_string();
    HostPattern: |host| host.to_string();
    Listen: |listen| listen.to_string();
    ListenAddress: |address| address.to_string();
    NameServer: |server| server.to_string();
    Network: |network| network.to_string();
    Rate: |rate| rate.to_string();
    Referer: |referer| referer.to_string();
    RoutePath: |path| path.to_string();
    Template: |template| template.to_string();
    UpstreamAddress: |address| address.to_string();

    AlpnName: |name| String::from_utf8_lossy(&name.0);
    CasedHeaderName: |name| name.written;
    HostHeader: |host| host.0.as_str();
    MediaType: |media_type| String::from_utf8_lossy(media_type.0.as_bytes());
    MethodName: |method| method.0.as_str();
    NonZeroDuration: |duration| ConfigDuration(duration.get());
    Pattern: |pattern| pattern.as_str();
    RequestPath: |path| path.0.as_str();
    Status: |status| status.0.as_u16();
    VariableDefinition: |variable| variable.map;
    Version: |_| 1_u8;

    RecordType: |record_type| name_or_number(record_type.to_string(), "TYPE", record_type.0);
    ResponseCode: |code| name_or_number(code.to_string(), "RCODE", code.0.into());
    FixedAnswer: |answer| match answer {
        FixedAnswer::Code(code) => name_or_number(code.to_string(), "RCODE", code.0.into()),
        FixedAnswer::Address(address) => address.to_string().into(),
    };
    CollectorUrl: |url| url.0.to_string();
    CollectorHeader: |value| String::from_utf8_lossy(value.0.as_bytes());
    Percent: |percent| match percent.0 % 100 {
        0 => Value::from(percent.0 / 100),
        _ => Value::from(f64::from(percent.0) / 100.0),
    };
    StatusRange: |range| match (*range.0.start(), *range.0.end()) {
        (low, high) if low == high => Value::from(u32::from(low)),
        (low, high) if low % 100 == 0 && high == low + 99 => format!("{}xx", low / 100).into(),
        (low, high) => format!("{low}-{high}").into(),
    };
    BodyType: |body_type| match body_type {
        BodyType::ByExtension => "by-extension".into(),
        BodyType::Fixed(media_type) => String::from_utf8_lossy(media_type.0.as_bytes()),
    };
    DropOddHeaders: |headers| match headers {
        DropOddHeaders::None => Value::from(false),
        DropOddHeaders::All => true.into(),
        DropOddHeaders::ExceptUnderscores => "except-underscores".into(),
    };
    HeaderMatch: |header| match header {
        HeaderMatch::Exact(name) => name.written.to_string(),
        HeaderMatch::Prefix(start) => format!("{start}*"),
    };
    InternalTarget: |target| match target {
        InternalTarget::Route(name) => format!("@{}", name.as_str().replace('$', "$$")).into(),
        InternalTarget::Target(template) => template.to_string().into(),
        InternalTarget::Status(status) => status_number(*status),
    };
    PageStatus: |status| match status {
        PageStatus::FromError => "error".into(),
        PageStatus::FromPage => "page".into(),
        PageStatus::Fixed(status) => status_number(*status),
    };
    RealIpSource: |source| match source {
        RealIpSource::ProxyProtocol => "proxy_protocol",
        RealIpSource::Header(name) => &name.written,
    };
}

impl<const MIN: u64, const MAX: u64> Serialize for Size<MIN, MAX> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<T: Serialize> Serialize for OneOrMany<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self[..] {
            [only] => only.serialize(serializer),
            items => items.serialize(serializer),
        }
    }
}

impl<T: Serialize> Serialize for OrFalse<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.serialize(serializer),
            None => serializer.serialize_bool(false),
        }
    }
}

impl<K: Serialize, V: Serialize> Serialize for OrderedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, value)| (key, value)))
    }
}

impl<T: ToShorthand> Serialize for Shorthand<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let means_the_same = |value: &Value| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            // `false` would turn the setting off.
            !text.eq_ignore_ascii_case("false") && T::from_shorthand(text).as_ref() == Ok(&self.0)
        };
        match self.0.to_shorthand() {
            Some(value) if means_the_same(&value) => value.serialize(serializer),
            _ => self.0.serialize(serializer),
        }
    }
}

/// A table that may be written as a single value.
trait ToShorthand: FromShorthand + PartialEq + Serialize {
    /// Returns the value that would stand for the table if all its other keys had their defaults.
    fn to_shorthand(&self) -> Option<Value>;
}

/// Implements [`ToShorthand`] for each type, with the value that its closure returns.
macro_rules! shorthands {
    ($($type:ty: |$this:pat_param| $value:expr;)*) => {$(
        impl ToShorthand for $type {
            fn to_shorthand(&self) -> Option<Value> {
                let $this = self;
                Value::try_from($value).ok()
            }
        }
    )*};
}

shorthands! {
    Trace: |_| true;
    AccessLog: |log| log.format?;
    AcmeCertificate: |acme| acme.hosts.first().map_or(true.into(), |host| Value::from(&*host.0));
    AnswerCache: |_| true;
    AuthRequest: |auth| &auth.to;
    BasicAuth: |auth| &auth.file;
    BufferBody: |_| true;
    BufferResponse: |_| true;
    Caching: |caching| &caching.name;
    Charset: |charset| &charset.name;
    ClientSubnet: |_| true;
    Compression: |_| true;
    Cors: |cors| cors.origins.first()?;
    ErrorLog: |log| log.path.as_ref()?;
    Files: |files| files.root.as_ref()?;
    KeepAlive: |_| true;
    LimitRate: |limit| &limit.rate;
    LimitRef: |limit| &limit.name;
    Http3: |_| true;
    Listing: |listing| listing.format;
    Mirror: |mirror| &mirror.to;
    Php: |php| &php.root;
    Redirect: |redirect| &redirect.to;
    RequestId: |id| id.header.as_ref().map_or(true.into(), |name| Value::from(&*name.written));
    Respond: |respond| if respond.closes { "close".into() } else { status_number(respond.status?) };
    Ssi: |_| true;
    Syslog: |syslog| &syslog.server;
    Ttl: |ttl| ttl.time;
}

fn status_number(status: Status) -> Value {
    u32::from(status.0.as_u16()).into()
}

/// Returns the name of a DNS type or code, or its number if the name is only `generic_prefix`
/// followed by that number.
fn name_or_number(name: String, generic_prefix: &str, number: u16) -> Value {
    if name.starts_with(generic_prefix) { u32::from(number).into() } else { name.into() }
}
