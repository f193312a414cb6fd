//! The schemas that cannot be derived: those of types that accept more than one form of TOML value.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::config::{
    Bounded, Condition, DropOddHeaders, FixedAnswer, InternalTarget, Listen, ListenAddress, Name,
    PageStatus, Percent, RecordType, ResponseCode, Size, Status, TcpKeepalive, TlsSetting,
    TlsVersion, Upstream, UpstreamTls,
    forms::{OneOrMany, OrFalse, OrderedMap, Shorthand},
    health::{Payload, PayloadTable},
    http::StatusRange,
    root::Version,
    rules::ConditionTable,
    tcp_keepalive::KeepaliveTable,
    upstream::UpstreamTable,
};

/// Implements `JsonSchema` for each type, with the given inline schema.
macro_rules! written_as {
    ($(impl$([$($generics:tt)*])? for $type:ty: |$generator:pat_param| $schema:tt;)*) => {$(
        impl$(<$($generics)*>)? JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

written_as! {
    // A number may be written as a string, such as "${WORKERS}".
    impl[const MIN: u32, const MAX: u32] for Bounded<MIN, MAX>: |_| { "type": ["integer", "string"], "minimum": MIN, "maximum": MAX };
    impl[const MIN: u64, const MAX: u64] for Size<MIN, MAX>: |_| { "type": "string" };
    impl[T: JsonSchema] for OneOrMany<T>: |types| { "anyOf": [types.subschema_for::<T>(), types.subschema_for::<Vec<T>>()] };
    impl for Name: |_| { "type": "string" };
    impl for Version: |_| { "enum": [1, "1"] };
    impl for TlsVersion: |_| { "enum": ["1.2", "1.3", 1.2, 1.3] };
    impl for DropOddHeaders: |_| { "enum": [true, false, "except-underscores"] };
    impl for Listen: |_| { "type": ["string", "integer"] };
    impl for ListenAddress: |_| { "type": ["string", "integer"] };
    impl for RecordType: |_| { "type": ["string", "integer"] };
    impl for ResponseCode: |_| { "type": ["string", "integer"] };
    impl for FixedAnswer: |_| { "type": ["string", "integer"] };
    impl for StatusRange: |_| { "type": ["string", "integer"] };
    impl for Upstream: |types| { "anyOf": [{ "type": "string" }, types.subschema_for::<UpstreamTable>()] };
    impl for Payload: |types| { "anyOf": [{ "type": "string" }, types.subschema_for::<PayloadTable>()] };
    impl for TcpKeepalive: |types| { "anyOf": [{ "type": "string" }, types.subschema_for::<KeepaliveTable>()] };
    impl for TlsSetting: |types| { "anyOf": [{ "type": "boolean" }, types.subschema_for::<UpstreamTls>()] };
    impl for Condition: |types| { "anyOf": [{ "type": "string" }, types.subschema_for::<ConditionTable>()] };
    impl for Status: |_| { "type": ["string", "integer"] };
    impl for PageStatus: |_| { "type": ["string", "integer"] };
    impl for InternalTarget: |_| { "type": ["string", "integer"] };
    impl for Percent: |_| { "type": ["string", "number"] };
    impl[T: JsonSchema] for Shorthand<T>: |types| { "anyOf": [{ "type": ["string", "integer", "boolean"] }, types.subschema_for::<T>()] };
    impl[T: JsonSchema] for OrFalse<T>: |types| { "anyOf": [{ "const": false }, types.subschema_for::<T>()] };
    impl[K, V: JsonSchema] for OrderedMap<K, V>: |types| { "type": "object", "additionalProperties": types.subschema_for::<V>() };
}
